"""A fit's statistics as pandas objects, for the members of `Results` that statsmodels also has.

They describe the analytic solution. A coefficient that has no t in the summary has NaN for its
standard error and for all that follows from it. The bias comes first, if the model has one.
"""

from __future__ import annotations

from numbers import Real
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pandas as pd
import torch
from scipy import special

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.stats.inference.combinations import row_index
from lit_linreg.engine.stats.records import BIAS, Scored
from lit_linreg.errors import InputError

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

# A value for each coefficient is a Series, or a DataFrame if there are several targets.
ByTerm: TypeAlias = "pd.Series[float] | pd.DataFrame"
# A value for each target is a number, or a Series by target if there are several.
ByTarget: TypeAlias = "float | pd.Series[float]"


def bias_and_weights(results: Results, record: Scored | None, suffix: str = "") -> Floats:
    """Return a pair of fields, such as `bias_se` and `weight_se`, as one array (k, 1 + p).

    It is all NaN if the record or its fields are None.
    """
    weights = getattr(record, f"weight{suffix}", None)
    if weights is None:
        return np.full((len(results.targets), 1 + len(results.terms)), np.nan)
    return np.column_stack([getattr(record, f"bias{suffix}"), weights])


def usable_errors(results: Results) -> Floats:
    """Return the standard errors (k, 1 + p), with NaN wherever the summary shows none."""
    errors = bias_and_weights(results, results.analytic, "_se")
    return np.where(np.isnan(bias_and_weights(results, results.analytic, "_t")), np.nan, errors)


def by_term(results: Results, values: Floats) -> ByTerm:
    """Label values (k, 1 + p) with the names of the coefficients and of the targets."""
    frame = pd.DataFrame(
        values[:, _first(results) :].T, index=_names(results), columns=results.targets
    )
    return frame.iloc[:, 0] if len(results.targets) == 1 else frame


def by_target(results: Results, values: Floats | None) -> ByTarget:
    """Label values (k,) with the names of the targets, if there are several. None gives NaN."""
    if values is None:
        values = np.full(len(results.targets), np.nan)
    if len(values) == 1:
        return float(values[0])
    return pd.Series(values, index=results.targets, copy=True)


def r_squared(results: Results) -> Floats:
    """Return the training R2 (k,).

    Least squares with no bias is compared with predicting zero, as in R and statsmodels, and as
    in `adjusted_r2`.
    """
    scores = results.analytic.train
    if results.has_bias or results.loss != "mse":
        return scores.r2
    mean_square = results.baseline.train.mse + results.baseline.bias**2
    return 1 - scores.mse / np.where(mean_square > 0, mean_square, np.nan)


def confidence_intervals(results: Results, alpha: float) -> pd.DataFrame:
    """Return each coefficient's interval at the level 1 - alpha, in `lower` and `upper`."""
    if not isinstance(alpha, Real) or not 0 < alpha < 1:
        raise InputError(
            f"alpha must be between 0 and 1, such as 0.05 for 95% intervals, not {alpha!r}."
        )
    fit = results.analytic
    t_freedom = fit.degrees_of_freedom if fit.clusters is None else fit.clusters - 1
    critical_t = np.nan if t_freedom is None else -special.stdtrit(t_freedom, alpha / 2)
    coefficients = bias_and_weights(results, fit)[:, _first(results) :].ravel()
    half_widths = critical_t * usable_errors(results)[:, _first(results) :].ravel()
    return pd.DataFrame(
        {"lower": coefficients - half_widths, "upper": coefficients + half_widths},
        index=row_index(results.targets, _names(results)),
    )


def covariance_frame(results: Results) -> pd.DataFrame:
    """Return the covariance of the coefficients, with a block of rows for each target."""
    if results.traces.is_wide:
        raise InputError(
            f"A wide fit has no covariance: {results.estimates.why_no_covariance}. A table of NaN "
            f"for its {len(results.terms):,} terms would be too large to return."
        )
    names = _names(results)
    first = _first(results)
    matrices = np.full((len(results.targets), len(names), len(names)), np.nan)
    covariance = results.estimates.covariance
    if covariance is not None:
        for target, errors in enumerate(torch.from_numpy(usable_errors(results))):
            is_withheld = errors.isnan()
            matrix = covariance.matrix(target).masked_fill(
                is_withheld | is_withheld[:, None], torch.nan
            )
            matrices[target] = matrix[first:, first:].numpy()
    return pd.DataFrame(
        matrices.reshape(-1, len(names)), index=row_index(results.targets, names), columns=names
    )


def _first(results: Results) -> int:
    """Return the index in [bias, weight] of the first coefficient that the model has."""
    return 0 if results.has_bias else 1


def _names(results: Results) -> list[str]:
    return [BIAS, *results.terms][_first(results) :]
