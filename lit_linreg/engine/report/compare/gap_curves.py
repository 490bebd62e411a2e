"""The figure of a comparison: each run's gap between SGD and the analytic solution, by epoch."""

import warnings
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from lit_linreg.engine.files import replacing
from lit_linreg.engine.report.compare.runs import FinishedRun
from lit_linreg.errors import InputError, printable

SUFFIXES = (".png", ".pdf", ".svg")
LINE_STYLES = ("-", "--", ":")  # They alternate, so that a curve cannot hide an identical one.
SMALLEST_GAP = 1e-20  # A log scale cannot show zero.


def save_gap_curves(runs: Sequence[FinishedRun], path: Path) -> None:
    """Draw the runs' gap curves on the same axes, and save them as PNG, PDF or SVG by suffix."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"--figure has to end in {', '.join(SUFFIXES)}, and {path} does not.")
    curves = {run.name: run.read_gaps() for run in runs}
    if not any(curves.values()):
        raise InputError(
            "--figure has no gap curve to draw: no run has used SGD and kept a TensorBoard log."
        )
    # A run's name may hold dollar signs, or characters that the font lacks and warns about.
    plain_text = matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})
    with plain_text, warnings.catch_warnings(action="ignore"):
        figure = Figure((8, 4.8), dpi=100, layout="constrained")
        _plot(figure.add_subplot(yscale="log", xlabel="epoch", ylabel="gap"), curves)
        with replacing(path) as partial:
            figure.savefig(partial, format=suffix.removeprefix("."))


def _plot(axes: Axes, curves: dict[str, dict[int, float]]) -> None:
    lines = []
    labels = []
    for (name, gaps), style in zip(curves.items(), cycle(LINE_STYLES)):
        epochs = sorted(gaps)
        heights = [max(gaps[epoch], SMALLEST_GAP) for epoch in epochs]
        lines += axes.plot(epochs, heights, linestyle=style, marker="." if len(epochs) < 50 else "")
        labels.append(printable(name) if gaps else f"{printable(name)} (no curve)")
    axes.set_title("How far SGD is from the analytic solution")
    axes.legend(lines, labels)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter("{x:.0e}")
    axes.yaxis.set_minor_locator(NullLocator())
