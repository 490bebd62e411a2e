"""Scoring several fits on a split in one pass, and sampling its rows for the figures."""

import warnings
from collections.abc import Sequence

import torch

from lit_linreg.linalg.problem import Fit
from lit_linreg.linalg.rows import Rows, zeros
from lit_linreg.metrics import RegressionMetrics
from lit_linreg.report.results import Metrics, Sample

SAMPLE_ROWS = 2000


def score(name: str, rows: Rows, count: int, fits: Sequence[Fit]) -> tuple[list[Metrics], Sample]:
    """`fits` start with the analytic one and the model's. `count` is the rows over all ranks."""
    centre, k, device = fits[0].centre, rows.targets, rows.ranks.device
    heights, weights = [fit(centre) for fit in fits], [fit.weight for fit in fits]
    stacked = Fit.about(centre, torch.cat(heights), torch.cat(weights)).to(device)
    metrics = RegressionMetrics(k * len(fits), sync_on_compute=rows.ranks.size > 1).to(device)
    stride, seen, picks = -(-count // SAMPLE_ROWS), 0, [zeros(0, 3 + 3 * k)]
    for block in rows:
        predicted = stacked(block.x)
        metrics.update(predicted, block.y.repeat(1, len(fits)), block.weight)
        row = (
            torch.arange(seen, seen + len(block.x), device=device)
            if block.row is None
            else block.row
        )
        seen += len(row)
        chosen = (row % stride == 0).nonzero()[:, 0]
        weight = torch.ones_like(chosen) if block.weight is None else block.weight[chosen]
        columns = [
            row[chosen],
            weight,
            block.x[chosen, 0],
            block.y[chosen],
            predicted[chosen, : 2 * k],
        ]
        picks.append(torch.column_stack(columns).cpu())
    with warnings.catch_warnings(action="ignore"):  # a rank may have had no rows
        values = {
            key: value.cpu().reshape(-1, k).numpy() for key, value in metrics.compute().items()
        }
    picked = torch.cat(rows.ranks.collect(torch.cat(picks)))
    table = picked[picked[:, 0].argsort()].numpy()
    y, analytic, model = (table[:, 3 + part * k : 3 + (part + 1) * k] for part in range(3))
    scores = [
        Metrics(**{key: value[at] for key, value in values.items()}) for at in range(len(fits))
    ]
    return scores, Sample(name, table[:, 2], y, table[:, 1], analytic, model)
