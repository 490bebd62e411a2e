"""What the model's hooks do when it is saved to a checkpoint, or loaded from one."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import count
from typing import TYPE_CHECKING

from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor

from lit_linreg.engine.files import is_file
from lit_linreg.engine.locations import locate
from lit_linreg.engine.solvers.wide.whitener import deflate
from lit_linreg.training.checkpoint import (
    ENTRY,
    Checkpoint,
    format_for,
    is_plain,
    migrate,
    read_checkpoint,
    write_checkpoint,
)
from lit_linreg.training.record import Record
from lit_linreg.training.resume import resume
from lit_linreg.training.stored_results import unpack_results
from lit_linreg.training.user_optimizer import describe_factory, restore_factory
from lit_linreg.training.whitening import Coordinates

if TYPE_CHECKING:
    from lit_linreg.model import LinearRegression

StateDict = Mapping[str, Tensor]


def add_to_checkpoint(model: LinearRegression, checkpoint: Checkpoint, is_fitting: bool) -> None:
    """Add our entry to the checkpoint that Lightning is about to write."""
    if is_fitting:
        model.record.effects = model.run.effects()
    # A subclass may have hyperparameters of any type, but only plain values can be loaded safely.
    hparams = checkpoint.get("hyper_parameters", {})
    checkpoint["hyper_parameters"] = {
        name: value for name, value in hparams.items() if is_plain(value)
    }
    _fold_basis_into_weight(checkpoint["state_dict"])
    checkpoint[ENTRY] = {
        "format": format_for(model.schema),
        "model": f"{type(model).__module__}.{type(model).__qualname__}",
        "optimizer": describe_factory(model.optimizer, "optimizer"),
        "lr_scheduler": describe_factory(model.lr_scheduler, "lr_scheduler"),
        **model.record.to_entry(),
    }


def restore_from_checkpoint(
    model: LinearRegression, checkpoint: Checkpoint, is_fitting: bool
) -> None:
    """Resume the model's fit from a checkpoint or, outside a fit, load the model from it."""
    entry = migrate(checkpoint)[ENTRY]
    optimizer = model.optimizer or restore_factory(entry, "optimizer")
    scheduler = model.lr_scheduler or restore_factory(entry, "lr_scheduler")
    if is_fitting:
        resume(model, checkpoint, make_optimizer=optimizer, make_scheduler=scheduler)
        _restore_basis(checkpoint["state_dict"], model.scaling.basis)
    else:
        # The weights go first, because loading different ones clears the record.
        model.load_state_dict(checkpoint["state_dict"], strict=False)
        model.record = Record.from_entry(entry)
        if (results := entry.get("results")) is not None:
            model.record.results = unpack_results(results, model.fitted_schema)
    model.optimizer = optimizer
    model.lr_scheduler = scheduler


def _fold_basis_into_weight(state_dict: dict[str, Tensor]) -> None:
    """Replace a wide layer's whitening basis by its effect on the weight, which predicts the same.

    The basis is up to a hundred times the size of the weight, and a resumed fit computes it again.
    """
    if "scaling.basis" in state_dict and "linear.weight" in state_dict:
        basis = state_dict.pop("scaling.basis")
        state_dict["linear.weight"] = deflate(state_dict["linear.weight"], basis)


def _restore_basis(state_dict: dict[str, Tensor], basis: Tensor | None) -> None:
    """Undo `_fold_basis_into_weight`, with the `basis` (r, p) that the resumed fit has computed."""
    if basis is None or "scaling.basis" in state_dict:
        return
    weight = state_dict["linear.weight"]
    basis = basis.to(weight.device)
    # The directions are orthogonal, and `deflate` leaves the share 1 - |b|^2 along a direction b.
    shares_left = 1 - basis.square().sum(1)
    state_dict["linear.weight"] = weight + (weight @ basis.T / shares_left) @ basis
    state_dict["scaling.basis"] = basis


def prepare_for_state_dict(
    model: LinearRegression, state_dict: StateDict, is_fitting: bool
) -> None:
    """Give the model a layer of the right shape for `state_dict`, before torch loads it.

    If the weights will change outside a fit, the model's record no longer describes them, and is
    cleared.
    """
    # The model's own `state_dict` would also encode its schema, which is slow with many levels.
    current = _layer_tensors(dict([*model.named_parameters(), *model.named_buffers()]))
    given = _layer_tensors(state_dict)
    if not _includes(current, given) and not is_fitting:
        model.record = Record()
    is_whole_model = "scaling.gain" in given
    if is_whole_model and _shapes(given) != _shapes(current):
        coordinates = Coordinates(
            centre=given["scaling.centre"],
            offset=given["scaling.offset"],
            gain=given["scaling.gain"],
            matrix=given.get("scaling.matrix"),
            basis=given.get("scaling.basis"),
        )
        model.build(coordinates, bias="linear.bias" in given)


def _layer_tensors(state_dict: StateDict) -> StateDict:
    prefixes = ("linear.", "scaling.")
    return {name: value for name, value in state_dict.items() if name.startswith(prefixes)}


def _includes(whole: StateDict, part: StateDict) -> bool:
    """Return whether every tensor of `part` is in `whole`, with the same values."""
    return all(
        name in whole and whole[name].cpu().equal(value.cpu()) for name, value in part.items()
    )


def _shapes(state_dict: StateDict) -> dict[str, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in state_dict.items()}


# ---- Lightning's ModelCheckpoint callback


def complete_checkpoints(trainer: Trainer, record: Record, uses_sgd: bool) -> None:
    """At the end of a fit, complete the files of each `ModelCheckpoint`. Every rank must call this.

    That callback saves only during training. After SGD, its files are rewritten to add what is
    worked out after the last epoch: the results, what prediction intervals need, and what turns a
    predicted log(y) into y. With the analytic solver it has saved nothing, so its files are written
    here.
    """
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        return
    for callback in trainer.checkpoint_callbacks:
        if not isinstance(callback, ModelCheckpoint):
            continue
        if not uses_sgd:
            _save_once(trainer, callback)
        elif trainer.is_global_zero and record.results is not None:
            _add_results(callback, record, trainer.lightning_module.state_dict())


def _save_once(trainer: Trainer, callback: ModelCheckpoint) -> None:
    """Write the best and the last checkpoint, under the names that the callback would use."""
    if callback.save_top_k != 0:
        names = (callback.format_checkpoint_name({}, ver=number or None) for number in count())
        unused = next(name for name in names if not callback.file_exists(name, trainer))
        callback.best_model_path = unused
        trainer.save_checkpoint(unused, weights_only=callback.save_weights_only)
    if callback.save_last:
        last = callback.format_checkpoint_name({}, filename=callback.CHECKPOINT_NAME_LAST)
        callback.last_model_path = last
        trainer.save_checkpoint(last, weights_only=callback.save_weights_only)


def _add_results(callback: ModelCheckpoint, record: Record, state_dict: StateDict) -> None:
    """Add the results, the uncertainty and Duan's smearing factors to the callback's files.

    The uncertainty belongs to the analytic solution, so it is the same for the checkpoint of any
    epoch. The factors are those of the last weights, the only ones whose residuals were summed.
    The results score the last weights, which are in `state_dict`, so only a file with those weights
    gets them.
    """
    entry = record.to_entry()
    additions = {"uncertainty": entry["uncertainty"], "smearing": entry["smearing"]}
    last_weights = dict(_layer_tensors(state_dict))
    _fold_basis_into_weight(last_weights)
    names = {*callback.best_k_models, callback.best_model_path, callback.last_model_path}
    for path in {locate(name).resolve() for name in names}:
        if is_file(path):
            checkpoint = read_checkpoint(path)
            checkpoint[ENTRY].update(additions)
            if _includes(checkpoint["state_dict"], last_weights):
                checkpoint[ENTRY]["results"] = entry["results"]
            write_checkpoint(checkpoint, path)
