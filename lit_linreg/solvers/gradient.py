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
    weight: Tensor  # (k, p) of each target's MSE, with the value_at_centre at the fit's centre held
    value_at_centre: Tensor  # (k,)
    objective: Tensor  # (k,) MSE and penalty
    norm: float  # whitened, over the target's spread, of the worst target: the root of the gap


def full_gradient(problem: Problem, rows: Rows, fit: Fit, white: Coordinates) -> Gradient:
    local = fit.to(rows.ranks.device)
    sums = rows.zeros(rows.targets, rows.terms + 2)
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
    slope, value_at_centre, mse = means[:, :-2], means[:, -2] * problem.bias, means[:, -1]
    pull = problem.curvature * fit.weight
    about_mean = slope - torch.outer(value_at_centre, white.centre - fit.centre) + pull
    assert white.matrix is not None
    squares = (about_mean @ white.matrix * white.gain).square().sum(1) + value_at_centre.square()
    norm = float((squares / problem.baseline).max().sqrt())
    return Gradient(2 * slope, 2 * value_at_centre, mse + (pull * fit.weight).sum(1), norm)
