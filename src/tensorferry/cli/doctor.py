"""`tensorferry doctor`"""

from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import typer

from tensorferry import _native
from tensorferry.arguments import is_blank, size
from tensorferry.capacity import available_memory
from tensorferry.cli.gpus import GPU_TRANSPORTS, gpu_names
from tensorferry.cli.local_bench import Handoff, Workload
from tensorferry.cli.options import JsonFlag
from tensorferry.cli.output import print_json, print_table, printable
from tensorferry.cli.rdma_report import describe_rdma, rdma_lines
from tensorferry.cli.top import cluster_lines
from tensorferry.errors import TensorferryError, Unavailable
from tensorferry.kv.layout import KVLayout
from tensorferry.net import address as addresses
from tensorferry.net.auth import Token
from tensorferry.net.dial import probe
from tensorferry.store.client import Store
from tensorferry.transfer.transports import TRANSPORTS

_SAMPLE = Workload(KVLayout(2, 2, 64, 16, "float16"), 8, 16)


def doctor(
    address: Annotated[
        str | None, typer.Argument(help="Also check this endpoint, or this node and its cluster.")
    ] = None,
    cache: Annotated[
        str | None, typer.Option(help="A cache's size, for the locked memory that RDMA needs.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Try each transport between two processes, and say how to mend those that fail."""
    address = None if is_blank(address) else addresses.check(address)
    cache_bytes = None if is_blank(cache) else size("--cache", cache)
    peer = _check_peer(address) if address else None
    stats = _stats_of(address) if address and peer and peer["works"] else None
    cluster = _check_cluster(stats["cluster"]) if stats and stats.get("cluster") else None
    transports = {name: _try(name, None) for name in TRANSPORTS if name != "cuda-ipc"}
    try:
        gpus = gpu_names()
    except Unavailable as error:
        gpus, transports["cuda-ipc"] = [], {"works": False, "reason": str(error)}
    for name in GPU_TRANSPORTS if gpus else ():
        transports[f"{name} with a GPU" if name in transports else name] = _try(name, "cuda:0")
    rdma = describe_rdma(
        len(gpus), cache_bytes, stats if stats and stats["transport"] == "shm" else None
    )
    room, limit = available_memory()
    threads, streaming = _native.copy_threads(), _native.has_streaming_stores()
    if as_json:
        host = {"copy_threads": threads, "streaming_stores": streaming, "available_memory": room}
        others = {"peer": peer, "cluster": cluster}
        print_json({"transports": transports, "gpus": gpus, "rdma": rdma} | others | host)
    else:
        print_table(
            ["transport", "works", "why not"],
            ((n, "yes" if t["works"] else "no", t["reason"] or "") for n, t in transports.items()),
        )
        print(
            f"\nCopies use {threads} threads, {'with' if streaming else 'without'} AVX2 streaming."
        )
        print(f"Shared memory can take {room / 2**30:.1f} GiB, bounded by {limit}.")
        for number, name in enumerate(gpus):
            print(f"GPU {number} is a {name}.")
        for line in rdma_lines(rdma):
            print(printable(line))
        if peer:
            print(printable(peer["reason"]))
        if cluster:
            print(*cluster_lines(cluster), sep="\n")
            for node in cluster["nodes"]:
                print(printable(node["reason"]))
    failed = any(each and not each["works"] for each in (peer, cluster))
    if failed or not any(t["works"] for t in transports.values()):
        raise typer.Exit(1)


def _try(transport: str, gpu: str | None) -> dict[str, Any]:
    try:
        with Handoff(_SAMPLE, transport, gpu=gpu) as handoff:
            handoff.run()
            handoff.verify()
    except (TensorferryError, OSError) as error:
        return {"works": False, "reason": str(error)}
    return {"works": True, "reason": None}


def _stats_of(address: str) -> dict[str, Any] | None:
    """None unless a node listens there."""
    try:
        with Store(address) as store:
            stats: dict[str, Any] = store.stats()
    except TensorferryError:
        return None
    return stats


def _check_cluster(cluster: dict[str, Any]) -> dict[str, Any]:
    """Each member is dialled from this host."""

    def check(node: dict[str, Any]) -> dict[str, Any]:
        down = {"works": False, "reason": f"{node['address']} has stopped answering the directory."}
        return node | (_check_peer(node["address"]) if node["alive"] else down)

    with ThreadPoolExecutor(32) as threads:
        nodes = list(threads.map(check, cluster["nodes"]))
    works = not cluster["problem"] and all(node["works"] for node in nodes)
    return cluster | {"nodes": nodes, "works": works}


def _check_peer(address: str) -> dict[str, Any]:
    try:
        same_host = probe(address, Token())
    except TensorferryError as error:
        return {"works": False, "reason": str(error)}
    where = "on this host" if same_host else "on another host"
    return {"works": True, "reason": f"{address} accepts the token, and is {where}."}
