"""The full gradient of the objective, summed from the rows themselves.

The moments would give it without a pass. But SGD would then inherit any fault in them, and its
agreement with the analytic solution would prove nothing.
"""

from dataclasses import dataclass

from torch import Tensor

from lit_linreg.linalg.rows import Rows
from lit_linreg.solvers.problem import Fit, Problem
from lit_linreg.solvers.whitening import Coordinates


@dataclass(frozen=True)
class Gradient:
    fit: Fit  # where it was taken
    weight: Tensor  # (k, p) of each target's mean loss, with the value at the fit's centre held
    value_at_centre: Tensor  # (k,) of each target's mean loss
    loss: Tensor  # (k,) that mean
    objective: Tensor  # (k,) with the penalty; for a quantile, with the loss's corner not rounded


def full_gradient(problem: Problem, rows: Rows, fit: Fit) -> Gradient:
    """Of the MSE."""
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
    mse = means[:, -1]
    ridge = (problem.curvature * fit.weight.square()).sum(1)
    lasso = 2 * (problem.threshold * fit.weight.abs()).sum(1)
    return Gradient(
        fit=fit,
        weight=2 * means[:, :-2],
        value_at_centre=2 * means[:, -2] * problem.bias,
        loss=mse,
        objective=mse + ridge + lasso,
    )


def half_slope(problem: Problem, gradient: Gradient) -> Tensor:
    """Half the gradient (k, p) of the MSE and the ridge, with the value at the mean held."""
    shift = problem.centre - gradient.fit.centre
    about_mean = gradient.weight - gradient.value_at_centre.outer(shift)
    return about_mean / 2 + problem.curvature * gradient.fit.weight


def quadratic_excess(problem: Problem, gradient: Gradient, whitened: Coordinates) -> Tensor:
    """The objective less its minimum, (k,): in whitened coordinates, half the gradient, squared."""
    assert whitened.matrix is not None
    slopes = half_slope(problem, gradient) @ whitened.matrix * whitened.gain
    return slopes.square().sum(1) + (gradient.value_at_centre / 2).square()
