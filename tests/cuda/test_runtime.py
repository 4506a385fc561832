"""`tensorferry.cuda`. Each call goes through NVIDIA's real bindings, which check it."""

import ast
import gc
import os
import pathlib
import signal
import subprocess
import sys

import numpy as np
import pytest

import tensorferry
from tensorferry import Corrupt, CudaError, Unavailable, cuda
from tensorferry.cuda.driver import context_of
from tensorferry.cuda.memory import Allocation
from tests.cuda.machine import Mirrored, Stall, call, capturing, count, on_gpu, read
from tests.support import ROOT, random_bits, run_python


class Importer:
    def __init__(self):
        self.cuda, self.opened = cuda.runtime(), []

    def open(self, handle):
        self.opened.append(memory := self.cuda.ipc_open(handle))
        return memory.shape, memory.dtype, memory.device, read(memory)

    def fill(self, value):
        self.cuda.memset(self.opened[-1], value)

    def close(self):
        self.opened.pop().close()

    def count(self, name):
        return count(name)


def pooled(nbytes):
    """Memory from cudaMallocAsync's allocator, which has no IPC handle."""
    address = int(call("cuMemAllocAsync", nbytes, 0))
    call("cuStreamSynchronize", 0)
    return cuda.Buffer(
        Allocation(context_of(0), address, nbytes, "cuMemFree").view((nbytes,), "uint8")
    )


def test_memory_is_set_and_copied_in_every_direction(gpu):
    assert cuda.runtime() is gpu
    first, second, data = gpu.malloc("1KiB"), gpu.malloc(1024), random_bits((16, 16), "f4")
    gpu.memset(first, 7)
    assert read(first) == bytes([7]) * 1024
    gpu.memcpy(first, data)
    gpu.memcpy(second, first)
    gpu.memcpy(first, bytes(1024))
    gpu.memcpy(back := np.empty_like(data), second)
    assert (back.tobytes(), read(first)) == (data.tobytes(), bytes(1024))


def test_streams_and_events_order_work_without_the_host_waiting(gpu):
    first, second = on_gpu(np.zeros(64, "u1")), on_gpu(np.zeros(64, "u1"))
    with gpu.stream() as other, Stall() as stall:
        gpu.memset(first, 5, stream=stall.stream)
        written = gpu.record(stall.stream)
        other.wait(written)
        gpu.memcpy(second, first, stream=other.handle)
        assert not written.done()
        assert read(second) == bytes(64)
        stall.resume()
        gpu.synchronize()
        assert written.done()
        assert read(second) == bytes([5]) * 64
    with pytest.raises(ValueError, match="stream is closed"):
        other.synchronize()


def test_a_capture_is_seen_and_is_neither_waited_for_nor_ruined(gpu):
    memory = gpu.malloc(64)
    with gpu.stream() as stream, gpu.stream() as other:
        with capturing(stream):
            assert (gpu.is_capturing(stream), gpu.is_capturing(other)) == (True, False)
            with pytest.raises(CudaError, match="outside the capture"):
                gpu.record(stream)
            gpu.memset(memory, 1, stream=other)
            other.synchronize()
        assert not gpu.is_capturing(stream.handle)


def test_a_failed_call_gives_its_name_and_cudas_code_and_text(gpu):
    expected = r"cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY \(2\): out of memory"
    with pytest.raises(CudaError, match=expected):
        gpu.malloc("1024TiB")
    assert gpu.malloc(1).nbytes == 1


def test_wrong_arguments_are_refused_before_cuda_sees_them(gpu):
    memory, closed, host = gpu.malloc(8), gpu.malloc(8), np.zeros(16, "u1")
    closed.close()
    for attempt, cause in [
        (lambda: gpu.malloc(0), "nbytes"),
        (lambda: gpu.set_device(gpu.device_count()), "device must be from 0"),
        (lambda: gpu.memset(memory, 256), "value"),
        (lambda: gpu.memset(host, 0), "on the host"),
        (lambda: gpu.memset(closed, 0), "closed"),
        (lambda: gpu.memset(memory, 0, stream="fast"), "stream must be"),
        (lambda: gpu.memcpy(memory, host), "8 bytes, but src has 16"),
        (lambda: gpu.memcpy(memory, host[::2]), "src is not contiguous"),
        (lambda: gpu.memcpy(bytes(8), memory), "dst: it is read-only"),
        (lambda: gpu.memcpy(memory, 8), "Cannot use src"),
        (lambda: gpu.memcpy(host, host), "both on the host"),
        (lambda: gpu.pin(memory), "on the host"),
        (lambda: gpu.ipc_export(host), "on a GPU"),
        (lambda: gpu.ipc_open("handle"), "must be bytes"),
        (lambda: gpu.stream().wait(None), "Expected an Event"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            attempt()
    for junk in (b"", bytes(64), gpu.ipc_export(memory)[:-1]):
        with pytest.raises(Corrupt, match="not a handle"):
            gpu.ipc_open(junk)


def test_host_memory_is_pinned_until_closed(gpu):
    host, memory = np.zeros(1 << 20, "u1"), gpu.malloc(1 << 20)
    with gpu.pin(host), gpu.stream() as stream:
        with pytest.raises(CudaError, match="ALREADY_REGISTERED"):
            gpu.pin(host)
        gpu.memset(memory, 3, stream=stream)
        gpu.memcpy(host, memory, stream=stream)
        stream.synchronize()
    assert (host == 3).all()
    gpu.pin(host).close()


def test_a_buffer_is_freed_with_its_last_view(gpu):
    memory = gpu.malloc(64)
    address, view = memory.address, memory.__dlpack__(stream=1, max_version=(1, 0))
    assert memory.__dlpack_device__() == (2, 0)
    memory.close()
    assert int(call("cuMemGetAddressRange", address)[0]) == address
    del view
    with pytest.raises(CudaError, match="cuMemGetAddressRange"):
        call("cuMemGetAddressRange", address)


def test_a_tensor_at_an_offset_in_its_allocation_is_shared_with_another_process(gpu, spawn):
    whole = Mirrored(random_bits((1 << 20,), "f4"))
    part = whole.host.view("f4")[1001:1061].reshape(3, 20)
    handle, expected = gpu.ipc_export(whole.like(part)), whole.host.copy()
    importer = spawn(Importer)
    assert importer.call("open", handle) == ((3, 20), "float32", 0, part.tobytes())
    assert importer.call("open", gpu.ipc_export(whole.memory))[3] == expected.tobytes()
    importer.call("close")
    importer.call("fill", 9)
    importer.call("close")
    expected[4004:4244] = 9
    assert (whole.pull() == expected).all()
    assert read(gpu.ipc_open(handle)) == bytes([9]) * 240  # CUDA itself would refuse this.
    del whole
    gc.collect()
    with pytest.raises(CudaError):
        gpu.ipc_open(handle)


def test_memory_without_a_handle_says_so(gpu):
    with pytest.raises(Unavailable, match=r"no IPC handle .*Expandable segments"):
        gpu.ipc_export(pooled(64))


def test_an_allocation_is_opened_once_and_on_its_own_gpu_whatever_its_number(
    double_gpu, spawn, monkeypatch
):
    whole = Mirrored(np.arange(64, dtype="u1"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    importer = spawn(Importer)
    for start in (0, 8):
        handle = double_gpu.ipc_export(whole.like(whole.host[start : start + 2]))
        assert importer.call("open", handle)[2:] == (1, bytes([start, start + 1]))
    for closes in (0, 1):
        importer.call("close")
        assert importer.call("count", "cuIpcCloseMemHandle") == closes
    assert importer.call("count", "cuIpcOpenMemHandle") == 1


def test_a_reset_or_a_fork_ends_what_was_on_the_gpu_with_an_error(gpu):
    code = """
import os, sys, warnings, tensorferry as tf
from tests.cuda.machine import read
warnings.simplefilter("ignore", DeprecationWarning)
cuda = tf.cuda.runtime()
cuda.set_device(cuda.device_count() - 1)
old = cuda.malloc(4)
if not os.fork():
    try:
        cuda.malloc(4)
    except tf.Unavailable as error:
        print("spawn" in str(error), flush=True)
    del old
    os._exit(0)
os.wait()
cuda.reset()
new = cuda.malloc(4)
try:
    cuda.memset(old, 1)
except tf.CudaError as error:
    print(type(error).__name__, "reset" in str(error))
del old  # It must not free the new memory, which may have its address.
cuda.memset(new, 2)
print(read(new).hex(), new.device == cuda.device_count() - 1)
"""
    assert run_python(code, cwd=ROOT) == "True\nCudaError True\n02020202 True\n"


def test_the_double_lets_the_host_touch_no_gpu_memory(double_gpu):
    code = """
import ctypes, resource, tensorferry
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
memory = tensorferry.cuda.runtime().malloc(8)
ctypes.string_at(memory.address, 1)
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == -signal.SIGSEGV


def test_a_driver_that_sees_no_gpu_gives_cudas_reason(double_gpu):
    code = """
import tensorferry as tf
try:
    tf.cuda.runtime()
except tf.Unavailable as error:
    print(error)
"""
    said = run_python(code, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert "cuInit failed with CUDA_ERROR_NO_DEVICE (100)" in said


def test_every_call_in_the_source_fits_its_real_signature():
    import inspect

    from cuda.bindings import driver, nvrtc

    checked = set()
    for path in pathlib.Path(tensorferry.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Call(
                    ast.Name("call") | ast.Attribute(attr="call"), [ast.Constant(str(name)), *args]
                ) if name.startswith(("cu", "nvrtc")):
                    signature = inspect.signature(
                        getattr(nvrtc if name[0] == "n" else driver, name)
                    )
                    starred = any(isinstance(argument, ast.Starred) for argument in args)
                    (signature.bind_partial if starred else signature.bind)(*args)
                    checked.add(name)
    assert {"cuLaunchKernel", "cuIpcOpenMemHandle", "nvrtcCompileProgram"} < checked
