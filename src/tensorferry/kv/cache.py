"""`PagedCache`: one rank's KV blocks, in the caller's tensors or in ours."""

from typing import Any

from tensorferry.arguments import integer
from tensorferry.kv import pools
from tensorferry.kv.layout import KVLayout, value_dim
from tensorferry.kv.memory import Memory, describe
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
        _check_layout(layout)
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
        self._memory: Memory | None = describe(layout, given)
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
        _check_layout(layout)
        blocks = integer("blocks", blocks, 1)
        return cls(layout, **pools.allocate(layout, blocks, framework, device, scale_dtype))

    def close(self) -> None:
        """Let go of the tensors. Their memory ends with the last view or endpoint that uses it."""
        self.keys = self.values = self.key_scales = self.value_scales = self._memory = None


def memory_of(cache: PagedCache) -> Memory:
    if not isinstance(cache, PagedCache):
        raise TypeError(f"Expected a PagedCache, not {type(cache).__name__}.")
    if cache._memory is None:
        raise ValueError("This PagedCache is closed.")
    return cache._memory


def _check_layout(layout: KVLayout) -> None:
    if not isinstance(layout, KVLayout):
        raise TypeError(f"layout must be a KVLayout, not {type(layout).__name__}.")
