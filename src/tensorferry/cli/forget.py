"""`tensorferry forget`"""

from typing import Annotated

import typer

from tensorferry.cli.options import JsonFlag, NodeAddress
from tensorferry.cli.output import print_json
from tensorferry.store.client import Store, run_on
from tensorferry.store.maintenance import forget_node


def forget(
    address: NodeAddress,
    node: Annotated[str, typer.Argument(help="The dead node's address or id.")],
    as_json: JsonFlag = False,
) -> None:
    """Remove a dead node from the cluster, with the keys and queues that only it had."""
    with Store(address) as store:
        forgotten = run_on(store, forget_node, node.strip())
    print_json({"forgotten": forgotten}) if as_json else print("Forgot", *forgotten)
