"""`WideProblem`: ridge regression that is posed on the rows themselves, and not on their moments.

With X the terms less their centre, y the targets less theirs, and W the sum of the row weights,
each target's weights w minimise

    (|X w - y|^2 + ridge * |penalty * w|^2) / W

Half of its Hessian is H = X'X / W + diag(curvature). X is centred implicitly, as X v - centre . v,
so that sparse rows stay sparse.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lit_linreg.engine.linalg.column_moments import ColumnMoments
from lit_linreg.engine.linalg.products import times, transposed_times
from lit_linreg.engine.linalg.rows import Rows
from lit_linreg.engine.solvers.problem import Fit, Problem

# A term is *steep* if its mean square is this many times the ridge's curvature, like a timestamp.
# The certificate treats the steepest few exactly, as far as their rows of H fit in 128 MB.
STEEP_RATIO = 1e12
MAX_STEEP_TERMS = 64
MAX_STEEP_ENTRIES = 2**24


class ErrorSums(NamedTuple):
    """The weighted means, over the rows, that a fit's errors (prediction less target) give.

    Attributes:
        by_term: The mean (k, p) of the error times each centred term.
        mean: The mean error (k,).
        squared: The mean squared error (k,).
    """

    by_term: Tensor
    mean: Tensor
    squared: Tensor


class _SteepTerms(NamedTuple):
    """The `indices` (s,) of the steep terms, their `rows` (s, p) of H, and their inverse block."""

    indices: Tensor
    rows: Tensor
    inverse: Tensor


@dataclass(frozen=True, kw_only=True)
class WideProblem(Problem):
    """A ridge `Problem` whose `factor` is empty. Its methods read `rows`, so every rank calls them.

    Every target has the same `ridge`, which is above 0, and every term is kept.
    """

    moments: ColumnMoments
    rows: Rows = field(repr=False)

    def objective(self, fit: Fit) -> Tensor:
        squared_errors = self.mean_squares(fit, with_targets=True)
        return squared_errors + self._ridge_penalty(fit.weight)

    def excess(self, fit: Fit, best: Fit) -> Tensor:
        change = Fit.about(
            centre=self.centre,
            value_at_centre=fit(self.centre) - best(self.centre),
            weight=fit.weight - best.weight,
        )
        return self.mean_squares(change, with_targets=False) + self._ridge_penalty(change.weight)

    def mean_squares(self, fit: Fit, with_targets: bool) -> Tensor:
        """Return the mean square (k,) of the fit's errors, or of its predictions, in one pass."""
        return squared_sums(self.rows, fit, with_targets) / self.moments.total_weight

    def error_sums(self, fit: Fit) -> ErrorSums:
        """Return the means from which the gradient at `fit` follows, on the device, in one pass.

        The terms are centred on the fit's own centre.
        """
        fit = fit.to(self.rows.ranks.device)
        return self._sum_errors(fit.weight, fit.bias, fit.centre, with_targets=True)

    def gram_times(self, vectors: Tensor) -> Tensor:
        """Return vectors @ X'X / W for `vectors` (any, p) on the device, in one pass."""
        centre = self._centre_on_device
        return self._sum_errors(vectors, -(vectors @ centre), centre, with_targets=False).by_term

    def hessian_times(self, vectors: Tensor) -> Tensor:
        """Return vectors @ H for `vectors` (any, p) on the device, in one pass."""
        return self.gram_times(vectors).addcmul_(vectors, self.term_curvature)

    def certified_excess(self, half_gradient: Tensor) -> Tensor:
        """Return a proven bound (k,) on the excess, given half the gradient (k, p) by the weights.

        The excess is g' H^-1 g, and H is at least its ridge part. The bound is also the duality gap
        between the weights and the dual point that their residuals give.

        Along a steep term that bound is so loose that a weight's last digit would spoil it. So a
        Newton step v is first taken in those terms, which leaves the gradient r = g - H v. For any
        v, the excess is v . (g + r) + r' H^-1 r, and only the last part needs the bound.
        """
        gradient = half_gradient.to(self.rows.ranks.device)
        steep = self._steep_terms
        if steep is None:
            return (gradient.square() @ self._inverse_curvature).cpu()
        step = gradient[:, steep.indices] @ steep.inverse
        rest = gradient - step @ steep.rows
        gained = (step * (gradient[:, steep.indices] + rest[:, steep.indices])).sum(1)
        return (gained + rest.square() @ self._inverse_curvature).cpu()

    @cached_property
    def term_curvature(self) -> Tensor:
        """The `curvature` (p,) that all the targets share, on the device."""
        curvature = float(self.ridge[0]) * self.penalty.square() / self.moments.total_weight
        return curvature.to(self.rows.ranks.device)

    @cached_property
    def mean_square(self) -> Tensor:
        """The diagonal (p,) of X'X / W. It is zero for a term that the bias accounts for."""
        return self.moments.x_spread.square() + (self.moments.x_mean - self.centre).square()

    @cached_property
    def _inverse_curvature(self) -> Tensor:
        return self.term_curvature.reciprocal()

    @cached_property
    def _steep_terms(self) -> _SteepTerms | None:
        """The steep terms, or None if there are none. Finding their rows of H takes one pass."""
        size = self.mean_square + self.centre.square() * (self.mean_square > 0)
        steepness = size.to(self.rows.ranks.device) * self._inverse_curvature
        most = min(MAX_STEEP_TERMS, MAX_STEEP_ENTRIES // len(size))
        count = min(most, int((steepness > STEEP_RATIO).sum()))
        if not count:
            return None
        indices = steepness.topk(count).indices
        rows = self.hessian_times(
            self.rows.zeros(count, len(size)).scatter_(1, indices[:, None], 1)
        )
        block = rows[:, indices]
        scale = block.diagonal().abs().rsqrt()
        scales = scale.outer(scale)
        inverse = torch.linalg.pinv(block * scales, rtol=1e-12, hermitian=True) * scales
        return _SteepTerms(indices=indices, rows=rows, inverse=inverse)

    @cached_property
    def _constant_terms(self) -> tuple[Tensor, Tensor]:
        """The indices of the terms that are constant and not zero, and their values."""
        means = self.moments.x_mean
        indices = ((self.moments.x_spread == 0) & (means != 0)).nonzero()[:, 0]
        return indices.to(self.rows.ranks.device), means[indices].to(self.rows.ranks.device)

    @cached_property
    def _centre_on_device(self) -> Tensor:
        return self.centre.to(self.rows.ranks.device)

    def _sum_errors(
        self, weight: Tensor, bias: Tensor, centre: Tensor, with_targets: bool
    ) -> ErrorSums:
        """Sum the errors, or without targets the predictions, whose squares are then left at 0."""
        weight = weight.T.contiguous()  # (p, k)
        by_term = None
        totals = self.rows.zeros(2, len(bias))
        for block in self.rows:
            error = times(block.x, weight).add_(bias)  # (n, k)
            if with_targets:
                error -= block.y
                totals[1] += (block.weighted(error) * error).sum(0)
            weighted = block.weighted(error)
            totals[0] += weighted.sum(0)
            block_sums = transposed_times(block.x, weighted)
            by_term = block_sums if by_term is None else by_term.add_(block_sums)
        if by_term is None:  # This rank has no rows.
            by_term = torch.zeros_like(weight)
        ranks = self.rows.ranks
        scale = 1 / self.moments.total_weight
        mean, squared = ranks.sum_on_device(totals) * scale
        centred = ranks.sum_on_device(by_term).T.addr_(mean, centre, beta=scale, alpha=-1)
        # For a constant term, that subtraction leaves only rounding, which no step could remove.
        constant, value = self._constant_terms
        if len(constant):
            centred[:, constant] = mean.outer(value - centre[constant])
        return ErrorSums(by_term=centred, mean=mean, squared=squared)


def squared_sums(rows: Rows, fit: Fit, with_targets: bool) -> Tensor:
    """Return the weighted sum (k,) of the fit's squared errors, or predictions, over any rows."""
    fit = fit.to(rows.ranks.device)
    sums = rows.zeros(len(fit.weight))
    for block in rows.pieces():
        predicted = fit(block.x, block.unseen)
        error = predicted - block.y if with_targets else predicted
        sums += block.weighted(error.square()).sum(0)
    return rows.ranks.sum(sums)
