"""The rows that the figures draw: evenly spaced ones, and the extremes that spacing would miss."""

import numpy as np
import torch
from torch import Tensor

from lit_linreg.linalg.rows import Block, Rows, zeros
from lit_linreg.stats.traces import EXTREMES, Sample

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

    def add(self, block: Block, predicted: Tensor, leverage: Tensor | None) -> None:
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
