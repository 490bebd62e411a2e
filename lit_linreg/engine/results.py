"""The findings of a fit, as users get them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lit_linreg.engine.report.markup import as_html
from lit_linreg.engine.report.summary import summary, summary_sections
from lit_linreg.engine.stats.metrics import Array, CrossValidation, Scored
from lit_linreg.engine.stats.records import (
    BIAS,
    STATISTICS,
    AnalyticResult,
    RanOn,
    SgdResult,
    Traces,
    plain,
)
from lit_linreg.errors import Note

FORMAT = 1


@dataclass(frozen=True, repr=False)
class Results:
    """Print it for the summary; `to_frame()` gives the coefficients, and `to_dict()` the JSON."""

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

    def __repr__(self) -> str:
        return summary(self)

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        return as_html(summary_sections(self))
