"""Huber regression by a damped Newton method, on the weights and the scale together.

With z = residual / scale and psi = z clipped to the threshold, the loss's Hessian is the sum of
[q, z][q, z]' over the inliers. Outliers add a weight that fades as steps succeed, as in
Levenberg-Marquardt: at full strength that is iteratively reweighted least squares.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lit_linreg.solvers.losses import HUBER_THRESHOLD, Loss
from lit_linreg.solvers.one_target import OneTarget, Piece, Solved, newton_solve, project_dual

MOST_PASSES = 200
SETTLED = 1e-22  # the squared length of a Newton step, in scales
ROUNDING = 1e-15  # of a residual, as a share of a typical target
SMALLEST_SCALE = 1e-13  # likewise. The scale collapses to this if most rows can be fitted exactly
FASTEST_SHRINKING = 0.03  # of the scale, in a step


class _Point(NamedTuple):
    """What one pass finds. The parameters are [theta, scale]."""

    at: Tensor
    objective: float
    downhill: Tensor  # minus half the gradient
    hessian: Tensor  # half of it


def solve_huber(data: OneTarget, theta: Tensor, scale: float, unit: float) -> Solved:
    """From a start, where `unit` is the size of a typical target."""
    floor, damping = SMALLEST_SCALE * unit, 0.1
    point = _measure(data, torch.cat([theta, theta.new_tensor([scale])]), damping)
    while True:
        scale, step = float(point.at[-1]), _newton_step(point, floor)
        slope = float(point.downhill @ step)
        if slope <= SETTLED * scale + (ROUNDING * unit) ** 2 / scale or data.passes > MOST_PASSES:
            break
        shrinking = max(floor, FASTEST_SHRINKING * scale) - scale
        length = shrinking / float(step[-1]) if step[-1] < shrinking else 1.0
        damping *= 0.1 if length == 1 else 1
        while True:
            at = point.at + length * step
            at[-1].clamp_(min=floor)
            trial = _measure(data, at, damping)
            # By convexity the slope tells too, where huge outliers drown the objective's change.
            slope_there = float(trial.downhill @ step)
            lower = trial.objective < point.objective or slope_there > -0.1 * slope
            if lower or data.passes > MOST_PASSES:
                break
            length *= min(0.5, max(0.1, slope / (slope - slope_there)))
            damping = min(1.0, max(1e-3, 30 * damping))
        point = trial
    objective, bound = _certify(data, point, damping)
    return Solved(point.at[:-1], objective, bound, scale)


def _measure(data: OneTarget, at: Tensor, damping: float) -> _Point:
    theta, scale = at[:-1], float(at[-1])

    def of(piece: Piece) -> Tensor:
        residual = piece.residual(theta)
        psi, weight = _clipped(residual, scale, damping)
        rows = torch.column_stack([piece.q, psi])
        sums = rows.new_empty(len(at) + 2, len(at))
        sums[:-2] = (rows * (weight * piece.share)[:, None]).T @ rows
        sums[-2] = (psi * piece.share) @ rows
        sums[-1] = (psi * (2 * residual - scale * psi)) @ piece.share
        return sums

    sums = data.sums(of, len(at) + 2, len(at))
    downhill = sums[-2]
    downhill[-1] = (downhill[-1] - 1) / 2
    return _Point(at, scale + float(sums[-1, 0]), downhill, sums[:-2] / scale)


def _clipped(residual: Tensor, scale: float, damping: float) -> tuple[Tensor, Tensor]:
    """psi, and each row's weight in the Hessian."""
    z = residual / scale
    size = z.abs()
    weight = torch.where(size <= HUBER_THRESHOLD, 1, damping * HUBER_THRESHOLD / size)
    return z.clamp(-HUBER_THRESHOLD, HUBER_THRESHOLD), weight


def _newton_step(point: _Point, floor: float) -> Tensor:
    step = newton_solve(point.hessian, point.downhill)
    if point.at[-1] <= floor * (1 + 1e-9) and step[-1] < 0:
        step[:-1], step[-1] = newton_solve(point.hessian[:-1, :-1], point.downhill[:-1]), 0
    return step


def _certify(data: OneTarget, point: _Point, damping: float) -> tuple[float, float]:
    """The objective, and a bound below the least.

    The dual maximises 2 mean(u y), over u orthogonal to the terms, within the threshold, and with
    mean(u^2) at most 1. It is solved by psi, which one more Newton step makes orthogonal.
    """
    theta, scale = point.at[:-1], float(point.at[-1])
    step = newton_solve(point.hessian[:-1, :-1], point.downhill[:-1]).to(data.ranks.device)

    def rowwise(piece: Piece, residual: Tensor) -> tuple[Tensor, Tensor]:
        psi, weight = _clipped(residual, scale, damping)
        u = (psi - weight * (piece.q @ step) / scale).clamp(-HUBER_THRESHOLD, HUBER_THRESHOLD)
        return Loss("huber").value(residual, residual.new_tensor(scale)), u

    dual = project_dual(data, theta, rowwise)
    excess = max(1 + dual.overshoot / HUBER_THRESHOLD, math.sqrt(max(dual.mean_square, 0)))
    return dual.objective, max(0.0, 2 * dual.value / excess)
