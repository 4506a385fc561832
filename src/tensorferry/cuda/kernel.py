"""The gather kernel: compiled by NVRTC at first use, and loaded once on each GPU."""

import functools
import pathlib
from typing import Any

import numpy as np

from tensorferry._native import address_of
from tensorferry.arguments import integer_variable
from tensorferry.cuda.driver import INSTALL, Context
from tensorferry.errors import CudaError, Unavailable

SOURCE = pathlib.Path(__file__).with_name("gather.cu")
GRID_CAP = "TENSORFERRY_GATHER_GRID"
LARGEST_GRID = 2**31 - 1  # CUDA's own limit.
_DEFAULT_GRID_CAP = 32
_THREADS = 256
_TILES_PER_BLOCK = _THREADS // 32


@functools.cache
def compile_for(architecture: int) -> bytes:
    """Machine code for sm_80, say. PTX would be refused by a driver that is older than NVRTC."""
    from cuda.bindings import nvrtc

    def call(name: str, *args: object) -> Any:
        status, *values = getattr(nvrtc, name)(*args)
        if int(status):
            raise CudaError(f"{name} failed with {status.name} ({int(status)}).")
        return values[0] if values else None

    def fetch(what: str) -> bytes:
        data = bytearray(call(f"nvrtcGet{what}Size", program))
        call(f"nvrtcGet{what}", program, data)
        return bytes(data)

    try:
        program = call("nvrtcCreateProgram", SOURCE.read_bytes(), b"gather.cu", 0, [], [])
    except (RuntimeError, OSError) as error:
        raise Unavailable(f"The gather kernel needs NVRTC ({error}): {INSTALL}") from error
    try:
        options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++17"]
        call("nvrtcCompileProgram", program, len(options), options)
        return fetch("CUBIN")
    except CudaError as error:
        log = fetch("ProgramLog").rstrip(b"\0\n").decode(errors="replace")
        raise Unavailable(
            f"NVRTC cannot compile the gather kernel for sm_{architecture}: {error} {log}\n"
            "Install an NVRTC that knows this GPU."
        ) from error
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def load(context: Context) -> object:
    module = context.call(
        "cuModuleLoadData", compile_for(context.driver.capability(context.device))
    )
    return context.call("cuModuleGetFunction", module, b"gather")


def grid_cap() -> int:
    """The most thread blocks for one launch. A lane's go ahead of the model's waiting ones."""
    return integer_variable(GRID_CAP, _DEFAULT_GRID_CAP, 1, LARGEST_GRID)


def launch(context: Context, stream: int, table: int, tiles: int, cap: int) -> None:
    """`table` is the address on the GPU of what `_native.gather_table` made."""
    arguments = np.array([table, tiles], np.uint64)
    pointers = np.array([address_of(arguments), address_of(arguments) + 8], np.uint64)
    grid, block = (min(-(-tiles // _TILES_PER_BLOCK), cap), 1, 1), (_THREADS, 1, 1)
    context.call("cuLaunchKernel", load(context), *grid, *block, 0, stream, address_of(pointers), 0)
