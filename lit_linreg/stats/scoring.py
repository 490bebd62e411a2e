"""Scoring several fits on every split in one pass, and sampling rows for the figures."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from lit_linreg.linalg.rows import Block, Rows, zeros
from lit_linreg.solvers.problem import Fit
from lit_linreg.stats.findings import Metrics, Sample
from lit_linreg.stats.metrics import RegressionMetrics
from lit_linreg.terms.prepared import Prepared

SAMPLE_ROWS = 2000


def score(data: Prepared, fits: Sequence[Fit]) -> dict[str, tuple[list[Metrics], Sample]]:
    """By split. `fits` start with the analytic one and the model's. Every rank must call this."""
    centre = fits[0].centre
    heights, weights = [fit(centre) for fit in fits], [fit.weight for fit in fits]
    stacked = Fit.about(centre, torch.cat(heights), torch.cat(weights)).to(data.train.ranks.device)
    tallies = {n: _Tally(data.train, size, len(fits)) for n, size in data.sizes.items() if size}
    for block, members in data.by_split():
        predicted = torch.cat([stacked(piece.x) for piece in block.pieces()])
        slim = block._replace(x=block.x[:, :1])  # the figures need only the first term
        for name, rows in members.items():
            tallies[name].add(slim.take(rows), predicted[rows])
    return {name: (tally.metrics(), tally.sample(name)) for name, tally in tallies.items()}


class _Tally:
    """Of one split, which has `count` rows over all ranks."""

    def __init__(self, like: Rows, count: int, fits: int) -> None:
        self._ranks, self._targets, self._fits = like.ranks, like.targets, fits
        self._sums = RegressionMetrics(like.targets * fits, sync_on_compute=like.ranks.size > 1)
        self._sums.to(like.ranks.device)
        self._stride, self._seen = -(-count // SAMPLE_ROWS), 0
        self._picks = [zeros(0, 3 + 3 * like.targets)]

    def add(self, block: Block, predicted: Tensor) -> None:
        self._sums.update(predicted, block.y.repeat(1, self._fits), block.weight)
        row = block.row
        if row is None:
            row = self._seen + torch.arange(len(block.x), device=block.x.device)
        self._seen += len(row)
        chosen = (row % self._stride == 0).nonzero()[:, 0]
        weight = torch.ones_like(chosen) if block.weight is None else block.weight[chosen]
        both = predicted[chosen, : 2 * self._targets]
        columns = [row[chosen], weight, block.x[chosen], block.y[chosen], both]
        self._picks.append(torch.column_stack(columns).cpu())

    def metrics(self) -> list[Metrics]:
        with warnings.catch_warnings(action="ignore"):  # a rank may have had no rows
            computed = self._sums.compute()
        values = {key: each.cpu().reshape(self._fits, -1).numpy() for key, each in computed.items()}
        return [Metrics(**{key: values[key][fit] for key in values}) for fit in range(self._fits)]

    def sample(self, name: str) -> Sample:
        picked, k = torch.cat(self._ranks.collect(torch.cat(self._picks))), self._targets
        table = picked[picked[:, 0].argsort()].numpy()
        y, analytic, model = (table[:, 3 + part * k : 3 + (part + 1) * k] for part in range(3))
        return Sample(name, table[:, 2], y, table[:, 1], analytic, model)
