"""Arguments and options that several subcommands take."""

from typing import Annotated

import typer

DEFAULT_ADDRESS = "127.0.0.1:7460"

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")]
NodeAddress = Annotated[str, typer.Argument(help="The node, as `serve` printed it.")]
