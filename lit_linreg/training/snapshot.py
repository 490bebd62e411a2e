"""Variance reduction by SVRG (Johnson and Zhang, 2013).

A batch's gradient is noisy even at the minimum, so plain SGD never settles. SVRG takes a snapshot
of the weights once an epoch, with the gradient there over all the rows. It then swaps the batch's
own tangent at the snapshot for that exact one, and the noise dies away as SGD comes close.
"""

import torch
from torch import Tensor, nn

from lit_linreg.solvers.gradient import Gradient
from lit_linreg.training.scaling import Scaling


class Snapshot:
    """The layer's parameters at one moment, and the tangent of the loss there, on its device."""

    def __init__(self, layer: nn.Linear, scaling: Scaling, gradient: Gradient) -> None:
        device = layer.weight.device
        self._layer = layer
        self._scaling = scaling
        self._weight = layer.weight.detach().clone()  # (k, p)
        self._bias = None if layer.bias is None else layer.bias.detach().clone()  # (k,)
        self._loss = gradient.loss.to(device)  # (k,)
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

    @torch.no_grad()
    def keep_share(self, shares: Tensor) -> None:
        """Keep only this share (k,) of each target's move since the snapshot."""
        shares = shares.to(self._weight.device)
        moved = self._weight.lerp(self._layer.weight, shares[:, None])
        self._layer.weight.copy_(moved.where(shares[:, None] > 0, self._weight))
        if self._bias is not None:
            moved = self._bias.lerp(self._layer.bias, shares)
            self._layer.bias.copy_(moved.where(shares > 0, self._bias))

    def since(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The tangent's value (k,) at the current weights, and each prediction's move (rows, k)."""
        weight_step = self._layer.weight - self._weight
        tangent = self._loss + torch.linalg.vecdot(self._weight_slope, weight_step)
        # As a product of the step, the move loses no digits.
        step = self._scaling(weight_step.detach())
        shift = -(step @ self._scaling.centre)
        if self._bias is not None:
            bias_step = self._layer.bias - self._bias
            tangent = tangent.addcmul(self._bias_slope, bias_step)
            shift += bias_step.detach()
        return tangent, nn.functional.linear(x, step, shift)
