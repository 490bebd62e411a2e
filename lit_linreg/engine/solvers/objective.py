"""What a fit minimises, as the user's options describe it: a loss, penalties and a bias."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from lit_linreg.engine.solvers.losses import LOSSES, Loss, LossName, QuantileLoss, make_loss
from lit_linreg.errors import InputError, alternatives

Strength = float | Literal["auto"]
Standardize = bool | Literal["auto"]


@dataclass(frozen=True)
class Objective:
    """The function that both SGD and the reference solver minimise, before any data is seen.

    For each target, with w the model's weights and W the sum of the row weights, it is

        sum(row_weight * loss(residual)) / W  +  ridge * |s w|^2 / W  +  2 * lasso * |s w|_1

    Here s is each term's standard deviation if the penalty is standardised, and 1 otherwise. The
    bias is never penalised. `build_problem` applies an objective to data. Options that are invalid
    or do not go together raise `InputError`.

    Attributes:
        bias: Whether the model has an intercept.
        ridge: The strength (alpha) of the L2 penalty, or "auto" to choose it from the data.
        lasso: The strength (alpha) of the L1 penalty, or "auto" to choose it from the data.
        standardize_penalty: Whether s is the standard deviation. See `standardized` for "auto".
        loss: The name of the loss.
        quantile: The quantile that the quantile loss predicts.
    """

    bias: bool = True
    ridge: Strength = 0.0
    lasso: Strength = 0.0
    standardize_penalty: Standardize = "auto"
    loss: LossName = "mse"
    quantile: float = 0.5

    def __post_init__(self) -> None:
        _check_strength("ridge", self.ridge)
        _check_strength("lasso", self.lasso)
        if self.standardize_penalty not in ("auto", True, False):
            raise InputError("--model.standardize_penalty must be auto, true or false.")
        if self.loss not in get_args(LossName):
            raise InputError(f"--model.loss must be {alternatives(LOSSES)}, not {self.loss!r}.")
        if isinstance(self.quantile, str) or not 0 < self.quantile < 1:
            raise InputError(f"--model.quantile must be between 0 and 1, not {self.quantile!r}.")
        loss = self.make_loss()
        if self.quantile != 0.5 and not isinstance(loss, QuantileLoss):
            raise InputError("--model.quantile has an effect only with --model.loss quantile.")
        if self.penalised and not loss.is_quadratic:
            penalty = "--model.lasso" if self.lasso else "--model.ridge"
            raise InputError(f"{penalty} works only with --model.loss mse, not {self.loss}.")
        if self.ridge == "auto" and self.lasso:
            raise InputError(
                "With a lasso, --model.ridge must be a number. Only the lasso's alpha can be "
                "chosen automatically."
            )

    def check_suits_classes(self) -> None:
        """Raise InputError unless the indicators of classes can be fitted under this objective."""
        if not self.make_loss().is_quadratic:
            raise InputError(f"Classes can be fitted only with --model.loss mse, not {self.loss}.")

    def make_loss(self) -> Loss:
        """Return the `Loss` that the options `loss` and `quantile` describe."""
        return make_loss(self.loss, self.quantile)

    @property
    def penalised(self) -> bool:
        """Whether there is a ridge or a lasso penalty."""
        return bool(self.ridge or self.lasso)

    @property
    def allows_wide(self) -> bool:
        """Whether this is plain ridge, the only objective that a wide fit can have."""
        return bool(self.ridge) and not self.lasso

    @property
    def standardized(self) -> bool:
        """Whether the penalties apply to the weights of terms scaled to unit variance.

        By default they do if there is a lasso, as in glmnet, and do not for ridge alone, as in
        scikit-learn.
        """
        if self.standardize_penalty == "auto":
            return bool(self.lasso)
        return self.standardize_penalty


def _check_strength(name: str, strength: Strength) -> None:
    if strength != "auto" and (isinstance(strength, str) or not 0 <= strength < math.inf):
        raise InputError(
            f"--model.{name} must be 'auto' or a number of 0 or more, not {strength!r}."
        )
