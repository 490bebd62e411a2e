"""Exact quantiles of a stream, in bounded memory and usually one or two passes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
MOST_BINS = 2**17
_MAGNITUDE = np.int64(2**63 - 1)  # a float's bits without the sign


class Quantiles:
    """R's default quantiles (type 7). Call `see` on all values, and again until `end_pass` is true.

    Each value is counted under its bits, read as an integer that sorts as the floats do. When there
    are too many different ones, their last bits are dropped, so that neighbours share a bin. The
    next pass counts only the values in the bins that hold a wanted one.
    """

    def __init__(self, shares: Sequence[float]) -> None:
        self._shares = np.array(shares)
        self.values: Floats = np.empty(0)  # the result
        self._ranks: Integers | None = None  # of the wanted values, among those being counted
        self._fractions: Floats = np.empty(0)  # how far each quantile is from one rank to the next
        self._watched: tuple[int, Integers] | None = None  # the last pass's shift, and its bins
        self._start_pass()

    def see(self, values: Floats) -> None:
        keys = _sortable(np.ascontiguousarray(values + 0.0).view(np.int64))
        if self._watched is not None:
            shift, bins = self._watched
            coarse = keys >> shift
            keys = keys[bins.take(np.searchsorted(bins, coarse), mode="clip") == coarse]
        self._waiting.append(keys)
        if sum(map(len, self._waiting)) > 2 * MOST_BINS:
            self._count_waiting()

    def end_pass(self) -> bool:
        self._count_waiting()
        if self._ranks is None:
            position = (self._counts.sum() - 1) * self._shares
            self._fractions = position - np.floor(position)
            self._ranks = np.stack([np.floor(position), np.ceil(position)]).astype(np.int64)
        ends = np.cumsum(self._counts)
        places = np.searchsorted(ends, self._ranks, side="right")  # each wanted value's bin
        if self._shift == 0:
            low, high = _sortable(self._bins[places]).view(np.float64)
            between = (1 - self._fractions) * low + self._fractions * high
            self.values = np.where(low == high, low, between)
            return True
        watched = np.unique(places)
        watched_ends = np.cumsum(self._counts[watched])[np.searchsorted(watched, places)]
        self._ranks = self._ranks - ends[places] + watched_ends
        self._watched = (self._shift, self._bins[watched])
        self._start_pass()
        return False

    def _start_pass(self) -> None:
        self._shift = 0  # the bits dropped
        self._bins: Integers = np.empty(0, np.int64)  # ascending
        self._counts: Integers = np.empty(0, np.int64)
        self._waiting: list[Integers] = []

    def _count_waiting(self) -> None:
        if not sum(map(len, self._waiting)):
            return
        new, new_counts = np.unique(
            np.concatenate(self._waiting) >> self._shift, return_counts=True
        )
        self._waiting = []
        bins = np.append(self._bins, new)
        order = np.argsort(bins, kind="stable")  # which merges the two sorted runs
        bins, counts = bins[order], np.append(self._counts, new_counts)[order]
        while len(starts := np.flatnonzero(np.append(True, bins[1:] != bins[:-1]))) > MOST_BINS:
            bins >>= 1
            self._shift += 1
        self._bins, self._counts = bins[starts], np.add.reduceat(counts, starts)


def _sortable(bits: Integers) -> Integers:
    """Negative floats have their order reversed. Doing it again undoes it."""
    flipped: Integers = bits ^ ((bits >> 63) & _MAGNITUDE)
    return flipped
