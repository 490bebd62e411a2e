"""The reference solution of a lasso or an elastic net, and the proof of how close it is."""

import numpy as np
import torch
from torch import Tensor

from lit_linreg.linalg.gram import one_blas_thread
from lit_linreg.linalg.triangular import norms
from lit_linreg.solvers.active_set import ActiveSet, Array
from lit_linreg.solvers.problem import Problem

TOLERANCE = 1e-15
APPROACH_TOLERANCE = 1e-9
APPROACH_RATIO = 0.5  # from the alpha at which every weight is zero, to the one that is wanted
MOST_APPROACH_STEPS = 40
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
        for _ in range(MOST_APPROACH_STEPS):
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


@one_blas_thread()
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
