"""The end of a fit: everything that is known about it, gathered into `Findings`."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch

from lit_linreg.errors import Note
from lit_linreg.solvers.least_squares import Analytic
from lit_linreg.solvers.problem import Fit, Problem
from lit_linreg.stats.covariance import Kind, UndefinedError, estimate_covariance
from lit_linreg.stats.diagnostics import Checks, Diagnostics, InfluenceOption
from lit_linreg.stats.findings import BIAS, AnalyticResult, Findings, SgdResult
from lit_linreg.stats.hypotheses import Hypothesis
from lit_linreg.stats.identification import unidentified
from lit_linreg.stats.inference import Inference, infer
from lit_linreg.stats.notes import problem_notes
from lit_linreg.stats.scoring import SPLITS, Scores, score
from lit_linreg.stats.tracing import make_traces
from lit_linreg.stats.uncertainty import Uncertainty
from lit_linreg.stats.verdict import Training, Verdict, judge
from lit_linreg.terms.prepared import Prepared


def conclude(
    data: Prepared,
    problem: Problem,
    analytic: Analytic,
    kind: Kind,
    training: Training | None,
    hypotheses: Sequence[Hypothesis] = (),
    influence: InfluenceOption = "auto",
) -> tuple[Findings, Uncertainty | None]:
    """`training` is None where SGD was skipped. Every rank must call this."""
    schema, best = data.schema, analytic.fit
    model = best if training is None else training.fit
    mean = Fit.about(best.centre, problem.moments.y_mean, torch.zeros_like(best.weight))
    diagnostics = None if problem.penalised else Diagnostics(data, problem, best, influence)
    scores = score(data, [best, model, mean], diagnostics)
    best_scores, model_scores, baseline = scores.fits

    mse = torch.from_numpy(best_scores.train.mse)
    inference = _inference(data, problem, best, mse, kind, hypotheses)
    checks = Checks() if diagnostics is None else diagnostics.result(mse, kind)

    sgd, verdict = None, Verdict()
    if training is not None:
        sgd = SgdResult(
            **vars(model_scores), epochs=training.epochs, lr=training.lr, batch_size=data.batch_size
        )
        verdict = judge(problem, best, training)

    results = Findings(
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
            **vars(best_scores),
            method=analytic.method,
            condition_number=analytic.condition_number,
            digits=analytic.digits,
            **inference.fields,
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
            *verdict.notes,
        ],
        traces=make_traces(problem, schema, scores.samples, best, training, checks.influence),
        unidentified=list(compress([BIAS, *schema.terms], unidentified(problem).tolist())),
        formula=None if schema.formula is None else schema.formula.text,
        where=schema.where,
    )
    return results, inference.uncertainty


def _inference(
    data: Prepared,
    problem: Problem,
    best: Fit,
    mse: torch.Tensor,
    kind: Kind,
    hypotheses: Sequence[Hypothesis],
) -> Inference:
    codes = data.provenance.cluster_codes
    try:
        covariance = estimate_covariance(problem, data.train, best, mse, kind, codes)
    except UndefinedError as reason:
        absent = "standard errors or tests" if hypotheses else "standard errors"
        return Inference({}, [Note("no_standard_errors", f"No {absent}: {reason}.")])
    return infer(problem, covariance, data.schema, hypotheses)


def _row_counts(data: Prepared) -> dict[str, int]:
    counts = {name: data.sizes.get(name, 0) for name in SPLITS}
    counts["dropped"] = data.provenance.dropped
    if data.schema.where is not None:
        counts["excluded"] = data.provenance.excluded
    return counts


def _negative_r2(problem: Problem, targets: tuple[str, ...], scores: Scores) -> list[Note]:
    analytic, baseline = scores.fits[0].test, scores.fits[-1].test
    if analytic is None or baseline is None or not (analytic.r2 < 0).any():
        return []
    at = int(np.nanargmin(analytic.r2))
    if analytic.mse[at] < baseline.mse[at]:
        ending = "which the fit still beats"
    elif problem.path is None:
        ending = "and the fit does not beat that either: try --model.ridge auto"
    else:
        ending = "and even the best ridge does not beat that: the terms do not predict these rows"
    message = (
        f"Test R2 is negative: it compares the fit with the test rows' own mean of {targets[at]} "
        f"({scores.samples['test'].y_mean[at]:.3g}), which no model knows. Predicting the training "
        f"mean ({float(problem.moments.y_mean[at]):.3g}) scores {baseline.r2[at]:z.2f}, {ending}."
    )
    return [Note("negative_test_r2", message)]
