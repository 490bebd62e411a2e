"""The orthogonal polynomials of some values, as R's poly has them, in one pass."""

import numpy as np
from numpy.typing import NDArray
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
