"""Huber regression by a damped Newton method, on the weights and the scale together.

With z = residual / scale and psi = z clipped to the threshold, the loss's Hessian is the sum of
[q, z][q, z]' over the inliers. That misses the outliers that a step is about to bring inside, so
each of those gets a weight too, by how near it is beside the step's reach. The reach fades as the
steps do, and the last steps are Newton's own.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lit_linreg.engine.solvers.losses import HUBER_THRESHOLD, HuberLoss
from lit_linreg.engine.solvers.robust.passes import (
    OneTarget,
    Piece,
    Solved,
    newton_solve,
    project_dual,
)

MAX_PASSES = 200
SETTLED = 1e-20  # the squared length of a Newton step, in scales
ROUNDING = 1e-15  # of a residual, as a share of a typical target
SMALLEST_SCALE = 1e-13  # likewise. The scale collapses to this if most rows can be fitted exactly
SCALE_CHANGES = (0.03, 30)  # the most that a step may multiply the scale by
CAUTION = 0.5  # the reach, as a share of the last step's length. It grows when steps fail


class _Point(NamedTuple):
    """What one pass finds. The parameters are [theta, scale]."""

    at: Tensor
    reach: float  # in scales, for a row of average leverage
    objective: float
    downhill: Tensor  # minus half the gradient
    hessian: Tensor  # half of it


def solve_huber(data: OneTarget, theta: Tensor, scale: float, unit: float) -> Solved:
    """From a start, where `unit` is the size of a typical target."""
    caution = CAUTION
    point = _measure(data, torch.cat([theta, theta.new_tensor([scale])]), reach=caution / 2)
    while data.passes < MAX_PASSES:
        scale = float(point.at[-1])
        step, size = _newton_step(point, floor=SMALLEST_SCALE * unit)
        slope = float(point.downhill @ step)
        if slope <= SETTLED * scale + (ROUNDING * unit) ** 2 / scale:
            break
        length = 1.0
        while data.passes < MAX_PASSES:
            trial = _measure(data, point.at + length * step, reach=caution * size)
            # By convexity the slope tells too, where huge outliers drown the objective's change.
            slope_there = float(trial.downhill @ step)
            if trial.objective < point.objective or slope_there > -0.1 * slope:
                point = trial
                break
            length *= min(0.5, max(0.1, slope / (slope - slope_there)))
            caution *= 4
        if length == 1:
            caution = max(CAUTION, caution / 2)
    return _certify(data, point)


def _measure(data: OneTarget, at: Tensor, reach: float) -> _Point:
    theta, scale = at[:-1], float(at[-1])

    def of(piece: Piece) -> Tensor:
        residual = piece.residual(theta)
        psi, weight = _clipped(piece, residual / scale, reach)
        rows = torch.column_stack([piece.q, psi])
        sums = rows.new_empty(len(at) + 2, len(at))
        sums[:-2] = (rows * (weight * piece.share)[:, None]).T @ rows
        sums[-2] = (psi * piece.share) @ rows
        sums[-1] = (psi * (2 * residual - scale * psi)) @ piece.share
        return sums

    sums = data.sums(of, len(at) + 2, len(at))
    downhill = sums[-2]
    downhill[-1] = (downhill[-1] - 1) / 2
    return _Point(at, reach, scale + float(sums[-1, 0]), downhill, sums[:-2] / scale)


def _clipped(piece: Piece, z: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """psi, and each row's weight in the Hessian: 1 for an inlier."""
    psi = z.clamp(-HUBER_THRESHOLD, HUBER_THRESHOLD)
    beyond = (z - psi).abs()
    own_reach = reach * piece.q.norm(dim=1) / math.sqrt(piece.q.shape[1]) + 1e-12
    return psi, own_reach / (own_reach + beyond) / (1 + beyond / HUBER_THRESHOLD)


def _newton_step(point: _Point, floor: float) -> tuple[Tensor, float]:
    """The step, and its length in scales.

    The scale may shrink quickly only once the weights have settled for it: too small a scale
    leaves too few inliers to steer by.
    """
    hessian, downhill, scale = point.hessian, point.downhill, float(point.at[-1])
    right = torch.column_stack([downhill[:-1], hessian[:-1, -1]])
    at_this_scale, tangent = newton_solve(hessian[:-1, :-1], right).T
    unsettled = math.sqrt(max(0.0, float(at_this_scale @ downhill[:-1])) / scale)
    curvature = max(float(hessian[-1, -1] - hessian[-1, :-1] @ tangent), 1e-300)
    change = float(downhill[-1] - hessian[-1, :-1] @ at_this_scale) / curvature
    least, most = SCALE_CHANGES
    lowest = max(floor, scale * min(0.5, max(least, 3 * unsettled)))
    change = min(max(change, lowest - scale), (most - 1) * scale)
    step = torch.cat([at_this_scale - change * tangent, downhill.new_tensor([change])])
    return step, math.hypot(unsettled, 0.3 * change / scale)


def _certify(data: OneTarget, point: _Point) -> Solved:
    """The dual maximises 2 mean(u y), over u orthogonal to the terms and within the threshold.

    It also needs mean(u^2) <= 1. Its solution is psi, which one more Newton step makes orthogonal.
    """
    theta, scale = point.at[:-1], float(point.at[-1])
    step = newton_solve(point.hessian[:-1, :-1], point.downhill[:-1]).to(data.ranks.device)

    def rowwise(piece: Piece, residual: Tensor) -> tuple[Tensor, Tensor]:
        psi, weight = _clipped(piece, residual / scale, point.reach)
        u = (psi - weight * (piece.q @ step) / scale).clamp(-HUBER_THRESHOLD, HUBER_THRESHOLD)
        return HuberLoss().value(residual, residual.new_tensor(scale)), u

    dual = project_dual(data, theta, rowwise)
    excess = max(1 + dual.overshoot / HUBER_THRESHOLD, math.sqrt(max(dual.mean_square, 0)))
    return Solved(theta, dual.objective, max(0.0, 2 * dual.value / excess), scale)
