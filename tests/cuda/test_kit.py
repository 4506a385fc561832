"""What running from tools/run-gpu-kit depends on."""

import importlib
import shutil
import subprocess
import sys

import pytest

from benchmarks.contender import Contender
from tests.support import ROOT

VERSION = "{}.{}".format(*sys.version_info)


class Importer:
    def __init__(self, name):
        self.module = importlib.import_module(name)

    def path(self):
        return self.module.__file__


def test_a_tests_child_keeps_pythonpath(spawn, tmp_path, monkeypatch):
    (tmp_path / "carried.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert spawn(Importer, "carried").call("path") == str(tmp_path / "carried.py")


def test_a_benchmarks_child_keeps_pythonpath(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, types\n"
        "sys.modules['benchmarks.sides.carried'] = types.SimpleNamespace(Side=str)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with Contender() as contender:
        [worker] = contender.workers(("carried:Side", "found"))
        assert worker.call("upper") == "FOUND"


@pytest.mark.slow
def test_the_parts_hold_each_gpu_test_once():
    def collect(*options):
        command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu", *options]
        command.append("tests/handoff/test_races.py")
        listed = subprocess.check_output(command, cwd=ROOT, text=True, timeout=100)
        return [line for line in listed.splitlines() if "::" in line]

    first, second = collect("--part", "1/2"), collect("--part", "2/2")
    assert abs(len(first) - len(second)) <= 1
    assert sorted(first + second) == sorted(collect())


@pytest.mark.parametrize(
    ("packed_for", "remedy"),
    [(None, "Make it with tools/pack-gpu-kit"), ("3.9", f"run tools/pack-gpu-kit {VERSION}")],
)
def test_a_kit_that_is_missing_or_for_another_python_is_refused(tmp_path, packed_for, remedy):
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    if packed_for:
        (tmp_path / ".gpu-kit").mkdir()
        (tmp_path / ".gpu-kit/python-version").write_text(packed_for)
    command = ["env", f"PYTHON={sys.executable}", tmp_path / "tools/run-gpu-kit", "test"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert remedy in done.stderr
