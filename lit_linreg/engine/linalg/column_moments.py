"""`ColumnMoments`: the mean and the spread of each column, which is all that wide rows allow.

The factor of X'X in the full `Moments` has terms x terms entries, which would be 8 TB at a million
terms. A wide fit therefore knows only the diagonal of X'X, and reads the rows for everything else.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lit_linreg.engine.linalg.moments import CONSTANT_SPREAD, NOT_FINITE, Moments, UnusableRowsError
from lit_linreg.engine.linalg.products import transposed_times
from lit_linreg.engine.linalg.rows import Batch, Rows, zeros
from lit_linreg.engine.linalg.sparse import is_sparse, with_values

# If a column's mean square is more than this many times its variance, subtracting the squared mean
# would lose too many digits, and the squares are summed again about the mean.
MAX_CANCELLATION = 1e3


@dataclass(frozen=True, kw_only=True)
class ColumnMoments(Moments):
    """Moments with the means and the variances alone. Their `factor` and `projected` have no rows.

    Attributes:
        variances: The weighted variances (p + k,) of the terms and then of the targets.
        is_sparse: Whether the rows are sparse.
    """

    variances: Tensor
    is_sparse: bool

    @cached_property
    def x_spread(self) -> Tensor:
        return self.variances[: len(self.x_mean)].sqrt()

    @cached_property
    def y_variance(self) -> Tensor:
        return self.variances[len(self.x_mean) :]


def measure_columns(rows: Rows) -> ColumnMoments:
    """Compute the means and variances of `rows` in one or two passes. Every rank must call this.

    A row of weight zero does not count.

    Raises:
        UnusableRowsError: If there are no rows, or a value is not finite or is too large.
    """
    sums = rows.zeros(2, rows.terms + rows.targets)  # These are of the values and of their squares.
    counts = rows.zeros(3)  # These are the rows, their total weight, and the sparse blocks.
    for block in rows:
        weight = _weights(block)
        counts[0] += (weight > 0).sum()
        counts[1] += weight.sum()
        counts[2] += is_sparse(block.x)
        for piece in block.pieces():
            sums[0] += _column_sums(piece, piece.x, piece.y)
            sums[1] += _column_sums(piece, _squares(piece.x), piece.y.square())
    row_count, total_weight, sparse_blocks = rows.ranks.sum(counts).tolist()
    if not row_count:
        raise UnusableRowsError("there are no rows to fit")
    means, mean_squares = rows.ranks.sum(sums) / total_weight
    if not mean_squares.isfinite().all():
        raise UnusableRowsError(NOT_FINITE)

    variances = mean_squares - means.square()
    if (mean_squares > MAX_CANCELLATION * variances).any():
        variances = _squares_about(rows, means) / total_weight
    variances = variances.where(variances.sqrt() > CONSTANT_SPREAD * means.abs(), 0)
    return ColumnMoments(
        rows=round(row_count),
        total_weight=total_weight,
        x_mean=means[: rows.terms],
        y_mean=means[rows.terms :],
        factor=zeros(0, rows.terms),
        projected=zeros(0, rows.targets),
        residual_ss=zeros(rows.targets),
        gram_condition=None,
        variances=variances,
        is_sparse=sparse_blocks > 0,
    )


def _squares_about(rows: Rows, means: Tensor) -> Tensor:
    """Return each column's weighted sum of squares (p + k,) about its mean, in one pass."""
    x_mean, y_mean = means.to(rows.ranks.device).split([rows.terms, rows.targets])
    sums = rows.zeros(len(means))
    for block in rows.pieces():
        y_squares = (block.y - y_mean).square()
        if not is_sparse(block.x):
            sums += _column_sums(block, (block.x - x_mean).square_(), y_squares)
            continue
        values = block.x.values()
        deviations = values - x_mean[block.x.col_indices()]
        sums += _column_sums(block, with_values(block.x, deviations.square_()), y_squares)
        # Each row without an entry adds the squared mean. They are counted too, so that a full
        # column adds exactly nothing here, however its weights round.
        ones = with_values(block.x, torch.ones_like(values))
        weight = _weights(block)[:, None]
        by_column = transposed_times(ones, torch.cat([weight, torch.ones_like(weight)], dim=1))
        weight_of_zeros = (weight.sum() - by_column[:, 0]) * (by_column[:, 1] < len(weight))
        sums[: rows.terms] += weight_of_zeros.clamp(min=0) * x_mean.square()
    return rows.ranks.sum(sums)


def _column_sums(block: Batch, x: Tensor, y: Tensor) -> Tensor:
    weight = _weights(block)
    return torch.cat([transposed_times(x, weight[:, None])[:, 0], weight @ y])


def _weights(block: Batch) -> Tensor:
    return torch.ones_like(block.y[:, 0]) if block.weight is None else block.weight


def _squares(x: Tensor) -> Tensor:
    return with_values(x, x.values().square()) if is_sparse(x) else x.square()
