"""GPUDirect: a NIC that reads and writes GPU memory itself, with no staging."""

import contextlib
import mmap
import os
from collections.abc import Iterator

from tensorferry.cuda.driver import context_of, load_driver
from tensorferry.transfer.rdma.fabric import switch

DIRECT, FLUSH = "TENSORFERRY_GPUDIRECT", "KVCACHE_GDRCOPY_FLUSH_ENABLE"


def is_wanted() -> bool:
    return bool(switch(DIRECT))


def needs_flush(device: int) -> bool:
    """Below compute capability 9.0, a kernel may not yet see what a NIC has finished writing."""
    if (forced := switch(FLUSH)) is not None:
        return forced
    return load_driver().capability(device) < 90


def flush(device: int) -> None:
    context = context_of(device)
    target, scope = (
        context.api.CUflushGPUDirectRDMAWritesTarget,
        context.api.CUflushGPUDirectRDMAWritesScope,
    )
    context.call(
        "cuFlushGPUDirectRDMAWrites",
        target.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
        scope.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER,
    )


def pci_address(device: int) -> str:
    driver = load_driver()
    text: bytes = driver.call("cuDeviceGetPCIBusId", 16, driver.call("cuDeviceGet", device))
    return text.partition(b"\0")[0].decode()


def has_dmabuf(device: int) -> bool:
    return bool(load_driver().attribute(device, "DMA_BUF_SUPPORTED"))


@contextlib.contextmanager
def dmabuf(device: int, address: int, nbytes: int) -> Iterator[tuple[int, int, int]]:
    """The whole pages around the memory, as their address, size and descriptor."""
    context, skip = context_of(device), address % mmap.PAGESIZE
    address, nbytes = address - skip, skip + nbytes + -(skip + nbytes) % mmap.PAGESIZE
    kind = context.api.CUmemRangeHandleType.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
    fd = int(context.call("cuMemGetHandleForAddressRange", address, nbytes, kind, 0))
    try:
        yield address, nbytes, fd
    finally:
        os.close(fd)
