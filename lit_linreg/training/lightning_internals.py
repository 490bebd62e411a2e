"""Every private name of Lightning's that we use. Each is here because no public hook does its job.

tests/training/test_internals.py checks that they exist, and that no other file uses one.
"""

from typing import Any

from lightning import Trainer


def training_source(trainer: Trainer) -> object:
    """The DataModule, module or loader that this fit was given.

    `trainer.datamodule` will not do: it keeps that of an earlier fit.
    """
    return trainer.fit_loop._data_source.instance


def evaluation_source(trainer: Trainer) -> object:
    """The DataModule, module or loader that is being scored or predicted."""
    if trainer.predicting:
        return trainer.predict_loop._data_source.instance
    loop = trainer.test_loop if trainer.testing else trainer.validate_loop
    return loop._data_source.instance


def fit_loaders(trainer: Trainer) -> tuple[Any, Any]:
    """The training loader, and the validation loader or None, before Lightning asks for them."""
    validation = trainer.fit_loop.epoch_loop.val_loop._data_source
    return (
        trainer.fit_loop._data_source.dataloader(),
        validation.dataloader() if validation.is_defined() else None,
    )


def skip_validation(trainer: Trainer) -> None:
    """For this fit, as if there were no `val_dataloader`. Lightning warns of an empty one."""
    trainer.fit_loop.epoch_loop.val_loop._data_source.instance = trainer.lightning_module


def resume_only_when_asked(trainer: Trainer) -> None:
    """Under SLURM, Lightning reads `ckpt_path=None` as any hpc_ckpt file in the working folder."""
    trainer._checkpoint_connector._user_managed = True


def leave_signals_alone(trainer: Trainer) -> None:
    """Keep Lightning from handling SIGTERM.

    Its handler starts a broadcast at whatever point it interrupts, which can hang the ranks, and
    its check for the signal makes the host wait for the device in every step.
    """
    trainer._signal_connector.register_signal_handlers = _nothing  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = _nothing  # type: ignore[method-assign]


def _nothing() -> None:
    """A function with a name, since spawned ranks get the Trainer by pickle."""
