"""Flags and variables as shells, unit files and manifests pass them."""

import os
import select
import subprocess
import sys

import pytest

from tensorferry import Store
from tensorferry.cli import main


def test_serve_takes_padded_and_empty_settings(tmp_path):
    flags = {"listen": " 127.0.0.1:0\n", "advertise": "localhost \n", "capacity": "1e6"}
    flags |= {"dir": "~/data\r\n", "disk-capacity": "1.5 GB", "metrics": " "}
    command = [sys.executable, "-m", "tensorferry", "serve"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    env = os.environ | {"HOME": str(tmp_path), "TENSORFERRY_DIRECTORY": "\n"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as node:
        try:
            assert select.select([node.stdout], [], [], 60)[0]
            address = node.stdout.readline()
            assert address.startswith("localhost:")
            with Store(address) as store:
                assert store.stats()["capacity"] == 1_000_000
        finally:
            node.kill()
    assert os.listdir(tmp_path) == ["data"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["serve", "--listen", "7460"], "--listen must be"),
        (["serve", "--advertise", "10.0.0.5 172.17.0.1"], "--advertise must be one host"),
        (["serve", "--metrics", "9090"], "--metrics must be 'host:port'"),
        (["serve", "--capacity", "nan"], "capacity must be"),
        (["serve", "--disk-capacity", "0.8"], "disk_capacity must be"),
        (["serve", "--dir", " "], "--dir is empty"),
        (["bench", "--listen", "h:1-2"], "--listen must be"),
        (["bench", "--listen", "127.0.0.1:0", "--device", "0"], "--device must be"),
        (["ls", "127.0.0.1:0"], "address must have the port"),
        (["demo", "--model", ""], "--model is empty"),
        (["inspect", ""], "PATH is empty"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_wrong_flag_is_named_before_anything_starts(tmp_path, monkeypatch, words, cause):
    folder = ["--dir", str(tmp_path / "data")] if words[0] == "serve" else []
    monkeypatch.setattr(sys, "argv", ["tensorferry", words[0], *folder, *words[1:]])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it.
    with pytest.raises(SystemExit, match=cause):
        main()
    assert os.listdir(tmp_path) == []
