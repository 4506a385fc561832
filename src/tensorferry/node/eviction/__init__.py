"""Chooses which blocks of chains to evict. Other cache values go least recently used first.

`blocks` keeps the order and each block's parent, `history` remembers evicted keys, and `reuse`
measures the traffic. All are used under the reactor's lock, and none does I/O.
"""

from tensorferry.node.eviction.blocks import Blocks

__all__ = ["Blocks"]
