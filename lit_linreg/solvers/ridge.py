"""Ridge at every alpha of a grid, from one singular value decomposition."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.linalg.moments import Moments
from lit_linreg.linalg.svd import compact_svd

POINTS_PER_DECADE = 10
MARGIN_DECADES = 3  # beyond the squared singular values, alpha hardly changes the fit


@dataclass(frozen=True)
class RidgePath:
    alphas: Tensor  # (a,) rising
    scores: Tensor  # (a, k) the error that each alpha is expected to have on new rows
    weights: Tensor  # (a, p) of the first target
    criterion: str


def ridge_path(
    factor: Tensor,
    projected: Tensor,
    penalty: Tensor,
    train: Moments,
    bias: bool,
    val: Moments | None,
) -> RidgePath:
    """Score alphas on the validation rows or, without any, by generalised cross-validation."""
    left, values, right = compact_svd(factor / penalty)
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
    return RidgePath(alphas, scores, (gains * along[:, 0]) @ directions.T, criterion)


def _grid(values: Tensor) -> Tensor:
    """Whole tenths of a decade, so that rounding in the moments does not move the grid."""
    low, high = (float(values[-1]), float(values[0])) if len(values) else (1.0, 1.0)
    first = round(POINTS_PER_DECADE * (2 * math.log10(low) - MARGIN_DECADES))
    last = round(POINTS_PER_DECADE * (2 * math.log10(high) + MARGIN_DECADES))
    return 10 ** (torch.arange(first, last + 1, dtype=torch.float64) / POINTS_PER_DECADE)
