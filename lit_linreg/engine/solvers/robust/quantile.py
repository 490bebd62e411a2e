"""Quantile regression by Newton's method on a smoothed pinball loss, as the smoothing shrinks.

This is an interior-point method, and the minima at each smoothing form its central path. It stores
nothing for each row, so it works on streamed data. Where ties make several fits equally good, it
ends in the middle of them.

Once only a few rows can still change sides of the fit, those rows are gathered in memory and the
others are merged, so the remaining steps take no pass over the data (Portnoy and Koenker, 1997).
The dual bound is always computed on all the rows.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.rows import zeros
from lit_linreg.engine.solvers.losses import QuantileLoss
from lit_linreg.engine.solvers.robust.passes import (
    Minimum,
    Piece,
    Start,
    TargetRows,
    newton_solve,
    project_dual,
)

MAX_PASSES = 1000
# The smoothing ends at this share of a typical loss. The duality gap is about half the smoothing.
FINAL_SMOOTHING = 1e-12
# A solution from gathered rows is accepted if its duality gap is under this share of the loss.
ACCEPTED_GAP = 5e-12
# Rounding makes a smoothing below this share of the length of theta meaningless.
ROUNDING = 1e-14
# The smoothing shrinks by the fast factor if its minimum took at most one Newton step to find.
SLOW_SHRINKING = 0.2
FAST_SHRINKING = 0.03
# A line search tries these multiples of the Newton step, all in one pass.
STEP_LENGTHS = (0.001, 0.01, 0.05, 0.15, 0.3, 0.5, 0.75, 1.0, 1.5, 2.5, 5.0)
# It accepts a length once any overshoot can undo at most this share of the objective's fall.
MAX_UNDONE_SHARE = 0.5
# It narrows the interval around the minimum at most this often.
MAX_NARROWINGS = 12
# A residual within this many times the smoothing may still change its sign.
BAND = 30
# For the dual point, a residual beyond this many times the smoothing gets the exact slope.
CORNER_WIDTH = 1e6
MAX_GATHERED_ENTRIES = 2**24


@dataclass(frozen=True)
class _Point:
    """The derivatives of the smoothed objective at one point, as one pass measures them.

    Attributes:
        theta: The parameters, shaped (m,).
        smoothing: The width over which the corner of the pinball loss is rounded.
        hessian: The Hessian, shaped (m, m).
        step: The Newton step, shaped (m,).
        tangent: The derivative (m,) of the best theta with respect to the smoothing.
        decrement: The squared Newton decrement, which is twice the fall that the step promises.
        density: An estimate of the density of the residuals at zero.
    """

    theta: Tensor
    smoothing: float
    hessian: Tensor
    step: Tensor
    tangent: Tensor
    decrement: float
    density: float

    def predict_minimum(self, smoothing: float) -> Tensor:
        """Return a first-order estimate of the best theta (m,) at another smoothing."""
        return self.theta + self.step + (smoothing - self.smoothing) * self.tangent


def minimise_pinball(data: TargetRows, start: Start, loss: QuantileLoss) -> Minimum:
    """Minimise mean(pinball(y - q @ theta)) over theta (m,). Every rank must call this.

    It follows the central path on all the rows until few are near the fit, and finishes on those
    few. If the dual bound rejects that answer, it follows the path further and tries again.
    """
    typical_loss = start.unit * _tail(loss)
    final = FINAL_SMOOTHING * typical_loss
    few_rows = max(2000, 30 * data.parameters, int(3 * (data.rows * data.parameters) ** 0.5))
    few_rows = min(few_rows, MAX_GATHERED_ENTRIES // data.parameters)
    is_worth_gathering = 2 * few_rows < data.rows

    theta = start.theta
    smoothing = max(final, 0.1 * start.scale)
    attempts: list[Minimum] = []
    while True:
        point, is_finished = _follow_path(
            data,
            loss,
            theta=theta,
            smoothing=smoothing,
            final_smoothing=final,
            on_path=bool(attempts),
            pause_below_rows=few_rows if is_worth_gathering else 0,
        )
        if is_finished:
            attempts.append(_certify(data, loss, point))
            return min(attempts, key=lambda attempt: attempt.duality_gap)

        end, _ = _follow_path(
            _gather_near_rows(data, point, few_rows),
            loss,
            theta=point.theta,
            smoothing=point.smoothing,
            final_smoothing=final,
            on_path=True,
        )
        attempt = _certify(data, loss, end)
        if attempt.duality_gap <= ACCEPTED_GAP * max(typical_loss, attempt.objective):
            return attempt
        # One of the merged rows has changed sides, so the rows were gathered too early.
        attempts.append(attempt)
        smoothing = max(final, SLOW_SHRINKING * point.smoothing)
        theta = point.predict_minimum(smoothing)


def _follow_path(
    data: TargetRows,
    loss: QuantileLoss,
    theta: Tensor,
    smoothing: float,
    final_smoothing: float,
    on_path: bool,
    pause_below_rows: int = 0,
) -> tuple[_Point, bool]:
    """Follow the central path as the smoothing shrinks.

    Return the last point, and whether the path is finished. It is finished at `final_smoothing`,
    where rounding allows no less smoothing, or after `MAX_PASSES`. It stops unfinished once fewer
    than `pause_below_rows` rows can still change sides of the fit. `on_path` says whether `theta`
    is already near the minimum for `smoothing`.
    """
    first_theta = theta
    newton_steps = 0
    while True:
        point = _measure(data, loss, theta, smoothing)
        rows_at_corner = data.rows * point.density * smoothing
        is_centred = point.decrement * data.rows <= smoothing * max(0.1, 0.02 * rows_at_corner)
        # Parameters far larger than the target's typical size leave larger rounding errors.
        least_smoothing = max(final_smoothing, ROUNDING * float(theta.norm()))
        if data.passes > MAX_PASSES or (is_centred and smoothing <= least_smoothing):
            return point, True
        if is_centred and 2 * BAND * rows_at_corner < pause_below_rows:
            return point, False
        if is_centred:
            shrinking = FAST_SHRINKING if newton_steps <= 1 else SLOW_SHRINKING
            smoothing = max(least_smoothing, smoothing * shrinking)
            theta = point.predict_minimum(smoothing)
            newton_steps = 0
            on_path = True
        else:
            theta = theta + _line_search(data, loss, point) * point.step
            newton_steps += 1
            if not on_path:
                # The first minimum may be far away, and wider smoothing allows longer steps.
                distance = float((theta - first_theta).norm())
                smoothing = max(smoothing, 0.05 * _tail(loss) * distance)


def _measure(data: TargetRows, loss: QuantileLoss, theta: Tensor, smoothing: float) -> _Point:
    """Compute the Hessian, the Newton step and the tangent of the central path in one pass."""
    width = data.parameters
    scale = zeros(device=data.ranks.device) + smoothing

    def summand(piece: Piece) -> Tensor:
        """Stack the Hessian, the right-hand sides of the step and the tangent, and the density."""
        residual = piece.residual(theta)
        curvature = loss.curvature(residual, scale) * piece.share
        slope = loss.slope(residual, scale) * piece.share
        sums = piece.q.new_empty(width + 3, width)
        sums[:width] = (piece.q * curvature[:, None]).T @ piece.q
        sums[width:-1] = torch.stack([slope, curvature * residual / -smoothing]) @ piece.q
        sums[-1] = curvature.sum()
        return sums

    sums = data.sum(summand, shape=(width + 3, width))
    hessian = sums[:width]
    step, tangent = newton_solve(hessian, sums[width:-1].T).T
    return _Point(
        theta=theta,
        smoothing=smoothing,
        hessian=hessian,
        step=step,
        tangent=tangent,
        decrement=float(sums[width] @ step),
        density=float(sums[-1, 0]),
    )


def _line_search(data: TargetRows, loss: QuantileLoss, point: _Point) -> float:
    """Return a multiple of the Newton step that nearly minimises the smoothed objective.

    One pass finds the slope at each of `STEP_LENGTHS`, and the minimum is interpolated where the
    slope changes its sign. If it never does, the longest of them is returned.

    The slope jumps where an influential row changes sides, so the interpolated length can overshoot
    and raise the objective, and such steps can cycle for ever. Further passes therefore narrow the
    interval around the minimum, until convexity proves that the objective falls.
    """
    lengths = [0.0, *STEP_LENGTHS]
    descents = [point.decrement, *_descents(data, loss, point, lengths[1:])]
    sure_fall = 0.0  # The least that the objective falls by, up to the start of the interval.
    for _ in range(MAX_NARROWINGS):
        end = next((at for at in range(1, len(lengths)) if descents[at] < 0), None)
        if end is None:
            return lengths[-1]
        start = end - 1
        sure_fall += sum(descents[at + 1] * (lengths[at + 1] - lengths[at]) for at in range(start))
        share = descents[start] / (descents[start] - descents[end])
        beyond_start = share * (lengths[end] - lengths[start])
        possible_rise = -descents[end] * beyond_start
        if possible_rise <= MAX_UNDONE_SHARE * sure_fall:
            return lengths[start] + beyond_start
        if lengths[start] == 0:  # Even the shortest length is too long, perhaps by far.
            inner = [lengths[end] * length / (2 * STEP_LENGTHS[-1]) for length in STEP_LENGTHS]
        else:
            inner = np.linspace(lengths[start], lengths[end], len(STEP_LENGTHS) + 2)[1:-1].tolist()
        lengths = [lengths[start], *inner, lengths[end]]
        descents = [descents[start], *_descents(data, loss, point, inner), descents[end]]
    return lengths[0]


def _descents(
    data: TargetRows, loss: QuantileLoss, point: _Point, lengths: list[float]
) -> list[float]:
    """Return how fast the smoothed objective falls at each multiple of the step, in one pass."""
    device = data.ranks.device
    tried = torch.tensor(lengths, dtype=torch.float64)[:, None].to(device)
    step = point.step.to(device)
    scale = zeros(device=device) + point.smoothing

    def summand(piece: Piece) -> Tensor:
        change = piece.q @ step
        residuals = piece.residual(point.theta) - tried * change  # (lengths, n)
        return loss.slope(residuals, scale) @ (change * piece.share)

    descents: list[float] = data.sum(summand, shape=(len(lengths),)).tolist()
    return descents


def _gather_near_rows(data: TargetRows, point: _Point, count: int) -> TargetRows:
    """Return a small copy of the problem, which every rank holds in memory.

    It has the `count` rows that are likeliest to change sides of the fit. The other rows are merged
    into one average row for each side, because the loss is linear on a side. A row's distance from
    the fit is its residual, relative to how freely the Hessian lets its fitted value move.
    """
    device = data.ranks.device
    width = data.parameters
    inverse_hessian = newton_solve(point.hessian, torch.eye(width, dtype=torch.float64)).to(device)

    # Candidates have the columns [q, y, share, residual, distance].
    candidates = [zeros(0, width + 4, device=device)]
    far_sums = zeros(2, width + 2, device=device)
    for piece in data.pieces():
        residual = piece.residual(point.theta)
        distance = residual.square() / (piece.q @ inverse_hessian * piece.q).sum(1)
        candidates.append(torch.column_stack([*piece, residual, distance]))
        if sum(map(len, candidates)) > 2 * count:
            near, sums = _keep_nearest(torch.cat(candidates), count)
            candidates = [near]
            far_sums = far_sums + sums
    from_all_ranks = torch.cat(data.ranks.collect(torch.cat(candidates).cpu()))
    near, sums = _keep_nearest(from_all_ranks, count)

    # Dividing a side's sums by its share gives its average row. A side may have no rows.
    far = data.ranks.sum(far_sums) + sums
    far = far[far[:, -1] > 0]
    far[:, :-1] /= far[:, -1:]
    table = torch.cat([near[:, :-2], far])  # [q, y, share]
    held = [Piece(q=table[:, :-2].contiguous(), y=table[:, -2].clone(), share=table[:, -1].clone())]
    return TargetRows(read=lambda: held, parameters=width, rows=data.rows, ranks=Ranks())


def _keep_nearest(candidates: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Split rows of [q, y, share, residual, distance] into the `count` nearest, and the rest.

    The rest are returned as sums (2, m + 2) of share * [q, y, 1], above the fit and below it.
    """
    by_distance = candidates[:, -1].argsort()
    far = candidates[by_distance[count:]]
    share = far[:, -3]
    residual = far[:, -2]
    share_by_side = torch.stack([residual > 0, residual <= 0]) * share
    sums = torch.column_stack([share_by_side @ far[:, :-3], share_by_side.sum(1)])
    return candidates[by_distance[:count]], sums


def _certify(data: TargetRows, loss: QuantileLoss, point: _Point) -> Minimum:
    """Prove a lower bound on the pinball objective from the dual problem, in two passes.

    The dual maximises mean(u y) over all u that are orthogonal to the terms and lie between
    quantile - 1 and quantile. The slope of the loss is such a u, once a Newton step on the rows at
    the corner has made it orthogonal.
    """
    theta = point.theta
    quantile = loss.quantile
    scale = zeros(device=data.ranks.device) + point.smoothing

    def slope(residual: Tensor) -> Tensor:
        exact = quantile - (residual < 0).double()
        is_far = residual.abs() > CORNER_WIDTH * point.smoothing
        return torch.where(is_far, exact, loss.slope(residual, scale))

    def hessian_and_descent(piece: Piece) -> Tensor:
        residual = piece.residual(theta)
        columns = [piece.q * loss.curvature(residual, scale)[:, None], slope(residual)]
        return (torch.column_stack(columns).T * piece.share) @ piece.q

    sums = data.sum(hessian_and_descent, shape=(data.parameters + 1, data.parameters))
    step = newton_solve(sums[:-1], sums[-1]).to(data.ranks.device)

    def loss_and_dual(piece: Piece, residual: Tensor) -> tuple[Tensor, Tensor]:
        u = slope(residual) - loss.curvature(residual, scale) * (piece.q @ step)
        return loss.exact(residual, scale), u.clamp(quantile - 1, quantile)

    dual = project_dual(data, theta, loss_and_dual)
    lower_bound = max(0.0, dual.value / (1 + dual.overshoot / _tail(loss)))
    return Minimum(
        theta=theta, objective=dual.objective, lower_bound=lower_bound, scale=point.smoothing
    )


def _tail(loss: QuantileLoss) -> float:
    """Return the share of the rows that lie on the less populated side of the fit."""
    return min(loss.quantile, 1 - loss.quantile)
