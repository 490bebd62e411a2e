"""The losses, as functions of the residual y - prediction, with their first two derivatives.

Huber's has a scale that is fitted too: s + s H(residual / s) is convex in both (Owen, 2007). The
pinball loss of a quantile has a corner, which its `scale` rounds off as a logarithmic barrier does.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

LossName = Literal["mse", "huber", "quantile"]
HUBER_THRESHOLD = 1.35  # scales; beyond it a row is an outlier, and its loss is linear


@dataclass(frozen=True)
class Loss:
    """Each method is elementwise. The MSE has no use for `scale`."""

    name: LossName = "mse"
    quantile: float = 0.5

    def value(self, residual: Tensor, scale: Tensor) -> Tensor:
        if self.name == "mse":
            return residual.square()
        if self.name == "huber":
            clipped = (residual / scale).clamp(-HUBER_THRESHOLD, HUBER_THRESHOLD)
            return scale + clipped * (2 * residual - scale * clipped)
        radius = residual.hypot(scale)
        barrier = radius - scale - scale * ((scale + radius) / (2 * scale)).log()
        return (self.quantile - 0.5) * residual + barrier / 2

    def exact(self, residual: Tensor, scale: Tensor) -> Tensor:
        """The loss that is reported: `value`, but with the pinball's corner."""
        if self.name == "quantile":
            return (self.quantile - 0.5) * residual + residual.abs() / 2
        return self.value(residual, scale)

    def slope(self, residual: Tensor, scale: Tensor) -> Tensor:
        if self.name == "mse":
            return 2 * residual
        if self.name == "huber":
            return 2 * (residual / scale).clamp(-HUBER_THRESHOLD, HUBER_THRESHOLD)
        return self.quantile - 0.5 + residual / (2 * (scale + residual.hypot(scale)))

    def curvature(self, residual: Tensor, scale: Tensor) -> Tensor:
        if self.name == "mse":
            return torch.full_like(residual, 2)
        if self.name == "huber":
            return (residual.abs() <= HUBER_THRESHOLD * scale) * (2 / scale)
        radius = residual.hypot(scale)
        return scale / radius / (2 * (scale + radius))
