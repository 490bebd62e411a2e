"""Ridge at every alpha of a grid, from one singular value decomposition."""

import math

import torch
from torch import Tensor

from lit_linreg.linalg.moments import Moments
from lit_linreg.linalg.svd import compact_svd
from lit_linreg.solvers.problem import PenaltyPath, Problem

POINTS_PER_DECADE = 10
MARGIN_DECADES = 3  # beyond the squared singular values, alpha hardly changes the fit


def search_ridge(problem: Problem, val: Moments | None = None) -> tuple[Tensor, PenaltyPath]:
    """Each target's best alpha: on the validation rows, or by generalised cross-validation."""
    train, bias = problem.moments, problem.bias
    projected, penalty = problem.projected, problem.penalty
    left, values, right = compact_svd(problem.factor / penalty)
    directions = right / penalty[:, None]
    along = left.T @ projected  # (s, k)
    alphas = _grid(values)
    shrunk = alphas[:, None] / (values.square() + alphas[:, None])  # (a, s) the share taken away
    gains = values / (values.square() + alphas[:, None])  # w = directions @ (gains * along)
    if val is None:
        floor = (projected - left @ along).square().sum(0) + train.residual_ss
        errors = (floor + shrunk.square() @ along.square()) / train.total_weight
        freedom = train.rows - bias - len(values) + shrunk.sum(1, keepdim=True)
        scores = errors * (train.rows / freedom.clamp(min=1e-300)).square()
    else:
        root = val.total_weight**0.5
        design = torch.cat([val.factor, root * (val.x_mean - bias * train.x_mean)[None]])
        wanted = torch.cat([val.projected, root * (val.y_mean - bias * train.y_mean)[None]])
        design = design @ directions
        misses = [(design @ (gain[:, None] * along) - wanted).square().sum(0) for gain in gains]
        scores = (torch.stack(misses) + val.residual_ss) / val.total_weight
    criterion = "generalised cross-validation" if val is None else "validation MSE"
    best = scores.argmin(0)
    path = PenaltyPath(
        alphas=alphas,
        scores=scores[:, 0],
        weights=(gains * along[:, 0]) @ directions.T,
        criterion=criterion,
        at_edge=torch.stack([best == 0, best == len(alphas) - 1]),
    )
    return alphas[best], path


def _grid(values: Tensor) -> Tensor:
    """Whole tenths of a decade, so that rounding in the moments does not move the grid."""
    low, high = (float(values[-1]), float(values[0])) if len(values) else (1.0, 1.0)
    first = round(POINTS_PER_DECADE * (2 * math.log10(low) - MARGIN_DECADES))
    last = round(POINTS_PER_DECADE * (2 * math.log10(high) + MARGIN_DECADES))
    return 10 ** (torch.arange(first, last + 1, dtype=torch.float64) / POINTS_PER_DECADE)
