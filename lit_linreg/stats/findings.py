"""The record of a fit. Its fields are those of results.json, in the data's own units."""

import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lit_linreg.errors import Note
from lit_linreg.stats.scores import Array, CrossValidation, Scored
from lit_linreg.stats.traces import Traces

FORMAT = 1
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


@dataclass(frozen=True, repr=False)
class Findings:
    """All that is known about a fit. `Results` adds the ways to show it."""

    data: str
    solver: str
    targets: list[str]
    terms: list[str]
    columns: dict[str, str]  # how each was read: number, date or label
    reference_levels: dict[str, str]
    aliased: list[str]
    has_bias: bool
    ridge: Array
    rows: dict[str, int]
    analytic: AnalyticResult
    sgd: SgdResult | None
    baseline: Scored  # predicts the best constant under the loss: for the MSE, the training mean
    gap: float | None
    coefficient_gap: float | None
    converged: bool | None
    notes: list[Note]
    traces: Traces = field(metadata={"json": False})
    ran_on: RanOn | None = None
    unidentified: list[str] = field(default_factory=list)  # kept terms that aliased ones depend on
    formula: str | None = None
    where: str | None = None
    loss: str = "mse"
    quantile: float | None = None
    lasso: Array = field(default_factory=lambda: np.zeros(0))
    cv: CrossValidation | None = None
    absorbed: dict[str, int] = field(default_factory=dict)  # each column's levels in training

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **plain(self)}

    def to_frame(self) -> pd.DataFrame:
        """A row for each target and term. What is absent is NaN."""
        shape = (len(self.targets), 1 + len(self.terms))

        def joined(record: Scored | None, suffix: str = "") -> Array:
            if getattr(record, f"weight{suffix}", None) is None:
                return np.full(shape, np.nan)
            return np.column_stack([getattr(record, part + suffix) for part in ("bias", "weight")])

        columns: dict[str, NDArray[Any]] = {
            "target": np.broadcast_to(np.array(self.targets, dtype=object)[:, None], shape),
            "term": np.broadcast_to(np.array([BIAS, *self.terms], dtype=object), shape),
            "sgd": joined(self.sgd),
            "analytic": joined(self.analytic),
            **{name: joined(self.analytic, f"_{name}") for name in STATISTICS},
        }
        first = int(not self.has_bias)
        return pd.DataFrame({name: values[:, first:].ravel() for name, values in columns.items()})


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
