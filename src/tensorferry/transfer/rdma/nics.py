"""Which ports to use, and with which GID. It only reads sysfs and the environment."""

import contextlib
import ipaddress
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tensorferry.arguments import integer
from tensorferry.errors import Unavailable
from tensorferry.transfer.rdma.fabric import PARTITION_BITS, PKEY, Fabric
from tensorferry.transfer.rdma.pairing import Port

SYSFS = Path("/sys")
MAX_NICS = 8
MAX_PORTS = 64  # With the spare ones.
_NICS, _GID_INDEX = "KVCACHE_RDMA_NICS", "KVCACHE_RDMA_GID_INDEX"


class Nic(NamedTuple):
    name: str
    port: int
    gid_index: int
    gid: str
    network: str  # Ports that have the same one very likely reach each other.
    pkey_index: int
    relaxed_ordering: bool

    def __str__(self) -> str:
        return _label(self.name, self.port)


class NicOptions(NamedTuple):
    """The caller's arguments. Environment variables supply those that are left out."""

    nics: tuple[str, ...] = ()
    gid_index: int | None = None

    @classmethod
    def of(cls, nics: Sequence[str] | None, gid_index: int | None) -> "NicOptions":
        listed = isinstance(nics, Iterable) and not isinstance(nics, str)
        given = [] if nics is None else list(nics) if listed else [nics]
        if not all(isinstance(name, str) for name in given):
            raise TypeError(f"nics must be names such as 'mlx5_0' or 'mlx5_0:1', not {nics!r}.")
        names = _split(",".join(map(str, given)))
        ports = _ports(SYSFS) if names else {}
        for name in names:
            if not _named(name, ports):
                known = ", ".join(ports) or "none"
                raise Unavailable(f"There is no RDMA device {name!r}. This host has: {known}.")
        return cls(names, None if gid_index is None else integer("gid_index", gid_index, 0, 255))


class Selection(NamedTuple):
    nics: list[Nic]
    reason: str  # Why these, or why there are none.
    unusable: dict[str, str]  # Ports that would have been candidates, and what is wrong with each.
    spare: Sequence[Nic] = ()  # As fast, but farther. For a peer that `nics` cannot reach.
    fabric: Fabric = Fabric()
    has_ports: bool = False  # Whether any candidate is of a kind that could work, even if not now.
    is_named: bool = False

    def by_label(self) -> dict[str, Nic]:
        return {str(nic): nic for nic in (*self.nics, *self.spare)}

    def problems(self, seen: set[str]) -> dict[str, str]:
        """`unusable`, and those of the ports `seen` before that are gone. It adds its own to those.

        A device leaves sysfs while it is reset.
        """
        seen |= {str(nic) for nic in self.nics}
        gone = seen - self.by_label().keys()
        problems = dict.fromkeys(sorted(gone), "the device is gone") | self.unusable
        return problems or ({} if self.nics else {"ports": self.reason})

    def ports(self) -> list[Port]:
        partition = self.fabric.pkey and self.fabric.pkey & PARTITION_BITS
        return [
            Port(label, nic.network, partition, nic in self.spare)
            for label, nic in self.by_label().items()
        ]


def select(nic_options: NicOptions, gpu: str | None = None, sysfs: Path = SYSFS) -> Selection:
    """`gpu` is the PCI address of the GPU whose memory is to move, if there is one."""
    ports, unusable = _ports(sysfs), {}
    names, origin = nic_options.nics, "named by nics="
    if not names:
        names, origin = _split(os.environ.get(_NICS, "")), f"named by {_NICS}"
    if names:
        unusable = {name: "there is no such device" for name in names if not _named(name, ports)}
        ports = {label: ports[label] for name in names for label in _named(name, ports)}
    try:
        fabric, gid_index = Fabric.from_environment(), _gid_index(nic_options)
    except Unavailable as error:
        return Selection([], str(error), unusable)
    usable: dict[Nic, Path] = {}
    has_ports = False
    for label, port in ports.items():
        try:
            _check_kind(port)
            has_ports = True
            usable[_inspect(port, gid_index, fabric)] = port
        except Unavailable as error:
            unusable[label] = str(error)
    if not usable:
        nics, reason = [], listed(unusable) or "this host has no RDMA device"
    elif names:
        nics, reason = list(usable), origin
    else:
        usable = _fastest(usable)
        nics, reason = _nearest(usable, gpu, sysfs)
    nics = nics[:MAX_NICS]
    spare = [nic for nic in usable if nic not in nics][: MAX_PORTS - MAX_NICS]
    return Selection(nics, reason, unusable, spare, fabric, has_ports, bool(names))


def listed(problems: Mapping[str, str]) -> str:
    return "; ".join(f"{what}: {why}" for what, why in problems.items())


def _split(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def _label(name: str, port: int) -> str:
    return f"{name}:{port}"


def _named(name: str, ports: dict[str, Path]) -> list[str]:
    return [label for label in ports if name in (label, label.rpartition(":")[0])]


def _ports(sysfs: Path) -> dict[str, Path]:
    found = sorted(sysfs.glob("class/infiniband/*/ports/*"), key=lambda p: (len(str(p)), p))
    return {_label(port.parent.parent.name, int(port.name)): port for port in found}


def _read(path: Path) -> str:
    """Unused entries of a GID table cannot be read, and nor can a device that is going away."""
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""


def _gid_index(nic_options: NicOptions) -> int | None:
    if nic_options.gid_index is not None or not (text := os.environ.get(_GID_INDEX, "").strip()):
        return nic_options.gid_index
    if not text.isdecimal():
        raise Unavailable(f"{_GID_INDEX} must be a number, not {text!r}")
    return int(text)


def _check_kind(port: Path) -> None:
    """Others would fail only at their first queue pair, when the cache had been locked in vain."""
    device, layer = port.parent.parent, _read(port / "link_layer")
    if (device / "device/driver").resolve().name == "efa":
        raise Unavailable("EFA is not supported, since it has no reliable connected queue pairs")
    if _read(device / "node_type").endswith("RNIC"):
        raise Unavailable("iWARP is not supported")
    if layer not in ("Ethernet", "InfiniBand"):
        raise Unavailable(f"its link layer is {layer or 'gone'}, and not Ethernet or InfiniBand")


def _inspect(port: Path, gid_index: int | None, fabric: Fabric) -> Nic:
    if not (state := _read(port / "state")).endswith("ACTIVE"):
        raise Unavailable(f"the port is {state.rpartition(' ')[2].lower() or 'gone'}")
    is_roce = _read(port / "link_layer") == "Ethernet"
    if gid_index is None:
        gid_index = _routable_gid(port) if is_roce else 0
    if not (gid := _gid(port, gid_index)):
        raise Unavailable(f"it has no GID at index {gid_index}")
    address = gid.ipv4_mapped or gid
    subnet = ipaddress.ip_network((address, 24 if gid.ipv4_mapped else 64), strict=False)
    network = f"{'roce' if is_roce else 'ib'} {subnet}"
    place = port.parent.parent.name, int(port.name)
    pkey_index = 0 if fabric.pkey is None else _pkey_index(port, fabric.pkey)
    return Nic(*place, gid_index, str(address), network, pkey_index, fabric.relaxed_ordering)


def _pkey_index(port: Path, pkey: int) -> int:
    """A key's place in the table differs between hosts. Full membership comes before limited."""
    table = {int(entry.name): int(_read(entry) or "0", 16) for entry in port.glob("pkeys/*")}
    found = [(-key, index) for index, key in table.items() if not (key ^ pkey) & PARTITION_BITS]
    if not found:
        known = ", ".join(f"{key:#06x}" for key in sorted(table.values()) if key & PARTITION_BITS)
        raise Unavailable(
            f"it lacks the partition {pkey:#06x} of {PKEY}, and has {known or 'none'}"
        )
    return min(found)[1]


def _gid(port: Path, index: int) -> ipaddress.IPv6Address | None:
    gid = ipaddress.IPv6Address(_read(port / "gids" / str(index)) or "::")
    return gid if int(gid) % 2**64 else None


def _routable_gid(port: Path) -> int:
    """The first for RoCE v2 that is not link-local, with IPv4 before IPv6."""
    ipv6 = []
    for index in range(len(list(port.glob("gids/*")))):
        gid = _gid(port, index)
        if not gid or (gid.ipv4_mapped or gid).is_link_local:
            continue
        if _read(port / "gid_attrs/types" / str(index)) == "RoCE v2":
            if gid.ipv4_mapped:
                return index
            ipv6.append(index)
    if not ipv6:
        raise Unavailable(
            f"it has no routable RoCE v2 GID; give its interface an address, or set {_GID_INDEX}"
        )
    return ipv6[0]


def _fastest(usable: dict[Nic, Path]) -> dict[Nic, Path]:
    """A much slower port is most likely there for management or storage."""
    rates = {
        nic: float(_read(port / "rate").partition(" ")[0] or 0) for nic, port in usable.items()
    }
    return {nic: port for nic, port in usable.items() if 2 * rates[nic] >= max(rates.values())}


def _nearest(usable: dict[Nic, Path], gpu: str | None, sysfs: Path) -> tuple[list[Nic], str]:
    devices = {nic: (port.parent.parent / "device").resolve() for nic, port in usable.items()}
    if gpu:
        home = (sysfs / "bus/pci/devices" / gpu.lower()).resolve()
        # Beyond the root complex's own folder, each shared level is a bridge that both are behind.
        root = len((sysfs / "devices").resolve().parts) + 1
        shared = {n: len(Path(os.path.commonpath([home, d])).parts) for n, d in devices.items()}
        if (best := max(shared.values())) > root:
            return [nic for nic in devices if shared[nic] == best], f"nearest to GPU {gpu} on PCIe"
        nodes, whose = {_read(home / "numa_node")}, f"GPU {gpu}"
    else:
        cpus, whose = os.sched_getaffinity(0), "this process"
        paths = sysfs.glob("devices/system/node/node*/cpu[0-9]*")
        nodes = {path.parent.name[4:] for path in paths if int(path.name[3:]) in cpus}
    near = [nic for nic, device in devices.items() if _read(device / "numa_node") in nodes]
    if near and len(near) < len(devices):
        return near, f"on the NUMA node of {whose}"
    return list(devices), "the fastest active ports, of which none is nearer than another"
