"""What a cache holds: keys and values for each token, or a recurrent state for each request."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tensorferry.arguments import integer
from tensorferry.tensors.dtypes import dtype_name

MAX_STATE_AXES = 6


@dataclass(frozen=True)
class KVLayout:
    """One rank's view of a model's paged KV cache. Physical order is not part of it.

    `kv_heads` counts the whole model's heads. `dtype` is a name or any framework's dtype, and is
    kept as a name. `value_dim` is `head_dim` if None, and 0 where a layer has one tensor (MLA, or
    fused K and V). `encoding` names a packing of each (block, head) cell that only a kernel knows.
    Only the last `window` tokens are moved, or those since the last multiple of `chunk`; with both,
    those since the last multiple before the window. `stage` is the layers that this rank holds.
    """

    layers: int
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: Any
    _: KW_ONLY
    tp_size: int = 1
    tp_rank: int = 0
    value_dim: int | None = None
    encoding: str | None = None
    window: int | None = None
    chunk: int | None = None
    stage: range | None = None

    def __post_init__(self) -> None:
        _check_shared_fields(self)
        checked: dict[str, Any] = {"dtype": dtype_name(self.dtype)}
        for name in "kv_heads", "head_dim":
            checked[name] = integer(name, getattr(self, name), 1)
        for name, lowest in ("value_dim", 0), ("window", 1), ("chunk", 1):
            if getattr(self, name) is not None:
                checked[name] = integer(name, getattr(self, name), lowest)
        _set(self, checked)
        if not isinstance(self.encoding, str | None):
            raise TypeError(f"encoding must be a str or None, not {self.encoding!r}.")
        _check_split(self.kv_heads, "KV heads", self.tp_size)


@dataclass(frozen=True)
class StateTensor:
    """One tensor of one layer's recurrent state, with its `shape` in the whole model.

    Along `axis` lie `segments`, each (heads, elements of a head), and TP splits each segment's
    heads as it splits KV heads. By default there is one, with a head for each index.
    """

    shape: Sequence[int]
    dtype: Any
    _: KW_ONLY
    axis: int = 0
    segments: Sequence[tuple[int, int]] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.shape, Iterable):
            raise TypeError(f"shape must be a sequence of lengths, not {self.shape!r}.")
        shape = tuple(integer("shape", length, 1) for length in self.shape)
        if not 0 < len(shape) <= MAX_STATE_AXES:
            raise ValueError(f"A state tensor has 1 to {MAX_STATE_AXES} axes, not {len(shape)}.")
        axis = integer("axis", self.axis, -len(shape), len(shape) - 1) % len(shape)
        given = [(shape[axis], 1)] if self.segments is None else self.segments
        if not isinstance(given, Sequence) or not all(
            isinstance(each, Sequence) and len(each) == 2 for each in given
        ):
            raise TypeError(f"Each segment is (heads, elements of a head), and these are {given}.")
        segments = tuple(tuple(integer("A segment", n, 1) for n in each) for each in given)
        if (total := sum(heads * width for heads, width in segments)) != shape[axis]:
            raise ValueError(
                f"The segments have {total} elements, but axis {axis} of {shape} has {shape[axis]}."
            )
        dtype = dtype_name(self.dtype)
        _set(self, {"shape": shape, "dtype": dtype, "axis": axis, "segments": segments})


@dataclass(frozen=True)
class StateLayout:
    """One rank's view of recurrent layers, each of which keeps the same `tensors` for a request.

    A prefix cache keeps states at multiples of `block_size` tokens.
    """

    layers: int
    tensors: Mapping[str, StateTensor]
    _: KW_ONLY
    block_size: int = 1
    tp_size: int = 1
    tp_rank: int = 0
    stage: range | None = None

    def __post_init__(self) -> None:
        _check_shared_fields(self)
        if not (isinstance(self.tensors, Mapping) and self.tensors) or not all(
            isinstance(name, str) and isinstance(tensor, StateTensor)
            for name, tensor in self.tensors.items()
        ):
            raise TypeError(f"tensors must map names to StateTensors, not be {self.tensors!r}.")
        _set(self, {"tensors": dict(sorted(self.tensors.items()))})
        for name, tensor in self.tensors.items():
            for heads, _ in tensor.segments or ():
                _check_split(heads, f"heads of {name!r}", self.tp_size)

    def __hash__(self) -> int:
        return hash((self.layers, *self.tensors.items(), self.tp_size, self.tp_rank, self.stage))


Layout = KVLayout | StateLayout


def value_dim(layout: KVLayout) -> int:
    return layout.head_dim if layout.value_dim is None else layout.value_dim


def held_layers(layout: Layout) -> range:
    return range(layout.layers) if layout.stage is None else layout.stage


def is_encoded(layout: Layout) -> bool:
    return isinstance(layout, KVLayout) and layout.encoding is not None


def keeps_every_token(layout: Layout) -> bool:
    return isinstance(layout, KVLayout) and layout.window is None and layout.chunk is None


def first_needed(layout: Layout, num_tokens: int) -> int:
    """The first token whose entry the model needs in order to continue after `num_tokens`.

    A state counts as the entry of the last token that went into it.
    """
    if isinstance(layout, StateLayout):
        return max(0, num_tokens - 1)
    if not (layout.window or layout.chunk):
        return 0
    first = max(0, num_tokens - (layout.window or 0))
    return first - first % (layout.chunk or 1)


def _check_shared_fields(layout: Layout) -> None:
    checked = {n: integer(n, getattr(layout, n), 1) for n in ("layers", "block_size", "tp_size")}
    checked["tp_rank"] = integer("tp_rank", layout.tp_rank, 0, checked["tp_size"] - 1)
    _set(layout, checked)
    if (stage := layout.stage) is None:
        return
    if not isinstance(stage, range):
        raise TypeError(f"stage must be a range of layers or None, not {stage!r}.")
    if stage.step != 1 or not 0 <= stage.start <= stage.stop <= layout.layers:
        raise ValueError(f"stage must be consecutive layers of the {layout.layers}, not {stage}.")


def _check_split(heads: int, what: str, tp_size: int) -> None:
    if heads % tp_size and tp_size % heads:
        raise ValueError(
            f"{heads} {what} cannot be split over tp_size={tp_size}: "
            "one must be a multiple of the other."
        )


def _set(frozen: object, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)
