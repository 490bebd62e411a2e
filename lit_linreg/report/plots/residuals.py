"""Plots of the analytic fit's residuals on the training rows."""

import numpy as np
from matplotlib.axes import Axes
from scipy import special

from lit_linreg.report.plots.axes import dots, label, short, which_rows
from lit_linreg.stats.findings import Findings
from lit_linreg.stats.scores import Array
from lit_linreg.stats.traces import EXTREMES

COOKS_CONTOURS = (0.5, 1.0)


def against_fitted(axes: Axes, results: Findings) -> None:
    sample = results.traces.train
    dots(axes, sample.analytic[:, 0], _residuals(results))
    axes.axhline(0, color="k", lw=1)
    x_label = f"fitted {short(results.targets[0])} ({which_rows(results, sample)})"
    label(axes, results, "Residuals vs Fitted Values", x_label, "residual")


def quantiles(axes: Axes, results: Findings) -> None:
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


def influence(axes: Axes, results: Findings) -> None:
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


def _residuals(results: Findings) -> Array:
    """Scaled to a row of average weight."""
    sample = results.traces.train
    residuals: Array = sample.y[:, 0] - sample.analytic[:, 0]
    residuals *= np.sqrt(sample.weight / sample.mean_weight)
    return residuals
