"""The rows that the figures draw: evenly spaced ones, and the extremes that spacing would miss.

Gathering what the figures draw.
"""

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.linalg.rows import Batch, Rows, zeros
from lit_linreg.engine.solvers.problem import Fit, Problem
from lit_linreg.engine.solvers.ridge import search_ridge
from lit_linreg.engine.stats.convergence import Training, converged_gap
from lit_linreg.engine.stats.records import (
    EXTREMES,
    Curve,
    InfluenceTable,
    PenaltyTrace,
    Sample,
    Traces,
)
from lit_linreg.engine.terms.design_matrix import terms_along
from lit_linreg.engine.terms.schema import Schema

SAMPLE_ROWS = 2000
KEYS = 5  # x, leverage, and the first target's value, prediction and weighted residual


class Sampler:
    """Of one split, which has `count` rows over all ranks.

    A row is held as [keys, row, weight, y, analytic prediction, the model's prediction].
    """

    def __init__(self, like: Rows, count: int) -> None:
        self._ranks, self._targets = like.ranks, like.targets
        self._count, self._sums = count, like.zeros(1 + like.targets)  # of weight, and weight * y
        self._stride = -(-count // SAMPLE_ROWS)
        self._even = [zeros(0, KEYS + 2 + 3 * like.targets)]
        self._extreme = self._even[0]

    def add(self, block: Batch, predicted: Tensor, leverage: Tensor | None) -> None:
        """`predicted` is (n, 2k): by the analytic fit, and by the model."""
        row, y, fitted = block.row, block.y[:, 0], predicted[:, 0]
        assert row is not None
        weight = torch.ones_like(y) if block.weight is None else block.weight
        residual = y - fitted if block.weight is None else (y - fitted) * weight.sqrt()
        x = block.x[:, 0] if block.column is None else block.column
        keys = torch.stack(
            [x, torch.zeros_like(y) if leverage is None else leverage, y, fitted, residual]
        )
        self._sums[0] += weight.sum()
        self._sums[1:] += weight @ block.y

        def held(at: Tensor) -> Tensor:
            columns = [keys[:, at].T, row[at], weight[at], block.y[at], predicted[at]]
            return torch.column_stack(columns).cpu()

        self._even.append(held((row % self._stride == 0).nonzero()[:, 0]))
        if self._stride > 1 and len(beyond := self._beyond(keys)):
            pool = torch.cat([self._extreme, held(beyond[_ends(keys[:, beyond])])])
            self._extreme = pool[_ends(pool[:, :KEYS].T)]

    def sample(self, name: str) -> Sample:
        """Every rank must call this."""
        even = torch.cat(self._ranks.collect(torch.cat(self._even)))
        pool = torch.cat(self._ranks.collect(self._extreme))
        extreme = pool[_ends(pool[:, :KEYS].T)].numpy()
        spaced = even[even[:, KEYS].argsort()].numpy()
        was_even = np.isin(extreme[:, KEYS], spaced[:, KEYS])
        spaced = spaced[~np.isin(spaced[:, KEYS], extreme[:, KEYS])]
        room = min(len(spaced), SAMPLE_ROWS - len(extreme))
        table = np.concatenate([spaced[np.arange(room) * len(spaced) // max(room, 1)], extreme])
        order = table[:, KEYS].argsort()
        table = table[order]
        y, analytic, model = np.split(table[:, KEYS + 2 :], 3, axis=1)
        sums = self._ranks.sum(self._sums).numpy()
        return Sample(
            split=name,
            x=table[:, 0],
            y=y,
            weight=table[:, KEYS + 1],
            analytic=analytic,
            model=model,
            row=table[:, KEYS],
            leverage=table[:, 1],
            even=np.concatenate([np.ones(room, dtype=bool), was_even])[order],
            y_mean=sums[1:] / sums[0],
            mean_weight=sums[0] / self._count,
        )

    def _beyond(self, keys: Tensor) -> Tensor:
        """The rows that beat an extreme so far. This is quicker than ranking them all."""
        if len(self._extreme) < EXTREMES:
            return torch.arange(keys.shape[1], device=keys.device)
        ranked = self._extreme[:, :KEYS].T.sort().values.to(keys.device)
        low, high = ranked[:, EXTREMES - 1, None], ranked[:, -EXTREMES, None]
        return ((keys < low) | (keys > high)).any(0).nonzero()[:, 0]


def _ends(keys: Tensor) -> Tensor:
    """The places of the largest and the smallest few of each key, in `keys` (KEYS, n)."""
    count = min(EXTREMES, keys.shape[1])
    ends = [keys.topk(count, largest=largest).indices for largest in (True, False)]
    places: Tensor = torch.cat(ends).unique()
    return places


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
