"""Ridge at every alpha of a grid, from one singular value decomposition."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import compact_svd
from lit_linreg.engine.linalg.moments import Moments
from lit_linreg.engine.solvers.problem import PenaltyPath, Problem

POINTS_PER_DECADE = 10
MARGIN_DECADES = 3  # beyond the squared singular values, alpha hardly changes the fit


class _Spectrum:
    """A problem's weights at any alpha: directions @ (gains * along)."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.left, self.values, right = compact_svd(problem.factor / problem.penalty)
        self.directions = right / problem.penalty[:, None]
        self.along = self.left.T @ problem.projected  # (s, k)

    def gains(self, alphas: Tensor) -> Tensor:
        return self.values / (self.values.square() + alphas[:, None])  # (a, s)

    def generalised_cv(self, alphas: Tensor) -> Tensor:
        train, along = self.problem.moments, self.along
        shrunk = alphas[:, None] / (self.values.square() + alphas[:, None])  # the share taken away
        floor = (self.problem.projected - self.left @ along).square().sum(0) + train.residual_ss
        errors = (floor + shrunk.square() @ along.square()) / train.total_weight
        rows = train.rows - train.absorbed
        freedom = rows - self.problem.bias - len(self.values) + shrunk.sum(1, keepdim=True)
        return errors * (rows / freedom.clamp(min=1e-300)).square()

    def squared_error(self, alphas: Tensor, held: Moments) -> Tensor:
        """The weighted sum on other rows, (a, k)."""
        root = held.total_weight**0.5
        design = torch.cat([held.factor, root * (held.x_mean - self.problem.centre)[None]])
        wanted = torch.cat([held.projected, root * (held.y_mean - self.problem.y_centre)[None]])
        design = design @ self.directions
        misses = (design @ (gain[:, None] * self.along) - wanted for gain in self.gains(alphas))
        return torch.stack([miss.square().sum(0) for miss in misses]) + held.residual_ss


def search_ridge(
    problem: Problem, val: Moments | None = None, folds: Sequence[tuple[Problem, Moments]] = ()
) -> tuple[Tensor, PenaltyPath]:
    """Each target's best alpha: by folds, on validation rows, or by generalised cross-validation.

    Each of `folds` is the problem on its training rows, and the rows that it is scored on.
    """
    whole = _Spectrum(problem)
    alphas = _grid(whole.values)
    if folds:
        errors = [_Spectrum(training).squared_error(alphas, held) for training, held in folds]
        scores = torch.stack(errors).sum(0) / sum(held.total_weight for _, held in folds)
        criterion = f"MSE over {len(folds)} folds"
    elif val is not None:
        scores = whole.squared_error(alphas, val) / val.total_weight
        criterion = "validation MSE"
    else:
        scores = whole.generalised_cv(alphas)
        criterion = "generalised cross-validation"
    best = scores.argmin(0)
    path = PenaltyPath(
        alphas=alphas,
        scores=scores[:, 0],
        weights=(whole.gains(alphas) * whole.along[:, 0]) @ whole.directions.T,
        criterion=criterion,
        at_edge=torch.stack([best == 0, best == len(alphas) - 1]),
    )
    return alphas[best], path


def _grid(values: Tensor) -> Tensor:
    """Whole tenths of a decade, so that rounding in the moments does not move the grid."""
    low, high = (float(values[-1]), float(values[0])) if len(values) else (1.0, 1.0)
    first = round(POINTS_PER_DECADE * (2 * math.log10(low) - MARGIN_DECADES))
    last = round(POINTS_PER_DECADE * (2 * math.log10(high) + MARGIN_DECADES))
    return 10 ** (torch.arange(first, last + 1, dtype=torch.float64) / POINTS_PER_DECADE)
