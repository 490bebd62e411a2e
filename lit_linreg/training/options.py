"""The model's hyperparameters, checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

import numpy as np

from lit_linreg.errors import InputError
from lit_linreg.solvers.losses import LossName
from lit_linreg.solvers.objective import Objective, Standardize, Strength
from lit_linreg.solvers.whitening import Method

Solver = Literal["sgd", "analytic"]
Rate = float | Literal["auto"]
TOLERANCE = 3e-6  # the gap is the square of the gradient's norm, so this leaves it under 1e-11


@dataclass(frozen=True)
class Options:
    """A view of the model's `hparams`. `LinearRegression` says what they mean."""

    solver: Solver = "sgd"
    lr: Rate = "auto"
    momentum: float = 0.0
    scaling: Method = "whiten"
    variance_reduction: bool = True
    tolerance: float = TOLERANCE
    bias: bool = True
    ridge: Strength = 0.0
    standardize_penalty: Standardize = "auto"
    lasso: Strength = 0.0
    loss: LossName = "mse"
    quantile: float = 0.5

    @classmethod
    def of(cls, hparams: Mapping[str, Any]) -> "Options":
        """A subclass's further hyperparameters are passed over."""
        return cls(**{name: hparams[name] for name in NAMES if name in hparams})

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.generic):  # it would be saved, and then refuse to load
                object.__setattr__(self, name, value.item())
        _ = self.objective  # which checks itself
        is_rate = not isinstance(self.lr, str) and 0 < self.lr < math.inf
        self._require("solver", self.solver in get_args(Solver), "sgd or analytic")
        self._require("lr", self.lr == "auto" or is_rate, "'auto' or a positive number")
        self._require("momentum", 0 <= self.momentum < 1, "from 0 to less than 1")
        self._require("scaling", self.scaling in get_args(Method), "whiten, standardize or none")
        self._require("tolerance", self.tolerance >= 0, "from 0 up")

    @property
    def objective(self) -> Objective:
        return Objective(
            bias=self.bias,
            ridge=self.ridge,
            lasso=self.lasso,
            standardize_penalty=self.standardize_penalty,
            loss=self.loss,
            quantile=self.quantile,
        )

    def structure(self) -> dict[str, Any]:
        """What defines the problem and the meaning of the weights. A resumed run must keep it."""
        return {
            "solver": self.solver,
            "scaling": self.scaling,
            **vars(self.objective),
            "standardize_penalty": self.objective.standardized,
        }

    def _require(self, name: str, valid: bool, wanted: str) -> None:
        if not valid:
            raise InputError(f"--model.{name} must be {wanted}, not {getattr(self, name)!r}.")


NAMES = tuple(field.name for field in fields(Options))
