"""`tensorferry bench`"""

import itertools
import statistics
from typing import Annotated, Any

import typer

from tensorferry import _native
from tensorferry.arguments import is_blank
from tensorferry.cli import remote_bench
from tensorferry.cli.gpus import GPU_TRANSPORTS, ContiguousCopy, check_gpu, gpu_names
from tensorferry.cli.local_bench import WORKLOADS, BareCopy, Handoff
from tensorferry.cli.options import JsonFlag
from tensorferry.cli.output import print_json, print_table, progress
from tensorferry.errors import Unavailable
from tensorferry.net import address as addresses
from tensorferry.node.daemon import StopRequest
from tensorferry.transfer.transports import TRANSPORTS


def bench(
    address: Annotated[
        str | None, typer.Argument(help="Fetch from the `bench --listen` of another host.")
    ] = None,
    listen: Annotated[
        str | None, typer.Option(help="Serve other hosts' `bench ADDRESS` here, until stopped.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="Between hosts: this side's GPU, such as cuda:0.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed hand-offs for each row.")] = 9,
    as_json: JsonFlag = False,
) -> None:
    """Time each transport between two processes, beside this machine's own copy limit."""
    address = None if is_blank(address) else addresses.check(address)
    listen = None if is_blank(listen) else addresses.check(listen, "--listen", any_port=True)
    device = check_gpu(device)
    if (listen and address) or (device and not (listen or address)):
        raise ValueError("Between hosts, pass either ADDRESS or --listen. Only they take --device.")
    if listen:
        stop_request = StopRequest()
        print(remote_bench.listen(listen, device), flush=True)
        return stop_request.wait()
    if address:
        return _between_hosts(address, device, rounds, as_json)
    results = []
    for name, work in WORKLOADS.items():
        limit = BareCopy(work)
        for transport in TRANSPORTS:
            if transport != "cuda-ipc":
                results.append(_row(name, transport, None, limit, rounds))
    try:
        gpu = gpu_names()[0]
    except Unavailable:
        gpu = None
    for name, work in WORKLOADS.items() if gpu else ():
        for transport in GPU_TRANSPORTS:
            copy = ContiguousCopy(work.nbytes, "within" if transport == "cuda-ipc" else "to host")
            results.append(_row(name, transport, "cuda:0", copy, rounds))
    if as_json:
        return print_json({"copy_threads": _native.copy_threads(), "gpu": gpu, "results": results})
    print_table(
        ["workload", "memory", "transport", ">ms", ">GB/s", ">bare copy GB/s", ">of limit"],
        map(_cells, results),
    )
    print(
        f"Medians of {rounds} rounds, with copies on {_native.copy_threads()} threads. "
        + " ".join(
            f"{name} is {work.nbytes >> 20} MiB in {work.piece >> 10} KiB pieces."
            for name, work in WORKLOADS.items()
        )
    )
    if gpu:
        print(f"On the {gpu}, the bare copy is contiguous: within it, or for tcp to pinned memory.")
    else:
        print("There are no GPU rows, since CUDA cannot start: see doctor.")


def _between_hosts(address: str, gpu: str | None, rounds: int, as_json: bool) -> None:
    results, cells = [], []
    for (name, work), transport in itertools.product(WORKLOADS.items(), remote_bench.TRANSPORTS):
        progress(f"{name} over {transport}...")
        row = remote_bench.measure(address, work, transport, rounds, gpu)
        results.append({"workload": name, "transport": transport, "nbytes": work.nbytes} | row)
        if "error" in row:
            cells.append([name, transport, "", "", row["error"]])
        else:
            cells.append([name, transport, f"{row['seconds'] * 1e3:.1f}", f"{row['gb_per_s']:.1f}"])
    if as_json:
        return print_json({"results": results})
    print_table(["workload", "transport", ">ms", ">GB/s", "why not"], cells)
    print(f"Medians of {rounds} fetches.")


def _row(
    name: str, transport: str, gpu: str | None, limit: BareCopy | ContiguousCopy, rounds: int
) -> dict[str, Any]:
    work, device = WORKLOADS[name], gpu or "cpu"
    progress(f"{name} on {device} over {transport}...")
    row = {"workload": name, "device": device, "transport": transport, "nbytes": work.nbytes}
    try:
        with Handoff(work, transport, gpu=gpu) as handoff:
            times = [(handoff.run(), limit.run()) for _ in range(rounds + 2)][2:]
            handoff.verify()
    except Unavailable as error:
        return row | {"error": str(error)}
    ours, bare = map(statistics.median, zip(*times, strict=True))
    return row | {
        "seconds": ours,
        "gb_per_s": work.nbytes / ours / 1e9,
        "limit_gb_per_s": work.nbytes / bare / 1e9,
    }


def _cells(row: dict[str, Any]) -> list[str]:
    labels = row["workload"], row["device"], row["transport"]
    if "error" in row:
        return [*labels, "unavailable: see doctor"]
    speed, limit = row["gb_per_s"], row["limit_gb_per_s"]
    numbers = f"{row['seconds'] * 1e3:.1f}", f"{speed:.1f}", f"{limit:.1f}", f"{speed / limit:.0%}"
    return [*labels, *numbers]
