"""The further scores of a Huber or quantile fit."""

import torch
from torch import Tensor

from lit_linreg.solvers.losses import HUBER_THRESHOLD, Loss
from lit_linreg.stats.metrics import RegressionMetrics


class RobustMetrics(RegressionMetrics):
    """`scale` (k,) is Huber's, or for a quantile the residual that counts as being on the fit."""

    robust_sums: Tensor  # (3, k): the weight, the loss, and the outliers or the weight below

    def __init__(self, loss: Loss, scale: Tensor, sync_on_compute: bool = True) -> None:
        super().__init__(len(scale), sync_on_compute)
        self._loss = loss
        self.scale: Tensor
        self.register_buffer("scale", scale, persistent=False)
        sums = torch.zeros(3, len(scale), dtype=torch.float64)
        self.add_state("robust_sums", sums, dist_reduce_fx="sum")

    def update(self, predicted: Tensor, y: Tensor, weight: Tensor | None = None) -> None:
        super().update(predicted, y, weight)
        residual = y - predicted
        weight = torch.ones_like(y[:, 0]) if weight is None else weight
        loss = weight @ self._loss.exact(residual, self.scale)
        if self._loss.name == "huber":
            count = (residual.abs() > HUBER_THRESHOLD * self.scale).double().sum(0)
        else:
            count = weight @ (residual < -self.scale).double()
        self.robust_sums = self.robust_sums + torch.stack(
            [weight.sum().expand_as(loss), loss, count]
        )

    def merge(self, other: RegressionMetrics) -> None:
        assert isinstance(other, RobustMetrics)
        super().merge(other)
        self.robust_sums = self.robust_sums + other.robust_sums

    def compute(self) -> dict[str, Tensor]:
        weight, loss, count = self.robust_sums
        if self._loss.name == "huber":
            return super().compute() | {"huber": loss / weight, "outliers": count}
        return super().compute() | {"pinball": loss / weight, "below": count / weight}
