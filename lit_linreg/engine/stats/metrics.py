"""The records that hold a fit's scores. Their field names are those of results.json."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Metrics:
    """The scores of one fit on one set of rows, weighted by the rows' weights.

    Attributes:
        mse: (targets,) The mean squared error.
        rmse: (targets,) The square root of the MSE.
        mae: (targets,) The mean absolute error.
        r2: (targets,) One less the MSE divided by the target's variance on these same rows. It is
            NaN for a constant target.
    """

    mse: Array
    rmse: Array
    mae: Array
    r2: Array


@dataclass(frozen=True)
class QuantileMetrics(Metrics):
    """The scores of a quantile regression.

    Attributes:
        pinball: (targets,) The mean pinball loss.
        below: (targets,) The weighted share of the rows whose target is below its prediction.
    """

    pinball: Array
    below: Array


@dataclass(frozen=True)
class HuberMetrics(Metrics):
    """The scores of a Huber regression.

    Attributes:
        huber: (targets,) The mean Huber loss, at the scale of the analytic fit.
        outliers: (targets,) The number of rows whose residual is beyond Huber's threshold.
    """

    huber: Array
    outliers: Array


def metrics_record(scores: dict[str, Array]) -> Metrics:
    """Return scores that are given by name as the `Metrics` class that has those fields."""
    if "pinball" in scores:
        return QuantileMetrics(**scores)
    if "huber" in scores:
        return HuberMetrics(**scores)
    return Metrics(**scores)


def metrics_of_fit(scores: dict[str, Tensor], fit: int = 0, fits: int = 1) -> Metrics:
    """Return the record of fit number `fit`, from what a `Scorer` of `fits` fits has computed."""
    return metrics_record(
        {name: values.reshape(fits, -1)[fit].numpy() for name, values in scores.items()}
    )


@dataclass(frozen=True)
class Scored:
    """A fit's coefficients in the data's own units, and its scores on each split.

    Attributes:
        weight: (targets, terms) The weights, shaped as in `nn.Linear`.
        bias: (targets,) The intercepts.
        train: The scores on the training rows.
        val: The scores on the validation rows, or None if there are no such rows.
        test: The scores on the test rows, or None if there are no such rows.
        objective: (targets,) The mean training loss plus the penalty. The baseline has None.
        smearing: (targets,) Duan's factor, which corrects exp(prediction) to a mean, for each
            target of the form log(y). It is NaN for other targets, and None if there is no log.
        original_units: The scores of each split in the units of y, with NaN and None likewise.
    """

    weight: Array
    bias: Array
    train: Metrics
    val: Metrics | None
    test: Metrics | None
    objective: Array | None = field(default=None, kw_only=True)
    smearing: Array | None = field(default=None, kw_only=True)
    original_units: dict[str, Metrics] | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class FoldScores(Metrics):
    """The scores of a cross-validation fold, on the rows that it did not train on.

    Attributes:
        rows: The number of rows that were scored.
        metrics: The same scores, together with those of a robust loss. In results.json they appear
            beside the other fields, and not nested.
    """

    rows: int
    metrics: Metrics = field(metadata={"json": "inline"})

    @classmethod
    def of(cls, metrics: Metrics, **other_fields: Any) -> Self:
        """Return a record that takes its four common scores from `metrics`."""
        return cls(
            mse=metrics.mse,
            rmse=metrics.rmse,
            mae=metrics.mae,
            r2=metrics.r2,
            metrics=metrics,
            **other_fields,
        )


@dataclass(frozen=True)
class CrossValidation(FoldScores):
    """The scores of cross-validation, pooled over the held-out rows of all the folds.

    Attributes:
        folds: The number of folds.
        split: How the rows were divided: `random`, `ordered`, `group` or `time`.
        optimistic: Whether a penalty's alpha was chosen with the same folds, which makes the scores
            look a little better than they would on new rows.
        per_fold: The scores of each fold by itself.
    """

    folds: int
    split: str
    optimistic: bool
    per_fold: list[FoldScores]
