"""The objective that both solvers minimise, and a candidate answer to it."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from lit_linreg.errors import InputError
from lit_linreg.linalg.aliasing import Dependencies, find_dependencies, independent_terms
from lit_linreg.linalg.moments import Moments, measure_moments
from lit_linreg.linalg.rows import Rows, zeros
from lit_linreg.linalg.triangular import inverse, norms, qr_r
from lit_linreg.solvers.ridge import RidgePath, ridge_path

Ridge = float | Literal["auto"]


@dataclass(frozen=True)
class Fit:
    """A linear function, held about a centre so that large offsets cost no digits."""

    weight: Tensor  # (k, p), as in nn.Linear
    bias: Tensor  # (k,) the prediction at x = 0
    centre: Tensor  # (p,)
    value_at_centre: Tensor  # (k,) the prediction at the centre

    @classmethod
    def about(cls, centre: Tensor, value_at_centre: Tensor, weight: Tensor) -> "Fit":
        return cls(weight, value_at_centre - weight @ centre, centre, value_at_centre)

    @property
    def height(self) -> Tensor:
        """The released name of `value_at_centre`."""
        return self.value_at_centre

    def __call__(self, x: Tensor) -> Tensor:
        return (x - self.centre) @ self.weight.T + self.value_at_centre

    def to(self, device: torch.device) -> "Fit":
        return Fit(*(part.to(device) for part in vars(self).values()))


@dataclass(frozen=True)
class Problem:
    """For each target: (sum(weight * residual^2) + ridge * |penalty * w|^2) / sum(weight)."""

    moments: Moments
    bias: bool
    centre: Tensor  # (p,) the means, or zero without a bias
    y_centre: Tensor  # (k,) likewise
    factor: Tensor  # (m, p) of x - centre
    projected: Tensor  # (m, k) of y - y_centre
    kept: Tensor  # (p,) false for an aliased term, whose weight is 0
    ridge: Tensor  # (k,)
    penalty: Tensor  # (p,)
    path: RidgePath | None = field(default=None, repr=False)

    @property
    def penalised(self) -> bool:
        return bool(self.ridge.any())

    @property
    def baseline(self) -> Tensor:
        """The objective of predicting the mean, which gaps are a share of; 1 where it is 0."""
        return torch.where(self.moments.y_variance > 0, self.moments.y_variance, 1)

    @property
    def curvature(self) -> Tensor:
        """The penalty is sum(curvature * w^2), shaped (k, p)."""
        return self.ridge[:, None] * self.penalty.square() / self.moments.total_weight

    @cached_property
    def dependencies(self) -> Dependencies:
        """Those of the training rows. A penalty keeps the aliased terms, but they are listed.

        With a penalty and more terms than rows only constants are: the rest are its purpose.
        """
        moments, factor, independent = self.moments, self.factor, self.kept
        if self.penalised and len(independent) + self.bias > moments.rows:
            independent = norms(factor) > 0
        elif self.penalised:
            independent = _independent(moments, factor, self.bias)
        return find_dependencies(factor, independent, moments.x_length, moments.factor_error)

    @cached_property
    def upper(self) -> Tensor:
        """R (r, r) of the kept terms, with no penalty."""
        return self.reduced(0)[0]

    @cached_property
    def upper_inverse(self) -> Tensor:
        return inverse(self.upper)

    def reduced(self, ridge: float) -> tuple[Tensor, Tensor]:
        """R (r, r) and z (r, k) on the kept terms, such that R w = z at the minimum."""
        factor = self.factor[:, self.kept]
        rank = factor.shape[1]
        if not ridge and not factor.tril(-1).any():
            return factor[:rank], self.projected[:rank]
        stack = torch.cat([factor, self.projected], dim=1)
        if ridge:  # ridge is least squares with a further row for each term
            below = zeros(rank, stack.shape[1])
            below.diagonal().copy_(ridge**0.5 * self.penalty)
            # Householder QR is accurate with rows of any size if the heavy ones come first.
            heavy = bool((below.diagonal() > norms(factor)).all())
            stack = torch.cat([below, stack] if heavy else [stack, below])
        upper = qr_r(stack)
        return upper[:rank, :rank], upper[:rank, rank:]

    def objective(self, fit: Fit) -> Tensor:
        """The objective of the analytic fit or any other, from the moments alone, (k,)."""
        misfit = self.factor @ fit.weight.T - self.projected
        errors = misfit.square().sum(0) + self.moments.residual_ss
        shifted = (fit(self.centre) - self.y_centre).square()
        return errors / self.moments.total_weight + shifted + self._penalty(fit.weight)

    def excess(self, fit: Fit, best: Fit) -> Tensor:
        """Each target's objective less the least, as a quadratic form, so that nothing cancels."""
        change = fit.weight - best.weight
        slopes = (self.factor @ change.T).square().sum(0) / self.moments.total_weight
        return slopes + self._penalty(change) + (fit(self.centre) - best.value_at_centre).square()

    def gap(self, fit: Fit, best: Fit) -> float:
        """The worst target's excess, as a share of the objective of predicting the mean."""
        return float((self.excess(fit, best) / self.baseline).max())

    def coefficient_gap(self, fit: Fit, best: Fit) -> float:
        change = (fit.weight - best.weight) * self.moments.x_spread
        return float((change / self.baseline.sqrt()[:, None]).abs().max())

    def _penalty(self, weight: Tensor) -> Tensor:
        return (self.curvature * weight.square()).sum(1)


def build_problem(
    moments: Moments,
    bias: bool = True,
    ridge: Ridge = 0.0,
    standardize_penalty: bool = False,
    val: Rows | None = None,
) -> Problem:
    """Settle which terms take part and, for `ridge="auto"`, each target's alpha."""
    factor, projected, spread = moments.factor, moments.projected, moments.x_spread
    centre, y_centre, root = moments.x_mean, moments.y_mean, moments.total_weight**0.5
    if not bias:  # X'X = centred X'X + sum(weight) * mean mean'
        factor = torch.cat([root * centre[None], factor])
        projected = torch.cat([root * y_centre[None], projected])
        centre, y_centre = torch.zeros_like(centre), torch.zeros_like(y_centre)
    if ridge:
        kept = torch.ones_like(spread, dtype=torch.bool)
    else:
        kept = _independent(moments, factor, bias)
    penalty = torch.where((spread > 0) & standardize_penalty, spread, 1)
    alpha = torch.full_like(y_centre, 0 if ridge == "auto" else ridge)
    problem = Problem(moments, bias, centre, y_centre, factor, projected, kept, alpha, penalty)
    if ridge != "auto":
        return problem
    path = trace_ridge(problem, None if val is None else measure_moments(val))
    return replace(problem, ridge=path.alphas[path.scores.argmin(0)], path=path)


def _independent(moments: Moments, factor: Tensor, bias: bool) -> Tensor:
    if bias and moments.gram_condition is not None:  # so well conditioned that Cholesky served
        return moments.x_spread > 0
    return independent_terms(factor, moments.x_length, moments.factor_error)


def trace_ridge(problem: Problem, val: Moments | None = None) -> RidgePath:
    return ridge_path(
        problem.factor, problem.projected, problem.penalty, problem.moments, problem.bias, val
    )


def check_ridge(ridge: Ridge) -> None:
    if ridge != "auto" and (isinstance(ridge, str) or not 0 <= ridge < math.inf):
        raise InputError(f"--model.ridge must be 'auto' or a number from 0 up, not {ridge!r}.")
