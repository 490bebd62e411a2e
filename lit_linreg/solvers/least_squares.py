"""The analytic solution, by the cheapest method that keeps the digits."""

import math

import torch
from torch import Tensor

from lit_linreg.linalg.rows import EPSILON, Rows, zeros
from lit_linreg.linalg.triangular import back_solve, condition_number
from lit_linreg.solvers.analytic import Analytic
from lit_linreg.solvers.digits import RoundingErrors, rounding_errors
from lit_linreg.solvers.problem import Fit, Problem
from lit_linreg.solvers.refinement import refine

MOST_UNREFINED_CONDITION = 100  # the Gram matrix then leaves 12 digits


def unrefined_fit(problem: Problem) -> Fit:
    """From the moments alone."""
    weight = zeros(len(problem.ridge), len(problem.kept))
    for alpha in problem.ridge.unique().tolist():
        upper, right = problem.reduced(alpha)
        targets = problem.ridge == alpha
        weight[targets[:, None] & problem.kept] = back_solve(upper, right[:, targets]).T.flatten()
    return Fit.about(problem.centre, problem.y_centre, weight)


def least_squares(problem: Problem, rows: Rows) -> Analytic:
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
        or condition > MOST_UNREFINED_CONDITION
        or errors[0][1].need_refinement(_coefficients(fit, kept), moments.rows)
    )
    if refined:
        fit = refine(problem, rows, upper, fit, condition**2)
        method += "+refinement"

    coefficients = _coefficients(fit, kept)
    digits = min(
        each.digits(coefficients[targets], refined, problem.penalised) for targets, each in errors
    )
    return Analytic(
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
