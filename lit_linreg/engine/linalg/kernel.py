"""The kernel form of ridge regression, for a matrix X (n, p) with fewer rows than columns.

The normal equation has the (p, p) matrix H = X'X + alpha I. Two identities give the same results
from the smaller (n, n) *kernel* K = XX':

    H^-1 X'y = X' (K + alpha I)^-1 y
    H^-1     = (I - X' (K + alpha I)^-1 X) / alpha      (Woodbury's identity)

Both magnify rounding errors by up to |K| / alpha, so a very weak penalty needs another method.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import (
    NEGLIGIBLE,
    back_solve,
    cholesky,
    differ_widely,
    eigh,
    forward_solve,
    matmul,
    norms,
    times_own_transpose,
)
from lit_linreg.engine.linalg.rows import EPSILON, Batch, Rows

# Up to this |K| / alpha a solve keeps three or four digits, and refinement recovers the others.
MAX_KERNEL_LOSS = 1e12
# An eigenvalue of K that is this share of the largest one has about 7 correct digits.
RESOLVED_EIGENVALUE = 1e-9


@dataclass(frozen=True)
class Kernel:
    """A matrix `x` (n, p) and the products of its rows. Results are on the device of `x`."""

    x: Tensor

    @cached_property
    def matrix(self) -> Tensor:
        """The kernel XX', shaped (n, n)."""
        return times_own_transpose(self.x)

    def with_ridge(self, alpha: float) -> "KernelRidge | None":
        """Return the factored system for a ridge, or None if that would lose too many digits."""
        loss = 1 + float(torch.linalg.matrix_norm(self.matrix)) / alpha
        if not loss <= MAX_KERNEL_LOSS:  # This form also catches NaN.
            return None
        shifted = self.matrix.clone()
        shifted.diagonal().add_(alpha)
        upper = cholesky(shifted, upper=True)
        return KernelRidge(x=self.x, alpha=alpha, upper=upper, loss=loss)

    def left_svd(self) -> tuple[Tensor, Tensor] | None:
        """Return the U (n, d) and s (d,) that `compact_svd` gives for X, from the eigenvalues of K.

        Those are the squares of s, so rounding hides the small ones. Return None unless every
        hidden one is negligible, as it is where a row is repeated.
        """
        eigenvalues, vectors = eigh(self.matrix)
        is_resolved = eigenvalues > RESOLVED_EIGENVALUE * eigenvalues[-1]
        if not is_resolved.all():
            hidden = torch.linalg.matrix_norm(matmul(vectors[:, ~is_resolved].T, self.x))
            if not hidden < NEGLIGIBLE * eigenvalues[-1].sqrt() or differ_widely(norms(self.x)):
                return None
        return vectors[:, is_resolved].flip(1), eigenvalues[is_resolved].flip(0).sqrt()


@dataclass(frozen=True)
class KernelRidge:
    """The matrix H = X'X + alpha I, held as X and the Cholesky factor of K + alpha I.

    Vectors are rows here, because BLAS multiplies a few rows by X faster than a few columns.

    Attributes:
        x: The matrix X, shaped (n, p).
        alpha: The strength of the ridge, which is above 0.
        upper: The upper triangular R (n, n) with R'R = K + alpha I.
        loss: How many times a solve may magnify rounding errors.
    """

    x: Tensor
    alpha: float
    upper: Tensor
    loss: float

    @cached_property
    def lengths(self) -> Tensor:
        """The square roots (p,) of the diagonal of H."""
        return (norms(self.x).square() + self.alpha).sqrt()

    def weights(self, y: Tensor) -> Tensor:
        """Return the w (k, p) that minimise |X w - y|^2 + alpha |w|^2, for the targets y (k, n).

        The solution has w = X'd and X w + alpha d = y, where d holds the dual weights. Iterative
        refinement solves again for what is left of y. It takes that from X and not from K, which
        makes the result as accurate as that of a QR decomposition.
        """
        dual = self._solve_kernel(y)
        weight = dual @ self.x
        digits_per_solve = -math.log10(10 * EPSILON * self.loss)
        for _ in range(int(-math.log10(EPSILON) / digits_per_solve)):
            step = self._solve_kernel(y - weight @ self.x.T - self.alpha * dual)
            dual += step
            weight += step @ self.x
        return weight

    def times(self, vectors: Tensor) -> Tensor:
        """Return vectors @ H for `vectors` (any, p)."""
        return vectors @ self.x.T @ self.x + self.alpha * vectors

    def solve(self, vectors: Tensor) -> Tensor:
        """Return vectors @ H^-1 for `vectors` (any, p), without refinement."""
        return (vectors - self._solve_kernel(vectors @ self.x.T) @ self.x) / self.alpha

    def inverse(self) -> Tensor:
        """Return H^-1, shaped (p, p)."""
        inverse = times_own_transpose(forward_solve(self.upper, self.x).T)
        inverse.diagonal().sub_(1)
        return inverse.div_(-self.alpha)

    def _solve_kernel(self, vectors: Tensor) -> Tensor:
        return back_solve(self.upper, forward_solve(self.upper, vectors.T)).T


def gather_columns(blocks: list[Batch], rows: Rows) -> tuple[Tensor, Tensor]:
    """Return a copy of the columns [x, y] (n, p + k) of all ranks, and the rows' weights (n,).

    `blocks` holds this rank's share of the dense `rows`. Every rank must call this.
    """
    counts = rows.ranks.collect(sum(len(block.x) for block in blocks))
    gathered = rows.zeros(sum(counts), rows.terms + rows.targets + 1)
    start = sum(counts[: rows.ranks.rank])
    for block in blocks:
        place = gathered[start : start + len(block.x)]
        place[:, : rows.terms] = block.x
        place[:, rows.terms : -1] = block.y
        place[:, -1] = 1 if block.weight is None else block.weight
        start += len(place)
    gathered = rows.ranks.sum_on_device(gathered)
    return gathered[:, :-1], gathered[:, -1].contiguous()
