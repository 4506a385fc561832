"""The guest has rxe0 and rxe1, on the two ends of a link. See tools/with-soft-roce."""

import contextlib
import os
import pathlib
import subprocess
import time

import pytest

from tensorferry.transfer.transports.process import Process
from tensorferry.transfer.transports.shm import Shm
from tests.handoff.conftest import here, pair  # noqa: F401
from tests.support import eventually

DEVICES = pathlib.Path("/sys/class/infiniband")


def packets(device):
    counters = DEVICES / device / "ports/1/hw_counters"
    if (counters / "lifespan").read_text().strip() != "0":  # They are cached for this many ms.
        (counters / "lifespan").write_text("0")
        time.sleep(0.05)
    return int((counters / "sent_pkts").read_text())


def ip(*commands):
    subprocess.run(
        ["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True, timeout=60
    )


def await_state(state, *devices):
    paths = [DEVICES / device / "ports/1/state" for device in devices]
    eventually(lambda: all(state in path.read_text() for path in paths), 30)


@pytest.fixture(scope="session")
def soft_roce():
    if not os.path.exists("/.soft-roce-command"):
        pytest.skip("it takes links down, so it runs only in the guest of `make test-rdma`")
    # Soft-RoCE fails a queue pair when the kernel drops one of its packets.
    pathlib.Path("/proc/sys/net/core/netdev_max_backlog").write_text("100000")


@pytest.fixture
def transport(soft_roce):
    return "rdma"


@pytest.fixture
def there(here):  # noqa: F811
    """A process takes seconds to start under emulation. Tests that need one use `spawn`."""
    return here


@pytest.fixture(scope="session")
def second_link(soft_roce):
    ip(
        "link add veth2 mtu 9000 type veth peer name veth3 mtu 9000",
        "address add 198.51.100.1/24 dev veth2",
        "address add 198.51.100.2/24 dev veth3",
        "link set veth2 up",
        "link set veth3 up",
    )
    for n in "23":
        add = ["rdma", "link", "add", f"rxe{n}", "type", "rxe", "netdev", f"veth{n}"]
        subprocess.run(add, check=True, timeout=60)
    await_state("ACTIVE", "rxe2", "rxe3")


@pytest.fixture
def hosts(monkeypatch):
    """As if each endpoint were on a host of its own."""
    for transport in (Shm, Process):
        monkeypatch.setattr(transport, "obstacle", lambda *_: "another host")


@contextlib.contextmanager
def link_down(number):
    """That of rxe0 and rxe1, or of rxe2 and rxe3, by its first device's number."""
    devices = f"rxe{number}", f"rxe{number + 1}"
    try:
        ip(f"link set veth{number} down")
        await_state("DOWN", *devices)
        yield
    finally:
        ip(f"link set veth{number} up")
        await_state("ACTIVE", *devices)
