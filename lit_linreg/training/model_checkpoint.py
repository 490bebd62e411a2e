"""Support for Lightning's `ModelCheckpoint` callback, which saves only at the ends of epochs.

Its files would lack the standard errors, which are worked out after the last epoch. With the
analytic solver there are no epochs, so it would save nothing at all.
"""

from itertools import count
from pathlib import Path

from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_linreg.training.checkpoint import ENTRY, read_checkpoint, write_checkpoint
from lit_linreg.training.record import Record


def complete_checkpoints(trainer: Trainer, record: Record, uses_sgd: bool) -> None:
    """At the end of a fit, give each `ModelCheckpoint` a whole model. Every rank must call this."""
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        return
    for callback in trainer.checkpoint_callbacks:
        if not isinstance(callback, ModelCheckpoint):
            continue
        if not uses_sgd:
            _save_once(trainer, callback)
        elif trainer.is_global_zero and record.uncertainty is not None:
            _add_uncertainty(callback, record)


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


def _add_uncertainty(callback: ModelCheckpoint, record: Record) -> None:
    """Add the uncertainty to the callback's files.

    It belongs to the analytic solution, so it is the same for the checkpoint of any epoch.
    """
    names = {*callback.best_k_models, callback.best_model_path, callback.last_model_path}
    for path in {Path(name).resolve() for name in names}:
        if path.is_file():
            checkpoint = read_checkpoint(path)
            checkpoint[ENTRY]["uncertainty"] = record.to_entry()["uncertainty"]
            write_checkpoint(checkpoint, path)
