"""The chart. It has no background, and colours that stand out on both white and black."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks.report.bars import bars

INK, WIN, LOSS = "#78818c", "#2f81f7", "#e0651a"
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tensorferry",
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
}


def draw(results, path):
    shown = bars(results)
    ratios = [bar.ratio for bar in shown]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 1 + 0.27 * len(shown)), layout="constrained")
        axes = figure.subplots()
        axes.set_xscale("log")
        for place, bar in enumerate(shown):
            axes.barh(place, bar.ratio - 1, 0.65, left=1, color=WIN if bar.ratio >= 1 else LOSS)
            axes.text(1.08 * max(bar.ratio, 1), place, bar.note, va="center")
        axes.axvline(1, color=INK, linewidth=0.8)
        axes.set_yticks(range(len(shown)), [bar.label for bar in shown])
        axes.set_xticks([0.01, 0.1, 1, 10, 100], ["0.01x", "0.1x", "1x", "10x", "100x"])
        axes.set_xlim(min([*ratios, 1]) / 1.5, max([*ratios, 1]) * 8)
        axes.set_ylim(len(shown) - 0.4, -0.6)
        axes.minorticks_off()
        axes.tick_params(axis="y", length=0)
        axes.set_xlabel("Logarithmic scale. Left of the line, the peer wins.")
        figure.suptitle("tensorferry's speed against the fastest peer", fontweight="bold")
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
