"""Huber regression by a damped Newton method, on the parameters and the scale together.

Write z = residual / scale, and psi for z clipped to the threshold. The Hessian is proportional to
the sum of [q, z][q, z]' over the inliers. That ignores the outliers that the next step will turn
into inliers, so each outlier also gets a weight, which is larger the nearer it is to the threshold.
Nearness is measured against the reach, which is how far a step is expected to move a residual. The
reach shrinks as the steps do, so the last steps are pure Newton steps.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.engine.solvers.losses import HUBER_THRESHOLD, HuberLoss
from lit_linreg.engine.solvers.robust.passes import (
    Minimum,
    Piece,
    Start,
    TargetRows,
    newton_solve,
    project_dual,
)

MAX_PASSES = 200
# The iteration ends when the squared length of a Newton step, measured in scales, is this small.
TOLERANCE = 1e-20
# The rounding error of a residual is this share of the target's typical size.
ROUNDING = 1e-15
# If most rows can be fitted exactly, the scale collapses to this share of the typical size.
SMALLEST_SCALE = 1e-13
# One step multiplies the scale by a factor between these two.
MIN_SCALE_FACTOR = 0.03
MAX_SCALE_FACTOR = 30
# The reach is at least this share of the last step's length. The share grows when steps fail.
MIN_DAMPING = 0.5


@dataclass(frozen=True)
class _Point:
    """The objective and its derivatives at one point, as one pass measures them.

    Attributes:
        parameters: The point [theta, scale], shaped (m + 1,).
        reach: The reach that the Hessian was damped with, in scales, for a row of average leverage.
        objective: The mean loss.
        downhill: Minus half the gradient, shaped (m + 1,).
        hessian: Half the damped Hessian, shaped (m + 1, m + 1).
    """

    parameters: Tensor
    reach: float
    objective: float
    downhill: Tensor
    hessian: Tensor

    @property
    def scale(self) -> float:
        return float(self.parameters[-1])


def minimise_huber(data: TargetRows, start: Start) -> Minimum:
    """Minimise mean(s + s * H((y - q @ theta) / s)) over theta (m,) and the scale s.

    H is Huber's function. Each Newton step is shortened until it makes progress, and each length
    that is tried takes one pass. Every rank must call this.
    """
    damping = MIN_DAMPING
    first = torch.cat([start.theta, start.theta.new_tensor([0.5 * start.scale])])
    point = _measure(data, first, reach=damping / 2)
    while data.passes < MAX_PASSES:
        step, step_size = _newton_step(point, smallest_scale=SMALLEST_SCALE * start.unit)
        descent = float(point.downhill @ step)
        if descent <= TOLERANCE * point.scale + (ROUNDING * start.unit) ** 2 / point.scale:
            break
        length = 1.0
        while data.passes < MAX_PASSES:
            trial = _measure(data, point.parameters + length * step, reach=damping * step_size)
            # Huge outliers can drown the change in the objective. The objective is convex, so a
            # slope that has hardly turned upward also shows progress.
            trial_descent = float(trial.downhill @ step)
            if trial.objective < point.objective or trial_descent > -0.1 * descent:
                point = trial
                break
            length *= min(0.5, max(0.1, descent / (descent - trial_descent)))
            damping *= 4
        if length == 1:
            damping = max(MIN_DAMPING, damping / 2)
    return _certify(data, point)


def _measure(data: TargetRows, parameters: Tensor, reach: float) -> _Point:
    """Compute the objective, the gradient and the damped Hessian in one pass."""
    theta = parameters[:-1]
    scale = float(parameters[-1])
    width = len(parameters)

    def summand(piece: Piece) -> Tensor:
        """Stack the sums for the Hessian, a row for the gradient and a row for the loss."""
        residual = piece.residual(theta)
        psi, weight = _psi_and_weight(piece, residual / scale, reach)
        design = torch.column_stack([piece.q, psi])
        sums = design.new_empty(width + 2, width)
        sums[:-2] = (design * (weight * piece.share)[:, None]).T @ design
        sums[-2] = (psi * piece.share) @ design
        sums[-1] = (psi * (2 * residual - scale * psi)) @ piece.share
        return sums

    sums = data.sum(summand, shape=(width + 2, width))
    downhill = sums[-2]
    downhill[-1] = (downhill[-1] - 1) / 2  # The derivative in the scale is 1 - mean(psi^2).
    return _Point(
        parameters=parameters,
        reach=reach,
        objective=scale + float(sums[-1, 0]),
        downhill=downhill,
        hessian=sums[:-2] / scale,
    )


def _psi_and_weight(piece: Piece, z: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """Return z clipped to the threshold, and each row's weight in the Hessian (1 for an inlier)."""
    psi = z.clamp(-HUBER_THRESHOLD, HUBER_THRESHOLD)
    beyond = (z - psi).abs()
    row_reach = reach * piece.q.norm(dim=1) / math.sqrt(piece.q.shape[1]) + 1e-12
    return psi, row_reach / (row_reach + beyond) / (1 + beyond / HUBER_THRESHOLD)


def _newton_step(point: _Point, smallest_scale: float) -> tuple[Tensor, float]:
    """Return the step (m + 1,) in [theta, scale], and its length measured in scales.

    The scale may shrink quickly only once theta has settled for it, because too small a scale
    leaves too few inliers to determine the next step.
    """
    hessian = point.hessian
    downhill = point.downhill
    scale = point.scale
    # Block elimination gives theta's step at a fixed scale, and how it depends on the scale.
    right = torch.column_stack([downhill[:-1], hessian[:-1, -1]])
    theta_step, tangent = newton_solve(hessian[:-1, :-1], right).T
    theta_distance = math.sqrt(max(0.0, float(theta_step @ downhill[:-1])) / scale)
    scale_curvature = max(float(hessian[-1, -1] - hessian[-1, :-1] @ tangent), 1e-300)
    scale_step = float(downhill[-1] - hessian[-1, :-1] @ theta_step) / scale_curvature

    lowest_factor = min(0.5, max(MIN_SCALE_FACTOR, 3 * theta_distance))
    lowest_scale = max(smallest_scale, scale * lowest_factor)
    scale_step = min(max(scale_step, lowest_scale - scale), (MAX_SCALE_FACTOR - 1) * scale)
    step = torch.cat([theta_step - scale_step * tangent, downhill.new_tensor([scale_step])])
    return step, math.hypot(theta_distance, 0.3 * scale_step / scale)


def _certify(data: TargetRows, point: _Point) -> Minimum:
    """Prove a lower bound on the objective from the dual problem, in one pass.

    The dual maximises 2 mean(u y) over all u that are orthogonal to the terms, lie within the
    threshold, and have mean(u^2) <= 1. At the minimum its solution is psi. One more Newton step
    makes psi orthogonal, and it is then scaled down until it meets the other two conditions.
    """
    theta = point.parameters[:-1]
    scale = point.scale
    step = newton_solve(point.hessian[:-1, :-1], point.downhill[:-1]).to(data.ranks.device)

    def loss_and_dual(piece: Piece, residual: Tensor) -> tuple[Tensor, Tensor]:
        psi, weight = _psi_and_weight(piece, residual / scale, point.reach)
        u = (psi - weight * (piece.q @ step) / scale).clamp(-HUBER_THRESHOLD, HUBER_THRESHOLD)
        return HuberLoss().value(residual, residual.new_tensor(scale)), u

    dual = project_dual(data, theta, loss_and_dual)
    violation = max(1 + dual.overshoot / HUBER_THRESHOLD, math.sqrt(max(dual.mean_square, 0)))
    lower_bound = max(0.0, 2 * dual.value / violation)
    return Minimum(theta=theta, objective=dual.objective, lower_bound=lower_bound, scale=scale)
