"""Which elements of a request's shards are still to come. No I/O."""

from collections.abc import Iterable, Sequence

from tensorferry.tensors.shard import Box, Paging, Shard, difference, intersection, whole_blocks
from tensorferry.transfer.planner import Slice

_NONE: frozenset[int] = frozenset()

Slices = dict[int, list[Slice]]  # By their block table.


class CrossSections:
    """Boxes of numbered `shards`, without their first axis, which each request chooses."""

    def __init__(self, boxes: Iterable[tuple[Box, int]], shards: Sequence[Shard]) -> None:
        tables: dict[int, dict[Box, list[int]]] = {}
        for box, number in boxes:
            tables.setdefault(shards[number].table, {}).setdefault(box[1:], []).append(number)
        self._tables = {
            table: [(section, frozenset(numbers)) for section, numbers in sections.items()]
            for table, sections in tables.items()
        }

    def at(self, positions: Sequence[range]) -> Slices:
        return {
            table: [Slice((positions[table], *section), shards) for section, shards in sections]
            for table, sections in self._tables.items()
        }


class Coverage:
    """An element is claimed by the first announcement that has it, so none is written twice.

    Shards that lack the same box share an entry, so the work does not grow with their number.
    """

    def __init__(self, wanted: list[Slice]) -> None:
        """No two of the slices have the same box."""
        self._unclaimed = {box: shards for box, shards in wanted if all(box)}
        self._copying: set[Slice] = set()

    def claim(self, offered: list[Slice]) -> list[Slice]:
        """The parts of `offered` that nothing has claimed yet."""
        claims = []
        for each in offered:
            # Mostly, a sender offers just the box that is lacking, and nothing need be cut.
            is_exact = each.shards and each.shards <= self._unclaimed.get(each.box, _NONE)
            for box, claim in [(each.box, each)] if is_exact else self._unclaimed_in(each):
                claims.append(claim)
                if others := self._unclaimed.pop(box) - claim.shards:
                    self._unclaimed[box] = others
                for rest in () if is_exact else difference(box, claim.box):
                    self._unclaimed[rest] = claim.shards.union(self._unclaimed.get(rest, ()))
        self._copying.update(claims)
        return claims

    def arrive(self, claims: Iterable[Slice]) -> None:
        """Record that the bytes of these claims are in place."""
        self._copying.difference_update(claims)

    def has(self, shards: frozenset[int]) -> bool:
        """Whether all that is wanted of these shards is in place."""
        return all(map(shards.isdisjoint, self._unclaimed.values())) and all(
            shards.isdisjoint(claim.shards) for claim in self._copying
        )

    @property
    def complete(self) -> bool:
        return not (self._unclaimed or self._copying)

    def lacking(self, offered: Slice) -> frozenset[int]:
        """The shards in which some of the slice is unclaimed."""
        return _NONE.union(*(claim.shards for _, claim in self._unclaimed_in(offered)))

    def _unclaimed_in(self, offered: Slice) -> list[tuple[Box, Slice]]:
        """Each unclaimed box that meets the slice, and what the two have in common."""
        return [
            (box, Slice(inside, common))
            for box, shards in self._unclaimed.items()
            if (common := shards & offered.shards) and (inside := intersection(box, offered.box))
        ]


class BlockCoverage(Coverage):
    """A block is claimed whole, by the announcement that completes its wanted positions."""

    def __init__(self, wanted: list[Slice], block_size: int) -> None:
        self._block_size = block_size
        self._announced = Coverage(wanted)
        super().__init__(list(map(self._widened, wanted)))

    def claim(self, offered: list[Slice]) -> list[Slice]:
        self._announced.arrive(self._announced.claim(offered))
        ready, size = [], self._block_size
        for touched in map(self._widened, offered):
            if not self._announced.lacking(touched):
                ready.append(touched)
                continue
            (positions, *section), shards = touched
            ready.append(Slice((positions[size:-size], *section), shards))
            for block in positions[:size], positions[-size:]:
                edge = Slice((block, *section), shards)
                ready.append(Slice(edge.box, shards - self._announced.lacking(edge)))
        return super().claim(ready)

    def _widened(self, narrow: Slice) -> Slice:
        positions, *section = narrow.box
        return Slice((whole_blocks(positions, self._block_size), *section), narrow.shards)


class RequestCoverage:
    """A coverage for each of a request's block tables."""

    def __init__(self, wanted: Slices, pagings: dict[int, Paging]) -> None:
        self._tables = {
            table: BlockCoverage(slices, pagings[table].size)
            if pagings[table].whole
            else Coverage(slices)
            for table, slices in wanted.items()
        }

    def claim(self, offered: Slices) -> Slices:
        claimed = {}
        for table, slices in offered.items():
            if claims := self._tables[table].claim(slices):
                claimed[table] = claims
        return claimed

    def arrive(self, claims: Slices) -> None:
        for table, slices in claims.items():
            self._tables[table].arrive(slices)

    def has(self, shards: frozenset[int]) -> bool:
        return all(coverage.has(shards) for coverage in self._tables.values())

    @property
    def complete(self) -> bool:
        return all(coverage.complete for coverage in self._tables.values())

    def lacks_any(self, offered: Slices) -> bool:
        return any(any(map(self._tables[t].lacking, slices)) for t, slices in offered.items())
