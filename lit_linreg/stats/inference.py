"""From a covariance to what analysts read: t, p, intervals and F, or why they are withheld."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from scipy import special
from torch import Tensor

from lit_linreg.errors import Note, listing
from lit_linreg.solvers.problem import Problem
from lit_linreg.stats.covariance import Covariance
from lit_linreg.stats.ftests import f_tests, overall_f
from lit_linreg.stats.hypotheses import Hypothesis
from lit_linreg.stats.identification import name_coefficients, unidentified
from lit_linreg.stats.uncertainty import Uncertainty
from lit_linreg.terms.schema import Schema

LEVEL = 0.95


@dataclass(frozen=True)
class Inference:
    fields: dict[str, Any]  # of `AnalyticResult`
    notes: list[Note]
    uncertainty: Uncertainty | None = None


def infer(
    problem: Problem, covariance: Covariance, schema: Schema, hypotheses: Sequence[Hypothesis]
) -> Inference:
    overall = overall_f(problem, covariance)
    tests, test_notes = f_tests(problem, covariance, hypotheses, schema.groups)
    f_statistic = overall.f.numpy()
    fields = {
        "standard_errors": covariance.kind,
        "degrees_of_freedom": covariance.degrees_of_freedom,
        "clusters": covariance.clusters,
        **_coefficient_fields(covariance, withheld=unidentified(problem) | covariance.invalid),
        "f_statistic": f_statistic,
        "f_p": special.fdtrc(int(problem.kept.sum()), covariance.t_freedom, f_statistic),
        "tests": tests,
    }
    notes = _withheld_notes(problem, covariance, schema)
    if overall.obstacle:
        notes.append(Note("no_f_test", f"No F for the whole fit: {overall.obstacle}."))
    if problem.loss.name != "mse":  # no intervals for new rows follow from these
        kind = "cluster" if covariance.clusters else "sandwich"
        return Inference(fields | {"standard_errors": kind}, notes + test_notes)
    fields["residual_sd"] = covariance.residual_sd.numpy()
    fields["adjusted_r2"] = _adjusted_r2(problem, covariance).numpy()
    return Inference(fields, notes + test_notes, Uncertainty.of(covariance, overall.f))


def _coefficient_fields(covariance: Covariance, withheld: Tensor) -> dict[str, Any]:
    """A `withheld` coefficient keeps the standard error that R gives, but nothing built on it."""
    value, error = covariance.coefficients, covariance.errors
    usable = torch.where(withheld | (error == 0), torch.nan, error)
    half = float(special.stdtrit(covariance.t_freedom, (1 + LEVEL) / 2)) * usable
    t = (value / usable).numpy()
    tables = {
        "se": error.numpy(),
        "t": t,
        "p": 2 * special.stdtr(covariance.t_freedom, -abs(t)),
        "lower": (value - half).numpy(),
        "upper": (value + half).numpy(),
    }
    fields = {}
    for name, table in tables.items():
        fields[f"bias_{name}"], fields[f"weight_{name}"] = table[:, 0], table[:, 1:]
    return fields


def _adjusted_r2(problem: Problem, covariance: Covariance) -> Tensor:
    """Without a bias the comparison is with predicting zero, as in R and statsmodels."""
    moments = problem.moments
    mean_square = moments.y_variance + (moments.y_mean - problem.y_centre).square()
    variance = moments.total_weight * mean_square / (moments.rows - problem.bias)
    return 1 - covariance.residual_sd.square() / variance


def _withheld_notes(problem: Problem, covariance: Covariance, schema: Schema) -> list[Note]:
    notes = []
    exact = covariance.exact & (problem.moments.y_variance > 0)  # a constant has its own note
    if names := listing(compress(schema.targets, exact.tolist())):
        message = f"The fit of {names} is exact but for rounding, so there is no t, p or F."
        notes.append(Note("exact_fit", message))
    if covariance.unseen.any():
        unit = "row" if covariance.clusters is None else "cluster"
        names = name_coefficients(schema, covariance.unseen)
        cause = (
            f"Each rests on a single {unit}, whose noise the fit absorbs, so robust errors "
            "cannot see it."
        )
        if covariance.invalid.any():
            message = f"No valid standard error, and so no t, p or interval, for {names}. {cause}"
            notes.append(Note("errors_withheld", message))
        else:
            message = f"Distrust the standard error, p and interval of {names}, and F. {cause}"
            notes.append(Note("errors_too_small", message))
    rounding = covariance.errors.isnan().any(0) & covariance.fitted & ~covariance.unseen
    if rounding.any() and covariance.two_way:
        message = (
            f"No standard error for {name_coefficients(schema, rounding)}: the two-way variance is "
            "not positive, as can happen with few clusters. Cluster by one column."
        )
        notes.append(Note("errors_withheld", message))
    elif rounding.any():
        message = (
            f"No standard error for {name_coefficients(schema, rounding)}: the robust "
            "estimate is only rounding error, as the residuals that bear on it are zero, cancel, "
            "or are dwarfed by others."
        )
        notes.append(Note("errors_withheld", message))
    elif covariance.is_indefinite:
        message = (
            "Distrust the standard errors: the two-way variance of some combination of the terms "
            "is negative, as can happen with few clusters. Cluster by one column."
        )
        notes.append(Note("errors_too_small", message))
    if covariance.kind != "classical" and covariance.meat is None:
        message = (
            f"With this many targets and terms only each coefficient's own {covariance.kind} error "
            "is kept. Prediction intervals will use classical errors."
        )
        notes.append(Note("classical_intervals", message))
    return notes
