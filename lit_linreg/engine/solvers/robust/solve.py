"""The reference solution under Huber's loss or a quantile's, one target at a time."""

import math

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import condition_number
from lit_linreg.engine.linalg.rows import EPSILON, Rows, zeros
from lit_linreg.engine.solvers.least_squares import term_digits
from lit_linreg.engine.solvers.losses import HUBER_THRESHOLD, Loss
from lit_linreg.engine.solvers.problem import Fit, Orthonormal, Problem, ReferenceSolution
from lit_linreg.engine.solvers.robust.huber import solve_huber
from lit_linreg.engine.solvers.robust.passes import OneTarget, Solved, spaced_sample
from lit_linreg.engine.solvers.robust.quantile import solve_quantile
from lit_linreg.errors import InputError

ON_THE_FIT = 1e-11  # of a typical target: a smaller residual is zero
LEAST_START = 1e-7  # of a typical target: the moments tell no smaller residuals from zero


def solve_robust(problem: Problem, rows: Rows) -> ReferenceSolution:
    """Every rank must call this."""
    basis = Orthonormal.of(problem)
    if not basis.parameters:
        raise InputError("There is nothing to fit: every term is zero, and there is no bias.")
    sample = spaced_sample(rows, problem.moments.rows, lambda x, y: y)
    # Any row will do as a typical one, should the spacing have missed all the training rows.
    sample = sample if len(sample) else problem.moments.y_mean[None]
    found = [_solve_target(problem, rows, basis, at, sample[:, at]) for at in range(rows.targets)]
    coefficients, solutions, constants, units, passes = zip(*found, strict=True)

    def each(values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float64)

    table = torch.stack(coefficients)  # (k, 1 + p): the value at the centre, and the weights
    baseline = each([constant.objective for constant in constants])
    baseline = baseline.where(problem.moments.y_variance > 0, 1)
    objective = each([solved.objective for solved in solutions])
    gap = (objective - each([solved.bound for solved in solutions])).clamp(min=0) / baseline
    is_huber, condition = problem.loss.name == "huber", condition_number(problem.upper)
    return ReferenceSolution(
        fit=Fit.about(problem.centre, table[:, 0], table[:, 1:].contiguous()),
        method="newton" if is_huber else "interior point",
        condition_number=condition,
        digits=math.nan,
        term_digits=term_digits(problem, condition),
        objective=objective,
        constant=each([float(constant.theta) for constant in constants]),
        baseline=baseline,
        duality_gap=gap,
        scale=each([solved.scale for solved in solutions]) if is_huber else None,
        unit=each(list(units)),
        passes=max(passes),
    )


def robust_excess(problem: Problem, rows: Rows, analytic: ReferenceSolution, fit: Fit) -> Tensor:
    """One pass. Huber's loss is taken at the reference's scale, which can only overstate it."""
    device, total = rows.ranks.device, rows.zeros(rows.targets)
    scale = (zeros(rows.targets) if analytic.scale is None else analytic.scale).to(device)
    best, loss = analytic.fit, problem.loss
    difference = Fit.about(
        best.centre, fit(best.centre) - best.value_at_centre, fit.weight - best.weight
    )
    best, difference = best.to(device), difference.to(device)
    for block in rows.pieces():
        residual, move = block.y - best(block.x), difference(block.x)
        change = loss.exact(residual - move, scale) - loss.exact(residual, scale)
        # Out there the loss is a straight line, and two huge values of it would cancel.
        is_far = residual.abs() > move.abs() + HUBER_THRESHOLD * scale
        change = torch.where(is_far, -move * loss.slope(residual, scale), change)
        total += block.weighted(change).sum(0)
    return (rows.ranks.sum(total) / problem.moments.total_weight).clamp(min=0)


def negligible_residual(analytic: ReferenceSolution) -> Tensor:
    """For each target, the size below which a residual is only the solver's or rounding's."""
    assert analytic.unit is not None
    return ON_THE_FIT * analytic.unit + 16 * EPSILON * analytic.constant.abs()


def _solve_target(
    problem: Problem, rows: Rows, basis: Orthonormal, target: int, sample: Tensor
) -> tuple[Tensor, Solved, Solved, float, int]:
    """[value at the centre, weights], their solution, the best constant's, the unit and passes."""
    moments, loss = problem.moments, problem.loss
    typical = float(sample.quantile(loss.quantile, interpolation="lower"))
    distances = (sample - typical).abs()
    unit = float(moments.y_variance[target].sqrt()) or 1.0
    if distances.any():  # the median is not moved by outliers, as the variance is
        unit = float(distances[distances > 0].median())

    data = OneTarget.of(problem, rows, target, typical, basis=None)
    constant = _solve(data, loss, zeros(1), unit, unit)
    constant = constant._replace(theta=constant.theta + typical)

    origin = typical if problem.bias else 0.0
    unit = max(unit, abs(typical - origin))
    theta, scale = _least_squares_start(problem, target, origin)
    if scale > 3 * unit:  # outliers have spoilt it
        theta, scale = torch.zeros_like(theta), unit
    data = OneTarget.of(problem, rows, target, origin, basis)
    solved = _solve(data, loss, theta, max(scale, LEAST_START * unit), unit)
    coefficients = basis.basis @ solved.theta * math.sqrt(moments.total_weight)
    coefficients[0] += origin
    return coefficients, solved, constant, unit, data.passes


def _solve(data: OneTarget, loss: Loss, theta: Tensor, scale: float, unit: float) -> Solved:
    if loss.name == "huber":
        return solve_huber(data, theta, 0.5 * scale, unit)
    return solve_quantile(data, loss, theta, scale, unit)


def _least_squares_start(problem: Problem, target: int, origin: float) -> tuple[Tensor, float]:
    """Its parameters and its root mean squared residual, from the moments."""
    moments = problem.moments
    along = problem.factor[:, problem.kept].T @ problem.projected[:, target]
    slopes = along @ problem.upper_inverse / math.sqrt(moments.total_weight)
    total = moments.y_variance + (moments.y_mean - problem.y_centre).square()
    scale = math.sqrt(max(0.0, float(total[target] - slopes.square().sum())))
    if not problem.bias:
        return slopes, scale
    return torch.cat([problem.y_centre[target, None] - origin, slopes]), scale
