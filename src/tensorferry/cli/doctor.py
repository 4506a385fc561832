"""`tensorferry doctor`"""

from typing import Annotated, Any

import typer

from tensorferry import _native
from tensorferry.capacity import available_memory
from tensorferry.cli.gpus import GPU_TRANSPORTS, gpu_names
from tensorferry.cli.output import JsonFlag, print_json, print_table, printable
from tensorferry.cli.trial import Handoff, Workload
from tensorferry.errors import TensorferryError, Unavailable
from tensorferry.kv.layout import KVLayout
from tensorferry.transfer import address as addresses
from tensorferry.transfer.auth import Token
from tensorferry.transfer.dial import probe
from tensorferry.transfer.transports import TRANSPORTS

_SAMPLE = Workload(KVLayout(2, 2, 64, 16, "float16"), 8, 16)
_ABSENT = {"rdma": "not in this version; hosts are joined by tcp"}


def doctor(
    address: Annotated[
        str | None, typer.Argument(help="Also check that this endpoint accepts our token.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Try each transport between two processes, and say how to mend those that fail."""
    peer = _check_peer(addresses.check(address)) if address else None
    transports = {name: _try(name, None) for name in TRANSPORTS if name != "cuda-ipc"}
    try:
        gpus = gpu_names()
    except Unavailable as error:
        gpus, transports["cuda-ipc"] = [], {"works": False, "reason": str(error)}
    for name in GPU_TRANSPORTS if gpus else ():
        transports[f"{name} with a GPU" if name in transports else name] = _try(name, "cuda:0")
    transports |= {name: {"works": False, "reason": why} for name, why in _ABSENT.items()}
    room, limit = available_memory()
    threads, streaming = _native.copy_threads(), _native.has_streaming_stores()
    if as_json:
        host = {"copy_threads": threads, "streaming_stores": streaming, "available_memory": room}
        print_json({"transports": transports, "gpus": gpus, "peer": peer} | host)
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
        if peer:
            print(printable(peer["reason"]))
    if not any(t["works"] for t in transports.values()) or (peer and not peer["works"]):
        raise typer.Exit(1)


def _try(transport: str, gpu: str | None) -> dict[str, Any]:
    try:
        with Handoff(_SAMPLE, transport, gpu=gpu) as handoff:
            handoff.run()
            handoff.verify()
    except (TensorferryError, OSError) as error:
        return {"works": False, "reason": str(error)}
    return {"works": True, "reason": None}


def _check_peer(address: str) -> dict[str, Any]:
    try:
        same_host = probe(address, Token())
    except TensorferryError as error:
        return {"works": False, "reason": str(error)}
    where = "on this host" if same_host else "reachable by tcp only"
    return {"works": True, "reason": f"{address} accepts the token, and is {where}."}
