"""Another user, with its own PID, network, IPC and mount namespaces, given a socket and token."""

import os
import pathlib
import subprocess
import sys

import pytest

from tensorferry import PeerLost, Store, Unauthorized
from tests.handoff.sides import Side, Spec, hand_over, join
from tests.store.clients import MIB, Client, is_patterned, patterned
from tests.support import can_run, eventually

USER = 54321
# The one capability lets it read a Python that is in root's home. It gives no right to write, and
# so none to connect to a socket.
CONTAINER = [
    *("unshare", "--pid", "--net", "--ipc", "--mount-proc", "--kill-child"),
    *("setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups", "--pdeathsig=keep"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]

pytestmark = pytest.mark.skipif(
    not (os.environ.get("CI") or can_run(*CONTAINER, "true")),
    reason="needs root and util-linux, to make a container",
)


class Tenant(Client):
    def identity(self):
        return os.getpid(), os.getuid(), os.readlink("/proc/self/ns/net")

    def mapping_of(self, key):
        """The name of the mapping that a held view points into."""
        for line in pathlib.Path("/proc/self/maps").read_text().splitlines():
            low, high = (int(end, 16) for end in line.split()[0].split("-"))
            if low <= self.held[key].ctypes.data < high:
                return line.split(maxsplit=5)[-1]
        return None


def test_a_client_in_a_container_gets_shared_memory(spawn, closing, tmp_path, monkeypatch):
    path = str(tmp_path / "node.sock")
    (tmp_path / "token").write_text("the pod's token\n")
    monkeypatch.setenv("TENSORFERRY_TOKEN", "")
    monkeypatch.setenv("TENSORFERRY_TOKEN_FILE", str(tmp_path / "token"))
    command = [sys.executable, "-m", "tensorferry", "serve", "--listen", path, "--capacity", "8MiB"]
    node = closing(subprocess.Popen(command, stdout=subprocess.DEVNULL, umask=0o077))
    try:
        tenant = spawn(Tenant, None, python=[*CONTAINER, sys.executable])
        pid, user, network = tenant.call("identity")
        assert (pid, user) == (1, USER)
        assert network != os.readlink("/proc/self/ns/net")
        eventually(lambda: os.path.exists(path) and os.stat(path).st_mode & 0o2, 60)
        with pytest.raises(Unauthorized):
            tenant.call("open", path, token="wrong")
        tenant.call("open", path)
        host = closing(Store(path))

        tenant.call("set", "theirs", patterned(1))
        host.set("ours", patterned(2))
        tenant.call("hold", "ours")
        assert tenant.call("stats")["transport"] == "shm"
        assert tenant.call("mapping_of", "ours").startswith("/memfd:tensorferry")
        assert is_patterned(host.get("theirs"), 1)

        for number in range(3, 20):  # Twice the capacity, so only its pin keeps the view whole.
            host.set("ours", patterned(number, MIB))
        assert tenant.call("holds", "ours", 2)
    finally:
        node.kill()
    node.wait(30)
    with pytest.raises(PeerLost):
        tenant.call("get", "theirs")
    assert tenant.call("holds", "ours", 2)


def test_an_engine_in_a_container_hands_off_by_shared_memory(spawn, closing, tmp_path):
    outside = closing(Side(Spec(endpoint={"listen": str(tmp_path / "kv.sock")})))
    inside = spawn(Side, Spec(), python=[*CONTAINER, sys.executable])
    assert hand_over(*join(inside, outside), "written").transport == "shm"

    outside.compute("fetched")
    inside.call("wipe")
    inside.call("fetch", "fetched", outside.offer("fetched"))
    assert inside.call("wait", "fetched")[0].transport == "shm"
    assert inside.call("has", "fetched")
