"""The `tensorferry` command. Each subcommand is a function in a module of the same name."""

import importlib
import sys

from tensorferry.errors import TensorferryError

_COMMANDS: tuple[str, ...]
_COMMANDS = "demo", "bench", "doctor", "inspect", "serve", "ls", "get", "rm", "clear", "top"
_COMMANDS += ("drain", "forget")


def main() -> None:
    # Imported here, since the commands' worker processes import this package and need neither.
    import typer

    from tensorferry.cli.output import printable

    app = typer.Typer(
        help="Move tensors between the processes of an LLM system.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    app.callback()(lambda: None)  # Without one, typer takes a lone subcommand for the command.
    # A subcommand starts sooner without the others' imports. Help and usage errors need them all.
    for name in [word for word in sys.argv[1:2] if word in _COMMANDS] or _COMMANDS:
        app.command()(getattr(importlib.import_module(f"{__name__}.{name}"), name))
    try:
        app(prog_name="tensorferry")
    except (TensorferryError, ValueError, OSError) as error:
        sys.exit(f"tensorferry: {printable(str(error), lines=True)}")
