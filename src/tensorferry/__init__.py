"""Moves tensors between the processes of an LLM system with the fewest possible copies."""

from tensorferry.errors import (
    Aborted,
    Corrupt,
    CudaError,
    Exhausted,
    Finished,
    LayoutMismatch,
    Missing,
    PeerLost,
    StoreFull,
    TensorferryError,
    Timeout,
    Unauthorized,
    Unavailable,
)
from tensorferry.files.buffers import MmapStorage, frombuffer
from tensorferry.files.header import TensorInfo
from tensorferry.files.load import Weights, load
from tensorferry.files.save import save
from tensorferry.handoff.handles import Incoming, Offer
from tensorferry.handoff.job import Report
from tensorferry.handoff.tickets import make_ticket
from tensorferry.kv.buffer import KVBuffer
from tensorferry.kv.cache import PagedCache, StateCache
from tensorferry.kv.endpoint import KVEndpoint
from tensorferry.kv.layout import KVLayout, StateLayout, StateTensor
from tensorferry.kv.link import Link
from tensorferry.kv.prefix import PrefixCache
from tensorferry.queue.batch import Batch
from tensorferry.queue.client import Queue
from tensorferry.queue.sampler import Sampler
from tensorferry.store.client import Store

__all__ = [
    "Aborted",
    "Batch",
    "Corrupt",
    "CudaError",
    "Exhausted",
    "Finished",
    "Incoming",
    "KVBuffer",
    "KVEndpoint",
    "KVLayout",
    "LayoutMismatch",
    "Link",
    "Missing",
    "MmapStorage",
    "Offer",
    "PagedCache",
    "PeerLost",
    "PrefixCache",
    "Queue",
    "Report",
    "Sampler",
    "StateCache",
    "StateLayout",
    "StateTensor",
    "Store",
    "StoreFull",
    "TensorInfo",
    "TensorferryError",
    "Timeout",
    "Unauthorized",
    "Unavailable",
    "Weights",
    "frombuffer",
    "load",
    "make_ticket",
    "save",
]
