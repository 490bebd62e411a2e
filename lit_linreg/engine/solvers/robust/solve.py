"""The reference solution under a robust loss, found for one target at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import condition_number
from lit_linreg.engine.linalg.rows import EPSILON, Rows, zeros
from lit_linreg.engine.solvers.error_bounds import term_digits
from lit_linreg.engine.solvers.losses import HUBER_THRESHOLD, QuantileLoss
from lit_linreg.engine.solvers.problem import Fit, Orthonormal, Problem, ReferenceSolution
from lit_linreg.engine.solvers.robust.huber import minimise_huber
from lit_linreg.engine.solvers.robust.passes import Minimum, Start, TargetRows, spaced_sample
from lit_linreg.engine.solvers.robust.quantile import minimise_pinball
from lit_linreg.errors import InputError

# A residual counts as zero below this share of the target's typical size.
ZERO_RESIDUAL = 1e-11
# The moments cannot tell residuals from zero below this share of the target's typical size.
SMALLEST_START_SCALE = 1e-7

Minimiser = Callable[[TargetRows, Start], Minimum]


def solve_huber(problem: Problem, rows: Rows) -> ReferenceSolution:
    """Minimise mean(s + s * H((y - X w - b) / s)) over the weights w, the bias b and the scale s.

    H is Huber's function (see `HuberLoss`). X (n, p) and each target y (n,) come from the training
    `rows`. The method is a damped Newton iteration. Every rank must call this.
    """
    return _solve_each_target(problem, rows, minimise_huber, method="newton", typical_quantile=0.5)


def solve_quantile(problem: Problem, rows: Rows) -> ReferenceSolution:
    """Minimise mean(pinball(y - X w - b)) over the weights w and the bias b.

    `QuantileLoss` defines the pinball loss. X (n, p) and each target y (n,) come from the training
    `rows`. The method is an interior-point iteration. Every rank must call this.
    """
    loss = problem.loss
    assert isinstance(loss, QuantileLoss)
    minimise = partial(minimise_pinball, loss=loss)
    return _solve_each_target(
        problem, rows, minimise, method="interior point", typical_quantile=loss.quantile
    )


def robust_excess(problem: Problem, rows: Rows, analytic: ReferenceSolution, fit: Fit) -> Tensor:
    """Return how far the mean robust loss of `fit` lies above that of `analytic`, shaped (k,).

    Huber's loss is evaluated at the scale of `analytic`, which can only overstate the excess. This
    takes one pass over the training `rows`, so every rank must call it.
    """
    device = rows.ranks.device
    loss = problem.loss
    scale = (zeros(rows.targets) if analytic.scale is None else analytic.scale).to(device)
    best = analytic.fit
    difference = Fit.about(
        centre=best.centre,
        value_at_centre=fit(best.centre) - best.value_at_centre,
        weight=fit.weight - best.weight,
    ).to(device)
    best = best.to(device)
    total = rows.zeros(rows.targets)
    for block in rows.pieces():
        residual = block.y - best(block.x)
        move = difference(block.x)
        change = loss.exact(residual - move, scale) - loss.exact(residual, scale)
        # Far from the fit the loss is a straight line, so its slope gives the change exactly,
        # while the difference of two huge values would cancel.
        is_far = residual.abs() > move.abs() + HUBER_THRESHOLD * scale
        change = torch.where(is_far, -move * loss.slope(residual, scale), change)
        total += block.weighted(change).sum(0)
    return (rows.ranks.sum(total) / problem.moments.total_weight).clamp(min=0)


def negligible_residual(analytic: ReferenceSolution) -> Tensor:
    """Return the size (k,) below which a robust fit's residual is only solver or rounding error."""
    assert analytic.unit is not None
    return ZERO_RESIDUAL * analytic.unit + 16 * EPSILON * analytic.constant.abs()


@dataclass(frozen=True)
class _TargetSolution:
    """The solution for one target.

    Attributes:
        coefficients: The value at the centre and then the weights, in the data's units, (1 + p,).
        minimum: What the minimiser returned for the whole model.
        constant: The best constant prediction.
        constant_objective: The objective of that constant.
        unit: The typical size of the target's variation.
        passes: The number of passes that the whole model took.
    """

    coefficients: Tensor
    minimum: Minimum
    constant: float
    constant_objective: float
    unit: float
    passes: int


def _solve_each_target(
    problem: Problem, rows: Rows, minimise: Minimiser, method: str, typical_quantile: float
) -> ReferenceSolution:
    """Run `minimise` on each target, and gather the results under the name `method`.

    A target's typical value is the `typical_quantile` of a sample of its rows.
    """
    coordinates = Orthonormal.of(problem)
    if not coordinates.parameters:
        raise InputError("There is nothing to fit: every term is zero, and there is no bias.")
    sample = spaced_sample(rows, problem.moments.rows, lambda x, y: y)
    if not len(sample):  # The spacing has missed every training row, so the mean has to serve.
        sample = problem.moments.y_mean[None]

    solutions = []
    for target in range(rows.targets):
        typical = float(sample[:, target].quantile(typical_quantile, interpolation="lower"))
        unit = _typical_distance(sample[:, target], typical, problem.moments.y_variance[target])
        solutions.append(_solve_target(problem, rows, coordinates, minimise, target, typical, unit))

    coefficients = torch.stack([each.coefficients for each in solutions])  # (k, 1 + p)
    fit = Fit.about(
        centre=problem.centre,
        value_at_centre=coefficients[:, 0],
        weight=coefficients[:, 1:].contiguous(),
    )
    objective = _vector([each.minimum.objective for each in solutions])
    lower_bound = _vector([each.minimum.lower_bound for each in solutions])
    scale = _vector([each.minimum.scale for each in solutions])
    baseline = _vector([each.constant_objective for each in solutions])
    baseline = baseline.where(problem.moments.y_variance > 0, 1)
    condition = condition_number(problem.upper)
    return ReferenceSolution(
        fit=fit,
        method=method,
        condition_number=condition,
        digits=math.nan,
        term_digits=term_digits(problem, condition),
        objective=objective,
        constant=_vector([each.constant for each in solutions]),
        baseline=baseline,
        duality_gap=(objective - lower_bound).clamp(min=0) / baseline,
        scale=scale if problem.loss.has_scale else None,
        unit=_vector([each.unit for each in solutions]),
        passes=max(each.passes for each in solutions),
    )


def _typical_distance(sample: Tensor, typical: float, variance: Tensor) -> float:
    """Return the median nonzero distance from `typical`, which outliers do not move.

    If the sample is constant, return the target's standard deviation, or 1 if that is zero.
    """
    distances = (sample - typical).abs()
    if distances.any():
        return float(distances[distances > 0].median())
    return float(variance.sqrt()) or 1.0


def _solve_target(
    problem: Problem,
    rows: Rows,
    coordinates: Orthonormal,
    minimise: Minimiser,
    target: int,
    typical: float,
    unit: float,
) -> _TargetSolution:
    """Fit the best constant and the whole model to a target that is about `typical` +- `unit`."""
    data = TargetRows.of(problem, rows, target, origin=typical, coordinates=None)
    constant = minimise(data, Start(theta=zeros(1), scale=unit, unit=unit))

    # Without a bias nothing can absorb a shift of the target, so its distance from zero counts.
    origin = typical if problem.bias else 0.0
    unit = max(unit, abs(typical - origin))
    theta, scale = _least_squares_start(problem, target, origin)
    if scale > 3 * unit:  # Outliers have spoilt the least-squares fit.
        theta = torch.zeros_like(theta)
        scale = unit
    start = Start(theta=theta, scale=max(scale, SMALLEST_START_SCALE * unit), unit=unit)
    data = TargetRows.of(problem, rows, target, origin=origin, coordinates=coordinates)
    minimum = minimise(data, start)

    coefficients = coordinates.basis @ minimum.theta * math.sqrt(problem.moments.total_weight)
    coefficients[0] += origin
    return _TargetSolution(
        coefficients=coefficients,
        minimum=minimum,
        constant=float(constant.theta + typical),
        constant_objective=constant.objective,
        unit=unit,
        passes=data.passes,
    )


def _least_squares_start(problem: Problem, target: int, origin: float) -> tuple[Tensor, float]:
    """Return the least-squares parameters theta (m,) and their RMSE, from the moments alone."""
    moments = problem.moments
    cross = problem.factor[:, problem.kept].T @ problem.projected[:, target]
    slopes = cross @ problem.upper_inverse / math.sqrt(moments.total_weight)
    mean_square = moments.y_variance + (moments.y_mean - problem.y_centre).square()
    rmse = math.sqrt(max(0.0, float(mean_square[target] - slopes.square().sum())))
    if not problem.bias:
        return slopes, rmse
    return torch.cat([problem.y_centre[target, None] - origin, slopes]), rmse


def _vector(values: list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
