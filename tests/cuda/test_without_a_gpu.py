"""NVIDIA's real bindings and compiler, with no driver beneath them."""

import ctypes
import os

import pytest

from tensorferry import Unavailable
from tensorferry.cuda import find_loaded_library, kernel
from tests.support import run_cli, run_python

NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
EVERY_WAY_IN = """
import numpy as np, tensorferry as tf
tf.save({"w": np.ones(2)}, "w")
for attempt in (
    tf.cuda.runtime,
    lambda: tf.PagedCache.allocate(tf.KVLayout(1, 1, 8, 4, "float16"), 2, device="cuda"),
    lambda: tf.load("w", device="cuda:0"),
):
    try:
        attempt()
    except tf.Unavailable as error:
        print(error)
"""


@pytest.mark.parametrize("architecture", [80, 90])
def test_nvrtc_compiles_the_kernel(architecture):
    cubin = kernel.compile_for(architecture)
    assert cubin.startswith(b"\x7fELF")
    assert b".text.gather\0" in cubin
    assert f"sm_{architecture}".encode() in cubin


def test_a_gpu_that_nvrtc_does_not_know_is_named():
    with pytest.raises(Unavailable, match=r"for sm_11: nvrtcCompileProgram failed .*architecture"):
        kernel.compile_for(11)


def test_with_no_driver_or_no_gpu_every_way_in_gives_the_remedy(tmp_path):
    errors = run_python(EVERY_WAY_IN, cwd=tmp_path, env=NO_GPU).splitlines()
    assert len(errors) == 3
    assert all("CUDA cannot start" in error and "nvidia-smi" in error for error in errors)
    done = run_cli("demo", "--device", "cuda", env=NO_GPU)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "CUDA cannot start" in done.stderr


def test_with_no_bindings_every_way_in_names_the_extra(tmp_path):
    errors = run_python(f"import sys; sys.modules['cuda'] = None\n{EVERY_WAY_IN}", cwd=tmp_path)
    assert errors.count("pip install 'tensorferry[cuda]'") == 3


def test_importing_loads_nothing_of_cuda_and_a_loaded_runtime_is_found():
    code = """
import sys
from tensorferry.cuda import find_loaded_library as find
print("cuda" in sys.modules, find("libcudart"), find("libcuda"))
from cuda.pathfinder import load_nvidia_dynamic_lib
loaded = load_nvidia_dynamic_lib("cudart").abs_path
import os
print(os.path.samefile(find("libcudart"), loaded), find("libcudar"))
"""
    assert run_python(code) == "False None None\nTrue None\n"


def test_a_library_is_found_under_a_wheels_name_and_an_odd_folder(tmp_path):
    import _json

    folder = tmp_path / "site packages"
    folder.mkdir()
    path = folder / "libodd-d0da41ae.so.11.0"
    with open(getattr(_json, "__file__", None) or find_loaded_library("libm"), "rb") as library:
        path.write_bytes(library.read())
    assert find_loaded_library("libodd") is None
    ctypes.CDLL(path)
    assert find_loaded_library("libodd") == str(path)
    path.unlink()
    assert find_loaded_library("libodd") == str(path)
