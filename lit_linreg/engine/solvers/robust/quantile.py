"""Quantile regression by Newton's method on the smoothed pinball loss, as the smoothing shrinks.

This is an interior-point method that keeps nothing for each row, so it streams. Where several
fits are equally good, as ties make them, it ends in the middle of them. Once only a few rows can
still change sides, those are gathered and the others merged, and the rest takes no pass over the
data (Portnoy and Koenker, 1997). The dual bound is always taken on all the rows.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from lit_linreg.engine.linalg.rows import Ranks, zeros
from lit_linreg.engine.solvers.losses import Loss
from lit_linreg.engine.solvers.robust.passes import (
    OneTarget,
    Piece,
    Solved,
    newton_solve,
    project_dual,
)

MAX_PASSES = 1000
FINAL_SMOOTHING = 1e-12  # of a typical loss. The duality gap is about half the smoothing
CERTIFIED = 5e-12  # likewise: a solution from gathered rows is kept if its gap is under this
ROUNDING = 1e-14  # of the weights' length
SHRINKING = (0.2, 0.03)  # of the smoothing: after a hard stage, and after an easy one
STEP_LENGTHS = (0.001, 0.01, 0.05, 0.15, 0.3, 0.5, 0.75, 1.0, 1.5, 2.5, 5.0)
BAND = 30  # times the smoothing: the residuals that may still change sign
CORNER = 1e6  # times the smoothing: for the dual point, a larger residual is on one side for good
MAX_GATHERED_ENTRIES = 2**24


class _Point(NamedTuple):
    """What one pass finds."""

    theta: Tensor
    smoothing: float
    hessian: Tensor
    step: Tensor  # Newton's
    tangent: Tensor  # of the minimum, with respect to the smoothing
    decrement: float  # twice the fall that the step promises
    density: float  # of the residuals near zero
    is_last: bool = False

    def ahead(self, smoothing: float) -> Tensor:
        """Where the minimum should be at another smoothing."""
        return self.theta + self.step + (smoothing - self.smoothing) * self.tangent


def solve_quantile(data: OneTarget, loss: Loss, theta: Tensor, scale: float, unit: float) -> Solved:
    """From a start whose residuals are about `scale`, where `unit` is a typical target's size."""
    typical_loss = unit * min(loss.quantile, 1 - loss.quantile)
    final = FINAL_SMOOTHING * typical_loss
    size = max(2000, 30 * data.parameters, int(3 * (data.rows * data.parameters) ** 0.5))
    size = min(size, MAX_GATHERED_ENTRIES // data.parameters)
    smoothing, on_path = max(final, 0.1 * scale), False
    attempts, band = [], size if 2 * size < data.rows else 0  # a small table is not gathered
    while not (point := _follow(data, loss, theta, smoothing, final, on_path, band)).is_last:
        few = _gather(data, point, size)
        rest = _follow(few, loss, point.theta, point.smoothing, final, on_path=True)
        solved = _certify(data, loss, rest.theta, rest.smoothing)
        if solved.objective - solved.bound <= CERTIFIED * max(typical_loss, solved.objective):
            return solved
        attempts.append(solved)
        smoothing = max(final, SHRINKING[0] * point.smoothing)  # a merged row changed sides
        theta, on_path = point.ahead(smoothing), True
    attempts.append(_certify(data, loss, point.theta, point.smoothing))
    return min(attempts, key=lambda solved: solved.objective - solved.bound)


def _follow(
    data: OneTarget,
    loss: Loss,
    theta: Tensor,
    smoothing: float,
    final: float,
    on_path: bool,
    until_band_holds: int = 0,
) -> _Point:
    """Follow the minimum down to the `final` smoothing, or until few rows are near the fit."""
    start, steps = theta, 0
    while True:
        point = _measure(data, loss, theta, smoothing)
        crowd = data.rows * point.density * smoothing  # about how many rows are at the corner
        centred = point.decrement * data.rows <= smoothing * max(0.1, 0.02 * crowd)
        # Weights far beyond a typical target's size leave larger rounding errors.
        last = max(final, ROUNDING * float(theta.norm()))
        if data.passes > MAX_PASSES or (centred and smoothing <= last):
            return point._replace(is_last=True)
        if centred and 2 * BAND * crowd < until_band_holds:
            return point
        if centred:
            smoothing = max(last, smoothing * SHRINKING[steps <= 1])
            theta, steps, on_path = point.ahead(smoothing), 0, True
            continue
        theta = theta + _step_length(data, loss, point) * point.step
        steps += 1
        if not on_path:  # the first minimum may be much further off than the smoothing allows
            tail = min(loss.quantile, 1 - loss.quantile)
            smoothing = max(smoothing, 0.05 * tail * float((theta - start).norm()))


def _measure(data: OneTarget, loss: Loss, theta: Tensor, smoothing: float) -> _Point:
    width, scale = data.parameters, zeros(device=data.ranks.device) + smoothing

    def of(piece: Piece) -> Tensor:
        residual = piece.residual(theta)
        curvature = loss.curvature(residual, scale) * piece.share
        slope = loss.slope(residual, scale) * piece.share
        sums = piece.q.new_empty(width + 3, width)
        sums[:width] = (piece.q * curvature[:, None]).T @ piece.q
        sums[width:-1] = torch.stack([slope, curvature * residual / -smoothing]) @ piece.q
        sums[-1] = curvature.sum()
        return sums

    sums = data.sums(of, width + 3, width)
    step, tangent = newton_solve(sums[:width], sums[width:-1].T).T
    decrement = float(sums[width] @ step)
    return _Point(theta, smoothing, sums[:width], step, tangent, decrement, float(sums[-1, 0]))


def _step_length(data: OneTarget, loss: Loss, point: _Point, unit: float = 1.0) -> float:
    """One pass finds the slope at several lengths. The minimum is where it changes sign."""
    lengths = unit * torch.tensor([0, *STEP_LENGTHS], dtype=torch.float64)
    tried, step = lengths[1:, None].to(data.ranks.device), point.step.to(data.ranks.device)
    scale = zeros(device=data.ranks.device) + point.smoothing

    def of(piece: Piece) -> Tensor:
        change = piece.q @ step
        residuals = piece.residual(point.theta) - tried * change
        return loss.slope(residuals, scale) @ (change * piece.share)

    downhill = [point.decrement, *data.sums(of, len(STEP_LENGTHS)).tolist()]
    if downhill[1] < 0 and unit > 1e-30:  # even the shortest is too long
        return _step_length(data, loss, point, unit * STEP_LENGTHS[0])
    for place, (before, after) in enumerate(pairwise(downhill)):
        if after < 0:
            return float(torch.lerp(lengths[place], lengths[place + 1], before / (before - after)))
    return float(lengths[-1])


def _gather(data: OneTarget, point: _Point, size: int) -> OneTarget:
    """The rows that are likeliest to change sides, and one for all the others on each side.

    A residual is measured against how freely the Hessian lets that row's fitted value move.
    """
    device, width = data.ranks.device, data.parameters
    freedom = newton_solve(point.hessian, torch.eye(width, dtype=torch.float64)).to(device)
    near, merged = zeros(0, width + 4, device=device), zeros(2, width + 2, device=device)

    def nearest(table: Tensor) -> tuple[Tensor, Tensor]:
        """Of rows [q, y, share, residual, distance]: the nearest, and the sums of the rest."""
        order = table[:, -1].argsort()
        far = table[order[size:]]
        shares = torch.stack([far[:, -2] > 0, far[:, -2] <= 0]) * far[:, -3]
        return table[order[:size]], torch.column_stack([shares @ far[:, :-3], shares.sum(1)])

    waiting = [near]
    for piece in data.pieces():
        residual = piece.residual(point.theta)
        distance = residual.square() / (piece.q @ freedom * piece.q).sum(1)
        waiting.append(torch.column_stack([*piece, residual, distance]))
        if sum(map(len, waiting)) > 2 * size:
            near, sums = nearest(torch.cat(waiting))
            waiting, merged = [near], merged + sums
    near, sums = nearest(torch.cat(data.ranks.collect(torch.cat(waiting).cpu())))
    merged = data.ranks.sum(merged) + sums
    merged = merged[merged[:, -1] > 0]
    merged[:, :-1] /= merged[:, -1:]
    table = torch.cat([near[:, :-2], merged])
    held = [Piece(table[:, :-2].contiguous(), table[:, -2].clone(), table[:, -1].clone())]
    return OneTarget(lambda: held, width, data.rows, Ranks())


def _certify(data: OneTarget, loss: Loss, theta: Tensor, smoothing: float) -> Solved:
    """The dual maximises mean(u y), over u orthogonal to the terms and between q - 1 and q.

    The slope is such a u, once a Newton step on the rows at the corner has made it orthogonal.
    """
    scale, quantile = zeros(device=data.ranks.device) + smoothing, loss.quantile

    def slope(residual: Tensor) -> Tensor:
        exact = quantile - (residual < 0).double()
        return torch.where(residual.abs() > CORNER * smoothing, exact, loss.slope(residual, scale))

    def newton_sums(piece: Piece) -> Tensor:
        residual = piece.residual(theta)
        columns = [piece.q * loss.curvature(residual, scale)[:, None], slope(residual)]
        return (torch.column_stack(columns).T * piece.share) @ piece.q

    sums = data.sums(newton_sums, data.parameters + 1, data.parameters)
    step = newton_solve(sums[:-1], sums[-1]).to(data.ranks.device)

    def rowwise(piece: Piece, residual: Tensor) -> tuple[Tensor, Tensor]:
        u = slope(residual) - loss.curvature(residual, scale) * (piece.q @ step)
        return loss.exact(residual, scale), u.clamp(quantile - 1, quantile)

    dual = project_dual(data, theta, rowwise)
    bound = dual.value / (1 + dual.overshoot / min(quantile, 1 - quantile))
    return Solved(theta, dual.objective, max(0.0, bound), smoothing)
