"""What is minimised, as the user asked for it: a loss, a penalty, and perhaps a bias.

The losses, as functions of the residual y - prediction, with their first two derivatives.

Huber's has a scale that is fitted too: s + s H(residual / s) is convex in both (Owen, 2007). The
pinball loss of a quantile has a corner, which its `scale` rounds off as a logarithmic barrier does.
"""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from lit_linreg.errors import InputError

LossName = Literal["mse", "huber", "quantile"]
HUBER_THRESHOLD = 1.35  # scales; beyond it a row is an outlier, and its loss is linear


@dataclass(frozen=True)
class Loss:
    """Each method is elementwise. The MSE has no use for `scale`."""

    name: LossName = "mse"
    quantile: float = 0.5

    def value(self, residual: Tensor, scale: Tensor) -> Tensor:
        if self.name == "mse":
            return residual.square()
        if self.name == "huber":
            clipped = (residual / scale).clamp(-HUBER_THRESHOLD, HUBER_THRESHOLD)
            return scale + clipped * (2 * residual - scale * clipped)
        radius = residual.hypot(scale)
        barrier = radius - scale - scale * ((scale + radius) / (2 * scale)).log()
        return (self.quantile - 0.5) * residual + barrier / 2

    def exact(self, residual: Tensor, scale: Tensor) -> Tensor:
        """The loss that is reported: `value`, but with the pinball's corner."""
        if self.name == "quantile":
            return (self.quantile - 0.5) * residual + residual.abs() / 2
        return self.value(residual, scale)

    def slope(self, residual: Tensor, scale: Tensor) -> Tensor:
        if self.name == "mse":
            return 2 * residual
        if self.name == "huber":
            return 2 * (residual / scale).clamp(-HUBER_THRESHOLD, HUBER_THRESHOLD)
        return self.quantile - 0.5 + residual / (2 * (scale + residual.hypot(scale)))

    def curvature(self, residual: Tensor, scale: Tensor) -> Tensor:
        if self.name == "mse":
            return torch.full_like(residual, 2)
        if self.name == "huber":
            return (residual.abs() <= HUBER_THRESHOLD * scale) * (2 / scale)
        radius = residual.hypot(scale)
        return scale / radius / (2 * (scale + radius))


Strength = float | Literal["auto"]
Standardize = bool | Literal["auto"]


@dataclass(frozen=True)
class Objective:
    """With W the sum of the rows' weights, and s each term's standard deviation or else 1:

    sum(weight * loss(residual)) / W + ridge * |s w|^2 / W + 2 * lasso * |s w|_1
    """

    bias: bool = True
    ridge: Strength = 0.0
    lasso: Strength = 0.0
    standardize_penalty: Standardize = "auto"
    loss: LossName = "mse"
    quantile: float = 0.5

    def __post_init__(self) -> None:
        check_strength("ridge", self.ridge)
        check_strength("lasso", self.lasso)
        if self.standardize_penalty not in ("auto", True, False):
            raise InputError("--model.standardize_penalty must be auto, true or false.")
        if self.loss not in get_args(LossName):
            raise InputError(f"--model.loss must be mse, huber or quantile, not {self.loss!r}.")
        if isinstance(self.quantile, str) or not 0 < self.quantile < 1:
            raise InputError(f"--model.quantile must be between 0 and 1, not {self.quantile!r}.")
        if self.quantile != 0.5 and self.loss != "quantile":
            raise InputError("--model.quantile has an effect only with --model.loss quantile.")
        if self.penalised and self.loss != "mse":
            penalty = "--model.lasso" if self.lasso else "--model.ridge"
            raise InputError(f"{penalty} goes only with --model.loss mse, not {self.loss}.")
        if self.ridge == "auto" and self.lasso:
            raise InputError(
                "Beside a lasso, --model.ridge must be a number: only the lasso is searched for."
            )

    @property
    def penalised(self) -> bool:
        return bool(self.ridge or self.lasso)

    @property
    def standardized(self) -> bool:
        """By default a lasso is, as in glmnet, and ridge alone is not, as in scikit-learn."""
        if self.standardize_penalty == "auto":
            return bool(self.lasso)
        return self.standardize_penalty


def check_strength(name: str, strength: Strength) -> None:
    if strength != "auto" and (isinstance(strength, str) or not 0 <= strength < math.inf):
        raise InputError(f"--model.{name} must be 'auto' or a number from 0 up, not {strength!r}.")
