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
from tensorferry.files.load import load
from tensorferry.files.save import save
from tensorferry.files.weights import Weights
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
from tensorferry.tensors.registry import register
from tensorferry.tensors.sharded import Shard
from tensorferry.weights.sync import WeightSync

__version__ = "0.1.0"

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
    "Shard",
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
    "WeightSync",
    "Weights",
    "frombuffer",
    "load",
    "make_ticket",
    "register",
    "save",
]
