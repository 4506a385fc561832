"""Which of a ledger's packs are in use, and how much of each. No I/O."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

from tensorferry.node.queues.records import Cell, Pack
from tensorferry.queue.protocol import Column, Places


class PackTable(dict[int, Pack]):
    """By number. A pack that no row uses and nothing holds becomes `garbage`, for deleting."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.garbage: list[int] = []
        # The unused bytes of each pack that is at most half in use, and that nothing holds.
        self.sparse: dict[int, int] = {}
        self.sparse_bytes = 0

    def add(
        self, ids: Sequence[int], columns: list[Column], first: int
    ) -> Iterator[tuple[Sequence[int], dict[str, Cell]]]:
        """Takes in a write's packs, and gives each run of its rows that can share their cells."""
        numbers, table, edges = itertools.count(first), [], set[int]()
        if not isinstance(ids, range):
            edges.update(at for at in range(1, len(ids)) if ids[at] != ids[at - 1] + 1)
        for column in columns:
            packs, starts = [], [0, *itertools.accumulate(column.counts)]
            for (start, end), nbytes in zip(itertools.pairwise(starts), column.sizes, strict=True):
                weight = end - start + sum(column.lengths[start:end])
                pack = Pack(next(numbers), nbytes, column.field, ids[start:end], weight, weight)
                self[pack.number] = pack
                packs.append(pack)
            self.nbytes += sum(column.sizes)
            edges.update(starts)
            table.append((column, packs, starts))
        for start, end in itertools.pairwise(sorted(edges)):
            cells = {}
            for column, packs, starts in table:
                at, lengths = bisect.bisect(starts, start) - 1, tuple(column.lengths[start:end])
                cells[column.field] = Cell(packs[at], ids[start], start - starts[at], lengths)
            yield ids[start:end], cells

    def restore(
        self, number: int, nbytes: int, field: str, rows: range, lengths: Sequence[int]
    ) -> Pack:
        """Saved rows use this pack. Entries that no saved row uses are not known."""
        if (pack := self.get(number)) is None:
            pack = self[number] = Pack(number, nbytes, field, [], 0, 0)
            self.nbytes += nbytes
        assert isinstance(pack.rows, list)
        pack.rows.extend(rows)
        pack.weight = pack.used = pack.used + len(rows) + sum(lengths)
        return pack

    def stop_using(self, cells: Iterable[Cell], rows: Sequence[int]) -> None:
        for cell in cells:
            cell.pack.used -= cell.weight(rows)
            self._review(cell.pack)

    def hold(self, places: Iterable[Places]) -> list[Pack]:
        """Keep their packs until `let_go`, whatever becomes of the rows."""
        numbers = {number for each in places for packs in each.packs for number in set(packs)}
        packs = [self[number] for number in numbers]
        for pack in packs:
            pack.holds += 1
            self.sparse_bytes -= self.sparse.pop(pack.number, 0)
        return packs

    def let_go(self, packs: Iterable[Pack]) -> None:
        for pack in packs:
            pack.holds -= 1
            self._review(pack)

    def leave_whole(self, pack: Pack) -> None:
        """It cannot be compacted, so what is in use now counts as all of it."""
        if pack.number in self:
            pack.weight = pack.used
            self._review(pack)

    def share(self, places: Places) -> float:
        """About how many of their packs' bytes are these values' own."""
        return sum(
            self[number].nbytes * len(list(run)) / len(self[number].rows)
            for packs in places.packs
            for number, run in itertools.groupby(packs)
        )

    def _review(self, pack: Pack) -> None:
        self.sparse_bytes -= self.sparse.pop(pack.number, 0)
        if pack.holds:
            return
        if not pack.used:
            del self[pack.number]
            self.nbytes -= pack.nbytes
            self.garbage.append(pack.number)
        elif 2 * pack.used <= pack.weight:
            self.sparse[pack.number] = unused = pack.nbytes - pack.nbytes * pack.used // pack.weight
            self.sparse_bytes += unused
