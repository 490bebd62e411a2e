"""The records inside `Results`: the scores, each solver's fit, its tests and its hardware.

Their field names are those of results.json, and their values are in the data's own units.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Self

import numpy as np
from torch import Tensor

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.terms.term_names import TermNames

# The name of the bias wherever it is listed among the terms.
BIAS = "(bias)"
# Each of these has two fields in `AnalyticResult`, such as `weight_se` and `bias_se`.
STATISTICS = ("se", "t", "p", "lower", "upper")


# ---- Scores


@dataclass(frozen=True)
class Metrics:
    """The scores of one fit on one set of rows. The means are weighted by the sample weights.

    Attributes:
        mse: (targets,) The mean squared error.
        rmse: (targets,) The square root of the MSE.
        mae: (targets,) The mean absolute error.
        r2: (targets,) One less the MSE divided by the target's variance on these same rows. It is
            NaN for a constant target.
    """

    mse: Floats
    rmse: Floats
    mae: Floats
    r2: Floats


@dataclass(frozen=True)
class QuantileMetrics(Metrics):
    """The scores of a quantile regression.

    Attributes:
        pinball: (targets,) The mean pinball loss.
        below: (targets,) The weighted share of the rows whose target is below its prediction.
    """

    pinball: Floats
    below: Floats


@dataclass(frozen=True)
class HuberMetrics(Metrics):
    """The scores of a Huber regression.

    Attributes:
        huber: (targets,) The mean Huber loss, at the scale of the analytic fit.
        outliers: (targets,) The number of rows whose residual is beyond Huber's threshold.
    """

    huber: Floats
    outliers: Floats


@dataclass(frozen=True)
class ClassMetrics(Metrics):
    """The scores of a fit of classes. The common scores are those of each class's indicator.

    Attributes:
        accuracy: The weighted share of the rows whose class is predicted correctly.
    """

    accuracy: float


def metrics_record(scores: dict[str, Floats]) -> Metrics:
    """Put named scores into a `Metrics`, or into its subclass for a robust loss or for classes."""
    if "accuracy" in scores:
        by_target = {name: values for name, values in scores.items() if name != "accuracy"}
        return ClassMetrics(**by_target, accuracy=scores["accuracy"].item())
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
            target of the form log(y). It is 1 in a quantile regression, NaN for a target that is
            not a logarithm, and None if no target is one.
        original_units: Each split's scores in the units of y, for the targets of the form log(y).
            Other targets score NaN. It is None if no target is a logarithm.
    """

    weight: Floats
    bias: Floats
    train: Metrics
    val: Metrics | None
    test: Metrics | None
    objective: Floats | None = field(default=None, kw_only=True)
    smearing: Floats | None = field(default=None, kw_only=True)
    original_units: dict[str, Metrics] | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class FoldScores(Metrics):
    """The scores of a cross-validation fold, on the rows that it did not train on.

    Attributes:
        rows: The number of rows that were scored.
        metrics: The same scores, together with those of a robust loss or of classes. In
            results.json they appear beside the other fields, and not nested.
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


# ---- Fits, tests and hardware


@dataclass(frozen=True)
class AnalyticResult(Scored):
    """The analytic solution, with its scores, standard errors, tests and diagnostics.

    A field that does not apply to the fit is None. Within an array, a term or target that has no
    value is NaN.

    Attributes:
        method: The algorithm that found the solution, such as `cholesky` or `qr+refinement`.
        condition_number: The condition number of the centred and scaled terms. A lasso and a wide
            fit have NaN.
        digits: About how many digits of the worst coefficient can be relied on. It is NaN for the
            iterative solvers, and with instruments.
        standard_errors: The kind of standard error. For a robust loss it is `sandwich`,
            `cluster` or `hac`.
        degrees_of_freedom: The training rows less the parameters.
        clusters: The number of clusters. With two cluster columns it is the smaller number.
        weight_se: (targets, terms) The standard errors of the weights.
        weight_t: (targets, terms) The weights divided by their standard errors.
        weight_p: (targets, terms) The two-sided p-values of t.
        weight_lower: (targets, terms) The lower ends of the 95% confidence intervals.
        weight_upper: (targets, terms) The upper ends of those intervals.
        bias_se: (targets,) The standard error of the bias. The next four fields, from `bias_t` to
            `bias_upper`, also match those of the weights.
        residual_sd: (targets,) The standard deviation of the noise in a row of weight 1.
        adjusted_r2: (targets,) The training R2, corrected for the number of parameters.
        f_statistic: (targets,) Wald's F for the hypothesis that every weight is zero.
        f_p: (targets,) The p-value of that F.
        duality_gap: (targets,) For an iterative solver, a proven bound on how far its objective is
            above the minimum, as a fraction of the baseline's objective.
        passes: How many times the solver of a robust loss or a wide fit read the rows, for the
            slowest target.
        scale: (targets,) The scale of the residuals, which Huber's loss fits with the weights.
        tests: The F tests of the user's hypotheses, and then of each factor with several terms.
        vif: (terms,) The variance inflation factors.
        breusch_pagan: The test for noise whose variance depends on the terms.
        reset: Ramsey's RESET test for a relationship that is curved.
        influential: For each target, the rows of greatest Cook's distance, the greatest first.
        within_r2: (targets,) The training R2 after the absorbed effects have been taken out.
        singletons: The number of training rows that have an absorbed effect to themselves.
        llf: (targets,) The log-likelihood of unpenalised least squares, under normal noise.
        aic: (targets,) Akaike's information criterion, 2 * parameters - 2 * llf.
        bic: (targets,) The Bayesian information criterion, log(rows) * parameters - 2 * llf.
        first_stage: With instruments, the test of their strength for each instrumented term.
        sargan: With spare instruments and classical errors, Sargan's test that they all agree.
        lags: The number of lags that `hac` errors allow for.
        durbin_watson: (targets,) The Durbin-Watson statistic of the training rows, if they have
            periods.
    """

    method: str
    condition_number: float
    digits: float
    standard_errors: str | None = None
    degrees_of_freedom: int | None = None
    clusters: int | None = None
    weight_se: Floats | None = None
    weight_t: Floats | None = None
    weight_p: Floats | None = None
    weight_lower: Floats | None = None
    weight_upper: Floats | None = None
    bias_se: Floats | None = None
    bias_t: Floats | None = None
    bias_p: Floats | None = None
    bias_lower: Floats | None = None
    bias_upper: Floats | None = None
    residual_sd: Floats | None = None
    adjusted_r2: Floats | None = None
    f_statistic: Floats | None = None
    f_p: Floats | None = None
    duality_gap: Floats | None = None
    passes: int | None = None
    scale: Floats | None = None
    tests: list["FTest"] = field(default_factory=list)
    vif: Floats | None = None
    breusch_pagan: "ResidualTest | None" = None
    reset: "ResidualTest | None" = None
    influential: list[list["InfluentialRow"]] | None = None
    within_r2: Floats | None = None
    singletons: int | None = None
    llf: Floats | None = None
    aic: Floats | None = None
    bic: Floats | None = None
    first_stage: list["FirstStageTest"] | None = None
    sargan: "ResidualTest | None" = None
    lags: int | None = None
    durbin_watson: Floats | None = None


@dataclass(frozen=True)
class SgdResult(Scored):
    """The weights that SGD reached, with their scores.

    Attributes:
        epochs: The number of epochs that were trained.
        lr: The learning rate of the last epoch.
        batch_size: The rows in a batch, over all ranks.
    """

    epochs: int
    lr: float
    batch_size: int


@dataclass(frozen=True)
class FTest:
    """A Wald F test of a linear hypothesis about the coefficients.

    Attributes:
        hypothesis: The hypothesis as text, such as `a = b = 0`.
        f: (targets,) The F statistic, or NaN where the hypothesis could not be tested.
        df: The number of restrictions in the hypothesis.
        p: (targets,) The p-value.
        factor: The factor whose weights are all tested against zero. A user's test has None.
        estimate: (targets,) For a user's test of one restriction, the estimate of its left side,
            once every term has been moved there. Other tests have None, here and below.
        se: (targets,) The standard error of that estimate.
        lower: (targets,) The lower end of its 95% confidence interval.
        upper: (targets,) The upper end of that interval.
    """

    hypothesis: str
    f: Floats
    df: int
    p: Floats
    factor: str | None = None
    estimate: Floats | None = None
    se: Floats | None = None
    lower: Floats | None = None
    upper: Floats | None = None


@dataclass(frozen=True)
class FirstStageTest:
    """The Wald test that the instruments have no weight in the first stage of one term.

    Attributes:
        term: The instrumented term.
        f: The F statistic, under the fit's kind of standard error. It is infinite if the first
            stage is exact, and NaN if there is no test.
        df: The number of instruments.
        p: The p-value.
        conditional_f: With several instrumented terms, Sanderson and Windmeijer's F for what the
            instruments predict of this one beyond the others. With one, it is None.
    """

    term: str
    f: float
    df: int
    p: float
    conditional_f: float | None = None


@dataclass(frozen=True)
class ResidualTest:
    """A test of the residuals: its statistic, degrees of freedom and p-value for each target."""

    statistic: Floats
    df: Floats
    p: Floats


@dataclass(frozen=True)
class InfluentialRow:
    """A training row that has a large effect on the fit of one target.

    Attributes:
        row: The row's number in the input, counted from 1.
        residual: The target less its fitted value.
        standardized_residual: The residual divided by its own standard error.
        leverage: The row's entry on the diagonal of the hat matrix, between 0 and 1.
        cooks_distance: Cook's measure of how far the fit would move without this row.
    """

    row: int
    residual: float
    standardized_residual: float
    leverage: float
    cooks_distance: float


@dataclass(frozen=True)
class Rank:
    """The machine and the device on which one process of a fit ran."""

    host: str
    device: str


@dataclass(frozen=True)
class RanOn:
    """The hardware that a fit ran on, and its speed.

    Attributes:
        strategy: The name of the Trainer's strategy.
        backend: The backend of torch.distributed, or None for a single process.
        seconds: How long the fit took.
        rows_per_second: The training rows times the epochs, divided by `seconds`.
        ranks: Where each process ran, in the order of the ranks.
    """

    strategy: str
    backend: str | None
    seconds: float
    rows_per_second: float
    ranks: list[Rank]


# ---- As JSON


def plain(value: Any, omitted: Collection[str] = ()) -> Any:
    """Convert a value to the dicts, lists and scalars of JSON, with None for NaN and infinity.

    A dataclass becomes a dict of its fields. A field's metadata can leave it out with
    `{"json": False}`, or merge its own fields into that dict with `{"json": "inline"}`. The fields
    that are named in `omitted` become None, and so do those of the dataclasses in its fields.
    """
    if is_dataclass(value):
        record: dict[str, Any] = {}
        for member in fields(value):
            placement = member.metadata.get("json", True)
            if member.name in omitted:
                record[member.name] = None
            elif placement == "inline":
                record |= plain(getattr(value, member.name))
            elif placement:
                record[member.name] = plain(getattr(value, member.name), omitted)
        return record
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple | TermNames):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
