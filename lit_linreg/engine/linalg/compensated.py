"""Sums and products to about 28 digits, from float64 operations alone.

A value is a pair (high, low) that stands for high + low.
"""

import math

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]


def two_sum(a: Tensor, b: Tensor) -> Pair:
    """a + b rounded, and exactly what the rounding lost (Knuth)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def add(a: Pair, b: Pair) -> Pair:
    high, low = two_sum(a[0], b[0])
    return two_sum(high, low + a[1] + b[1])


def product(a: Tensor, b: Tensor) -> Pair:
    """a @ b, by Ozaki's splitting. The columns of `a` should be of like size.

    The leading slices of a and b have so few bits that their matrix products are exact, in any
    order of summation. Only the products of the small remainders are rounded.
    """
    bits = (52 - math.ceil(math.log2(a.shape[1] + 1))) // 2
    a1, a2, a3 = _slices(a, bits, dim=1)
    b1, b2, b3 = _slices(b, bits, dim=0)
    small = a1 @ b3 + a2 @ (b2 + b3) + a3 @ b
    return add(two_sum(a1 @ b1, a1 @ b2), (a2 @ b1, small))


def power_of_two(magnitude: Tensor) -> Tensor:
    """The power of two just above each magnitude. Dividing by it is exact."""
    positive = torch.where(magnitude > 0, magnitude, 1)
    return positive / torch.frexp(positive).mantissa


def _slices(matrix: Tensor, bits: int, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    # Adding and taking away a large number rounds every entry to a multiple of its last bit.
    large = 1.5 * 2.0 ** (52 - bits) * power_of_two(matrix.abs().amax(dim, keepdim=True))
    first = (matrix + large).sub_(large)
    rest = matrix - first
    large = large * 2.0**-bits
    second = (rest + large).sub_(large)
    return first, second, rest.sub_(second)
