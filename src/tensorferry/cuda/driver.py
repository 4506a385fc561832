"""Checked calls into the CUDA driver, each made in the primary context of one GPU.

Every libcudart in a process uses those same contexts. So memory and streams are shared with any
framework, whichever runtime it has loaded, and no second runtime is ever loaded beside it.
"""

import contextlib
import os
import re
import threading
import weakref
from collections.abc import Callable
from typing import Any

from tensorferry.errors import CudaError, Unavailable
from tensorferry.lifetime import Origin, PerProcess

INSTALL = "pip install 'tensorferry[cuda]'"


def find_loaded_library(name: str) -> str | None:
    """The path of a library, such as "libcudart", if this process has loaded it."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a str such as 'libcudart', not {type(name).__name__}.")
    # Wheels add a hash to the names of the libraries that they bundle.
    pattern = re.compile(re.escape(name) + r"((-[\w.]+)?\.so)?(\.\d+)*")
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            path = os.fsdecode(b"".join(line.rstrip(b"\n").split(maxsplit=5)[5:]))
            path = path.removesuffix(" (deleted)")
            if path.startswith("/") and pattern.fullmatch(os.path.basename(path)):
                return path
    return None


class Driver:
    def __init__(self) -> None:
        try:
            from cuda.bindings import driver as api
        except ImportError as error:
            raise Unavailable(f"GPU memory needs NVIDIA's bindings ({error}): {INSTALL}") from error
        self.api: Any = api
        self.origin = Origin()
        try:
            self.call("cuInit", 0)
            self.devices: int = self.call("cuDeviceGetCount")
        except (RuntimeError, OSError) as error:  # The bindings' own, for a missing library, too.
            raise Unavailable(
                f"CUDA cannot start: {str(error).rstrip('.')}. Check that nvidia-smi works here, "
                "that a container was given the GPU (--gpus), and CUDA_VISIBLE_DEVICES."
            ) from error
        self._contexts: dict[int, Context] = {}
        self._lock = threading.RLock()

    def call(self, name: str, *args: object, unless: object = None) -> Any:
        """What the call returns beside its status, or else True. False if it gives `unless`."""
        status, *values = getattr(self.api, name)(*args)
        if not int(status):
            return tuple(values) if len(values) > 1 else values[0] if values else True
        if status == unless:
            return False
        text = self.api.cuGetErrorString(status)[1] or b"unknown error"
        raise CudaError(f"{name} failed with {status.name} ({int(status)}): {text.decode()}.")

    def check_process(self) -> None:
        if not self.origin.is_here():
            raise Unavailable(
                "CUDA cannot be used in a child that was forked after its parent had used it. "
                "Start the process with the 'spawn' method."
            )

    def context(self, device: int) -> "Context":
        if found := self._contexts.get(device):
            return found
        if not 0 <= device < self.devices:
            raise Unavailable(f"There is no GPU {device}: this process sees {self.devices}.")
        with self._lock:
            if device not in self._contexts:
                self._contexts[device] = Context(self, device)
            return self._contexts[device]

    def current_device(self) -> int:
        """The calling thread's, as `set_device` or a framework left it."""
        return int(self.call("cuCtxGetDevice")) if int(self.call("cuCtxGetCurrent")) else 0

    def uuid(self, device: int) -> bytes:
        """Unlike a GPU's number, this is the same in every process."""
        return bytes(self.call("cuDeviceGetUuid", self.call("cuDeviceGet", device)).bytes)

    def capability(self, device: int) -> int:
        """Compute capability 8.6 is 86."""
        major = self.attribute(device, "COMPUTE_CAPABILITY_MAJOR")
        return 10 * major + self.attribute(device, "COMPUTE_CAPABILITY_MINOR")

    def attribute(self, device: int, name: str) -> int:
        """`name` is what follows CU_DEVICE_ATTRIBUTE_."""
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", attribute, self.call("cuDeviceGet", device)))

    def reset(self, device: int) -> None:
        with self._lock:
            if found := self._contexts.pop(device, None):
                found.alive = False
            self.call("cuDevicePrimaryCtxReset", self.call("cuDeviceGet", device))


class Context:
    """One GPU, until it is reset. Any thread may call it, and keeps its own current device."""

    def __init__(self, driver: Driver, device: int) -> None:
        self.driver = driver
        self.api = driver.api
        self.device = device
        self.alive = True
        self.handle = driver.call("cuDevicePrimaryCtxRetain", driver.call("cuDeviceGet", device))
        self._relaxed = self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

    def check(self) -> None:
        self.driver.check_process()
        if not self.alive:
            raise CudaError(f"GPU {self.device} has been reset, which ended all that was on it.")

    def call(self, name: str, *args: object, unless: object = None) -> Any:
        self.check()
        call = self.driver.call
        call("cuCtxPushCurrent", self.handle)
        try:
            # Otherwise a wait on one of our streams would ruin a graph that an engine is capturing.
            mode = call("cuThreadExchangeStreamCaptureMode", self._relaxed)
            try:
                return call(name, *args, unless=unless)
            finally:
                self.api.cuThreadExchangeStreamCaptureMode(mode)
        finally:
            self.api.cuCtxPopCurrent()

    def release_with(self, owner: object, name: str, handle: object) -> Callable[[], object]:
        """Make the call once `owner` has died, or sooner through the function returned."""
        finalizer = weakref.finalize(owner, self._release, name, handle)
        finalizer.atexit = False
        return finalizer

    def _release(self, name: str, handle: object) -> None:
        # After a reset, a fork or a fault of the GPU, there is nothing left to release.
        with contextlib.suppress(CudaError, Unavailable):
            self.call(name, handle)


_driver: Driver | None = None
_loading = PerProcess(threading.Lock)


def load_driver() -> Driver:
    """The bindings take the driver that the process has loaded, or else the installed one."""
    global _driver
    if _driver is None:
        with _loading.mine():
            _driver = _driver or Driver()
    _driver.check_process()
    return _driver


def context_of(device: int) -> Context:
    return load_driver().context(device)
