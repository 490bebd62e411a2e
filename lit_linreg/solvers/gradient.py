"""The full gradient of the objective, summed from the rows themselves.

The moments would give it without a pass. But SGD would then inherit any fault in them, and its
agreement with the analytic solution would prove nothing.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.linalg.rows import Rows
from lit_linreg.solvers.problem import Fit, Problem
from lit_linreg.solvers.whitening import Coordinates


@dataclass(frozen=True)
class Gradient:
    fit: Fit  # where it was taken
    weight: Tensor  # (k, p) of each target's MSE, with the value at the fit's centre held
    value_at_centre: Tensor  # (k,) of each target's MSE
    mse: Tensor  # (k,)
    objective: Tensor  # (k,) the MSE and the penalty
    excess: Tensor  # (k,) the objective less its minimum: half the whitened gradient, squared
    norm: float  # the root of the gap: whitened, over the target's spread, of the worst target


def full_gradient(problem: Problem, rows: Rows, fit: Fit, whitened: Coordinates) -> Gradient:
    local = fit.to(rows.ranks.device)
    sums = rows.zeros(rows.targets, rows.terms + 2)  # of the residual times x, 1 and itself
    for block in rows:
        residual = local.value_at_centre - block.y  # (n, k), completed in place a piece at a time
        for piece in block._replace(y=residual).pieces():
            centred = piece.x - local.centre
            piece.y.addmm_(centred, local.weight.T)
            sums[:, :-2].addmm_(piece.weighted(piece.y).T, centred)
        weighted = block.weighted(residual)
        sums[:, -2] += weighted.sum(0)
        sums[:, -1] += (weighted * residual).sum(0)
    means = rows.ranks.sum(sums) / problem.moments.total_weight
    slope = means[:, :-2]
    mean_residual = means[:, -2] if problem.bias else torch.zeros_like(means[:, -2])
    mse = means[:, -1]

    pull = problem.curvature * fit.weight  # half the penalty's gradient
    about_mean = slope - torch.outer(mean_residual, whitened.centre - fit.centre) + pull
    assert whitened.matrix is not None
    excess = (about_mean @ whitened.matrix * whitened.gain).square().sum(1) + mean_residual.square()
    return Gradient(
        fit=fit,
        weight=2 * slope,
        value_at_centre=2 * mean_residual,
        mse=mse,
        objective=mse + (pull * fit.weight).sum(1),
        excess=excess,
        norm=float((excess / problem.baseline).max().sqrt()),
    )
