"""The analytic solution of least squares and ridge regression."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import (
    back_solve,
    condition_from_gram,
    condition_number,
)
from lit_linreg.engine.linalg.kernel import KernelRidge
from lit_linreg.engine.linalg.rows import Rows, zeros
from lit_linreg.engine.solvers.error_bounds import (
    FEW_DIGITS,
    Sensitivity,
    rounding_errors,
    term_digits,
)
from lit_linreg.engine.solvers.problem import Fit, Problem, ReferenceSolution, TriangularForm
from lit_linreg.engine.solvers.refinement import refine

# Up to this condition number, going through the Gram matrix leaves 12 digits without refinement.
MAX_UNREFINED_CONDITION = 100


def least_squares(problem: Problem, rows: Rows, counts_digits: bool = True) -> ReferenceSolution:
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

    Ridge with fewer rows than terms replaces steps 1 and 2 by the far smaller kernel form,
    w = X'(XX' + ridge I)^-1 y, unless the penalty is so weak that this would lose digits.

    The result also says how many digits can be trusted. That can take longer than solving. So
    without `counts_digits`, `digits` may be NaN, and so may a condition number that is sure to draw
    no warning. Every rank must call this.
    """
    moments = problem.moments
    weight = zeros(rows.targets, rows.terms)
    is_always_refined = moments.small or moments.gram_condition is None
    errors = []  # For each alpha, this gets a mask of its targets, and their rounding errors.
    for alpha in reversed(problem.ridge.unique(sorted=True).tolist()):
        system = _solve_system(problem, alpha)
        system.write_into(weight)
        if counts_digits or not (problem.penalised or is_always_refined):
            bounds = rounding_errors(problem, system.sensitivity(), system.weight, system.targets)
            errors.append((system.targets, bounds))
    fit = Fit.about(centre=problem.centre, value_at_centre=problem.y_centre, weight=weight)

    # The smallest alpha came last, and its system is the worst conditioned.
    is_harmless = term_digits(problem, system.condition_bound) >= FEW_DIGITS
    condition = math.nan if is_harmless and not counts_digits else system.condition_number()
    method = system.method

    # Without a penalty there is only one alpha, so `bounds` covers every target.
    needs_refinement = not problem.penalised and (
        is_always_refined
        or condition > MAX_UNREFINED_CONDITION
        or bounds.need_refinement(_coefficients(fit, problem.kept), moments.rows)
    )
    if needs_refinement:
        assert isinstance(system, _TriangularSystem)  # The kernel form needs a penalty.
        fit = refine(problem, rows, upper=system.form.upper, fit=fit, amplification=condition**2)
        method += "+refinement"

    coefficients = _coefficients(fit, problem.kept)
    digits = [
        bounds.digits(coefficients[targets], refined=needs_refinement, penalised=problem.penalised)
        for targets, bounds in errors
    ]
    digits_of_terms = math.nan if math.isnan(condition) else term_digits(problem, condition)
    return ReferenceSolution(
        fit=fit,
        method=method,
        condition_number=condition,
        digits=min(*digits, digits_of_terms) if digits else math.nan,
        term_digits=digits_of_terms,
        objective=problem.objective(fit),
        constant=moments.y_mean,
        baseline=problem.baseline,
    )


def unrefined_fit(problem: Problem) -> Fit:
    """Solve least squares or ridge from the moments alone, with no refinement or error bounds."""
    weight = zeros(len(problem.ridge), len(problem.kept))
    for alpha in problem.ridge.unique().tolist():
        _solve_system(problem, alpha).write_into(weight)
    return Fit.about(centre=problem.centre, value_at_centre=problem.y_centre, weight=weight)


@dataclass(frozen=True)
class _SolvedSystem(ABC):
    """The solution of the normal equation for the t targets that share one ridge strength."""

    problem: Problem
    targets: Tensor  # (k,) mask
    weight: Tensor  # (t, r)

    def write_into(self, all_weights: Tensor) -> None:
        """Copy the solution to its targets' rows and the kept columns of `all_weights` (k, p)."""
        all_weights[self.targets[:, None] & self.problem.kept] = self.weight.flatten()

    @property
    @abstractmethod
    def method(self) -> str:
        """The name of the method that solved it."""

    @property
    def condition_bound(self) -> float:
        """An upper bound on `condition_number` that costs nothing."""
        return math.inf

    @abstractmethod
    def condition_number(self) -> float:
        """Return the condition number of the terms with the ridge, each scaled to length 1."""

    @abstractmethod
    def sensitivity(self) -> Sensitivity:
        """Return how the solution responds to rounding errors."""


@dataclass(frozen=True)
class _TriangularSystem(_SolvedSystem):
    """A solution of R w = z by back substitution."""

    form: TriangularForm

    @property
    def method(self) -> str:
        return "qr" if self.problem.moments.gram_condition is None else "cholesky"

    def condition_number(self) -> float:
        problem = self.problem
        if problem.moments.gram_condition is None or problem.penalised or not problem.bias:
            return condition_number(self.form.upper)
        return problem.moments.gram_condition

    def sensitivity(self) -> Sensitivity:
        return Sensitivity.from_factor(self.problem.centre[self.problem.kept], self.form)


@dataclass(frozen=True)
class _KernelSystem(_SolvedSystem):
    """A solution in the kernel form. In `ridge`, each term is divided by its `Problem.penalty`."""

    ridge: KernelRidge

    @property
    def method(self) -> str:
        return "kernel"

    @property
    def condition_bound(self) -> float:
        # The scaled Gram matrix has the trace p, and no eigenvalue below 1 / loss.
        return math.sqrt(len(self.problem.kept) * self.ridge.loss)

    def condition_number(self) -> float:
        lengths = self.ridge.lengths
        return condition_from_gram(
            times=lambda vectors: (self.ridge.times(vectors.T / lengths) / lengths).T,
            solve=lambda vectors: (self.ridge.solve(vectors.T * lengths) * lengths).T,
            width=len(lengths),
        )

    def sensitivity(self) -> Sensitivity:
        penalty = self.problem.penalty
        return Sensitivity.from_inverse(
            self.problem.centre,
            gram_inverse=self.ridge.inverse().div_(penalty).div_(penalty[:, None]),
            lengths=self.ridge.lengths * penalty,
        )


def _solve_system(problem: Problem, alpha: float) -> _SolvedSystem:
    targets = problem.ridge == alpha
    ridge = problem.kernel.with_ridge(alpha) if alpha and problem.kernel is not None else None
    if ridge is not None:
        weight = ridge.weights(problem.projected[:, targets].T) / problem.penalty
        return _KernelSystem(problem=problem, targets=targets, weight=weight, ridge=ridge)
    form = problem.reduced(alpha)
    weight = back_solve(form.upper, form.right[:, targets]).T
    return _TriangularSystem(problem=problem, targets=targets, weight=weight, form=form)


def _coefficients(fit: Fit, kept: Tensor) -> Tensor:
    """Return the bias and the weights of the kept terms side by side, shaped (k, 1 + r)."""
    return torch.column_stack([fit.bias, fit.weight[:, kept]])
