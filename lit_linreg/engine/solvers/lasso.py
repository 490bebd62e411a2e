"""The reference solution of the lasso and the elastic net, and the proof of how close it is.

This file scales the problem, and `active_set.py` does the iterations. SGD solves the lasso by a
separate method that shares no code with these, so that agreement between the two is evidence.
"""

import math

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import norms
from lit_linreg.engine.linalg.threads import blas_threads
from lit_linreg.engine.solvers.active_set import ActiveSet, Array
from lit_linreg.engine.solvers.error_bounds import term_digits
from lit_linreg.engine.solvers.problem import Fit, Problem, ReferenceSolution

TOLERANCE = 1e-15
# An alpha is approached from above by warm starts. Each multiplies alpha by this ratio, and is
# solved only to this looser tolerance.
WARM_START_RATIO = 0.5
WARM_START_TOLERANCE = 1e-9
MAX_WARM_STARTS = 40
# This is the rounding error of a term's correlation with the residual, on data of size 1.
ROUNDING = 1e-13


def solve_lasso(problem: Problem) -> ReferenceSolution:
    """Minimise (|X w - y|^2 + ridge * |s w|^2) / W + 2 * lasso * |s w|_1 for each target y.

    X (n, p) and y (n,) are the training rows, W is the sum of their weights, and s is the scaling
    of the penalty. An active-set method solves this from the moments alone, and a duality gap
    proves how close it came.
    """
    with blas_threads(1):
        weights = [
            LassoSolver.of(problem, target).weights(alpha)
            for target, alpha in enumerate(problem.lasso.tolist())
        ]
    weight = torch.from_numpy(np.array(weights))  # (k, p)
    fit = Fit.about(centre=problem.centre, value_at_centre=problem.y_centre, weight=weight)
    return ReferenceSolution(
        fit=fit,
        method="active set",
        condition_number=math.nan,
        digits=math.nan,
        term_digits=term_digits(problem, condition=1),
        objective=problem.objective(fit),
        constant=problem.moments.y_mean,
        baseline=problem.baseline,
        duality_gap=duality_gap(problem, weight) / problem.baseline,
    )


class LassoSolver:
    """Minimises w'Gw - 2 c'w + sum(curvature * w^2) + 2 * alpha * |penalty * w|_1 for any alpha.

    This is the lasso of one target. The terms and the target are scaled to size 1 inside, so that
    the tolerances do not depend on units. Each solution starts from the previous one, so a
    sequence of falling alphas is fastest.

    Args:
        gram: G = X'X / W, shaped (p, p).
        cross: c = X'y / W, shaped (p,).
        curvature: The coefficients of the ridge penalty, shaped (p,).
        penalty: The scaling of each weight in the lasso penalty, shaped (p,).
        usable: A mask (p,) of the terms that may have a weight other than 0.

    Attributes:
        largest_alpha: The alpha at and above which every weight is zero.
        heaviest_alpha: The alpha at which the most heavily penalised term would enter the fit if
            it had the strongest correlation with the target. It is at most `largest_alpha`.
    """

    def __init__(
        self, gram: Tensor, cross: Tensor, curvature: Tensor, penalty: Tensor, usable: Tensor
    ) -> None:
        self._terms = len(gram)
        self._usable = np.flatnonzero(usable.numpy())
        size = np.sqrt((gram.diagonal() + curvature).numpy()[self._usable])
        scaled_gram = gram.numpy()[np.ix_(self._usable, self._usable)] / size / size[:, None]
        np.fill_diagonal(scaled_gram, 1)  # This adds the ridge penalty, which `size` includes.
        correlation = cross.numpy()[self._usable] / size
        target_unit = float(np.abs(correlation).max(initial=0)) or 1.0
        self._active_set = ActiveSet(scaled_gram, correlation / target_unit)
        self._threshold_per_alpha = penalty.numpy()[self._usable] / size / target_unit
        self._to_data_units = target_unit / size

        entry_alphas = np.abs(correlation / target_unit) / self._threshold_per_alpha
        self.largest_alpha = float(entry_alphas.max(initial=0))
        heaviest_threshold = self._threshold_per_alpha.max(initial=1e-300)
        self.heaviest_alpha = min(self.largest_alpha, 1 / heaviest_threshold)
        self._alpha = self.largest_alpha

    @classmethod
    def of(cls, problem: Problem, target: int) -> "LassoSolver":
        """Return the solver for one target of `problem`, given by its index."""
        return cls(
            gram=problem.gram,
            cross=problem.projected[:, target] @ problem.factor / problem.moments.total_weight,
            curvature=problem.curvature[target],
            penalty=problem.penalty,
            usable=problem.kept,
        )

    def weights(self, alpha: float, tolerance: float = TOLERANCE) -> Array:
        """Return the best weights (p,) at the lasso strength `alpha`, in the data's units."""
        for _ in range(MAX_WARM_STARTS):
            self._alpha *= WARM_START_RATIO
            if self._alpha <= alpha:
                break
            self._active_set.solve(self._alpha * self._threshold_per_alpha, WARM_START_TOLERANCE)
        self._alpha = alpha
        scaled_weights = self._active_set.solve(alpha * self._threshold_per_alpha, tolerance)
        weights = np.zeros(self._terms)
        weights[self._usable] = scaled_weights * self._to_data_units
        return weights


def duality_gap(problem: Problem, weight: Tensor) -> Tensor:
    """Return a proven bound (k,) on how far a lasso's objective at `weight` is above its minimum.

    The bound comes from a feasible point of the dual problem. That point is the residual, shrunk
    until no term's correlation with it exceeds the term's threshold. `weight` is shaped (k, p).
    """
    total_weight = problem.moments.total_weight
    misfit = problem.projected - problem.factor @ weight.T
    # The ridge penalty counts as part of the squared error, in both of these.
    correlation = misfit.T @ problem.factor / total_weight - problem.curvature * weight
    correlation = correlation * problem.kept
    squared_error = (misfit.square().sum(0) + problem.moments.residual_ss) / total_weight
    squared_error += (problem.curvature * weight.square()).sum(1)

    def gap_at(threshold: Tensor) -> Tensor:
        shrink = (threshold / correlation.abs()).nan_to_num(1).amin(1).clamp(max=1)
        slackness = (threshold * weight.abs() - shrink[:, None] * correlation * weight).sum(1)
        return (1 - shrink).square() * squared_error + 2 * slackness.clamp(min=0)

    # A threshold can be smaller than the rounding error of its correlation, as for a huge column
    # that is not standardised. So a second bound raises each threshold by what rounding explains,
    # and adds the most that this can change the objective.
    threshold = problem.threshold
    term_size = norms(problem.factor) / total_weight**0.5
    residual_size = problem.baseline.sqrt() + weight.abs() @ term_size
    rounding = ROUNDING * residual_size.outer(term_size)
    raised_by = (correlation.abs() - threshold).clamp(min=0).minimum(rounding)
    second_bound = gap_at(threshold + raised_by) + 2 * (raised_by * weight.abs()).sum(1)
    return gap_at(threshold).minimum(second_bound)
