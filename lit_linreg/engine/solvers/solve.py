"""The entry point of the solvers: the reference solution of any problem, found without SGD."""

from collections.abc import Callable

from torch import Tensor

from lit_linreg.engine.linalg.offload import offloading
from lit_linreg.engine.linalg.rows import Rows
from lit_linreg.engine.solvers.lasso import solve_lasso
from lit_linreg.engine.solvers.least_squares import least_squares
from lit_linreg.engine.solvers.losses import HuberLoss, Loss, QuantileLoss
from lit_linreg.engine.solvers.problem import Fit, Problem, ReferenceSolution
from lit_linreg.engine.solvers.robust.solve import robust_excess, solve_huber, solve_quantile
from lit_linreg.engine.solvers.wide.conjugate_gradients import solve_wide
from lit_linreg.engine.solvers.wide.problem import WideProblem

ROBUST_SOLVERS: dict[type[Loss], Callable[[Problem, Rows], ReferenceSolution]] = {
    HuberLoss: solve_huber,
    QuantileLoss: solve_quantile,
}


def solve_reference(problem: Problem, rows: Rows, counts_digits: bool = True) -> ReferenceSolution:
    """Return the coefficients that minimise the problem's objective, found without SGD.

    For ordinary least squares they solve the normal equation

        X'X w = X'y

    which says that the residual y - X w is orthogonal to every term. `least_squares` explains how
    it is solved without inverting X'X, and handles ridge too.

    The lasso, Huber regression and quantile regression have no closed form, and wide ridge has no
    room for X'X. Their solvers iterate, and then prove how close they came with a duality gap.

    `rows` are the training rows that the problem was built from. The robust losses make several
    passes over them, least squares reads them only to refine its last digits, and the lasso does
    not read them. A caller that has no use for `digits` can save time by turning off
    `counts_digits`. Every rank must call this.
    """
    if isinstance(problem, WideProblem):
        return solve_wide(problem)
    with offloading(rows.ranks):
        if problem.lasso.any():  # `Objective` allows a penalty only with the squared loss.
            return solve_lasso(problem)
        if problem.loss.is_quadratic:
            return least_squares(problem, rows, counts_digits=counts_digits)
        solver = ROBUST_SOLVERS[type(problem.loss)]
        return solver(problem, rows)


def excess(problem: Problem, rows: Rows, analytic: ReferenceSolution, fit: Fit) -> Tensor:
    """Return how far the objective of `fit` lies above that of `analytic`, for each target (k,).

    The squared loss needs only the moments, unless the problem is wide. Otherwise this takes one
    pass over the training `rows`, so every rank must call this.
    """
    if problem.loss.is_quadratic:
        return problem.excess(fit, analytic.fit)
    return robust_excess(problem, rows, analytic, fit)
