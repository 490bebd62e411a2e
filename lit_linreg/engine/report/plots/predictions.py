"""Plots of the rows: their true values beside their predictions, and their residuals.

The residual plots are the usual diagnostics, and show the analytic solution on the training rows.
For a target log(y), they show the logarithm, and the plots of the predictions show y itself.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator
from scipy import special

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.report.plots.axes import describe_rows, scatter, set_labels, shorten
from lit_linreg.engine.stats.plot_data import CURVE_POINTS, EXTREMES, Sample
from lit_linreg.engine.stats.records import Scored

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

# `by_row` draws at most this many evenly spaced rows. It adds `LINE_EXTREMES` rows from each end
# of the true values, of the predictions and of the errors.
MAX_LINE_POINTS = 150
LINE_EXTREMES = 3
# matplotlib can label dates in this range of days since 1970, about the years 50 to 9900.
DRAWABLE_DAYS = (-700_000, 2_900_000)

# The Cook's distances that get a contour, and the line style of each.
COOKS_CONTOURS = {0.5: "--", 1.0: ":"}
# The room that a label such as "row 1235" needs, in pixels.
LABEL_WIDTH = 70
LABEL_HEIGHT = 13
# matplotlib's ticks overflow near the largest float, so exp() is given no more than this.
LARGEST_LOGARITHM = 600


def fitted_line(axes: Axes, results: Results) -> None:
    """Plot the rows and the fitted line or curve, for a model of one column."""
    train = results.traces.train
    held_out = results.traces.held_out
    curve = results.traces.curve
    assert curve is not None
    x = curve.x
    if len(x) == 2 and results.traces.originals[0] is not None:  # A line in log(y) bends in y.
        x = np.linspace(x[0], x[1], CURVE_POINTS)
    shape = "line" if len(x) == 2 else "curve"
    y = _in_own_units(results, train.y[:, 0])
    # The rows are described on the axis if they are all of one split, and else in the legend.
    x_label = shorten(curve.column)
    if held_out is None:
        x_label += f" ({describe_rows(results, train)})"
    label = "data" if held_out is None else _legend_entry(results, train)
    scatter(axes, train.x, y, color="green", label=label)
    if results.sgd is not None:
        analytic = _in_own_units(results, np.interp(x, curve.x, curve.analytic), results.analytic)
        axes.plot(x, analytic, color="0.6", lw=1, label="analytic")
    solver = "SGD" if results.sgd else "analytic"
    fitted = _in_own_units(results, np.interp(x, curve.x, curve.model), _saved(results))
    axes.plot(x, fitted, "b--", zorder=3, label=f"fitted {shape} ({solver})")
    if held_out is not None:
        label = _legend_entry(results, held_out)
        held_out_y = _in_own_units(results, held_out.y[:, 0])
        scatter(axes, held_out.x, held_out_y, color="darkorange", label=label)
        y = np.r_[y, held_out_y]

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
        x=x_label,
        y=_own_name(results),
    )
    axes.legend()


def _legend_entry(results: Results, sample: Sample) -> str:
    return describe_rows(results, sample).removesuffix(", with the extremes")


def by_row(axes: Axes, results: Results) -> None:
    """Plot the true values and the predictions as two lines, in the order of the rows.

    The rows are the held-out ones if there are any. With many, only a selection is drawn.
    """
    sample = results.traces.held_out or results.traces.train
    y = _in_own_units(results, sample.y[:, 0])
    predicted = _in_own_units(results, sample.model[:, 0], _saved(results))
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
        y=_own_name(results),
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.margins(y=0.12)
    axes.legend(loc="upper right", ncols=2)


def predicted_vs_actual(axes: Axes, results: Results) -> None:
    """Plot the predictions against the true values, for the held-out rows if there are any."""
    sample = results.traces.held_out or results.traces.train
    target = _own_name(results)
    y = _in_own_units(results, sample.y[:, 0])
    scatter(axes, y, _in_own_units(results, sample.model[:, 0], _saved(results)))
    ends = [y.min(), y.max()]
    axes.plot(ends, ends, "k", lw=1, label="a perfect prediction")
    x_label = f"actual {target} ({describe_rows(results, sample)})"
    set_labels(axes, results, title="Predicted vs Actual", x=x_label, y=f"predicted {target}")
    axes.legend(loc="upper left")


def residuals_vs_fitted(axes: Axes, results: Results) -> None:
    """Plot the residuals against the fitted values, which reveals curvature or uneven noise."""
    sample = results.traces.train
    scatter(axes, sample.analytic[:, 0], _weighted_residuals(sample))
    axes.axhline(0, color="k", lw=1)
    x_label = f"fitted {shorten(results.targets[0])} ({describe_rows(results, sample)})"
    set_labels(axes, results, title="Residuals vs Fitted Values", x=x_label, y="residual")


def normal_qq(axes: Axes, results: Results) -> None:
    """Plot the sorted residuals, divided by the RMSE, against a normal distribution's quantiles."""
    sample = results.traces.train
    rows = results.rows["train"]
    residuals = _weighted_residuals(sample)
    order = residuals.argsort()
    ranks = np.arange(len(order), dtype=float)
    if len(order) < rows:
        # The sample holds both tails in full, so their ranks are exact. Between the tails only the
        # evenly spaced rows are representative, and they are spread over the remaining ranks.
        middle = order[EXTREMES:-EXTREMES]
        middle = middle[sample.even[middle]]
        order = np.r_[order[:EXTREMES], middle, order[-EXTREMES:]]
        offsets = (np.arange(len(middle)) + 0.5) / len(middle) * (rows - 2 * EXTREMES)
        ranks = np.r_[:EXTREMES, EXTREMES + offsets - 0.5, rows - EXTREMES : rows]
    normal_quantiles = special.ndtri((ranks + 0.5) / rows)
    rmse = results.analytic.train.rmse[0] or 1
    scatter(axes, normal_quantiles, residuals[order] / rmse)
    axes.axline((0, 0), slope=1, color="k", lw=1)
    x_label = f"normal quantile ({describe_rows(results, sample, len(order))})"
    set_labels(axes, results, title="Normal Q-Q Plot", x=x_label, y="standardised residual")


def residuals_vs_leverage(axes: Axes, results: Results) -> None:
    """Plot standardised residuals against leverage, and label the most influential rows."""
    sample = results.traces.train
    fit = results.analytic
    assert fit.influential is not None
    rows = results.rows["train"]
    parameters = len(results.terms) - len(results.aliased) + results.has_bias
    sd = fit.train.rmse[0] * np.sqrt(rows / (rows - parameters))
    # A row of leverage 1 has a residual of 0, and the floor avoids dividing 0 by 0.
    residual_sd = sd * np.sqrt(np.maximum(1 - sample.leverage, 1e-10))
    scatter(axes, sample.leverage, _weighted_residuals(sample) / residual_sd)
    influential = fit.influential[0]
    points = [(row.leverage, row.standardized_residual) for row in influential]
    axes.plot(*np.transpose(points), "o", color="crimson", label="largest Cook's distance")
    axes.axhline(0, color="k", lw=1)
    axes.margins(0.08)
    axes.set_xlim(0, axes.get_xlim()[1])
    axes.set_ylim(*axes.get_ylim())  # Freeze the view, because the contours go off to infinity.
    _draw_cooks_contours(axes, parameters)
    _label_points(axes, points, labels=[f"row {row.row}" for row in influential])
    x_label = f"leverage ({describe_rows(results, sample)})"
    set_labels(axes, results, title="Influential Rows", x=x_label, y="standardised residual")
    axes.legend(fontsize=9)


def _draw_cooks_contours(axes: Axes, parameters: int) -> None:
    """Draw the contours in view. Cook's distance is r^2 h / (parameters (1 - h)) at leverage h."""
    leverage = np.linspace(0, min(1, axes.get_xlim()[1]), 200)[1:]
    for distance, style in COOKS_CONTOURS.items():
        residual = np.sqrt(distance * parameters * (1 - leverage) / leverage)
        if residual[-1] < np.abs(axes.get_ylim()).max():
            # The NaN separates the upper branch from the lower one.
            x = np.r_[leverage, np.nan, leverage]
            y = np.r_[residual, np.nan, -residual]
            axes.plot(x, y, style, color="0.5", lw=1, label=f"distance {distance:g}")


def _label_points(axes: Axes, points: list[tuple[float, float]], labels: list[str]) -> None:
    """Label points from the top down, moving each label below any that it would overlap."""
    pixels = axes.transData.transform(points)
    placed: list[tuple[float, float]] = []
    for index in np.argsort(-pixels[:, 1]):
        x, y = pixels[index]
        label_y = y
        for other_x, other_y in placed:
            if abs(other_x - x) < LABEL_WIDTH:
                label_y = min(label_y, other_y - LABEL_HEIGHT)
        placed.append((x, label_y))
        near_right_edge = x > axes.bbox.x1 - 80
        axes.annotate(
            labels[index],
            points[index],
            xytext=(-7 if near_right_edge else 7, label_y - y),
            textcoords="offset pixels",
            horizontalalignment="right" if near_right_edge else "left",
            verticalalignment="center",
            fontsize=8,
        )


def _saved(results: Results) -> Scored:
    return results.sgd or results.analytic


def _own_name(results: Results) -> str:
    """Return the first target's name for an axis, which is y for a target log(y)."""
    return shorten(results.traces.originals[0] or results.targets[0])


def _in_own_units(results: Results, values: Floats, predicted_by: Scored | None = None) -> Floats:
    """Convert values of the first target from log(y) to y, if that target is a logarithm.

    Predictions are multiplied by the smearing factor of the fit that made them, as in `predict`.
    """
    if results.traces.originals[0] is None:
        return values
    if predicted_by is not None and predicted_by.smearing is not None:
        values = values + np.log(predicted_by.smearing[0])
    unlogged: Floats = np.exp(np.minimum(values, LARGEST_LOGARITHM)) - results.traces.shift
    return unlogged


def _weighted_residuals(sample: Sample) -> Floats:
    """Return the first target's residuals, each rescaled as if its sample weight were the mean."""
    residuals: Floats = sample.y[:, 0] - sample.analytic[:, 0]
    residuals *= np.sqrt(sample.weight / sample.mean_weight)
    return residuals
