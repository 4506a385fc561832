"""What a KV cache holds, and which tensor-parallel rank holds which heads."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from tensorferry.arguments import integer
from tensorferry.tensors.dtypes import dtype_name


@dataclass(frozen=True)
class KVLayout:
    """One rank's view of a model's paged KV cache. Physical order is not part of it.

    `kv_heads` counts the whole model's heads. `dtype` is a name or any framework's dtype, and is
    kept as a name. `value_dim` is `head_dim` if None, and 0 where a layer has one tensor (MLA, or
    fused K and V). `encoding` names a packing of each (block, head) cell that only a kernel knows.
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

    def __post_init__(self) -> None:
        checked: dict[str, object] = {
            name: integer(name, getattr(self, name), 1)
            for name in ("layers", "kv_heads", "head_dim", "block_size", "tp_size")
        }
        checked["tp_rank"] = integer("tp_rank", self.tp_rank, 0, self.tp_size - 1)
        checked["dtype"] = dtype_name(self.dtype)
        if self.value_dim is not None:
            checked["value_dim"] = integer("value_dim", self.value_dim, 0)
        if not isinstance(self.encoding, str | None):
            raise TypeError(f"encoding must be a str or None, not {self.encoding!r}.")
        if self.kv_heads % self.tp_size and self.tp_size % self.kv_heads:
            raise ValueError(
                f"{self.kv_heads} KV heads cannot be split over tp_size={self.tp_size}: "
                "one must be a multiple of the other."
            )
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def value_dim(layout: KVLayout) -> int:
    return layout.head_dim if layout.value_dim is None else layout.value_dim


def head_range(layout: KVLayout) -> range:
    """The model's KV heads that this rank holds. Ranks share a head when they outnumber heads."""
    return _heads(layout.kv_heads, layout.tp_size, layout.tp_rank)


def _heads(kv_heads: int, tp_size: int, tp_rank: int) -> range:
    first = tp_rank * kv_heads // tp_size
    return range(first, first + max(1, kv_heads // tp_size))


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def served_heads(tp_size: int, tp_rank: int, receiver: KVLayout) -> range:
    """The heads that a sending rank gives to a receiving rank; often none.

    Of several senders with the same head, exactly one serves each receiver.
    """
    replicas = max(1, tp_size // receiver.kv_heads)
    if tp_rank % replicas != receiver.tp_rank % replicas:
        return range(0)
    return overlap(_heads(receiver.kv_heads, tp_size, tp_rank), head_range(receiver))
