"""MSE, RMSE, MAE and R2 for each target, weighted, from centred float64 sums.

The further scores of a Huber or quantile fit.

The scores of a fit, as results.json has them.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import Metric

from lit_linreg.engine.linalg.moments import CONSTANT_SPREAD
from lit_linreg.engine.solvers.objective import HUBER_THRESHOLD, Loss


class RegressionMetrics(Metric):
    """torchmetrics' own R2 takes raw float32 sums, which cancel for a target far from zero."""

    full_state_update = False
    sums: Tensor  # (6, k): weight, origin, mean less origin, squares about the mean, SSE, SAE

    def __init__(self, targets: int, sync_on_compute: bool = True) -> None:
        super().__init__(sync_on_compute=sync_on_compute)
        self.add_state("sums", torch.zeros(6, targets, dtype=torch.float64), dist_reduce_fx=None)

    def update(self, predicted: Tensor, y: Tensor, weight: Tensor | None = None) -> None:
        if not len(y):
            return
        weight = torch.ones_like(y[:, 0]) if weight is None else weight
        total, error, shifted = weight.sum(), predicted - y, y - y[0]
        mean = weight @ shifted / total.clamp(min=1e-300)
        sums = [weight @ part for part in ((shifted - mean).square(), error.square(), error.abs())]
        self.sums = _merge(self.sums, torch.stack([total.expand_as(mean), y[0], mean, *sums]))

    def merge(self, other: "RegressionMetrics") -> None:
        self.sums = _merge(self.sums, other.sums)

    def compute(self) -> dict[str, Tensor]:
        """R2 is NaN for a constant target."""
        merged, *others = self.sums.reshape(-1, *self.sums.shape[-2:])  # one for each rank
        for other in others:
            merged = _merge(merged, other)
        weight, origin, _, squares, squared_error, absolute_error = merged
        varies = (squares / weight).sqrt() > CONSTANT_SPREAD * origin.abs()
        return {
            "mse": squared_error / weight,
            "rmse": (squared_error / weight).sqrt(),
            "mae": absolute_error / weight,
            "r2": torch.where(varies, 1 - squared_error / squares, torch.nan),
        }


def _merge(a: Tensor, b: Tensor) -> Tensor:
    """Chan's update. Either side may be empty."""
    weight, origin = a[0] + b[0], torch.where(a[0] > 0, a[1], b[1])
    step, share = (b[1] - origin) + b[2] - a[2], b[0] / weight.clamp(min=1e-300)
    squares = a[3] + b[3] + step.square() * a[0] * share
    return torch.stack([weight, origin, a[2] + step * share, squares, a[4] + b[4], a[5] + b[5]])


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


Array = NDArray[np.float64]


@dataclass(frozen=True)
class Metrics:
    """One value for each target."""

    mse: Array
    rmse: Array
    mae: Array
    r2: Array


@dataclass(frozen=True)
class QuantileMetrics(Metrics):
    pinball: Array
    below: Array  # the share of the rows whose target is below its prediction


@dataclass(frozen=True)
class HuberMetrics(Metrics):
    huber: Array  # the loss, at the analytic fit's scale
    outliers: Array  # how many rows lie beyond the threshold


def metrics_record(values: dict[str, Array]) -> Metrics:
    """Of the kind that has these scores."""
    if "pinball" in values:
        return QuantileMetrics(**values)
    return HuberMetrics(**values) if "huber" in values else Metrics(**values)


@dataclass(frozen=True)
class FoldScores(Metrics):
    """On rows that a fold did not train on."""

    rows: int
    metrics: Metrics = field(metadata={"json": "inline"})  # the same, with a robust loss's own

    @classmethod
    def of(cls, metrics: Metrics, **more: Any) -> Self:
        return cls(metrics.mse, metrics.rmse, metrics.mae, metrics.r2, metrics=metrics, **more)


@dataclass(frozen=True)
class CrossValidation(FoldScores):
    """Over the out-of-fold rows together."""

    folds: int
    split: str
    optimistic: bool  # the same folds chose an alpha
    per_fold: list[FoldScores]


@dataclass(frozen=True)
class Scored:
    weight: Array  # (targets, terms)
    bias: Array  # (targets,)
    train: Metrics
    val: Metrics | None
    test: Metrics | None
    objective: Array | None = field(default=None, kw_only=True)  # on the training rows
    # For targets that are logarithms, and NaN for the others: Duan's factor, and each split's
    # scores in the units of the column itself.
    smearing: Array | None = field(default=None, kw_only=True)
    original_units: dict[str, Metrics] | None = field(default=None, kw_only=True)
