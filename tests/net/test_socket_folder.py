"""Processes of one host, in different network namespaces, that share a folder for sockets."""

import os
import pathlib
import socket
import sys
import tempfile

import pytest

from tensorferry import Store, Unavailable
from tests.handoff.sides import Side, Spec, hand_over, join
from tests.hosts import ADDRESSES, NEW_HOST, Cable, needs_hosts

VARIABLE = "TENSORFERRY_SOCKET_DIR"


@pytest.fixture
def folder(monkeypatch):
    with tempfile.TemporaryDirectory() as path:  # pytest's own may be too long for a socket.
        monkeypatch.setenv(VARIABLE, path)
        yield pathlib.Path(path)


class Pod:
    def open(self, spec, folder):
        os.environ[VARIABLE] = folder
        self.side = Side(spec)

    def __getattr__(self, name):
        return getattr(self.side, name)


@needs_hosts
@pytest.mark.parametrize("fastest", ["shm", pytest.param("cuda-ipc", marks=pytest.mark.slow)])
def test_pods_use_the_hosts_transports_if_they_share_the_folder(request, spawn, folder, fastest):
    if on_gpu := fastest == "cuda-ipc":
        request.getfixturevalue("double_gpu")
    pods = [spawn(Pod, python=[*NEW_HOST, sys.executable]) for _ in ADDRESSES]
    Cable(*(pod.process for pod in pods))
    for value, transport in ("", "tcp"), (str(folder), fastest):
        for pod, address in zip(pods, ADDRESSES, strict=True):
            pod.call("open", Spec(gpu=on_gpu, endpoint={"listen": f"{address}:0"}), value)
        prefill, decode = join(*pods)
        assert hand_over(prefill, decode, "written").transport == transport
        decode.call("wipe")
        decode.call("fetch", "written", prefill.call("offer", "written"))
        assert decode.call("wait", "written")[0].transport == transport
        assert decode.call("has", "written")


def test_closing_leaves_no_file(folder):
    with Side(Spec()), Store():
        assert len(os.listdir(folder)) == 2
    assert os.listdir(folder) == []


def test_the_next_listener_removes_only_the_files_of_dead_ones(folder, spawn, closing):
    killed = spawn(Side, Spec())
    [stale] = os.listdir(folder)
    closing(Side(Spec()))
    closing(socket.socket(socket.AF_UNIX)).bind(str(folder / f"{'0' * 32}.sock"))  # Starting up.
    (folder / f"{'1' * 32}.sock").write_text("not a socket")
    with socket.socket(socket.AF_UNIX) as others:
        others.bind(str(folder / "node.sock"))
    before = set(os.listdir(folder))
    killed.process.kill()
    killed.process.wait(30)
    with Side(Spec()):
        assert before - set(os.listdir(folder)) == {stale}


@pytest.mark.parametrize("name", ["absent", "long" * 30])
def test_an_unusable_folder_is_named(folder, monkeypatch, name):
    monkeypatch.setenv(VARIABLE, str(folder / name))
    with pytest.raises(Unavailable, match=f"{name}.*, in {VARIABLE}"):
        Side(Spec())
