"""The analytic solution, by the cheapest method that keeps the digits."""

import math
from dataclasses import dataclass

import torch

from lit_linreg.linalg.rows import EPSILON, Rows, zeros
from lit_linreg.linalg.triangular import back_solve, condition_number
from lit_linreg.solvers.problem import Fit, Problem
from lit_linreg.solvers.refinement import refine

MOST_UNREFINED_CONDITION = 100  # the Gram matrix then leaves 12 digits


@dataclass(frozen=True)
class Analytic:
    fit: Fit
    method: str  # "cholesky" or "qr", and "+refinement"
    condition_number: float  # of the centred, scaled terms
    digits: float  # about how many digits of the weights survive rounding the data to float64


def least_squares(problem: Problem, rows: Rows) -> Analytic:
    """Solve from the moments. `rows` are read again only to refine."""
    moments, kept = problem.moments, problem.kept
    weight = zeros(rows.targets, rows.terms)
    alphas = problem.ridge.unique(sorted=True).tolist()
    for alpha in reversed(alphas):  # ends on the worst conditioned
        upper, right = problem.reduced(alpha)
        targets = problem.ridge == alpha
        weight[targets[:, None] & kept] = back_solve(upper, right[:, targets]).T.flatten()
    fit = Fit.about(problem.centre, problem.y_centre, weight)
    method, condition = "qr", moments.gram_condition
    if condition is not None:
        method = "cholesky"
    if condition is None or problem.penalised or not problem.bias:
        condition = condition_number(upper)
    if not problem.penalised and (method == "qr" or condition > MOST_UNREFINED_CONDITION):
        fit = refine(problem, rows, upper, fit, condition**2)
        method += "+refinement"
    # A column far from zero has spent some of its digits on its offset.
    offsets = torch.where(kept & (moments.x_spread > 0), problem.centre / moments.x_spread, 0)
    loss = max(condition, float(offsets.abs().max()))
    return Analytic(fit, method, condition, max(0.0, -math.log10(EPSILON * loss)))
