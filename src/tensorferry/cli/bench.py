"""`tensorferry bench`"""

import statistics
from typing import Annotated, Any

import typer

from tensorferry import _native
from tensorferry.cli.output import JsonFlag, print_json, print_table, progress
from tensorferry.cli.trial import WORKLOADS, BareCopy, Handoff, Workload
from tensorferry.errors import Unavailable
from tensorferry.transfer.transports import TRANSPORTS


def bench(
    rounds: Annotated[int, typer.Option(min=1, help="Timed hand-offs for each row.")] = 9,
    as_json: JsonFlag = False,
) -> None:
    """Time each transport between two processes, beside this machine's own copy limit."""
    results = []
    for name, work in WORKLOADS.items():
        limit = BareCopy(work)
        for transport in TRANSPORTS:
            progress(f"{name} over {transport}...")
            row = {"workload": name, "transport": transport, "nbytes": work.nbytes}
            results.append(row | _measure(work, transport, limit, rounds))
    if as_json:
        return print_json({"copy_threads": _native.copy_threads(), "results": results})
    print_table(
        ["workload", "transport", ">ms", ">GB/s", ">bare copy GB/s", ">of limit"],
        map(_cells, results),
    )
    print(
        f"Medians of {rounds} rounds, with copies on {_native.copy_threads()} threads. "
        + " ".join(
            f"{name} is {work.nbytes >> 20} MiB in {work.piece >> 10} KiB pieces."
            for name, work in WORKLOADS.items()
        )
    )


def _measure(work: Workload, transport: str, limit: BareCopy, rounds: int) -> dict[str, Any]:
    try:
        with Handoff(work, transport) as handoff:
            times = [(handoff.run(), limit.run()) for _ in range(rounds + 2)][2:]
            handoff.verify()
    except Unavailable as error:
        return {"error": str(error)}
    ours, bare = map(statistics.median, zip(*times, strict=True))
    return {
        "seconds": ours,
        "gb_per_s": work.nbytes / ours / 1e9,
        "limit_gb_per_s": work.nbytes / bare / 1e9,
    }


def _cells(row: dict[str, Any]) -> list[str]:
    if "error" in row:
        return [row["workload"], row["transport"], "unavailable: see doctor"]
    speed, limit = row["gb_per_s"], row["limit_gb_per_s"]
    figures = f"{row['seconds'] * 1e3:.1f}", f"{speed:.1f}", f"{limit:.1f}", f"{speed / limit:.0%}"
    return [row["workload"], row["transport"], *figures]
