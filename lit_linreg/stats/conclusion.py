"""The end of a fit: everything that is known about it, gathered into `Findings`."""

from itertools import compress
from typing import Any

import numpy as np
import torch

from lit_linreg.errors import Note
from lit_linreg.solvers.least_squares import Analytic
from lit_linreg.solvers.problem import Fit, Problem, trace_ridge
from lit_linreg.stats.findings import (
    AnalyticResult,
    Findings,
    Metrics,
    RidgeTrace,
    Sample,
    Scored,
    SgdResult,
    Traces,
)
from lit_linreg.stats.inference import inference_fields
from lit_linreg.stats.notes import problem_notes
from lit_linreg.stats.scoring import score
from lit_linreg.stats.uncertainty import Kind, Uncertainty, UndefinedError, estimate_uncertainty
from lit_linreg.stats.verdict import Training, Verdict, judge
from lit_linreg.terms.prepared import Prepared


def conclude(
    data: Prepared, problem: Problem, analytic: Analytic, kind: Kind, training: Training | None
) -> tuple[Findings, Uncertainty | None]:
    """`training` is None where SGD was skipped. Every rank must call this."""
    schema, moments, best = data.schema, problem.moments, analytic.fit
    mean = Fit.about(best.centre, moments.y_mean, torch.zeros_like(best.weight))
    fits = [best, best if training is None else training.fit, mean]
    scores, splits = score(data, fits), ("train", "val", "test")

    def scored(place: int) -> dict[str, Any]:
        metrics = {name: scores[name][0][place] if name in scores else None for name in splits}
        return {"weight": fits[place].weight.numpy(), "bias": fits[place].bias.numpy(), **metrics}

    notes = [*data.provenance.notes, *problem_notes(problem, analytic, schema)]
    uncertainty, inference = None, {}
    try:
        mse = torch.from_numpy(scores["train"][0][0].mse)
        codes = data.provenance.cluster_codes
        uncertainty = estimate_uncertainty(problem, data.train, best, mse, kind, codes)
        inference = inference_fields(problem, uncertainty)
    except UndefinedError as reason:
        notes.append(Note("no_standard_errors", f"No standard errors: {reason}."))
    if "test" in scores:
        notes += _negative_r2(schema.targets, scores["test"][0], scores["test"][1], mean)

    sgd, verdict = None, Verdict()
    if training is not None:
        sgd = SgdResult(
            **scored(1), epochs=training.epochs, lr=training.lr, batch_size=data.batch_size
        )
        verdict = judge(problem, best, training)

    samples = {name: sample for name, (_, sample) in scores.items()}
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
        rows={
            **{name: data.sizes.get(name, 0) for name in splits},
            "dropped": data.provenance.dropped,
        },
        analytic=AnalyticResult(
            **scored(0),
            method=analytic.method,
            condition_number=analytic.condition_number,
            digits=analytic.digits,
            **inference,
        ),
        sgd=sgd,
        baseline=Scored(**scored(2)),
        gap=verdict.gap,
        coefficient_gap=verdict.coefficient_gap,
        converged=verdict.converged,
        notes=[*notes, *verdict.notes],
        traces=_traces(problem, samples, [] if training is None else training.history),
    )
    return results, uncertainty


def _negative_r2(
    targets: tuple[str, ...], scores: list[Metrics], sample: Sample, mean: Fit
) -> list[Note]:
    analytic, _, baseline = scores
    if not (analytic.r2 < 0).any():
        return []
    at = int(np.nanargmin(analytic.r2))
    own_mean = np.average(sample.y[:, at], weights=sample.weight)
    ending = (
        "which the fit still beats"
        if analytic.mse[at] < baseline.mse[at]
        else "and the fit does not beat that either: try --model.ridge auto"
    )
    message = (
        f"Test R2 is negative: it compares the fit with the test rows' own mean of {targets[at]} "
        f"({own_mean:.3g}), which no model knows. Predicting the training mean "
        f"({float(mean.value_at_centre[at]):.3g}) scores {baseline.r2[at]:.2f}, {ending}."
    )
    return [Note("negative_test_r2", message)]


def _traces(problem: Problem, samples: dict[str, Sample], history: list[list[float]]) -> Traces:
    ridge = None
    if problem.penalised:
        path = problem.path or trace_ridge(problem)
        ridge = RidgeTrace(
            path.alphas.numpy(), path.weights.numpy(), path.scores[:, 0].numpy(), path.criterion
        )
    epochs, moments = np.array(history).reshape(-1, 3), problem.moments
    return Traces(
        samples["train"],
        samples.get("test") or samples.get("val"),
        epochs[:, 0],
        epochs[:, 1:],
        moments.x_mean.numpy(),
        moments.x_spread.numpy(),
        float(problem.curvature[0, 0]),
        ridge,
    )
