"""The lasso and the elastic net: the reference solution, its proof, and the choice of alpha.

`solve_lasso` scales the problem, lets `active_set.py` do the iterations, and bounds the error by a
duality gap. `search_lasso` chooses the strength (alpha) of the penalty by solving each fold along a
path of falling alphas. Both use only moments, and read no rows.

SGD solves the lasso by a separate method, so that agreement between the two is evidence.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.linalg.decompositions import norms
from lit_linreg.engine.linalg.folds import FoldMoments
from lit_linreg.engine.linalg.moments import CONSTANT_SPREAD, Moments
from lit_linreg.engine.linalg.threads import blas_threads
from lit_linreg.engine.solvers.active_set import ActiveSet
from lit_linreg.engine.solvers.error_bounds import term_digits
from lit_linreg.engine.solvers.problem import Fit, PenaltyPath, Problem, ReferenceSolution

TOLERANCE = 1e-15
# An alpha is approached from above by warm starts. Each multiplies alpha by this ratio, and is
# solved only to this looser tolerance.
WARM_START_RATIO = 0.5
WARM_START_TOLERANCE = 1e-9
MAX_WARM_STARTS = 40
# This is the rounding error of a term's correlation with the residual, on data of size 1.
ROUNDING = 1e-13

POINTS_PER_DECADE = 25
# The path runs this many decades (factors of 10) below `LassoSolver.heaviest_alpha`. It is one
# decade shorter if there are at least as many terms as rows.
DECADES = 4
# The path is extended by up to this many decades, for as long as the last decade has brought the
# score below this share of the best before it.
FURTHER_DECADES = 3
STILL_FALLING = 0.99
PATH_TOLERANCE = 1e-10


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

    def weights(self, alpha: float, tolerance: float = TOLERANCE) -> Floats:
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


@blas_threads(1)
def search_lasso(problem: Problem, held_out: Moments | FoldMoments) -> tuple[Tensor, PenaltyPath]:
    """Return each target's best lasso alpha (k,), and the record of the search.

    `held_out` is either the moments of the validation rows or the folds of the training rows.
    """
    if isinstance(held_out, FoldMoments):
        parts = held_out.parts
        folds = [
            _Fold.of(
                [parts[part] for part in training], held_out.moments_to_score(scored), problem.bias
            )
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
        """Pool the `training` parts: the covariance between their means plus that within each.

        The path needs only a covariance, so this is quicker than merging the parts' factors, as
        `measure_folds` does. The two ways also differ in their last bits.
        """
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

        A standardised penalty is scaled by the standard deviations of those rows alone, so that
        the held-out rows do not affect the scaling.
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
        """Return the weighted sum of squared held-out errors (a,) for each row of slopes (a, p)."""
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
