"""The analytic solution of least squares and ridge regression."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import back_solve, condition_number
from lit_linreg.engine.linalg.rows import Rows, zeros
from lit_linreg.engine.solvers.error_bounds import rounding_errors, term_digits
from lit_linreg.engine.solvers.problem import Fit, Problem, ReferenceSolution
from lit_linreg.engine.solvers.refinement import refine

# Up to this condition number, going through the Gram matrix leaves 12 digits without refinement.
MAX_UNREFINED_CONDITION = 100


def least_squares(problem: Problem, rows: Rows) -> ReferenceSolution:
    """Minimise |X w - y|^2 + ridge * |s w|^2 over the weights w, for each target y.

    X (n, p) and y (n,) are the training rows, centred if there is a bias, and s is the scaling of
    the penalty. Setting the gradient to zero gives the normal equation, here without ridge:

        X'X w = X'y

    Textbooks write its solution as w = (X'X)^-1 X'y. Computing that inverse would be slow and
    would lose digits, so the equation is solved in these steps instead:

    1. Factor X'X = R'R, where R is upper triangular, and find z with R'z = X'y. `measure_moments`
       has already done this, by Cholesky if the data is large and well conditioned, and otherwise
       by the decomposition X = QR, which does not need X'X. Ridge adds one row for each term.
    2. The equation has become R w = z. Solve it by back substitution, from the last weight up.
    3. Choose the bias so that the fit passes through the means of x and y.
    4. If there is no penalty, and the data is small or rounding may have cost digits, recover the
       last digits by iterative refinement. Only this step reads `rows`.

    The result also says how many digits can be trusted. Every rank must call this.
    """
    moments = problem.moments
    weight = zeros(rows.targets, rows.terms)
    errors = []  # For each alpha, this gets a mask of its targets, and their rounding errors.
    for alpha in reversed(problem.ridge.unique(sorted=True).tolist()):
        system = _solve_triangular_system(problem, alpha)
        system.write_into(weight, problem.kept)
        bounds = rounding_errors(problem, system.upper, system.weight, system.targets)
        errors.append((system.targets, bounds))
    upper = system.upper  # The smallest alpha came last, and its system is the worst conditioned.
    fit = Fit.about(centre=problem.centre, value_at_centre=problem.y_centre, weight=weight)

    condition = moments.gram_condition
    method = "qr" if condition is None else "cholesky"
    if condition is None or problem.penalised or not problem.bias:
        condition = condition_number(upper)

    # Without a penalty there is only one alpha, so `bounds` covers every target.
    needs_refinement = not problem.penalised and (
        method == "qr"
        or condition > MAX_UNREFINED_CONDITION
        or bounds.need_refinement(_coefficients(fit, problem.kept), moments.rows)
    )
    if needs_refinement:
        fit = refine(problem, rows, upper=upper, fit=fit, amplification=condition**2)
        method += "+refinement"

    coefficients = _coefficients(fit, problem.kept)
    digits = min(
        bounds.digits(coefficients[targets], refined=needs_refinement, penalised=problem.penalised)
        for targets, bounds in errors
    )
    digits_of_terms = term_digits(problem, condition)
    return ReferenceSolution(
        fit=fit,
        method=method,
        condition_number=condition,
        digits=min(digits, digits_of_terms),
        term_digits=digits_of_terms,
        objective=problem.objective(fit),
        constant=moments.y_mean,
        baseline=problem.baseline,
    )


def unrefined_fit(problem: Problem) -> Fit:
    """Solve least squares or ridge from the moments alone, with no refinement or error bounds."""
    weight = zeros(len(problem.ridge), len(problem.kept))
    for alpha in problem.ridge.unique().tolist():
        _solve_triangular_system(problem, alpha).write_into(weight, problem.kept)
    return Fit.about(centre=problem.centre, value_at_centre=problem.y_centre, weight=weight)


@dataclass(frozen=True)
class _SolvedSystem:
    """The solution of R w = z for the t targets that share one ridge strength."""

    targets: Tensor  # (k,) mask
    upper: Tensor  # (r, r)
    weight: Tensor  # (t, r)

    def write_into(self, all_weights: Tensor, kept: Tensor) -> None:
        """Copy the solution to its targets' rows and the kept columns of `all_weights` (k, p)."""
        all_weights[self.targets[:, None] & kept] = self.weight.flatten()


def _solve_triangular_system(problem: Problem, alpha: float) -> _SolvedSystem:
    targets = problem.ridge == alpha
    upper, right = problem.reduced(alpha)
    weight = back_solve(upper, right[:, targets]).T
    return _SolvedSystem(targets=targets, upper=upper, weight=weight)


def _coefficients(fit: Fit, kept: Tensor) -> Tensor:
    """Return the bias and the weights of the kept terms side by side, shaped (k, 1 + r)."""
    return torch.column_stack([fit.bias, fit.weight[:, kept]])
