"""How much more memory this process can take before the kernel kills something, and its CPUs."""

import contextlib
import math
from collections.abc import Container, Iterator
from pathlib import Path

from tensorferry import _native
from tensorferry.errors import StoreFull
from tensorferry.limits import naming_limits

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNTS = Path("/sys/fs/cgroup")
_NODES = Path("/sys/devices/system/node")
# By controller: limit, usage, prefix in memory.stat.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
# By controller: those that give the time allowed in a period, and then the period.
_CPU_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


@naming_limits
def available_memory() -> tuple[int, str]:
    """The bytes left under the tightest limit, and what sets that limit."""
    host = _table(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    return min([(host, "this host's free memory"), *_cgroup_room()])


def require_memory(nbytes: int, purpose: str) -> None:
    room, limit = available_memory()
    if nbytes > room:
        raise StoreFull(f"Cannot allocate {nbytes:,} bytes {purpose}: {limit} leaves {room:,}.")


def reader_threads() -> int:
    """For reading files. A disk or a network mount is bound by latency, so several for each CPU."""
    return min(4 * _native.copy_threads(), 16)


def cpu_quota() -> float:
    """How many CPUs' time the tightest cgroup allows. Infinite with no limit."""
    quota = math.inf
    for controller, folder in _cgroups(_CPU_FILES):
        with contextlib.suppress(OSError, ValueError):  # No such level, or a limit of "max".
            texts = [(folder / name).read_text() for name in _CPU_FILES[controller]]
            allowed, period = map(int, " ".join(texts).split())
            if min(allowed, period) > 0:
                quota = min(quota, allowed / period)
    return quota


def numa_nodes() -> dict[int, list[int]]:
    """The CPUs of each node that has any."""
    nodes: dict[int, list[int]] = {}
    for path in _NODES.glob("node*/cpu[0-9]*"):
        nodes.setdefault(int(path.parent.name[4:]), []).append(int(path.name[3:]))
    return nodes


def _cgroups(controllers: Container[str]) -> Iterator[tuple[str, Path]]:
    """This process's folders under those controllers. Version 2's has an empty name."""
    for line in _MEMBERSHIP.read_text().splitlines():
        _, names, path = line.split(":", 2)
        for controller in filter(controllers.__contains__, names.split(",")):
            # Every ancestor's limit applies, and a container may see only the top of its path.
            for group in (Path(path), *Path(path).parents):
                yield controller, _MOUNTS / controller / group.relative_to("/")


def _cgroup_room() -> Iterator[tuple[int, str]]:
    for controller, folder in _cgroups(_MEMORY_FILES):
        limit_file, usage_file, prefix = _MEMORY_FILES[controller]
        try:
            limit = int((folder / limit_file).read_text())
            used = int((folder / usage_file).read_text())
            stat = _table(folder / "memory.stat")
        except (OSError, ValueError):  # No such level, or a limit of "max".
            continue
        cache = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
        yield max(0, limit - used + cache), f"the cgroup limit in {folder / limit_file}"


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


with contextlib.suppress(OSError, ValueError):  # A sandbox may hide these files.
    _native.set_cpus(math.ceil(min(cpu_quota(), 1 << 16)), numa_nodes())
