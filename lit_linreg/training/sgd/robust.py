"""Descent under Huber's loss, or the pinball loss of a quantile."""

from functools import cached_property

import torch
from torch import Tensor

from lit_linreg.linalg.rows import EPSILON, zeros
from lit_linreg.solvers.gradient import Gradient
from lit_linreg.solvers.problem import Fit
from lit_linreg.solvers.robust_sums import RobustSums
from lit_linreg.stats.verdict import allowed_robust_excess, robust_rounding
from lit_linreg.training.sgd.descent import Descent
from lit_linreg.training.sgd.preconditioner import Preconditioner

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

    MOST_SCALE_PASSES = 30

    def _measure(self, fit: Fit, adapt: bool) -> Gradient:
        for _ in range(self.MOST_SCALE_PASSES if adapt else 0):
            before = self.progress["scale"]
            scale = self._sums.next_huber_scale(fit, before).maximum(self._least_scale(fit))
            self.progress["scale"] = scale
            if not ((scale / before - 1).abs() > 1e-3).any():
                break
        return super()._measure(fit, adapt)


class QuantileDescent(RobustDescent):
    """The scale rounds off the loss's corner. It is halved whenever SGD has caught up with it."""

    pace = 0.25  # a whole step would carry rows over their corners, and their batches would jolt
    MOST_HALVINGS = 8  # in an epoch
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
        for _ in range(self.MOST_HALVINGS):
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
