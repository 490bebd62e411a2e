"""Which parts of training a user has taken over, by subclassing the model or through callbacks.

We leave those parts alone: we do not set the learning rate of a user's optimizer, and we do not
apply variance reduction to a user's loss.
"""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from lit_linreg.training.lightning_internals import is_compiled

# If a subclass overrides any of these, it may be minimising something other than our objective.
OBJECTIVE_METHODS = ("loss", "forward", "training_step", "backward")
OPTIMIZER_METHODS = ("configure_optimizers", "optimizer_step")


@dataclass
class Overrides:
    """What the user has taken over in one fit.

    Attributes:
        objective: The overridden method that may change what is minimised, such as `MyModel.loss`.
            A batch hook counts once the steps see other rows than our passes do. It is None if the
            objective is ours.
        optimizer: Whether the optimizer, its learning rate or its schedule is the user's. This can
            become true during the fit, for example when a callback changes the rate.
        averaging: Whether a callback replaces the weights by their average after the last epoch.
    """

    objective: str | None
    optimizer: bool
    averaging: bool

    @property
    def has_own_loss(self) -> bool:
        """Whether the overridden method is `loss` itself."""
        return self.objective is not None and self.objective.endswith(".loss")


def find_overrides(model: LightningModule, base: type[LightningModule]) -> Overrides:
    """Return what the user has taken over in `model`, an instance of `base` that has a Trainer."""
    averaging = bool(_averaging_callbacks(model.trainer))
    was_given_optimizer = model.optimizer is not None or model.lr_scheduler is not None
    overrides_optimizer = overridden(model, base, OPTIMIZER_METHODS) is not None
    return Overrides(
        objective=overridden(model, base, OBJECTIVE_METHODS),
        optimizer=was_given_optimizer or overrides_optimizer or averaging,
        averaging=averaging,
    )


def overridden(instance: object, base: type, names: Iterable[str]) -> str | None:
    """Return the first of the named methods that differs from `base`'s, as `Class.method`, or None.

    A method counts whether a subclass replaced it or it was assigned to the instance. The wrapper
    that `torch.compile` assigns does not count, because it computes the same.
    """
    for name in names:
        method = inspect.unwrap(getattr(instance, name), stop=lambda each: not is_compiled(each))
        if getattr(method, "__func__", None) is not getattr(base, name):
            return f"{type(instance).__name__}.{name}"
    return None


def set_up_averaging_again(model: LightningModule) -> None:
    """Make Lightning's weight-averaging callbacks copy the model again, once it has its layer.

    They take their copy before the model's `setup` has run, and would otherwise average nothing.
    """
    for callback in _averaging_callbacks(model.trainer):
        callback.setup(model.trainer, model, "fit")


def _averaging_callbacks(trainer: Trainer) -> list[Callback]:
    return [
        callback
        for callback in trainer.callbacks  # type: ignore[attr-defined]
        if isinstance(callback, StochasticWeightAveraging | WeightAveraging)
    ]
