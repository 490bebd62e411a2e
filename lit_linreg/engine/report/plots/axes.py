"""The helpers that all the plots share: the style, titles, axis labels and scatter plots."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import NullLocator
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.stats.plot_data import Sample
from lit_linreg.errors import printable

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A column named $x$ must not be typeset as mathematics.
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titley": 1.02,  # With a fixed position, matplotlib need not measure every label.
    "axes.formatter.limits": (-4, 7),
    "axes.formatter.useoffset": False,
}
# A value is isolated if its nearest neighbour is further away than this share of the range.
ISOLATED_DISTANCE = 0.04


def set_labels(axes: Axes, results: Results, *, title: str, x: str, y: str) -> None:
    """Set the axis labels and the title.

    The title also names the data and, if there are several targets, the first one.
    """
    file_name = results.data.replace("\\", "/").rsplit("/", 1)[-1]
    target = f" ({shorten(results.targets[0], 20)})" if len(results.targets) > 1 else ""
    axes.set(title=f"{shorten(file_name, 30)}: {title}{target}", xlabel=x, ylabel=y)


def shorten(text: str, max_length: int = 40) -> str:
    """Return text for a label, with an ellipsis in place of its middle if it is too long."""
    text = printable(text)
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2 - 1]}…{text[-max_length // 2 :]}"


def describe_rows(results: Results, sample: Sample, drawn: int | None = None) -> str:
    """Return a phrase such as "test rows", or "2,000 of 9,000 test rows, with the extremes".

    `drawn` is the number of rows in the plot, if that is not the whole of `sample`.
    """
    drawn = drawn or len(sample.y)
    total = results.rows[sample.split]
    rows = f"{'training' if sample.split == 'train' else sample.split} rows"
    return rows if drawn >= total else f"{drawn:,} of {total:,} {rows}, with the extremes"


def format_log_axis(axis: Axis) -> None:
    """Label a logarithmic axis as 1e-03, since `STYLE` turns off matplotlib's typeset powers."""
    axis.set_major_formatter("{x:.0e}")
    axis.set_minor_locator(NullLocator())


def scatter(axes: Axes, x: Floats, y: Floats, color: str = "C0", label: str | None = None) -> None:
    """Draw a dot for each point.

    With 100 points or more the dots are small and translucent. Isolated points are then drawn
    again in full colour, so that outliers stay visible.
    """
    style: dict[str, Any] = {"linestyle": "", "marker": "o", "color": color, "label": label}
    if len(x) < 100:
        axes.plot(x, y, markersize=6, alpha=1, **style)
        return
    axes.plot(x, y, markersize=3, alpha=0.5, **style)
    isolated = _is_isolated(x) | _is_isolated(y)
    if isolated.any():
        axes.scatter(x[isolated], y[isolated], s=30, color=color)


def _is_isolated(values: Floats) -> NDArray[np.bool_]:
    order = values.argsort()
    gaps = np.diff(values[order].astype(float))
    is_wide = np.r_[True, gaps > ISOLATED_DISTANCE * gaps.sum(), True]
    wide_on_both_sides: NDArray[np.bool_] = is_wide[:-1] & is_wide[1:]
    return wide_on_both_sides[order.argsort()]
