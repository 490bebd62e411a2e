"""Newey and West's sandwich, which allows for noise that is correlated over time within a unit.

With L lags, the meat is the sum over all pairs of rows of one unit, s and t, of

    max(0, 1 - |period[s] - period[t]| / (L + 1)) * influence[s] * influence[t]'

Those are Bartlett's weights. Let a window of L + 1 periods slide over the unit's series. Two rows
are together in L + 1 - |period[s] - period[t]| of its positions, so the meat is also the sum of the
squares of the windows' totals, divided by L + 1. That form is used here: it can give no negative
variance, and it takes no longer with more lags. A period that has no training row adds nothing to
a window, so gaps are respected.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.linalg.offload import offload_device
from lit_linreg.engine.linalg.rows import Batch, Rows, block_rows, zeros
from lit_linreg.engine.linalg.single_group import NO_GROUP
from lit_linreg.engine.stats.inference.estimators import Estimator
from lit_linreg.engine.stats.inference.sandwich import FullLeverageRows, Sandwich, empty_meat
from lit_linreg.engine.stats.time_order import Stretch, in_time_order

MAX_LAGS = 1_000_000  # The rows of one window are held in memory.
TARGETS_PER_PASS = 8  # A block's influences take as much memory as the block, for each target.
# A term's error is understated if it is zero outside a span of this many times the lags.
BRIEF_SPAN = 3


def automatic_lags(periods: int) -> int:
    """Return Newey and West's (1994) rule of thumb for the lags of a series of this length."""
    # The allowance keeps rounding from taking a whole number, as at 51,200 periods, down by one.
    return int(4 * (periods / 100) ** (2 / 9) + 1e-9)


def sum_over_time(estimator: Estimator) -> Sandwich:
    """Sum Newey and West's estimator with `estimator.data.lags` lags. Every rank must call this."""
    data = estimator.data
    rows = data.rows
    assert data.lags is not None
    parameters = data.coordinates.parameters
    device = offload_device()
    to_coefficients = data.coordinates.to_coefficients.to(device)
    variances = zeros(rows.targets, 1 + rows.terms, device=device)
    meat = empty_meat(data, device)
    full_leverage = FullLeverageRows(data)
    brief_terms = _BriefTerms(rows, periods=BRIEF_SPAN * data.lags)

    def influences(targets: range) -> Iterator[tuple[Batch, Tensor]]:
        for block, q, residual in data:
            if targets.start == 0:
                full_leverage.add(block, q)
                brief_terms.add(block)
            each = [estimator.influence(block, q, residual[:, index], index) for index in targets]
            yield block, torch.cat(each, dim=1)

    for first in range(0, rows.targets, TARGETS_PER_PASS):
        targets = range(first, min(first + TARGETS_PER_PASS, rows.targets))
        stretches = in_time_order(influences(targets), len(targets) * parameters, rows.ranks)
        for totals in _window_totals(stretches, window=data.lags + 1):
            by_target = totals.to(device).tensor_split(len(targets), dim=1)
            for target, of_target in zip(targets, by_target, strict=True):
                variances[target] += (of_target @ to_coefficients.T).square_().sum(0)
                if meat is not None:
                    meat[target].addmm_(of_target.T, of_target)

    # Only rank 0 was given any rows, so these sums hand its result to the others.
    return Sandwich(
        variances=rows.ranks.sum(variances),
        meat=None if meat is None else rows.ranks.sum(meat),
        understated=full_leverage.understated() | brief_terms.understated(),
    )


def _window_totals(stretches: Iterable[Stretch], window: int) -> Iterator[Tensor]:
    """Yield rows whose outer products add up to the meat, given the influences in time order.

    The rows are placed on one axis of time, on which a longer gap is cut to `window` periods. No
    window can span such a gap, so that changes no total, and it keeps the units apart.
    """
    now = 0  # The windows that end before this time have been yielded.
    times = torch.empty(0, dtype=torch.long)
    influences = zeros(0)
    for stretch in stretches:
        times = torch.cat([times, now + stretch.gap.clamp(max=window).cumsum(0)])
        influences = torch.cat([influences, stretch.values])
        latest = int(times[-1])
        yield from _totals_between(times, influences, window, start=now, stop=latest)
        now = latest
        is_still_in_window = times > now - window
        times = times[is_still_in_window]
        influences = influences[is_still_in_window]
    if len(times):
        yield from _totals_between(times, influences, window, start=now, stop=now + window)


def _totals_between(
    times: Tensor, influences: Tensor, window: int, start: int, stop: int
) -> Iterator[Tensor]:
    """Yield the totals of the windows that end at `start` or later, but before `stop`.

    A total changes only when a row enters the window or leaves it. So each is yielded once, times
    the square root of the number of periods for which it lasts, as a share of the window.
    """
    changes = torch.cat([torch.tensor([start, stop]), times, times + window])
    changes = torch.from_numpy(np.sort(changes.clamp(start, stop).numpy(), kind="stable"))
    changes = changes.unique_consecutive()
    shares = changes.diff().double() / window
    running = torch.cat([torch.zeros_like(influences[:1]), influences]).cumsum_(0)
    step = block_rows(influences.shape[1])
    for ends, share in zip(changes[:-1].split(step), shares.split(step), strict=True):
        entered = running.index_select(0, torch.searchsorted(times, ends, right=True))
        left = running.index_select(0, torch.searchsorted(times, ends - window, right=True))
        yield entered.sub_(left).mul_(share.sqrt()[:, None])


class _BriefTerms:
    """Finds the terms that are zero outside a span of a few `periods` of one unit.

    The fit makes such a term's influences add up to zero, so they largely cancel within a window.
    The dummies of a short event, and of the units of a short panel, are such terms.
    """

    def __init__(self, rows: Rows, periods: int) -> None:
        self._ranks = rows.ranks
        self._periods = periods
        # The lowest and the highest unit and period (2, p) at which each term is not zero.
        self._lowest = torch.full((2, rows.terms), NO_GROUP, device=rows.ranks.device)
        self._highest = torch.full_like(self._lowest, -1)
        self._last_unit = 0

    def add(self, block: Batch) -> None:
        assert block.unit is not None
        assert block.period is not None
        if not self._are_brief(self._lowest, self._highest).any():
            return  # Every term is known to last, as is usual after the first rows.
        self._last_unit = max(self._last_unit, int(block.unit.max()))
        is_active = block.x != 0
        places = torch.stack([block.unit, block.period])[:, :, None]
        self._lowest = self._lowest.minimum(torch.where(is_active, places, NO_GROUP).amin(1))
        self._highest = self._highest.maximum(torch.where(is_active, places, -1).amax(1))

    def understated(self) -> Tensor:
        """Return the mask of `Sandwich.understated`. Every rank must call this."""
        lowest = torch.stack(self._ranks.collect(self._lowest.cpu())).amin(0)
        highest = torch.stack(self._ranks.collect(self._highest.cpu())).amax(0)
        is_brief = self._are_brief(lowest, highest) & (highest[0] >= 0)
        # If most units have such a term, the bias is that of the reference unit.
        units = 1 + max(self._ranks.collect(self._last_unit))
        is_bias_brief = units > 1 and len(highest[0, is_brief].unique()) >= units / 2
        return torch.cat([torch.tensor([is_bias_brief]), is_brief])

    def _are_brief(self, lowest: Tensor, highest: Tensor) -> Tensor:
        ranges = highest - lowest
        return (ranges[0] <= 0) & (ranges[1] < self._periods)
