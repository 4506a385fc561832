import contextlib
import os

import hypothesis
import pytest

from tensorferry.cli.worker import Worker
from tests.support import ROOT

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

os.environ["TENSORFERRY_TOKEN"] = "the tests' token"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(params=["shm", "process", "tcp"])
def transport(request):
    return request.param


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
