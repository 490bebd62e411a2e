"""Plots of the coefficients, of how a penalty shrinks them, and of how SGD approaches them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from lit_linreg.engine.report.coefficients import (
    collapsed_factors,
    largest_terms,
    ranked_terms,
    standardised_weights,
)
from lit_linreg.engine.report.plots.axes import format_log_axis, set_labels, shorten

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

MAX_PLOTTED_TERMS = 25
MAX_NAMED_PATHS = 6


def coefficients(axes: Axes, results: Results) -> None:
    """Plot the largest weights of both solvers, with 95% intervals where there are any.

    Each weight is multiplied by its term's standard deviation, so that one axis suits them all.
    """
    fit = results.analytic
    terms = _terms_to_plot(results)
    positions = np.arange(len(terms))
    sd = results.traces.x_spread[terms]
    label = "analytic"
    if fit.weight_lower is not None and fit.weight_upper is not None:
        lower = fit.weight_lower[0, terms] * sd
        upper = fit.weight_upper[0, terms] * sd
        if np.isfinite(lower).any():
            axes.hlines(positions, lower, upper, "k")
            label = "analytic, 95% interval"
    axes.plot(fit.weight[0, terms] * sd, positions, "ko", markersize=5, label=label)
    if results.sgd is not None:
        axes.plot(results.sgd.weight[0, terms] * sd, positions, "rx", markersize=8, label="SGD")
    axes.axvline(0, color="0.7", lw=1, zorder=0)

    names = [results.terms[term] for term in terms]
    unidentified = {*results.aliased, *results.unidentified}
    tick_labels = [shorten(name, 26) + (" *" if name in unidentified else "") for name in names]
    axes.set_yticks(positions, tick_labels, fontsize=9)
    # The axis points down, and has extra room at the top for the legend.
    axes.set_ylim(len(terms) - 0.4, -0.6 - 0.12 * len(terms))
    left_margin = min(0.3, 0.05 + 0.0095 * max(map(len, tick_labels)))
    axes.set_position((left_margin, 0.12, 0.97 - left_margin, 0.78))
    title = "Coefficients"
    if len(terms) < len(results.terms):
        title = f"{len(terms)} of {len(results.terms):,} Coefficients"
    x_label = f"change in {shorten(results.targets[0], 25)} per standard deviation of the term"
    if unidentified.intersection(names):
        x_label += " (* not identified)"
    set_labels(axes, results, title=title, x=x_label, y="")
    axes.legend(loc="upper right", ncols=2)


def _terms_to_plot(results: Results) -> NDArray[np.intp]:
    """Return the indices of the terms to plot, with the largest standardised weight first.

    If there are too many, the levels of the longest factors are the first to be left out, unless
    the fit is wide.
    """
    weights = standardised_weights(results, target=0)
    if results.traces.is_wide:
        return largest_terms(weights, MAX_PLOTTED_TERMS)
    terms = ranked_terms(results, target=0, collapsed=collapsed_factors(results, MAX_PLOTTED_TERMS))
    if results.lasso.any() and weights.any():
        terms = terms[weights[terms] != 0]
    terms = terms[:MAX_PLOTTED_TERMS]
    return terms[np.argsort(-np.abs(weights[terms]), kind="stable")]


def penalty_path(axes: Axes, results: Results) -> None:
    """Plot the standardised weights against alpha, with the estimated error on a second axis."""
    path = results.traces.penalty
    assert path is not None
    is_lasso = results.lasso.any()
    alpha = results.lasso[0] if is_lasso else results.ridge[0]
    weights = path.weights * results.traces.x_spread[path.terms]  # (alphas, terms)
    largest_first = np.argsort(-np.abs(weights).max(0))
    for rank, term in enumerate(largest_first[:MAX_PLOTTED_TERMS]):
        if rank < MAX_NAMED_PATHS:
            # Without the space, the legend would leave out a name that starts with an underscore.
            label = f" {shorten(results.terms[path.terms[term]], 20)}"
            axes.semilogx(path.alphas, weights[:, term], label=label)
        else:
            axes.semilogx(path.alphas, weights[:, term], color="0.8", lw=0.8, zorder=1)
    axes.axvline(alpha, color="k", linestyle="--", label=f"alpha = {alpha:.3g}")
    title = "Lasso Path" if is_lasso else "Ridge Path"
    set_labels(axes, results, title=title, x="alpha", y="weight per standard deviation of the term")
    axes.set_position((0.11, 0.23, 0.77, 0.67))  # This leaves room for the legend below.

    error_axes = axes.twinx()
    error_axes.plot(path.alphas, path.scores, "k:")
    error_axes.set_ylabel(f"{path.criterion} (dotted)")
    lowest = path.scores.min()
    if 0 < lowest < np.inf:
        error_axes.set_ylim(0.9 * lowest, min(1.05 * path.scores.max(), 5 * lowest))
    error_axes.spines["right"].set_visible(True)
    format_log_axis(axes.xaxis)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=4, fontsize=8, frameon=False)


def gap_by_epoch(axes: Axes, results: Results) -> None:
    """Plot SGD's gap to the analytic solution on a log scale, and the threshold of convergence."""
    gaps = results.traces.gaps.clip(min=1e-32)  # A log scale cannot show zero.
    axes.semilogy(gaps, "b.-" if len(gaps) < 60 else "b-", label="gap")
    axes.axhline(results.traces.converged_gap, color="0.5", linestyle=":", label="converged")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    format_log_axis(axes.yaxis)
    set_labels(
        axes,
        results,
        title="SGD's Gap to the Analytic Solution",
        x="epoch",
        y="excess loss / loss of the best constant",
    )
    axes.legend()


def loss_contours(axes: Axes, results: Results) -> None:
    """Plot SGD's path over the contours of the squared loss, for one weight and a bias.

    The contours need no pass over the rows. At a distance (dw, db) from the optimum, the loss
    exceeds its minimum by (var(x) + ridge curvature) * dw^2 + (mean(x) * dw + db)^2.
    """
    traces = results.traces
    optimum = np.array([results.analytic.weight[0, 0], results.analytic.bias[0]])
    half_widths = 1.25 * np.abs(traces.path - optimum).max(0)
    half_widths = np.where(half_widths > 0, half_widths, 1)
    dw, db = np.meshgrid(*(np.linspace(-width, width, 200) for width in half_widths))
    excess = (traces.x_spread[0] ** 2 + traces.curvature) * dw**2
    excess += (traces.x_mean[0] * dw + db) ** 2
    levels = excess.max() * np.logspace(-3.5, -0.2, 10)
    axes.contour(dw + optimum[0], db + optimum[1], excess, levels, colors="0.7", linewidths=0.8)
    axes.plot(*traces.path.T, "b.-", lw=1, markersize=4, label="SGD, by epoch")
    axes.plot(*traces.path[0], "bs", label="start")
    axes.plot(*optimum, "r*", markersize=13, label="analytic")
    x_label = f"weight of {shorten(results.terms[0])}"
    set_labels(axes, results, title="SGD's Path over the Loss", x=x_label, y="bias")
    axes.legend()
