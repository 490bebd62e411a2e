"""The within transformation: removing the absorbed effects from the terms and the targets.

`absorb` estimates the effects from the training rows. The `WithinTransform` that it makes then
subtracts them from each block of rows as the block is read.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lit_linreg.engine.linalg.collinearity import ROUNDING
from lit_linreg.engine.linalg.effects.degrees_of_freedom import (
    Counts,
    Sets,
    connected_sets,
    count_effects,
)
from lit_linreg.engine.linalg.effects.level_sums import sum_levels
from lit_linreg.engine.linalg.effects.schur import ACCEPTABLE, TOLERANCE, solve_effects
from lit_linreg.engine.linalg.moments import Moments, measure_moments
from lit_linreg.engine.linalg.rows import Batch, Rows
from lit_linreg.engine.linalg.threads import blas_threads

# The true error in the effects is taken to be at most this many times the iteration's estimate.
SAFETY_FACTOR = 1000


def absorb(rows: Rows, levels: list[int], clusters: list[int], hold: bool) -> "Absorption":
    """Estimate the fixed effects and remove them from the training rows. Every rank must call this.

    `levels` is the number of levels in each absorbed column, and `clusters` the number of clusters
    in each cluster column. With `hold`, the transformed rows are kept in memory. Otherwise each
    pass transforms them again.
    """
    sums = sum_levels(rows, levels, clusters)
    sets = connected_sets(sums)
    with blas_threads(1):
        solved = solve_effects(sums, sets)
    mean = torch.from_numpy(sums.mean)
    squares = torch.from_numpy(sums.squares)
    total_weight = float(sums.weights[0].sum())
    counts = count_effects(sums, sets)
    trained = [torch.from_numpy(each > 0) for each in sums.weights]
    in_one_row = sums.in_one_row
    in_one_cluster = sums.in_one_cluster
    del sums  # The sums are as large as the effects, so they are freed before the next pass.

    # Collinearity is judged by comparing what is left of a variable with ROUNDING times its length.
    # These lengths are from before the transformation, and are enlarged to cover its error.
    inexactness = SAFETY_FACTOR * min(max(solved.error, TOLERANCE), ACCEPTABLE) / ROUNDING
    lengths = (inexactness**2 * squares + total_weight * mean.square()).sqrt()
    tables = [torch.from_numpy(each).contiguous() for each in solved.effects]
    within = WithinTransform(tables, mean).to(rows.ranks.device)
    train = _transformed(rows, within, hold)
    moments = measure_moments(train)
    lengths_left = torch.cat([moments.x_spread, moments.y_variance.sqrt()]) * total_weight**0.5
    is_explained = (lengths_left <= ROUNDING * lengths) & (squares > 0)
    explained_terms, explained_targets = is_explained.split([rows.terms, rows.targets])
    if explained_terms.any():
        # These terms are made exactly constant, so that no solver fits their rounding error.
        within = replace(within, explained=explained_terms.to(rows.ranks.device))
        train = _transformed(rows, within, hold)
        moments = measure_moments(train)
    # An explained target is made constant only in the moments. The rows keep it, to be scored.
    moments = replace(
        moments,
        projected=moments.projected * ~explained_targets,
        residual_ss=moments.residual_ss * ~explained_targets,
        absorbed=counts.parameters - 1,
        raw_lengths=lengths,
    )
    return Absorption(
        within=within,
        train=train,
        moments=moments,
        counts=counts,
        trained=trained,
        sets=_disconnected_pairs(sets, trained),
        variance=squares / total_weight,
        in_one_row=in_one_row,
        in_one_cluster=in_one_cluster,
        error=solved.error,
        steps=solved.steps,
    )


@dataclass(frozen=True)
class WithinTransform:
    """Subtracts the effects of each row's levels from the row's terms and targets.

    The effects average zero, so each variable (a term or a target) keeps its mean. A level with no
    training rows has an effect of zero.

    Attributes:
        tables: For each absorbed column, its effects on each variable, (levels, terms + targets).
        mean: The mean of each variable in the training rows, (terms + targets,).
        explained: Which terms the effects explain to within rounding error, (terms,), or None if
            there are none. Those terms are set to their means.
    """

    tables: list[Tensor]
    mean: Tensor
    explained: Tensor | None = None

    def __call__(self, block: Batch) -> Batch:
        """Return the transformed block. Its `offset` holds what was subtracted from `y`."""
        assert block.levels is not None
        terms = block.x.shape[1]
        effects = self.tables[0].index_select(0, block.levels[:, 0])
        for column in range(1, len(self.tables)):
            effects += self.tables[column].index_select(0, block.levels[:, column])
        x = block.x - effects[:, :terms]
        offset = effects[:, terms:]
        if self.explained is not None:
            x = torch.where(self.explained, self.mean[:terms], x)
        return block._replace(x=x, y=block.y - offset, levels=None, offset=offset)

    def to(self, device: torch.device) -> "WithinTransform":
        """Return a copy whose tensors are on the device."""
        return WithinTransform(
            tables=[each.to(device) for each in self.tables],
            mean=self.mean.to(device),
            explained=None if self.explained is None else self.explained.to(device),
        )


@dataclass(frozen=True)
class Absorption:
    """The result of `absorb`: the transformed training rows, and what inference needs about them.

    Attributes:
        within: The within transformation, on the rows' device.
        train: The training rows after the transformation.
        moments: The moments of `train`.
        counts: The degrees of freedom that the effects use.
        trained: For each absorbed column, whether each level has training rows, (levels,).
        sets: An entry for each pair of columns that forms several connected sets. It maps each of
            the two columns to the set of each of its trained levels.
        variance: The variances of x and y before the transformation, (terms + targets,).
        in_one_row: Whether each term is zero outside a single row, (terms,). It is recorded before
            the transformation, which leaves no zeros.
        in_one_cluster: Whether each term is zero outside a single row or cluster, (terms,).
        error: The largest estimated error in the effects on any term or target, as a fraction of
            its standard deviation.
        steps: The number of conjugate-gradient steps.
    """

    within: WithinTransform
    train: Rows
    moments: Moments
    counts: Counts
    trained: list[Tensor]
    sets: list[dict[int, Tensor]]
    variance: Tensor
    in_one_row: Tensor
    in_one_cluster: Tensor
    error: float
    steps: int

    @property
    def converged(self) -> bool:
        """Whether the iteration found the effects accurately enough."""
        return self.error <= ACCEPTABLE

    def effects(self, weight: Tensor) -> list[Tensor]:
        """Return the least-squares effects of a model whose slopes are `weight` (targets, terms).

        They are the effects on y, minus the effects on x times the slopes. There is one tensor for
        each absorbed column, shaped (trained levels, targets).
        """
        terms = weight.shape[1]
        slopes = weight.T.to(self.within.mean.device)
        values = (each[:, terms:] - each[:, :terms] @ slopes for each in self.within.tables)
        return self._of_trained_levels(values)

    def effects_on(self, direction: Tensor) -> list[Tensor]:
        """Return the effects that best explain x @ direction, for a direction shaped (terms,).

        There is one tensor for each absorbed column, shaped (trained levels,).
        """
        direction = direction.to(self.within.mean.device)
        values = (each[:, : len(direction)] @ direction for each in self.within.tables)
        return self._of_trained_levels(values)

    def _of_trained_levels(self, values: Iterable[Tensor]) -> list[Tensor]:
        return [each.cpu()[trained] for each, trained in zip(values, self.trained, strict=True)]


def _disconnected_pairs(sets: Sets, trained: list[Tensor]) -> list[dict[int, Tensor]]:
    """Return `Absorption.sets`: the pairs of columns whose trained levels form several sets."""
    pairs = []
    for (one, other), labels in sets.items():
        if one > other:  # `sets` has each pair in both orders.
            continue
        pair = {
            column: torch.from_numpy(own)[trained[column]]
            for column, own in zip((one, other), labels, strict=True)
        }
        if pair[one].min() < pair[one].max():
            pairs.append(pair)
    return pairs


def _transformed(rows: Rows, within: WithinTransform, hold: bool) -> Rows:
    if not hold:
        return replace(rows, read=partial(map, within, rows))
    blocks = [within(piece) for piece in rows.pieces()]
    return replace(rows, read=lambda: blocks)
