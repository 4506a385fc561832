"""Discovery, on sysfs trees laid out as the kernel does."""

import ipaddress
import os

import pytest

from tensorferry import Unavailable
from tensorferry.transfer.rdma import fabric, nics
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


def test_the_other_fast_ports_are_spare(host):
    ports = eight_and_eight(host).select(gpu(3)).ports()
    assert [port.label for port in ports if not port.is_spare] == ["mlx5_3:1"]
    assert [port.label for port in ports if port.is_spare] == [f"mlx5_{n}:1" for n in "0124567"]


def test_a_device_that_has_left_sysfs_is_missed(host):
    host.nic("a", "10.0.0.7")
    host.nic("b", "10.0.1.7")
    assert host.select().problems(seen := set()) == {}
    (host.root / "class/infiniband/b").unlink()
    assert host.select().problems(seen) == {"b:1": "the device is gone"}


@pytest.mark.parametrize(
    ("driver", "node_type", "layer", "reason"),
    [
        ("efa", "7: unspecified", "Unknown", "EFA is not supported"),
        ("irdma", "4: RNIC", "Ethernet", "iWARP is not supported"),
        ("usnic", "6: usNIC UDP", "Unknown", "its link layer is Unknown"),
    ],
)
@pytest.mark.parametrize("names", [(), ("a",)])
def test_other_kinds_of_nic_are_refused(host, driver, node_type, layer, reason, names):
    host.nic("a", "10.0.0.7")
    host.link("class/infiniband/a/device/driver", f"bus/pci/drivers/{driver}")
    host.write("class/infiniband/a", node_type=node_type)
    host.write("class/infiniband/a/ports/1", link_layer=layer)
    selection = host.select(names=names)
    assert (selection.nics, selection.has_ports) == ([], False)
    assert f"a:1: {reason}" in selection.reason


@pytest.mark.parametrize(
    ("setting", "indexes"), [("", [0, 0]), ("0x8a01", [2, 1]), ("0xA01", [2, 1]), ("2561", [2, 1])]
)
def test_the_partition_key_is_looked_up_on_each_port(host, monkeypatch, setting, indexes):
    for name, table in {"a": "0x7fff 0x0a01 0x8a01 0x0000", "b": "0xffff 0x0a01"}.items():
        host.nic(name, "", ib=True)
        entries = {str(index): key for index, key in enumerate(table.split())}
        host.write(f"class/infiniband/{name}/ports/1/pkeys", **entries)
    monkeypatch.setenv(fabric.PKEY, setting)
    assert [nic.pkey_index for nic in host.select().nics] == indexes
    assert {port.partition for port in host.select().ports()} == {0xA01 if setting else None}
    monkeypatch.setenv(fabric.PKEY, "0x8002")
    assert f"0x8002 of {fabric.PKEY}, and has 0x0a01, 0xffff" in host.select().unusable["b:1"]


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        (fabric.TRAFFIC_CLASS, "256", "a number from 0 to 255, not '256'"),
        (fabric.TRAFFIC_CLASS, "auto", "a number from 0 to 255, not 'auto'"),
        (fabric.SERVICE_LEVEL, "-1", "a number from 0 to 15, not '-1'"),
        (fabric.PKEY, "0", "a key such as 0x8001, not its index"),
        (fabric.RELAXED_ORDERING, "2", "1 or 0, not '2'"),
    ],
)
def test_a_wrong_setting_is_the_reason_for_no_rdma(host, monkeypatch, name, text, reason):
    host.nic("a", "10.0.0.7")
    monkeypatch.setenv(name, text)
    assert host.names() == []
    assert host.select().reason.startswith(f"{name} must be {reason}")
