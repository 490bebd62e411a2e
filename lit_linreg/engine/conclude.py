"""The end of a fit: everything that is known about it, gathered into `Results`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import torch

from lit_linreg.engine.results import Results
from lit_linreg.engine.solvers.problem import Fit, Problem, ReferenceSolution
from lit_linreg.engine.solvers.robust.solve import negligible_residual
from lit_linreg.engine.solvers.solve import excess
from lit_linreg.engine.stats.convergence import Training, Verdict, judge
from lit_linreg.engine.stats.diagnostics.residuals import Checks, Diagnostics, InfluenceOption
from lit_linreg.engine.stats.inference.aliased import unidentified
from lit_linreg.engine.stats.inference.covariance import (
    Kind,
    Uncertainty,
    UndefinedError,
    estimate_covariance,
)
from lit_linreg.engine.stats.inference.hypotheses import Hypothesis
from lit_linreg.engine.stats.inference.m_estimators import robust_covariance
from lit_linreg.engine.stats.inference.wald import Inference, infer
from lit_linreg.engine.stats.notes import problem_notes
from lit_linreg.engine.stats.plot_data import make_traces
from lit_linreg.engine.stats.records import BIAS, AnalyticResult, SgdResult
from lit_linreg.engine.stats.scoring import SPLITS, Scores, cross_validate, score
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.errors import Note


def conclude(
    data: Dataset,
    problem: Problem,
    analytic: ReferenceSolution,
    kind: Kind,
    training: Training | None,
    hypotheses: Sequence[Hypothesis] = (),
    influence: InfluenceOption = "auto",
) -> tuple[Results, Uncertainty | None]:
    """`training` is None where SGD was skipped. Every rank must call this."""
    schema, best = data.schema, analytic.fit
    model = best if training is None else training.fit
    constant = Fit.about(best.centre, analytic.constant, torch.zeros_like(best.weight))
    loss, scale = problem.loss, analytic.scale
    if loss.name == "quantile":
        scale = negligible_residual(analytic)
    is_least_squares = loss.name == "mse" and not problem.penalised
    diagnostics = None
    if is_least_squares and data.absorbed is None:  # the effects' own leverage is not known
        diagnostics = Diagnostics(data, problem, best, influence)
    scores = score(data, [best, model, constant], loss, scale, diagnostics)
    best_scores, model_scores, baseline = scores.fits
    cv, fold_notes = cross_validate(data, problem, scale)

    mse = torch.from_numpy(best_scores.train.mse)
    inference = _inference(data, problem, analytic, mse, kind, hypotheses)
    checks = Checks() if diagnostics is None else diagnostics.result(mse, kind)
    least = mse if is_least_squares else analytic.objective  # the rows have it more exactly

    sgd, verdict = None, Verdict()
    if training is not None:
        above = excess(problem, data.train, analytic, model)
        sgd = SgdResult(
            **vars(replace(model_scores, objective=(least + above).numpy())),
            epochs=training.epochs,
            lr=training.lr,
            batch_size=data.batch_size,
        )
        verdict = judge(problem, analytic, training, above)

    levels = [] if data.absorption is None else data.absorption.counts.levels
    results = Results(
        data=data.provenance.name,
        solver="analytic" if training is None else "sgd",
        targets=list(schema.targets),
        terms=schema.terms,
        columns={column.name: column.kind for column in schema.columns},
        reference_levels=schema.reference_levels,
        aliased=list(compress(schema.terms, (~problem.kept).tolist())),
        has_bias=problem.bias,
        ridge=problem.ridge.numpy(),
        rows=_row_counts(data),
        analytic=AnalyticResult(
            **vars(replace(best_scores, objective=least.numpy())),
            method=analytic.method,
            condition_number=analytic.condition_number,
            digits=analytic.digits,
            duality_gap=None if analytic.duality_gap is None else analytic.duality_gap.numpy(),
            passes=analytic.passes,
            scale=None if analytic.scale is None else analytic.scale.numpy(),
            **inference.fields | _absorbed_fields(data, mse, inference),
            **checks.fields,
        ),
        sgd=sgd,
        baseline=baseline,
        gap=verdict.gap,
        coefficient_gap=verdict.coefficient_gap,
        converged=verdict.converged,
        notes=[
            *data.provenance.notes,
            *problem_notes(problem, analytic, schema),
            *inference.notes,
            *checks.notes,
            *_negative_r2(problem, schema.targets, scores),
            *fold_notes,
            *verdict.notes,
        ],
        traces=make_traces(problem, schema, scores.samples, best, training, checks.influence),
        unidentified=list(compress([BIAS, *schema.terms], unidentified(problem).tolist())),
        formula=None if schema.formula is None else schema.formula.text,
        where=schema.where,
        cv=cv,
        absorbed=dict(zip(schema.absorbed, levels, strict=True)),
        loss=loss.name,
        quantile=loss.quantile if loss.name == "quantile" else None,
        lasso=problem.lasso.numpy(),
    )
    return results, inference.uncertainty


def _inference(
    data: Dataset,
    problem: Problem,
    analytic: ReferenceSolution,
    mse: torch.Tensor,
    kind: Kind,
    hypotheses: Sequence[Hypothesis],
) -> Inference:
    codes = data.provenance.clusters
    try:
        if problem.loss.name == "mse":
            covariance = estimate_covariance(
                problem, data.train, analytic.fit, mse, kind, codes, data.absorption
            )
        else:
            covariance = robust_covariance(problem, data.train, analytic, kind, codes)
    except UndefinedError as reason:
        absent = "standard errors or tests" if hypotheses else "standard errors"
        return Inference({}, [Note("no_standard_errors", f"No {absent}: {reason}.")])
    return infer(problem, covariance, data.schema, hypotheses)


def _absorbed_fields(data: Dataset, mse: torch.Tensor, inference: Inference) -> dict[str, Any]:
    """The moments are of what the effects leave, so an R2 from them is the within one."""
    if (absorption := data.absorption) is None:
        return {}
    within = data.moments.y_variance
    within_r2 = torch.where(within > 0, 1 - mse / within, torch.nan)
    fields = {"within_r2": within_r2.numpy(), "singletons": absorption.counts.singletons}
    if (adjusted := inference.fields.get("adjusted_r2")) is not None:
        share = within / absorption.variance[data.train.terms :]
        fields["adjusted_r2"] = 1 - (1 - adjusted) * share.numpy()
    return fields


def _row_counts(data: Dataset) -> dict[str, int]:
    counts = {name: data.sizes.get(name, 0) for name in SPLITS}
    counts["dropped"] = data.provenance.dropped
    if data.schema.where is not None:
        counts["excluded"] = data.provenance.excluded
    return counts


def _negative_r2(problem: Problem, targets: tuple[str, ...], scores: Scores) -> list[Note]:
    analytic, baseline = scores.fits[0].test, scores.fits[-1].test
    if analytic is None or baseline is None or not (analytic.r2 < 0).any():
        return []
    if problem.loss.name != "mse":  # it does not aim at the mean, so R2 is not its measure
        return []
    at = int(np.nanargmin(analytic.r2))
    if analytic.mse[at] < baseline.mse[at]:
        ending = "which the fit still beats"
    elif problem.path is None:
        penalty = "lasso" if problem.lasso.any() else "ridge"
        ending = f"and the fit does not beat that either: try --model.{penalty} auto"
    else:
        ending = "and even the best alpha does not beat that: the terms do not predict these rows"
    message = (
        f"Test R2 is negative: it compares the fit with the test rows' own mean of {targets[at]} "
        f"({scores.samples['test'].y_mean[at]:.3g}), which no model knows. Predicting the training "
        f"mean ({float(problem.moments.y_mean[at]):.3g}) scores {baseline.r2[at]:z.2f}, {ending}."
    )
    return [Note("negative_test_r2", message)]
