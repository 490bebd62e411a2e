"""Gathering what the figures draw."""

import numpy as np
import torch

from lit_linreg.solvers.problem import Fit, Problem
from lit_linreg.solvers.ridge import search_ridge
from lit_linreg.stats.traces import Curve, InfluenceTable, PenaltyTrace, Sample, Traces
from lit_linreg.stats.verdict import Training, converged_gap
from lit_linreg.terms.expansion import terms_along
from lit_linreg.terms.schema import Schema

CURVE_POINTS = 500


def make_traces(
    problem: Problem,
    schema: Schema,
    samples: dict[str, Sample],
    best: Fit,
    training: Training | None,
    influence: InfluenceTable | None,
) -> Traces:
    history = np.array([] if training is None else training.history).reshape(-1, 3)
    model = best if training is None else training.fit
    return Traces(
        train=samples["train"],
        held_out=samples.get("test") or samples.get("val"),
        gaps=history[:, 0],
        converged_gap=converged_gap(problem),
        path=history[:, 1:],
        x_mean=problem.moments.x_mean.numpy(),
        x_spread=problem.moments.x_spread.numpy(),
        curvature=float(problem.curvature[0, 0]),
        penalty=_penalty(problem),
        groups=schema.groups,
        originals=[None if each is None else each.name for each in schema.originals],
        curve=_curve(schema, samples, best, model),
        influence=influence,
    )


def _penalty(problem: Problem) -> PenaltyTrace | None:
    """The search for an alpha. That of ridge is cheap enough to show for a given alpha too."""
    path = problem.path
    if path is None and problem.ridge.any() and not problem.lasso.any():
        _, path = search_ridge(problem)
    if path is None:
        return None
    return PenaltyTrace(
        path.alphas.numpy(), path.weights.numpy(), path.scores.numpy(), path.criterion
    )


def _curve(schema: Schema, samples: dict[str, Sample], best: Fit, model: Fit) -> Curve | None:
    """Over the range of all rows: for a model of one column, or else of one term."""
    x = np.concatenate([sample.x for sample in samples.values()])
    if schema.formula is not None and schema.only_column is not None:
        # The rows' own values too, where a skewed column has most of its shape.
        along = np.union1d(np.linspace(x.min(), x.max(), CURVE_POINTS), x[:: 1 + len(x) // 200])
        name, terms = schema.only_column.name, terms_along(schema, torch.from_numpy(along))
    elif len(schema.terms) == 1 and not schema.absorbed:
        along = np.array([x.min(), x.max()])
        name, terms = schema.terms[0], torch.from_numpy(along)[:, None]
    else:
        return None
    return Curve(name, along, best(terms)[:, 0].numpy(), model(terms)[:, 0].numpy())
