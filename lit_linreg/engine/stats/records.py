"""The record of a fit. Its fields are those of results.json, in the data's own units.

What a fit keeps for its summary, its figures and influence.csv. It is not in results.json.
"""

import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_linreg.engine.stats.metrics import Array, Scored

EXTREMES = 10  # a sample has this many rows from each end of the values that are drawn


@dataclass(frozen=True)
class InfluenceTable:
    """Every training row, in the order of the input."""

    row: NDArray[np.int64]  # (rows,) its place there, from 1
    residual: Array  # (rows, targets)
    leverage: Array  # (rows,)
    cooks_distance: Array  # (rows, targets)


@dataclass(frozen=True)
class Sample:
    """Rows of one split, in the order of the input: all, or evenly spaced ones and the extremes."""

    split: str
    x: Array  # (rows,) the model's only column, or else the first term
    y: Array  # (rows, targets)
    weight: Array  # (rows,)
    analytic: Array  # (rows, targets) predictions
    model: Array
    row: Array  # (rows,) place among the rows used
    leverage: Array  # (rows,) zero where it was not computed
    even: NDArray[np.bool_]  # (rows,) false for a row that is here only for being extreme
    y_mean: Array  # (targets,) of the whole split
    mean_weight: float  # likewise


@dataclass(frozen=True)
class Curve:
    """The first target's predictions along the model's only column."""

    column: str
    x: Array
    analytic: Array
    model: Array


@dataclass(frozen=True)
class PenaltyTrace:
    alphas: Array
    weights: Array  # (alphas, terms) of the first target
    scores: Array  # (alphas,)
    criterion: str


@dataclass(frozen=True)
class Traces:
    train: Sample
    held_out: Sample | None
    gaps: Array  # at the start and after each epoch
    converged_gap: float
    path: Array  # (epochs + 1, 2) the first weight and bias likewise
    x_mean: Array
    x_spread: Array
    curvature: float  # the first weight's penalty is curvature * weight^2
    penalty: PenaltyTrace | None
    groups: dict[str, range]  # the places among the terms of each column's, or each product's
    originals: list[str | None]  # for each target, the column that it is the logarithm of
    curve: Curve | None = None
    influence: InfluenceTable | None = None


BIAS = "(bias)"
STATISTICS = ("se", "t", "p", "lower", "upper")


@dataclass(frozen=True)
class SgdResult(Scored):
    epochs: int
    lr: float
    batch_size: int


@dataclass(frozen=True)
class FTest:
    hypothesis: str
    f: Array  # (targets,)
    df: int  # the number of restrictions
    p: Array
    factor: str | None = None  # the factor whose terms are all tested; None for a user's test


@dataclass(frozen=True)
class ResidualTest:
    """One value for each target."""

    statistic: Array
    df: Array
    p: Array


@dataclass(frozen=True)
class InfluentialRow:
    row: int  # its place in the input, from 1
    residual: float
    standardized_residual: float
    leverage: float
    cooks_distance: float


@dataclass(frozen=True)
class AnalyticResult(Scored):
    """Where uncertainty is undefined its fields are None; where one term has none they are NaN."""

    method: str
    condition_number: float
    digits: float
    standard_errors: str | None = None
    degrees_of_freedom: int | None = None
    clusters: int | None = None
    weight_se: Array | None = None
    weight_t: Array | None = None
    weight_p: Array | None = None
    weight_lower: Array | None = None  # of the 95% interval
    weight_upper: Array | None = None
    bias_se: Array | None = None
    bias_t: Array | None = None
    bias_p: Array | None = None
    bias_lower: Array | None = None
    bias_upper: Array | None = None
    residual_sd: Array | None = None
    adjusted_r2: Array | None = None
    f_statistic: Array | None = None
    f_p: Array | None = None
    duality_gap: Array | None = None  # a proven bound on its own gap, where it has no closed form
    passes: int | None = None  # over the rows, for a robust loss
    scale: Array | None = None  # Huber's
    tests: list[FTest] = field(default_factory=list)
    vif: Array | None = None  # (terms,)
    breusch_pagan: ResidualTest | None = None
    reset: ResidualTest | None = None
    influential: list[list[InfluentialRow]] | None = None  # by target, the most influential first
    within_r2: Array | None = None  # of what absorbed effects leave of the training rows
    singletons: int | None = None  # training rows that have such an effect to themselves


@dataclass(frozen=True)
class Rank:
    host: str
    device: str


@dataclass(frozen=True)
class RanOn:
    """The hardware of a fit, and its speed."""

    strategy: str
    backend: str | None  # of the collectives; None for a single process
    seconds: float
    rows_per_second: float
    ranks: list[Rank]


def plain(value: Any) -> Any:
    """As JSON holds it, with null for what is not finite."""
    if is_dataclass(value):
        record: dict[str, Any] = {}
        for each in fields(value):
            if (how := each.metadata.get("json", True)) == "inline":
                record |= plain(getattr(value, each.name))
            elif how:
                record[each.name] = plain(getattr(value, each.name))
        return record
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
