"""Upper triangular factors: making, solving and judging them."""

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
