"""The transports, fastest first. `base` is their contract."""

from tensorferry.transfer.transports.base import Transport
from tensorferry.transfer.transports.cuda_ipc import CudaIpc
from tensorferry.transfer.transports.process import Process
from tensorferry.transfer.transports.rdma import Rdma
from tensorferry.transfer.transports.shm import Shm
from tensorferry.transfer.transports.tcp import Tcp


def transports(rdma: Rdma, streams: int = 1, demand: str | None = None) -> dict[str, Transport]:
    tcp = Tcp(streams)
    within_host: dict[str, Transport] = {"cuda-ipc": CudaIpc(), "shm": Shm(), "process": Process()}
    return within_host | {"rdma": rdma if demand else rdma.with_fallback(tcp), "tcp": tcp}


TRANSPORTS = tuple(transports(Rdma()))


def check_demand(transport: str | None) -> str | None:
    if transport is not None and transport not in TRANSPORTS:
        raise ValueError(f"Unknown transport {transport!r}. Use one of: {', '.join(TRANSPORTS)}.")
    return transport
