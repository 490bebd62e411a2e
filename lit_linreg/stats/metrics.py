"""MSE, RMSE, MAE and R2 for each target, weighted, from centred float64 sums."""

import torch
from torch import Tensor
from torchmetrics import Metric

from lit_linreg.linalg.moments import CONSTANT_SPREAD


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
