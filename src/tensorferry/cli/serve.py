"""`tensorferry serve`"""

import os
from typing import Annotated

import typer

from tensorferry.cli.metrics import serve_metrics
from tensorferry.cli.output import progress
from tensorferry.errors import TensorferryError
from tensorferry.node import Node, StopRequest, leave
from tensorferry.store.protocol import check_sizes
from tensorferry.transfer.address import check as check_address
from tensorferry.transfer.auth import Token

DEFAULT_ADDRESS = "127.0.0.1:7460"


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
    directory: Annotated[
        str | None,
        typer.Option(
            envvar="TENSORFERRY_DIRECTORY", help="valkey://HOST:PORT, to join the cluster there."
        ),
    ] = None,
    metrics: Annotated[
        str | None, typer.Option(help="host:port for Prometheus's /metrics, and /healthz.")
    ] = None,
) -> None:
    """Run a lasting store. Once ready it prints its address; SIGTERM flushes and stops it."""
    addresses = [check_address(address) for address in listen or [DEFAULT_ADDRESS]]
    memory, limit = check_sizes(capacity, dir, disk_capacity)
    assert memory is not None
    folder = os.path.expanduser(dir) if dir else None
    stop_request = StopRequest()
    node = Node(
        Token(), addresses, advertise, memory, folder, limit, allocate_now=True, directory=directory
    )
    try:
        try:
            node.join()
            bound = serve_metrics(metrics, node.stats) if metrics else None
            print(node.address, flush=True)
            if bound:
                progress(f"Metrics are at http://{bound}/metrics")
            stop_request.wait()
        finally:
            node.stop()
    except (TensorferryError, ValueError, OSError) as error:
        progress(f"tensorferry: {error}")
        leave(1)
    leave(0)
