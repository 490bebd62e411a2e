"""The two products that a wide fit is made of, X v and X'r, for dense and sparse rows alike.

This is the one place where the layout of `Batch.x` matters to the mathematics. The products run on
the rows' device. On a CPU, most sparse ones go through SciPy, whose transposed product is sixty
times as fast as torch's. Rows that are read many times keep a copy of their transpose, with which
X'r is a product by rows like X v, and can be shared among cores.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lit_linreg.engine.linalg.sparse import as_scipy, entries_of, is_sparse, transpose, with_values

# From this size, torch multiplies sparse rows by one vector faster than SciPy, by using all cores.
MIN_ENTRIES_FOR_THREADS = 500_000

# This maps each matrix that was given to `keep_transpose` to its transpose, or to None until that
# is first needed. An entry goes when its matrix does.
_transposes = WeakIdKeyDictionary()


def times(x: Tensor, vectors: Tensor) -> Tensor:
    """Return x @ vectors, shaped (n, k), for rows x (n, p) and `vectors` (p, k)."""
    if not is_sparse(x) or not x.is_cpu:
        return x @ vectors
    if vectors.shape[1] == 1 and _suits_threads(x):
        return (x @ vectors.detach()[:, 0].contiguous())[:, None]
    return torch.from_numpy(as_scipy(x) @ vectors.detach().numpy())


def transposed_times(x: Tensor, vectors: Tensor) -> Tensor:
    """Return x' @ vectors, shaped (p, k), for rows x (n, p) and `vectors` (n, k)."""
    if x in _transposes and (vectors.shape[1] == 1 or not x.is_cpu):
        if _transposes[x] is None:
            _transposes[x] = transpose(x)
        return times(_transposes[x], vectors)
    if is_sparse(x) and x.is_cpu:
        return torch.from_numpy(as_scipy(x, transposed=True) @ vectors.detach().numpy())
    return x.t() @ vectors


def keep_transpose(x: Tensor) -> None:
    """Let `transposed_times` keep a copy of x' for as long as x lives, where that is quicker.

    The copy takes as much memory as x, and as long to make as about ten products.
    """
    if is_sparse(x) and (not x.is_cpu or _suits_threads(x)):
        _transposes.setdefault(x)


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
    amendments = times(with_values(x, changes), gain.square()[:, None])[:, 0]
    return amendments + (centre * gain).square().sum()


def largest_entries(x: Tensor) -> Tensor:
    """Return the largest absolute value (p,) in each column of x."""
    if not is_sparse(x):
        return x.abs().amax(0)
    largest = x.values().new_zeros(x.shape[1])
    return largest.scatter_reduce_(0, x.col_indices().long(), x.values().abs(), "amax")


def _suits_threads(x: Tensor) -> bool:
    return entries_of(x) >= MIN_ENTRIES_FOR_THREADS and bool(torch.backends.mkl.is_available())


class _SparseLinear(torch.autograd.Function):
    """The product x @ weight.T for a sparse x, with a gradient for the weight alone."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.x = x
        return times(x, weight.T)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, transposed_times(context.x, gradient).T
