"""The gap curves of several runs, in one figure."""

import warnings
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from lit_linreg.engine.files import replacing
from lit_linreg.engine.report.compare.runs import Run
from lit_linreg.errors import InputError, printable

SUFFIXES = (".png", ".pdf", ".svg")
DASHES = ("-", "--", ":")  # so that a curve does not hide one that is the same
SMALLEST_GAP = 1e-20  # a log scale has no zero


def save_overlay(runs: Sequence[Run], path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"--figure has to end in {', '.join(SUFFIXES)}, and {path} does not.")
    curves = {run.name: run.gaps() for run in runs}
    if not any(curves.values()):
        raise InputError(
            "--figure has no gap curve to draw: no run has used SGD and kept a TensorBoard log."
        )
    plain_text = matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})
    with plain_text, warnings.catch_warnings(action="ignore"):  # of missing glyphs
        figure = Figure((8, 4.8), dpi=100, layout="constrained")
        axes = figure.add_subplot(yscale="log", xlabel="epoch", ylabel="gap")
        lines, labels = [], []
        for (name, gaps), dashes in zip(curves.items(), cycle(DASHES)):
            epochs = sorted(gaps)
            heights = [max(gaps[epoch], SMALLEST_GAP) for epoch in epochs]
            lines += axes.plot(
                epochs, heights, linestyle=dashes, marker="." if len(epochs) < 50 else ""
            )
            labels.append(printable(name) if gaps else f"{printable(name)} (no curve)")
        axes.set_title("How far SGD is from the analytic solution")
        axes.legend(lines, labels)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter("{x:.0e}")
        axes.yaxis.set_minor_locator(NullLocator())
        with replacing(path) as partial:
            figure.savefig(partial, format=path.suffix.lower().removeprefix("."))
