"""`tensorferry ls`"""

from typing import Annotated

import typer

from tensorferry.cli.output import JsonFlag, print_json, printable
from tensorferry.cli.serve import DEFAULT_ADDRESS
from tensorferry.store import calls
from tensorferry.store.client import Store, run_on

NodeAddress = Annotated[str, typer.Argument(help="The node, as `serve` printed it.")]


def ls(
    address: NodeAddress = DEFAULT_ADDRESS,
    prefix: Annotated[str, typer.Option(help="List only the keys that start with this.")] = "",
    as_json: JsonFlag = False,
) -> None:
    """List a store's keys, with the bytes that each value takes."""
    with Store(address) as store:
        sizes = run_on(store, calls.sizes, prefix)
    if as_json:
        return print_json({"keys": [{"key": key, "nbytes": n} for key, n in sizes.items()]})
    for key, nbytes in sizes.items():
        print(f"{nbytes:>15,}  {printable(key)}")
