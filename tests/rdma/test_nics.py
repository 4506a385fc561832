"""Discovery, on sysfs trees laid out as the kernel does."""

import ipaddress
import os

import pytest

from tensorferry import Unavailable
from tensorferry.transfer.rdma import nics
from tensorferry.transfer.rdma.nics import NicOptions

LINK_LOCAL = "fe80::a288:c2ff:fe01:1"


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in ("KVCACHE_RDMA_NICS", "KVCACHE_RDMA_GID_INDEX"):
        monkeypatch.delenv(name, raising=False)


class Host:
    def __init__(self, root):
        self.root = root

    def write(self, folder, **files):
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (self.root / folder / name).write_text(f"{text}\n")

    def link(self, path, target):
        self.write(os.path.dirname(path))
        (self.root / path).symlink_to(self.root / target)

    def device(self, path, numa):
        self.write(f"devices/{path}", numa_node=numa)
        self.link(f"bus/pci/devices/{os.path.basename(path)}", f"devices/{path}")

    def nic(self, name, address, *, path=None, numa=0, state="4: ACTIVE", rate=400, ib=False):
        path = path or f"pci0000:00/{name}"
        self.device(path, numa)
        home = f"devices/{path}/infiniband/{name}"
        port, layer = f"{home}/ports/1", "InfiniBand" if ib else "Ethernet"
        self.write(port, state=state, rate=f"{rate} Gb/sec (4X NDR)", link_layer=layer)
        self.link(f"{home}/device", f"devices/{path}")
        self.link(f"class/infiniband/{name}", home)
        addresses = [LINK_LOCAL, *address.split()]
        table = [(a, kind) for a in addresses for kind in ("IB/RoCE v1", "RoCE v2")[: 2 - ib]]
        for index, (gid, kind) in enumerate([*table, ("fe80::" if ib else "::", None)]):
            full = ipaddress.IPv6Address(f"::ffff:{gid}" if "." in gid else gid)
            self.write(f"{port}/gids", **{str(index): full.packed.hex(":", 2)})
            self.write(f"{port}/gid_attrs/types", **({str(index): kind} if kind else {}))

    def select(self, gpu=None, names=(), gid_index=None):
        return nics.select(NicOptions(names, gid_index), gpu, self.root)

    def names(self, *arguments, **options):
        return [nic.name for nic in self.select(*arguments, **options).nics]


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


def gpu(number):
    return f"0000:{0x1A + number:02x}:00.0"


def eight_and_eight(host, down=()):
    """Each PCIe switch has a GPU and a NIC, two share a root port, and four a NUMA node."""
    for n in range(8):
        switch = f"pci0000:{n // 2}0/0000:{n // 2}0:01.0/0000:{n}1:00.0"
        host.device(f"{switch}/0000:{n}2:00.0/{gpu(n)}", n // 4)
        state = "1: DOWN" if n in down else "4: ACTIVE"
        path = f"{switch}/0000:{n}2:01.0/0000:{n}4:00.0"
        host.nic(f"mlx5_{n}", f"10.0.{n}.7", path=path, numa=n // 4, state=state)
        host.write(f"devices/system/node/node{n // 4}/cpu{n}")
    host.nic("mlx5_10", "192.168.0.7", path="pci0000:00/0000:00:01.0/0000:01:00.0/x", rate=25)
    return host


def test_each_gpu_gets_the_nic_on_its_switch(host):
    eight_and_eight(host)
    assert [host.names(gpu(n).upper()) for n in range(8)] == [[f"mlx5_{n}"] for n in range(8)]
    assert "nearest to GPU" in host.select(gpu(0)).reason


@pytest.mark.parametrize(
    ("down", "chosen"), [((0,), [1]), ((0, 1), [2, 3]), ((0, 1, 2, 3), [4, 5, 6, 7])]
)
def test_the_next_nearest_stand_in_for_ports_that_are_down(host, down, chosen):
    selection = eight_and_eight(host, down).select(gpu(0))
    assert [nic.name for nic in selection.nics] == [f"mlx5_{n}" for n in chosen]
    assert selection.unusable == {f"mlx5_{n}:1": "the port is down" for n in down}


@pytest.mark.parametrize(("cpus", "chosen"), [({5, 6}, range(4, 8)), ({0, 7}, range(8))])
def test_host_memory_uses_the_nics_of_the_processs_numa_nodes(host, monkeypatch, cpus, chosen):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cpus)
    assert eight_and_eight(host).names() == [f"mlx5_{n}" for n in chosen]


@pytest.mark.parametrize(
    ("addresses", "index", "gid"),
    [
        ("10.0.0.7", 3, "10.0.0.7"),
        ("fd00::7 169.254.1.1 10.0.0.7", 7, "10.0.0.7"),
        ("fd00::7", 3, "fd00::7"),
    ],
)
def test_the_gid_is_routable_and_roce_v2(host, addresses, index, gid):
    host.nic("a", addresses)
    [nic] = host.select().nics
    assert (nic.gid_index, nic.gid) == (index, gid)


def test_infiniband_needs_no_address(host):
    host.nic("a", "", ib=True)
    assert [nic.gid_index for nic in host.select().nics] == [0]


def test_with_nothing_usable_the_reason_names_each_port(host):
    assert host.select().reason == "this host has no RDMA device"
    host.nic("a", "")
    host.nic("b", "10.0.0.7", state="2: INIT")
    selection = host.select()
    assert selection.nics == []
    assert "a:1: it has no routable RoCE v2 GID" in selection.reason
    assert "b:1: the port is init" in selection.reason
    assert host.names(gid_index=1) == ["a"]
    assert "no GID at index 2" in host.select(gid_index=2).reason


def test_arguments_win_over_the_environment_where_empty_is_unset(host, monkeypatch):
    eight_and_eight(host)
    monkeypatch.setenv("KVCACHE_RDMA_NICS", "")
    monkeypatch.setenv("KVCACHE_RDMA_GID_INDEX", "")
    assert [(n.name, n.gid_index) for n in host.select(gpu(2)).nics] == [("mlx5_2", 3)]
    monkeypatch.setenv("KVCACHE_RDMA_NICS", "mlx5_10, mlx5_1:1,typo,")
    monkeypatch.setenv("KVCACHE_RDMA_GID_INDEX", "0")
    before, selection = dict(os.environ), host.select(gpu(2))
    assert [(n.name, n.gid_index) for n in selection.nics] == [("mlx5_10", 0), ("mlx5_1", 0)]
    assert selection.unusable == {"typo": "there is no such device"}
    assert [(n.name, n.gid_index) for n in host.select(None, ("mlx5_4",), 2).nics] == [
        ("mlx5_4", 2)
    ]
    assert os.environ == before
    monkeypatch.setenv("KVCACHE_RDMA_GID_INDEX", "three")
    assert "must be a number, not 'three'" in host.select().reason


def test_a_misspelt_argument_is_refused_at_once():
    with pytest.raises(Unavailable, match="no RDMA device 'mlx5_99'"):
        NicOptions.of("mlx5_99", None)
    with pytest.raises(TypeError, match="names"):
        NicOptions.of([0], None)
    with pytest.raises(ValueError, match="gid_index"):
        NicOptions.of(None, -1)


@pytest.mark.parametrize(
    ("ours", "theirs", "pairs"),
    [
        (["roce a", "roce b"], ["roce b", "roce a"], [(0, 1), (1, 0)]),
        (["roce a", "roce b"], ["roce c", "roce d"], [(0, 0), (1, 1)]),
        (["ib a"], ["ib a", "ib a"], [(0, 0), (0, 1)]),
        (["ib a", "roce a", "roce ::"], ["roce b"], [(1, 0)]),
    ],
)
def test_ports_are_paired_by_subnet_and_never_across_kinds(ours, theirs, pairs):
    assert nics.pair(ours, theirs) == pairs
