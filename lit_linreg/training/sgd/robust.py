"""SGD under a robust loss: Huber's, or the pinball loss of a quantile.

These losses are not quadratic, so each epoch acts as one damped Newton step. Its gradients are
whitened by the Hessian at its start, and it ends with a line search along the move that it made.
Each loss also has a scale for each target, which sets the size of residual at which the loss turns
from curved to straight. The scale is adapted between epochs.

In the shapes of tensors, m = 1 + p counts the bias and then the whitened terms.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import cholesky, inverse
from lit_linreg.engine.linalg.rows import EPSILON, Batch, Rows, zeros
from lit_linreg.engine.solvers.losses import HUBER_THRESHOLD, QuantileLoss
from lit_linreg.engine.solvers.problem import Fit, Problem
from lit_linreg.engine.stats.convergence import allowed_robust_excess, robust_rounding
from lit_linreg.training.sgd.descent import Descent
from lit_linreg.training.sgd.learning_rate import Preconditioner
from lit_linreg.training.sgd.svrg import Gradient
from lit_linreg.training.whitening import Coordinates

# The line search tries these lengths for an epoch's move, as multiples of a whole Newton step.
STEP_LENGTHS = torch.tensor([0, 0.004, 0.016, 0.06, 0.125, 0.25, 0.5, 0.75, 1, 1.4, 2, 4]).double()

# The damping rises after an epoch that the line search cut short, and falls after a good one.
INITIAL_DAMPING = 0.1

# This fraction of a Hessian's largest diagonal entry is added to its diagonal, so that it factors.
JITTER = 1e-13


class RobustDescent(Descent):
    """Controls SGD under a robust loss, with a damped Newton preconditioner and a line search.

    Its `loss_state` has each target's `scale` and `damping`, both of shape (k,).
    """

    hessian_changes = True
    # An epoch covers this fraction of a whole Newton step, before the line search.
    newton_fraction = 1.0
    # This is the damped Hessian (k, m, m) at the weights that were last measured.
    _hessian: Tensor

    @property
    def baseline(self) -> Tensor:
        """A stand-in (k,) for the objective of the best constant, which SGD does not know.

        It is the current objective, or a small fraction of the target's spread if that is larger.
        """
        return self.gradient.objective.maximum(1e-3 * self.problem.baseline.sqrt())

    def _initial_loss_state(self) -> dict[str, Tensor]:
        spread = self.problem.baseline.sqrt()
        return {"scale": spread, "damping": torch.full_like(spread, INITIAL_DAMPING)}

    def _objective_to_beat(self, first_gradient: Gradient) -> Tensor:
        return first_gradient.objective.maximum(self.problem.baseline.sqrt())

    def _lr_factor(self) -> float:
        # The MSE's curvature is 2, and a robust loss curves most at a residual of zero.
        scale = self.loss_state["scale"]
        return 2 / float(self.problem.loss.curvature(torch.zeros_like(scale), scale).max())

    @torch.no_grad()
    def _adjust_weights(self) -> None:
        """Run the line search along the epoch's move, and adapt the damping to its outcome."""
        if self.preconditioner is None or self.snapshot is None:
            return
        changes = self._passes.loss_changes(
            start=self.gradient.fit,
            end=self._scaling.fit_of(self._layer),
            fractions=STEP_LENGTHS / self.newton_fraction,
            scale=self.loss_state["scale"],
        )
        best_lengths = STEP_LENGTHS[changes.nan_to_num(torch.inf).argmin(0)]  # (k,)
        self.snapshot.rescale_move(best_lengths / self.newton_fraction)
        damping = self.loss_state["damping"]
        damping = torch.where(best_lengths < 0.5, 10 * damping, damping / 3)
        self.loss_state["damping"] = damping.clamp(1e-4, 1)

    def _measure(self, fit: Fit, adapt_scale: bool) -> Gradient:
        gradient, self._hessian = self._passes.derivatives(
            fit, scale=self.loss_state["scale"], damping=self.loss_state["damping"]
        )
        return gradient

    def _did_harm(self, gradient: Gradient) -> bool:
        return False  # The line search has already undone any harm.

    def _prepare_epoch(self, gradient: Gradient) -> Tensor:
        roots, decrease = self._newton_step(gradient)
        self.preconditioner = None
        if self.is_preconditioned:
            largest_rows = self._passes.largest_rows(
                gradient.fit,
                scale=self.loss_state["scale"],
                damping=self.loss_state["damping"],
                roots=roots,
            )
            # Learning rates are set for the MSE, whose whitened Hessian is 2 instead of 1.
            roots = (2 * self.newton_fraction) ** 0.5 * roots
            self.preconditioner = Preconditioner.of(roots, largest_rows.tolist(), self.data)
        return decrease

    def _allowed_excess(self) -> Tensor:
        return allowed_robust_excess(
            self.problem, self.gradient.fit, self.gradient.objective, self.loss_state["scale"]
        )

    @cached_property
    def _passes(self) -> "RobustPasses":
        return RobustPasses(problem=self.problem, rows=self.data.train, whitened=self._whitened)

    def _least_scale(self, fit: Fit) -> Tensor:
        """Return the scale (k,) below which residuals are only rounding errors."""
        offset_size = self.problem.y_centre.abs() + 1e-3 * self.problem.baseline.sqrt()
        return robust_rounding(self.problem, fit) + EPSILON * offset_size

    def _newton_step(self, gradient: Gradient) -> tuple[Tensor, Tensor]:
        """Return square roots (k, m, m) of the inverse Hessians, and Newton's decrements (k,).

        The decrement is the decrease in the loss that a whole Newton step is expected to bring.
        """
        hessian = self._hessian.clone()
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        is_trained = diagonal > 0  # This is false for an aliased term, and for an absent bias.
        diagonal += torch.where(is_trained, JITTER * diagonal.amax(1, keepdim=True), 1)
        roots = inverse(cholesky(hessian).mT) * is_trained[:, None]

        assert self._whitened.matrix is not None
        shift = self._whitened.centre - gradient.fit.centre
        slopes = (gradient.weight - gradient.value_at_centre.outer(shift)) @ self._whitened.matrix
        whitened = torch.column_stack([gradient.value_at_centre, slopes])[:, None] @ roots
        return roots, whitened.square().sum((1, 2)) / 2


class HuberDescent(RobustDescent):
    """Controls SGD under Huber's loss, which is minimised in the weights and the scale in turn."""

    MAX_SCALE_PASSES = 30

    def _measure(self, fit: Fit, adapt_scale: bool) -> Gradient:
        if adapt_scale:
            self._fit_scale(fit)
        return super()._measure(fit, adapt_scale)

    def _fit_scale(self, fit: Fit) -> None:
        """Set the scale to the best one for these weights, to within a thousandth."""
        for _ in range(self.MAX_SCALE_PASSES):
            previous = self.loss_state["scale"]
            scale = self._passes.next_huber_scale(fit, previous).maximum(self._least_scale(fit))
            self.loss_state["scale"] = scale
            if not ((scale / previous - 1).abs() > 1e-3).any():
                break


class QuantileDescent(RobustDescent):
    """Controls SGD under the pinball loss, by minimising ever closer smooth approximations of it.

    The pinball loss has a corner at zero, which the scale rounds off. The scale is halved whenever
    SGD has nearly reached the minimum of the current approximation. `loss_state` also has the
    `objectives` of the last few epochs.
    """

    # A whole Newton step would carry many rows across the corner, which makes the batches noisy.
    newton_fraction = 0.25
    MAX_HALVINGS_PER_EPOCH = 8
    REMEMBERED_EPOCHS = 10

    def _initial_loss_state(self) -> dict[str, Tensor]:
        unknown = zeros(self.REMEMBERED_EPOCHS, self.data.train.targets) + torch.inf
        return super()._initial_loss_state() | {"objectives": unknown}

    def _measure(self, fit: Fit, adapt_scale: bool) -> Gradient:
        gradient = super()._measure(fit, adapt_scale)
        if not adapt_scale:
            return gradient
        state = self.loss_state
        state["objectives"] = torch.cat([state["objectives"][1:], gradient.objective[None]])

        # SGD is near the minimum when twice the remaining decrease is below `near` times the scale.
        assert isinstance(self.problem.loss, QuantileLoss)
        quantile = self.problem.loss.quantile
        parameters_per_row = (1 + self.data.train.terms) / self.problem.moments.rows
        near = max(0.02 * min(quantile, 1 - quantile), parameters_per_row)
        for _ in range(self.MAX_HALVINGS_PER_EPOCH):
            scale = state["scale"]
            _, decrease = self._newton_step(gradient)
            # A heavily damped Hessian understates the decrease that is left.
            trust = (INITIAL_DAMPING / state["damping"]).clamp(max=1)
            should_halve = (2 * decrease < trust * near * scale) & (scale > self._least_scale(fit))
            if not should_halve.any():
                break
            state["scale"] = torch.where(should_halve, scale / 2, scale)
            gradient = super()._measure(fit, adapt_scale)
        return gradient

    def _prepare_epoch(self, gradient: Gradient) -> Tensor:
        """Prepare the epoch, and return a cautious estimate of the excess.

        The pinball loss has no derivative at zero, so its gradient cannot bound the distance to the
        minimum. We therefore add what the last few epochs gained. We also add a thousandth of the
        scale, because epochs that gain nothing prove nothing while the corner is widely rounded.
        """
        objectives = self.loss_state["objectives"]
        recent_gain = (objectives.amax(0) - objectives.amin(0)).nan_to_num(torch.inf)
        return super()._prepare_epoch(gradient) + recent_gain + 1e-3 * self.loss_state["scale"]


@dataclass(frozen=True)
class RobustPasses:
    """The sums over the training rows that `RobustDescent` needs between epochs.

    Each public method makes one pass for all the targets at once, and every rank must call it.
    `scale` and `damping` always have shape (k,).
    """

    problem: Problem
    rows: Rows
    whitened: Coordinates

    def derivatives(self, fit: Fit, scale: Tensor, damping: Tensor) -> tuple[Gradient, Tensor]:
        """Return the gradient at `fit`, and the damped Hessian (k, m, m) in whitened terms."""
        loss = self.problem.loss
        rows = self.rows
        centre, scale, damping = self._on_device(fit.centre, scale, damping)
        # For each target, these are the gradient's p + 1 entries, the loss, and the exact loss.
        sums = rows.zeros(rows.targets, rows.terms + 3)
        hessian = rows.zeros(rows.targets, 1 + rows.terms, 1 + rows.terms)
        for block, residual in self._residuals(fit):
            slope = block.weighted(loss.slope(residual, scale))  # (n, k)
            sums[:, :-3] -= slope.T @ (block.x - centre)
            sums[:, -3] -= slope.sum(0)
            sums[:, -2] += block.weighted(loss.value(residual, scale)).sum(0)
            sums[:, -1] += block.weighted(loss.exact(residual, scale)).sum(0)
            whitened = self._whiten(block.x)
            curvatures = self._damped_curvature(block, residual, scale, damping)  # (n, k)
            for target, curvature in enumerate(curvatures.T):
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
        """Return each target's largest squared row norm (k,), once `roots` whiten its Hessian.

        Each row counts with its curvature, so this is the row count times the largest leverage.
        """
        scale, damping, roots = self._on_device(scale, damping, roots)
        largest = self.rows.zeros(self.rows.targets)
        for block, residual in self._residuals(fit):
            squared_norms = (self._whiten(block.x) @ roots).square().sum(2).T  # (n, k)
            weighted = squared_norms * self._damped_curvature(block, residual, scale, damping)
            largest = torch.maximum(largest, weighted.amax(0))
        moments = self.problem.moments
        over_all_ranks = torch.stack(self.rows.ranks.collect(largest.cpu())).amax(0)
        return over_all_ranks * moments.rows / moments.total_weight

    def loss_changes(self, start: Fit, end: Fit, fractions: Tensor, scale: Tensor) -> Tensor:
        """Return the change in the mean loss at each fraction of the way from `start` to `end`.

        The result has shape (fractions, k).
        """
        loss = self.problem.loss
        step = Fit.about(
            centre=start.centre,
            value_at_centre=end.value_at_centre - start.value_at_centre,
            weight=end.weight - start.weight,
        ).to(self.rows.ranks.device)
        (scale,) = self._on_device(scale)
        sums = self.rows.zeros(len(fractions), self.rows.targets)
        for block, residual in self._residuals(start):
            moved = step(block.x)
            for index, fraction in enumerate(fractions.tolist()):
                exact = loss.value(residual - fraction * moved, scale) - loss.value(residual, scale)
                # For a huge residual that difference would be all rounding error. The loss is a
                # straight line there, so we use its slope.
                linear = -fraction * moved * loss.slope(residual, scale)
                is_huge = residual.abs() > 1e6 * (scale + fraction * moved.abs())
                sums[index] += block.weighted(torch.where(is_huge, linear, exact)).sum(0)
        return self._mean(sums)

    def next_huber_scale(self, fit: Fit, scale: Tensor) -> Tensor:
        """Return Huber's best scale for these weights, assuming the same rows stay outliers.

        If there are too many outliers for a best scale to exist, the scale is tripled instead.
        """
        (limit,) = self._on_device(HUBER_THRESHOLD * scale)
        sums = self.rows.zeros(2, self.rows.targets)
        for block, residual in self._residuals(fit):
            is_outlier = residual.abs() > limit
            sums[0] += block.weighted(residual.square().where(~is_outlier, 0)).sum(0)
            sums[1] += block.weighted(is_outlier.double()).sum(0)
        inlier_squares, outlier_fraction = self._mean(sums)
        denominator = 1 - HUBER_THRESHOLD**2 * outlier_fraction
        return torch.where(denominator > 0, (inlier_squares / denominator).sqrt(), 3 * scale)

    def _damped_curvature(
        self, block: Batch, residual: Tensor, scale: Tensor, damping: Tensor
    ) -> Tensor:
        """Return each row's weighted curvature (n, k), raised as in Levenberg-Marquardt.

        Far from zero the loss is straight, so an undamped Newton step would overshoot. A row's
        curvature is therefore at least `damping` times that of the parabola that touches its loss
        from above.
        """
        loss = self.problem.loss
        floor = damping * loss.majorising_curvature(residual, scale)
        return block.weighted(loss.curvature(residual, scale).maximum(floor))

    def _residuals(self, fit: Fit) -> Iterator[tuple[Batch, Tensor]]:
        fit_on_device = fit.to(self.rows.ranks.device)
        return ((block, block.y - fit_on_device(block.x)) for block in self.rows.pieces())

    def _whiten(self, x: Tensor) -> Tensor:
        """Return the whitened rows (n, m). An absent bias and aliased terms get columns of zero."""
        centre, matrix = self._centre_and_matrix
        return torch.nn.functional.pad((x - centre) @ matrix, (1, 0), value=self.problem.bias)

    @cached_property
    def _centre_and_matrix(self) -> list[Tensor]:
        """The whitening's centre (p,) and matrix (p, p), which are copied to the device once."""
        assert self.whitened.matrix is not None
        return self._on_device(self.whitened.centre, self.whitened.matrix)

    def _mean(self, sums: Tensor) -> Tensor:
        return self.rows.ranks.sum(sums) / self.problem.moments.total_weight

    def _on_device(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor.to(self.rows.ranks.device) for tensor in tensors]
