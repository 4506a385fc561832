"""Open NICs, and the memory that is registered with them."""

import importlib
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorferry._native import address_of
from tensorferry.cuda.lanes import SLOT_BYTES, SLOTS, borrow
from tensorferry.errors import CudaError, Unavailable
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.plan import Numbers
from tensorferry.transfer.rdma import gpu
from tensorferry.transfer.rdma.nics import Nic
from tensorferry.transfer.regions import Region

if TYPE_CHECKING:
    from tensorferry import _verbs


def verbs() -> Any:
    try:
        return importlib.import_module("tensorferry._verbs")
    except ImportError as error:
        raise Unavailable(
            f"the verbs module is missing ({error}); install libibverbs-dev and ibverbs-providers "
            "(or rdma-core-devel), and then tensorferry again"
        ) from None


class Keys(NamedTuple):
    """Rows of (address, size, key), and what must live for those to stay valid."""

    table: Numbers
    held: object

    def __add__(self, other: "Keys") -> "Keys":  # type: ignore[override]
        table = np.concatenate([self.table, other.table])
        return Keys(table[table[:, 0].argsort()], (self.held, other.held))


def merged(regions: Iterable[Region]) -> list[Region]:
    """Sorted and disjoint. The layers of an engine's cache often span the same memory."""
    spans: list[Region] = []
    for region in sorted(regions, key=lambda region: region.address):
        last = spans[-1] if spans else None
        if last and region.address < last.address + last.nbytes:
            nbytes = max(last.nbytes, region.address + region.nbytes - last.address)
            spans[-1] = Region(last.address, nbytes, None, (last.owner, region.owner), last.device)
        else:
            spans.append(region)
    return spans


class Registry:
    """Thread-safe. Memory stays registered for as long as this, or any Keys for it, lives."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._devices: dict[str, _verbs.Device] = {}
        self._kept: dict[tuple[str, int, int, bool], tuple[_verbs.Registration, Region]] = {}

    def rail(self, nic: Nic, *, serves: bool) -> "_verbs.Rail":
        """Get its keys afterwards: a device that was reset is opened again, and has new ones."""
        with self._lock:
            if (device := self._devices.get(nic.name)) and not device.is_alive():
                del self._devices[nic.name]
                self._kept = {
                    name: kept for name, kept in self._kept.items() if name[0] != nic.name
                }
            device = self._device(nic)
        rail: _verbs.Rail = verbs().Rail(device, nic.port, nic.gid_index, nic.pkey_index, serves)
        return rail

    def keys(self, nic: Nic, regions: Iterable[Region], *, exposed: bool, keep: bool) -> Keys:
        """Registers regions, for peers to read if `exposed`; unless `keep`, while the Keys live."""
        held = []
        with self._lock:
            for region in merged(regions):
                name = nic.name, region.address, region.nbytes, exposed
                held.append(self._kept.get(name) or (self._register(nic, region, exposed), region))
                if keep:
                    self._kept[name] = held[-1]
        rows = [(region.address, region.nbytes, found.key) for found, region in held]
        return Keys(np.array(rows, np.int64).reshape(-1, 3), held)

    def slot_keys(self, nic: Nic, chunk: Array, *, exposed: bool) -> Keys:
        """For the whole staging slot that starts with the chunk. Slots are few, and are kept."""
        slot = Region(address_of(chunk), SLOT_BYTES, None, chunk)
        return self.keys(nic, [slot], exposed=exposed, keep=True)

    def register_slots(self, nic: Nic, device: int, *, exposed: bool) -> None:
        """If they do not fit in locked memory, find that out before the rail is in use."""
        with borrow(device) as lane:
            for number in range(SLOTS):
                self.slot_keys(nic, lane.slot(number), exposed=exposed)

    def _device(self, nic: Nic) -> "_verbs.Device":
        with self._lock:
            if nic.name not in self._devices:
                self._devices[nic.name] = verbs().Device(nic.name)
            return self._devices[nic.name]

    def _register(self, nic: Nic, region: Region, exposed: bool) -> "_verbs.Registration":
        make: type[_verbs.Registration] = verbs().Registration
        device, relaxed = self._device(nic), nic.relaxed_ordering
        if region.device is None:
            return make(device, region.address, region.nbytes, exposed, False, -1, relaxed)
        # NVIDIA recommends DMA-BUF, which needs no module beside the driver's own.
        reason = "the GPU or its driver lacks it"
        try:
            if gpu.has_dmabuf(region.device):
                with gpu.dmabuf(region.device, region.address, region.nbytes) as (start, size, fd):
                    return make(device, start, size, exposed, True, fd, relaxed)
        except CudaError as error:
            reason = str(error).rstrip(".")
        except OSError as error:
            reason = str(error.strerror)
        try:
            return make(device, region.address, region.nbytes, exposed, True, -1, relaxed)
        except OSError as error:
            error.strerror = f"DMA-BUF: {reason}; nvidia-peermem: {error.strerror}"
            raise
