"""`tensorferry drain`"""

import sys
import time
from typing import Annotated

import typer
from rich.filesize import decimal

from tensorferry.cli.options import DEFAULT_ADDRESS, JsonFlag, NodeAddress
from tensorferry.cli.output import print_json, printable, progress
from tensorferry.errors import Timeout
from tensorferry.store.client import Store, run_on
from tensorferry.store.maintenance import drain_state


def drain(
    address: NodeAddress = DEFAULT_ADDRESS,
    undo: Annotated[bool, typer.Option("--undo", help="Take copies again.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait if nothing moves.")] = 60,
    as_json: JsonFlag = False,
) -> None:
    """Move a node's plain values to the rest of its cluster, so that it can be stopped."""
    with Store(address) as store:
        least, moved = sys.maxsize, time.monotonic()
        while True:
            asked = time.monotonic()
            values, nbytes, queues = run_on(store, drain_state, not undo)
            if undo or not values:
                break
            left = f"{values:,} values of {decimal(nbytes)}"
            if values < least:
                least, moved = values, time.monotonic()
                progress(f"{left} are left")
            elif time.monotonic() > moved + timeout:
                raise Timeout(
                    f"The node still keeps {left}. Each needs as many other nodes with room as it "
                    "has copies. The node goes on draining, until --undo or its restart."
                )
            time.sleep(max(0.2, 10 * (time.monotonic() - asked)))  # It lists all keys each time.
    if as_json:
        print_json({"draining": not undo, "values": values, "queues": queues})
    else:
        print("The node takes copies again." if undo else "The node keeps no plain values.")
    if queues and not undo:
        names = printable(", ".join(map(repr, queues)))
        sys.exit(f"tensorferry: Queues do not move. Save {names}, and restore them elsewhere.")
