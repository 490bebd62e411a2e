"""Stochastic variance-reduced gradients, or SVRG (Johnson and Zhang, 2013).

A batch's gradient is noisy even at the minimum, so plain SGD never settles. Once an epoch, SVRG
takes a snapshot of the weights and sums the gradient there over all the rows. Each step then uses

    batch gradient now - batch gradient at the snapshot + full gradient at the snapshot

This is right on average, and its noise dies away as the weights stop moving.

The full gradient is summed from the rows, although the moments would give it without a pass over
them. Otherwise SGD would inherit any fault in the moments, and its agreement with the analytic
solution would prove nothing.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lit_linreg.engine.linalg.products import linear
from lit_linreg.engine.linalg.rows import Batch, Rows
from lit_linreg.engine.solvers.losses import Loss
from lit_linreg.engine.solvers.problem import Fit, Problem
from lit_linreg.training.whitening import Coordinates, Scaling


@dataclass(frozen=True)
class Gradient:
    """Each target's mean loss over all the training rows, and its gradient, in the data's units.

    Attributes:
        fit: The weights at which these were measured.
        weight: The derivative (k, p) of the mean loss with respect to `fit.weight`.
        value_at_centre: Its derivative (k,) with respect to `fit.value_at_centre`.
        loss: The mean loss (k,) as SGD sees it, which for a quantile is the smoothed pinball loss.
        objective: The exact mean loss plus the penalty, (k,).
    """

    fit: Fit
    weight: Tensor
    value_at_centre: Tensor
    loss: Tensor
    objective: Tensor


def mse_gradient(problem: Problem, rows: Rows, fit: Fit) -> Gradient:
    """Return the MSE and its gradient at `fit`, from one pass over the rows of every rank."""
    fit_on_device = fit.to(rows.ranks.device)
    # For each target, these are the sums of error * x, then of the error, then of its square.
    sums = rows.zeros(rows.targets, rows.terms + 2)
    for block in rows:
        # The error is the prediction less y. The loop below completes it in place, as `piece.y`.
        error = fit_on_device.value_at_centre - block.y  # (n, k)
        for piece in block._replace(y=error).pieces():
            centred = piece.x - fit_on_device.centre
            piece.y.addmm_(centred, fit_on_device.weight.T)
            sums[:, :-2].addmm_(piece.weighted(piece.y).T, centred)
        weighted_error = block.weighted(error)
        sums[:, -2] += weighted_error.sum(0)
        sums[:, -1] += (weighted_error * error).sum(0)
    means = rows.ranks.sum(sums) / problem.moments.total_weight
    mse = means[:, -1]
    ridge_penalty = (problem.curvature * fit.weight.square()).sum(1)
    lasso_penalty = 2 * (problem.threshold * fit.weight.abs()).sum(1)
    return Gradient(
        fit=fit,
        weight=2 * means[:, :-2],
        value_at_centre=2 * means[:, -2] * problem.bias,
        loss=mse,
        objective=mse + ridge_penalty + lasso_penalty,
    )


def half_smooth_gradient(problem: Problem, gradient: Gradient) -> Tensor:
    """Return half the gradient (k, p) of the MSE plus the ridge penalty, by the weights.

    The prediction at the problem's centre is held fixed, which decouples the weights from the bias.
    """
    shift = problem.centre - gradient.fit.centre
    about_centre = gradient.weight - gradient.value_at_centre.outer(shift)
    return about_centre / 2 + problem.curvature * gradient.fit.weight


def quadratic_excess(problem: Problem, gradient: Gradient, whitened: Coordinates) -> Tensor:
    """Return how far each target's objective is above its minimum, (k,), from the gradient alone.

    In whitened coordinates, the objective of least squares or ridge is its minimum plus the squared
    distance to the best weights, and that distance is the norm of half the gradient.
    """
    assert whitened.matrix is not None
    slopes = half_smooth_gradient(problem, gradient) @ whitened.matrix * whitened.gain
    return slopes.square().sum(1) + (gradient.value_at_centre / 2).square()


class Snapshot:
    """A copy of the layer's parameters at the start of an epoch, with the full gradient there.

    It supplies SVRG's correction for each batch, and can move the layer back to where it was.
    """

    def __init__(self, layer: nn.Linear, scaling: Scaling, loss: Loss, gradient: Gradient) -> None:
        device = layer.weight.device
        targets = layer.out_features
        self._layer = layer
        self._scaling = scaling
        self._loss_function = loss
        self._weight = layer.weight.detach().clone()  # (k, p)
        self._bias = None if layer.bias is None else layer.bias.detach().clone()  # (k,)
        # A step's loss is a mean over the targets, so the loss and its gradients here are too.
        self._loss = gradient.loss.mean().to(device)
        self._weight_gradient = scaling.layer_gradient(gradient.weight.to(device) / targets)
        self._bias_gradient = gradient.value_at_centre.to(device) / targets

    def is_current(self) -> bool:
        """Return whether the layer still has the snapshot's parameters, on whatever device."""
        pairs = [(self._weight, self._layer.weight), (self._bias, self._layer.bias)]
        return all(saved is None or saved.to(now.device).equal(now) for saved, now in pairs)

    @torch.no_grad()
    def restore(self) -> None:
        """Put the snapshot's parameters back into the layer."""
        self._layer.weight.copy_(self._weight)
        if self._bias is not None:
            self._layer.bias.copy_(self._bias)

    @torch.no_grad()
    def rescale_move(self, factors: Tensor) -> None:
        """Multiply each target's move since the snapshot by its factor (k,). Zero undoes it."""
        factors = factors.to(self._weight.device)
        # `where` keeps a move that overflowed from turning into NaN when it is multiplied by zero.
        weight = self._weight.lerp(self._layer.weight, factors[:, None])
        self._layer.weight.copy_(weight.where(factors[:, None] > 0, self._weight))
        if self._bias is not None:
            bias = self._bias.lerp(self._layer.bias, factors)
            self._layer.bias.copy_(bias.where(factors > 0, self._bias))

    def correction(
        self, prediction: Tensor, batch: Batch, scale: Tensor, mean_factor: float
    ) -> Tensor:
        """Return the term that turns a batch's mean loss into SVRG's loss, when added to it.

        The term is the tangent at the snapshot of the mean loss over all the rows, minus the same
        tangent for this batch. Its gradient is therefore the full gradient minus the batch's.

        Args:
            prediction: The model's current predictions for the batch, (n, k).
            batch: The rows of this step.
            scale: The scale (k,) of a robust loss.
            mean_factor: The factor that turns a weighted sum over the batch into a mean.
        """
        weight = self._layer.weight
        bias = self._layer.bias
        with torch.no_grad():
            weight_step = weight - self._weight
            full_tangent = self._loss + self._weight_gradient.flatten().dot(weight_step.flatten())
            # We compute how far each prediction has moved from the step itself. Subtracting the old
            # prediction from the new one would lose digits.
            step = self._scaling(weight_step)
            if bias is None:
                shift = -(step @ self._scaling.centre)
            else:
                bias_step = bias - self._bias
                full_tangent += self._bias_gradient.dot(bias_step)
                shift = bias_step.addmv_(step, self._scaling.centre, alpha=-1)
            moved = linear(batch.x, step, shift)  # (n, k)

            snapshot_residual = (batch.y - prediction).add_(moved)
            slope = self._loss_function.slope(snapshot_residual, scale)
            snapshot_losses = self._loss_function.value(snapshot_residual, scale)
            row_tangents = snapshot_losses.addcmul_(slope, moved, value=-1)
            value = full_tangent.sub_(batch.weighted(row_tangents).sum(), alpha=mean_factor)
        prediction_gradient = batch.weighted(slope).mul_(mean_factor)
        gradients = [prediction_gradient, self._weight_gradient, self._bias_gradient]
        correction: Tensor = _KnownGradients.apply(value, gradients, prediction, weight, bias)  # type: ignore[no-untyped-call]
        return correction

    def corrected_mse(self, batch: Batch, mean_factor: float) -> Tensor:
        """Return the batch's MSE plus its `correction`, with one product by the rows, not two.

        The MSE is quadratic, so it equals its tangent at the snapshot plus the mean squared move of
        the predictions. The batch's tangent cancels against the correction, which leaves the
        tangent over all the rows and the squared moves.
        """
        weight_step = self._layer.weight - self._weight
        full_tangent = self._loss + (self._weight_gradient * weight_step).sum()
        step = self._scaling(weight_step)
        shift = -(step @ self._scaling.centre)
        if self._bias is not None:
            bias_step = self._layer.bias - self._bias
            full_tangent = full_tangent + self._bias_gradient.dot(bias_step)
            shift = shift + bias_step
        moved = linear(batch.x, step, shift)  # (n, k)
        return full_tangent + mean_factor * batch.weighted(moved.square()).sum()


class _KnownGradients(torch.autograd.Function):
    """Gives autograd a value whose gradient with respect to each input is already known.

    Building the same function from torch's operations would make a small step noticeably slower.
    """

    @staticmethod
    def forward(
        context: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor | None
    ) -> Tensor:
        context.gradients = [
            None if tensor is None else gradient
            for gradient, tensor in zip(gradients, inputs, strict=True)
        ]
        return value.clone()

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        input_gradients = [
            None if gradient is None else output_gradient * gradient
            for gradient in context.gradients
        ]
        return None, None, *input_gradients
