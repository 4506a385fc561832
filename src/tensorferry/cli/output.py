"""Printing. Users' text stays text: it is never markup, and its control codes are spelled out."""

import json
import sys
import unicodedata
from collections.abc import Iterable, Sequence

_DIRECTION_CONTROLS = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")


def printable(text: str, *, lines: bool = False) -> str:
    def is_control(character: str) -> bool:
        return (
            unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")
            or unicodedata.bidirectional(character) in _DIRECTION_CONTROLS
        )

    kept = "\n\t" if lines else ""
    return "".join(ascii(c)[1:-1] if is_control(c) and c not in kept else c for c in text)


def progress(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def print_deleted(count: int, as_json: bool) -> None:
    if as_json:
        return print_json({"deleted": count})
    print(f"Deleted {count:,} {'key' if count == 1 else 'keys'}.")


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose title starts with ">" is aligned to the right."""
    from rich import box  # Slow to import, and most commands print no table.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in columns:
        table.add_column(
            title.lstrip(">"), justify="right" if title[0] == ">" else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    # A pipe has no width, and a wrapped line would hide from grep.
    Console(width=None if sys.stdout.isatty() else 100_000).print(table)
