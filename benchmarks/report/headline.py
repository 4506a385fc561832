"""The page's first table: each main job, beside the fastest peer at it."""

from benchmarks.report.bars import bars
from benchmarks.report.grid import duration, table


def headline(results):
    rows = []
    for bar in bars(results):
        times = map(duration, (bar.seconds, bar.seconds * bar.ratio))
        rows.append([bar.label, *times, f"**{bar.note}**" if bar.ratio < 1 else bar.note])
    return table(["", ">Ours", ">Fastest peer", "Our speed"], rows)
