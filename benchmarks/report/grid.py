"""Markdown tables of contenders side by side, which say where a peer wins."""

import math
from typing import NamedTuple

from benchmarks.results import is_ours, is_peer


def figure(value):
    """To three digits, or in full from 100 up."""
    digits = 2 - math.floor(math.log10(abs(float(f"{value:.3g}")))) if value else 0
    return f"{value:,.{max(0, digits)}f}"


def duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if abs(seconds) >= 0.9995 * scale:
            return f"{figure(seconds / scale)} {unit}"
    return f"{figure(seconds * 1e6)} µs"


def amount(nbytes):
    for unit, shift in (("MiB", 20), ("KiB", 10)):
        if nbytes >= 1 << shift:
            return f"{figure(nbytes / (1 << shift))} {unit}"
    return f"{nbytes:,} bytes"


# The field that each reads, in which less is better, and how it is shown.
METRICS = {
    "GB/s": ("median", lambda m: figure(m.size / m.median / 1e9)),
    "a second": ("median", lambda m: figure(m.size / m.median)),
    "median": ("median", lambda m: duration(m.median)),
    "p99": ("p99", lambda m: duration(m.p99)),
    "start": ("start", lambda m: duration(m.start)),
    "first": ("first", lambda m: duration(m.first)),
    "cpu": ("cpu", lambda m: duration(m.cpu)),
    "count": ("size", lambda m: f"{m.size:,}"),
    "memory": ("memory", lambda m: amount(m.memory)),
}


class Column(NamedTuple):
    """Ours are held against the peers of the same league. `job` replaces that of a row."""

    title: str
    contender: str
    league: str = ""
    job: str | None = None


class Row(NamedTuple):
    """`suffix` is added to each column's contender."""

    label: str
    workload: str
    job: str
    metric: str = "median"
    suffix: str = ""


def table(titles, rows):
    """A column whose title starts with ">" is aligned to the right."""
    rule = "|" + "|".join("--:" if title.startswith(">") else "---" for title in titles) + "|"
    head, *body = ([title.lstrip(">") for title in titles], *rows)
    return "\n".join([_line(head), rule, *map(_line, body)])


def _line(cells):
    return f"| {' | '.join(cells)} |"


def span(counts):
    return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))


def grid(results, corner, columns, rows):
    """The table, then its rounds and any failure. A row with nothing measured is left out."""
    lines, rounds, failures = [], set(), {}
    rivalry = any(is_peer(column.contender) for column in columns)
    for row in rows:
        found = {
            column: results.find(row.workload, column.job or row.job, column.contender + row.suffix)
            for column in columns
        }
        field, show = METRICS[row.metric]
        costs = {c: getattr(m, field) for c, m in found.items() if getattr(m, field)}
        if not costs:
            continue
        wins, cells = _wins(costs), []
        for column, each in found.items():
            text = show(each) if column in costs else "failed" if each.failure else ""
            cells.append(f"**{text}**" if column in wins else text)
            if each.failure:
                failures[f"{column.title} failed at {row.workload}"] = each.failure
        rounds |= {found[column].rounds for column in costs} - {0}
        label = row.label
        if row.metric == "p99":
            label += f" of {span([found[column].calls for column in costs])} calls"
        lines.append([label, *cells, *([_describe(wins)] if rivalry else [])])
    if not lines:
        return "Not measured."
    titles = [corner, *(f">{column.title}" for column in columns), *["A peer wins"] * rivalry]
    notes = [f"Timed rounds: {span(rounds)}."] if rounds else []
    notes += [f"{what}: `{why}`" for what, why in failures.items()]
    return "\n\n".join([table(titles, lines), *notes])


def _wins(costs):
    """For each peer that costs less than some of ours, which those are."""
    beaten = {
        peer: [
            ours
            for ours in costs
            if is_ours(ours.contender) and ours.league == peer.league and costs[peer] < costs[ours]
        ]
        for peer in costs
        if is_peer(peer.contender)
    }
    return {peer: ours for peer, ours in beaten.items() if ours}


def _describe(wins):
    by_losers = {}
    for peer, losers in wins.items():
        by_losers.setdefault(", ".join(each.title for each in losers), []).append(peer.title)
    return "; ".join(f"{', '.join(peers)} over {losers}" for losers, peers in by_losers.items())
