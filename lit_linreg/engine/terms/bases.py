"""The orthogonal polynomials of some values, as R's poly has them, in one pass.

Exact quantiles of a stream, in bounded memory and usually one or two passes.

R's basis of natural cubic splines, written out as one polynomial for each stretch.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import BSpline
from scipy.linalg import eigh_tridiagonal

Floats = NDArray[np.float64]
PIECE = 2**14  # values at a time, so that the Lanczos vectors stay in the cache


class Quadrature:
    """A few weighted points that stand for all the values seen: their Gauss quadrature rule.

    With degree + 1 points it sums any polynomial of up to 2 degree + 1 exactly as the values do, so
    it has the same orthogonal polynomials. Unlike sums of powers, it loses no digits to the degree.
    """

    def __init__(self, degree: int) -> None:
        self._size = degree + 1
        self._origin = 0.0  # the points are measured from the first value, to keep their digits
        self._points: Floats = np.empty(0)
        self._weights: Floats = np.empty(0)

    @property
    def distinct(self) -> int:
        """How many different values were seen, counting up to degree + 1."""
        return len(self._points)

    def see(self, values: Floats) -> None:
        if len(values) and not self.distinct:
            self._origin = float(values[0])
        for start in range(0, len(values), PIECE):
            new, counts = np.unique(
                values[start : start + PIECE] - self._origin, return_counts=True
            )
            points, places = np.unique(np.append(self._points, new), return_inverse=True)
            weights = np.bincount(places, np.append(self._weights, counts)).astype(np.float64)
            if len(points) > self._size:  # Golub and Welsch: the rule from the recurrence
                centres, scales = _lanczos(points, weights, self._size)
                points, vectors = eigh_tridiagonal(centres, scales[1:])
                weights = (scales[0] * vectors[0]) ** 2
            self._points, self._weights = points, weights

    def recurrence(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The `centres` and `scales` of a `Polynomial`. It needs degree + 1 distinct values."""
        centres, scales = _lanczos(self._points, self._weights, self._size)
        return tuple((centres[:-1] + self._origin).tolist()), tuple(scales.tolist())


def _lanczos(points: Floats, weights: Floats, size: int) -> tuple[Floats, Floats]:
    """The three-term recurrence of the first `size` orthonormal polynomials.

    The sums are NumPy's own and not BLAS's, whose last digits depend on the number of threads:
    a run resumed on the same machine has to learn the very same basis to end bit-equal.
    """
    centres, scales = np.empty(size), np.empty(size)
    vectors = np.empty((size, len(points)))  # each polynomial's values, times the root weights
    vector = np.sqrt(weights)
    for degree in range(size):
        known = vectors[:degree]
        for _ in range(2):  # twice keeps it orthogonal
            vector = vector - np.einsum("k,kn->n", np.einsum("kn,n->k", known, vector), known)
        scales[degree] = np.sqrt(np.square(vector).sum())
        vectors[degree] = vector / scales[degree]
        centres[degree] = (points * np.square(vectors[degree])).sum()
        vector = (points - centres[degree]) * vectors[degree]
    return centres, scales


Integers = NDArray[np.int64]
MAX_BINS = 2**17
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
        if sum(map(len, self._waiting)) > 2 * MAX_BINS:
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
        while len(starts := np.flatnonzero(np.append(True, bins[1:] != bins[:-1]))) > MAX_BINS:
            bins >>= 1
            self._shift += 1
        self._bins, self._counts = bins[starts], np.add.reduceat(counts, starts)


def _sortable(bits: Integers) -> Integers:
    """Negative floats have their order reversed. Doing it again undoes it."""
    flipped: Integers = bits ^ ((bits >> 63) & _MAGNITUDE)
    return flipped


def knot_shares(df: int) -> list[float]:
    """The quantiles that are knots: both ends, and df - 1 evenly between."""
    return [*(step * (1 / df) for step in range(df)), 1.0]


def spline_knots(quantiles: Floats) -> Floats | None:
    """Inner knots that tie with an end move inwards, as R moves them. None if they all do."""
    low, inner, high = quantiles[0], quantiles[1:-1].copy(), quantiles[-1]
    if low == high:
        return None
    for end in (low, high):
        tied = inner == end
        if tied.any():
            if tied.all():
                return None
            nearest = inner[~tied].min() if end == low else inner[~tied].max()
            inner[tied] += (nearest - end) / 8
    return np.concatenate([[low], inner, [high]])


def spline_pieces(knots: Floats) -> Floats:
    """The `pieces` of a `Spline`, (knots + 1, 4, df).

    The basis is the cubic B-splines but the first, turned by a QR decomposition so that the second
    derivative is zero at both ends.
    """
    padded = np.pad(knots, 3, mode="edge")
    b_splines = BSpline(padded, np.eye(len(padded) - 4)[:, 1:], k=3)
    bending = b_splines(knots[[0, -1]], nu=2)  # (2, df + 2)
    straight = np.linalg.qr(bending.T, mode="complete")[0][:, 2:]  # (df + 2, df)
    starts = np.append(knots[0], knots)
    taylor = [
        b_splines(starts, nu=order) / factorial for order, factorial in enumerate((1, 1, 2, 6))
    ]
    pieces: Floats = np.einsum("kib,bj->ikj", np.stack(taylor), straight)
    pieces[[0, -1], 2:] = 0  # outside the knots
    return pieces
