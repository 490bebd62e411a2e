"""The orthogonal polynomials of R's `poly`, learned from a stream of values in one pass.

The values are compressed into a Gauss quadrature rule by the Golub-Welsch algorithm, and Lanczos
iteration on that rule gives the polynomials' three-term recurrence.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh_tridiagonal

Floats = NDArray[np.float64]

# Values are taken this many at a time, so that the Lanczos vectors stay in the cache.
PIECE = 2**14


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
        """The number of distinct values seen so far, or degree + 1 if there are more."""
        return len(self._points)

    def update(self, values: Floats) -> None:
        """Add these values, and compress the rule back to at most degree + 1 points."""
        if len(values) and not self.distinct:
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

    The sums are made by NumPy and not by BLAS, whose last digits depend on the number of threads.
    A resumed run has to learn exactly the same basis, or it would not end with the same weights.
    """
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
        vectors[degree] = vector / scales[degree]
        centres[degree] = (points * np.square(vectors[degree])).sum()
        vector = (points - centres[degree]) * vectors[degree]
    return centres, scales
