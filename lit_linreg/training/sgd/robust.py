"""Descent under Huber's loss, or the pinball loss of a quantile.

The passes over the rows that SGD needs under Huber's loss or a quantile's.

Each handles all the targets at once, and every rank must call it. Shapes use m = 1 + p: the bias,
then the whitened terms.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lit_linreg.engine.linalg.rows import EPSILON, Batch, Rows, zeros
from lit_linreg.engine.solvers.objective import HUBER_THRESHOLD
from lit_linreg.engine.solvers.problem import Fit, Problem
from lit_linreg.engine.stats.convergence import allowed_robust_excess, robust_rounding
from lit_linreg.training.sgd.descent import Descent
from lit_linreg.training.sgd.svrg import Gradient
from lit_linreg.training.whitening import Coordinates, Preconditioner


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

    def _curvature(self, block: Batch, residual: Tensor, scale: Tensor, damping: Tensor) -> Tensor:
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

    def _residuals(self, fit: Fit) -> Iterator[tuple[Batch, Tensor]]:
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


# Lengths of an epoch's move to try, as shares of a whole step. The best is kept, for each target.
SHARES = torch.tensor([0, 0.004, 0.016, 0.06, 0.125, 0.25, 0.5, 0.75, 1, 1.4, 2, 4]).double()
FIRST_DAMPING = 0.1  # it rises after a step that had to be cut short, and falls after a good one
JITTER = 1e-13  # on a Hessian's diagonal, as a share of its largest entry


class RobustDescent(Descent):
    """Each epoch is whitened by the Hessian at its start, and ends with a search along its move.

    The loss has a scale for each target, which is set between epochs.
    """

    reshapes_bowl = True
    pace = 1.0  # the share of a whole step that an epoch takes, before the search
    _hessian: Tensor  # (k, 1 + p, 1 + p) at the last fit that was measured

    def _first_progress(self) -> dict[str, Tensor]:
        spread = self.problem.baseline.sqrt()
        return {"scale": spread, "damping": torch.full_like(spread, FIRST_DAMPING)}

    @cached_property
    def _sums(self) -> RobustSums:
        return RobustSums(self.problem, self.data.train, self._whitened)

    def _least_scale(self, fit: Fit) -> Tensor:
        """Below it, residuals are rounding errors: of the prediction, or of the layer's offset."""
        of_offset = EPSILON * (self.problem.y_centre.abs() + 1e-3 * self.problem.baseline.sqrt())
        return robust_rounding(self.problem, fit) + of_offset

    @property
    def baseline(self) -> Tensor:
        """The best constant's objective is not known here, but it is no less than either."""
        return self.gradient.objective.maximum(1e-3 * self.problem.baseline.sqrt())

    def _first_objective(self, gradient: Gradient) -> Tensor:
        return gradient.objective.maximum(self.problem.baseline.sqrt())

    def _measure(self, fit: Fit, adapt: bool) -> Gradient:
        progress = self.progress
        gradient, self._hessian = self._sums.derivatives(
            fit, progress["scale"], progress["damping"]
        )
        return gradient

    def _newton(self, gradient: Gradient) -> tuple[Tensor, Tensor]:
        """Roots (k, m, m) of the inverse Hessians, and the decreases (k,) that they promise."""
        hessian = self._hessian.clone()
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        present = diagonal > 0  # an aliased term is not, nor an absent bias
        diagonal += torch.where(present, JITTER * diagonal.amax(1, keepdim=True), 1)
        identity = torch.eye(hessian.shape[1], dtype=torch.float64)
        lower = torch.linalg.cholesky(hessian)
        roots = torch.linalg.solve_triangular(lower.mT, identity, upper=True) * present[:, None]
        assert self._whitened.matrix is not None
        shift = self._whitened.centre - gradient.fit.centre
        slopes = (gradient.weight - gradient.value_at_centre.outer(shift)) @ self._whitened.matrix
        whitened = torch.column_stack([gradient.value_at_centre, slopes])[:, None] @ roots
        return roots, whitened.square().sum((1, 2)) / 2

    def _plan_epoch(self, gradient: Gradient) -> Tensor:
        roots, decrease = self._newton(gradient)
        self.preconditioner = None
        if self.is_preconditioned:
            scale, damping = self.progress["scale"], self.progress["damping"]
            largest = self._sums.largest_rows(gradient.fit, scale, damping, roots).tolist()
            # Rates are for the MSE, whose Hessian is 2.
            self.preconditioner = Preconditioner.of(
                (2 * self.pace) ** 0.5 * roots, largest, self.data
            )
        return decrease

    def _gentleness(self) -> float:
        """The loss curves most at a residual of zero."""
        scale = self.progress["scale"]
        return 2 / float(self.problem.loss.curvature(torch.zeros_like(scale), scale).max())

    @torch.no_grad()
    def _settle_epoch(self) -> None:
        if self.preconditioner is None or self.snapshot is None:
            return
        start, end = self.gradient.fit, self._scaling.fit_of(self._layer)
        changes = self._sums.changes_along(start, end, SHARES / self.pace, self.progress["scale"])
        shares = SHARES[changes.nan_to_num(torch.inf).argmin(0)]
        self.snapshot.keep_share(shares / self.pace)
        damping = self.progress["damping"]
        damping = torch.where(shares < 0.5, 10 * damping, damping / 3)
        self.progress["damping"] = damping.clamp(1e-4, 1)

    def _did_harm(self, gradient: Gradient) -> bool:
        return False  # the search has seen to that

    def _allowed_excess(self) -> Tensor:
        least = self.gradient.objective
        return allowed_robust_excess(self.problem, self.gradient.fit, least, self.progress["scale"])


class HuberDescent(RobustDescent):
    """The scale is the best one for the weights, so the two are minimised in turn."""

    MAX_SCALE_PASSES = 30

    def _measure(self, fit: Fit, adapt: bool) -> Gradient:
        for _ in range(self.MAX_SCALE_PASSES if adapt else 0):
            before = self.progress["scale"]
            scale = self._sums.next_huber_scale(fit, before).maximum(self._least_scale(fit))
            self.progress["scale"] = scale
            if not ((scale / before - 1).abs() > 1e-3).any():
                break
        return super()._measure(fit, adapt)


class QuantileDescent(RobustDescent):
    """The scale rounds off the loss's corner. It is halved whenever SGD has caught up with it."""

    pace = 0.25  # a whole step would carry rows over their corners, and their batches would jolt
    MAX_HALVINGS = 8  # in an epoch
    WATCHED_EPOCHS = 10

    def _first_progress(self) -> dict[str, Tensor]:
        unknown = zeros(self.WATCHED_EPOCHS, self.data.train.targets) + torch.inf
        return super()._first_progress() | {"objectives": unknown}

    def _measure(self, fit: Fit, adapt: bool) -> Gradient:
        gradient, progress = super()._measure(fit, adapt), self.progress
        if not adapt:
            return gradient
        progress["objectives"] = torch.cat([progress["objectives"][1:], gradient.objective[None]])
        quantile, rows = self.problem.loss.quantile, self.problem.moments.rows
        near = max(0.02 * min(quantile, 1 - quantile), (1 + self.data.train.terms) / rows)
        for _ in range(self.MAX_HALVINGS):
            scale, (_, decrease) = progress["scale"], self._newton(gradient)
            # A heavily damped Hessian understates the decrease that is left.
            trust = (FIRST_DAMPING / progress["damping"]).clamp(max=1)
            caught_up = (2 * decrease < trust * near * scale) & (scale > self._least_scale(fit))
            if not caught_up.any():
                break
            progress["scale"] = torch.where(caught_up, scale / 2, scale)
            gradient = super()._measure(fit, adapt)
        return gradient

    def _plan_epoch(self, gradient: Gradient) -> Tensor:
        """No gradient tells what a corner costs. We take it to be what the last epochs gained."""
        objectives = self.progress["objectives"]
        gained = (objectives.amax(0) - objectives.amin(0)).nan_to_num(torch.inf)
        # While the corner is still wide, epochs that gain nothing prove nothing.
        return super()._plan_epoch(gradient) + gained + 1e-3 * self.progress["scale"]
