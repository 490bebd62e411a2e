"""What the model's hooks do when it is saved to a checkpoint, or loaded from one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor

from lit_linreg.training.checkpoint import ENTRY, FORMAT, Checkpoint, is_plain, migrate
from lit_linreg.training.record import Record
from lit_linreg.training.resume import resume
from lit_linreg.training.user_optimizer import describe_factory, restore_factory
from lit_linreg.training.whitening import Coordinates

if TYPE_CHECKING:
    from lit_linreg.model import LinearRegression

StateDict = Mapping[str, Tensor]


def add_to_checkpoint(model: LinearRegression, checkpoint: Checkpoint) -> None:
    """Add our entry to the checkpoint that Lightning is about to write."""
    if model.is_fitting:
        model.record.effects = model.run.effects()
    # A subclass may have hyperparameters of any type, but only plain values can be loaded safely.
    hparams = checkpoint.get("hyper_parameters", {})
    checkpoint["hyper_parameters"] = {
        name: value for name, value in hparams.items() if is_plain(value)
    }
    checkpoint[ENTRY] = {
        "format": FORMAT,
        "model": f"{type(model).__module__}.{type(model).__qualname__}",
        "optimizer": describe_factory(model.optimizer, "optimizer"),
        "lr_scheduler": describe_factory(model.lr_scheduler, "lr_scheduler"),
        **model.record.to_entry(),
    }


def restore_from_checkpoint(model: LinearRegression, checkpoint: Checkpoint) -> None:
    """Resume the model's fit from a checkpoint or, outside a fit, load the model from it."""
    entry = migrate(checkpoint)[ENTRY]
    optimizer = model.optimizer or restore_factory(entry, "optimizer")
    scheduler = model.lr_scheduler or restore_factory(entry, "lr_scheduler")
    if model.is_fitting:
        resume(model, checkpoint, make_optimizer=optimizer, make_scheduler=scheduler)
    else:
        # The weights go first, because loading different ones clears the record.
        model.load_state_dict(checkpoint["state_dict"], strict=False)
        model.record = Record.from_entry(entry)
    model.optimizer = optimizer
    model.lr_scheduler = scheduler


def prepare_for_state_dict(model: LinearRegression, state_dict: StateDict) -> None:
    """Give the model a layer of the right shape for `state_dict`, before torch loads it.

    If the weights will change outside a fit, the model's record no longer describes them, and is
    cleared.
    """
    current = _layer_tensors(model.state_dict())
    given = _layer_tensors(state_dict)
    has_same_weights = all(
        name in current and current[name].cpu().equal(value.cpu()) for name, value in given.items()
    )
    if not has_same_weights and not model.is_fitting:
        model.record = Record()
    is_whole_model = "scaling.gain" in given
    if is_whole_model and _shapes(given) != _shapes(current):
        coordinates = Coordinates(
            centre=given["scaling.centre"],
            offset=given["scaling.offset"],
            gain=given["scaling.gain"],
            matrix=given.get("scaling.matrix"),
        )
        model.build(coordinates, bias="linear.bias" in given)


def _layer_tensors(state_dict: StateDict) -> StateDict:
    prefixes = ("linear.", "scaling.")
    return {name: value for name, value in state_dict.items() if name.startswith(prefixes)}


def _shapes(state_dict: StateDict) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in state_dict.items()}
