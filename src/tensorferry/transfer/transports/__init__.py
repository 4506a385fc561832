"""The transports, fastest first. `base` is their contract."""

from tensorferry.transfer.transports.base import Transport
from tensorferry.transfer.transports.cuda_ipc import CudaIpc
from tensorferry.transfer.transports.process import Process
from tensorferry.transfer.transports.shm import Shm
from tensorferry.transfer.transports.tcp import Tcp

TRANSPORTS: dict[str, Transport] = {
    "cuda-ipc": CudaIpc(),
    "shm": Shm(),
    "process": Process(),
    "tcp": Tcp(),
}


def check_demand(transport: str | None) -> str | None:
    if transport is not None and transport not in TRANSPORTS:
        raise ValueError(f"Unknown transport {transport!r}. Use one of: {', '.join(TRANSPORTS)}.")
    return transport
