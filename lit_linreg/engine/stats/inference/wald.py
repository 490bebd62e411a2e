"""From a covariance to what analysts read: t, p, intervals and F, or why they are withheld.

F tests: of the whole fit, of each factor, and of the user's hypotheses.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from scipy import special
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import norms
from lit_linreg.engine.linalg.rows import zeros
from lit_linreg.engine.solvers.problem import Problem
from lit_linreg.engine.stats.inference.aliased import (
    name_coefficients,
    null_directions,
    unidentified,
)
from lit_linreg.engine.stats.inference.covariance import Covariance, Uncertainty, Wald
from lit_linreg.engine.stats.inference.hypotheses import Hypothesis
from lit_linreg.engine.stats.records import FTest
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import Note, listing

ORTHOGONAL = 1e-8  # a smaller cosine than this is rounding error


def overall_f(problem: Problem, covariance: Covariance) -> Wald:
    """That every weight is zero."""
    if not problem.kept.any():
        return _absent(covariance)
    effects = covariance.fit.weight[:, problem.kept] @ problem.upper.T
    axes = torch.eye(covariance.coordinates.parameters, dtype=torch.float64)[:, int(problem.bias) :]
    involved = torch.cat([torch.tensor([False]), problem.kept])
    return covariance.wald_along(axes, effects, involved)


def f_tests(
    problem: Problem,
    covariance: Covariance,
    hypotheses: Sequence[Hypothesis],
    groups: dict[str, range],
) -> tuple[list[FTest], list[Note]]:
    """The user's, and then one for each factor of several terms."""
    null, tests, notes = null_directions(problem), [], []

    def record(text: str, wald: Wald, df: int, factor: str | None = None) -> None:
        f = wald.f.numpy()
        tests.append(FTest(text, f, df, special.fdtrc(df, covariance.t_freedom, f), factor))

    for hypothesis in hypotheses:
        contrasts = hypothesis.contrasts
        if ((contrasts @ null).abs() > ORTHOGONAL * (contrasts.abs() @ null.abs())).any():
            wald = _absent(covariance, "it is about terms that are aliased or not identified")
        else:
            wald = covariance.wald(contrasts, hypothesis.values)
        record(hypothesis.text, wald, len(contrasts))
        if wald.obstacle:
            notes.append(Note("not_tested", f"No test of {hypothesis.text}: {wald.obstacle}."))
    for factor, places in groups.items():
        if len(places) > 1:
            contrasts = _identified_contrasts(problem, null, places)
            wald = covariance.wald(contrasts) if len(contrasts) else _absent(covariance)
            record(f"{factor} = 0", wald, len(contrasts), factor)
    return tests, notes


def _identified_contrasts(problem: Problem, null: Tensor, places: range) -> Tensor:
    """All that the data can say of these terms. Its test compares with a fit without them."""
    own = slice(1 + places.start, 1 + places.stop)
    size = norms(problem.factor[:, places.start : places.stop])
    size = torch.where(size > 0, size, 1)
    blocked = null[own][:, null[own].any(0)] * size[:, None]  # with every term of length 1
    free = torch.eye(len(places), dtype=torch.float64)
    if blocked.shape[1]:
        axes, values, _ = torch.linalg.svd(blocked / norms(blocked))
        free = axes[:, int((values > ORTHOGONAL).sum()) :].T
    contrasts = zeros(len(free), len(null))
    contrasts[:, own] = free * size
    return contrasts


def _absent(covariance: Covariance, obstacle: str = "") -> Wald:
    return Wald(torch.full_like(covariance.residual_sd, torch.nan), obstacle)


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
