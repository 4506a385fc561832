"""`tensorferry ls`"""

from typing import Annotated

import typer

from tensorferry.cli.options import DEFAULT_ADDRESS, JsonFlag, NodeAddress
from tensorferry.cli.output import print_json, printable
from tensorferry.store import calls
from tensorferry.store.client import Store, run_on


def ls(
    address: NodeAddress = DEFAULT_ADDRESS,
    prefix: Annotated[str, typer.Option(help="List only the keys that start with this.")] = "",
    as_json: JsonFlag = False,
) -> None:
    """List a store's keys, with the bytes that each value takes, and in a cluster its node."""
    with Store(address) as store:
        found = run_on(store, calls.listing, prefix)
    if as_json:
        keys = [
            {"key": key, "nbytes": nbytes} | ({"node": node} if node else {})
            for key, (nbytes, node) in found.items()
        ]
        return print_json({"keys": keys})
    for key, (nbytes, node) in found.items():
        print(f"{nbytes:>15,}  {printable(f'{node:<21}  {key}' if node else key)}")
