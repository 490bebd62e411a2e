"""The objective that both solvers minimise, and a candidate answer to it.

The record of a reference solution.

Coordinates in which the training rows are orthonormal.

A row becomes q = [1 / sqrt(sum(weight)), (x - centre) R^-1]. There the inverse of the Gram matrix
is the identity, and bad conditioning does no further harm. Shapes use m parameters: the bias, if
there is one, and the kept terms.
"""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from lit_linreg.engine.linalg.collinearity import Dependencies, find_dependencies, independent_terms
from lit_linreg.engine.linalg.decompositions import inverse, norms, qr_r
from lit_linreg.engine.linalg.moments import Moments
from lit_linreg.engine.linalg.rows import zeros
from lit_linreg.engine.solvers.losses import Loss
from lit_linreg.engine.solvers.orthonormal import Orthonormal as Orthonormal  # SHIM: moved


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
class PenaltyPath:
    """A search for the best alpha. The curves are the first target's."""

    alphas: Tensor  # (a,) rising
    scores: Tensor  # (a,) the error that each alpha is expected to have on new rows
    weights: Tensor  # (a, p)
    criterion: str
    at_edge: Tensor  # (2, k) whether each target's choice is its smallest alpha, or its largest


@dataclass(frozen=True)
class Problem:
    """An `Objective` on some rows, with its alphas settled for each target.

    What is worked out here from the moments is for the squared loss. The others need the rows.
    """

    moments: Moments
    bias: bool
    centre: Tensor  # (p,) the means, or zero without a bias
    y_centre: Tensor  # (k,) likewise
    factor: Tensor  # (m, p) of x - centre
    projected: Tensor  # (m, k) of y - y_centre
    kept: Tensor  # (p,) false for an aliased term, whose weight is 0
    ridge: Tensor  # (k,)
    lasso: Tensor  # (k,)
    penalty: Tensor  # (p,) what each weight is multiplied by, in either penalty
    loss: Loss
    path: PenaltyPath | None = field(default=None, repr=False)
    standardized: bool = False  # whether `penalty` is the terms' spread

    @property
    def penalised(self) -> bool:
        return bool(self.ridge.any() or self.lasso.any())

    @property
    def baseline(self) -> Tensor:
        """The objective of predicting the mean, which gaps are a share of; 1 where it is 0."""
        return torch.where(self.moments.y_variance > 0, self.moments.y_variance, 1)

    @property
    def curvature(self) -> Tensor:
        """The ridge penalty is sum(curvature * w^2), shaped (k, p)."""
        return self.ridge[:, None] * self.penalty.square() / self.moments.total_weight

    @property
    def threshold(self) -> Tensor:
        """The lasso penalty is 2 * sum(threshold * |w|), shaped (k, p)."""
        return self.lasso.outer(self.penalty)

    @cached_property
    def gram(self) -> Tensor:
        """X'X / sum(weight), about the centre, (p, p)."""
        covariance, mean = self.moments.x_covariance, self.moments.x_mean
        return covariance if self.bias else covariance.addr(mean, mean)

    @cached_property
    def dependencies(self) -> Dependencies:
        """Those of the training rows. A penalty keeps the aliased terms, but they are listed.

        With a penalty and more terms than rows only constants are: the rest are its purpose.
        """
        moments, factor, kept = self.moments, self.factor, self.kept
        if self.penalised and len(kept) + self.bias + moments.absorbed > moments.rows:
            kept = norms(factor) > 0
        elif self.penalised:
            kept = independent(moments, factor, self.bias)
        return find_dependencies(factor, kept, moments.x_length, moments.factor_error)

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
        penalty = self._ridge_penalty(fit.weight) + 2 * (self.threshold * fit.weight.abs()).sum(1)
        return errors / self.moments.total_weight + shifted + penalty

    def excess(self, fit: Fit, best: Fit) -> Tensor:
        """Each target's objective less the least, as a quadratic form, so that nothing cancels."""
        change = fit.weight - best.weight
        slopes = (self.factor @ change.T).square().sum(0) / self.moments.total_weight
        shifted = (fit(self.centre) - best.value_at_centre).square()
        excess = slopes + shifted + self._ridge_penalty(change)
        if not self.lasso.any():
            return excess
        # Where a weight is zero at the best, the squared error still pulls on it.
        misfit = self.projected - self.factor @ best.weight.T
        pull = misfit.T @ self.factor / self.moments.total_weight
        pull = pull.clamp(-self.threshold, self.threshold)
        pull = torch.where(best.weight == 0, pull, self.threshold * best.weight.sign())
        return excess + 2 * (self.threshold * fit.weight.abs() - pull * fit.weight).sum(1)

    def gap(self, fit: Fit, best: Fit) -> float:
        """The worst target's excess, as a share of the objective of predicting the mean."""
        return float((self.excess(fit, best) / self.baseline).max())

    def coefficient_gap(self, fit: Fit, best: Fit) -> float:
        change = (fit.weight - best.weight) * self.moments.x_spread
        return float((change / self.baseline.sqrt()[:, None]).abs().max())

    def _ridge_penalty(self, weight: Tensor) -> Tensor:
        return (self.curvature * weight.square()).sum(1)


def independent(moments: Moments, factor: Tensor, bias: bool) -> Tensor:
    """A mask (p,) of the terms that are not aliased."""
    if bias and moments.gram_condition is not None:  # so well conditioned that Cholesky served
        return moments.x_spread > 0
    return independent_terms(factor, moments.x_length, moments.factor_error)


@dataclass(frozen=True)
class ReferenceSolution:
    fit: Fit
    method: str
    condition_number: float  # of the centred, scaled terms; NaN for a lasso, which allows any
    digits: float  # how many digits of the worst coefficient can be relied on; NaN if iterated
    term_digits: float  # how many the terms' collinearity and offsets leave, whatever the target
    objective: Tensor  # (k,) the least
    constant: Tensor  # (k,) the best constant prediction under the same loss
    baseline: Tensor  # (k,) its objective, which gaps are a share of; 1 where that is 0
    duality_gap: Tensor | None = None  # (k,) a proven bound on its own gap, if it was iterated
    scale: Tensor | None = None  # (k,) Huber's
    unit: Tensor | None = None  # (k,) a typical target's distance from the rest, for a robust loss
    passes: int | None = None  # over the rows, by the slowest target of a robust loss
