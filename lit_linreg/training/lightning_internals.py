"""Every use that we make of Lightning's private names. No public hook does any of these jobs.

A test checks that these names exist, and that no other file uses a private name.
"""

import atexit
from typing import Any

from lightning import Trainer
from lightning.fabric.utilities.distributed import _destroy_dist_connection


def training_source(trainer: Trainer) -> object:
    """Return the DataModule, module or loader that the current fit was given.

    `trainer.datamodule` is not enough, because it keeps the DataModule of an earlier fit.
    """
    return trainer.fit_loop._data_source.instance


def evaluation_source(trainer: Trainer) -> object:
    """Return the DataModule, module or loader that is being scored or predicted."""
    if trainer.predicting:
        return trainer.predict_loop._data_source.instance
    loop = trainer.test_loop if trainer.testing else trainer.validate_loop
    return loop._data_source.instance


def fit_loaders(trainer: Trainer) -> tuple[Any, Any]:
    """Return the training loader and the validation loader or None, before training starts."""
    validation = trainer.fit_loop.epoch_loop.val_loop._data_source
    return (
        trainer.fit_loop._data_source.dataloader(),
        validation.dataloader() if validation.is_defined() else None,
    )


def skip_validation(trainer: Trainer) -> None:
    """Make the current fit behave as if the DataModule had no `val_dataloader`."""
    trainer.fit_loop.epoch_loop.val_loop._data_source.instance = trainer.lightning_module


def resume_only_when_asked(trainer: Trainer) -> None:
    """Keep Lightning from resuming by itself.

    Under SLURM, it would resume from any hpc_ckpt file that it finds in the working folder.
    """
    trainer._checkpoint_connector._user_managed = True


def leave_signals_alone(trainer: Trainer) -> None:
    """Keep Lightning from handling SIGTERM.

    Its handler starts a broadcast at whatever point it interrupts, which can hang the ranks, and
    its check for the signal makes the host wait for the device in every step.
    """
    trainer._signal_connector.register_signal_handlers = _nothing  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = _nothing  # type: ignore[method-assign]


def leave_process_group_open_at_exit() -> None:
    """Keep Lightning from closing the process group at exit, which it does with Ctrl-C ignored."""
    atexit.unregister(_destroy_dist_connection)


def is_compiled(function: object) -> bool:
    """Return whether `function` is a wrapper from `torch.compile`, as Lightning gives each step."""
    return hasattr(function, "_torchdynamo_orig_callable")


def _nothing() -> None:
    """Do nothing. A lambda would not do, because spawned ranks get the Trainer by pickle."""
