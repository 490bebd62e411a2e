"""Variance reduction by SVRG (Johnson and Zhang, 2013).

A batch's gradient is noisy even at the minimum, so plain SGD never settles. SVRG takes a snapshot
of the weights once an epoch, with the gradient there over all the rows. It then swaps the batch's
own tangent at the snapshot for that exact one, and the noise dies away as SGD comes close.

The full gradient of the objective, summed from the rows themselves.

The moments would give it without a pass. But SGD would then inherit any fault in them, and its
agreement with the analytic solution would prove nothing.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lit_linreg.engine.linalg.rows import Batch, Rows
from lit_linreg.engine.solvers.objective import Loss
from lit_linreg.engine.solvers.problem import Fit, Problem
from lit_linreg.training.whitening import Coordinates, Scaling


@dataclass(frozen=True)
class Gradient:
    fit: Fit  # where it was taken
    weight: Tensor  # (k, p) of each target's mean loss, with the value at the fit's centre held
    value_at_centre: Tensor  # (k,) of each target's mean loss
    loss: Tensor  # (k,) that mean
    objective: Tensor  # (k,) with the penalty; for a quantile, with the loss's corner not rounded


def full_gradient(problem: Problem, rows: Rows, fit: Fit) -> Gradient:
    """Of the MSE."""
    local = fit.to(rows.ranks.device)
    sums = rows.zeros(rows.targets, rows.terms + 2)  # of the residual times x, 1 and itself
    for block in rows:
        residual = local.value_at_centre - block.y  # (n, k), completed in place a piece at a time
        for piece in block._replace(y=residual).pieces():
            centred = piece.x - local.centre
            piece.y.addmm_(centred, local.weight.T)
            sums[:, :-2].addmm_(piece.weighted(piece.y).T, centred)
        weighted = block.weighted(residual)
        sums[:, -2] += weighted.sum(0)
        sums[:, -1] += (weighted * residual).sum(0)
    means = rows.ranks.sum(sums) / problem.moments.total_weight
    mse = means[:, -1]
    ridge = (problem.curvature * fit.weight.square()).sum(1)
    lasso = 2 * (problem.threshold * fit.weight.abs()).sum(1)
    return Gradient(
        fit=fit,
        weight=2 * means[:, :-2],
        value_at_centre=2 * means[:, -2] * problem.bias,
        loss=mse,
        objective=mse + ridge + lasso,
    )


def half_slope(problem: Problem, gradient: Gradient) -> Tensor:
    """Half the gradient (k, p) of the MSE and the ridge, with the value at the mean held."""
    shift = problem.centre - gradient.fit.centre
    about_mean = gradient.weight - gradient.value_at_centre.outer(shift)
    return about_mean / 2 + problem.curvature * gradient.fit.weight


def quadratic_excess(problem: Problem, gradient: Gradient, whitened: Coordinates) -> Tensor:
    """The objective less its minimum, (k,): in whitened coordinates, half the gradient, squared."""
    assert whitened.matrix is not None
    slopes = half_slope(problem, gradient) @ whitened.matrix * whitened.gain
    return slopes.square().sum(1) + (gradient.value_at_centre / 2).square()


class Snapshot:
    """The layer's parameters at one moment, and the tangent of the loss there, on its device."""

    def __init__(self, layer: nn.Linear, scaling: Scaling, loss: Loss, gradient: Gradient) -> None:
        device, targets = layer.weight.device, layer.out_features
        self._layer = layer
        self._scaling = scaling
        self._loss_function = loss
        self._weight = layer.weight.detach().clone()  # (k, p)
        self._bias = None if layer.bias is None else layer.bias.detach().clone()  # (k,)
        # These are of the mean over the targets, as a step's loss is.
        self._loss = gradient.loss.mean().to(device)
        self._weight_slope = scaling.pull_back(gradient.weight.to(device) / targets)
        self._bias_slope = gradient.value_at_centre.to(device) / targets

    def is_current(self) -> bool:
        """Whether the layer has not moved since. By the end of a fit, it is back on the CPU."""
        pairs = [(self._weight, self._layer.weight), (self._bias, self._layer.bias)]
        return all(then is None or then.to(now.device).equal(now) for then, now in pairs)

    @torch.no_grad()
    def restore(self) -> None:
        self._layer.weight.copy_(self._weight)
        if self._bias is not None:
            self._layer.bias.copy_(self._bias)

    @torch.no_grad()
    def keep_share(self, shares: Tensor) -> None:
        """Keep only this share (k,) of each target's move since the snapshot."""
        shares = shares.to(self._weight.device)
        moved = self._weight.lerp(self._layer.weight, shares[:, None])
        self._layer.weight.copy_(moved.where(shares[:, None] > 0, self._weight))
        if self._bias is not None:
            moved = self._bias.lerp(self._layer.bias, shares)
            self._layer.bias.copy_(moved.where(shares > 0, self._bias))

    def correction(self, prediction: Tensor, batch: Batch, scale: Tensor, share: float) -> Tensor:
        """The tangent of the mean loss over all the rows, less that over this batch.

        `scale` is the loss's, and `share` makes a sum over the batch its mean.
        """
        weight, bias, loss = self._layer.weight, self._layer.bias, self._loss_function
        with torch.no_grad():
            weight_step = weight - self._weight
            tangent = self._loss + self._weight_slope.flatten().dot(weight_step.flatten())
            # How far each prediction has moved. As a product of the step, it loses no digits.
            step = self._scaling(weight_step)
            if bias is None:
                shift = -(step @ self._scaling.centre)
            else:
                bias_step = bias - self._bias
                tangent += self._bias_slope.dot(bias_step)
                shift = bias_step.addmv_(step, self._scaling.centre, alpha=-1)
            moved = nn.functional.linear(batch.x, step, shift)  # (rows, k)
            residual_then = (batch.y - prediction).add_(moved)
            slope = loss.slope(residual_then, scale)
            row_tangents = loss.value(residual_then, scale).addcmul_(slope, moved, value=-1)
            value = tangent.sub_(batch.weighted(row_tangents).sum(), alpha=share)
        slopes = [batch.weighted(slope).mul_(share), self._weight_slope, self._bias_slope]
        corrected: Tensor = _Linear.apply(value, slopes, prediction, weight, bias)  # type: ignore[no-untyped-call]
        return corrected

    def corrected_mse(self, batch: Batch, share: float) -> Tensor:
        """The batch's MSE with its correction, from one product with the rows instead of two.

        The MSE is a parabola: its tangent at the snapshot, plus each prediction's squared move.
        """
        weight_step = self._layer.weight - self._weight
        tangent = self._loss + (self._weight_slope * weight_step).sum()
        step = self._scaling(weight_step)
        shift = -(step @ self._scaling.centre)
        if self._bias is not None:
            bias_step = self._layer.bias - self._bias
            tangent = tangent + self._bias_slope.dot(bias_step)
            shift = shift + bias_step
        moved = nn.functional.linear(batch.x, step, shift)  # (rows, k)
        return tangent + share * batch.weighted(moved.square()).sum()


class _Linear(torch.autograd.Function):
    """A linear function of some tensors, whose value and slopes are known.

    Built from torch's own operations, it would make a small step noticeably slower.
    """

    @staticmethod
    def forward(
        context: Any, value: Tensor, slopes: list[Tensor], *inputs: Tensor | None
    ) -> Tensor:
        context.slopes = [
            None if each is None else slope for slope, each in zip(slopes, inputs, strict=True)
        ]
        return value.clone()

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if slope is None else outer * slope for slope in context.slopes)
