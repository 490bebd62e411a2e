"""Plots of the rows beside their predictions."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from lit_linreg.report.plots.axes import dots, label, short, which_rows
from lit_linreg.stats.findings import Findings

MOST_LINE_POINTS = 150
LINE_EXTREMES = 3  # at each end of the values, the predictions and the errors
DRAWABLE_DAYS = (-700_000, 2_900_000)  # about the years 50 to 9900


def fit(axes: Axes, results: Findings) -> None:
    """For a model of one column: the rows, and the fitted line or curve."""
    sample, held_out, curve = results.traces.train, results.traces.held_out, results.traces.curve
    assert curve is not None
    shape = "line" if len(curve.x) == 2 else "curve"
    dots(axes, sample.x, sample.y[:, 0], "green", "data")
    if results.sgd is not None:
        axes.plot(curve.x, curve.analytic, color="0.6", lw=1, label="analytic")
    solver = "SGD" if results.sgd else "analytic"
    axes.plot(curve.x, curve.model, "b--", zorder=3, label=f"fitted {shape} ({solver})")
    values = sample.y[:, 0]
    if held_out is not None:
        name = which_rows(results, held_out).removesuffix(", with the extremes")
        dots(axes, held_out.x, held_out.y[:, 0], "darkorange", name)
        values = np.r_[values, held_out.y[:, 0]]
    if (span := np.ptp(values)) > 0:  # an overfitted curve may shoot far past the rows
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, values.min() - span), min(high, values.max() + span))
    earliest, latest = DRAWABLE_DAYS
    if results.columns.get(curve.column) == "date" and earliest < curve.x[0] < curve.x[-1] < latest:
        axes.xaxis.set_major_locator(locator := AutoDateLocator())  # it counts days from 1970 too
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    x_label = f"{short(curve.column)} ({which_rows(results, sample)})"
    label(axes, results, f"Data and Fitted {shape.title()}", x_label, short(results.targets[0]))
    axes.legend()


def by_row(axes: Axes, results: Findings) -> None:
    sample = results.traces.held_out or results.traces.train
    y, predicted = sample.y[:, 0], sample.model[:, 0]
    shown: Any = np.arange(0, len(y), -(-len(y) // MOST_LINE_POINTS))
    for values in (y, predicted, y - predicted):
        order = values.argsort()
        shown = np.union1d(shown, [*order[:LINE_EXTREMES], *order[-LINE_EXTREMES:]])
    index = sample.row[shown] - sample.row[0]
    marker = "." if len(index) < 30 else ""
    axes.plot(index, y[shown], "r-", marker=marker, lw=1.2, label="true value")
    axes.plot(index, predicted[shown], "b--", marker=marker, lw=1.2, label="prediction")
    x_label = f"sample index ({which_rows(results, sample, len(shown))})"
    label(axes, results, "Prediction vs True Value", x_label, short(results.targets[0]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.margins(y=0.12)
    axes.legend(loc="upper right", ncols=2)


def against_actual(axes: Axes, results: Findings) -> None:
    sample, target = results.traces.held_out or results.traces.train, short(results.targets[0])
    y = sample.y[:, 0]
    dots(axes, y, sample.model[:, 0])
    ends = [y.min(), y.max()]
    axes.plot(ends, ends, "k", lw=1, label="a perfect prediction")
    x_label = f"actual {target} ({which_rows(results, sample)})"
    label(axes, results, "Predicted vs Actual", x_label, f"predicted {target}")
    axes.legend(loc="upper left")
