"""The `tensorferry` command. Each subcommand has a module of its own."""

import sys

import typer

from tensorferry.cli import bench, demo, doctor, inspect, ls, serve, top
from tensorferry.cli.output import printable
from tensorferry.errors import TensorferryError


def main() -> None:
    app = typer.Typer(
        help="Move tensors between the processes of an LLM system.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    for command in (
        demo.demo,
        bench.bench,
        doctor.doctor,
        inspect.inspect,
        serve.serve,
        ls.ls,
        top.top,
    ):
        app.command()(command)
    try:
        app(prog_name="tensorferry")
    except (TensorferryError, ValueError, OSError) as error:
        sys.exit(f"tensorferry: {printable(str(error), lines=True)}")
