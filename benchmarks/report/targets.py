"""The project's speed targets, each beside what was measured."""

import re
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.report.grid import amount, duration, figure, table
from benchmarks.report.tables import (
    END_TO_END,
    EXPERTS,
    HANDOFF,
    INTO,
    MODEL,
    SGLANG_TABLES,
    TRANSPORTS,
)

LAYERS = 32
KV_WORKLOADS = "KV", "KV small"


def times(ratio):
    return f"{figure(ratio)}x"


def percent(ratio):
    return f"{ratio:.0%}"


class Target(NamedTuple):
    """One bound for each of several figures, of which None was not measured."""

    text: str
    values: list[float | None]
    bounds: list[float]
    show: Callable[[float], str] = times
    at_most: bool = False

    def misses(self, value, bound):
        return value > bound if self.at_most else value < bound

    def cells(self):
        shown, verdict = [], "not measured" if None in self.values else "met"
        for value, bound in zip(self.values, self.bounds, strict=True):
            shown.append("none" if value is None else self.show(value))
            if value is not None and self.misses(value, bound):
                shown[-1], verdict = f"**{shown[-1]}**", "**missed**"
        wanted = self.bounds if len(set(self.bounds)) > 1 else self.bounds[:1]
        goal = ", ".join(map(_round_figure, map(self.show, wanted)))
        return [self.text, f"at most {goal}" if self.at_most else goal, ", ".join(shown), verdict]


def _round_figure(text):
    """Without trailing zeros, as "1.5x" for "1.50x"."""
    return re.sub(r"\d+\.\d+", lambda number: f"{float(number[0]):g}", text)


def speedup(results, workload, job, ours, theirs, their_job=None):
    """How many times as fast `ours` is."""
    our_time = results.find(workload, job, ours).median
    their_time = results.find(workload, their_job or job, theirs).median
    return their_time / our_time if our_time and their_time else None


def _handoff(results):
    def against(transport, theirs):
        ours = f"tensorferry, {transport}"
        return [speedup(results, name, HANDOFF, ours, theirs) for name in KV_WORKLOADS]

    def added(name):
        jobs = "whole", "layer by layer"
        whole, layered = (results.find(name, j, "tensorferry, same TP, shm").median for j in jobs)
        return whole and (layered - whole) / LAYERS

    def worst_resharding(name, transport):
        same, *others = (
            f"tensorferry, {tp}, {transport}" for tp in ("same TP", "TP 4 to 1", "TP 1 to 4")
        )
        ratios = [speedup(results, name, "whole", other, same) for other in others]
        return None if None in ratios else min(ratios)

    both = "KV, KV small"
    yield Target(
        f"`shm` of a bare copy: {both}", against("shm", "bare copy"), [0.95, 0.92], percent
    )
    hybrids = "Gemma 3", "Qwen3-Next"
    values = [speedup(results, name, HANDOFF, "tensorferry, shm", "bare copy") for name in hybrids]
    yield Target(f"`shm` of a bare copy: {', '.join(hybrids)}", values, [0.85] * 2, percent)
    yield Target(f"`shm` to NIXL: {both}", against("shm", "NIXL"), [4, 6])
    yield Target(f"`process` to NIXL: {both}", against("process", "NIXL"), [1.6, 3])
    yield Target(f"`tcp` to NIXL TCP: {both}", against("tcp", "NIXL, TCP"), [1.4, 3])
    values = list(map(added, KV_WORKLOADS))
    yield Target(f"Added for each layer, `shm`: {both}", values, [20e-6] * 2, duration, True)
    for name, bound in zip(KV_WORKLOADS, (0.7, 0.75), strict=True):
        values = [worst_resharding(name, transport) for transport in TRANSPORTS]
        text = f"{name} resharded the slower way, of same TP: `shm`, `process`, `tcp`"
        yield Target(text, values, [bound] * 3, percent)
    plan = results.find("RDMA", "plan", "tensorferry").median
    yield Target("From block tables to RDMA work requests", [plan], [0.5e-3], duration, True)
    values = [
        speedup(results, "prefix", job, "tensorferry", "bare copy", HANDOFF)
        for job in ("save", "load")
    ]
    yield Target("`PrefixCache` of a bare copy: `save`, `load`", values, [0.7] * 2, percent)
    first_token = speedup(results, "1,900 tokens", "first token", "tensorferry", "vLLM")
    yield Target("vLLM's first token, to recomputing", [first_token], [10])


def _pieces(results):
    def against(workload, transport, theirs):
        return speedup(results, workload, HANDOFF, f"tensorferry, {transport}", theirs)

    values = [against("2 x 4 KiB", "shm", "NIXL"), against("2 x 4 KiB", "tcp", "NIXL, TCP")]
    yield Target("2 x 4 KiB to NIXL: `shm`, `tcp`", values, [1.2, 1])
    sizes, named = [f"{n} KiB pieces" for n in (4, 16, 64, 256, 1024)], "pieces of 4 KiB to 1 MiB"
    values = [against(size, "tcp", "bare sockets") for size in sizes]
    yield Target(f"`tcp` of bare sockets: {named}", values, [0.75] * 5, percent)
    values = [against(size, "tcp", "NIXL, TCP") for size in sizes]
    yield Target(f"`tcp` to NIXL TCP: {named}", values, [1.2] * 5)
    yield Target("`process` to NIXL: 1 MiB pieces", [against(sizes[-1], "process", "NIXL")], [1.1])
    flows = "tensorferry, striped", "tensorferry, one flow"
    values = [
        speedup(results, "capped flows", HANDOFF, *(each + tls for each in flows))
        for tls in ("", ", TLS")
    ]
    yield Target("`tcp` with each flow capped, to one flow: clear, TLS", values, [3.5] * 2)


def _sglang(results):
    for transport, bound in ("process", 2), ("tcp", 1.2):
        values = [
            speedup(results, f"SGLang, {name}", HANDOFF, f"tensorferry, {transport}", "Mooncake")
            for name in SGLANG_TABLES
        ]
        text = f"SGLang's tables, `{transport}` to Mooncake: {'; '.join(SGLANG_TABLES)}"
        yield Target(text, values, [bound] * len(values))


def _busy(results):
    def against(workload, job, loads, idle):
        ours = (f"tensorferry, {load}" for load in loads)
        return [speedup(results, workload, job, each, f"tensorferry, {idle}") for each in ours]

    polls = "receiver polls", "sender polls", "both poll"
    threads = "receiver's thread", "sender's thread"
    for loads in polls, threads:
        values = against("busy, 2 x 4 KiB", "whole", loads, "idle")
        yield Target(f"Busy 2 x 4 KiB, to idle: {', '.join(loads)}", values, [0.5] * len(loads))
    for job in "whole", "layer by layer":
        for loads in polls[:2], threads:
            values = against("busy, 64 MiB", job, loads, "a core less")
            text = f"Busy 64 MiB, {job}, to idle with a core less: {', '.join(loads)}"
            yield Target(text, values, [0.85] * 2)


def _store(results):
    def against(name, *pairs):
        return [speedup(results, name, job, "tensorferry, numpy", peer) for job, peer in pairs]

    values = against("64 MiB", ("write", "Ray"), ("read", "Ray"), (INTO, "Mooncake"))
    yield Target("64 MiB: write and read to Ray, into `out` to Mooncake", values, [1.5, 10, 2])
    values = against("256 x 64 KiB", ("write", "Mooncake"), ("read", "Mooncake"))
    yield Target("256 x 64 KiB to Mooncake: write, read", values, [2, 5])
    values = against("1 KiB", ("write", "Redis"), ("read", "Redis"))
    yield Target("1 KiB to Redis: write, read", values, [2, 8])
    jobs = "write", "read", INTO
    values = [speedup(results, "256 x 64 KiB", j, "tensorferry, torch", "Mooncake") for j in jobs]
    yield Target("256 x 64 KiB, torch, to Mooncake: write, read, into `out`", values, [2.5, 4, 2])
    names = "64 MiB", "256 x 64 KiB", "1 KiB"
    values = [against(name, ("read and sum", "Ray"))[0] for name in names]
    yield Target(f"Read and sum to Ray: {', '.join(names)}", values, [1] * 3)
    few, many = "tensorferry, 100,000", "tensorferry, 1,000,000"
    values = [speedup(results, "keys", job, few, many) for job in ("get", "set")]
    yield Target("Time at 10 times the keys: `get`, `set`", values, [1.5] * 2, at_most=True)
    overhead = results.find("keys", "overhead of each", many).memory
    yield Target("Overhead of a key", [overhead], [500], amount, True)
    start = results.find("embedded node", "start", "tensorferry").median
    yield Target("Starting an embedded node", [start], [0.5], duration, True)


def _cluster(results):
    def against(name, theirs):
        return speedup(results, f"remote {name}", "read", "tensorferry", theirs, INTO)

    values = [against("64 MiB", theirs) for theirs in ("bare socket", "bare sockets")]
    yield Target("Remote 64 MiB, of bare sockets: one, two", values, [0.85] * 2, percent)
    values = [against(name, "Mooncake") for name in ("64 MiB", "256 x 64 KiB")]
    yield Target("Remote read to Mooncake: 64 MiB, 256 x 64 KiB", values, [1.5, 2])
    values = [
        speedup(results, "remote 1 KiB", "read", ours, "Mooncake", INTO)
        for ours in ("tensorferry, cache", "tensorferry")
    ]
    yield Target("First remote 1 KiB read to Mooncake: cache value, plain key", values, [1, 0.7])


def _copies(results):
    jobs, ours = ("write with two copies", "read from another node"), "tensorferry"
    share = speedup(results, "64 MiB, copies", jobs[0], ours, ours, jobs[1])
    yield Target("A write with two copies, of one transfer", [share], [0.8], percent)
    values = [results.find("after a kill", job, ours).median for job in ("read", "whole")]
    yield Target("After a kill: a read, 1 GiB whole again", values, [2, 20], duration, True)


def _weights(results):
    jobs, ours = ("publish", "load"), "tensorferry"
    values = [speedup(results, MODEL, job, ours, "bare copy") for job in jobs]
    yield Target("Weights, of a bare copy: publish, load", values, [0.8] * 2, percent)
    extra = [results.find(f"{MODEL}, extra memory", job, ours) for job in jobs]
    values = [each.memory and each.memory / each.size for each in extra]
    yield Target("Extra memory, of the model: publish, load", values, [0.05] * 2, percent, True)
    peers = "gloo", "torch.distributed.checkpoint", "Ray"
    values = [speedup(results, MODEL, END_TO_END, ours, peer) for peer in peers]
    yield Target("Weights end to end, to gloo, DCP, Ray", values, [10, 3, 2])
    growth = speedup(results, "engine hosts", "fetch", f"{ours}, 1", f"{ours}, 8")
    yield Target("Time for 8 engine hosts, to one", [growth], [2], at_most=True)
    for job, bound in ("first", 1), ("later", 0.05):
        values = [results.find(name, job, ours).median for name in EXPERTS]
        text = f"Planning a {job} version: {', '.join(EXPERTS)}"
        yield Target(text, values, [bound] * 2, duration, True)


def _queue(results):
    values = [
        speedup(results, "1,024 samples", "put and take", f"tensorferry, {each}", "TransferQueue")
        for each in ("torch", "numpy")
    ]
    yield Target("Queue to TransferQueue: torch, numpy", values, [35, 20])
    values = [
        speedup(results, "TransferQueue's calls", job, "tensorferry", "TransferQueue")
        for job in ("put", "get")
    ]
    yield Target("Our backend to TransferQueue's default: put, get", values, [3] * 2)
    growth = speedup(results, "backlog", "take", "tensorferry, 10,000", "tensorferry, 1,000,000")
    yield Target("Time for a take at 100 times the backlog", [growth], [1.2], at_most=True)


def _files(results):
    for job, bounds in (("open", [3, 50]), ("save", [1.1, 1.1])):
        values = [
            speedup(results, "500 MB", job, f"tensorferry, {each}", f"safetensors, {each}")
            for each in ("torch", "numpy")
        ]
        yield Target(f"{job.capitalize()} a file, to safetensors: torch, numpy", values, bounds)


def targets(results):
    groups = _handoff, _pieces, _sglang, _busy, _store, _cluster, _copies, _queue, _weights, _files
    rows = [target.cells() for group in groups for target in group(results)]
    return table(["", ">Target", ">Measured", "Result"], rows)
