import math
import os

import pytest

from tensorferry import capacity
from tests.support import can_run, run_python


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50000}


def write_all(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/pod/main", {"pod/main/cpu.max": "250000 100000", "pod/cpu.max": "max 100000"}, 2.5),
        ("0::/pod/main", {"pod/main/cpu.max": "800000 100000", "pod/cpu.max": "30000 10000"}, 3),
        ("0::/unseen/main", {"cpu.max": "50000 100000"}, 0.5),
        ("0::/pod", {"pod/cpu.max": "max 100000", "other/cpu.max": "1000 100000"}, math.inf),
        ("0::/", {"cpu.max": "1000 0"}, math.inf),
        ("4:cpu,cpuacct:/pod/main\n0::/", v1("cpu/pod/main", -1) | v1("cpu/pod", 200000), 4),
        ("3:cpuset:/pod\n1:cpu:/", v1("cpu", -1) | v1("cpu/pod", 50000), math.inf),
    ],
    ids=["own", "ancestor", "top only", "none", "no period", "v1 ancestor", "v1 none"],
)
def test_the_cpu_quota_is_the_tightest_cgroups(tmp_path, monkeypatch, membership, files, quota):
    write_all(tmp_path, files | {"membership": membership})
    monkeypatch.setattr(capacity, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(capacity, "_MOUNTS", tmp_path)
    assert capacity.cpu_quota() == quota


def test_numa_nodes_are_listed_with_their_cpus(tmp_path, monkeypatch):
    names = "node0/cpu0", "node0/cpulist", "node1/cpumap", "node12/cpu3", "node12/cpu10", "online"
    write_all(tmp_path, dict.fromkeys(names, ""))
    monkeypatch.setattr(capacity, "_NODES", tmp_path)
    assert {n: sorted(cpus) for n, cpus in capacity.numa_nodes().items()} == {0: [0], 12: [3, 10]}


@pytest.mark.skipif(not can_run("unshare", "-m", "true"), reason="needs a mount namespace")
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@pytest.mark.parametrize(("microseconds", "threads"), [(20000, 1), (60000, 2)])
def test_threads_follow_the_quota_rounded_up(tmp_path, microseconds, threads):
    code = """
import os, numpy as np
from tensorferry import _native, capacity
memory = np.ones((2, 1 << 23), "u1")
walks = [_native.Walk.over([half]) for half in memory]
before = len(os.listdir("/proc/self/task"))
_native.copy(*walks, _native.Gate())
print(1 + len(os.listdir("/proc/self/task")) - before, capacity.reader_threads())
"""
    write_all(tmp_path, v1("cpu", microseconds) | {"cpu.max": f"{microseconds} 50000"})
    mount = f'mount --bind {tmp_path} /sys/fs/cgroup && exec "$@"'
    output = run_python(code, prefix=["unshare", "-m", "sh", "-c", mount, "-"])
    assert output == f"{threads} {4 * threads}\n"
