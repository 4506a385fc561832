"""How much more memory this process can take before the kernel kills something."""

from collections.abc import Iterator
from pathlib import Path

from tensorferry.errors import StoreFull
from tensorferry.limits import naming_limits

# By the controller's name in /proc/self/cgroup: mount, limit, usage, prefix in memory.stat.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


@naming_limits
def available_memory() -> tuple[int, str]:
    """The bytes left under the tightest limit, and what sets that limit."""
    host = _table(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    return min([(host, "this host's free memory"), *_cgroup_room()])


def require_memory(nbytes: int, purpose: str) -> None:
    room, limit = available_memory()
    if nbytes > room:
        raise StoreFull(f"Cannot allocate {nbytes:,} bytes {purpose}: {limit} leaves {room:,}.")


def _cgroup_room() -> Iterator[tuple[int, str]]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit_file, usage_file, prefix = _CGROUPS[controller]
        # Every ancestor's limit applies, and a container may see only the top of its path.
        for group in (Path(path), *Path(path).parents):
            folder = Path(mount + str(group))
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
