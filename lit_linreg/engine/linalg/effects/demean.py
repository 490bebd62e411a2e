"""Taking the effects out of the rows."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lit_linreg.engine.linalg.collinearity import ROUNDING
from lit_linreg.engine.linalg.effects.schur import ACCEPTABLE, TOLERANCE, solve_effects
from lit_linreg.engine.linalg.effects.sums import (
    Counts,
    Sets,
    connected_sets,
    count_effects,
    sum_levels,
)
from lit_linreg.engine.linalg.gram import one_blas_thread
from lit_linreg.engine.linalg.moments import Moments, measure_moments
from lit_linreg.engine.linalg.rows import Batch, Rows

MARGIN = 1000  # by which the error in the effects may exceed the iteration's own estimate


@dataclass(frozen=True)
class Subtraction:
    """Leaves each term and target its mean, and what the effects do not explain of it.

    A level with no training rows has effects of zero, which is the average.
    """

    tables: list[Tensor]  # for each absorbed column, (levels, terms + targets)
    mean: Tensor  # (terms + targets,)
    explained: Tensor | None = None  # (terms,) true where they leave only rounding error

    def __call__(self, block: Batch) -> Batch:
        assert block.levels is not None
        terms = block.x.shape[1]
        effects = self.tables[0].index_select(0, block.levels[:, 0])
        for column in range(1, len(self.tables)):
            effects += self.tables[column].index_select(0, block.levels[:, column])
        x, offset = block.x - effects[:, :terms], effects[:, terms:]
        if self.explained is not None:
            x = torch.where(self.explained, self.mean[:terms], x)
        return block._replace(x=x, y=block.y - offset, levels=None, offset=offset)

    def to(self, device: torch.device) -> "Subtraction":
        explained = None if self.explained is None else self.explained.to(device)
        return Subtraction(
            [each.to(device) for each in self.tables], self.mean.to(device), explained
        )


@dataclass(frozen=True)
class Absorption:
    subtraction: Subtraction  # on the rows' device
    train: Rows  # what it leaves of the training rows
    moments: Moments  # of those
    counts: Counts
    trained: list[Tensor]  # for each absorbed column, (levels,): whether it has training rows
    sets: list[dict[int, Tensor]]  # for two columns with several, the set of each trained level
    variance: Tensor  # (terms + targets,) before the subtraction
    in_one_row: Tensor  # (terms,) as in `LevelSums`. After the subtraction, nothing is zero
    in_one_cluster: Tensor
    error: float  # in the effects, as a share of a column's spread
    steps: int

    @property
    def converged(self) -> bool:
        return self.error <= ACCEPTABLE

    def effects(self, weight: Tensor) -> list[Tensor]:
        """The best ones beside these weights (targets, terms): each column's (trained, targets)."""
        terms = weight.shape[1]
        slopes = weight.T.to(self.subtraction.mean.device)
        values = (each[:, terms:] - each[:, :terms] @ slopes for each in self.subtraction.tables)
        return self._of_trained_levels(values)

    def effects_on(self, direction: Tensor) -> list[Tensor]:
        """Those that explain x @ direction, for a direction (terms,): each column's (trained,)."""
        direction = direction.to(self.subtraction.mean.device)
        values = (each[:, : len(direction)] @ direction for each in self.subtraction.tables)
        return self._of_trained_levels(values)

    def _of_trained_levels(self, values: Iterable[Tensor]) -> list[Tensor]:
        return [each.cpu()[trained] for each, trained in zip(values, self.trained, strict=True)]


def absorb(rows: Rows, levels: list[int], clusters: list[int], hold: bool) -> Absorption:
    """The training rows' codes are below these counts. Every rank must call this.

    With `hold`, the subtracted rows are few enough to keep in memory, and so are made only once.
    """
    sums = sum_levels(rows, levels, clusters)
    sets = connected_sets(sums)
    with one_blas_thread():
        solved = solve_effects(sums, sets)
    mean, squares = torch.from_numpy(sums.mean), torch.from_numpy(sums.squares)
    total_weight = float(sums.weights[0].sum())
    counts = count_effects(sums, sets)
    trained = [torch.from_numpy(each > 0) for each in sums.weights]
    in_one_row, in_one_cluster = sums.in_one_row, sums.in_one_cluster
    del sums

    # Aliasing is judged against the columns' sizes before the subtraction, and against its error.
    inexactness = MARGIN * min(max(solved.error, TOLERANCE), ACCEPTABLE) / ROUNDING
    lengths = (inexactness**2 * squares + total_weight * mean.square()).sqrt()
    tables = [torch.from_numpy(each).contiguous() for each in solved.effects]
    subtraction = Subtraction(tables, mean).to(rows.ranks.device)
    train = _subtracted(rows, subtraction, hold)
    moments = measure_moments(train)
    left = torch.cat([moments.x_spread, moments.y_variance.sqrt()]) * total_weight**0.5
    is_explained = (left <= ROUNDING * lengths) & (squares > 0)
    terms, targets = is_explained.split([rows.terms, rows.targets])
    if terms.any():  # made exactly constant, so that no solver fits their rounding error
        subtraction = replace(subtraction, explained=terms.to(rows.ranks.device))
        train = _subtracted(rows, subtraction, hold)
        moments = measure_moments(train)
    moments = replace(
        moments,
        projected=moments.projected * ~targets,  # but the rows keep their targets, to be scored
        residual_ss=moments.residual_ss * ~targets,
        absorbed=counts.parameters - 1,
        raw_lengths=lengths,
    )
    return Absorption(
        subtraction=subtraction,
        train=train,
        moments=moments,
        counts=counts,
        trained=trained,
        sets=_disconnected(sets, trained),
        variance=squares / total_weight,
        in_one_row=in_one_row,
        in_one_cluster=in_one_cluster,
        error=solved.error,
        steps=solved.steps,
    )


def _disconnected(sets: Sets, trained: list[Tensor]) -> list[dict[int, Tensor]]:
    pairs = []
    for (one, other), labels in sets.items():
        if one > other:  # each pair is there in both orders
            continue
        pair = {
            column: torch.from_numpy(own)[trained[column]]
            for column, own in zip((one, other), labels, strict=True)
        }
        if pair[one].min() < pair[one].max():
            pairs.append(pair)
    return pairs


def _subtracted(rows: Rows, subtraction: Subtraction, hold: bool) -> Rows:
    if not hold:
        return replace(rows, read=partial(map, subtraction, rows))
    blocks = [subtraction(piece) for piece in rows.pieces()]
    return replace(rows, read=lambda: blocks)
