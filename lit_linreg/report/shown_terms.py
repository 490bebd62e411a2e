"""Which terms to show when there is no room for all. Long runs of levels give way first."""

from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from lit_linreg.stats.findings import Findings
from lit_linreg.stats.scores import Array

FEWEST_DUMMIES = 5  # columns such as state_AL, state_AK, ... then count as one factor


def folded_runs(results: Findings, room: int) -> dict[str, range]:
    """The factors to fold into a line each, longest first, until the terms take `room` lines."""
    runs = results.traces.groups | _ready_made_dummies(results)
    folded, lines = {}, len(results.terms)
    for name, places in sorted(runs.items(), key=lambda run: -len(run[1])):
        if lines <= room or len(places) < 2:
            break
        folded[name] = places
        lines -= len(places) - 1
    return folded


def ranked_terms(results: Findings, target: int, folded: dict[str, range]) -> NDArray[np.intp]:
    """All the terms by size, but with those of the folded runs after the others."""
    is_folded = np.zeros(len(results.terms), dtype=bool)
    for places in folded.values():
        is_folded[places] = True
    return np.lexsort((-np.abs(standardised_weights(results, target)), is_folded))


def standardised_weights(results: Findings, target: int) -> Array:
    """Per standard deviation of each term, so that their sizes compare."""
    weights: Array = results.analytic.weight[target] * results.traces.x_spread
    return weights


def _ready_made_dummies(results: Findings) -> dict[str, range]:
    """Neighbouring columns of 0 and 1 whose names share a stem, and whose shares add up to 1."""
    mean, spread = results.traces.x_mean, results.traces.x_spread
    binary = np.abs(spread**2 - mean * (1 - mean)) < 1e-9

    def stem(place: int) -> str:
        name = results.terms[place]
        if not binary[place] or name not in results.columns:
            return ""
        return name.rpartition("_")[0] or name.rstrip("0123456789")

    runs = {}
    for name, group in groupby(range(len(results.terms)), stem):
        places = list(group)
        if name and len(places) >= FEWEST_DUMMIES and mean[places].sum() < 1 + 1e-9:
            runs[f"{name}*"] = range(places[0], places[-1] + 1)
    return runs
