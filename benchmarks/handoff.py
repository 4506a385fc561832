"""The KV hand-off beside NIXL and a bare copy, interleaved in one run. Run `make bench-kv`."""

import argparse
import contextlib
import functools
import operator
import os
import statistics

from benchmarks.timing import interleave, medians
from tensorferry.cli.output import print_table, progress
from tensorferry.cli.trial import WORKLOADS, BareCopy, Handoff
from tensorferry.cli.worker import Worker


class Nixl:
    def __init__(self, stack, python, work, tcp):
        env = os.environ | {"PYTHONPATH": os.getcwd(), "NIXL_LOG_LEVEL": "ERROR"}
        env |= {"UCX_TLS": "tcp"} if tcp else {}
        shape = 2 * work.layout.layers, work.pool, work.piece
        self.work, self.seed = work, 0
        self.sender, self.receiver = sides = [
            stack.enter_context(
                Worker("benchmarks.nixl_side:Side", name, *shape, python=[python], env=env)
            )
            for name in ("prefill", "decode")
        ]
        for side in sides:
            side.result()
        self.sender.call("meet", *self.receiver.call("describe"))

    def tables(self):
        return [table.tolist() for table in self.work.tables(self.seed)]

    def run(self, prepared):
        self.seed += 1
        self.receiver.start("wait")
        started = self.sender.call("write", *self.tables(), prepared)
        return self.receiver.result() - started

    def verify(self):
        source, destination = self.tables()
        if self.sender.call("checksum", source) != self.receiver.call("checksum", destination):
            raise RuntimeError("NIXL delivered other bytes.")


def measure(work, transport, python, rounds):
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(Handoff(work, transport))
        nixl = Nixl(stack, python, work, tcp=transport == "tcp")
        resharding = {
            f"TP {tp[0]} to {tp[1]}": stack.enter_context(Handoff(work, transport, tp))
            for tp in ((4, 1), (1, 4))
        }
        runs = {
            "tensorferry": ours.run,
            "layer by layer": functools.partial(ours.run, layerwise=True),
            **{name: handoff.run for name, handoff in resharding.items()},
            "bare copy": BareCopy(work).run,
            "NIXL, prepared": functools.partial(nixl.run, True),
            "NIXL, per request": functools.partial(nixl.run, False),
        }
        times = interleave(runs, rounds)
        for contender in (ours, nixl, *resharding.values()):
            contender.verify()
    return times


def cells(work, times):
    seconds = medians(times)
    added = statistics.median(map(operator.sub, times["layer by layer"], times["tensorferry"]))
    ours, bare = seconds["tensorferry"], seconds["bare copy"]
    nixl = min(seconds["NIXL, prepared"], seconds["NIXL, per request"])
    return [
        *(f"{work.nbytes / each / 1e9:.2f}" for each in (ours, nixl, bare)),
        f"{nixl / ours:.1f}x",
        f"{bare / ours:.0%}",
        f"{added / work.layout.layers * 1e6:.0f}",
        f"{ours / seconds['TP 4 to 1']:.0%}",
        f"{ours / seconds['TP 1 to 4']:.0%}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nixl", required=True, help="the Python that has NIXL")
    parser.add_argument("--rounds", type=int, default=51)
    parser.add_argument("--transports", nargs="+", default=["shm", "process", "tcp"])
    options = parser.parse_args()
    rows = []
    for name, work in WORKLOADS.items():
        for transport in options.transports:
            times = measure(work, transport, options.nixl, options.rounds)
            detail = ", ".join(f"{key} {value * 1e3:.2f}" for key, value in medians(times).items())
            progress(f"{name} over {transport}, in ms: {detail}")
            rows.append([name, transport, *cells(work, times)])
    figures = "GB/s", "NIXL", "bare copy", "to NIXL", "of bare", "us/layer", "TP 4-1", "TP 1-4"
    print_table(["workload", "transport", *(f">{title}" for title in figures)], rows)


if __name__ == "__main__":
    main()
