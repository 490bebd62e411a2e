"""The figure of `Results.plot_coefficients`: estimates and 95% intervals in the data's units.

The terms run along the horizontal axis in the formula's order. Each reference level stands at zero
in its own place among them, so that the plot of an event study reads from left to right in time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import matplotlib
import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from lit_linreg.engine.report.frames import bias_and_weights, usable_errors
from lit_linreg.engine.report.plots.axes import STYLE, shorten
from lit_linreg.engine.report.term_patterns import matching_terms
from lit_linreg.engine.stats.records import BIAS
from lit_linreg.engine.terms.formula import CodedFactor, Formula, ProductTerms
from lit_linreg.errors import InputError

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

MAX_TERMS = 200
# Matplotlib's cycle has this many colours.
MAX_TARGETS = 10
# The points of several targets share this fraction of the distance between two terms.
TARGET_SPREAD = 0.6

# A term's name, and its index in [bias, weight]. A reference level has no index.
Place = tuple[str, int | None]


def plot_estimates(results: Results, keep: str | Sequence[str] | None) -> Axes:
    """Draw the terms that `keep` matches on a new pyplot figure, and return its axes."""
    places = _chosen_places(results, keep)
    labels = _tick_labels(results, places)
    targets = results.targets[:MAX_TARGETS]
    with matplotlib.rc_context(STYLE):
        width = max(6.4, 1.5 + 0.22 * len(places))
        _, axes = pyplot.subplots(figsize=(width, 4.8), layout="constrained")
        axes.axhline(0, color="0.7", lw=1, zorder=0)
        points = [_draw_target(axes, results, places, each) for each in range(len(targets))]
        axes.set_xticks(range(len(places)), labels, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_xlim(-0.6, len(places) - 0.4)
        axes.set_title(_title(results, places))
        if len(targets) == 1:
            axes.set_ylabel(f"coefficient, for {shorten(targets[0])}")
        else:
            axes.set_ylabel("coefficient")
            names = [shorten(name, 26) for name in targets]
            axes.legend(points, names, loc="upper left", bbox_to_anchor=(1, 1))
    return axes


def _chosen_places(results: Results, keep: str | Sequence[str] | None) -> list[Place]:
    """Return the places to draw. The bias would dwarf the terms, so `keep` has to ask for it."""
    places = _places(results.schema.effective_formula)
    if results.has_bias and (keep is not None or not places):
        places.insert(0, (BIAS, 0))
    if keep is not None:
        kept = matching_terms([name for name, _ in places], keep, flag="keep")
        places = [(name, index) for name, index in places if name in kept]
    if not 0 < len(places) <= MAX_TERMS:
        raise InputError(
            f"A plot shows from 1 to {MAX_TERMS} terms, and this one would have {len(places):,}. "
            "Choose them with keep, which is a regular expression."
        )
    return places


def _places(formula: Formula) -> list[Place]:
    """Return every term in order, with the terms that the reference levels would have had."""
    places: list[Place] = []
    start = 1
    for coded, product in zip(formula.coded_products, formula.product_terms, strict=True):
        names = product.names_of(range(product.width))
        indices = {name: index for index, name in enumerate(names, start)}
        if any(each.drops_reference for each in coded) and product.combinations is None:
            every_level = ProductTerms([CodedFactor(each.factor) for each in coded], None)
            names = every_level.names_of(range(every_level.width))
        places += [(name, indices.get(name)) for name in names]
        start += product.width
    return places


def _draw_target(axes: Axes, results: Results, places: list[Place], target: int) -> Line2D:
    """Draw one target's intervals, estimates and reference levels, and return the estimates."""

    def values(suffix: str, at_reference: float) -> list[float]:
        row = bias_and_weights(results, results.analytic, suffix)[target]
        return [at_reference if index is None else row[index] for _, index in places]

    targets = min(len(results.targets), MAX_TARGETS)
    x = np.arange(len(places)) + TARGET_SPREAD * (target - (targets - 1) / 2) / targets
    color = f"C{target}"
    lower = values("_lower", at_reference=np.nan)
    upper = values("_upper", at_reference=np.nan)
    axes.vlines(x, lower, upper, color=color)
    # The 0 of an aliased term is not an estimate, so it gets no point.
    is_aliased = np.isin([name for name, _ in places], results.aliased)
    (points,) = axes.plot(x, np.where(is_aliased, np.nan, values("", 0)), "o", color=color)
    references = x[[index is None for _, index in places]]
    # A smaller white dot on top makes the point of a reference level hollow.
    axes.scatter(references, np.zeros(len(references)), s=14, color="white", zorder=3)
    return points


def _tick_labels(results: Results, places: list[Place]) -> list[str]:
    errors = dict(zip([BIAS, *results.terms], usable_errors(results).T, strict=True))
    withheld = [name for name in results.understated if np.isnan(errors[name]).all()]
    remarks = {
        **dict.fromkeys(results.understated, " (distrust the error)"),
        **dict.fromkeys(withheld, " (no valid error)"),
        **dict.fromkeys(results.unidentified, " (not identified)"),
        **dict.fromkeys(results.aliased, " (aliased)"),
    }
    return [shorten(name) + remarks.get(name, "") for name, _ in places]


def _title(results: Results, places: list[Place]) -> str:
    indices = [index for _, index in places if index is not None]
    lower = bias_and_weights(results, results.analytic, "_lower")[:MAX_TARGETS, indices]
    title = "Estimates and 95% intervals" if np.isfinite(lower).any() else "Estimates"
    if len(results.targets) > MAX_TARGETS:
        title += f", for the first {MAX_TARGETS} of {len(results.targets):,} targets"
    if len(indices) < len(places):
        title += "\nA hollow point is a reference level"
    return title
