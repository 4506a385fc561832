import contextlib
import fcntl
import mmap
import os
import pathlib

import pytest

from tensorferry import Corrupt, StoreFull
from tensorferry.transfer import shared_memory
from tensorferry.transfer.holds import MAX_HOLDS, HoldTable
from tensorferry.transfer.regions import region_of
from tests.support import can_run, run_python, usage

ALLOCATE = """
import sys, tensorferry
from tensorferry.transfer.shared_memory import allocate
try:
    memory = allocate(int(sys.argv[1]) << 20)
    memory[:] = 1
    print("allocated")
except tensorferry.StoreFull as error:
    print(error)
"""


def test_a_peer_can_read_a_segment_but_neither_write_nor_shrink_it():
    memory = shared_memory.allocate(8192)
    memory[5000] = 7
    fd = region_of(memory[4096:]).fd
    assert shared_memory.map_peer_segment(fd, 8192)[5000] == 7
    for attempt in (lambda: mmap.mmap(fd, 8192), lambda: os.ftruncate(fd, 1)):
        with pytest.raises(PermissionError):
            attempt()
    with pytest.raises(Corrupt, match="smaller than it says"):
        shared_memory.map_peer_segment(fd, 1 << 20)


def test_a_segment_ends_with_its_last_view():
    before = usage()[0]
    view = shared_memory.allocate(8192)[100:]
    assert usage()[0] == before + 1
    del view
    assert usage()[0] == before


def test_more_than_the_host_has_is_refused_at_once():
    with pytest.raises(StoreFull, match="Cannot allocate 1,125,899,906,842,624 bytes"):
        shared_memory.allocate(1 << 50)


@pytest.mark.skipif(not can_run("unshare", "-m", "true"), reason="needs a mount namespace")
def test_a_small_dev_shm_is_no_obstacle():
    shrink = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    assert run_python(ALLOCATE, 128, prefix=["unshare", "-m", "sh", "-c", shrink, "-"]) == (
        "allocated\n"
    )


@pytest.fixture
def small_cgroup():
    """A child of this process's own memory cgroup, limited to 256 MiB."""
    for line in pathlib.Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        limit = {"memory": "memory.limit_in_bytes", "": "memory.max"}.get(controller)
        folder = pathlib.Path(f"/sys/fs/cgroup/{controller}{path}/tensorferry-{os.getpid()}")
        if limit and (folder.parent / limit).exists():
            with contextlib.ExitStack() as stack:
                try:
                    folder.mkdir()
                    stack.callback(folder.rmdir)
                    (folder / limit).write_text(str(256 << 20))
                except OSError:
                    continue
                yield ["sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "-"]
                return
    pytest.skip("this user cannot make a memory cgroup")


def test_a_cgroup_limit_is_an_error_that_names_it(small_cgroup):
    assert run_python(ALLOCATE, 64, prefix=small_cgroup) == "allocated\n"
    assert "the cgroup limit in" in run_python(ALLOCATE, 512, prefix=small_cgroup)


def test_holds_are_bounded_and_a_reused_slot_has_a_new_id():
    table = HoldTable()
    holds = [table.take() for _ in range(MAX_HOLDS)]
    with pytest.raises(StoreFull):
        table.take()
    table.revoke(holds[5])
    assert table.take() not in holds


def test_it_needs_none_of_the_names_that_condas_python_lacks(monkeypatch):
    for module, prefixes in ((os, ("memfd_", "MFD_")), (fcntl, ("F_SEAL_", "F_ADD_S", "F_GET_S"))):
        for name in [name for name in vars(module) if name.startswith(prefixes)]:
            monkeypatch.delattr(module, name)
    segment = shared_memory.Sparse(4096, peers_write=False)
    segment.memory[:] = 7
    assert shared_memory.map_peer_segment(segment.fd, 4096).tolist() == [7] * 4096
