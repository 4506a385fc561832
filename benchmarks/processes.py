"""What a contender's processes cost, daemons included."""

import contextlib
import re
import time
from pathlib import Path

import psutil


def with_descendants(roots):
    found = list(roots)
    for root in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += root.children(recursive=True)
    return found


def cpu_seconds(processes):
    """By process id. psutil counts in ticks of 10 ms, and the kernel's clocks in nanoseconds."""
    seconds = {}
    for process in processes:
        with contextlib.suppress(OSError):  # It has ended.
            seconds[process.pid] = time.clock_gettime(~process.pid << 3 | 2)  # clock_getcpuclockid
    return seconds


def cpu_since(before, processes):
    return sum(now - before[pid] for pid, now in cpu_seconds(processes).items())


def wait_until_idle(roots, limit=15):
    """Ray's daemons go on starting for seconds after it is ready, which would slow the others."""
    deadline = time.monotonic() + limit
    while roots and time.monotonic() < deadline:
        own = with_descendants(roots)
        before = cpu_seconds(own)
        time.sleep(0.05)
        if cpu_since(before, own) < 0.01:
            return


def memory(processes):
    """Their proportional set size, so that shared memory counts once, without files and code."""
    total = 0
    for process in processes:
        with contextlib.suppress(OSError):
            text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total += sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+) kB", text))) << 10
    return total


def kill_descendants(roots):
    for process in set(with_descendants(roots)) - set(roots):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
