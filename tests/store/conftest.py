import subprocess
import sys

import pytest

from tensorferry import Store


@pytest.fixture(params=["shm", "tcp"])
def transport(request):
    return request.param


@pytest.fixture
def embedded(closing):
    return lambda **options: closing(Store(**options))


@pytest.fixture
def store(embedded, transport):
    return embedded(capacity="64MiB", transport=transport)


@pytest.fixture
def serve(closing):
    """Starts `tensorferry serve`. The process gets an `address`."""

    def start(*arguments, listen="127.0.0.1:0", capacity="16MiB", prefix=()):
        command = [*prefix, sys.executable, "-m", "tensorferry", "serve", "--listen", listen]
        command += ["--capacity", capacity, *map(str, arguments)]
        node = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        closing(node)
        closing(_Killing(node))
        node.address = node.stdout.readline().strip()
        return node

    return start


class _Killing:
    def __init__(self, process):
        self.process = process

    def __enter__(self):
        pass

    def __exit__(self, *_):
        if (status := self.process.poll()) is not None:  # pytest shows this if the test fails.
            print(f"The node had ended with status {status}.", self.process.stderr.read())
        self.process.kill()
