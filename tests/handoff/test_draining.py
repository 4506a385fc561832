"""A receive that fails while a write to its blocks is still running, as on a dead RDMA link."""

import ctypes
import fcntl
import mmap
import os
import platform
import select
import struct
import subprocess
from concurrent import futures

import numpy as np
import pytest

from tensorferry import Aborted, KVEndpoint, KVLayout, PagedCache
from tests.support import eventually

LAYOUT = KVLayout(layers=1, kv_heads=1, head_dim=1024, block_size=64, dtype="float16")
BLOCKS, TOKENS = 2, LAYOUT.block_size
_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY, _UFFDIO_API, _UFFDIO_REGISTER, _MISSING = 1, 0xC018AA3F, 0xC020AA00, 1


class BlockedPages:
    """Memory that has never been touched. A thread that writes it blocks until `release`."""

    def __init__(self, array):
        flags = os.O_CLOEXEC | os.O_NONBLOCK | _USER_MODE_ONLY
        self._fd = ctypes.CDLL(None).syscall(_USERFAULTFD[platform.machine()], flags)
        if self._fd < 0:
            pytest.skip("userfaultfd is not allowed here")
        fcntl.ioctl(self._fd, _UFFDIO_API, struct.pack("3Q", 0xAA, 0, 0))
        pages = struct.pack("4Q", array.ctypes.data, array.nbytes, _MISSING, 0)
        fcntl.ioctl(self._fd, _UFFDIO_REGISTER, pages)
        # The last descriptor is in another process, so a wait ends even if it holds the GIL.
        self._holder = subprocess.Popen(["sleep", "30"], pass_fds=[self._fd])

    def await_writer(self):
        with open(self._fd) as faults:
            assert select.select([faults], [], [], 30)[0]

    def release(self):
        self._holder.kill()
        self._holder.wait(10)


class Stuck:
    """Request "stuck" is in the middle of a write to decode's block 0."""

    def __init__(self, closing):
        self.threads = closing(futures.ThreadPoolExecutor())
        self.prefill, self.other = (closing(self._sender()) for _ in range(2))
        shape = BLOCKS, 2, 1, TOKENS, 1, LAYOUT.head_dim
        memory = mmap.mmap(-1, 2 * int(np.prod(shape)), mmap.MAP_PRIVATE)
        self.blocks = np.ndarray(shape, np.float16, memory)
        cache = PagedCache(LAYOUT, *np.moveaxis(self.blocks, 0, 2))
        self.decode = closing(KVEndpoint(cache, transport="shm"))
        self.pages = BlockedPages(self.blocks[0])
        self.link = self.prefill.connect([self.decode.address])
        self.incoming = self.decode.expect("stuck", [0], TOKENS)
        self.link.write_cache("stuck", [0], TOKENS)
        self.pages.await_writer()

    def _sender(self):
        cache = PagedCache.allocate(LAYOUT, BLOCKS, framework="numpy")
        cache.keys[0][...] = cache.values[0][...] = 1
        return KVEndpoint(cache)

    def await_failure(self):
        eventually(lambda: self.incoming._job.ended)

    def hand_over_another(self):
        incoming = self.decode.expect("other", [1], TOKENS)
        self.other.connect([self.decode.address]).write_cache("other", [1], TOKENS)
        incoming.wait(timeout=60)
        assert self.blocks[1].all()


@pytest.fixture
def stuck(closing):
    stuck = Stuck(closing)
    yield stuck
    stuck.pages.release()


@pytest.mark.parametrize("ending", ["cancel", "timeout", "abort", "sender closes"])
def test_only_callers_of_that_request_wait_for_its_write(stuck, ending):
    incoming = stuck.incoming
    waits = [stuck.threads.submit(incoming.wait_layer, 0, timeout=60)]
    match ending:
        case "cancel":
            waits.append(stuck.threads.submit(incoming.cancel))
        case "timeout":
            waits.append(stuck.threads.submit(incoming.wait, timeout=0))
        case "abort":
            stuck.link.abort("stuck")
        case "sender closes":
            stuck.prefill.close()
    stuck.await_failure()
    waits.append(stuck.threads.submit(incoming.cancel))
    stuck.hand_over_another()
    assert not any(each.done() for each in [incoming, *waits])
    stuck.pages.release()
    assert waits[-1].result(30) is None
    stuck.blocks[0] = 0
    assert waits[0].exception(30)
    stuck.decode.close()
    assert not stuck.blocks[0].any()


def test_closing_the_endpoint_waits_for_the_write_of_a_request_that_failed_before(
    stuck, monkeypatch
):
    monkeypatch.setattr("tensorferry.handoff.endpoint._CLOSE_SECONDS", 0)
    stuck.link.abort("stuck")
    stuck.await_failure()
    close = stuck.threads.submit(stuck.decode.close)
    with pytest.raises(futures.TimeoutError):
        close.result(0.2)
    stuck.pages.release()
    close.result(30)
    with pytest.raises(Aborted, match="aborted request 'stuck'"):
        stuck.incoming.wait(timeout=0)


def test_a_second_close_waits_for_the_write_too(stuck):
    first = stuck.threads.submit(stuck.decode.close)
    stuck.await_failure()
    second = stuck.threads.submit(stuck.decode.close)
    assert not futures.wait([first, second], 0.2).done
    stuck.pages.release()
    assert not futures.wait([first, second], 30).not_done
