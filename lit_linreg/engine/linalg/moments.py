"""Moments: all that least squares needs to know about the rows, in a few small tensors."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import condition_number, forward_solve, norms, qr_r
from lit_linreg.engine.linalg.gram import ShiftedGram, augmented, shifted_gram
from lit_linreg.engine.linalg.rows import EPSILON, Rows, zeros

SMALL_ENTRIES = 200_000  # up to here the careful methods cost milliseconds, so they always run
MAX_GRAM_LOSS = 1e6  # a Gram matrix may magnify rounding errors this much: 10 digits remain
QR_ROWS = 8192  # at a time: on repeated values, as dummies have, its error grows with the height
CONSTANT_SPREAD = 4 * EPSILON  # as a share of the column's own magnitude


class UnusableRowsError(ValueError):
    """There are no rows, or their squares are not finite."""


@dataclass(frozen=True)
class Moments:
    """For any w, the centred rows' squared error is |factor w - projected|^2 + residual_ss."""

    rows: int
    total_weight: float  # the sum of the rows' weights
    x_mean: Tensor  # (p,)
    y_mean: Tensor  # (k,)
    factor: Tensor  # (m, p) upper triangular; the column of a constant term is exactly zero
    projected: Tensor  # (m, k)
    residual_ss: Tensor  # (k,)
    gram_condition: float | None  # None where the factor came from QR
    cancellation: float = 1.0  # by how much centring the Gram matrix magnified its errors
    absorbed: int = 0  # the effects that were taken out of these rows, besides a constant
    raw_lengths: Tensor | None = None  # (p + k,) what the errors of that subtraction follow

    @cached_property
    def x_spread(self) -> Tensor:
        """Standard deviations, (p,)."""
        return norms(self.factor) / self.total_weight**0.5  # type: ignore[no-any-return]

    @cached_property
    def x_covariance(self) -> Tensor:
        """(p, p), by NumPy, which computes only half of a symmetric product."""
        factor = self.factor.numpy()
        return torch.from_numpy(factor.T @ factor) / self.total_weight

    @property
    def x_length(self) -> Tensor:
        """The lengths of the columns before centring, which their rounding errors follow, (p,)."""
        if self.raw_lengths is not None:
            return self.raw_lengths[: len(self.x_mean)]
        return math.sqrt(self.total_weight) * self.x_spread.hypot(self.x_mean)

    @cached_property
    def y_variance(self) -> Tensor:
        return (self.projected.square().sum(0) + self.residual_ss) / self.total_weight

    @property
    def y_length(self) -> Tensor:
        """The same for the targets, (k,)."""
        if self.raw_lengths is not None:
            return self.raw_lengths[len(self.x_mean) :]
        return math.sqrt(self.total_weight) * self.y_variance.sqrt().hypot(self.y_mean)

    @property
    def sum_error(self) -> float:
        """The error to allow for in a sum over the rows, as a share of the size of its terms."""
        return EPSILON * self.cancellation * (8 + min(self.rows, QR_ROWS) / 8)

    @property
    def factor_error(self) -> float:
        """A bound on what QR has got wrong in a column of the factor, as a share of its length."""
        return 4 * EPSILON * min(self.rows, QR_ROWS)

    @property
    def small(self) -> bool:
        return is_small(self.rows, len(self.x_mean) + len(self.y_mean))


def is_small(rows: int, columns: int) -> bool:
    return rows * columns <= SMALL_ENTRIES


def measure_moments(rows: Rows, gram: ShiftedGram | None = None) -> Moments:
    """One Gram pass, then a QR pass if that is cheap or the Gram matrix would lose digits."""
    summed = shifted_gram(rows) if gram is None else gram
    count, shift, matrix = summed.rows, summed.shift, summed.matrix
    if count == 0:
        raise UnusableRowsError("there are no rows to fit")
    if not matrix.isfinite().all():
        raise UnusableRowsError("a value is missing, infinite or beyond 1e150 in size")
    p, k, weight = rows.terms, rows.targets, float(matrix[-1, -1])
    mean = shift + matrix[-1, :-1] / weight
    blank = Moments(count, weight, mean[:p], mean[p:], zeros(0, p), zeros(0, k), zeros(k), None)
    quick = None if blank.small else by_cholesky(blank, matrix)
    return quick or _by_qr(blank, rows)


def varying(squares: Tensor, mean: Tensor, weight: float) -> Tensor:
    return (squares.clamp(min=0) / weight).sqrt() > CONSTANT_SPREAD * mean.abs()


def by_cholesky(blank: Moments, gram: Tensor) -> Moments | None:
    p, sums = len(blank.x_mean), gram[-1, :-1]
    centred = torch.addr(gram[:-1, :-1], sums, sums / blank.total_weight, alpha=-1)
    varies = varying(
        centred.diagonal(), torch.cat([blank.x_mean, blank.y_mean]), blank.total_weight
    )
    # A shift far from the mean costs digits as well: the centring above cancels.
    cancelled = (gram.diagonal()[:-1] / centred.diagonal())[varies]
    centred *= varies * varies[:, None]
    centred.diagonal()[:p][~varies[:p]] = 1
    factor, failed = torch.linalg.cholesky_ex(centred[:p, :p], upper=True)
    if failed or not len(cancelled):
        return None
    condition = condition_number(factor)
    if not condition**2 * float(cancelled.max()) <= MAX_GRAM_LOSS:
        return None
    projected = forward_solve(factor, centred[:p, p:])
    residual_ss = (centred.diagonal()[p:] - projected.square().sum(0)).clamp(min=0)
    return replace(
        blank,
        factor=factor * varies[:p],
        projected=projected,
        residual_ss=residual_ss,
        gram_condition=condition,
        cancellation=float(cancelled.max()),
    )


def _merged(first: Tensor, second: Tensor) -> Tensor:
    return qr_r(torch.cat([first, second])) if len(first) else second


def _by_qr(blank: Moments, rows: Rows) -> Moments:
    """QR of [1, x, y], block on block. The ones take out what rounding left of the means."""
    p, mean = rows.terms, torch.cat([blank.x_mean, blank.y_mean])
    own, shift = rows.zeros(0, len(mean) + 1), mean.to(rows.ranks.device)
    for block in rows:
        for piece in augmented(block, shift).roll(1, dims=1).split(QR_ROWS):
            # By itself first: long sums of small terms onto `own` would round all one way.
            own = _merged(own, qr_r(piece))
    whole = zeros(0, own.shape[1])
    for rank, height in enumerate(rows.ranks.collect(len(own))):
        if height:  # one rank's factor at a time, so that memory does not grow with the ranks
            part = rows.ranks.sum(own if rank == rows.ranks.rank else zeros(height, own.shape[1]))
            whole = _merged(whole, part)
    mean = mean + whole[0, 1:] / whole[0, 0]
    centred = whole[1:, 1:] * varying(whole[1:, 1:].square().sum(0), mean, blank.total_weight)
    return replace(
        blank, x_mean=mean[:p], y_mean=mean[p:], factor=centred[:, :p], projected=centred[:, p:]
    )
