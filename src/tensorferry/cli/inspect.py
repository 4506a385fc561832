"""`tensorferry inspect`"""

from typing import Annotated

import msgspec
import typer

from tensorferry import arguments
from tensorferry.cli.options import JsonFlag
from tensorferry.cli.output import print_json, print_table, printable
from tensorferry.files.load import load


def inspect(
    path: Annotated[str, typer.Argument(help="A safetensors file, an index, or their folder.")],
    as_json: JsonFlag = False,
) -> None:
    """List a checkpoint's tensors, reading only its headers."""
    with load(arguments.path("PATH", path)) as weights:
        infos = {name: weights.info(name) for name in sorted(weights)}
    total = sum(info.nbytes for info in infos.values())
    if as_json:
        tensors = {name: msgspec.structs.asdict(info) for name, info in infos.items()}
        return print_json({"tensors": tensors, "nbytes": total, "metadata": weights.metadata})
    print_table(
        ["name", "shape", "dtype", ">bytes"],
        ((name, list(i.shape), i.dtype, f"{i.nbytes:,}") for name, i in infos.items()),
    )
    print(f"\n{len(infos):,} tensors, {total:,} bytes")
    for key, value in weights.metadata.items():
        print(printable(f"{key}: {value}"))
