"""The reference solution of any objective, and how far another fit falls short of it."""

import math

from torch import Tensor

from lit_linreg.engine.linalg.rows import Rows
from lit_linreg.engine.solvers.lasso import duality_gap, lasso_weights
from lit_linreg.engine.solvers.least_squares import least_squares, term_digits
from lit_linreg.engine.solvers.problem import Fit, Problem, ReferenceSolution
from lit_linreg.engine.solvers.robust.solve import robust_excess, solve_robust


def solve_reference(problem: Problem, rows: Rows) -> ReferenceSolution:
    """Every rank must call this."""
    if problem.loss.name != "mse":
        return solve_robust(problem, rows)
    if problem.lasso.any():
        return _solve_lasso(problem)
    return least_squares(problem, rows)


def excess(problem: Problem, rows: Rows, analytic: ReferenceSolution, fit: Fit) -> Tensor:
    """Each target's objective less the least. A robust loss takes a pass, on every rank."""
    if problem.loss.name == "mse":
        return problem.excess(fit, analytic.fit)
    return robust_excess(problem, rows, analytic, fit)


def _solve_lasso(problem: Problem) -> ReferenceSolution:
    weight = lasso_weights(problem)
    fit = Fit.about(problem.centre, problem.y_centre, weight)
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
