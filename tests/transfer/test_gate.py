"""The native gate, in orders of events that real threads meet too rarely for a test."""

import shutil
import subprocess

import pytest

from tests.support import ROOT


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_no_write_follows_a_close_at_any_step_of_a_pass(tmp_path):
    source, program = ROOT / "tests/transfer/gate_interleavings.cpp", tmp_path / "interleavings"
    build = ["g++", "-std=c++17", f"-I{ROOT}/native/copy", source, "-o", program]
    subprocess.run(build, check=True, timeout=100)
    outcomes = subprocess.check_output([program], text=True, timeout=30).split()
    assert set(outcomes) == {"refused", "awaited"}
