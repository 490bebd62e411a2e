"""The reference solution of a lasso or an elastic net, and the proof of how close it is.

Choosing the lasso's alpha: a path of solutions for each fold, all from the moments.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import norms
from lit_linreg.engine.linalg.folds import Folds
from lit_linreg.engine.linalg.moments import CONSTANT_SPREAD, Moments
from lit_linreg.engine.linalg.threads import blas_threads
from lit_linreg.engine.solvers.active_set import ActiveSet, Array
from lit_linreg.engine.solvers.problem import PenaltyPath, Problem

TOLERANCE = 1e-15
APPROACH_TOLERANCE = 1e-9
APPROACH_RATIO = 0.5  # from the alpha at which every weight is zero, to the one that is wanted
MAX_APPROACH_STEPS = 40
ROUNDING = 1e-13  # of a term's pull, for weights and a target of size 1


class Lasso:
    """One target's problem for any alpha, with the terms and the target scaled to size 1."""

    def __init__(
        self, gram: Array, cross: Array, curvature: Array, penalty: Array, usable: Array
    ) -> None:
        """`gram` is X'X / W and `cross` is X'y / W. The other terms than `usable` keep weight 0."""
        self._usable = np.flatnonzero(usable)
        size = np.sqrt((gram.diagonal() + curvature)[self._usable])
        scaled = gram[np.ix_(self._usable, self._usable)] / size / size[:, None]
        np.fill_diagonal(scaled, 1)  # which adds the ridge
        correlation = cross[self._usable] / size
        unit = float(np.abs(correlation).max(initial=0)) or 1.0
        self._solver = ActiveSet(scaled, correlation / unit)
        self._threshold = penalty[self._usable] / size / unit  # for an alpha of 1
        self._to_units, self._terms = unit / size, len(gram)
        entries = np.abs(correlation / unit) / self._threshold
        self.largest_alpha = float(entries.max(initial=0))  # from here up, every weight is zero
        # The same, if the term that is penalised most heavily had the strongest pull.
        self.heaviest_alpha = min(self.largest_alpha, 1 / self._threshold.max(initial=1e-300))
        self._alpha = self.largest_alpha

    def weights(self, alpha: float, tolerance: float = TOLERANCE) -> Array:
        """(p,) in the data's units."""
        for _ in range(MAX_APPROACH_STEPS):
            self._alpha *= APPROACH_RATIO
            if self._alpha <= alpha:
                break
            self._solver.solve(self._alpha * self._threshold, APPROACH_TOLERANCE)
        self._alpha = alpha
        weights = np.zeros(self._terms)
        weights[self._usable] = self._solver.solve(alpha * self._threshold, tolerance)
        weights[self._usable] *= self._to_units
        return weights


def lasso_of(problem: Problem, target: int) -> Lasso:
    cross = problem.projected[:, target] @ problem.factor / problem.moments.total_weight
    parts = (problem.gram, cross, problem.curvature[target], problem.penalty, problem.kept)
    return Lasso(*(part.numpy() for part in parts))


@blas_threads(1)
def lasso_weights(problem: Problem) -> Tensor:
    alphas = problem.lasso.tolist()
    weights = [lasso_of(problem, target).weights(alpha) for target, alpha in enumerate(alphas)]
    return torch.from_numpy(np.array(weights))


def duality_gap(problem: Problem, weight: Tensor) -> Tensor:
    """A bound (k,) on the objective at `weight` less the least, from a feasible dual point.

    That point is the residual, shrunk until no term's pull on it exceeds the term's threshold.
    """
    total_weight, threshold = problem.moments.total_weight, problem.threshold
    misfit = problem.projected - problem.factor @ weight.T
    pull = (misfit.T @ problem.factor / total_weight - problem.curvature * weight) * problem.kept
    squares = (misfit.square().sum(0) + problem.moments.residual_ss) / total_weight
    squares += (problem.curvature * weight.square()).sum(1)

    def gap(threshold: Tensor) -> Tensor:
        shrink = (threshold / pull.abs()).nan_to_num(1).amin(1).clamp(max=1)
        slackness = (threshold * weight.abs() - shrink[:, None] * pull * weight).sum(1)
        return (1 - shrink).square() * squares + 2 * slackness.clamp(min=0)

    # A threshold may be smaller than the rounding error of its pull, as for a huge column that is
    # not standardised. So raise it by what rounding explains, and add what that can change.
    size = norms(problem.factor) / total_weight**0.5
    scale = problem.baseline.sqrt() + weight.abs() @ size
    raised = (pull.abs() - threshold).clamp(min=0).minimum(ROUNDING * scale.outer(size))
    return gap(threshold).minimum(gap(threshold + raised) + 2 * (raised * weight.abs()).sum(1))


POINTS_PER_DECADE = 25
DECADES = 4  # below the alpha at which the terms enter; one fewer with more terms than rows
FURTHER_DECADES = 3  # while the score is still falling
FALLING = 0.99  # over a decade
PATH_TOLERANCE = 1e-10


@dataclass(frozen=True)
class _Training:
    """The pooled moments of a fold's training rows, about their means if there is a bias."""

    x_centre: Tensor  # (p,)
    y_centre: Tensor  # (k,)
    gram: Tensor  # (p, p)
    cross: Tensor  # (p, k)
    spread: Tensor  # (p,)


@blas_threads(1)
def search_lasso(
    problem: Problem, judge: Moments | Folds, standardized: bool
) -> tuple[Tensor, PenaltyPath]:
    """Each target's best alpha, and the first target's path. `judge` scores the alphas."""
    if isinstance(judge, Folds):
        folds = [
            (_pooled([judge.parts[part] for part in train], problem.bias), judge.parts[held])
            for train, held in judge.splits()
        ]
        criterion = f"MSE over {len(folds)} folds"
    else:
        folds, criterion = [(_pooled([problem.moments], problem.bias), judge)], "validation MSE"
    curves = [_curve(problem, target, folds, standardized) for target in range(len(problem.lasso))]
    chosen = [alphas[scores.argmin()] for alphas, scores in curves]
    at_edge = [(scores.argmin() == len(scores) - 1, scores.argmin() == 0) for _, scores in curves]
    (alphas, scores), first = curves[0], lasso_of(problem, 0)
    weights = np.array([first.weights(alpha, PATH_TOLERANCE) for alpha in alphas.tolist()])
    path = PenaltyPath(
        alphas=alphas.flip(0),
        scores=scores.flip(0),
        weights=torch.from_numpy(weights).flip(0),
        criterion=criterion,
        at_edge=torch.tensor(at_edge).T,
    )
    return torch.stack(chosen), path


def _curve(
    problem: Problem, target: int, folds: list[tuple[_Training, Moments]], standardized: bool
) -> tuple[Tensor, Tensor]:
    """Falling alphas, and the MSE of each over all the held-out rows."""
    whole = lasso_of(problem, target)
    top = whole.largest_alpha or 1.0
    decades = math.log10(top / (whole.heaviest_alpha or top))
    decades += DECADES - 1 if len(problem.kept) >= problem.moments.rows else DECADES
    solvers = [_fold_lasso(problem, target, training, standardized) for training, _ in folds]
    held_weight = sum(held.total_weight for _, held in folds)

    def scores_at(alphas: Tensor) -> Tensor:
        total = torch.zeros_like(alphas)
        for solver, (training, held) in zip(solvers, folds, strict=True):
            weights = np.array([solver.weights(alpha, PATH_TOLERANCE) for alpha in alphas.tolist()])
            total += _squared_error(held, training, torch.from_numpy(weights), target)
        return total / held_weight

    count = round(POINTS_PER_DECADE * decades) + 1
    steps = torch.arange(count + FURTHER_DECADES * POINTS_PER_DECADE, dtype=torch.float64)
    alphas = top * 10 ** (-steps / POINTS_PER_DECADE)
    scores = scores_at(alphas[:count])
    for further in alphas[count:].split(POINTS_PER_DECADE):
        is_falling = scores[-1] < FALLING * scores[:-POINTS_PER_DECADE].min()
        if not is_falling or scores[-1] > scores.min():
            break
        scores = torch.cat([scores, scores_at(further)])
    return alphas[: len(scores)], scores


def _fold_lasso(problem: Problem, target: int, training: _Training, standardized: bool) -> Lasso:
    """The fold scales its own penalty, and so learns nothing from the rows that score it."""
    penalty = torch.where((training.spread > 0) & standardized, training.spread, 1)
    curvature = problem.ridge[target] * penalty.square() / problem.moments.total_weight
    usable = problem.kept & (training.gram.diagonal() > 0)
    parts = (training.gram, training.cross[:, target], curvature, penalty, usable)
    return Lasso(*(part.numpy() for part in parts))


def _squared_error(held: Moments, training: _Training, weights: Tensor, target: int) -> Tensor:
    """The weighted sum on the held-out rows, for each row of `weights`."""
    misfit = weights @ held.factor.T - held.projected[:, target]
    shift = weights @ (held.x_mean - training.x_centre) - (held.y_mean - training.y_centre)[target]
    return misfit.square().sum(1) + held.residual_ss[target] + held.total_weight * shift.square()


def _pooled(parts: Sequence[Moments], bias: bool) -> _Training:
    weights = torch.tensor([part.total_weight for part in parts], dtype=torch.float64)
    total, shares = weights.sum(), weights / weights.sum()
    x_means = torch.stack([part.x_mean for part in parts])
    y_means = torch.stack([part.y_mean for part in parts])
    x_mean, y_mean = shares @ x_means, shares @ y_means
    between = (x_means - x_mean).T * shares
    gram = between @ (x_means - x_mean)
    cross = between @ (y_means - y_mean)
    for part, share in zip(parts, shares.tolist(), strict=True):
        gram.add_(part.x_covariance, alpha=share)
        cross += part.factor.T @ part.projected / total
    spread = gram.diagonal().sqrt()
    varies = spread > CONSTANT_SPREAD * x_mean.abs()
    gram, cross, spread = gram * varies * varies[:, None], cross * varies[:, None], spread * varies
    if bias:
        return _Training(x_mean, y_mean, gram, cross, spread)
    return _Training(
        0 * x_mean, 0 * y_mean, gram.addr(x_mean, x_mean), cross.addr(x_mean, y_mean), spread
    )
