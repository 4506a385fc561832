"""docs/performance.md: prose by hand, and between its markers what the results say."""

import re

from benchmarks.report.headline import headline
from benchmarks.report.tables import TABLES

_BLOCK = re.compile(r"^<!-- (\w+) -->\n.*?^<!-- end -->$", re.DOTALL | re.MULTILINE)


def setting(results):
    """A line for each machine, since suites may be run apart."""
    by_machine = {}
    for name, suite in results.suites.items():
        text = "{cores} cores ({processor}), {memory}, {kernel}".format(**suite.machine)
        by_machine.setdefault(text, {})[name] = suite
    lines = []
    for text, suites in by_machine.items():
        dates = sorted({suite.date for suite in suites.values()})
        versions = dict.fromkeys(f"{n} {v}" for s in suites.values() for n, v in s.versions.items())
        which = f" ({', '.join(suites)})" if len(by_machine) > 1 else ""
        lines.append(f"Measured{which} on {', '.join(dates)}, on {text}.\n{', '.join(versions)}.")
    return "\n\n".join(lines) or "Not measured."


def blocks(results):
    return {block.__name__: block(results) for block in (headline, setting, *TABLES)}


def render(text, results):
    made, marked = blocks(results), _BLOCK.findall(text)
    if sorted(marked) != sorted(made):
        raise ValueError(f"The page must have one marker for each of {list(made)}, not {marked}.")
    return _BLOCK.sub(lambda m: f"<!-- {m[1]} -->\n{made[m[1]]}\n\n<!-- end -->", text)
