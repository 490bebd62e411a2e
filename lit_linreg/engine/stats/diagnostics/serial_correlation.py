"""The Durbin-Watson statistic, and notes on residuals that are correlated over time.

The statistic compares each residual with that of the same unit one period before. It is near 2 if
they are uncorrelated, and near 0 if the residuals wander as a random walk does.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress

import torch
from torch import Tensor

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.linalg.rows import Batch, zeros
from lit_linreg.engine.solvers.problem import Fit, Problem
from lit_linreg.engine.stats.inference.infer import Inference
from lit_linreg.engine.stats.time_order import NO_EARLIER_ROW, in_time_order
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.engine.terms.timeline import Timeline
from lit_linreg.errors import Note, counted, listing

# Residuals are only rounding error if their mean square is below this share of the target's.
ROUNDING = 1e-28
# A note needs a correlation of at least this size, and of this many standard errors (p = 0.01).
MIN_CORRELATION = 0.1
MIN_STANDARD_ERRORS = 2.58
# Residuals are taken for a random walk only if their correlation is above this.
MIN_RANDOM_WALK_CORRELATION = 0.7
# The lags are too few if this much correlation remains between rows that no window holds both of.
MAX_CORRELATION_BEYOND_LAGS = 0.25
# Newey-West errors are far too small if the rows fill fewer separate windows than this.
MIN_WINDOWS = 5
# The step is too fine for the series if a smaller share of its successive rows are one step apart.
MIN_PAIRED_SHARE = 0.1


@dataclass(frozen=True)
class SerialCorrelation:
    """The Durbin-Watson statistic (k,), or None for data with no time, and the notes about it."""

    durbin_watson: Floats | None = None
    notes: list[Note] = field(default_factory=list)


@dataclass(frozen=True)
class _Sums:
    """Sums over the weighted residuals. A pair is two rows of one unit in successive periods.

    Attributes:
        squares: (k,) The sum of the squared residuals.
        squared_changes: (k,) The sum over the pairs of the squared difference of their residuals.
        rows: The number of training rows.
        units: The number of units that have such rows.
        pairs: The number of pairs.
        clustered_pairs: The number of pairs whose two rows share a cluster.
        linked_rows: The number of rows whose unit has an earlier row within the lags of `hac`.
    """

    squares: Tensor
    squared_changes: Tensor
    rows: int
    units: int
    pairs: int
    clustered_pairs: int
    linked_rows: int


def check_serial_correlation(
    data: Dataset, problem: Problem, fit: Fit, inference: Inference
) -> SerialCorrelation:
    """Compute the Durbin-Watson statistic of the training rows, and say what it means.

    The sum of squared changes is scaled up to rows - 1 pairs, which is what one series without gaps
    has. Otherwise every gap and every further unit would pull the statistic towards 0.

    This takes one pass over the rows, if the data has time. Every rank must call it.
    """
    if data.schema.timeline is None:
        return SerialCorrelation()
    sums = _sum_residuals(data, problem, fit, lags=inference.lags or 0)
    statistic = sums.squared_changes / sums.pairs * (sums.rows - 1) / sums.squares
    has_residuals = sums.squares > ROUNDING * problem.moments.y_length.square()
    if inference.residual_sd is not None:
        has_residuals &= torch.from_numpy(inference.residual_sd > 0)
    statistic = statistic.where(has_residuals, torch.nan)
    notes = []
    are_series_clustered = inference.clusters is not None and sums.clustered_pairs == sums.pairs
    if inference.standard_errors is not None and not are_series_clustered:
        notes += _step_notes(sums, data.schema.timeline)
        notes += _correlation_notes(statistic, sums, data, inference)
    if inference.lags:
        notes += _window_notes(sums, inference.lags)
    return SerialCorrelation(durbin_watson=statistic.numpy(), notes=notes)


def _sum_residuals(data: Dataset, problem: Problem, fit: Fit, lags: int) -> _Sums:
    targets = data.train.targets
    ranks = data.train.ranks
    width = targets + len(data.provenance.clusters)
    squares = zeros(targets)
    squared_changes = zeros(targets)
    counts = zeros(4)
    previous = zeros(1, width)
    for gap, values in in_time_order(_residuals_and_clusters(data, problem, fit), width, ranks):
        changes = values.diff(dim=0, prepend=previous)[gap == 1]
        previous = values[-1:].clone()
        squares += values[:, :targets].square().sum(0)
        squared_changes += changes[:, :targets].square().sum(0)
        is_clustered = (changes[:, targets:] == 0).any(1)
        masks = [gap == NO_EARLIER_ROW, gap == 1, is_clustered, gap <= lags]
        counts += torch.stack([mask.sum() for mask in masks])
    units, pairs, clustered_pairs, linked_rows = ranks.sum(counts).long().tolist()
    return _Sums(
        squares=ranks.sum(squares),
        squared_changes=ranks.sum(squared_changes),
        rows=problem.moments.rows,
        units=units,
        pairs=pairs,
        clustered_pairs=clustered_pairs,
        linked_rows=linked_rows,
    )


def _residuals_and_clusters(
    data: Dataset, problem: Problem, fit: Fit
) -> Iterator[tuple[Batch, Tensor]]:
    """Yield each block with its residuals times the roots of the weights, and its cluster codes."""
    device = data.train.ranks.device
    centre = zeros(data.train.targets, device=device)
    if not problem.loss.is_quadratic:  # The residuals about a quantile are mostly of one sign.
        centre = (problem.moments.y_mean - fit(problem.moments.x_mean[None])[0]).to(device)
    fit = fit.to(device)
    for block in data.residual_rows(fit.weight):
        values = block.y - fit(block.x) - centre
        if block.weight is not None:
            values *= block.weight.sqrt()[:, None]
        if data.provenance.clusters:
            assert block.cluster is not None
            values = torch.column_stack([values, block.cluster.double()])
        yield block, values


# ---- Notes


def _step_notes(sums: _Sums, timeline: Timeline) -> list[Note]:
    """Return a warning if few rows are in successive periods, as with fortnightly dates."""
    if sums.pairs >= MIN_PAIRED_SHARE * (sums.rows - sums.units):
        return []
    message = (
        "Serial correlation and random walks may go unnoticed, and the lags of hac cover few rows. "
        f"One period of {timeline.time} is a step of {timeline.step}, but only {sums.pairs:,} of "
        f"{sums.rows:,} training rows have a row one period earlier. Give --data.time a column "
        "that numbers the periods 1, 2, 3."
    )
    return [Note("few_successive_periods", message)]


def _correlation_notes(
    statistic: Tensor, sums: _Sums, data: Dataset, inference: Inference
) -> list[Note]:
    """Return a note for the targets whose residuals are correlated more than the errors allow."""
    if not sums.pairs:
        return []

    def evidence(is_at_fault: Tensor) -> str:
        if len(statistic) == 1:
            return f"Durbin-Watson {float(statistic):.3g}"
        return f"Durbin-Watson, for {listing(compress(data.schema.targets, is_at_fault), 3)}"

    correlation = 1 - statistic / 2
    limit = max(MIN_CORRELATION, MIN_STANDARD_ERRORS / math.sqrt(sums.pairs))
    # Fitting each unit's mean gives its residuals a correlation of -1 / (periods - 1).
    is_correlated = (correlation > limit) | (correlation < -limit - sums.units / sums.pairs)
    is_random_walk = is_correlated & _may_be_random_walk(correlation, sums, data.train.terms)
    is_correlated &= ~is_random_walk
    or_cluster = "" if sums.units == 1 else ", or give the units to --data.cluster"

    notes = []
    if is_random_walk.any():
        message = (
            "The relationship may be spurious, with t and R2 far too large, because the residuals "
            f"look like a random walk ({evidence(is_random_walk)}). Even "
            "--analytic.standard_errors hac does not repair that. Fit the changes instead, as in "
            f"diff(y) ~ diff(x){or_cluster}."
        )
        notes.append(Note("random_walk", message))
    if inference.lags is not None:
        is_correlated &= correlation.abs() ** (inference.lags + 1) > MAX_CORRELATION_BEYOND_LAGS
        fault = f"over more than the {counted(inference.lags, 'lag')} that hac allows for"
        remedy = "Raise --analytic.lags"
    else:
        fault = "over time"
        remedy = "Use --analytic.standard_errors hac"
    if is_correlated.any():
        message = (
            f"The standard errors may be wrong, because the residuals are correlated {fault} "
            f"({evidence(is_correlated)}). {remedy}{or_cluster}."
        )
        notes.append(Note("serial_correlation", message))
    return notes


def _may_be_random_walk(correlation: Tensor, sums: _Sums, terms: int) -> Tensor:
    """Return a mask (k,) of the targets whose residuals do not clearly return to their mean.

    The statistic is Dickey and Fuller's periods * (1 - correlation). When one random walk is
    regressed on others, it stays below `limit` about 99 times in 100. Over many units it averages
    out, to under 5.
    """
    periods = sums.rows / sums.units
    limit = 5 + (17 + 7 * min(terms, 6)) / math.sqrt(sums.units)
    return (correlation > MIN_RANDOM_WALK_CORRELATION) & (periods * (1 - correlation) < limit)


def _window_notes(sums: _Sums, lags: int) -> list[Note]:
    """Return a warning if Newey-West's windows hold nearly all the rows, or mostly a single one."""
    if max(sums.units, sums.rows / (lags + 1)) < MIN_WINDOWS:
        message = (
            f"The hac standard errors are probably too small, because {sums.rows:,} training rows "
            f"are too few for {counted(lags, 'lag')}. Lower --analytic.lags."
        )
        return [Note("unsuitable_lags", message)]
    if sums.linked_rows < max(1, (sums.rows - sums.units) / 2):
        message = (
            "The hac standard errors allow for little correlation over time, because only "
            f"{sums.linked_rows:,} of {sums.rows:,} training rows have an earlier row within "
            f"{counted(lags, 'period')}. Raise --analytic.lags, or give --data.time a column that "
            "counts longer periods."
        )
        return [Note("unsuitable_lags", message)]
    return []
