import argparse
import contextlib
import ctypes
import fcntl
import gc
import os
import re
import sys

import hypothesis
import pytest

from tensorferry import Unavailable, cuda
from tensorferry.cli.worker import Worker
from tests.cuda import machine
from tests.environment import python_path

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

os.environ["TENSORFERRY_TOKEN"] = "the tests' token"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

_IS_PARALLEL = "PYTEST_XDIST_WORKER" in os.environ
# These files take longest, so a parallel run starts with them, and ends with no worker idle.
_LONGEST = (
    "tests/soak/test_soak.py",
    "tests/cli/test_demo.py",
    "tests/kv/test_reshard.py",
    "tests/store/test_concurrency.py",
    "tests/test_docs.py",
    "tests/test_limits.py",
    "tests/node/test_daemon.py",
    "tests/queue/test_faults.py",
    "tests/queue/test_disk.py",
)


def _part(text):
    found = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not N/M with N from 1 to M, such as 2/4")
    return slice(int(found[1]) - 1, None, int(found[2]))


def pytest_addoption(parser):
    parser.addoption("--part", type=_part, metavar="N/M", help="run the Nth of M equal shares")


@pytest.hookimpl(trylast=True)  # After -m and -k have chosen.
def pytest_collection_modifyitems(config, items):
    if part := config.getoption("part"):
        kept = items[part]
        del items[part]
        config.hook.pytest_deselected(items=list(items))
        items[:] = kept
    if _IS_PARALLEL:
        items.sort(key=lambda item: not item.nodeid.startswith(_LONGEST))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


_frozen_modules = 0


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Exempts what large imports have made from garbage collection, which they slow tenfold."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 200:
        _frozen_modules = len(sys.modules)
        gc.collect()
        gc.freeze()


# The hand-off's suite runs with pools on a GPU too. On the double, most of that is left to
# `make test-slow`, since each process takes a second to compile the kernel.
_SLOW = pytest.mark.slow
_TRANSPORTS = [
    "shm",
    "process",
    "tcp",
    pytest.param("cuda-ipc double", marks=_SLOW),
    pytest.param("tcp double", marks=_SLOW),
    pytest.param("cuda-ipc real", marks=pytest.mark.gpu),
    pytest.param("tcp real", marks=pytest.mark.gpu),
]


@pytest.fixture(params=_TRANSPORTS)
def transport(request, monkeypatch):
    name, _, kind = request.param.partition(" ")
    if kind:
        if marker := request.node.get_closest_marker("host_only"):
            pytest.skip(*marker.args)
        request.getfixturevalue(f"{kind}_gpu")
        monkeypatch.setenv(machine.ON_GPU, "1")
    return name


@pytest.fixture(params=["double", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """CUDA's runtime: on the double in `make test`, and on a GPU in `make test-gpu`."""
    return request.getfixturevalue(f"{request.param}_gpu")


@pytest.fixture
def real_gpu():
    try:
        runtime = cuda.runtime()
    except Unavailable as error:
        pytest.skip(str(error))
    # `tools/run-gpu-kit --double` sets the variable.
    if machine.is_double() and "TESTS_DOUBLE_AS_GPU" not in os.environ:
        pytest.skip("the double is loaded in this process; run `make test-gpu`")
    return runtime


@pytest.fixture
def double_gpu(double_folder, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(double_folder), prepend=os.pathsep)
    return cuda.runtime()


@pytest.fixture(scope="session")
def double_folder(made_once):
    """Loads the double of CUDA's driver. Other processes find it here, by LD_LIBRARY_PATH."""
    if found := cuda.find_loaded_library("libcuda"):
        pytest.skip(f"the double cannot stand in for {found}, which is loaded already")
    folder = made_once("double", machine.build_double)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        ctypes.CDLL(folder / "libcuda.so.1")
        cuda.runtime()
    return folder


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Returns a folder that `fill` has filled, once for all the workers of a parallel run."""
    shared = tmp_path_factory.getbasetemp()
    if _IS_PARALLEL:
        shared = shared.parent

    def make(name, fill):
        with open(shared / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (shared / name).exists():
                fill(draft := tmp_path_factory.mktemp(name))
                draft.rename(shared / name)
        return shared / name

    return make


@pytest.fixture
def closing():
    """Takes a context manager, and closes it after the test."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def spawn(closing):
    """Makes an object of a test class in a process of its own."""

    def start(kind, *args, **options):
        env = os.environ | {"PYTHONPATH": python_path(), "OPENBLAS_NUM_THREADS": "1"}
        worker = closing(Worker(f"{kind.__module__}:{kind.__name__}", *args, env=env, **options))
        worker.result()
        return worker

    return start


def _download(model):
    from huggingface_hub import snapshot_download

    return snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])


@pytest.fixture(scope="session")
def distilgpt2():
    """The folder of the only checkpoint that `make test` downloads. It is in float32."""
    return _download("distilbert/distilgpt2")


@pytest.fixture(scope="session")
def distilgpt2_bfloat16(distilgpt2, made_once):
    """The same weights, as torch casts them and the safetensors library writes them."""
    from safetensors.torch import load_file, save_file

    def cast(folder):
        weights = load_file(os.path.join(distilgpt2, "model.safetensors"))
        save_file({name: w.bfloat16() for name, w in weights.items()}, folder / "model.safetensors")

    return made_once("bfloat16", cast)


@pytest.fixture(scope="session")
def smollm():
    """The folder of SmolLM2's checkpoint, for the slow tests and those of the engines."""
    return _download("HuggingFaceTB/SmolLM2-135M-Instruct")
