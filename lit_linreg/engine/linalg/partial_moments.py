"""Summaries of some of the rows, which can be merged without reading those rows again.

Each summary is centred on its own mean, and two are merged by the pairwise update of Chan, Golub
and LeVeque. It only adds, so it loses no digits to cancellation. There is one class for each way
of computing `Moments`: `GramSums` for the fast way and `FactorSums` for the accurate way.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import qr_r
from lit_linreg.engine.linalg.gram import ShiftedGram, augmented, rough_mean
from lit_linreg.engine.linalg.moments import (
    MAX_GRAM_LOSS,
    Moments,
    by_cholesky,
    centred_gram,
    from_factor,
    means_only,
)
from lit_linreg.engine.linalg.rows import Batch, zeros


@dataclass(frozen=True)
class PartialMoments(ABC):
    """A summary of the columns [x, y] over some rows, held on the CPU.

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
            scatter=centred_gram(matrix),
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
        return from_factor(self.rows, self.total_weight, self.mean, upper=upper, terms=terms)

    def accurate_moments(self, terms: int) -> Moments | None:
        """Return the `Moments` by Cholesky, or None if that would lose too many digits."""
        means = means_only(self.rows, self.total_weight, self.mean, terms=terms)
        with_ones = torch.block_diag(self.scatter, zeros(1, 1) + self.total_weight)
        moments = by_cholesky(means, with_ones)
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
        return from_factor(self.rows, self.total_weight, self.mean, upper=self.upper, terms=terms)


def _semidefinite_factor(gram: Tensor) -> Tensor:
    """Return an upper triangular R with R'R = gram, where `gram` may be singular."""
    lengths = gram.diagonal().clamp(min=0).sqrt()
    scale = torch.where(lengths > 0, lengths, 1)
    scaled = gram / scale.outer(scale)
    scaled.diagonal().fill_(1)
    upper, failed = torch.linalg.cholesky_ex(scaled, upper=True)
    if failed:
        values, vectors = torch.linalg.eigh(scaled)
        upper = qr_r(values.clamp(min=0).sqrt()[:, None] * vectors.T)
    factor: Tensor = upper * lengths
    return factor
