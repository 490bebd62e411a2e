"""What is minimised, as the user asked for it: a loss, a penalty, and perhaps a bias."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from lit_linreg.errors import InputError
from lit_linreg.solvers.losses import LossName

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
