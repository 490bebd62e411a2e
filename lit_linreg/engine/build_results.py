"""The end of a fit: everything that is worked out about it, gathered into `Results`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lit_linreg.engine.results import Results
from lit_linreg.engine.solvers.losses import QuantileLoss
from lit_linreg.engine.solvers.problem import Fit, Problem, ReferenceSolution
from lit_linreg.engine.solvers.solve import excess
from lit_linreg.engine.stats.convergence import Training, Verdict, judge_convergence
from lit_linreg.engine.stats.diagnostics.checks import Diagnostics, FitChecker, InfluenceOption
from lit_linreg.engine.stats.diagnostics.serial_correlation import check_serial_correlation
from lit_linreg.engine.stats.inference.aliased import null_directions, unidentified
from lit_linreg.engine.stats.inference.combinations import Estimates
from lit_linreg.engine.stats.inference.covariance import covariance
from lit_linreg.engine.stats.inference.estimators import UndefinedError
from lit_linreg.engine.stats.inference.hypotheses import Hypothesis
from lit_linreg.engine.stats.inference.infer import Inference, Uncertainty, infer
from lit_linreg.engine.stats.inference.instruments import (
    EstimateCovariance,
    check_instruments,
    on_actual_terms,
)
from lit_linreg.engine.stats.inference.kinds import KINDS, KindName
from lit_linreg.engine.stats.likelihood import likelihood
from lit_linreg.engine.stats.notes import problem_notes
from lit_linreg.engine.stats.plot_data import make_traces
from lit_linreg.engine.stats.records import BIAS, AnalyticResult, Scored, SgdResult
from lit_linreg.engine.stats.scoring import (
    SPLITS,
    Fits,
    cross_validate,
    negative_r2_notes,
    score_fits,
    scoring_scale,
)
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.errors import Note


def build_results(
    data: Dataset,
    problem: Problem,
    analytic: ReferenceSolution,
    kind: KindName,
    training: Training | None,
    hypotheses: Sequence[Hypothesis] = (),
    influence: InfluenceOption = "auto",
    lags: int | None = None,
) -> tuple[Results, Uncertainty | None]:
    """Score, test and check a finished fit. Every rank must call this.

    Args:
        data: The rows of every split.
        problem: The objective on the training rows.
        analytic: The analytic solution of that problem.
        kind: The kind of standard error.
        training: The outcome of SGD, or None if it did not run.
        hypotheses: The user's hypotheses about the coefficients.
        influence: Whether to look for influential rows, as in `AnalyticSolution`.
        lags: The number of lags, if the kind of standard error needs time.

    Returns:
        The results, and the `Uncertainty` that prediction intervals are computed from. The latter
        is None if the fit gives no intervals.
    """
    schema = data.schema
    loss = problem.loss
    is_plain_least_squares = (
        loss.is_quadratic and not problem.penalised and data.instrumented is None
    )

    # 1. Score the fits on every split. For unpenalised least squares, the same pass collects the
    #    sums of the diagnostics, unless effects are absorbed, whose leverage is not known.
    checker = None
    if is_plain_least_squares and data.absorption is None:
        checker = FitChecker(data, problem, analytic, influence)
    scale = scoring_scale(loss, analytic)
    scores = score_fits(data, _fits_to_score(analytic, training), loss, scale, checker)
    mse = torch.from_numpy(scores.analytic.train.mse)
    # The MSE that was summed from the rows is more accurate than the one from the moments.
    minimum = mse if is_plain_least_squares else analytic.objective

    # 2. Cross-validate, if the user asked for folds.
    cv, cv_notes = cross_validate(data, problem, scale)

    # 3. Compute the standard errors and the tests.
    estimate = partial(covariance, kind=kind, cluster_counts=data.provenance.clusters, lags=lags)
    inference = _inference(data, problem, analytic, mse, kind, hypotheses, estimate)
    instruments = check_instruments(data, analytic.fit, mse, inference, estimate)

    # 4. Finish the diagnostics.
    diagnostics = Diagnostics()
    if checker is not None:
        diagnostics = checker.result(mse, kind, reported=inference.coefficients)
    serial = check_serial_correlation(data, problem, analytic.fit, inference)

    # 5. Compare SGD with the analytic solution.
    sgd_result = None
    verdict = Verdict()
    mismatch = data.mismatch_with_steps()
    if training is not None:
        sgd_excess = excess(problem, data.train, analytic, training.fit)
        sgd_result = _sgd_result(scores.model, minimum + sgd_excess, training, data.batch_size)
        verdict = judge_convergence(
            problem, analytic, training, sgd_excess, same_rows=mismatch is None
        )

    # 6. Put it all together.
    analytic_result = _analytic_result(scores.analytic, minimum, analytic, inference, diagnostics)
    analytic_result = replace(
        analytic_result,
        durbin_watson=serial.durbin_watson,
        first_stage=instruments.first_stage,
        sargan=instruments.sargan,
    )
    if data.instrumented is not None:  # The count of digits does not cover the first stage.
        analytic_result = replace(analytic_result, digits=math.nan)
    if is_plain_least_squares:
        criteria = likelihood(problem, analytic.fit, mse, scores.log_weight_sum, data.absorption)
        analytic_result = replace(analytic_result, **criteria._asdict())
    absorbed_levels = [] if data.absorption is None else data.absorption.counts.levels
    notes = [
        *data.provenance.notes,
        *([] if mismatch is None else [mismatch]),
        *problem_notes(problem, analytic, schema, absorbed_levels=sum(absorbed_levels)),
        *inference.notes,
        *instruments.notes,
        *serial.notes,
        *diagnostics.notes,
        *negative_r2_notes(problem, schema, scores, absorbed_levels=sum(absorbed_levels)),
        *cv_notes,
        *verdict.notes,
    ]
    traces = make_traces(
        on_actual_terms(problem, data),
        schema,
        scores.samples,
        analytic.fit,
        training,
        diagnostics.influence_table,
    )
    given_names = {split: table.name for split, table in data.provenance.given.items()}
    results = Results(
        data=data.provenance.name,
        solver="analytic" if training is None else "sgd",
        targets=list(schema.targets),
        terms=schema.terms,
        columns={column.name: column.kind for column in schema.columns},
        reference_levels=schema.reference_levels,
        aliased=_names(schema.terms, ~problem.kept),
        has_bias=problem.bias,
        ridge=problem.ridge.numpy(),
        rows=_row_counts(data),
        analytic=_with_absorbed_effects(analytic_result, data, mse),
        sgd=sgd_result,
        baseline=scores.baseline,
        gap=verdict.gap,
        coefficient_gap=verdict.coefficient_gap,
        converged=verdict.converged,
        notes=notes,
        traces=traces,
        schema=schema,
        estimates=inference.estimates,
        unidentified=_coefficient_names(schema.terms, unidentified(problem)),
        formula=None if schema.formula is None else schema.formula.text,
        where=schema.where,
        loss=loss.name,
        quantile=loss.quantile if isinstance(loss, QuantileLoss) else None,
        lasso=problem.lasso.numpy(),
        cv=cv,
        absorbed=dict(zip(schema.absorbed, absorbed_levels, strict=True)),
        understated=_coefficient_names(schema.terms, torch.tensor(inference.understated)),
        val_data=given_names.get("val"),
        test_data=given_names.get("test"),
    )
    return results, inference.uncertainty


def _names(terms: Sequence[str], mask: Tensor) -> list[str]:
    return [terms[index] for index in mask.nonzero()[:, 0].tolist()]


def _coefficient_names(terms: Sequence[str], mask: Tensor) -> list[str]:
    """Return the names that a mask over [bias, weight] selects. The mask may be empty."""
    return [*_names([BIAS], mask[:1]), *_names(terms, mask[1:])]


def _fits_to_score(analytic: ReferenceSolution, training: Training | None) -> Fits:
    fit = analytic.fit
    return Fits(
        analytic=fit,
        model=fit if training is None else training.fit,
        baseline=Fit.about(fit.centre, analytic.constant, torch.zeros_like(fit.weight)),
    )


def _inference(
    data: Dataset,
    problem: Problem,
    analytic: ReferenceSolution,
    mse: Tensor,
    kind: KindName,
    hypotheses: Sequence[Hypothesis],
    estimate: EstimateCovariance,
) -> Inference:
    """Return the standard errors and tests, or only a note that says why there are none."""
    rows = data.residual_rows(analytic.fit.weight)
    try:
        estimated = estimate(problem, rows, analytic, mse=mse, absorption=data.absorption)
    except UndefinedError as reason:
        missing = "standard errors or tests" if hypotheses else "standard errors"
        estimates = Estimates(
            analytic.fit, null_directions(problem), covariance=None, why_no_covariance=str(reason)
        )
        return Inference(
            [Note("no_standard_errors", f"There are no {missing}, because {reason}.")], estimates
        )
    inference = infer(problem, estimated, data.schema, hypotheses)
    if not data.provenance.clusters or KINDS[kind].needs_clusters:
        return inference
    # In R's sandwich package, HC1 beside a cluster means clustered errors.
    message = (
        f"The standard errors are {KINDS[kind].title}, so they ignore the clusters of "
        "--data.cluster. For clustered errors, leave out --analytic.standard_errors."
    )
    return replace(inference, notes=[*inference.notes, Note("clusters_unused", message)])


def _sgd_result(
    scores: Scored, objective: Tensor, training: Training, batch_size: int
) -> SgdResult:
    return SgdResult(
        **vars(replace(scores, objective=objective.numpy())),
        epochs=training.epochs,
        lr=training.lr,
        batch_size=batch_size,
    )


def _analytic_result(
    scores: Scored,
    objective: Tensor,
    analytic: ReferenceSolution,
    inference: Inference,
    diagnostics: Diagnostics,
) -> AnalyticResult:
    """Copy all that is known about the analytic solution into the flat record of results.json."""
    result = AnalyticResult(
        **vars(replace(scores, objective=objective.numpy())),
        method=analytic.method,
        condition_number=analytic.condition_number,
        digits=analytic.digits,
        duality_gap=None if analytic.duality_gap is None else analytic.duality_gap.numpy(),
        passes=analytic.passes,
        scale=None if analytic.scale is None else analytic.scale.numpy(),
        standard_errors=inference.standard_errors,
        degrees_of_freedom=inference.degrees_of_freedom,
        clusters=inference.clusters,
        lags=inference.lags,
        residual_sd=inference.residual_sd,
        adjusted_r2=inference.adjusted_r2,
        f_statistic=inference.f_statistic,
        f_p=inference.f_p,
        tests=inference.tests,
        vif=diagnostics.vif,
        breusch_pagan=diagnostics.breusch_pagan,
        reset=diagnostics.reset,
        influential=diagnostics.influential,
    )
    table = inference.coefficients
    if table is None:
        return result
    return replace(
        result,
        weight_se=table.se[:, 1:],
        weight_t=table.t[:, 1:],
        weight_p=table.p[:, 1:],
        weight_lower=table.lower[:, 1:],
        weight_upper=table.upper[:, 1:],
        bias_se=table.se[:, 0],
        bias_t=table.t[:, 0],
        bias_p=table.p[:, 0],
        bias_lower=table.lower[:, 0],
        bias_upper=table.upper[:, 0],
    )


def _with_absorbed_effects(result: AnalyticResult, data: Dataset, mse: Tensor) -> AnalyticResult:
    """Return `result` with the fields of a fit with absorbed effects, if the data has any.

    The moments describe the rows after the effects were taken out, so an R2 that is computed from
    them is the within R2. Adjusted R2 is rescaled here to the target's whole variance.
    """
    absorption = data.absorption
    if absorption is None:
        return result
    within_variance = data.moments.y_variance
    within_r2 = torch.where(within_variance > 0, 1 - mse / within_variance, torch.nan)
    adjusted_r2 = result.adjusted_r2
    if adjusted_r2 is not None:
        within_share = within_variance / absorption.variance[data.train.terms :]
        adjusted_r2 = 1 - (1 - adjusted_r2) * within_share.numpy()
    return replace(
        result,
        within_r2=within_r2.numpy(),
        singletons=absorption.counts.singletons,
        adjusted_r2=adjusted_r2,
    )


def _row_counts(data: Dataset) -> dict[str, int]:
    counts = {split: data.sizes.get(split, 0) for split in SPLITS}
    counts["dropped"] = data.provenance.dropped
    if data.schema.where is not None:
        counts["excluded"] = data.provenance.excluded
    return counts
