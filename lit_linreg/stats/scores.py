"""The scores of a fit, as results.json has them."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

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
