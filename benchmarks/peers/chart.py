"""The README's chart: a panel for each step, and in it a bar for each engine."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks.measuring import figure
from benchmarks.peers.figures import DELTA, LIMIT, OURS, SPARK_BUCKET, SPARK_DEFAULT, STEPS, Figures

# The chart has a background of its own, since no one colour of text reads well on both light and dark pages.
PAPER, INK, FAINT = "#ffffff", "#1f2328", "#59636e"
BARS = [
    ("lakewright", [OURS], "#0969da"),
    ("Hudi on Spark", [SPARK_DEFAULT, SPARK_BUCKET], "#8c959f"),
    ("delta-rs", [DELTA], "#8c959f"),
    ("Bare pyarrow", [LIMIT], "#d1d9e0"),
]
PANELS = ("load", "upsert", "copy_on_write", "read", "compaction", "one_row")


def draw(figures: Figures, file: Path) -> None:
    chart = Figure(figsize=(9, 5.8), layout="constrained", facecolor=PAPER)
    chart.get_layout_engine().set(w_pad=0.15, h_pad=0.1)
    rows, batches = figures.setting["rows"], figures.setting["batches"]
    title = f"{rows:,} rows, {batches} batches of {rows // 100:,} changes, two cores. Shorter is faster."
    chart.suptitle(title, color=INK, fontsize=12)
    note = (
        "Each panel has its own scale. Spark has the better of two indexes. delta-rs rewrites files at every upsert,\n"
        "so it has no batches to merge. Bare pyarrow only copies the load's files, or reads them."
    )
    chart.supxlabel(note, color=FAINT, fontsize=9)
    for axes, step in zip(chart.subplots(3, 2).flat, PANELS, strict=True):
        times = [figures.seconds(step, engines) for _, engines, _ in BARS]
        bars = axes.barh([bar[0] for bar in BARS], [each or 0 for each in times], 0.7, color=[bar[2] for bar in BARS])
        axes.bar_label(bars, [f"{figure(each)} s" if each else "n/a" for each in times], padding=4, color=INK)
        axes.set_title(STEPS[step].title, loc="left", color=INK, fontsize=11, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.25 * max(filter(None, times), default=1)), facecolor=PAPER)
        axes.invert_yaxis()
        axes.tick_params(length=0, colors=INK)
        axes.spines[:].set_visible(False)
    file.parent.mkdir(parents=True, exist_ok=True)
    with mpl.rc_context({"svg.hashsalt": "lakewright"}):  # the same figures give the same file
        chart.savefig(file, metadata={"Date": None})
