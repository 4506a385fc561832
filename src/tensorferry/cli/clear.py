"""`tensorferry clear`"""

import sys
from typing import Annotated

import typer

from tensorferry.cli.options import JsonFlag, NodeAddress
from tensorferry.cli.output import print_deleted, printable
from tensorferry.store import calls
from tensorferry.store.client import Store, run_on


def clear(
    address: NodeAddress,
    prefix: Annotated[str, typer.Option(help="Delete only the keys that start with this.")] = "",
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete the keys that `ls` lists. Queues and published weights stay."""
    with Store(address) as store:
        keys = store.keys(prefix)
        if keys and not yes:
            question = printable(f"Delete {len(keys):,} keys from {address}?")
            if not sys.stdin.isatty():
                raise ValueError(f"{question} There is no terminal to ask on, so give --yes.")
            typer.confirm(question, abort=True, err=True)
        print_deleted(run_on(store, calls.delete_all, keys), as_json)
