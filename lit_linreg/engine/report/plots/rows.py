"""Plots of the rows beside their predictions.

Plots of the analytic fit's residuals on the training rows.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator
from scipy import special

from lit_linreg.engine.report.plots.axes import dots, label, short, which_rows
from lit_linreg.engine.stats.metrics import Array
from lit_linreg.engine.stats.records import EXTREMES

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

MAX_LINE_POINTS = 150
LINE_EXTREMES = 3  # at each end of the values, the predictions and the errors
DRAWABLE_DAYS = (-700_000, 2_900_000)  # about the years 50 to 9900


def fit(axes: Axes, results: Results) -> None:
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


def by_row(axes: Axes, results: Results) -> None:
    sample = results.traces.held_out or results.traces.train
    y, predicted = sample.y[:, 0], sample.model[:, 0]
    shown: Any = np.arange(0, len(y), -(-len(y) // MAX_LINE_POINTS))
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


def against_actual(axes: Axes, results: Results) -> None:
    sample, target = results.traces.held_out or results.traces.train, short(results.targets[0])
    y = sample.y[:, 0]
    dots(axes, y, sample.model[:, 0])
    ends = [y.min(), y.max()]
    axes.plot(ends, ends, "k", lw=1, label="a perfect prediction")
    x_label = f"actual {target} ({which_rows(results, sample)})"
    label(axes, results, "Predicted vs Actual", x_label, f"predicted {target}")
    axes.legend(loc="upper left")


COOKS_CONTOURS = (0.5, 1.0)


def against_fitted(axes: Axes, results: Results) -> None:
    sample = results.traces.train
    dots(axes, sample.analytic[:, 0], _residuals(results))
    axes.axhline(0, color="k", lw=1)
    x_label = f"fitted {short(results.targets[0])} ({which_rows(results, sample)})"
    label(axes, results, "Residuals vs Fitted Values", x_label, "residual")


def quantiles(axes: Axes, results: Results) -> None:
    sample, count = results.traces.train, results.rows["train"]
    residuals = _residuals(results)
    order = residuals.argsort()
    ranks = np.arange(len(order), dtype=float)
    if len(order) < count:
        # The tails are all here, with their true ranks. Between them only the evenly spaced rows
        # stand for the rest.
        middle = order[EXTREMES:-EXTREMES][sample.even[order[EXTREMES:-EXTREMES]]]
        order = np.r_[order[:EXTREMES], middle, order[-EXTREMES:]]
        between = (np.arange(len(middle)) + 0.5) / len(middle) * (count - 2 * EXTREMES)
        ranks = np.r_[:EXTREMES, EXTREMES + between - 0.5, count - EXTREMES : count]
    spread = results.analytic.train.rmse[0] or 1
    dots(axes, special.ndtri((ranks + 0.5) / count), residuals[order] / spread)
    axes.axline((0, 0), slope=1, color="k", lw=1)
    x_label = f"normal quantile ({which_rows(results, sample, len(order))})"
    label(axes, results, "Normal Q-Q Plot", x_label, "standardised residual")


def influence(axes: Axes, results: Results) -> None:
    """Residuals against leverage, with the rows of greatest Cook's distance named."""
    sample, fit = results.traces.train, results.analytic
    assert fit.influential is not None
    count = results.rows["train"]
    parameters = len(results.terms) - len(results.aliased) + results.has_bias
    sd = fit.train.rmse[0] * np.sqrt(count / (count - parameters))
    slack = np.maximum(1 - sample.leverage, 1e-10)  # at leverage 1 the residual is 0
    dots(axes, sample.leverage, _residuals(results) / (sd * np.sqrt(slack)))
    named = fit.influential[0]
    points = [(row.leverage, row.standardized_residual) for row in named]
    axes.plot(*np.transpose(points), "o", color="crimson", label="largest Cook's distance")
    axes.axhline(0, color="k", lw=1)
    axes.margins(0.08)
    axes.set_xlim(0, axes.get_xlim()[1])
    axes.set_ylim(*axes.get_ylim())

    leverage = np.linspace(0, min(1, axes.get_xlim()[1]), 200)[1:]
    for distance, style in zip(COOKS_CONTOURS, ("--", ":"), strict=True):
        height = np.sqrt(distance * parameters * (1 - leverage) / leverage)
        if height[-1] < np.abs(axes.get_ylim()).max():
            x, y = np.r_[leverage, np.nan, leverage], np.r_[height, np.nan, -height]
            axes.plot(x, y, style, color="0.5", lw=1, label=f"distance {distance:g}")
    _name_points(axes, points, [str(row.row) for row in named])
    x_label = f"leverage ({which_rows(results, sample)})"
    label(axes, results, "Influential Rows", x_label, "standardised residual")
    axes.legend(fontsize=9)


def _name_points(axes: Axes, points: list[tuple[float, float]], names: list[str]) -> None:
    """From the top down, and each name below any that it would cover."""
    pixels = axes.transData.transform(points)
    taken: list[tuple[float, float]] = []
    for place in np.argsort(-pixels[:, 1]):
        x, y = pixels[place]
        height = min([y, *(below - 13 for left, below in taken if abs(left - x) < 70)])
        taken.append((x, height))
        leftward = x > axes.bbox.x1 - 80
        axes.annotate(
            f"row {names[place]}",
            points[place],
            xytext=(-7 if leftward else 7, height - y),
            textcoords="offset pixels",
            horizontalalignment="right" if leftward else "left",
            verticalalignment="center",
            fontsize=8,
        )


def _residuals(results: Results) -> Array:
    """Scaled to a row of average weight."""
    sample = results.traces.train
    residuals: Array = sample.y[:, 0] - sample.analytic[:, 0]
    residuals *= np.sqrt(sample.weight / sample.mean_weight)
    return residuals
