"""Weighted scores of predictions, summed batch by batch in float64.

`Scorer` is the one way to score. The end of a fit, cross-validation and a Trainer's validation and
test loops all use it. It keeps its sums in a torchmetrics metric, which holds them on the device
and adds them up over the ranks.
"""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lit_linreg.engine.linalg.moments import CONSTANT_SPREAD
from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.rows import Batch, zeros
from lit_linreg.engine.solvers.losses import Loss, RobustLoss, SquaredLoss
from lit_linreg.engine.terms.formula import in_original_units
from lit_linreg.engine.terms.schema import Schema

# A divisor that stands in for a total weight of zero, so that empty sums stay finite.
TINY_WEIGHT = 1e-300
SQUARED_LOSS = SquaredLoss()


@dataclass(frozen=True)
class OriginalUnits:
    """The conversion from each target of the form log(y) back to the units of y.

    Attributes:
        schema: The schema, which says which targets are logarithms.
        smearing: (k,) Duan's smearing factor of each target, or (fits, k) for several fits.
    """

    schema: Schema
    smearing: Tensor


class Scorer:
    """Adds up the scores of predictions, for each target, over batches and ranks.

    The scores are `mse`, `rmse`, `mae` and `r2`, followed by the loss's own `metric_names`. Classes
    also have `accuracy`, which is one number for all the targets.

    Args:
        targets: The number of targets, k.
        ranks: The processes that share the rows, and the device on which to sum.
        loss: The loss that the model was fitted under.
        scale: (k,) Huber's scale, without which Huber's own scores are left out. For a quantile,
            a row whose residual is within this size (by default 0) is not counted as below the fit.
        fits: The number of fits whose predictions come side by side. Scoring several fits at once
            is quicker than scoring each by itself.
        original_units: If this is given, each target log(y) is scored in the units of y, and the
            other targets score NaN.
        has_classes: Whether the targets are the indicators of classes.
    """

    def __init__(
        self,
        targets: int,
        ranks: Ranks,
        *,
        loss: Loss = SQUARED_LOSS,
        scale: Tensor | None = None,
        fits: int = 1,
        original_units: OriginalUnits | None = None,
        has_classes: bool = False,
    ) -> None:
        self._fits = fits
        self._units = None
        if original_units is not None:
            smearing = original_units.smearing.reshape(fits, targets).to(ranks.device)
            self._units = OriginalUnits(original_units.schema, smearing)

        is_distributed = ranks.size > 1
        lacks_scale = loss.has_scale and scale is None
        if isinstance(loss, RobustLoss) and not lacks_scale:
            scale = zeros(targets) if scale is None else scale
            self._sums: RegressionMetrics = RobustMetrics(loss, scale.repeat(fits), is_distributed)
        elif has_classes:
            self._sums = ClassificationMetrics(targets, fits, is_distributed)
        else:
            self._sums = RegressionMetrics(fits * targets, is_distributed)
        self._sums.to(ranks.device)

    def add(self, predicted: Tensor, batch: Batch) -> None:
        """Add a batch of rows and its predictions, which are shaped (n, fits * k).

        If absorbed effects were taken out of the batch, they are first added back to both the
        predictions and the targets.
        """
        y = batch.y
        if batch.offset is not None:
            predicted = predicted + batch.offset.repeat(1, self._fits)
            y = y + batch.offset
        if self._units is not None:
            originals = self._units.schema.originals
            by_fit = predicted.unflatten(1, self._units.smearing.shape)  # (n, fits, k)
            predicted = in_original_units(originals, by_fit, self._units.smearing).flatten(1)
            y = in_original_units(originals, y)
        if self._fits > 1:
            y = column_major(y, copies=self._fits)
        self._sums.update(predicted, y, batch.weight)

    def merge(self, other: "Scorer") -> None:
        """Add the rows that another scorer with the same settings has seen on this rank."""
        self._sums.merge(other._sums)

    def compute(self) -> dict[str, Tensor]:
        """Return each score (fits * k,) by its name, on the CPU. Every rank must call this.

        The accuracy is shaped (fits,).
        """
        # torchmetrics warns if this rank has had no rows, which is no fault here.
        with warnings.catch_warnings(action="ignore"):
            scores = self._sums.compute()
        return {name: values.cpu().reshape(-1) for name, values in scores.items()}


def column_major(y: Tensor, copies: int = 1) -> Tensor:
    """Return copies of `y` (n, k) side by side, (n, copies * k), with each column contiguous."""
    return y.T.repeat(copies, 1).T


class _Sums(NamedTuple):
    """The weighted sums of some rows, each shaped (k,). Stacked, they are a metric's state.

    The target's mean is held as `origin + mean_offset`, where the origin is the first row's value.
    A target that lies far from zero then loses no digits.
    """

    weight: Tensor
    origin: Tensor
    mean_offset: Tensor
    centred_squares: Tensor
    squared_error: Tensor
    absolute_error: Tensor


class RegressionMetrics(Metric):
    """Weighted MSE, RMSE, MAE and R2 for each target, from centred float64 sums.

    torchmetrics' own R2 is not used because it takes uncentred float32 sums, which cancel for a
    target that lies far from zero.
    """

    full_state_update = False
    sums: Tensor  # (6, k), or (ranks, 6, k) while the ranks are synchronised

    def __init__(self, targets: int, sync_on_compute: bool = True) -> None:
        super().__init__(sync_on_compute=sync_on_compute)
        self.add_state("sums", zeros(len(_Sums._fields), targets), dist_reduce_fx=None)

    def update(self, predicted: Tensor, y: Tensor, weight: Tensor | None = None) -> None:
        """Add rows, given their predictions and targets (n, k) and any sample weights (n,)."""
        if not len(y):
            return
        weight = torch.ones_like(y[:, 0]) if weight is None else weight
        total_weight = weight.sum()
        error = predicted - y
        shifted = y - y[0]
        mean_offset = weight @ shifted / total_weight.clamp(min=TINY_WEIGHT)
        batch_sums = _Sums(
            weight=total_weight.expand_as(mean_offset),
            origin=y[0],
            mean_offset=mean_offset,
            centred_squares=weight @ (shifted - mean_offset).square(),
            squared_error=weight @ error.square(),
            absolute_error=weight @ error.abs(),
        )
        self.sums = torch.stack(_merge_sums(_Sums(*self.sums), batch_sums))

    def merge(self, other: "RegressionMetrics") -> None:
        """Add the rows that another metric of the same class has seen on this rank."""
        self.sums = torch.stack(_merge_sums(_Sums(*self.sums), _Sums(*other.sums)))

    def compute(self) -> dict[str, Tensor]:
        """Return each score (k,) by its name. R2 is NaN for a constant target."""
        first_rank, *other_ranks = self.sums.reshape(-1, *self.sums.shape[-2:])
        sums = _Sums(*first_rank)
        for rank_sums in other_ranks:
            sums = _merge_sums(sums, _Sums(*rank_sums))
        mse = sums.squared_error / sums.weight
        target_sd = (sums.centred_squares / sums.weight).sqrt()
        varies = target_sd > CONSTANT_SPREAD * sums.origin.abs()
        return {
            "mse": mse,
            "rmse": mse.sqrt(),
            "mae": sums.absolute_error / sums.weight,
            "r2": torch.where(varies, 1 - sums.squared_error / sums.centred_squares, torch.nan),
        }


def _merge_sums(a: _Sums, b: _Sums) -> _Sums:
    """Return the sums of two sets of rows together, by Chan's formula. Either may be empty."""
    weight = a.weight + b.weight
    origin = torch.where(a.weight > 0, a.origin, b.origin)
    mean_difference = (b.origin - origin) + b.mean_offset - a.mean_offset
    share_of_b = b.weight / weight.clamp(min=TINY_WEIGHT)
    squares_between = mean_difference.square() * a.weight * share_of_b
    return _Sums(
        weight=weight,
        origin=origin,
        mean_offset=a.mean_offset + mean_difference * share_of_b,
        centred_squares=a.centred_squares + b.centred_squares + squares_between,
        squared_error=a.squared_error + b.squared_error,
        absolute_error=a.absolute_error + b.absolute_error,
    )


class ClassificationMetrics(RegressionMetrics):
    """`RegressionMetrics` of the indicators of classes, with the accuracy of each of several fits.

    The accuracy is the weighted share of the rows whose own class has the highest score. A tie goes
    to the first class, and a score that is not finite makes the accuracy NaN.
    """

    correct: Tensor  # (fits,) the weight of the rows that are predicted correctly
    total: Tensor  # (fits,) the weight of all the rows, summed alike so that a perfect fit scores 1

    def __init__(self, classes: int, fits: int, sync_on_compute: bool = True) -> None:
        super().__init__(fits * classes, sync_on_compute)
        self._shape = (fits, classes)
        self.add_state("correct", zeros(fits), dist_reduce_fx="sum")
        self.add_state("total", zeros(fits), dist_reduce_fx="sum")

    def update(self, predicted: Tensor, y: Tensor, weight: Tensor | None = None) -> None:
        super().update(predicted, y, weight)
        weight = torch.ones_like(y[:, 0]) if weight is None else weight
        highest, chosen = predicted.unflatten(1, self._shape).max(2)  # (n, fits)
        # Adding absorbed effects back can leave an indicator a rounding error away from 0 or 1.
        is_correct = y.gather(1, chosen).round().where(highest.isfinite(), torch.nan)
        self.correct = self.correct + weight @ is_correct
        self.total = self.total + weight @ torch.ones_like(is_correct)

    def merge(self, other: RegressionMetrics) -> None:
        assert isinstance(other, ClassificationMetrics)
        super().merge(other)
        self.correct = self.correct + other.correct
        self.total = self.total + other.total

    def compute(self) -> dict[str, Tensor]:
        return super().compute() | {"accuracy": self.correct / self.total}


class RobustMetrics(RegressionMetrics):
    """`RegressionMetrics` with the two further scores of a Huber or a quantile fit.

    The first is the mean loss. The second is the number of outliers for Huber, and for a quantile
    the weighted share of the rows that lie below the fit. `scale` (k,) is as for `Scorer`.
    """

    scale: Tensor
    robust_sums: Tensor  # (3, k): the weight, the loss, and the outliers or the weight below

    def __init__(self, loss: RobustLoss, scale: Tensor, sync_on_compute: bool = True) -> None:
        super().__init__(len(scale), sync_on_compute)
        self._loss = loss
        self.register_buffer("scale", scale, persistent=False)
        self.add_state("robust_sums", zeros(3, len(scale)), dist_reduce_fx="sum")

    def update(self, predicted: Tensor, y: Tensor, weight: Tensor | None = None) -> None:
        super().update(predicted, y, weight)
        residual = y - predicted
        weight = torch.ones_like(y[:, 0]) if weight is None else weight
        loss = weight @ self._loss.exact(residual, self.scale)
        count = self._loss.count(residual, self.scale, weight)
        batch_sums = torch.stack([weight.sum().expand_as(loss), loss, count])
        self.robust_sums = self.robust_sums + batch_sums

    def merge(self, other: RegressionMetrics) -> None:
        assert isinstance(other, RobustMetrics)
        super().merge(other)
        self.robust_sums = self.robust_sums + other.robust_sums

    def compute(self) -> dict[str, Tensor]:
        weight, loss, count = self.robust_sums
        loss_name, count_name = self._loss.metric_names
        reported_count = count / weight if self._loss.count_is_share else count
        return super().compute() | {loss_name: loss / weight, count_name: reported_count}
