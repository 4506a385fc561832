"""What the chart and the headline table show: ours against the fastest peer at the same job."""

from typing import NamedTuple

from benchmarks.report.tables import END_TO_END, HANDOFF, INTO, MODEL
from benchmarks.report.targets import speedup

_TCP, _STORES = ("NIXL, TCP", "Mooncake"), ("Ray", "Redis", "Mooncake")
_WEIGHTS = "Ray", "torch.distributed.checkpoint", "gloo"

# Label, workload, job, ours, and the peers.
_COMPARISONS = [
    ("256 MiB of KV, shared memory", "KV", HANDOFF, "tensorferry, shm", ["NIXL"]),
    ("256 MiB of KV, ordinary memory", "KV", HANDOFF, "tensorferry, process", ["NIXL"]),
    ("256 MiB of KV, TCP", "KV", HANDOFF, "tensorferry, tcp", _TCP),
    ("8 KiB of KV, shared memory", "2 x 4 KiB", HANDOFF, "tensorferry, shm", ["NIXL"]),
    ("8 KiB of KV, TCP", "2 x 4 KiB", HANDOFF, "tensorferry, tcp", _TCP),
    ("SGLang's KV, TCP", "SGLang, same TP", HANDOFF, "tensorferry, tcp", ["Mooncake"]),
    *(
        (f"Store, {job} {name}", name, job, "tensorferry, numpy", _STORES)
        for name in ("64 MiB", "256 x 64 KiB", "1 KiB")
        for job in ("write", "read")
    ),
    *(
        (f"Remote read, {name}", f"remote {name}", INTO, "tensorferry", ["Mooncake"])
        for name in ("64 MiB", "256 x 64 KiB", "1 KiB")
    ),
    (
        "Queue, 1,024 samples",
        "1,024 samples",
        "put and take",
        "tensorferry, torch",
        ["TransferQueue"],
    ),
    ("Weight sync, 1.1 GiB", MODEL, END_TO_END, "tensorferry", _WEIGHTS),
    ("Open a 500 MB file", "500 MB", "open", "tensorferry, torch", ["safetensors, torch"]),
    ("Save a 500 MB file", "500 MB", "save", "tensorferry, torch", ["safetensors, torch"]),
]


class Bar(NamedTuple):
    label: str
    ratio: float
    peer: str
    seconds: float  # Ours.

    @property
    def note(self):
        ratio = f"{self.ratio:.0f}" if self.ratio >= 10 else f"{self.ratio:#.2g}".rstrip(".")
        return f"{ratio}x {self.peer.partition(',')[0]}"


def bars(results):
    found = []
    for label, workload, job, ours, peers in _COMPARISONS:
        ratios = {peer: speedup(results, workload, job, ours, peer) for peer in peers}
        if measured := [(ratio, peer) for peer, ratio in ratios.items() if ratio]:
            found.append(Bar(label, *min(measured), results.find(workload, job, ours).median))
    return found
