"""Lists this machine's GPUs and times their plain copies, for `bench` and `doctor`."""

import time
from typing import Literal

import numpy as np

from tensorferry import cuda
from tensorferry.cuda.copies import gpu_named
from tensorferry.cuda.driver import load_driver

GPU_TRANSPORTS = ("cuda-ipc", "tcp")  # Those that can read a GPU's memory.


def check_gpu(device: str | None) -> str | None:
    """The GPU that --device names, or None for the CPU. It fails now if CUDA cannot start."""
    if (name := (device or "").strip().lower()) in ("", "cpu"):
        return None
    if (number := gpu_named(name, "numpy")) is None:
        raise ValueError(f"--device must be cpu, cuda or cuda:N, not {device!r}.")
    return f"cuda:{number}"


def gpu_names() -> list[str]:
    """Unavailable, with the remedy, if there are none."""
    driver = load_driver()
    devices = (driver.call("cuDeviceGet", number) for number in range(driver.devices))
    names = (driver.call("cuDeviceGetName", 256, device) for device in devices)
    return [name.partition(b"\0")[0].decode() for name in names]


class ContiguousCopy:
    """The GPU's limit: one copy of the same bytes, within it or with pinned host memory."""

    def __init__(self, nbytes: int, way: Literal["within", "to host", "from host"]) -> None:
        self._cuda = cuda.runtime()
        self._stream = self._cuda.stream()
        self._ends: list[object] = [self._cuda.malloc(nbytes)]
        if way == "within":
            self._ends.append(self._cuda.malloc(nbytes))
        else:
            self._ends.insert(way == "from host", host := np.ones(nbytes, np.uint8))
            self._pinned = self._cuda.pin(host)

    def run(self, repeats: int = 8) -> float:
        """Seconds for a copy. Several are queued, so that the time to start one hardly counts."""
        started = time.monotonic()
        for _ in range(repeats):
            self._cuda.memcpy(*self._ends, stream=self._stream)
        self._stream.synchronize()
        return (time.monotonic() - started) / repeats
