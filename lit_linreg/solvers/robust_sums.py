"""The passes over the rows that SGD needs under Huber's loss or a quantile's.

Each handles all the targets at once, and every rank must call it. Shapes use m = 1 + p: the bias,
then the whitened terms.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.linalg.rows import Block, Rows
from lit_linreg.solvers.gradient import Gradient
from lit_linreg.solvers.losses import HUBER_THRESHOLD
from lit_linreg.solvers.problem import Fit, Problem
from lit_linreg.solvers.whitening import Coordinates


@dataclass(frozen=True)
class RobustSums:
    problem: Problem
    rows: Rows
    whitened: Coordinates

    def derivatives(self, fit: Fit, scale: Tensor, damping: Tensor) -> tuple[Gradient, Tensor]:
        """The gradient, and the Hessian (k, m, m) in whitened coordinates."""
        loss, rows = self.problem.loss, self.rows
        centre, scale, damping = self._on_device(fit.centre, scale, damping)
        sums = rows.zeros(rows.targets, rows.terms + 3)
        hessian = rows.zeros(rows.targets, 1 + rows.terms, 1 + rows.terms)
        for block, residual in self._residuals(fit):
            slope = block.weighted(loss.slope(residual, scale))  # (n, k)
            sums[:, :-3] -= slope.T @ (block.x - centre)
            sums[:, -3] -= slope.sum(0)
            sums[:, -2] += block.weighted(loss.value(residual, scale)).sum(0)
            sums[:, -1] += block.weighted(loss.exact(residual, scale)).sum(0)
            whitened = self._whiten(block.x)
            for target, curvature in enumerate(self._curvature(block, residual, scale, damping).T):
                hessian[target].addmm_(whitened.T * curvature, whitened)
        means = self._mean(sums)
        gradient = Gradient(
            fit=fit,
            weight=means[:, :-3],
            value_at_centre=means[:, -3] * self.problem.bias,
            loss=means[:, -2],
            objective=means[:, -1],
        )
        return gradient, self._mean(hessian)

    def largest_rows(self, fit: Fit, scale: Tensor, damping: Tensor, roots: Tensor) -> Tensor:
        """The row count times the largest leverage (k,), where `roots` whiten the Hessians."""
        scale, damping, roots = self._on_device(scale, damping, roots)
        largest = self.rows.zeros(self.rows.targets)
        for block, residual in self._residuals(fit):
            norms = (self._whiten(block.x) @ roots).square().sum(2).T  # (n, k)
            leverages = norms * self._curvature(block, residual, scale, damping)
            largest = torch.maximum(largest, leverages.amax(0))
        moments = self.problem.moments
        over_ranks = torch.stack(self.rows.ranks.collect(largest.cpu())).amax(0)
        return over_ranks * moments.rows / moments.total_weight

    def changes_along(self, start: Fit, end: Fit, shares: Tensor, scale: Tensor) -> Tensor:
        """The change in the mean loss (shares, k), at each share of the way from start to end."""
        loss, device = self.problem.loss, self.rows.ranks.device
        lift = end.value_at_centre - start.value_at_centre
        step = Fit.about(start.centre, lift, end.weight - start.weight).to(device)
        (scale,) = self._on_device(scale)
        sums = self.rows.zeros(len(shares), self.rows.targets)
        for block, residual in self._residuals(start):
            moved = step(block.x)
            for place, share in enumerate(shares.tolist()):
                near = loss.value(residual - share * moved, scale) - loss.value(residual, scale)
                # Far out the loss is straight, and the difference of its values would cancel.
                far = -share * moved * loss.slope(residual, scale)
                is_far = residual.abs() > 1e6 * (scale + share * moved.abs())
                sums[place] += block.weighted(torch.where(is_far, far, near)).sum(0)
        return self._mean(sums)

    def next_huber_scale(self, fit: Fit, scale: Tensor) -> Tensor:
        """The best scale (k,) for these weights, if the same rows stay outliers."""
        (limit,) = self._on_device(HUBER_THRESHOLD * scale)
        sums = self.rows.zeros(2, self.rows.targets)
        for block, residual in self._residuals(fit):
            is_outlier = residual.abs() > limit
            sums[0] += block.weighted(residual.square().where(~is_outlier, 0)).sum(0)
            sums[1] += block.weighted(is_outlier.double()).sum(0)
        inlier_squares, outlier_share = self._mean(sums)
        room = 1 - HUBER_THRESHOLD**2 * outlier_share
        return torch.where(room > 0, (inlier_squares / room).sqrt(), 3 * scale)

    def _curvature(self, block: Block, residual: Tensor, scale: Tensor, damping: Tensor) -> Tensor:
        """Far out the loss is straight, and a step along it would overshoot the next corner.

        So a row's curvature is at least a share of that of the parabola which touches its loss
        from above, as in Levenberg-Marquardt.
        """
        loss = self.problem.loss
        if loss.name == "huber":
            touching = 2 * HUBER_THRESHOLD / residual.abs().maximum(HUBER_THRESHOLD * scale)
        else:
            touching = 1 / (2 * (scale + residual.hypot(scale)))
        return block.weighted(loss.curvature(residual, scale).maximum(damping * touching))

    def _residuals(self, fit: Fit) -> Iterator[tuple[Block, Tensor]]:
        local = fit.to(self.rows.ranks.device)
        return ((block, block.y - local(block.x)) for block in self.rows.pieces())

    def _whiten(self, x: Tensor) -> Tensor:
        """(n, m). The columns of an absent bias and of aliased terms are zero."""
        assert self.whitened.matrix is not None
        centre, matrix = self._on_device(self.whitened.centre, self.whitened.matrix)
        return torch.nn.functional.pad((x - centre) @ matrix, (1, 0), value=self.problem.bias)

    def _mean(self, sums: Tensor) -> Tensor:
        return self.rows.ranks.sum(sums) / self.problem.moments.total_weight

    def _on_device(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor.to(self.rows.ranks.device) for tensor in tensors]
