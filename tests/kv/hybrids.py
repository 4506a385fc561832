"""Random models with several kinds of cache, their workers, and a plain numpy oracle."""

import dataclasses
import itertools
import random
import zlib

import numpy as np

from tensorferry import KVLayout, PagedCache, PrefixCache, StateCache, StateLayout, StateTensor
from tensorferry.transfer import shared_memory
from tests.cuda.machine import Mirrored
from tests.support import random_bits

SENTINEL, BLOCKS, MAX_TOKENS = 0xEE, 30, 24
FULL = KVLayout(3, 4, 3, 4, "int16")
WINDOW = KVLayout(2, 2, 2, 4, "int16", window=6)
STATE = StateLayout(
    2,
    {
        "conv": StateTensor((3, 10), "int16", axis=1, segments=[(4, 2), (1, 2)]),
        "ssm": StateTensor((4, 2, 3), "int32"),
    },
    block_size=4,
)
HYBRID = {"full": FULL, "window": WINDOW, "state": STATE}
TOKENS = list(range(100, 100 + MAX_TOKENS))
HALVES = [{"full": range(1), "window": range(2), "state": range(0)}]
HALVES += [{"full": range(1, 3), "window": range(2, 2), "state": range(2)}]


def is_state(layout):
    return isinstance(layout, StateLayout)


def is_encoded(layout):
    return not is_state(layout) and layout.encoding is not None


def first_token(layout, end):
    """The first that an attention layer needs in order to go on after `end`."""
    first = max(0, end - layout.window) if layout.window else end if layout.chunk else 0
    while layout.chunk and first % layout.chunk:
        first -= 1
    return first


def random_model(draw):
    """A layout for each group, as one rank would hold it all."""
    return {f"g{draw.randrange(99)}": _random_layout(draw) for _ in range(draw.randint(1, 4))}


def _random_layout(draw):
    layers, size = draw.randint(1, 3), draw.choice([1, 2, 3, 4])
    dtypes, heads = ["int8", "int16", "int32"], [1, 2, 4]
    if draw.random() < 0.3:
        tensors = {}
        for name in draw.sample(["conv", "ssm", "keys"], draw.randint(1, 2)):
            segments = [(draw.choice(heads), draw.randint(1, 3)) for _ in range(draw.randint(1, 3))]
            shape = [draw.randint(1, 3) for _ in range(draw.choice([0, 1, 2, 5]))]
            shape.insert(axis := draw.randint(0, len(shape)), sum(n * w for n, w in segments))
            tensors[name] = StateTensor(shape, draw.choice(dtypes), axis=axis, segments=segments)
        return StateLayout(layers, tensors, block_size=size)
    return KVLayout(
        *(layers, draw.choice(heads), draw.randint(1, 3), size, draw.choice(dtypes)),
        value_dim=draw.choice([None, 0, 2]),
        encoding=draw.choice([None, None, "packed"]),
        window=draw.choice([None, draw.randint(1, 9)]),
        chunk=draw.choice([None, None, draw.randint(1, 9)]),
    )


def random_stages(draw, model):
    """Each stage's layers in each group. A stage may have none of some groups."""
    count = draw.choice([1, 2, 3])
    cuts = {
        name: [0, *sorted(draw.randint(0, layout.layers) for _ in range(count - 1)), layout.layers]
        for name, layout in model.items()
    }
    stages = ({name: range(*at[n : n + 2]) for name, at in cuts.items()} for n in range(count))
    return [stage for stage in stages if any(stage.values())]


def _parts(layout):
    """Each one's whole shape for a token or a state, its dtype, its TP axis, and the segments."""
    if is_state(layout):
        return {n: (t.shape, t.dtype, t.axis, t.segments) for n, t in layout.tensors.items()}
    widths = {"keys": layout.head_dim, "values": layout.value_dim}
    widths["values"] = layout.head_dim if layout.value_dim is None else layout.value_dim
    split = 0, [(layout.kv_heads, 1)]
    parts = {n: ((layout.kv_heads, w), layout.dtype, *split) for n, w in widths.items() if w}
    if layout.dtype == "int8":
        parts["key_scales"] = (layout.kv_heads,), "int32", *split
    return parts


def _held(layout, segments):
    """This rank's indexes along the TP axis."""
    indexes, first = [], 0
    for heads, width in segments:
        by_head = np.arange(first, first + heads * width).reshape(heads, width)
        shared = np.repeat(by_head, max(1, layout.tp_size // heads), axis=0)
        indexes += np.split(shared, layout.tp_size)[layout.tp_rank].ravel().tolist()
        first += heads * width
    return indexes


class Group:
    """One rank's tensors of one group, [layers, blocks, ...], and what they should hold."""

    def __init__(self, name, layout, draw, memory):
        self.name, self.layout, self.arrays, self._gpu = name, layout, {}, []
        self.layers = range(layout.layers) if layout.stage is None else layout.stage
        tensors = {}
        for part, (whole, dtype, axis, segments) in _parts(layout).items():
            entry = [*whole[:axis], len(_held(layout, segments)), *whole[axis + 1 :]]
            shape = [len(self.layers), BLOCKS, *[layout.block_size][is_state(layout) :], *entry]
            order = list(range(len(shape)))
            if not is_encoded(layout):
                draw.shuffle(order)
            nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
            is_shared = memory == "shm" and nbytes
            flat = shared_memory.allocate(nbytes) if is_shared else np.empty(nbytes, np.uint8)
            flat[:] = SENTINEL
            physical = flat.view(dtype).reshape([shape[n] for n in order])
            self.arrays[part] = array = physical.transpose(np.argsort(order))
            tensors[part] = self._on_device(flat, array, memory) if nbytes else []
        self.expected = {part: array.copy() for part, array in self.arrays.items()}
        is_paged = not is_state(layout)
        self.cache = PagedCache(layout, **tensors) if is_paged else StateCache(layout, tensors)

    def _on_device(self, flat, array, memory):
        if memory == "gpu":
            self._gpu.append(Mirrored(flat))
            return self._gpu[-1].like(array)
        if memory == "mirror":
            import torch

            from tests.cuda.test_frameworks import OnNpu

            return torch.from_numpy(array).as_subclass(OnNpu)
        return array

    def _place(self, arrays, table, start, end):
        """Tokens [start, end), or the state after `end`, as the model computes them."""
        layout = self.layout
        for part, (whole, dtype, axis, segments) in _parts(layout).items():
            label = f"{self.name} {part} {end if is_state(layout) else ''}"
            count = 1 if is_state(layout) else MAX_TOKENS
            data = random_bits((count, layout.layers, *whole), dtype, zlib.crc32(label.encode()))
            data = data.take(self.layers, 1).take(_held(layout, segments), 2 + axis)
            if is_state(layout):
                arrays[part][:, table[0]] = data[0]
                continue
            for token in range(start, end):
                block, slot = divmod(token, layout.block_size)
                arrays[part][:, table[block], slot] = data[token]

    def compute(self, table, start, end):
        if self.layers:
            self._place(self.arrays, table, start, end)
        for mirrored in self._gpu:
            mirrored.push()

    def has(self, table, end):
        """Whether the model could go on after `end`, whatever else it holds."""
        copies = {part: array.copy() for part, array in self.arrays.items()}
        if end:
            first = 0 if is_state(self.layout) else first_token(self.layout, end)
            self._place(copies, table, first, end)
        return all(np.array_equal(copies[part], array) for part, array in self.arrays.items())

    def check(self, table, start, end):
        """It has gained what the model lacked to go on after `end`, and nothing else."""
        layout = self.layout
        for mirrored in self._gpu:
            mirrored.pull()
        first = start if is_state(layout) else max(start, first_token(layout, end))
        if first < end and self.layers:
            if is_encoded(layout):  # The rest of these blocks is undefined.
                blocks = table[first // layout.block_size : -(-end // layout.block_size)]
                for part, array in self.arrays.items():
                    self.expected[part][:, blocks] = array[:, blocks]
            self._place(self.expected, table, first, end)
        for part, array in self.arrays.items():
            assert np.array_equal(array, self.expected[part]), (self.name, part, layout)


class Worker:
    """`ranks` has each rank's groups. `memory` is "host", "shm", "gpu" or "mirror"."""

    def __init__(self, model, draw, tp=1, stages=None, memory="host"):
        self.model, self.tp, self._draw = model, tp, draw
        self.ranks = [
            {
                name: Group(name, _of_rank(layout, tp, rank, stage.get(name)), draw, memory)
                for name, layout in model.items()
            }
            for stage, rank in itertools.product(stages or [{}], range(tp))
        ]
        self.caches = [{name: group.cache for name, group in r.items()} for r in self.ranks]
        self.groups = [group for rank in self.ranks for group in rank.values()]
        self._tables = {name: draw.sample(range(BLOCKS), BLOCKS) for name in model}

    def tables(self, end):
        """A request's after `end` tokens, with junk wherever an entry is to be ignored."""
        tables = {}
        for name, layout in self.model.items():
            table, size = self._tables[name], layout.block_size
            if is_state(layout):
                tables[name] = [table[end]]  # A state that is being sent must not change.
                continue
            junk = [self._draw.choice([-1, 1 << 40, *table[-2:]]) for _ in table]
            first, stop = first_token(layout, end) // size, -(-end // size)
            tables[name] = junk[:first] + table[first:stop] + junk[:2]
        return tables

    def compute(self, end):
        """Only what the model needs to go on, as an engine that frees the rest has it."""
        tables = self.tables(end)
        for group in self.groups:
            first = 0 if is_state(group.layout) else first_token(group.layout, end)
            group.compute(tables[group.name], first, end)

    def check(self, start, end):
        tables = self.tables(end)
        for group in self.groups:
            group.check(tables[group.name], start, end)


def _of_rank(layout, tp, rank, stage):
    return dataclasses.replace(layout, tp_size=tp, tp_rank=rank, stage=stage)


def random_worker(model, draw, memory="host", tp=None):
    return Worker(model, draw, tp or draw.choice([1, 1, 2, 4]), random_stages(draw, model), memory)


def random_start(model, draw, end):
    """Encoded blocks move whole, so it is on a boundary of theirs."""
    unit = np.lcm.reduce([1, *(each.block_size for each in model.values() if is_encoded(each))])
    return int(draw.choice([0, draw.randint(0, end)]) // unit * unit)


class Engine:
    """A worker with a prefix cache. Without a `worker`, the options are those of a new one."""

    def __init__(self, store, worker=None, model=HYBRID, **options):
        self.worker = worker = worker or Worker(model, random.Random(0), **options)
        self.ranks = [PrefixCache(store, caches, model="m") for caches in worker.caches]
        layouts = {n: dataclasses.replace(it, tp_size=worker.tp) for n, it in worker.model.items()}
        self.scheduler = PrefixCache(store, layouts, model="m")

    def save(self, end, groups=None):
        self.worker.compute(end)
        tables = self.worker.tables(end)
        tables = {name: tables[name] for name in groups or tables}
        return [rank.save(TOKENS[:end], tables) for rank in self.ranks]

    def match(self, end=MAX_TOKENS):
        return self.scheduler.match(TOKENS[:end])

    def load(self, end, start=0):
        """Also checks that exactly what it reports was written, and rightly."""
        tables = self.worker.tables(end)
        [count] = {rank.load(TOKENS[:end], tables, start=start) for rank in self.ranks}
        for group in self.worker.groups:
            group.check(tables[group.name], start, count)
        return count
