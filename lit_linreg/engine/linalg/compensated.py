"""Compensated (double-double) arithmetic: sums and products to about 28 digits, using only float64.

A value is a `Pair` of tensors (high, low) that stands for high + low, where low holds the digits
that do not fit in high. Iterative refinement needs this precision to compute residuals.
"""

import math

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]


def two_sum(a: Tensor, b: Tensor) -> Pair:
    """Return the rounded sum a + b and its exact rounding error, by Knuth's TwoSum."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def add(a: Pair, b: Pair) -> Pair:
    """Return the sum of two (high, low) pairs as such a pair."""
    high, low = two_sum(a[0], b[0])
    return two_sum(high, low + a[1] + b[1])


def product(a: Tensor, b: Tensor) -> Pair:
    """Return the matrix product a @ b as a (high, low) pair, by Ozaki's splitting.

    Each matrix is split into three slices. The first two have so few bits that their products are
    exact in any order of summation, so only the products of the small remainders are rounded. The
    columns of `a` should be of similar size, because all entries of a row are cut at the same bit.
    """
    bits = (52 - math.ceil(math.log2(a.shape[1] + 1))) // 2
    a1, a2, a3 = _slices(a, bits, dim=1)
    b1, b2, b3 = _slices(b, bits, dim=0)
    small = a1 @ b3 + a2 @ (b2 + b3) + a3 @ b
    return add(two_sum(a1 @ b1, a1 @ b2), (a2 @ b1, small))


def power_of_two(magnitude: Tensor) -> Tensor:
    """Return the next power of two above each magnitude, as a scale that divides exactly.

    A magnitude of zero is treated as 1.
    """
    positive = torch.where(magnitude > 0, magnitude, 1)
    return positive / torch.frexp(positive).mantissa


def _slices(matrix: Tensor, bits: int, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Split `matrix` exactly into its leading `bits` bits, the next `bits` bits, and the rest."""
    # Adding and subtracting a large number rounds every entry to a multiple of its last bit.
    large = 1.5 * 2.0 ** (52 - bits) * power_of_two(matrix.abs().amax(dim, keepdim=True))
    first = (matrix + large).sub_(large)
    rest = matrix - first
    large = large * 2.0**-bits
    second = (rest + large).sub_(large)
    return first, second, rest.sub_(second)
