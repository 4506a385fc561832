"""The GPU that a test runs on: a real one, or a double of the driver beneath the real bindings.

Most processes that tests start import this, so it leaves out pytest, which is slow to import.
"""

import contextlib
import ctypes
import functools
import gc
import os
import pathlib
import subprocess
import sys

import numpy as np

from tensorferry import cuda
from tensorferry.cuda import kernel
from tensorferry.cuda.driver import context_of, load_driver
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dtypes import dtype_name

ON_GPU = "TESTS_POOLS_ON_GPU"  # Set, in this process and its workers, where KV pools are on a GPU.
_LIBC = ctypes.CDLL(None)


def build_double(folder):
    from cuda.pathfinder import find_nvidia_header_directory

    sources = sorted(pathlib.Path(__file__).with_name("double").glob("*.cpp"))
    command = ["g++", "-std=c++20", "-fPIC", "-I", find_nvidia_header_directory("cudart")]
    command += ["-I", kernel.SOURCE.parent, "-c"]
    compilers = [
        subprocess.Popen([*command, "-O2" if path.stem == "kernel" else "-O0", path], cwd=folder)
        for path in sources
    ]
    # It takes minutes in the emulated guest of the RDMA tests.
    assert [compiler.wait(600) for compiler in compilers] == [0] * len(sources)
    link = ["g++", "-shared", "-pthread", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    subprocess.run([*link, *folder.glob("*.o")], cwd=folder, check=True, timeout=100)


@functools.cache
def _library():
    return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)


def is_double():
    return hasattr(_library(), "double_count")


def count(name):
    """How often the double has seen a call, "thread blocks", or a store of this many bytes."""
    _library().double_count.restype = ctypes.c_long
    return _library().double_count(str(name).encode())


def call(name, *args):
    return context_of(load_driver().current_device()).call(name, *args)


def free_memory():
    return call("cuMemGetInfo")[0]


class Stall:
    """A stream that runs nothing until `resume`, as if a long kernel were ahead."""

    def __init__(self):
        self.stream = cuda.runtime().stream()
        self._semaphore = ctypes.create_string_buffer(64)
        _LIBC.sem_init(self._semaphore, 0, 0)
        # Through ctypes, since cuda-bindings 13.0 to 13.4 would run `sem_wait` with the GIL held.
        stream = ctypes.c_void_p(self.stream.handle)
        context = context_of(load_driver().current_device())
        context.driver.call("cuCtxPushCurrent", context.handle)
        status = _library().cuLaunchHostFunc(stream, _LIBC.sem_wait, self._semaphore)
        context.driver.call("cuCtxPopCurrent")
        assert status == 0

    def resume(self):
        _LIBC.sem_post(self._semaphore)

    def __enter__(self):
        gc.disable()  # A free would wait for this stream, on the thread that must resume it.
        return self

    def __exit__(self, *_):
        self.resume()
        gc.enable()
        self.stream.synchronize()


@contextlib.contextmanager
def capturing(stream):
    """Raises at the end if anything has ruined the capture."""
    api = load_driver().api
    mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    call("cuStreamBeginCapture", stream.handle, mode)
    try:
        yield
    finally:
        call("cuStreamEndCapture", stream.handle)


class Mirrored:
    """Bytes on the GPU and a copy on the host, through which numpy makes and checks views."""

    def __init__(self, host, memory=None):
        self.host = host.reshape(-1).view(np.uint8)
        self.memory = memory or cuda.runtime().malloc(self.host.nbytes)
        self._queued = []
        self.push()

    def push(self, stream=None):
        if stream is None:
            return cuda.runtime().memcpy(self.memory, self.host)
        # Only a copy within the GPU is sure to be queued without the host waiting for the stream.
        self._queued.append(source := cuda.runtime().malloc(self.host.nbytes))
        cuda.runtime().memcpy(source, self.host)
        cuda.runtime().memcpy(self.memory, source, stream=stream)

    def pull(self):
        cuda.runtime().memcpy(self.host, self.memory)
        return self.host

    def like(self, view):
        """The GPU's counterpart of a view of the host's copy."""
        address = self.memory.address + view.ctypes.data - self.host.ctypes.data
        dtype, device = dtype_name(view.dtype), self.memory.device
        owner = self.memory.__dlpack__()
        return cuda.Buffer(DeviceArray(address, view.shape, view.strides, dtype, device, owner))


def on_gpu(array):
    array = np.array(array, order="C")
    return Mirrored(array).like(array)


def read(buffer):
    """The bytes of a contiguous Buffer."""
    data = bytearray(buffer.nbytes)
    cuda.runtime().memcpy(data, buffer)
    return bytes(data)


if __name__ == "__main__":
    build_double(pathlib.Path(sys.argv[1]))
