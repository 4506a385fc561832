"""`tensorferry rm`"""

from typing import Annotated

import typer

from tensorferry.cli.options import JsonFlag, NodeAddress
from tensorferry.cli.output import print_deleted
from tensorferry.errors import Missing
from tensorferry.store import calls
from tensorferry.store.client import Store, run_on
from tensorferry.store.protocol import check_keys


def rm(
    address: NodeAddress,
    keys: Annotated[list[str], typer.Argument(help="Whole keys. Nothing in them is a pattern.")],
    force: Annotated[bool, typer.Option("--force", "-f", help="Pass over absent keys.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete keys, all at once. If one is absent, none is deleted."""
    with Store(address) as store:
        found = [] if force else run_on(store, calls.present, check_keys(keys))
        if not all(found):
            raise Missing(
                f"The store has no key {keys[found.index(False)]!r}. Nothing was deleted."
            )
        print_deleted(store.delete(*keys), as_json)
