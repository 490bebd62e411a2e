"""Dense matrix algebra: QR, Cholesky, triangular solves, products, eigenvalues and a careful SVD.

Use these functions in place of `torch.linalg` wherever a matrix can be as large as (terms, terms).
Those that are marked `@offloaded` then run on the fit's GPU, as `offload.py` explains.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.linalg.offload import offloaded

# A singular value is taken for rounding error below this share of the largest one.
NEGLIGIBLE = 1e-12
# The usual SVD gets 7 digits of a singular value that is this share of the largest one.
WELL_RESOLVED = 1e-9
# The usual SVD is accurate enough if the columns' lengths differ by less than this factor.
SIMILAR_LENGTHS = 1e6


@offloaded
def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return left @ right."""
    return left @ right


@offloaded
def times_own_transpose(matrix: Tensor) -> Tensor:
    """Return matrix @ matrix.T. On a CPU, NumPy computes only half of that symmetric product."""
    if not matrix.is_cpu:
        return matrix @ matrix.T
    array = matrix.numpy()
    return torch.from_numpy(array @ array.T)


@offloaded
def qr(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return Q with orthonormal columns and the upper triangular R, where matrix = Q R."""
    basis, factor = torch.linalg.qr(matrix)
    return basis, factor


@offloaded
def qr_r(matrix: Tensor) -> Tensor:
    """Return the factor R of the QR decomposition, made unique by a non-negative diagonal."""
    factor: Tensor = torch.linalg.qr(matrix, mode="r").R
    return torch.where(factor.diagonal()[:, None] < 0, -factor, factor)


@offloaded
def cholesky(matrix: Tensor, upper: bool = False) -> Tensor:
    """Return the lower or `upper` Cholesky factor of a positive definite matrix, or of a batch."""
    factor: Tensor = torch.linalg.cholesky(matrix, upper=upper)
    return factor


@offloaded
def try_cholesky(matrix: Tensor, upper: bool = False) -> tuple[Tensor, Tensor]:
    """Return what `cholesky` does, and whether it failed because `matrix` is not definite."""
    factor, status = torch.linalg.cholesky_ex(matrix, upper=upper)
    # CUDA may report success for a factor that holds NaN.
    return factor, (status != 0) | factor.diagonal().isnan().any()


@offloaded
def cholesky_solve(lower: Tensor, right: Tensor) -> Tensor:
    """Solve L L' x = right, where L is the Cholesky factor `lower`."""
    return torch.cholesky_solve(right, lower)


@offloaded
def back_solve(factor: Tensor, right: Tensor) -> Tensor:
    """Solve R x = right by back substitution, where R is the upper triangular `factor`."""
    solved: Tensor = torch.linalg.solve_triangular(factor, right, upper=True)
    return solved


@offloaded
def forward_solve(factor: Tensor, right: Tensor) -> Tensor:
    """Solve R' x = right by forward substitution, where R is the upper triangular `factor`."""
    solved: Tensor = torch.linalg.solve_triangular(factor.T, right, upper=False)
    return solved


@offloaded
def inverse(factor: Tensor) -> Tensor:
    """Return the inverse of an upper triangular matrix, or of each one in a batch."""
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    return back_solve(factor, identity)


@offloaded
def eigh(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rising eigenvalues of a symmetric matrix, and its eigenvectors as columns."""
    values, vectors = torch.linalg.eigh(symmetric)
    return values, vectors


@offloaded
def eigvalsh(symmetric: Tensor) -> Tensor:
    """Return the rising eigenvalues of a symmetric matrix."""
    values: Tensor = torch.linalg.eigvalsh(symmetric)
    return values


@offloaded
def svd(matrix: Tensor, full_matrices: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Return U, s and V' with matrix = U diag(s) V'. With `full_matrices`, U and V are square."""
    left, values, right = torch.linalg.svd(matrix, full_matrices, driver=_svd_driver(matrix))
    return left, values, right


@offloaded
def svdvals(matrix: Tensor) -> Tensor:
    """Return the falling singular values of a matrix."""
    values: Tensor = torch.linalg.svdvals(matrix, driver=_svd_driver(matrix))
    return values


def _svd_driver(matrix: Tensor) -> str | None:
    """Return CUDA's QR-based method, as its default is less accurate. A CPU offers no choice."""
    return "gesvd" if matrix.is_cuda else None


def norms(matrix: Tensor) -> Tensor:
    """Return the Euclidean length of each column."""
    return matrix.square().sum(0).sqrt()


def probes(rows: int, columns: int) -> Tensor:
    """Return standard normal draws from a fixed seed, leaving the global generator untouched."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(rows, columns, dtype=torch.float64, generator=generator)


def condition_number(factor: Tensor) -> float:
    """Estimate the condition number of an upper triangular matrix with columns scaled to length 1.

    Power iteration finds the largest singular value and inverse iteration the smallest. That takes
    O(r^2) time for an (r, r) matrix, and is usually right to within a factor of 2.
    """
    if not len(factor):
        return 1.0
    scaled = factor / norms(factor)
    return condition_from_gram(
        times=lambda vectors: scaled.T @ (scaled @ vectors),
        solve=lambda vectors: back_solve(scaled, forward_solve(scaled, vectors)),
        width=len(factor),
    )


def condition_from_gram(
    times: Callable[[Tensor], Tensor], solve: Callable[[Tensor], Tensor], width: int
) -> float:
    """Estimate the condition number of a matrix A with `width` columns, which need not be at hand.

    `times` multiplies vectors (width, any) by A'A, and `solve` multiplies them by its inverse.
    """
    largest = probes(width, 2)
    smallest = largest
    for _ in range(6):
        largest = times(largest / norms(largest))
        smallest = solve(smallest / norms(smallest))
    return float((norms(largest).max() * norms(smallest).max()).sqrt())


def compact_svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return U, s and V with matrix = U diag(s) V', without directions that are rounding error.

    The error of the usual SVD is epsilon times the largest singular value, so one huge column can
    hide the small singular values. In that case this uses the slower one-sided Jacobi method,
    whose error in each column is epsilon times that column's own length.
    """
    left, values, right = _usual_svd(matrix)
    lengths = norms(matrix)
    nonzero = lengths > 0
    if differ_widely(lengths):
        scaled_values = svdvals(matrix[:, nonzero] / lengths[nonzero])
        rank = int((scaled_values > NEGLIGIBLE * scaled_values[0]).sum())
        if values[rank - 1] < WELL_RESOLVED * values[0]:
            left, values, right = _jacobi_svd(matrix)
            # Rounding error is what remains when long columns cancel, so the directions to keep
            # are those with the least cancellation, whatever their singular values.
            uncancelled = values / norms(lengths[:, None] * right)
            kept = uncancelled.nan_to_num(0).topk(rank).indices.sort().values
            return left[:, kept], values[kept], right[:, kept]
    kept = values > NEGLIGIBLE * values[:1]
    return left[:, kept], values[kept], right[kept].T


def differ_widely(lengths: Tensor) -> bool:
    """Return whether the longest of some columns could hide a short one from the usual SVD."""
    nonzero = lengths[lengths > 0]
    return bool(len(nonzero) and nonzero.max() > SIMILAR_LENGTHS * nonzero.min())


def _usual_svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return U, s and V', which a CPU finds by divide and conquer.

    That method now and then fails to converge among many equal singular values, which dummies have.
    The transpose has the same decomposition, and reaches it by other steps.
    """
    try:
        left, values, right = svd(matrix)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        right, values, left = svd(matrix.T)
        return left.T, values, right.T
    return left, values, right


def _jacobi_svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    from scipy.linalg.lapack import dgejsv  # SciPy is slow to import, and this is seldom needed.

    height, width = matrix.shape
    tall = np.pad(matrix.numpy(), ((0, max(0, width - height)), (0, 0)))
    # joba=0 is LAPACK's "C", which is accurate under any scaling of the columns.
    values, left, right, work, _, failed = dgejsv(tall, joba=0, jobu=0, jobv=0, jobr=0, jobp=0)
    if failed:
        raise ArithmeticError("Jacobi's singular value decomposition did not converge.")
    values *= work[0] / work[1]
    return torch.from_numpy(left[:height]), torch.from_numpy(values), torch.from_numpy(right)
