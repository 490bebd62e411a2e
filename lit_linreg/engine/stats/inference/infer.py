"""From a covariance to the statistics that analysts read: t, p, F and intervals.

`infer` computes the statistics of the coefficients. One that the data cannot support is NaN, and a
note says why. `Uncertainty` keeps what prediction intervals need after the fit has ended.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import torch
from scipy import special
from torch import Tensor

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.linalg.decompositions import eigh, matmul
from lit_linreg.engine.linalg.rows import Batch
from lit_linreg.engine.solvers.problem import Fit, Problem
from lit_linreg.engine.stats.inference.aliased import (
    name_coefficients,
    null_directions,
    unidentified,
)
from lit_linreg.engine.stats.inference.combinations import Estimates, Statistics
from lit_linreg.engine.stats.inference.covariance import Covariance
from lit_linreg.engine.stats.inference.hypotheses import Hypothesis
from lit_linreg.engine.stats.inference.kinds import KindName
from lit_linreg.engine.stats.inference.wald import f_tests, overall_f_test
from lit_linreg.engine.stats.records import FTest
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import Note, listing


@dataclass(frozen=True)
class Inference:
    """The statistics that follow from a fit's covariance. Any that do not exist are None.

    See `AnalyticResult` for the fields that are not listed here.

    Attributes:
        notes: The reasons why statistics are missing or should be distrusted.
        estimates: What tests need after the fit has ended.
        coefficients: The statistics of each coefficient, shaped (k, 1 + p) with the bias first.
        understated: Whether the error of each of [bias, weight] may be far too small. It is empty
            if there are no errors.
        uncertainty: What prediction intervals need. Only least squares has it.
    """

    notes: list[Note]
    estimates: Estimates
    standard_errors: str | None = None
    degrees_of_freedom: int | None = None
    clusters: int | None = None
    lags: int | None = None
    coefficients: Statistics | None = None
    f_statistic: Floats | None = None
    f_p: Floats | None = None
    tests: list[FTest] = field(default_factory=list)
    residual_sd: Floats | None = None
    adjusted_r2: Floats | None = None
    understated: list[bool] = field(default_factory=list)
    uncertainty: "Uncertainty | None" = None


def infer(
    problem: Problem, covariance: Covariance, schema: Schema, hypotheses: Sequence[Hypothesis]
) -> Inference:
    """Compute each coefficient's t, p and interval, the overall F, and the tests of hypotheses."""
    overall = overall_f_test(problem, covariance)
    tests, test_notes = f_tests(problem, covariance, hypotheses, schema.groups)
    notes = _standard_error_notes(problem, covariance, schema)
    if overall.why_absent:
        message = f"There is no F test of the whole model, because {overall.why_absent}."
        notes.append(Note("no_f_test", message))

    # Only least squares has a model of the noise, which these three rest on.
    residual_sd = None
    adjusted_r2 = None
    uncertainty = None
    standard_errors: str = covariance.kind
    if problem.loss.is_quadratic:
        residual_sd = covariance.residual_sd.numpy()
        adjusted_r2 = _adjusted_r2(problem, covariance).numpy()
        uncertainty = _uncertainty(covariance, overall.f)
    elif covariance.kind == "hc1":  # That name belongs to least squares.
        standard_errors = "sandwich"

    withheld = unidentified(problem) | covariance.invalid
    understated = covariance.estimated if covariance.is_indefinite else covariance.understated
    return Inference(
        notes=notes + test_notes,
        estimates=Estimates.of(covariance, null_directions(problem)),
        standard_errors=standard_errors,
        degrees_of_freedom=covariance.degrees_of_freedom,
        clusters=covariance.clusters,
        lags=covariance.lags,
        coefficients=_coefficient_table(covariance, withheld),
        f_statistic=overall.f.numpy(),
        f_p=special.fdtrc(overall.df, covariance.t_freedom, overall.f.numpy()),
        tests=tests,
        residual_sd=residual_sd,
        adjusted_r2=adjusted_r2,
        understated=understated.tolist(),
        uncertainty=uncertainty,
    )


def _coefficient_table(covariance: Covariance, withheld: Tensor) -> Statistics:
    """Return each coefficient's statistics.

    A coefficient in the mask `withheld` (1 + p,) keeps the standard error that R would print, but
    gets no t, p or interval.
    """
    usable_errors = torch.where(withheld | (covariance.errors == 0), torch.nan, covariance.errors)
    table = Statistics.of(covariance.coefficients, usable_errors, covariance.t_freedom)
    return replace(table, se=covariance.errors.numpy())


def _adjusted_r2(problem: Problem, covariance: Covariance) -> Tensor:
    """Return the adjusted R2 of each target.

    A model with no bias is compared with predicting zero, not the mean, as in R and statsmodels.
    """
    moments = problem.moments
    if not len(problem.kept) and not moments.absorbed:  # The formula would leave a rounding error.
        return torch.zeros_like(moments.y_variance).masked_fill(moments.y_variance == 0, torch.nan)
    mean_square = moments.y_variance + (moments.y_mean - problem.y_centre).square()
    variance = moments.total_weight * mean_square / (moments.rows - problem.bias)
    return 1 - covariance.residual_sd.square() / variance


# ---- Prediction intervals


@dataclass(frozen=True)
class Uncertainty:
    """All that prediction intervals need from a least-squares fit, without its training rows.

    For target t, the covariance of [value_at_centre, weight] is scale[t]^2 root[t] root[t]'.
    Checkpoints store the fields by name.

    Attributes:
        kind: The kind of standard error.
        fit: The analytic fit, on which the intervals are centred.
        root: (k, 1 + p, m) A square root of each target's covariance. Its first dimension is 1
            where all targets share it, as they do with classical errors.
        scale: (k,) The factor that multiplies each target's root.
        residual_sd: (k,) The standard deviation of the noise in a row of weight 1.
        f_statistic: (k,) Wald's F for the hypothesis that every weight is zero.
        kept: (1 + p,) False for an aliased term, and for a bias that is absent or absorbed.
        degrees_of_freedom: The training rows less the parameters.
        clusters: The number of clusters, or None if the errors are not clustered.
        errors: (k, 1 + p) The standard errors of [bias, weight]. A checkpoint of format 1 lacks
            them, and they are then computed from `root`.
    """

    kind: KindName
    fit: Fit
    root: Tensor
    scale: Tensor
    residual_sd: Tensor
    f_statistic: Tensor
    kept: Tensor
    degrees_of_freedom: int
    clusters: int | None
    errors: Tensor | None = None

    @property
    def t_freedom(self) -> int:
        """The degrees of freedom of the t distribution that the intervals use."""
        return self.degrees_of_freedom if self.clusters is None else self.clusters - 1

    @property
    def weight_se(self) -> Tensor:
        """The standard errors of the weights, shaped (targets, terms). An aliased term has NaN."""
        if self.errors is not None:
            return self.errors[:, 1:]
        errors = self.scale[:, None] * self.root[:, 1:].square().sum(2).sqrt()
        return errors.where(self.kept[1:], torch.nan)

    @property
    def bias_se(self) -> Tensor:
        """The standard error of each target's bias, or NaN if no bias was estimated."""
        if self.errors is not None:
            return self.errors[:, 0]
        origin = torch.zeros_like(self.fit.centre)[None]
        return self.mean_se(origin)[0].where(self.kept[0], torch.nan)

    def mean_se(self, x: Tensor) -> Tensor:
        """Return the standard errors of the fitted values at `x`, shaped (rows, targets)."""
        centred = x.to(self.root.device) - self.fit.centre
        # One target at a time, because a single product would hold k copies of the batch.
        lengths = [torch.addmm(root[0], centred, root[1:]).norm(dim=1) for root in self.root]
        return (self.scale * torch.stack(lengths, dim=1)).to(x.device)

    def quantile(self, level: float) -> float:
        """Return the critical value of t for a two-sided interval at a level such as 0.95."""
        return float(special.stdtrit(self.t_freedom, (1 + level) / 2))

    def interval(self, block: Batch, level: float) -> tuple[Tensor, Tensor]:
        """Return the lower and upper bounds of the prediction intervals, shaped (rows, targets).

        A new row's target lies between them with probability `level`, if its noise is normal and
        has the variance residual_sd^2 divided by the row's weight.
        """
        noise_sd = self.residual_sd.to(block.x.device)
        if block.weight is not None:
            noise_sd = noise_sd / block.weight.sqrt()[:, None]
        half_width = self.quantile(level) * self.mean_se(block.x).hypot(noise_sd)
        predicted = self.fit.to(block.x.device)(block.x)
        return predicted - half_width, predicted + half_width


def _uncertainty(covariance: Covariance, f_statistic: Tensor) -> Uncertainty:
    """Return the covariance in the form that a checkpoint keeps.

    If a sandwich was too large to hold, prediction intervals get the classical covariance.
    """
    basis = covariance.coordinates.basis
    if covariance.meat is None:
        root = basis[None]
        scale = covariance.residual_sd
    else:
        root = torch.stack([matmul(basis, _matrix_square_root(meat)) for meat in covariance.meat])
        scale = (~covariance.is_exact_fit).double()
    return Uncertainty(
        kind=covariance.kind,
        fit=covariance.fit,
        root=root,
        scale=scale,
        residual_sd=covariance.residual_sd,
        f_statistic=f_statistic,
        kept=covariance.estimated,
        degrees_of_freedom=covariance.degrees_of_freedom,
        clusters=covariance.clusters,
        errors=covariance.errors,
    )


def _matrix_square_root(symmetric: Tensor) -> Tensor:
    """Return a matrix R with R R' equal to `symmetric`, taking negative eigenvalues as zero."""
    eigenvalues, eigenvectors = eigh(symmetric)
    root: Tensor = eigenvectors * eigenvalues.clamp(min=0).sqrt()
    return root


# ---- Notes


def _standard_error_notes(problem: Problem, covariance: Covariance, schema: Schema) -> list[Note]:
    return [
        *_exact_fit_notes(problem, covariance, schema),
        *_understated_error_notes(covariance, schema),
        *_non_positive_variance_notes(covariance, schema),
        *_classical_interval_notes(covariance),
    ]


def _exact_fit_notes(problem: Problem, covariance: Covariance, schema: Schema) -> list[Note]:
    # A constant target is fitted exactly too, but has a note of its own.
    is_exact = covariance.is_exact_fit & (problem.moments.y_variance > 0)
    names = listing(compress(schema.targets, is_exact.tolist()))
    if not names:
        return []
    message = (
        f"The model fits {names} exactly (up to rounding), so it has no t values, p-values or F "
        "test."
    )
    return [Note("exact_fit", message)]


def _understated_error_notes(covariance: Covariance, schema: Schema) -> list[Note]:
    if not covariance.understated.any():
        return []
    names = name_coefficients(schema, covariance.understated)
    unit = "row" if covariance.clusters is None else "cluster"
    if covariance.lags:
        unit = "row or short span of one series"
    cause = (
        f"Each depends on a single {unit}. The model fits the noise there, so robust standard "
        "errors cannot measure it."
    )
    if covariance.invalid.any():
        message = f"There is no valid standard error, t, p or interval for {names}. {cause}"
        return [Note("errors_withheld", message)]
    message = f"Do not trust the F test, or the standard error, p and interval of {names}. {cause}"
    return [Note("errors_too_small", message)]


def _non_positive_variance_notes(covariance: Covariance, schema: Schema) -> list[Note]:
    """Return a note if a robust or clustered variance is negative, or is only rounding error."""
    missing = covariance.errors.isnan().any(0) & covariance.estimated & ~covariance.understated
    if missing.any() and covariance.two_way:
        message = (
            f"There is no standard error for {name_coefficients(schema, missing)}, because the "
            "two-way clustered variance is not positive. This can happen with few clusters. Give "
            "--data.cluster only one column."
        )
        return [Note("errors_withheld", message)]
    if missing.any():
        message = (
            f"There is no standard error for {name_coefficients(schema, missing)}, because the "
            "robust estimate is only rounding error. The residuals that it depends on are zero, "
            "cancel out, or are tiny compared with the others."
        )
        return [Note("errors_withheld", message)]
    if covariance.is_indefinite:
        message = (
            "Do not trust the standard errors: the two-way clustered variance is negative for some "
            "combination of the terms. This can happen with few clusters. Give --data.cluster only "
            "one column."
        )
        return [Note("errors_too_small", message)]
    return []


def _classical_interval_notes(covariance: Covariance) -> list[Note]:
    if not covariance.is_sandwich or covariance.meat is not None:
        return []
    message = (
        "Prediction intervals will use classical standard errors. With this many targets and "
        f"terms, only each coefficient's own {covariance.kind} standard error is kept, and not the "
        "covariances."
    )
    return [Note("classical_intervals", message)]
