"""`tensorferry serve`"""

import os
import threading
from typing import Annotated

import typer

from tensorferry.arguments import is_blank, path
from tensorferry.cli.options import DEFAULT_ADDRESS
from tensorferry.cli.output import progress
from tensorferry.errors import TensorferryError
from tensorferry.net import address as addresses
from tensorferry.net.auth import Token
from tensorferry.node.daemon import Node, StopRequest, leave
from tensorferry.store.embedded import check_flush_every
from tensorferry.store.protocol import check_sizes

_DIRECTORY = "TENSORFERRY_DIRECTORY"


def serve(
    listen: Annotated[
        list[str] | None,
        typer.Option(help=f"host:port or a socket path; repeatable. {DEFAULT_ADDRESS} if none."),
    ] = None,
    advertise: Annotated[
        str | None, typer.Option(help="The host or address that clients should use.")
    ] = None,
    capacity: Annotated[str, typer.Option(help="Memory, all allocated at the start.")] = "1GiB",
    dir: Annotated[str | None, typer.Option(help="A folder for the disk tier.")] = None,
    disk_capacity: Annotated[
        str | None, typer.Option(help="The most that the disk tier may hold.")
    ] = None,
    flush_every: Annotated[
        float | None, typer.Option(help="Seconds between flushes to --dir, which a kill may lose.")
    ] = None,
    directory: Annotated[
        str | None,
        typer.Option(help=f"valkey://HOST:PORT, to join the cluster there. ${_DIRECTORY} if none."),
    ] = None,
    metrics: Annotated[
        str | None, typer.Option(help="host:port for Prometheus's /metrics, /healthz and /readyz.")
    ] = None,
) -> None:
    """Run a lasting store. Once ready it prints its address; SIGTERM flushes and stops it."""
    listen = [addresses.check(a, "--listen", any_port=True) for a in listen or [DEFAULT_ADDRESS]]
    advertise = addresses.check_advertise(advertise, "--advertise")
    metrics_address = None if is_blank(metrics) else addresses.split(str(metrics), "--metrics")
    if directory is None and not is_blank(os.environ.get(_DIRECTORY)):
        directory = os.environ[_DIRECTORY]
    memory, limit = check_sizes(capacity, dir, disk_capacity)
    assert memory is not None
    folder = None if dir is None else path("--dir", dir)
    every = check_flush_every("--flush-every", flush_every, dir)
    stop_request, stopping = StopRequest(), threading.Event()
    node = Node(
        Token(),
        listen,
        advertise,
        memory,
        folder,
        limit,
        allocate_now=True,
        directory=directory,
        flush_every=every,
    )
    try:
        try:
            node.join()
            bound = _serve_metrics(*metrics_address, node, stopping) if metrics_address else None
            print(node.address, flush=True)
            if bound:
                progress(f"Metrics are at http://{bound}/metrics")
            stop_request.wait()
        finally:
            stopping.set()
            node.stop()
    except (TensorferryError, ValueError, OSError) as error:
        progress(f"tensorferry: {error}")
        leave(1)
    leave(0)


def _serve_metrics(host: str, port: int, node: Node, stopping: threading.Event) -> str:
    from tensorferry.cli.metrics import serve_metrics  # Prometheus's client is slow to import.

    return serve_metrics(host, port, node.stats, stopping)
