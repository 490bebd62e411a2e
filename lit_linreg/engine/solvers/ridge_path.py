"""Choosing the strength (alpha) of a ridge penalty from a grid.

One singular value decomposition X = U diag(s) V' gives the ridge weights at every alpha:

    w = V diag(s / (s^2 + alpha)) U'y

So the whole grid costs little more than one fit, and it is computed from the moments alone.
"""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import compact_svd, matmul
from lit_linreg.engine.linalg.moments import Moments
from lit_linreg.engine.solvers.problem import PenaltyPath, Problem

POINTS_PER_DECADE = 10
# The grid reaches this far beyond the squared singular values. Further out, the fit hardly changes.
MARGIN_DECADES = 3


def search_ridge(
    problem: Problem,
    val: Moments | None = None,
    folds: Sequence[tuple[Problem, Moments]] = (),
    one_alpha: bool = False,
) -> tuple[Tensor, PenaltyPath]:
    """Return each target's best ridge alpha (k,), and the record of the search.

    The alphas are scored on `folds` if there are any, or else on the validation rows `val`, or else
    by generalised cross-validation. Each of `folds` pairs the problem on a fold's training rows
    with the moments of its held-out rows. With `one_alpha`, every target gets the alpha that has
    the best mean score.
    """
    whole = _RidgeSvd(problem)
    alphas = _alpha_grid(whole.singular_values)
    if folds:
        errors = [_RidgeSvd(train).squared_error(alphas, held_out) for train, held_out in folds]
        scores = torch.stack(errors).sum(0) / sum(held_out.total_weight for _, held_out in folds)
        criterion = f"MSE over {len(folds)} folds"
    elif val is not None:
        scores = whole.squared_error(alphas, val) / val.total_weight
        criterion = "validation MSE"
    else:
        scores = whole.generalised_cv(alphas)
        criterion = "generalised cross-validation"
    if one_alpha:
        scores = scores.mean(1, keepdim=True).expand_as(scores)
    best = scores.argmin(0)
    path = PenaltyPath(
        alphas=alphas,
        scores=scores[:, 0],
        weights=whole.weights(alphas, target=0),
        criterion=criterion,
        at_edge=torch.stack([best == 0, best == len(alphas) - 1]),
    )
    return alphas[best], path


class _RidgeSvd:
    """The SVD of a problem's terms. Shapes use a alphas and d singular values."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._left, self.singular_values, self._right_factors = _svd(problem)
        self._y_coordinates = self._left.T @ problem.projected  # U'y, (d, k)

    def weights(self, alphas: Tensor, target: int) -> Tensor:
        """Return one target's weights at each alpha, shaped (a, p)."""
        coordinates = self._gains(alphas) * self._y_coordinates[:, target]
        return reduce(matmul, [part.T for part in reversed(self._right_factors)], coordinates)

    def generalised_cv(self, alphas: Tensor) -> Tensor:
        """Return the training MSE times (rows / residual degrees of freedom)^2, shaped (a, k)."""
        problem = self._problem
        moments = problem.moments
        # The penalty takes away this share (a, d) of the fit along each singular direction.
        shrinkage = alphas[:, None] / (self.singular_values.square() + alphas[:, None])
        unexplained = problem.projected - self._left @ self._y_coordinates
        unpenalised_error = unexplained.square().sum(0) + moments.residual_ss
        added_error = shrinkage.square() @ self._y_coordinates.square()
        mse = (unpenalised_error + added_error) / moments.total_weight
        rows = moments.rows - moments.absorbed
        freedom = rows - problem.bias - len(self.singular_values) + shrinkage.sum(1, keepdim=True)
        return mse * (rows / freedom.clamp(min=1e-300)).square()

    def squared_error(self, alphas: Tensor, held_out: Moments) -> Tensor:
        """Return the weighted sum of squared errors on the held-out rows, shaped (a, k)."""
        # One more row accounts for the distance between the held-out means and the centre.
        root_weight = held_out.total_weight**0.5
        x_offset = root_weight * (held_out.x_mean - self._problem.centre)
        y_offset = root_weight * (held_out.y_mean - self._problem.y_centre)
        design = reduce(matmul, self._right_factors, torch.cat([held_out.factor, x_offset[None]]))
        wanted = torch.cat([held_out.projected, y_offset[None]])
        errors = []
        for gain in self._gains(alphas):
            misfit = design @ (gain[:, None] * self._y_coordinates) - wanted
            errors.append(misfit.square().sum(0))
        return torch.stack(errors) + held_out.residual_ss

    def _gains(self, alphas: Tensor) -> Tensor:
        """Return s / (s^2 + alpha), shaped (a, d)."""
        return self.singular_values / (self.singular_values.square() + alphas[:, None])


def _svd(problem: Problem) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return U, s, and matrices whose product (p, d) is V in the data's units.

    With fewer rows than terms, U and s come from the kernel if that resolves them. V is then
    X'U / s, which would cost more to multiply out than all the rest.
    """
    penalty = problem.penalty[:, None]
    if problem.kernel is not None and (found := problem.kernel.left_svd()) is not None:
        left, values = found
        return left, values, [problem.kernel.x.T / penalty, left / values]
    left, values, right = compact_svd(problem.factor / problem.penalty)
    return left, values, [right / penalty]


def _alpha_grid(singular_values: Tensor) -> Tensor:
    """Return rising alphas at whole tenths of a decade, so that rounding cannot move the grid."""
    if len(singular_values):
        smallest = float(singular_values[-1])
        largest = float(singular_values[0])
    else:
        smallest = 1.0
        largest = 1.0
    first = round(POINTS_PER_DECADE * (2 * math.log10(smallest) - MARGIN_DECADES))
    last = round(POINTS_PER_DECADE * (2 * math.log10(largest) + MARGIN_DECADES))
    return 10 ** (torch.arange(first, last + 1, dtype=torch.float64) / POINTS_PER_DECADE)
