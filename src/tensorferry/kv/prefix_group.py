"""One group's blocks in a store: their keys, and the prefixes that they let the group continue.

`names` has an entry for every `step` tokens of a prompt. An array of `ends` says, for each count of
steps from 0, whether the group can continue after it.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tensorferry.kv import prefix_keys
from tensorferry.kv.layout import Layout, StateLayout, first_needed, held_layers, keeps_every_token
from tensorferry.store import chains
from tensorferry.store.chains import Form, Gather, Scatter
from tensorferry.store.session import Session
from tensorferry.store.steps import Steps

Ends = NDArray[np.bool_]

# A rank that holds some of the layers stores one of these, so that others can find its blocks.
_STAGE_MARKER = Form.of(b"stage", 1)


class StoredGroup:
    def __init__(self, model: str, version: str | None, layout: Layout, name: str, step: int):
        self.layout = layout
        self.family = prefix_keys.family(model, version, layout, name, step)
        self._step = step
        # The tokens from one stored value to the next.
        self.size = step if isinstance(layout, StateLayout) else layout.block_size
        self.own_share = prefix_keys.share(layout)
        ranks = (dataclasses.replace(layout, tp_rank=rank) for rank in range(layout.tp_size))
        self.all_shares = sorted(set(map(prefix_keys.share, ranks)))

    def needed(self, end: int) -> range:
        """The blocks from which it continues after `end` tokens, a whole number of steps."""
        return range(first_needed(self.layout, end) // self.size, end // self.size)

    def keys(self, names: list[str], end: int, stage: range) -> list[str]:
        """Those of the needed blocks, if each is whole."""
        suffix = self.own_share + prefix_keys.stage_suffix(self.layout, stage)
        return self._keys(names, self.needed(end), suffix)

    def save(
        self, session: Session, names: list[str], span: range, form: Form, gather: Gather
    ) -> Steps[int]:
        """Store the blocks with these tokens, and return how many were new.

        `gather` gets places among the needed blocks.
        """
        stage = held_layers(self.layout)
        keys, is_edge_whole = yield from self._chain(session, names, span.stop, stage)
        # Should that block be evicted now, ours must not take its place.
        first = max(span.start // self.size - self.needed(span.stop).start, int(is_edge_whole))
        new = yield from chains.save(session, keys, first, form, gather)
        yield from chains.save(session, self._markers(stage), 0, _STAGE_MARKER, lambda *_: None)
        return new

    def load(
        self,
        session: Session,
        names: list[str],
        stage: range,
        first: int,
        form: Form,
        scatter: Scatter,
    ) -> Steps[int]:
        """As `chains.load`, for the blocks that are needed after all the names."""
        keys, _ = yield from self._chain(session, names, len(names) * self._step, stage)
        stop = yield from chains.load(session, keys, first, form, scatter)
        if markers := self._markers(stage):  # Reading one keeps it from eviction.
            yield from chains.load(session, markers, 0, _STAGE_MARKER, lambda *_: None)
        return stop

    def clear(self, session: Session) -> Steps[int]:
        if self.layout.layers > 1:
            yield from chains.clear(session, f"{self.family}stage/")
        return (yield from chains.clear(session, self.family))

    def find(
        self, session: Session, names: list[str], start: int, layers: range, shares: list[str]
    ) -> Steps[dict[range, Ends]]:
        """The ends of each stage with some of these layers, given the tokens before `start`."""
        own, found = held_layers(self.layout), {}
        if own:
            found[own] = yield from self._ends(session, names, start, own, shares)
            if own == layers and found[own].all():
                return found
        for stage in (yield from self._stages(session)):
            if stage not in found and stage.start < layers.stop and layers.start < stage.stop:
                found[stage] = yield from self._ends(session, names, start, stage, shares)
        return found

    def ends_where(self, has: Ends, count: int, start: int, has_edge: Ends | None = None) -> Ends:
        """The ends, up to `count` steps, for which `has` is true of each needed block.

        Blocks before token `start` are not needed. `has_edge` is for each end's partial block.
        """
        ends = np.arange(count + 1) * self._step
        firsts = np.array([first_needed(self.layout, end) for end in ends.tolist()])
        stops, skipped = ends // self.size, start // self.size
        is_edge = np.zeros(count + 1, bool) if has_edge is None else firsts % self.size > 0
        whole = np.minimum(np.maximum(firsts // self.size + is_edge, skipped), stops)
        lacking = np.concatenate(([0], np.cumsum(~has)))
        complete: Ends = lacking[stops] == lacking[whole]
        if has_edge is not None:
            complete &= has_edge | ~is_edge | (firsts // self.size < skipped)
        return complete

    def _chain(
        self, session: Session, names: list[str], end: int, stage: range
    ) -> Steps[tuple[list[str], bool]]:
        """The needed blocks' keys, and whether a whole block stands in for a partial first one."""
        keys = self.keys(names, end, stage)
        if not (edge := self._edge(end)):
            return keys, False
        [is_whole] = yield from chains.present(session, keys[:1])
        if not is_whole:
            suffix = edge + self.own_share + prefix_keys.stage_suffix(self.layout, stage)
            keys[:1] = self._keys(names, self.needed(end)[:1], suffix)
        return keys, is_whole

    def _markers(self, stage: range) -> list[str]:
        suffix = prefix_keys.stage_suffix(self.layout, stage)
        return [f"{self.family}stage{suffix}"] if suffix else []

    def _keys(self, names: list[str], blocks: range, suffix: str) -> list[str]:
        family, per_step = self.family, self._step // self.size
        if per_step == 1:
            return [family + name + suffix for name in names[blocks.start : blocks.stop]]
        return [f"{family}{names[n // per_step]}.{n % per_step}{suffix}" for n in blocks]

    def _edge(self, end: int) -> str:
        """A block in which a window begins is valid only from there, so it has a key of its own."""
        if isinstance(self.layout, StateLayout):
            return ""
        return f"+{slot}" if (slot := first_needed(self.layout, end) % self.size) else ""

    def _ends(
        self, session: Session, names: list[str], start: int, stage: range, shares: list[str]
    ) -> Steps[Ends]:
        suffixes = [share + prefix_keys.stage_suffix(self.layout, stage) for share in shares]
        count = len(names)
        blocks = range(count * self._step // self.size)

        def of_all_shares(keys_of: Callable[[str], list[str]]) -> list[str]:
            return [key for keys in zip(*map(keys_of, suffixes), strict=True) for key in keys]

        def each_has(keys_of: Callable[[str], list[str]]) -> Steps[Ends]:
            found = yield from chains.present(session, of_all_shares(keys_of))
            return np.array(found, bool).reshape(-1, len(suffixes))

        if keeps_every_token(self.layout):
            first = start // self.size
            keys = of_all_shares(lambda suffix: self._keys(names, blocks[first:], suffix))
            stop = first + (yield from chains.leading(session, keys)) // len(suffixes)
            return np.arange(count + 1) * self._step <= stop * self.size
        whole = yield from each_has(lambda suffix: self._keys(names, blocks, suffix))
        has = np.all(whole, axis=1)
        edges = {
            steps: (self.needed(steps * self._step)[:1], edge)
            for steps in range(count + 1)
            if (edge := self._edge(steps * self._step))
        }
        if not edges:
            return self.ends_where(has, count, start)
        partial = yield from each_has(
            lambda suffix: [self._keys(names, b, edge + suffix)[0] for b, edge in edges.values()]
        )
        has_edge = np.zeros(count + 1, bool)
        has_edge[list(edges)] = np.all(partial | whole[[b.start for b, _ in edges.values()]], 1)
        return self.ends_where(has, count, start, has_edge)

    def _stages(self, session: Session) -> Steps[list[range]]:
        """The whole group, and the marked stages that follow on from layer 0 or from our own."""
        layers, own = self.layout.layers, held_layers(self.layout)
        stages, seen, firsts = [range(layers)], {layers}, {0}
        if self.layout.stage is not None:
            firsts |= {own.start, own.stop}
        while firsts := firsts - seen:
            seen |= firsts
            asked = [range(a, b) for a in firsts for b in range(a + 1, layers + (a > 0))]
            keys = [f"{self.family}stage/{stage.start}-{stage.stop}" for stage in asked]
            found = yield from chains.present(session, keys)
            marked = [stage for stage, present in zip(asked, found, strict=True) if present]
            stages += marked
            firsts = {stage.stop for stage in marked}
        return stages


def up_to_the_last(ends: Ends) -> Ends:
    return ends[: np.flatnonzero(ends)[-1] + 1]


def covered(found: dict[range, Ends], layers: range, count: int) -> Ends:
    """The ends at which some stages, between them, have all these layers."""
    reached = np.full(count + 1, layers.start)
    for stage in sorted(found, key=lambda stage: stage.start):
        extends = found[stage][: count + 1] & (stage.start <= reached) & (reached < stage.stop)
        reached[extends] = stage.stop
    return reached >= layers.stop


def cover(found: dict[range, Ends], layers: range, steps: int) -> list[range]:
    """Stages that have all these layers at one covered end, as few as can."""
    chosen, reached = [], layers.start
    while reached < layers.stop:
        usable = (stage for stage, ends in found.items() if ends[steps] and reached in stage)
        chosen.append(max(usable, key=lambda stage: (min(stage.stop, layers.stop), -len(stage))))
        reached = chosen[-1].stop
    return chosen
