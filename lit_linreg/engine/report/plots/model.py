"""Plots of the coefficients, and of how SGD and ridge arrive at them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lit_linreg.engine.report.coefficients import folded_runs, ranked_terms, standardised_weights
from lit_linreg.engine.report.plots.axes import label, plain_log, short

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

MAX_TERMS = 25


def gap(axes: Axes, results: Results) -> None:
    gaps = results.traces.gaps.clip(min=1e-32)
    axes.semilogy(gaps, "b.-" if len(gaps) < 60 else "b-", label="gap")
    axes.axhline(results.traces.converged_gap, color="0.5", linestyle=":", label="converged")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    plain_log(axes.yaxis)
    label(
        axes,
        results,
        "SGD's Gap to the Analytic Solution",
        "epoch",
        "excess loss / loss of the best constant",
    )
    axes.legend()


def coefficients(axes: Axes, results: Results) -> None:
    """The largest first, and per standard deviation of each term, so that one axis serves all."""
    fit, sizes = results.analytic, standardised_weights(results, 0)
    folded = folded_runs(results, MAX_TERMS)
    shown = ranked_terms(results, 0, folded)
    if results.lasso.any() and sizes.any():
        shown = shown[sizes[shown] != 0]
    shown = shown[:MAX_TERMS]
    shown = shown[np.argsort(-np.abs(sizes[shown]), kind="stable")]
    places, spread = np.arange(len(shown)), results.traces.x_spread[shown]
    name = "analytic"
    if fit.weight_lower is not None and fit.weight_upper is not None:
        lower, upper = fit.weight_lower[0, shown] * spread, fit.weight_upper[0, shown] * spread
        if np.isfinite(lower).any():
            axes.hlines(places, lower, upper, "k")
            name = "analytic, 95% interval"
    axes.plot(sizes[shown], places, "ko", markersize=5, label=name)
    if results.sgd is not None:
        axes.plot(results.sgd.weight[0, shown] * spread, places, "rx", markersize=8, label="SGD")
    axes.axvline(0, color="0.7", lw=1, zorder=0)
    names = [results.terms[term] for term in shown]
    doubtful = {*results.aliased, *results.unidentified}
    marked = [short(name, 26) + (" *" if name in doubtful else "") for name in names]
    axes.set_yticks(places, marked, fontsize=9)
    axes.set_ylim(len(shown) - 0.4, -0.6 - 0.12 * len(shown))  # with room for the legend
    left = min(0.3, 0.05 + 0.0095 * max(map(len, marked)))
    axes.set_position((left, 0.12, 0.97 - left, 0.78))
    title = "Coefficients"
    if len(shown) < len(results.terms):
        title = f"{len(shown)} of {len(results.terms):,} Coefficients"
    change = f"change in {short(results.targets[0], 25)} per standard deviation of the term"
    if doubtful.intersection(names):
        change += " (* not identified)"
    label(axes, results, title, change, "")
    axes.legend(loc="upper right", ncols=2)


def penalty_path(axes: Axes, results: Results) -> None:
    path = results.traces.penalty
    assert path is not None
    name, alpha = (
        ("Lasso", results.lasso[0]) if results.lasso.any() else ("Ridge", results.ridge[0])
    )
    weights = path.weights * results.traces.x_spread
    for rank, term in enumerate(np.argsort(-np.abs(weights).max(0))[:MAX_TERMS]):
        style: dict[str, Any] = {"color": "0.8", "lw": 0.8, "zorder": 1}
        if rank < 6:  # the space keeps a name that starts with _ in the legend
            style = {"label": f" {short(results.terms[term], 20)}"}
        axes.semilogx(path.alphas, weights[:, term], **style)
    axes.axvline(alpha, color="k", linestyle="--", label=f"alpha = {alpha:.3g}")
    label(axes, results, f"{name} Path", "alpha", "weight per standard deviation of the term")
    axes.set_position((0.11, 0.12, 0.77, 0.78))
    score = axes.twinx()
    score.plot(path.alphas, path.scores, "k:")
    score.set_ylabel(f"{path.criterion} (dotted)")
    if 0 < (best := path.scores.min()) < np.inf:
        score.set_ylim(0.9 * best, min(1.05 * path.scores.max(), 5 * best))
    score.spines["right"].set_visible(True)
    plain_log(axes.xaxis)
    axes.legend(loc="lower right", fontsize=8)


def loss_contours(axes: Axes, results: Results) -> None:
    traces = results.traces
    best = np.array([results.analytic.weight[0, 0], results.analytic.bias[0]])
    reach = 1.25 * np.abs(traces.path - best).max(0)
    reach = np.where(reach > 0, reach, 1)
    weight, bias = np.meshgrid(*(np.linspace(-each, each, 200) for each in reach))
    excess = (traces.x_spread[0] ** 2 + traces.curvature) * weight**2
    excess += (traces.x_mean[0] * weight + bias) ** 2
    levels = excess.max() * np.logspace(-3.5, -0.2, 10)
    axes.contour(weight + best[0], bias + best[1], excess, levels, colors="0.7", linewidths=0.8)
    axes.plot(*traces.path.T, "b.-", lw=1, markersize=4, label="SGD, by epoch")
    axes.plot(*traces.path[0], "bs", label="start")
    axes.plot(*best, "r*", markersize=13, label="analytic")
    label(axes, results, "SGD's Path over the Loss", f"weight of {short(results.terms[0])}", "bias")
    axes.legend()
