"""`Moments`: everything that least squares needs to know about the rows, in a few small tensors.

There are two ways to compute them. Summing the Gram matrix X'X and taking its Cholesky factor is
fast, but squares the condition number and so can lose digits. A QR decomposition of the rows keeps
those digits, but is slower. `measure_moments` chooses between the two. Rows that are fewer than the
terms need neither, because they are their own smallest summary.

Cross-validation divides the rows into parts, and needs the moments of many unions of them.
`PartialMoments` summarises one part, in either of the two ways, so that it can be merged.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress
from typing import Self

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import (
    condition_number,
    eigh,
    forward_solve,
    norms,
    qr_r,
    times_own_transpose,
    try_cholesky,
)
from lit_linreg.engine.linalg.gram import ShiftedGram, augmented, rough_mean, shifted_gram
from lit_linreg.engine.linalg.kernel import gather_columns
from lit_linreg.engine.linalg.offload import offloading
from lit_linreg.engine.linalg.products import largest_entries
from lit_linreg.engine.linalg.rows import EPSILON, Batch, Rows, zeros
from lit_linreg.errors import InputError, listing

# On data with at most this many values QR takes milliseconds, so it is used unless `will_refine`.
SMALL_ENTRIES = 200_000
# Going through the Gram matrix may magnify rounding errors this much, which leaves 10 digits.
MAX_GRAM_LOSS = 1e6
# QR takes this many rows at a time. On repeated values, such as dummies, its error grows with the
# number of rows.
QR_ROWS = 8192
# A column is constant if its standard deviation is at most this fraction of its absolute mean.
CONSTANT_SPREAD = 4 * EPSILON
# Rounding cannot hide a part of a column that has this fraction of the column's length.
CLEAR_SHARE = 1e-4
# The squares of a column that is smaller than this lose their digits to underflow.
SMALLEST = 1e-150
NOT_FINITE = "a value is missing, infinite, or larger than 1e150 in absolute value"


class UnusableRowsError(ValueError):
    """There are no rows, or the sums of their squares are not finite."""


@dataclass(frozen=True)
class Moments:
    """The sufficient statistics of least squares: a summary that can stand in for the rows.

    Let X (n, p) and Y (n, k) be the rows less their means, each row multiplied by the square root
    of its sample weight. `factor` and `projected` form a small problem with the same squared error:
    for any slopes w (p,), and for each target,

        |X w - Y|^2 = |factor w - projected|^2 + residual_ss

    It follows that factor' factor = X'X and factor' projected = X'Y. So least squares, ridge and
    the lasso can be solved and scored from the moments, whose size does not depend on n. The
    factor has f rows, where f is at most p + k.

    Attributes:
        rows: The number of rows, over all ranks.
        total_weight: The sum of the row weights, which equals `rows` if there are no weights.
        x_mean: The weighted means of the terms, shaped (p,).
        y_mean: The weighted means of the targets, shaped (k,).
        factor: The R (f, p) in X = QR, where Q has orthonormal columns. It is upper triangular,
            except for some data with fewer rows than terms. A constant term's column is exactly
            zero.
        projected: Q'Y, shaped (f, k).
        residual_ss: The part (k,) of the sum of squares of Y that is not in `projected`. It is
            zero after QR, which keeps that part in further rows of `projected`.
        gram_condition: The factor's condition number if it came from Cholesky, or None after QR.
        cancellation: How many times centring the Gram matrix magnified its rounding errors.
        absorbed: How many fixed effects were subtracted from the rows, not counting a constant.
        raw_lengths: If fixed effects were subtracted, the column lengths (p + k,) to which the
            rounding errors of that subtraction are proportional.
    """

    rows: int
    total_weight: float
    x_mean: Tensor
    y_mean: Tensor
    factor: Tensor
    projected: Tensor
    residual_ss: Tensor
    gram_condition: float | None
    cancellation: float = 1.0
    absorbed: int = 0
    raw_lengths: Tensor | None = None

    @cached_property
    def x_spread(self) -> Tensor:
        """The weighted standard deviations of the terms, shaped (p,)."""
        return norms(self.factor) / self.total_weight**0.5  # type: ignore[no-any-return]

    @cached_property
    def x_covariance(self) -> Tensor:
        """The weighted covariance matrix of the terms, shaped (p, p)."""
        return times_own_transpose(self.factor.T) / self.total_weight

    @cached_property
    def y_variance(self) -> Tensor:
        """The weighted variances of the targets, shaped (k,)."""
        return (self.projected.square().sum(0) + self.residual_ss) / self.total_weight

    @property
    def x_length(self) -> Tensor:
        """The terms' lengths (p,) before centring, to which their rounding is proportional."""
        if self.raw_lengths is not None:
            return self.raw_lengths[: len(self.x_mean)]
        return math.sqrt(self.total_weight) * self.x_spread.hypot(self.x_mean)

    @property
    def y_length(self) -> Tensor:
        """The targets' lengths (k,) before centring, to which their rounding is proportional."""
        if self.raw_lengths is not None:
            return self.raw_lengths[len(self.x_mean) :]
        return math.sqrt(self.total_weight) * self.y_variance.sqrt().hypot(self.y_mean)

    @property
    def sum_error(self) -> float:
        """The rounding error to allow for in a sum over the rows, relative to its summands."""
        return EPSILON * self.cancellation * (8 + min(self.rows, QR_ROWS) / 8)

    @property
    def factor_error(self) -> float:
        """A bound on QR's rounding error in a column of `factor`, relative to its length."""
        return 4 * EPSILON * min(self.rows, QR_ROWS)

    @property
    def small(self) -> bool:
        """Whether the data is so small that the most accurate method costs next to nothing."""
        return is_small(self.rows, len(self.x_mean) + len(self.y_mean))

    def factors(self, centred: bool) -> tuple[Tensor, Tensor]:
        """Return `factor` and `projected`, for the centred rows or for the rows as they are.

        A model without a bias needs the rows as they are. One more row undoes the centring, because
        X'X = centred X'X + total weight * mean mean'.
        """
        if centred:
            return self.factor, self.projected
        root_weight = self.total_weight**0.5
        factor = torch.cat([root_weight * self.x_mean[None], self.factor])
        projected = torch.cat([root_weight * self.y_mean[None], self.projected])
        return factor, projected


def measure_moments(
    rows: Rows, gram: ShiftedGram | None = None, will_refine: bool = False
) -> Moments:
    """Compute the moments of `rows` in one or two passes. Every rank must call this.

    The first pass sums the Gram matrix, and is skipped if that is given as `gram`. A second pass,
    by QR, follows if the data is small or the Cholesky factor would lose too many digits.
    Larger data with fewer rows than terms takes one pass, and no Gram matrix.

    Set `will_refine` if the rows are unweighted and on one rank, and their moments serve only for
    a solution that iterative refinement will finish. Small data then skips QR too, unless that
    could change the solution or its notes.

    Raises:
        UnusableRowsError: If there are no rows, or a value is not finite or is too large.
    """
    if gram is None or _are_few(gram.rows, rows):
        blocks = iter(rows)
        leading = _leading_blocks(blocks, count=rows.terms)
        if _are_few(sum(rows.ranks.collect(sum(len(block.x) for block in leading))), rows):
            return _by_reflection(leading, rows)
        gram = shifted_gram(rows, begun=chain(leading, blocks))
    if gram.rows == 0:
        raise UnusableRowsError("there are no rows to fit")
    if not gram.matrix.isfinite().all():
        raise UnusableRowsError(NOT_FINITE)
    total_weight = float(gram.matrix[-1, -1])
    mean = gram.shift + gram.matrix[-1, :-1] / total_weight
    means = _means_only(rows=gram.rows, total_weight=total_weight, mean=mean, terms=rows.terms)
    with offloading(rows.ranks):
        by_gram = _by_cholesky(means, gram.matrix) if will_refine or not means.small else None
        if by_gram is not None and (not means.small or _is_far_from_rounding(by_gram)):
            return by_gram
        return _by_qr(means, rows)


def check_no_underflow(
    moments: Moments, rows: Rows, terms: Sequence[str], targets: Sequence[str]
) -> None:
    """Refuse columns so small that their squares underflow. Every rank must call this.

    Such a column would be taken for a constant. `terms` and `targets` have the names.
    """
    spread = torch.cat([moments.x_spread, moments.y_variance.sqrt()])
    mean = torch.cat([moments.x_mean, moments.y_mean])
    size = torch.where(spread > 0, spread, mean.abs())
    if not size.all():
        # A column of zeros has the same moments as tiny values that cancel. One block tells.
        block = next(iter(rows), None)
        largest = rows.zeros(len(size))
        if block is not None:
            largest = torch.cat([largest_entries(block.x), largest_entries(block.y)])
        size = torch.where(size > 0, size, rows.ranks.sum(largest).cpu())
    limit = SMALLEST / min(moments.total_weight, 1) ** 0.5  # Tiny weights shrink the squares too.
    is_too_small = (size > 0) & (size < limit)
    if is_too_small.any():
        too_small = listing(compress(chain(terms, targets), is_too_small.tolist()))
        raise InputError(
            f"The values of {too_small} are too small to fit: they vary by less than {limit:.0e}, "
            "so their squares underflow float64. Multiply them, or any sample weights, by a power "
            "of ten."
        )


def is_small(rows: int, columns: int) -> bool:
    """Return whether data of this shape is so small that QR takes only milliseconds."""
    return rows * columns <= SMALL_ENTRIES


@dataclass(frozen=True)
class PartialMoments(ABC):
    """A summary of the columns [x, y] over some rows, which can be merged with other summaries.

    Each is centred on its own mean and held on the CPU. Two are merged by the pairwise update of
    Chan, Golub and LeVeque, which only adds, and so loses no digits to cancellation.

    A constant column's mean is exact, and its scatter about that mean is exactly zero.
    """

    rows: int
    total_weight: float
    mean: Tensor  # (p + k,)

    @abstractmethod
    def merge(self, other: Self) -> Self:
        """Return the summary of these rows and the rows of `other` together."""

    @abstractmethod
    def moments(self, terms: int) -> Moments:
        """Return the `Moments` of these rows, whose first `terms` columns are x."""

    def _merge_means(self, other: Self) -> tuple[Self, Tensor]:
        """Return a copy with the merged counts and means, and the scatter between the two means.

        That scatter is the outer product of the returned vector (p + k,) with itself.
        """
        total_weight = self.total_weight + other.total_weight
        difference = other.mean - self.mean
        merged = replace(
            self,
            rows=self.rows + other.rows,
            total_weight=total_weight,
            mean=self.mean + difference * (other.total_weight / total_weight),
        )
        return merged, difference * (self.total_weight * other.total_weight / total_weight) ** 0.5


@dataclass(frozen=True)
class GramSums(PartialMoments):
    """A summary that holds the Gram matrix, which is fast to sum but can lose digits.

    Attributes:
        scatter: The weighted Gram matrix of [x, y] about the mean, shaped (p + k, p + k).
        uncentred_squares: The sums of squares (p + k,) as they were summed, before centring. The
            rounding errors of `scatter` are proportional to them.
    """

    scatter: Tensor
    uncentred_squares: Tensor

    @classmethod
    def of(cls, gram: ShiftedGram) -> Self:
        """Return the summary of the rows that `gram` was summed over."""
        matrix = gram.matrix.cpu()
        total_weight = float(matrix[-1, -1])
        return cls(
            rows=gram.rows,
            total_weight=total_weight,
            mean=gram.shift.cpu() + matrix[-1, :-1] / total_weight,
            scatter=_centred_gram(matrix),
            uncentred_squares=matrix.diagonal()[:-1].clone(),
        )

    def merge(self, other: Self) -> Self:
        merged, between = self._merge_means(other)
        return replace(
            merged,
            scatter=(self.scatter + other.scatter).addr_(between, between),
            uncentred_squares=self.uncentred_squares + other.uncentred_squares + between.square(),
        )

    def moments(self, terms: int) -> Moments:
        """Return the `Moments` of these rows, even if their Gram matrix is singular.

        The loss of digits is not checked, as it is by `accurate_moments`.
        """
        upper = _semidefinite_factor(self.scatter)
        return _from_factor(self.rows, self.total_weight, self.mean, upper=upper, terms=terms)

    def accurate_moments(self, terms: int) -> Moments | None:
        """Return the `Moments` by Cholesky, or None if that would lose too many digits."""
        means = _means_only(self.rows, self.total_weight, self.mean, terms=terms)
        with_ones = torch.block_diag(self.scatter, zeros(1, 1) + self.total_weight)
        moments = _by_cholesky(means, with_ones)
        if moments is None or moments.gram_condition is None:
            return None
        cancellations = self.uncentred_squares / self.scatter.diagonal()
        cancellation = float(cancellations.nan_to_num(1).abs().max())
        if moments.gram_condition**2 * cancellation > MAX_GRAM_LOSS:
            return None
        return replace(moments, cancellation=cancellation)


@dataclass(frozen=True)
class FactorSums(PartialMoments):
    """A summary that holds the factor R of a QR decomposition, which keeps every digit.

    Attributes:
        upper: The upper triangular factor of the weighted columns [x, y] about their mean.
    """

    upper: Tensor

    @classmethod
    def of(cls, block: Batch) -> Self:
        """Return the summary of one block, by a QR decomposition of [1, x, y]."""
        shift = rough_mean(block)
        upper = qr_r(augmented(block, shift).roll(1, dims=1)).cpu()
        return cls(
            rows=len(block.x),
            total_weight=float(upper[0, 0]) ** 2,
            mean=shift.cpu() + upper[0, 1:] / upper[0, 0],
            upper=upper[1:, 1:],
        )

    def merge(self, other: Self) -> Self:
        merged, between = self._merge_means(other)
        return replace(merged, upper=qr_r(torch.cat([self.upper, other.upper, between[None]])))

    def moments(self, terms: int) -> Moments:
        return _from_factor(self.rows, self.total_weight, self.mean, upper=self.upper, terms=terms)


def _semidefinite_factor(gram: Tensor) -> Tensor:
    """Return an upper triangular R with R'R = gram, where `gram` may be singular."""
    lengths = gram.diagonal().clamp(min=0).sqrt()
    scale = torch.where(lengths > 0, lengths, 1)
    scaled = gram / scale.outer(scale)
    scaled.diagonal().fill_(1)
    upper, failed = try_cholesky(scaled, upper=True)
    if failed:
        values, vectors = eigh(scaled)
        upper = qr_r(values.clamp(min=0).sqrt()[:, None] * vectors.T)
    factor: Tensor = upper * lengths
    return factor


def _means_only(rows: int, total_weight: float, mean: Tensor, terms: int) -> Moments:
    """Return moments with the given means (p + k,) of [x, y], and a factor that is still empty."""
    targets = len(mean) - terms
    return Moments(
        rows=rows,
        total_weight=total_weight,
        x_mean=mean[:terms],
        y_mean=mean[terms:],
        factor=zeros(0, terms),
        projected=zeros(0, targets),
        residual_ss=zeros(targets),
        gram_condition=None,
    )


def _centred_gram(gram: Tensor) -> Tensor:
    """Turn the Gram matrix of [x, y, 1], under any shift, into that of [x, y] about their means."""
    sums = gram[-1, :-1]
    return torch.addr(gram[:-1, :-1], sums, sums / float(gram[-1, -1]), alpha=-1)


def _by_cholesky(means: Moments, gram: Tensor) -> Moments | None:
    """Complete the result of `_means_only` from the Gram matrix of [x, y, 1], under any shift.

    Return None if the Cholesky decomposition fails or would lose too many digits.
    """
    p = len(means.x_mean)
    centred = _centred_gram(gram)
    mean = torch.cat([means.x_mean, means.y_mean])
    varies = _varying(centred.diagonal(), mean, means.total_weight)
    # If the shift was far from the mean, centring has cancelled digits too.
    cancellations = (gram.diagonal()[:-1] / centred.diagonal())[varies]

    # A constant term would make the matrix singular, so it becomes a row of the identity for now.
    centred *= varies * varies[:, None]
    centred.diagonal()[:p][~varies[:p]] = 1
    factor, failed = try_cholesky(centred[:p, :p], upper=True)
    if failed or not len(cancellations):
        return None
    condition = condition_number(factor)
    cancellation = float(cancellations.max())
    if not condition**2 * cancellation <= MAX_GRAM_LOSS:  # This form also catches NaN.
        return None

    projected = forward_solve(factor, centred[:p, p:])
    residual_ss = (centred.diagonal()[p:] - projected.square().sum(0)).clamp(min=0)
    return replace(
        means,
        factor=factor * varies[:p],
        projected=projected,
        residual_ss=residual_ss,
        gram_condition=condition,
        cancellation=cancellation,
    )


def _is_far_from_rounding(moments: Moments) -> bool:
    """Return whether neither a term nor a residual is nearly lost in the rounding of the data.

    Only QR can tell whether such a term is aliased, or such a fit exact. The `moments` must have
    come from Cholesky.
    """
    assert moments.gram_condition is not None
    own_lengths = norms(moments.factor) / moments.gram_condition
    terms_are_clear = (own_lengths > CLEAR_SHARE * moments.x_length).all()
    residuals_are_clear = (moments.residual_ss.sqrt() > CLEAR_SHARE * moments.y_length).all()
    return bool(terms_are_clear and residuals_are_clear)


def _from_factor(
    rows: int, total_weight: float, mean: Tensor, upper: Tensor, terms: int
) -> Moments:
    """Return the moments, given the means (p + k,) of [x, y] and the R factor about those means."""
    upper = upper * _varying(upper.square().sum(0), mean, total_weight)
    means = _means_only(rows=rows, total_weight=total_weight, mean=mean, terms=terms)
    return replace(means, factor=upper[:, :terms], projected=upper[:, terms:])


def _by_qr(means: Moments, rows: Rows) -> Moments:
    """Compute the moments in one pass by tall-skinny QR, which merges the factors of blocks.

    The decomposed matrix is [1, x - mean, y - mean]. Its column of ones removes what rounding has
    left of the means.
    """
    mean = torch.cat([means.x_mean, means.y_mean])
    width = len(mean) + 1
    shift = mean.to(rows.ranks.device)
    own = rows.zeros(0, width)
    for block in rows:
        for piece in augmented(block, shift).roll(1, dims=1).split(QR_ROWS):
            # Each piece is factored by itself first. Adding many small terms straight onto a large
            # factor would round them all in the same direction.
            own = _merge_factors(own, qr_r(piece))

    # The ranks share their factors one at a time, so that memory does not grow with their number.
    whole = zeros(0, width)
    for rank, height in enumerate(rows.ranks.collect(len(own))):
        if height:
            part = rows.ranks.sum(own if rank == rows.ranks.rank else zeros(height, width))
            whole = _merge_factors(whole, part)
    return _from_factor(
        rows=means.rows,
        total_weight=means.total_weight,
        mean=mean + whole[0, 1:] / whole[0, 0],
        upper=whole[1:, 1:],
        terms=rows.terms,
    )


def _are_few(count: int, rows: Rows) -> bool:
    """Return whether `count` rows are fewer than the terms, and yet too many for a quick QR."""
    return 1 < count < rows.terms and not is_small(count, rows.terms + rows.targets)


def _leading_blocks(blocks: Iterator[Batch], count: int) -> list[Batch]:
    """Take blocks from `blocks` until they hold at least `count` rows, or none are left."""
    leading = []
    for block in blocks:
        leading.append(block)
        count -= len(block.x)
        if count <= 0:
            break
    return leading


def _by_reflection(blocks: list[Batch], rows: Rows) -> Moments:
    """Compute the moments of fewer rows than terms, given all the blocks of this rank.

    This is the first step of `_by_qr` alone: one Householder reflection of [1, x, y], which leaves
    n - 1 centred rows. Further steps would make those triangular, but no fewer.
    """
    columns, weight = (part.cpu() for part in gather_columns(blocks, rows))
    total_weight = float(weight.sum())
    shift = (weight / total_weight) @ columns
    ones = (weight / total_weight).sqrt()  # This is the weighted column of ones, at length 1.
    columns.sub_(shift).mul_(weight.sqrt()[:, None])
    along_ones = ones @ columns  # This is what rounding has left of the means.
    factor = columns[1:].addr_(ones[1:], (columns[0] + along_ones) / (1 + ones[0]), alpha=-1)
    squares = factor.square().sum(0)
    if not squares.isfinite().all():
        raise UnusableRowsError(NOT_FINITE)
    mean = shift + along_ones / total_weight**0.5
    factor *= _varying(squares, mean, total_weight)
    means = _means_only(rows=len(columns), total_weight=total_weight, mean=mean, terms=rows.terms)
    return replace(means, factor=factor[:, : rows.terms], projected=factor[:, rows.terms :])


def _merge_factors(first: Tensor, second: Tensor) -> Tensor:
    return qr_r(torch.cat([first, second])) if len(first) else second


def _varying(squares: Tensor, mean: Tensor, total_weight: float) -> Tensor:
    """Return a mask of the columns that are not constant, given their centred sums of squares."""
    return (squares.clamp(min=0) / total_weight).sqrt() > CONSTANT_SPREAD * mean.abs()
