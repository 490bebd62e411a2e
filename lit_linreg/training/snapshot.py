"""Variance reduction by SVRG (Johnson and Zhang, 2013).

A batch's gradient is noisy even at the minimum, so plain SGD never settles. SVRG takes a snapshot
of the weights once an epoch, with the gradient there over all the rows. It then swaps the batch's
own tangent at the snapshot for that exact one, and the noise dies away as SGD comes close.
"""

import torch
from torch import Tensor, nn

from lit_linreg.linalg.rows import Block
from lit_linreg.solvers.gradient import Gradient
from lit_linreg.training.scaling import Scaling


class Snapshot:
    """The layer's parameters at one moment, and the tangent of the MSE there, on its device."""

    def __init__(self, layer: nn.Linear, scaling: Scaling, gradient: Gradient) -> None:
        device = layer.weight.device
        self._layer = layer
        self._scaling = scaling
        self._weight = layer.weight.detach().clone()  # (k, p)
        self._bias = None if layer.bias is None else layer.bias.detach().clone()  # (k,)
        self._mse = gradient.mse.to(device)  # (k,)
        self._weight_slope = scaling.pull_back(gradient.weight.to(device))  # (k, p)
        self._bias_slope = gradient.value_at_centre.to(device)  # (k,)

    def is_current(self) -> bool:
        """Whether the layer has not moved since. By the end of a fit, it is back on the CPU."""
        pairs = [(self._weight, self._layer.weight), (self._bias, self._layer.bias)]
        return all(then is None or then.to(now.device).equal(now) for then, now in pairs)

    @torch.no_grad()
    def restore(self) -> None:
        self._layer.weight.copy_(self._weight)
        if self._bias is not None:
            self._layer.bias.copy_(self._bias)

    def tangents(self, batch: Block, prediction: Tensor) -> tuple[Tensor, Tensor]:
        """At the current weights: the MSE's tangent (k,), and each row's own (rows, k)."""
        weight_step = self._layer.weight - self._weight
        overall = self._mse + torch.linalg.vecdot(self._weight_slope, weight_step)
        # How far each prediction has moved. As a product of the step, it loses no digits.
        step = self._scaling(weight_step.detach())
        shift = -(step @ self._scaling.centre)
        if self._bias is not None:
            bias_step = self._layer.bias - self._bias
            overall = overall.addcmul(self._bias_slope, bias_step)
            shift += bias_step.detach()
        moved = nn.functional.linear(batch.x, step, shift)  # (rows, k)
        error_then = prediction.detach() - batch.y - moved
        # The tangent of a square at a is a (2 b - a).
        return overall, error_then * (2 * (prediction - batch.y) - error_then)
