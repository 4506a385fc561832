import os

import numpy as np
import pytest

from tensorferry import _native
from tests.native import needs_compiler, run_sanitized
from tests.support import random_bits


@needs_compiler
@pytest.mark.slow
def test_the_pool_has_no_race_and_copies_near_the_destination(tmp_path):
    sources = [f"native/copy/{name}.cpp" for name in ("copy", "cpus", "file", "pool", "walk")]
    if run_sanitized(tmp_path, "thread", ["tests/transfer/pool_stress.cpp", *sources]) == [0]:
        pytest.skip("the kernel does not say which NUMA node has a page")


@pytest.mark.parametrize(("count", "run"), [(5, 300_001), (33, 1_048_583)])
def test_large_pieces_of_a_process_arrive_in_their_places(count, run):
    source = random_bits((count, run), np.uint8)
    memory = np.full((count, run + 9), 0xEE, np.uint8)
    there, here = _native.Walk.over(list(source[::-1])), _native.Walk.over([memory[:, :run]])
    _native.read_process(os.getpid(), there, here, _native.Gate())
    assert np.array_equal(memory[:, :run], source[::-1])
    assert (memory[:, run:] == 0xEE).all()
