"""The bases of R's `poly` and `ns`, learned from a stream of values in bounded memory.

For orthogonal polynomials, `Quadrature` compresses the values into a Gauss quadrature rule in one
pass, and Lanczos iteration on that rule gives the polynomials' three-term recurrence.

For natural cubic splines, the knots are quantiles of the values. `Quantiles` finds them exactly, so
a table that is larger than memory gets the same knots as it would in R. `spline_pieces` then
writes out the basis on those knots.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import BSpline
from scipy.linalg import eigh_tridiagonal

from lit_linreg.engine.array_types import Floats, Integers

# Values are taken this many at a time, so that the Lanczos vectors stay in the cache.
PIECE = 2**14

# Values that differ by less than this fraction of their range are the same to a polynomial basis,
# because evaluating its recurrence rounds the difference away.
RESOLUTION = 1e-15
# Over a longer distance, a spline's cubic coefficients would underflow.
MAX_SPLINE_RANGE = 1e100

MAX_BINS = 2**17
_MAGNITUDE = np.int64(2**63 - 1)  # This mask selects all of a float's bits except the sign.


class Quadrature:
    """A Gauss quadrature rule: a few weighted points that summarise all the values seen so far.

    With degree + 1 points, the rule sums every polynomial of degree up to 2 * degree + 1 exactly as
    the values do, so it has the same orthogonal polynomials. Sums of powers would be simpler, but
    they lose more digits the higher the degree is.
    """

    def __init__(self, degree: int) -> None:
        self._size = degree + 1
        self._origin = 0.0  # Points are measured from the first value, to keep their digits.
        self._points: Floats = np.empty(0)
        self._weights: Floats = np.empty(0)

    @property
    def distinct(self) -> int:
        """The number of values so far that can be told apart, or degree + 1 if there are more."""
        centres, _ = _lanczos(self._points, self._weights, len(self._points))
        return len(centres)

    def update(self, values: Floats) -> None:
        """Add these values, and compress the rule back to at most degree + 1 points."""
        if len(values) and not len(self._points):
            self._origin = float(values[0])
        for start in range(0, len(values), PIECE):
            piece = values[start : start + PIECE] - self._origin
            new_points, counts = np.unique(piece, return_counts=True)
            points, inverse = np.unique(np.append(self._points, new_points), return_inverse=True)
            weights = np.bincount(inverse, np.append(self._weights, counts)).astype(np.float64)
            if len(points) > self._size:
                # Golub-Welsch: the points are the eigenvalues of the recurrence's Jacobi matrix.
                centres, scales = _lanczos(points, weights, self._size)
                points, vectors = eigh_tridiagonal(centres, scales[1:])
                weights = (scales[0] * vectors[0]) ** 2
            self._points = points
            self._weights = weights

    def recurrence(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return the `centres` and `scales` of a `Polynomial`. This needs degree + 1 points."""
        centres, scales = _lanczos(self._points, self._weights, self._size)
        return tuple((centres[:-1] + self._origin).tolist()), tuple(scales.tolist())


def _lanczos(points: Floats, weights: Floats, size: int) -> tuple[Floats, Floats]:
    """Return the centres and scales of the recurrence of the first `size` orthonormal polynomials.

    They are the diagonal of the Jacobi matrix and, after `scales[0]`, its off-diagonal. Fewer are
    returned if fewer than `size` of the points can be told apart.

    The sums are made by NumPy and not by BLAS, whose last digits depend on the number of threads.
    A resumed run has to learn exactly the same basis, or it would not end with the same weights.
    """
    # Scaling by a power of two changes no digit, and keeps the squares below from underflowing.
    _, exponent = np.frexp(np.abs(points).max(initial=0))
    points = np.ldexp(points, -exponent)
    centres = np.empty(size)
    scales = np.empty(size)
    # Each row holds one polynomial's values at the points, times the square roots of the weights.
    vectors = np.empty((size, len(points)))
    vector = np.sqrt(weights)
    for degree in range(size):
        lower = vectors[:degree]
        for _ in range(2):  # A second Gram-Schmidt step removes the rounding error of the first.
            vector = vector - np.einsum("k,kn->n", np.einsum("kn,n->k", lower, vector), lower)
        scales[degree] = np.sqrt(np.square(vector).sum())
        if degree > 0 and scales[degree] < RESOLUTION:
            centres = centres[:degree]
            scales = scales[:degree]
            break
        vectors[degree] = vector / scales[degree]
        centres[degree] = (points * np.square(vectors[degree])).sum()
        vector = (points - centres[degree]) * vectors[degree]
    scales[1:] = np.ldexp(scales[1:], exponent)  # The first scale depends only on the weights.
    return np.ldexp(centres, exponent), scales


def knot_probabilities(df: int) -> list[float]:
    """Return the probabilities whose quantiles are the knots: 0, 1, and df - 1 evenly between."""
    return [*(step * (1 / df) for step in range(df)), 1.0]


def spline_knots(quantiles: Floats) -> Floats | None:
    """Return the knots for these quantiles, or None if ties leave no room for them.

    An inner knot that equals an outer one is moved inwards, as in R, by an eighth of the way to the
    nearest other inner knot. That fails if all the inner knots equal the same outer one.
    """
    low = quantiles[0]
    inner = quantiles[1:-1].copy()
    high = quantiles[-1]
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


def spline_pieces(knots: Floats) -> Floats | None:
    """Return the `pieces` of a `Spline`: each interval's cubic coefficients, (knots + 1, 4, df).

    As in R, the basis starts from the cubic B-splines without the first one. A QR decomposition
    then gives the combinations of them whose second derivative is zero at both outer knots.

    Returns None if the knots are so close or so far apart that float64 cannot hold the result.
    """
    if knots[-1] - knots[0] > MAX_SPLINE_RANGE:
        return None
    padded = np.pad(knots, 3, mode="edge")
    b_splines = BSpline(padded, np.eye(len(padded) - 4)[:, 1:], k=3)
    end_curvature = b_splines(knots[[0, -1]], nu=2)  # (2, df + 2)
    null_space = np.linalg.qr(end_curvature.T, mode="complete")[0][:, 2:]  # (df + 2, df)
    starts = np.append(knots[0], knots)
    taylor = [
        b_splines(starts, nu=order) / factorial for order, factorial in enumerate((1, 1, 2, 6))
    ]
    pieces: Floats = np.einsum("kib,bj->ikj", np.stack(taylor), null_space)
    pieces[[0, -1], 2:] = 0  # Beyond the outer knots the basis is linear.
    return pieces if np.isfinite(pieces).all() else None


class Quantiles:
    """Finds exact quantiles of a stream of values, by R's default definition (type 7).

    Give all the values to `update`, and call `end_pass`. Repeat until it returns True, which
    usually takes one or two passes. The result is then in `values`.

    The method is a radix selection. Each value is counted under its bits, read as an integer that
    sorts as the floats do. If that makes more than `MAX_BINS` bins, the last bits are dropped, so
    that neighbours share a bin. The next pass counts only the bins that hold a wanted value.
    """

    def __init__(self, probabilities: Sequence[float]) -> None:
        self._probabilities = np.array(probabilities)
        self.values: Floats = np.empty(0)
        # A quantile lies between two values. These are their ranks, (2, quantiles), among the
        # values being counted, and how far each quantile is from the lower value to the upper.
        self._ranks: Integers | None = None
        self._fractions: Floats = np.empty(0)
        # After a pass: the number of bits that it dropped, and its bins that hold a wanted value.
        self._watched: tuple[int, Integers] | None = None
        self._start_pass()

    def update(self, values: Floats) -> None:
        """Count these values in the current pass."""
        keys = _sortable(np.ascontiguousarray(values + 0.0).view(np.int64))
        if self._watched is not None:
            dropped_bits, bins = self._watched
            coarse = keys >> dropped_bits
            keys = keys[bins.take(np.searchsorted(bins, coarse), mode="clip") == coarse]
        self._pending.append(keys)
        if sum(map(len, self._pending)) > 2 * MAX_BINS:
            self._count_pending()

    def end_pass(self) -> bool:
        """Finish a pass. Return True if `values` is ready, or False if another pass is needed."""
        self._count_pending()
        if self._ranks is None:
            position = (self._counts.sum() - 1) * self._probabilities
            self._fractions = position - np.floor(position)
            self._ranks = np.stack([np.floor(position), np.ceil(position)]).astype(np.int64)
        ends = np.cumsum(self._counts)
        wanted_bins = np.searchsorted(ends, self._ranks, side="right")
        if self._dropped_bits == 0:
            low, high = _sortable(self._bins[wanted_bins]).view(np.float64)
            between = (1 - self._fractions) * low + self._fractions * high
            self.values = np.where(low == high, low, between)
            return True
        watched = np.unique(wanted_bins)
        watched_ends = np.cumsum(self._counts[watched])[np.searchsorted(watched, wanted_bins)]
        self._ranks = self._ranks - ends[wanted_bins] + watched_ends
        self._watched = (self._dropped_bits, self._bins[watched])
        self._start_pass()
        return False

    def _start_pass(self) -> None:
        self._dropped_bits = 0
        self._bins: Integers = np.empty(0, np.int64)  # ascending
        self._counts: Integers = np.empty(0, np.int64)
        self._pending: list[Integers] = []

    def _count_pending(self) -> None:
        """Merge the pending keys into the bins, and drop bits until there are few enough bins."""
        if not sum(map(len, self._pending)):
            return
        new_bins, new_counts = np.unique(
            np.concatenate(self._pending) >> self._dropped_bits, return_counts=True
        )
        self._pending = []
        bins = np.append(self._bins, new_bins)
        order = np.argsort(bins, kind="stable")  # A stable sort just merges the two sorted runs.
        bins = bins[order]
        counts = np.append(self._counts, new_counts)[order]
        starts = _run_starts(bins)
        while len(starts) > MAX_BINS:
            bins >>= 1
            self._dropped_bits += 1
            starts = _run_starts(bins)
        self._bins = bins[starts]
        self._counts = np.add.reduceat(counts, starts)


def _run_starts(ascending: Integers) -> NDArray[np.intp]:
    """Return the index at which each run of equal values starts."""
    return np.flatnonzero(np.append(True, ascending[1:] != ascending[:-1]))


def _sortable(bits: Integers) -> Integers:
    """Map the bits of floats to integers that sort as the floats do. The map is its own inverse.

    Only negative floats need a change, because their bits sort in reverse.
    """
    flipped: Integers = bits ^ ((bits >> 63) & _MAGNITUDE)
    return flipped
