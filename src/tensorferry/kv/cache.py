"""`PagedCache` and `StateCache`: one rank's blocks or states, in any tensors."""

from collections.abc import Mapping
from typing import Any

from tensorferry.arguments import integer
from tensorferry.kv import pools
from tensorferry.kv.groups import by_name
from tensorferry.kv.layout import KVLayout, StateLayout, value_dim
from tensorferry.kv.memory import CacheMemory, GroupedMemory, describe
from tensorferry.lifetime import Closing


class PagedCache(Closing):
    """One rank's KV blocks, as views of the caller's own tensors.

    `keys[layer]` and `values[layer]` are [blocks, block_size, this rank's heads, dim], and scales
    are [blocks, block_size, heads], all with any strides. Each argument is a sequence with a tensor
    for each layer, or one tensor with a leading axis of layers. All are in host memory, or all on
    one device.
    """

    def __init__(
        self,
        layout: KVLayout,
        keys: Any,
        values: Any = None,
        *,
        key_scales: Any = None,
        value_scales: Any = None,
    ) -> None:
        _check_layout(layout, KVLayout)
        if value_dim(layout) and values is None:
            raise ValueError("values is None, so the layout needs value_dim=0.")
        if not value_dim(layout) and (values is not None or value_scales is not None):
            raise ValueError("The layout has value_dim=0, so values and value_scales must be None.")
        self.layout = layout
        self.keys, self.values = keys, values
        self.key_scales, self.value_scales = key_scales, value_scales
        given = {"keys": keys} | {
            name: getattr(self, name)
            for name in ("values", "key_scales", "value_scales")
            if getattr(self, name) is not None
        }
        self._memory: CacheMemory | None = describe(layout, given)
        self.blocks = self._memory.geometry.blocks

    @classmethod
    def allocate(
        cls,
        layout: KVLayout,
        blocks: int,
        *,
        framework: str = "numpy",
        device: object = None,
        scale_dtype: object = None,
    ) -> "PagedCache":
        """A zeroed cache in shared memory or on a GPU, of the kind that is fastest to send from.

        Heads are outermost in a block. With `scale_dtype`, it has quantisation scales too.
        """
        _check_layout(layout, KVLayout)
        blocks = integer("blocks", blocks, 1)
        return cls(layout, **pools.paged(layout, blocks, framework, device, scale_dtype))

    def close(self) -> None:
        """Let go of the tensors. Their memory ends with the last view or endpoint that uses it."""
        self.keys = self.values = self.key_scales = self.value_scales = self._memory = None

    def __repr__(self) -> str:
        state, layout = "" if self._memory else "closed ", self.layout
        return (
            f"<{state}PagedCache of {self.blocks:,} blocks of {layout.block_size} tokens, "
            f"{layout.layers} layers, {layout.dtype}>"
        )


class StateCache(Closing):
    """One rank's recurrent states, as views of the caller's own tensors. A request has one slot.

    `tensors[name][layer]` is [slots, *this rank's part of that tensor], with any strides.
    """

    def __init__(self, layout: StateLayout, tensors: Mapping[str, Any]) -> None:
        _check_layout(layout, StateLayout)
        if not isinstance(tensors, Mapping) or tensors.keys() != layout.tensors.keys():
            raise ValueError(f"tensors must be a dict with just the names {list(layout.tensors)}.")
        self.layout = layout
        self.tensors = {name: tensors[name] for name in layout.tensors}
        self._memory: CacheMemory | None = describe(layout, self.tensors)
        self.slots = self._memory.geometry.blocks

    @classmethod
    def allocate(
        cls, layout: StateLayout, slots: int, *, framework: str = "numpy", device: object = None
    ) -> "StateCache":
        """Zeroed states in shared memory or on a GPU, of the kind that is fastest to send from."""
        _check_layout(layout, StateLayout)
        return cls(layout, pools.states(layout, integer("slots", slots, 1), framework, device))

    def close(self) -> None:
        """Let go of the tensors. Their memory ends with the last view or endpoint that uses it."""
        self.tensors, self._memory = {}, None

    def __repr__(self) -> str:
        state = "" if self._memory else "closed "
        return f"<{state}StateCache of {self.slots:,} slots: {list(self.layout.tensors)}>"


Cache = PagedCache | StateCache


def memory_of(cache: Cache) -> CacheMemory:
    if not isinstance(cache, Cache):
        raise TypeError(f"Expected a PagedCache or a StateCache, not {type(cache).__name__}.")
    if cache._memory is None:
        raise ValueError(f"This {type(cache).__name__} is closed.")
    return cache._memory


def grouped(caches: Cache | Mapping[str, Cache]) -> GroupedMemory:
    named: dict[str, Cache] = by_name(caches)
    return GroupedMemory({name: memory_of(cache) for name, cache in named.items()})


def _check_layout(layout: object, kind: type) -> None:
    if not isinstance(layout, kind):
        raise TypeError(f"layout must be a {kind.__name__}, not {type(layout).__name__}.")
