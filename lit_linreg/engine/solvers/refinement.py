"""Iterative refinement, which recovers the last digits of a least-squares solution.

Refinement needs residuals that are more precise than float64, so it uses compensated
(double-double) arithmetic, which gets about 28 digits from float64 operations. A value is a `Pair`
of tensors (high, low) that stands for high + low, where low holds the digits that high cannot.

The solution is such a pair, shaped (1 + p, k): the value at the centre, and then the weights. Its
design matrix is [1, x - centre].
"""

import math
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.linalg.decompositions import back_solve, forward_solve, norms
from lit_linreg.engine.linalg.rows import Rows, join, zeros
from lit_linreg.engine.solvers.problem import Fit, Problem

MAX_STEPS = 4
# Up to this squared condition number, sums of 21 digits leave an error far below a weight's last.
MAX_QUICK_AMPLIFICATION = 1e3
HALF_THE_BITS = 26  # The product of two numbers with this many bits is exact in float64.

Pair = tuple[Tensor, Tensor]
Array = TypeVar("Array", Tensor, Floats)


def refine(problem: Problem, rows: Rows, upper: Tensor, fit: Fit, amplification: float) -> Fit:
    """Return `fit` corrected for the rounding errors of solving. Every rank must call this.

    Each step solves R'R step = X' residual and adds the step to the solution. The right-hand side
    is zero at the true minimum. It is summed in one pass over the rows, to 28 digits, or to 21
    where those are sure to be enough.

    Args:
        problem: A least-squares problem without a penalty.
        rows: Its training rows.
        upper: The factor R (r, r) that `fit` was solved with.
        fit: The solution to improve.
        amplification: The squared condition number. A step leaves about `amplification` * epsilon
            of the error, so a step 10 * `amplification` times smaller than each coefficient is the
            last. There are at most `MAX_STEPS`.
    """
    moments = problem.moments
    kept = problem.kept
    # Compensated products need columns of similar size, and powers of two scale them exactly.
    size = moments.x_spread.hypot(moments.x_mean - problem.centre)
    scale = power_of_two(torch.cat([size.new_ones(1), size]))[:, None]  # (1 + p, 1)

    start = torch.cat([fit.value_at_centre[None], fit.weight.T])  # (1 + p, k)
    solution = _as_pair(start)
    # Small data comes from Cholesky only if it is unweighted and far from rounding.
    is_easy = moments.small and moments.gram_condition is not None
    for _ in range(MAX_STEPS):
        if is_easy and amplification <= MAX_QUICK_AMPLIFICATION:
            right = _quick_design_times_residual(problem, rows, solution)
        else:
            right = _design_times_residual(rows, problem.centre, scale, solution)
        step = torch.zeros_like(start)
        step[0] = problem.bias * right[0] / moments.total_weight
        step[1:][kept] = back_solve(upper, forward_solve(upper, right[1:][kept]))
        solution = add(solution, _as_pair(step))
        if (10 * amplification * step.abs() <= solution[0].abs()).all():
            break

    # The bias is the prediction at x = 0. Its sum can cancel heavily, so it is compensated too.
    high, low = solution
    origin = torch.cat([size.new_ones(1), -problem.centre])[None]
    bias, _ = _pair_product((origin / scale.T, 0 * origin), (high * scale, low * scale))
    return Fit(
        weight=high[1:].T.contiguous(), bias=bias[0], centre=problem.centre, value_at_centre=high[0]
    )


def _design_times_residual(rows: Rows, centre: Tensor, scale: Tensor, solution: Pair) -> Tensor:
    """Return [1, x - centre]' (row weight * residual), shaped (1 + p, k), from one pass.

    `scale` (1 + p, 1) holds powers of two that bring the columns to a similar size on the way.
    """
    device = rows.ranks.device
    shift = torch.cat([zeros(1), -centre]).to(device)
    column_scale = scale.T.to(device)
    negated = ((-solution[0] * scale).to(device), (-solution[1] * scale).to(device))
    own = _as_pair(torch.zeros_like(negated[0]))
    for block in rows.pieces():
        high, low = two_sum(torch.nn.functional.pad(block.x, (1, 0), value=1), shift)
        design = (high.div_(column_scale), low.div_(column_scale))
        residual = add(_pair_product(design, negated), _as_pair(block.y))
        weighted = (block.weighted(residual[0]), block.weighted(residual[1]))
        own = add(own, _pair_product((design[0].T, design[1].T), weighted))
    # The ranks' sums cancel one another, so a plain all-reduce would lose the low digits.
    total = _as_pair(torch.zeros_like(solution[0]))
    for part in rows.ranks.collect((own[0].cpu(), own[1].cpu())):
        total = add(total, part)
    return total[0] * scale


def _quick_design_times_residual(problem: Problem, rows: Rows, solution: Pair) -> Tensor:
    """Return [1, x - centre]' residual to 21 digits, for few rows, unweighted and on one rank.

    Each factor is split once, into a coarse part and a fine one. The coarse parts are cut relative
    to the lengths of whole vectors, so by the Cauchy-Schwarz inequality their products are exact in
    any order of summation. Only the small products of fine parts are rounded. At this size NumPy
    is quicker than torch, whose threads take longer to start than the work does.
    """
    block = join(list(rows)).apply(Tensor.cpu)
    weight, weight_low = (part.numpy() for part in solution)
    centre = np.append(0, problem.centre.numpy())[:, None]
    lengths = np.append(math.sqrt(len(block.x)), norms(problem.factor).numpy())[:, None]
    lengths = _power_of_two_above(lengths)

    design = np.empty((len(centre), len(block.x)))  # It is transposed, to keep inner loops long.
    design[0] = 1
    design[1:] = block.x.numpy().T
    coarse = _coarse_part(design, lengths)
    fine = np.subtract(design, coarse, out=design)
    coarse_centre = _coarse_part(centre, lengths)
    coarse -= coarse_centre
    fine -= centre - coarse_centre

    size_of_fit = _power_of_two_above(abs(weight * lengths).sum(0))  # (k,)
    coarse_weight = _coarse_part(weight, size_of_fit / lengths)
    fine_weight = weight - coarse_weight + weight_low
    high, low = two_sum(block.y.numpy().T, -coarse_weight.T @ coarse)  # The residual is (k, n).
    low -= fine_weight.T @ coarse + weight.T @ fine

    residual = high + low
    residual_length = _power_of_two_above(np.linalg.norm(residual, axis=1, keepdims=True))
    coarse_residual = _coarse_part(residual, residual_length)
    fine_residual = high - coarse_residual + low
    small = coarse @ fine_residual.T + fine @ residual.T
    return torch.from_numpy(coarse @ coarse_residual.T + small)


def _coarse_part(values: Floats, size: Floats) -> Floats:
    """Round `values` to `HALF_THE_BITS` bits below `size`, which holds powers of two."""
    large = 1.5 * 2.0 ** (52 - HALF_THE_BITS) * size
    coarse: Floats = values + large
    coarse -= large
    return coarse


def _power_of_two_above(lengths: Floats) -> Floats:
    _, exponents = np.frexp(lengths)
    powers: Floats = np.ldexp(1.0, exponents)
    return powers


def _pair_product(a: Pair, b: Pair) -> Pair:
    """Return a @ b. The product of the two low parts is too small to matter."""
    high, low = product(a[0], b[0])
    return two_sum(high, low + a[0] @ b[1] + a[1] @ b[0])


def _as_pair(value: Tensor) -> Pair:
    return value, torch.zeros_like(value)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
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
