"""The model's hyperparameters, checked.

What a user has taken into their own hands. We then neither steer it nor correct it.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

import numpy as np
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from lit_linreg.engine.solvers.objective import LossName, Objective, Standardize, Strength
from lit_linreg.errors import InputError
from lit_linreg.training.whitening import Method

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


# With any of these overridden, what is minimised may not be the MSE of the rows.
OBJECTIVE_METHODS = (
    "loss",
    "forward",
    "training_step",
    "backward",
    "on_before_batch_transfer",
    "on_after_batch_transfer",
)
OPTIMIZER_METHODS = ("configure_optimizers", "optimizer_step")
AVERAGING = (StochasticWeightAveraging, WeightAveraging)


@dataclass(frozen=True)
class Overrides:
    objective: str | None  # the method that sets it, such as "Huber.loss"
    optimizer: bool  # the optimizer, its rate or its schedule
    averaging: bool  # the weights are replaced by their average when the last epoch ends

    def check(self, options: Options, given: Sequence[str], absorbs: bool) -> None:
        """Refuse what would be ignored. `given` has `optimizer` and `lr_scheduler`, if they are."""
        has_own_loss = self.objective is not None and self.objective.endswith(".loss")
        if options.solver == "analytic" and given:
            raise InputError(f"--{given[0]} has nothing to do under --model.solver analytic.")
        if options.solver == "analytic" and has_own_loss:
            raise InputError(
                f"--model.solver analytic solves our own objective, and would ignore "
                f"{self.objective}. Train it with --model.solver sgd."
            )
        if absorbs and has_own_loss:
            raise InputError(
                f"--data.absorb goes with the squared loss, and not with {self.objective}. With up "
                "to 5,000 levels, fit them as labels (--data.categorical)."
            )
        if "optimizer" in given:
            refuse_our_rate(options)


def refuse_our_rate(options: Options) -> None:
    """Beside a user's optimizer, which has its own."""
    if options.lr != "auto" or options.momentum:
        name = "momentum" if options.lr == "auto" else "lr"
        raise InputError(f"--model.{name} is that of our own SGD. Give it to the --optimizer.")


def find_overrides(
    model: LightningModule, base: type[LightningModule], trainer: Trainer, has_optimizer: bool
) -> Overrides:
    """`has_optimizer` is whether the model was given an optimizer or a scheduler."""
    objective = overridden(model, base, OBJECTIVE_METHODS)
    averaging = any(isinstance(each, AVERAGING) for each in trainer.callbacks)  # type: ignore[attr-defined]
    optimizer = overridden(model, base, OPTIMIZER_METHODS) is not None
    return Overrides(
        objective=objective,
        optimizer=has_optimizer or optimizer or averaging,
        averaging=averaging,
    )


def overridden(model: object, base: type, names: Iterable[str]) -> str | None:
    """The first of these methods that is not `base`'s, be it replaced in a class or the object."""
    for name in names:
        if getattr(getattr(model, name), "__func__", None) is not getattr(base, name):
            return f"{type(model).__name__}.{name}"
    return None


def copy_layer_for_averaging(trainer: Trainer, model: LightningModule) -> None:
    """These callbacks copy the model before it has a layer, and would then average nothing."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, AVERAGING):
            callback.setup(trainer, model, "fit")
