"""A plain copy stands in for the NIC's read. test_node.py has the real one."""

import threading

import numpy as np
import pytest

from tensorferry import Exhausted, _native
from tensorferry._native import Gate, Walk
from tensorferry.transfer.rdma import landing
from tests.support import random_bits

copy = _native.copy


def move(nbytes, read):
    source, destination = random_bits(nbytes, np.uint8), np.full(nbytes + 1, 0xEE, np.uint8)
    walks = Walk.over([source]), Walk.over([destination[:-1]])
    landing.read_through(np.empty(200, np.uint8), *walks, Gate(), read)
    assert destination.tobytes() == source.tobytes() + b"\xee"


def test_the_next_read_runs_while_the_last_is_copied(monkeypatch):
    reads, second_read = [], threading.Event()

    def read(there, here):
        copy(there, here, Gate())
        reads.append(here.nbytes)
        if len(reads) == 2:
            second_read.set()

    def late_copy(*arguments):
        assert second_read.wait(10)
        copy(*arguments)

    monkeypatch.setattr(_native, "copy", late_copy)
    move(450, read)
    assert reads == [100, 100, 100, 100, 50]


def test_a_process_at_its_limit_of_threads_still_reads(monkeypatch):
    def refuse(*_):
        raise Exhausted("no threads")

    monkeypatch.setattr(landing, "start_thread", refuse)
    move(450, lambda there, here: copy(there, here, Gate()))


def test_no_read_follows_one_that_failed():
    reads = []

    def read(there, here):
        reads.append(here)
        if len(reads) == 2:
            raise OSError("the NIC failed")

    with pytest.raises(OSError, match="the NIC failed"):
        move(1000, read)
    assert len(reads) == 2
