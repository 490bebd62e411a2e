"""What a user has taken into their own hands. We then neither steer it nor correct it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from lit_linreg.errors import InputError
from lit_linreg.training.options import Options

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
