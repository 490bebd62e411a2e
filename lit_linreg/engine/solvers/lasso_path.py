"""Choosing the strength (alpha) of a lasso penalty by its error on held-out rows.

Each fold solves the lasso along a path of falling alphas. Both the fitting and the scoring use
only moments, so the search reads no rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.linalg.folds import FoldMoments
from lit_linreg.engine.linalg.moments import CONSTANT_SPREAD, Moments
from lit_linreg.engine.linalg.threads import blas_threads
from lit_linreg.engine.solvers.lasso import LassoSolver
from lit_linreg.engine.solvers.problem import PenaltyPath, Problem

POINTS_PER_DECADE = 25
# The path runs this far below the alpha at which the terms enter the fit. It is one decade shorter
# if there are at least as many terms as rows.
DECADES = 4
# The path is extended by up to this many decades, for as long as the last decade has brought the
# score below this share of the best before it.
FURTHER_DECADES = 3
STILL_FALLING = 0.99
PATH_TOLERANCE = 1e-10


@blas_threads(1)
def search_lasso(problem: Problem, held_out: Moments | FoldMoments) -> tuple[Tensor, PenaltyPath]:
    """Return each target's best lasso alpha (k,), and the record of the search.

    `held_out` is either the moments of the validation rows or the folds of the training rows.
    """
    if isinstance(held_out, FoldMoments):
        parts = held_out.parts
        folds = [
            _Fold.of([parts[part] for part in training], parts[scored], problem.bias)
            for training, scored in held_out.splits()
        ]
        criterion = f"MSE over {len(folds)} folds"
    else:
        folds = [_Fold.of([problem.moments], held_out, problem.bias)]
        criterion = "validation MSE"

    curves = [_score_curve(problem, target, folds) for target in range(len(problem.lasso))]
    chosen = []
    at_edge = []
    for alphas, scores in curves:
        best = int(scores.argmin())
        chosen.append(alphas[best])
        at_edge.append((best == len(scores) - 1, best == 0))

    alphas, scores = curves[0]
    weights = _weights_along(LassoSolver.of(problem, target=0), alphas)
    path = PenaltyPath(
        alphas=alphas.flip(0),
        scores=scores.flip(0),
        weights=weights.flip(0),
        criterion=criterion,
        at_edge=torch.tensor(at_edge).T,
    )
    return torch.stack(chosen), path


@dataclass(frozen=True)
class _Fold:
    """One fold: what the lasso needs of its training rows, and the moments of its held-out rows.

    Attributes:
        x_centre: The training means (p,) of the terms, or zeros if there is no bias.
        y_centre: The training means (k,) of the targets, or zeros if there is no bias.
        gram: X'X / W about the centre, shaped (p, p).
        cross: X'Y / W about the centre, shaped (p, k).
        spread: The training standard deviations of the terms, shaped (p,).
        held_out: The moments of the rows that score the fold.
    """

    x_centre: Tensor
    y_centre: Tensor
    gram: Tensor
    cross: Tensor
    spread: Tensor
    held_out: Moments

    @classmethod
    def of(cls, training: Sequence[Moments], held_out: Moments, bias: bool) -> "_Fold":
        """Pool the `training` parts: the covariance between their means plus that within each."""
        weights = torch.tensor([part.total_weight for part in training], dtype=torch.float64)
        total_weight = weights.sum()
        shares = weights / total_weight
        x_means = torch.stack([part.x_mean for part in training])
        y_means = torch.stack([part.y_mean for part in training])
        x_mean = shares @ x_means
        y_mean = shares @ y_means

        between = (x_means - x_mean).T * shares
        gram = between @ (x_means - x_mean)
        cross = between @ (y_means - y_mean)
        for part, share in zip(training, shares.tolist(), strict=True):
            gram.add_(part.x_covariance, alpha=share)
            cross += part.factor.T @ part.projected / total_weight

        # What a constant term shows of variation is only rounding error, so it is set to zero.
        spread = gram.diagonal().sqrt()
        varies = spread > CONSTANT_SPREAD * x_mean.abs()
        gram = gram * varies * varies[:, None]
        cross = cross * varies[:, None]
        return cls(
            x_centre=x_mean if bias else 0 * x_mean,
            y_centre=y_mean if bias else 0 * y_mean,
            gram=gram if bias else gram.addr(x_mean, x_mean),
            cross=cross if bias else cross.addr(x_mean, y_mean),
            spread=spread * varies,
            held_out=held_out,
        )

    def solver(self, problem: Problem, target: int) -> LassoSolver:
        """Return the solver of one target's lasso on this fold's training rows.

        The fold scales the penalty by its own spread, so it learns nothing from held-out rows.
        """
        penalty = torch.where((self.spread > 0) & problem.standardized, self.spread, 1)
        return LassoSolver(
            gram=self.gram,
            cross=self.cross[:, target],
            curvature=problem.ridge[target] * penalty.square() / problem.moments.total_weight,
            penalty=penalty,
            usable=problem.kept & (self.gram.diagonal() > 0),
        )

    def squared_error(self, weights: Tensor, target: int) -> Tensor:
        """Return the weighted sum of squared held-out errors (a,) of each row of `weights`."""
        held_out = self.held_out
        misfit = weights @ held_out.factor.T - held_out.projected[:, target]
        about_mean = misfit.square().sum(1) + held_out.residual_ss[target]
        y_offset = (held_out.y_mean - self.y_centre)[target]
        mean_error = weights @ (held_out.x_mean - self.x_centre) - y_offset
        return about_mean + held_out.total_weight * mean_error.square()


def _score_curve(problem: Problem, target: int, folds: list[_Fold]) -> tuple[Tensor, Tensor]:
    """Return falling alphas for one target, and the MSE of each over all the held-out rows."""
    whole = LassoSolver.of(problem, target)
    top = whole.largest_alpha or 1.0
    decades = math.log10(top / (whole.heaviest_alpha or top))
    decades += DECADES - 1 if len(problem.kept) >= problem.moments.rows else DECADES
    solvers = [fold.solver(problem, target) for fold in folds]
    held_out_weight = sum(fold.held_out.total_weight for fold in folds)

    def scores_at(alphas: Tensor) -> Tensor:
        total = torch.zeros_like(alphas)
        for fold, solver in zip(folds, solvers, strict=True):
            total += fold.squared_error(_weights_along(solver, alphas), target)
        return total / held_out_weight

    count = round(POINTS_PER_DECADE * decades) + 1
    steps = torch.arange(count + FURTHER_DECADES * POINTS_PER_DECADE, dtype=torch.float64)
    alphas = top * 10 ** (-steps / POINTS_PER_DECADE)
    scores = scores_at(alphas[:count])
    for next_decade in alphas[count:].split(POINTS_PER_DECADE):
        is_falling = scores[-1] < STILL_FALLING * scores[:-POINTS_PER_DECADE].min()
        if not is_falling or scores[-1] > scores.min():
            break
        scores = torch.cat([scores, scores_at(next_decade)])
    return alphas[: len(scores)], scores


def _weights_along(solver: LassoSolver, alphas: Tensor) -> Tensor:
    """Return the weights (a, p) along a path of falling alphas."""
    weights = [solver.weights(alpha, PATH_TOLERANCE) for alpha in alphas.tolist()]
    return torch.from_numpy(np.array(weights))
