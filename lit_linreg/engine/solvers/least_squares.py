"""The analytic solution, by the cheapest method that keeps the digits.

Iterative refinement: the last digits of a least-squares solution.
"""

import math

import torch
from torch import Tensor

from lit_linreg.engine.linalg.compensated import Pair, add, power_of_two, product, two_sum
from lit_linreg.engine.linalg.decompositions import back_solve, condition_number, forward_solve
from lit_linreg.engine.linalg.rows import EPSILON, Rows, zeros
from lit_linreg.engine.solvers.error_bounds import RoundingErrors, rounding_errors
from lit_linreg.engine.solvers.problem import Fit, Problem, ReferenceSolution

MAX_STEPS = 4


def refine(problem: Problem, rows: Rows, upper: Tensor, fit: Fit, amplification: float) -> Fit:
    """Correct `fit` by R'R step = X' residual, with the right side summed to 28 digits.

    Each step is one pass. It leaves `amplification` * epsilon of the error, so a step that is
    this much smaller than every coefficient is the last one needed.
    """
    moments, kept = problem.moments, problem.kept
    size = moments.x_spread.hypot(moments.x_mean - problem.centre)
    scale = power_of_two(torch.cat([size.new_ones(1), size]))[:, None]  # (1 + p, 1)
    start = torch.cat([fit.value_at_centre[None], fit.weight.T])  # (1 + p, k)
    solution = (start, torch.zeros_like(start))
    for _ in range(MAX_STEPS):
        gradient = _gradient(rows, problem.centre, scale, solution)
        step = torch.zeros_like(start)
        step[0] = problem.bias * gradient[0] / moments.total_weight
        step[1:][kept] = back_solve(upper, forward_solve(upper, gradient[1:][kept]))
        solution = add(solution, (step, torch.zeros_like(step)))
        if (10 * amplification * step.abs() <= solution[0].abs()).all():
            break
    origin = torch.cat([size.new_ones(1), -problem.centre])[None]  # x = 0, as a row of the design
    bias = _predict((origin / scale.T, 0 * origin), (solution[0] * scale, solution[1] * scale))
    return Fit(solution[0][1:].T.contiguous(), bias[0][0], problem.centre, solution[0][0])


def _predict(design: Pair, solution: Pair) -> Pair:
    high, low = product(design[0], solution[0])
    return two_sum(high, low + design[0] @ solution[1] + design[1] @ solution[0])


def _gradient(rows: Rows, centre: Tensor, scale: Tensor, solution: Pair) -> Tensor:
    """[1, x - centre]' (weight * residual), shaped (1 + p, k)."""
    device = rows.ranks.device
    shift, units = torch.cat([zeros(1), -centre]).to(device), scale.T.to(device)
    negated = ((-solution[0] * scale).to(device), (-solution[1] * scale).to(device))
    total = (torch.zeros_like(negated[0]), torch.zeros_like(negated[0]))
    for block in rows.pieces():
        high, low = two_sum(torch.nn.functional.pad(block.x, (1, 0), value=1), shift)
        design = (high.div_(units), low.div_(units))
        residual = add(_predict(design, negated), (block.y, torch.zeros_like(block.y)))
        weighted = (block.weighted(residual[0]), block.weighted(residual[1]))
        total = add(total, _predict((design[0].T, design[1].T), weighted))
    # The ranks' parts cancel one another, so a plain all-reduce would lose the low digits.
    merged = (torch.zeros_like(solution[0]), torch.zeros_like(solution[0]))
    for part in rows.ranks.collect((total[0].cpu(), total[1].cpu())):
        merged = add(merged, part)
    return merged[0] * scale


MAX_UNREFINED_CONDITION = 100  # the Gram matrix then leaves 12 digits


def unrefined_fit(problem: Problem) -> Fit:
    """From the moments alone."""
    weight = zeros(len(problem.ridge), len(problem.kept))
    for alpha in problem.ridge.unique().tolist():
        upper, right = problem.reduced(alpha)
        targets = problem.ridge == alpha
        weight[targets[:, None] & problem.kept] = back_solve(upper, right[:, targets]).T.flatten()
    return Fit.about(problem.centre, problem.y_centre, weight)


def least_squares(problem: Problem, rows: Rows) -> ReferenceSolution:
    """Solve from the moments. `rows` are read again only to refine."""
    moments, kept = problem.moments, problem.kept
    weight = zeros(rows.targets, rows.terms)
    errors: list[tuple[Tensor, RoundingErrors]] = []  # for the targets of each alpha
    alphas = problem.ridge.unique(sorted=True).tolist()
    for alpha in reversed(alphas):  # ends on the worst conditioned
        upper, right = problem.reduced(alpha)
        targets = problem.ridge == alpha
        solved = back_solve(upper, right[:, targets]).T
        weight[targets[:, None] & kept] = solved.flatten()
        errors.append((targets, rounding_errors(problem, upper, solved, targets)))
    fit = Fit.about(problem.centre, problem.y_centre, weight)

    condition = moments.gram_condition
    method = "qr" if condition is None else "cholesky"
    if condition is None or problem.penalised or not problem.bias:
        condition = condition_number(upper)
    refined = not problem.penalised and (
        method == "qr"
        or condition > MAX_UNREFINED_CONDITION
        or errors[0][1].need_refinement(_coefficients(fit, kept), moments.rows)
    )
    if refined:
        fit = refine(problem, rows, upper, fit, condition**2)
        method += "+refinement"

    coefficients = _coefficients(fit, kept)
    digits = min(
        each.digits(coefficients[targets], refined, problem.penalised) for targets, each in errors
    )
    return ReferenceSolution(
        fit=fit,
        method=method,
        condition_number=condition,
        digits=min(digits, term_digits(problem, condition)),
        term_digits=term_digits(problem, condition),
        objective=problem.objective(fit),
        constant=moments.y_mean,
        baseline=problem.baseline,
    )


def term_digits(problem: Problem, condition: float) -> float:
    """A column far from zero has spent some of its digits on its offset."""
    spread = problem.moments.x_spread
    offsets = torch.where(problem.kept & (spread > 0), problem.centre / spread, 0)
    return max(0.0, -math.log10(EPSILON * max(condition, float(offsets.abs().max()))))


def _coefficients(fit: Fit, kept: Tensor) -> Tensor:
    return torch.column_stack([fit.bias, fit.weight[:, kept]])
