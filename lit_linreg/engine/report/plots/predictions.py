"""Plots of the true values beside the model's predictions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from lit_linreg.engine.report.plots.axes import describe_rows, scatter, set_labels, shorten

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

# `by_row` draws at most this many evenly spaced rows. It adds `LINE_EXTREMES` rows from each end
# of the true values, of the predictions and of the errors.
MAX_LINE_POINTS = 150
LINE_EXTREMES = 3
# matplotlib can label dates in this range of days since 1970, about the years 50 to 9900.
DRAWABLE_DAYS = (-700_000, 2_900_000)


def fitted_line(axes: Axes, results: Results) -> None:
    """Plot the rows and the fitted line or curve, for a model of one column."""
    train = results.traces.train
    held_out = results.traces.held_out
    curve = results.traces.curve
    assert curve is not None
    shape = "line" if len(curve.x) == 2 else "curve"
    scatter(axes, train.x, train.y[:, 0], color="green", label="data")
    if results.sgd is not None:
        axes.plot(curve.x, curve.analytic, color="0.6", lw=1, label="analytic")
    solver = "SGD" if results.sgd else "analytic"
    axes.plot(curve.x, curve.model, "b--", zorder=3, label=f"fitted {shape} ({solver})")
    y = train.y[:, 0]
    if held_out is not None:
        label = describe_rows(results, held_out).removesuffix(", with the extremes")
        scatter(axes, held_out.x, held_out.y[:, 0], color="darkorange", label=label)
        y = np.r_[y, held_out.y[:, 0]]

    # An overfitted curve can swing far beyond the rows, so the view stays near them.
    span = np.ptp(y)
    if span > 0:
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, y.min() - span), min(high, y.max() + span))
    earliest, latest = DRAWABLE_DAYS
    if results.columns.get(curve.column) == "date" and earliest < curve.x[0] < curve.x[-1] < latest:
        locator = AutoDateLocator()  # Like the model, matplotlib counts days from 1970.
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    set_labels(
        axes,
        results,
        title=f"Data and Fitted {shape.title()}",
        x=f"{shorten(curve.column)} ({describe_rows(results, train)})",
        y=shorten(results.targets[0]),
    )
    axes.legend()


def by_row(axes: Axes, results: Results) -> None:
    """Plot the true values and the predictions as two lines, in the order of the held-out rows."""
    sample = results.traces.held_out or results.traces.train
    y = sample.y[:, 0]
    predicted = sample.model[:, 0]
    drawn: Any = np.arange(0, len(y), math.ceil(len(y) / MAX_LINE_POINTS))
    for values in (y, predicted, y - predicted):
        order = values.argsort()
        drawn = np.union1d(drawn, [*order[:LINE_EXTREMES], *order[-LINE_EXTREMES:]])
    index = sample.row[drawn] - sample.row[0]
    marker = "." if len(index) < 30 else ""
    axes.plot(index, y[drawn], "r-", marker=marker, lw=1.2, label="true value")
    axes.plot(index, predicted[drawn], "b--", marker=marker, lw=1.2, label="prediction")
    set_labels(
        axes,
        results,
        title="Prediction vs True Value",
        x=f"sample index ({describe_rows(results, sample, len(drawn))})",
        y=shorten(results.targets[0]),
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.margins(y=0.12)
    axes.legend(loc="upper right", ncols=2)


def against_actual(axes: Axes, results: Results) -> None:
    """Plot the predictions against the true values, for the held-out rows if there are any."""
    sample = results.traces.held_out or results.traces.train
    target = shorten(results.targets[0])
    y = sample.y[:, 0]
    scatter(axes, y, sample.model[:, 0])
    ends = [y.min(), y.max()]
    axes.plot(ends, ends, "k", lw=1, label="a perfect prediction")
    x_label = f"actual {target} ({describe_rows(results, sample)})"
    set_labels(axes, results, title="Predicted vs Actual", x=x_label, y=f"predicted {target}")
    axes.legend(loc="upper left")
