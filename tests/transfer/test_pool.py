import os
import shutil
import subprocess

import numpy as np
import pytest

from tensorferry import _native
from tests.support import ROOT, random_bits


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++, for the thread sanitizer")
def test_the_pool_has_no_race_and_copies_near_the_destination(tmp_path):
    native, unit = ROOT / "native/copy", tmp_path / "all.cpp"
    sources = [native / f"{name}.cpp" for name in ("copy", "cpus", "file", "pool", "walk")]
    sources.append(ROOT / "tests/transfer/pool_stress.cpp")
    unit.write_text("".join(f'#include "{path}"\n' for path in sources))  # One is built sooner.
    build = ["g++", "-std=c++17", "-g1", "-fsanitize=thread", f"-I{native}", "-pthread"]
    subprocess.run([*build, unit, "-o", tmp_path / "stress"], check=True, timeout=100)
    env = os.environ | {"TSAN_OPTIONS": "atexit_sleep_ms=0"}
    # An older sanitizer cannot start under a newer kernel's random addresses.
    command = ["setarch", "-R", tmp_path / "stress"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=env)
    assert (done.returncode, done.stderr) == (0, "")
    if not int(done.stdout):
        pytest.skip("the kernel does not say which NUMA node has a page")


@pytest.mark.parametrize(("count", "run"), [(5, 300_001), (33, 1_048_583)])
def test_large_pieces_of_a_process_arrive_in_their_places(count, run):
    source = random_bits((count, run), np.uint8)
    memory = np.full((count, run + 9), 0xEE, np.uint8)
    there, here = _native.Walk.over(list(source[::-1])), _native.Walk.over([memory[:, :run]])
    _native.read_process(os.getpid(), there, here, _native.Gate())
    assert np.array_equal(memory[:, :run], source[::-1])
    assert (memory[:, run:] == 0xEE).all()
