"""Memory that an engine has registered by its address, as regions."""

import dataclasses
import secrets
from collections.abc import Iterable, Sequence

import numpy as np

from tensorferry._native import address_of
from tensorferry.cuda.driver import context_of
from tensorferry.transfer.rdma.nics import NicOptions
from tensorferry.transfer.rdma.registry import merged
from tensorferry.transfer.regions import Region, Regions, region_table
from tensorferry.transfer.shared_memory import find_segment
from tensorferry.transfer.transports.base import PeerRegion
from tensorferry.transfer.transports.rdma import Rdma


def region_at(address: int, nbytes: int, device: int | None) -> Region:
    """`device` is the process's GPU, if it has one. CUDA says whether this memory is on it."""
    if address <= 0 or nbytes <= 0 or address + nbytes >= 1 << 62:
        raise ValueError(f"Cannot register {nbytes:,} bytes at {address:#x}.")
    if device is not None:
        context = context_of(device)
        api = context.api
        attribute = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        unknown = api.CUresult.CUDA_ERROR_INVALID_VALUE  # Host memory that is not pinned.
        kind = context.call("cuPointerGetAttribute", attribute, address, unless=unknown)
        if int(kind) == int(api.CUmemorytype.CU_MEMORYTYPE_DEVICE):
            return Region(address, nbytes, None, None, device)
    return Region(address, nbytes, None, None)


class Placed:
    """Where the sorted regions of one side lie. A connection has either those on a GPU or the rest.

    Region n is number `numbers[n]` of its kind, in which it starts at `starts[n]`.
    """

    def __init__(self, regions: Sequence[PeerRegion]) -> None:
        self.table = region_table((region.address, region.nbytes) for region in regions)
        self.on_gpu = np.array([region.on_gpu for region in regions], bool)
        self.numbers = np.where(self.on_gpu, self.on_gpu.cumsum(), (~self.on_gpu).cumsum()) - 1
        self.starts = np.zeros(len(regions), np.int64)


class Registrations:
    """All that is registered at one time. It never changes, so a connection can keep it."""

    def __init__(self, registered: Iterable[Region], nic_options: NicOptions) -> None:
        self.generation = secrets.token_bytes(16)
        regions = merged(registered)
        self.described = [
            PeerRegion(region.address, region.nbytes, False, region.device is not None)
            for region in regions
        ]
        # Each of these is indexed by whether the memory is on the GPU.
        kinds = [[r for r in regions if (r.device is not None) == gpu] for gpu in (False, True)]
        self.writable = list(map(Regions, kinds))
        self.rdma = [Rdma(nic_options, pool) for pool in self.writable]

        self.as_source = Placed(self.described)
        segments: dict[int, tuple[int, Region]] = {}
        for number in np.flatnonzero(~self.as_source.on_gpu):
            region = regions[number]
            whole = _shared_whole(region)
            place, _ = segments.setdefault(whole.address, (len(segments), whole))
            self.as_source.numbers[number] = place
            self.as_source.starts[number] = region.address - whole.address
        self.readable = [Regions(whole for _, whole in segments.values()), self.writable[True]]


def _shared_whole(region: Region) -> Region:
    """Our own shared memory is exposed by its descriptor, and so a segment at a time."""
    segment = find_segment(region.address, region.address + region.nbytes)
    if segment is None:
        return region
    fd, memory = segment
    return dataclasses.replace(
        region, address=address_of(memory), nbytes=memory.nbytes, fd=fd, owner=memory
    )
