"""The reference solution of a wide problem, by preconditioned conjugate gradients.

Each iteration is one pass over the rows, which multiplies one direction for each target by the
Hessian. The gradient that the iteration keeps can drift by rounding, so it is never trusted for the
certificate: that is computed from the rows again, and the iteration restarts if it falls short.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.rows import EPSILON
from lit_linreg.engine.solvers.problem import STANDARD_ERRORS, Fit, ReferenceSolution
from lit_linreg.engine.solvers.wide.preconditioner import WidePreconditioner, WidePreconditioners
from lit_linreg.engine.solvers.wide.problem import WideProblem

AIMED_GAP = 1e-13
# To judge SGD, the solution's own excess may be at most this share of what SGD is allowed.
JUDGING_SHARE = 0.1
MAX_PASSES = 10_000
# A restart that does not divide the bound by this has met the limit of rounding.
MIN_RESTART_GAIN = 4

# A function from each target's objective (k,) to the excess (k,) at which to stop.
Aim = Callable[[Tensor], Tensor]


def solve_wide(problem: WideProblem, aimed_gap: float = AIMED_GAP) -> ReferenceSolution:
    """Minimise a wide ridge objective, and prove how close it came. Every rank must call this."""
    baseline = problem.baseline

    def enough_to_judge(objective: Tensor) -> Tensor:
        within_noise = STANDARD_ERRORS**2 * objective / problem.moments.rows
        allowed = within_noise.minimum(problem.loss.converged_gap * baseline)
        return JUDGING_SHARE * allowed.where(problem.moments.y_variance > 0, AIMED_GAP)

    def aim(objective: Tensor) -> Tensor:
        return enough_to_judge(objective).minimum(aimed_gap * baseline)

    start = problem.rows.zeros(problem.rows.targets, problem.rows.terms)
    preconditioner = WidePreconditioners(problem).at(float(problem.ridge[0]))
    point = minimise(problem, preconditioner, start, aim)
    return ReferenceSolution(
        fit=point.fit.to(torch.device("cpu")),
        method=preconditioner.method,
        condition_number=math.nan,
        digits=math.nan,
        term_digits=math.nan,
        objective=point.objective,
        constant=problem.moments.y_mean,
        baseline=baseline,
        duality_gap=point.bound / baseline,
        wanted_gap=enough_to_judge(point.objective) / baseline,
        passes=point.passes,
    )


@dataclass(frozen=True)
class Point:
    """Weights, and what the rows say about them.

    Attributes:
        fit: The weights, on the device.
        half_gradient: Half the gradient (k, p) of the objective, on the device.
        objective: Each target's objective (k,).
        bound: The proven bound (k,) on how far that is above its minimum.
        passes: The number of passes over the rows that it took to get here.
    """

    fit: Fit
    half_gradient: Tensor
    objective: Tensor
    bound: Tensor
    passes: int


def minimise(
    problem: WideProblem, preconditioner: WidePreconditioner, start: Tensor, aim: Aim
) -> Point:
    """Iterate from the weights `start` (k, p) until the bound meets the `aim`, or cannot fall."""
    ranks = problem.rows.ranks
    point = _measure(problem, start, passes=1)
    while _on_any_rank(ranks, point.bound > aim(point.objective)) and point.passes < MAX_PASSES:
        weight, passes = _iterate(problem, preconditioner, point, aim)
        earlier = point
        point = _measure(problem, weight, passes=passes + 1)
        is_short = point.bound > aim(point.objective)
        if not _on_any_rank(ranks, is_short & (MIN_RESTART_GAIN * point.bound < earlier.bound)):
            break
    return point


def _measure(problem: WideProblem, weight: Tensor, passes: int) -> Point:
    device = weight.device
    fit = Fit.about(problem.centre.to(device), problem.y_centre.to(device), weight)
    errors = problem.error_sums(fit)
    half_gradient = errors.by_term.addcmul_(weight, problem.term_curvature)
    bound = problem.certified_excess(half_gradient)
    if problem.bias:  # The mean error is zero but for rounding.
        bound += errors.mean.square().cpu()
    return Point(
        fit=fit,
        half_gradient=half_gradient,
        objective=(errors.squared + weight.square() @ problem.term_curvature).cpu(),
        bound=bound,
        passes=passes,
    )


def _iterate(
    problem: WideProblem, preconditioner: WidePreconditioner, point: Point, aim: Aim
) -> tuple[Tensor, int]:
    """Run conjugate gradients from `point`, and return the weights and the passes so far."""
    weight = point.fit.weight.clone()
    gradient = point.half_gradient.clone()
    objective = point.objective.clone()
    passes = point.passes
    direction = preconditioner.apply(gradient)
    slope = row_dots(gradient, direction)
    least_slope = EPSILON**2 * slope[:, 0].cpu()  # Below this, the gradient is all rounding.
    while passes < MAX_PASSES:
        passes += 1
        curved = problem.hessian_times(direction)
        length = safe_ratio(slope, row_dots(direction, curved))
        weight.addcmul_(direction, length, value=-1)
        gradient.addcmul_(curved, length, value=-1)
        objective -= (length * slope)[:, 0].cpu()
        # It stops a little below the aim, so that the gradient from the rows meets that too.
        bound = problem.certified_excess(gradient)
        wanted = aim(objective.maximum(1e-14 * point.objective))
        can_improve = slope[:, 0].cpu() > least_slope
        if not _on_any_rank(problem.rows.ranks, (bound > 0.9 * wanted) & can_improve):
            break
        preconditioned = preconditioner.apply(gradient)
        earlier_slope = slope
        slope = row_dots(gradient, preconditioned)
        direction = preconditioned.addcmul_(direction, safe_ratio(slope, earlier_slope))
    return weight, passes


def row_dots(left: Tensor, right: Tensor) -> Tensor:
    """Return the dot product (k, 1) of each row of `left` (k, p) with the same row of `right`."""
    if len(left) == 1:  # This is several times as fast.
        return left[0].dot(right[0]).reshape(1, 1)
    return (left * right).sum(1, keepdim=True)


def safe_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Return the ratio, or 0 for a target that has nothing left to do, and so divides by 0."""
    return torch.where(denominator > 0, numerator / denominator, 0)


def _on_any_rank(ranks: Ranks, mask: Tensor) -> bool:
    """Return whether any entry is true on any rank, so that all ranks decide alike."""
    return bool(ranks.sum(mask.sum()))
