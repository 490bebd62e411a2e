"""Upper triangular factors: making, solving and judging them.

A singular value decomposition in which a huge column does not hide the others.
"""

import numpy as np
import torch
from torch import Tensor


def qr_r(matrix: Tensor) -> Tensor:
    """R of the QR decomposition, with a diagonal that is not negative, which makes it unique."""
    factor: Tensor = torch.linalg.qr(matrix, mode="r").R
    return torch.where(factor.diagonal()[:, None] < 0, -factor, factor)


def back_solve(factor: Tensor, right: Tensor) -> Tensor:
    """R^-1 right"""
    solved: Tensor = torch.linalg.solve_triangular(factor, right, upper=True)
    return solved


def forward_solve(factor: Tensor, right: Tensor) -> Tensor:
    """R^-T right"""
    solved: Tensor = torch.linalg.solve_triangular(factor.T, right, upper=False)
    return solved


def inverse(factor: Tensor) -> Tensor:
    return back_solve(factor, torch.eye(len(factor), dtype=factor.dtype))


def norms(matrix: Tensor) -> Tensor:
    """The length of each column."""
    return matrix.square().sum(0).sqrt()


def probes(rows: int, columns: int) -> Tensor:
    """Fixed normal draws, which leave the global generator alone."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(rows, columns, dtype=torch.float64, generator=generator)


def condition_number(factor: Tensor) -> float:
    """That of R with columns of length 1, by power iteration: O(r^2), and right to a factor 2."""
    if not len(factor):
        return 1.0
    scaled = factor / norms(factor)
    largest = smallest = probes(len(factor), 2)
    for _ in range(6):
        largest = scaled.T @ (scaled @ (largest / norms(largest)))
        smallest = back_solve(scaled, forward_solve(scaled, smallest / norms(smallest)))
    return float((norms(largest).max() * norms(smallest).max()).sqrt())


NEGLIGIBLE = 1e-12  # of the largest singular value
LIKE_LENGTHS = 1e6  # columns whose lengths differ by less than this hide nothing from each other
WELL_RESOLVED = 1e-9  # of the largest singular value: the usual method gets 7 digits of this one


def compact_svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """U, s and V with matrix = U diag(s) V', less the directions that are only rounding error.

    The usual method errs by epsilon times the largest singular value, which may be more than the
    small ones. One-sided Jacobi errs in each column by epsilon times its own length, but is slower.
    """
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    lengths = norms(matrix)
    used = lengths > 0
    if used.any() and lengths.max() > LIKE_LENGTHS * lengths[used].min():
        scaled = torch.linalg.svdvals(matrix[:, used] / lengths[used])
        rank = int((scaled > NEGLIGIBLE * scaled[0]).sum())
        if values[rank - 1] < WELL_RESOLVED * values[0]:
            left, values, right = _jacobi_svd(matrix)
            # Rounding error is what is left when long columns cancel.
            uncancelled = values / norms(lengths[:, None] * right)
            real = uncancelled.nan_to_num(0).topk(rank).indices.sort().values
            return left[:, real], values[real], right[:, real]
    real = values > NEGLIGIBLE * values[:1]
    return left[:, real], values[real], right[real].T


def _jacobi_svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    from scipy.linalg.lapack import dgejsv  # slow to import, and seldom needed

    height, width = matrix.shape
    tall = np.pad(matrix.numpy(), ((0, max(0, width - height)), (0, 0)))
    # joba=0 is LAPACK's "C", which is accurate under any scaling of the columns.
    values, left, right, work, _, failed = dgejsv(tall, joba=0, jobu=0, jobv=0, jobr=0, jobp=0)
    if failed:
        raise ArithmeticError("Jacobi's singular value decomposition did not converge.")
    values *= work[0] / work[1]
    return torch.from_numpy(left[:height]), torch.from_numpy(values), torch.from_numpy(right)
