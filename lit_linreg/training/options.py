"""The model's hyperparameters as one checked record."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

import numpy as np

from lit_linreg.engine.solvers.losses import LossName
from lit_linreg.engine.solvers.objective import Objective, Standardize, Strength
from lit_linreg.errors import InputError
from lit_linreg.training.whitening import ScalingMethod

Solver = Literal["sgd", "analytic"]
LearningRate = float | Literal["auto"]

# SGD stops when the norm of its scaled gradient is below this. The gap is the square of that norm,
# so the default leaves a gap under 1e-11.
DEFAULT_TOLERANCE = 3e-6


@dataclass(frozen=True)
class Options:
    """A typed view of the model's `hparams`, which refuses a value that is out of range.

    The docstring of `LinearRegression` says what each field means.
    """

    solver: Solver = "sgd"
    lr: LearningRate = "auto"
    momentum: float = 0.0
    scaling: ScalingMethod = "whiten"
    variance_reduction: bool = True
    tolerance: float = DEFAULT_TOLERANCE
    bias: bool = True
    ridge: Strength = 0.0
    standardize_penalty: Standardize = "auto"
    lasso: Strength = 0.0
    loss: LossName = "mse"
    quantile: float = 0.5

    @classmethod
    def of(cls, hparams: Mapping[str, Any]) -> "Options":
        """Pick the options out of `hparams`, ignoring any that a subclass of the model added."""
        return cls(**{name: hparams[name] for name in OPTION_NAMES if name in hparams})

    def __post_init__(self) -> None:
        # A NumPy scalar could be saved in a checkpoint, but `weights_only` would refuse to load it.
        for name, value in vars(self).items():
            if isinstance(value, np.generic):
                object.__setattr__(self, name, value.item())
        _ = self.objective  # Making an Objective checks the options that belong to it.
        is_positive_lr = not isinstance(self.lr, str) and 0 < self.lr < math.inf
        is_scaling = self.scaling in get_args(ScalingMethod)
        self._require("solver", self.solver in get_args(Solver), "sgd or analytic")
        self._require("lr", self.lr == "auto" or is_positive_lr, "'auto' or a positive number")
        self._require("momentum", 0 <= self.momentum < 1, "from 0 to less than 1")
        self._require("scaling", is_scaling, "whiten, standardize or none")
        self._require("tolerance", self.tolerance >= 0, "from 0 up")

    @property
    def objective(self) -> Objective:
        """The options that say what to minimise, as opposed to how."""
        return Objective(
            bias=self.bias,
            ridge=self.ridge,
            lasso=self.lasso,
            standardize_penalty=self.standardize_penalty,
            loss=self.loss,
            quantile=self.quantile,
        )

    def fixed_on_resume(self) -> dict[str, Any]:
        """Return the options that a resumed run must keep, by name.

        They are those that define the problem, or the meaning of the layer's weights.
        """
        return {
            "solver": self.solver,
            "scaling": self.scaling,
            **vars(self.objective),
            "standardize_penalty": self.objective.standardized,
        }

    def _require(self, name: str, valid: bool, wanted: str) -> None:
        if not valid:
            raise InputError(f"--model.{name} must be {wanted}, not {getattr(self, name)!r}.")


OPTION_NAMES = tuple(field.name for field in fields(Options))
