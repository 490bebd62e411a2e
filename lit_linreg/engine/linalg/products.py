"""The two products that a wide fit is made of, X v and X'r, for dense and sparse rows alike.

This is the one place where the layout of `Batch.x` matters to the mathematics. The products run on
the rows' device. On a CPU, sparse ones go through SciPy, whose transposed product is sixty times as
fast as torch's.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lit_linreg.engine.linalg.sparse import as_scipy, is_sparse, with_values


class Products:
    """Multiplies one block of rows X (n, p) by matrices."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self._uses_scipy = is_sparse(x) and x.is_cpu

    def times(self, vectors: Tensor) -> Tensor:
        """Return X @ vectors, shaped (n, k), for `vectors` (p, k)."""
        if self._uses_scipy:
            return torch.from_numpy(as_scipy(self.x) @ vectors.detach().numpy())
        return self.x @ vectors

    def transposed_times(self, vectors: Tensor) -> Tensor:
        """Return X' @ vectors, shaped (p, k), for `vectors` (n, k)."""
        if self._uses_scipy:
            return torch.from_numpy(as_scipy(self.x, transposed=True) @ vectors.detach().numpy())
        return self.x.t() @ vectors


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + bias as torch's `linear` does, but quickly for a sparse x too."""
    if not is_sparse(x):
        return nn.functional.linear(x, weight, bias)
    product: Tensor = _SparseLinear.apply(x, weight)  # type: ignore[no-untyped-call]
    return product if bias is None else product + bias


def centred_linear(x: Tensor, centre: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return (x - centre) @ weight.T + bias. A sparse x is not centred, which would fill it in."""
    if not is_sparse(x):
        return nn.functional.linear(x - centre, weight, bias)
    shift = -(weight @ centre)
    return linear(x, weight, shift if bias is None else shift + bias)


def centred_squared_norms(x: Tensor, centre: Tensor, gain: Tensor) -> Tensor:
    """Return the squared norm (n,) of each row of (x - centre) * gain. Both vectors are (p,)."""
    if not is_sparse(x):
        return (x - centre).mul_(gain).square_().sum(1)
    # Start from a row of zeros, and amend the columns in which the row has an entry.
    changes = x.values() * (x.values() - 2 * centre[x.col_indices()])
    amendments = Products(with_values(x, changes)).times(gain.square()[:, None])[:, 0]
    return amendments + (centre * gain).square().sum()


def largest_entries(x: Tensor) -> Tensor:
    """Return the largest absolute value (p,) in each column of x."""
    if not is_sparse(x):
        return x.abs().amax(0)
    largest = x.values().new_zeros(x.shape[1])
    return largest.scatter_reduce_(0, x.col_indices().long(), x.values().abs(), "amax")


class _SparseLinear(torch.autograd.Function):
    """The product x @ weight.T for a sparse x, with a gradient for the weight alone."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.products = Products(x)
        product: Tensor = context.products.times(weight.T)
        return product

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, context.products.transposed_times(gradient).T
