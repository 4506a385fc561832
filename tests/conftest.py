import contextlib
import os

import hypothesis
import pytest

from tensorferry import cuda
from tensorferry.cli.worker import Worker
from tests.cuda import machine
from tests.support import ROOT

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

os.environ["TENSORFERRY_TOKEN"] = "the tests' token"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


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
    return machine.require_real()


@pytest.fixture
def double_gpu(double_folder, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(double_folder), prepend=os.pathsep)
    return cuda.runtime()


@pytest.fixture(scope="session")
def double_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("double")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        machine.load_double(folder)
    return folder


@pytest.fixture
def closing():
    """Takes a context manager, and closes it after the test."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def spawn(closing):
    """Makes an object of a test class in a process of its own."""

    def start(kind, *args, **options):
        env = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
        worker = closing(Worker(f"{kind.__module__}:{kind.__name__}", *args, env=env, **options))
        worker.result()
        return worker

    return start


@pytest.fixture(scope="session")
def smollm():
    """The folder of the real SmolLM2 checkpoint."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors", "*.txt"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)
