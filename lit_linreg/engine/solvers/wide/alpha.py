"""Choosing the strength (alpha) of a wide ridge by its error on held-out rows.

There is no decomposition that gives every alpha at once, so each one tried costs a solve. The
search walks along a coarse grid, starts each solve from the last one's weights, solves only
roughly, and stops once the error rises. It picks one alpha for all the targets.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lit_linreg.engine.linalg.column_moments import measure_columns
from lit_linreg.engine.linalg.folds import FoldAssignment
from lit_linreg.engine.linalg.rows import Batch, Rows
from lit_linreg.engine.solvers.problem import PenaltyPath
from lit_linreg.engine.solvers.wide.conjugate_gradients import minimise
from lit_linreg.engine.solvers.wide.preconditioner import WidePreconditioners
from lit_linreg.engine.solvers.wide.problem import WideProblem, squared_sums
from lit_linreg.engine.solvers.wide.whitener import typical_row
from lit_linreg.errors import InputError

POINTS_PER_DECADE = 2
# The search starts this many points above the squared length of a typical row, and goes at most
# `MAX_POINTS` from there in either direction.
START_POINTS = 2
MAX_POINTS = 14
SEARCH_GAP = 1e-4
# A change in the held-out error by less than this fraction may be noise. The search goes on through
# `PATIENCE` such points.
NEGLIGIBLE_CHANGE = 1e-3
PATIENCE = 3
PATH_TERMS = 30


def search_alpha(train: WideProblem, held_out: Rows, criterion: str) -> tuple[float, PenaltyPath]:
    """Return the best alpha, and the record of the search. Every rank must call this.

    Args:
        train: The problem to solve at each alpha. Its own `ridge` is ignored.
        held_out: The rows on which each solution is scored.
        criterion: What those rows are, in words.
    """
    search = _Search(train, held_out)
    mean_weight = train.moments.total_weight / train.moments.rows
    row_length = mean_weight * typical_row(train.mean_square / train.penalty.square())
    first = round(POINTS_PER_DECADE * math.log10(row_length)) + START_POINTS
    first_weight = search.try_point(
        first, start=train.rows.zeros(train.rows.targets, train.rows.terms)
    )
    search.walk(first, step=-1, start=first_weight)
    if search.best == first:
        search.walk(first, step=1, start=first_weight)

    points = sorted(search.errors)
    edges = torch.tensor([[search.best == points[0]], [search.best == points[-1]]])
    path = PenaltyPath(
        alphas=torch.tensor([_alpha(point) for point in points], dtype=torch.float64),
        scores=torch.stack([search.errors[point][0] for point in points]),
        weights=torch.stack([search.shown_weights[point] for point in points]),
        criterion=criterion,
        at_edge=edges.repeat(1, train.rows.targets),
        terms=search.shown_terms,
    )
    return _alpha(search.best), path


def hold_out_last_part(
    rows: Rows, row_count: int, parts: FoldAssignment | None
) -> tuple[Rows, Rows]:
    """Return the rows outside the last of the `parts` and the rows in it, or else a random fifth.

    Both keep every row, and give the others the weight zero, so that nothing is copied.
    """
    if (row_count if parts is None else parts.parts) < 2:
        raise InputError(
            "--model.ridge auto must hold out some training rows, but these rows cannot be split. "
            "Give --model.ridge a number."
        )

    def read(keeps_last: bool) -> Iterator[Batch]:
        rows_seen = 0
        for block in rows:
            row = torch.arange(len(block.x)) + rows_seen if block.row is None else block.row.cpu()
            rows_seen += len(row)
            is_last = (
                _in_random_fifth(row) if parts is None else parts.part_of(row) == parts.parts - 1
            )
            weight = (is_last == keeps_last).to(block.y.device, torch.float64)
            yield block._replace(weight=weight if block.weight is None else weight * block.weight)

    others = replace(rows, read=partial(read, keeps_last=False))
    last = replace(rows, read=partial(read, keeps_last=True))
    if parts is None:
        _check_same_on_each_pass(last)
    return others.held(), last.held()


def _check_same_on_each_pass(held_out: Rows) -> None:
    """Refuse held-out rows that change, as they do if a user's stream shuffles itself.

    Such a stream's rows are numbered as they arrive, so a solve on the others would never end.
    """

    def sum_targets() -> Tensor:
        sums = held_out.zeros(held_out.targets)
        for block in held_out:
            sums += block.weighted(block.y).sum(0)
        return held_out.ranks.sum(sums)

    if not torch.allclose(sum_targets(), sum_targets(), rtol=1e-12, atol=0):
        raise InputError(
            "--model.ridge auto must hold out the same training rows on every pass, but the "
            "loader's order changes. Give a validation loader, or give --model.ridge a number."
        )


def _in_random_fifth(row: Tensor) -> Tensor:
    """Return a mask that selects about a fifth of the given row numbers, the same on every pass.

    The fractional parts of the golden ratio's multiples spread evenly between 0 and 1, and follow
    no period that the rows could share. Row 0 is selected and row 1 is not, so even two rows are
    divided.
    """
    return (row.double() * (1 + 5**0.5) / 2).frac() < 1 / 5


def _alpha(point: int) -> float:
    return float(10 ** (point / POINTS_PER_DECADE))


class _Search:
    """The points of the grid that have been tried.

    Attributes:
        errors: Each target's held-out MSE (k,), by point.
        shown_terms: The terms that matter most at the first point, for the figure of the path.
        shown_weights: The first target's weights of those terms, by point.
    """

    def __init__(self, train: WideProblem, held_out: Rows) -> None:
        self._train = train
        self._held_out = held_out
        self._held_out_weight = measure_columns(held_out).total_weight
        self._preconditioners = WidePreconditioners(train)
        self.errors: dict[int, Tensor] = {}
        self.shown_terms: Tensor | None = None
        self.shown_weights: dict[int, Tensor] = {}

    @property
    def best(self) -> int:
        """The largest alpha whose error is negligibly above the least, which is quickest to fit."""
        limit = (1 + NEGLIGIBLE_CHANGE) * self._least_score
        return max(point for point in self.errors if self._score(point) <= limit)

    @property
    def _least_score(self) -> float:
        return min(map(self._score, self.errors))

    def walk(self, first: int, step: int, start: Tensor) -> None:
        """Try one point after another beyond `first`, until the error rises or stops changing."""
        weight = start
        idle_points = 0
        for point in range(first + step, first + step * (MAX_POINTS + 1), step):
            least = self._least_score
            weight = self.try_point(point, start=weight)
            score = self._score(point)
            has_fallen = score < (1 - NEGLIGIBLE_CHANGE) * least
            idle_points = 0 if has_fallen else idle_points + 1
            if score > (1 + NEGLIGIBLE_CHANGE) * least or idle_points == PATIENCE:
                return

    def try_point(self, point: int, start: Tensor) -> Tensor:
        """Solve at a point from the weights `start`, record the error, and return the weights."""
        alpha = _alpha(point)
        problem = replace(self._train, ridge=torch.full_like(self._train.ridge, alpha))
        fit = minimise(
            problem,
            self._preconditioners.at(alpha),
            start,
            aim=lambda objective: SEARCH_GAP * objective,
        ).fit
        squares = squared_sums(self._held_out, fit, with_targets=True)
        self.errors[point] = squares / self._held_out_weight
        first_target = fit.weight[0].cpu()
        if self.shown_terms is None:
            sizes = (first_target * problem.moments.x_spread).abs()
            self.shown_terms = sizes.topk(min(PATH_TERMS, len(sizes))).indices.sort().values
        self.shown_weights[point] = first_target[self.shown_terms]
        return fit.weight

    def _score(self, point: int) -> float:
        """Return the mean of the targets' errors, each as a fraction of its variance."""
        return float((self.errors[point] / self._train.baseline).mean())
