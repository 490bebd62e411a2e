"""The end of a fit: everything that is known about it, gathered into `Results`."""

from itertools import compress
from typing import Any

import numpy as np
import torch

from lit_linreg.callbacks.inference import inference_fields
from lit_linreg.callbacks.scoring import score
from lit_linreg.descent import CONVERGED_GAP
from lit_linreg.diagnosis import problem_notes
from lit_linreg.errors import Note, counted
from lit_linreg.linalg.problem import Fit, Problem, trace_ridge
from lit_linreg.linalg.uncertainty import Kind, Uncertainty, UndefinedError, estimate_uncertainty
from lit_linreg.regressor import Regressor
from lit_linreg.report.results import (
    AnalyticResult,
    Metrics,
    Results,
    RidgeTrace,
    Sample,
    Scored,
    SgdResult,
    Traces,
)


def conclude(
    model: Regressor, kind: Kind, history: list[list[float]]
) -> tuple[Results, Uncertainty | None]:
    """`history` has a gap, weight and bias for each epoch. Every rank must call this."""
    data, problem, analytic = model.job.data, model.job.problem, model.job.analytic
    schema, moments, best = data.schema, problem.moments, analytic.fit
    mean = Fit.about(best.centre, moments.y_mean, torch.zeros_like(best.weight))
    fits = [best, model.current_fit(), mean]
    scores, splits = score(data, fits), ("train", "val", "test")

    def scored(place: int) -> dict[str, Any]:
        metrics = {name: scores[name][0][place] if name in scores else None for name in splits}
        return {"weight": fits[place].weight.numpy(), "bias": fits[place].bias.numpy(), **metrics}

    notes = [*data.account.notes, *problem_notes(problem, analytic, schema)]
    uncertainty, inference = None, {}
    try:
        mse = torch.from_numpy(scores["train"][0][0].mse)
        codes = data.account.cluster_codes
        uncertainty = estimate_uncertainty(problem, data.train, best, mse, kind, codes)
        inference = inference_fields(problem, uncertainty)
    except UndefinedError as reason:
        notes.append(Note("no_standard_errors", f"No standard errors: {reason}."))
    if "test" in scores:
        notes += _negative_r2(schema.targets, scores["test"][0], scores["test"][1], mean)

    sgd, gap, coefficient_gap = None, None, None
    if model.options.solver == "sgd":
        gap, coefficient_gap = problem.gap(fits[1], best), problem.coefficient_gap(fits[1], best)
        rate = model.descent.rate(max(0, model.epochs - 1))
        sgd = SgdResult(**scored(1), epochs=model.epochs, lr=rate, batch_size=data.batch_size)
        if not gap <= CONVERGED_GAP:
            message = (
                f"SGD has not converged after {counted(model.epochs, 'epoch')}: its gap to the "
                f"analytic solution is {gap:.1e}. {model.descent.advice(model.epochs)}"
            )
            notes.append(Note("not_converged", message))

    samples = {name: sample for name, (_, sample) in scores.items()}
    results = Results(
        data=data.account.name,
        solver=model.options.solver,
        targets=list(schema.targets),
        terms=schema.terms,
        columns={column.name: column.kind for column in schema.columns},
        reference_levels=schema.reference_levels,
        aliased=list(compress(schema.terms, (~problem.kept).tolist())),
        has_bias=problem.bias,
        ridge=problem.ridge.numpy(),
        rows={
            **{name: data.sizes.get(name, 0) for name in splits},
            "dropped": data.account.dropped,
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
        gap=gap,
        coefficient_gap=coefficient_gap,
        converged=None if gap is None else gap <= CONVERGED_GAP,
        notes=notes,
        traces=_traces(problem, samples, history),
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
        f"({float(mean.height[at]):.3g}) scores {baseline.r2[at]:.2f}, {ending}."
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
