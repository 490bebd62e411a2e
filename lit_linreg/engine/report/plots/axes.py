"""What the plots share: titles, labels and dots."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import NullLocator

from lit_linreg.engine.stats.metrics import Array
from lit_linreg.engine.stats.records import Sample
from lit_linreg.errors import printable

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a column named $x$ stays text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titley": 1.02,  # a fixed place saves measuring every label
    "axes.formatter.limits": (-4, 7),
    "axes.formatter.useoffset": False,
}
LONELY = 0.04  # of the axes: a faint dot this far from the next is drawn again, to be seen


def short(text: str, most: int = 40) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-most // 2 :]}"


def label(axes: Axes, results: Results, title: str, x: str, y: str) -> None:
    name = short(results.data.replace("\\", "/").rsplit("/", 1)[-1], 30)
    target = f" ({short(results.targets[0], 20)})" if len(results.targets) > 1 else ""
    axes.set(title=f"{name}: {title}{target}", xlabel=x, ylabel=y)


def which_rows(results: Results, sample: Sample, shown: int | None = None) -> str:
    """For a label. It says so where the rows are thinned."""
    shown, count = shown or len(sample.y), results.rows[sample.split]
    rows = f"{'training' if sample.split == 'train' else sample.split} rows"
    return rows if shown >= count else f"{shown:,} of {count:,} {rows}, with the extremes"


def plain_log(axis: Axis) -> None:
    axis.set_major_formatter("{x:.0e}")
    axis.set_minor_locator(NullLocator())


def dots(axes: Axes, x: Array, y: Array, color: str = "C0", name: str | None = None) -> None:
    few = len(x) < 100
    style: dict[str, Any] = {"linestyle": "", "marker": "o", "color": color, "label": name}
    axes.plot(x, y, markersize=6 if few else 3, alpha=1 if few else 0.5, **style)
    if not few and (lonely := _lonely(x) | _lonely(y)).any():
        axes.scatter(x[lonely], y[lonely], s=30, color=color)


def _lonely(values: Array) -> Any:
    """Which values lie far from every other."""
    order = values.argsort()
    steps = np.diff(values[order].astype(float))
    far = np.r_[True, steps > LONELY * steps.sum(), True]
    return (far[:-1] & far[1:])[order.argsort()]
