"""From the `--trainer.*` options to a Trainer. Each option is honoured, or refused by name."""

from collections.abc import Sequence
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins.io import CheckpointIO

from lit_linreg.cli.arguments import brief
from lit_linreg.cli.launch import launch_options
from lit_linreg.errors import InputError, Note, listing
from lit_linreg.training import lightning_internals
from lit_linreg.training.checkpoint import AtomicCheckpointIO
from lit_linreg.training.config import Flags
from lit_linreg.training.devices import choose_accelerator
from lit_linreg.training.quiet import QuietTrainer

# The commands that have a use for an option, where that is not all of them.
_TRAINING = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "max_time", "limit_train_batches"),
    *("val_check_interval", "check_val_every_n_epoch", "num_sanity_val_steps", "overfit_batches"),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "detect_anomaly"),
    *("log_every_n_steps", "enable_checkpointing", "enable_model_summary", "sync_batchnorm"),
    *("reload_dataloaders_every_n_epochs", "fast_dev_run"),
)
USED_BY: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_TRAINING, ("fit",)),
    "limit_val_batches": ("fit", "validate"),
    "limit_test_batches": ("test",),
    "limit_predict_batches": ("predict",),
    "logger": ("fit", "validate", "test"),
    "enable_autolog_hparams": ("fit", "validate", "test"),
}
_LEAST = {"accumulate_grad_batches": 1, "check_val_every_n_epoch": 1, "log_every_n_steps": 0}
_NEVER = {
    "barebones": "it would save no model. Turn off the logger, bars or checkpoints one by one",
    "model_registry": "models are saved in the run's folder alone",
}


def trainer_config(command: str, parsed: dict[str, Any], typed: Flags) -> dict[str, Any]:
    """The Trainer's options. Those of another command are passed over if a config gave them."""
    if parsed["precision"] not in ("64-true", "64", 64):
        raise InputError("The arithmetic is float64: leave --trainer.precision at 64-true.")
    for name, reason in _NEVER.items():
        if parsed[name]:
            raise InputError(f"--trainer.{name} cannot be honoured: {reason}.")
    for name, least in _LEAST.items():
        if parsed[name] is not None and parsed[name] < least:
            raise InputError(f"--trainer.{name} must be at least {least}, not {parsed[name]}.")
    config = {}
    for name, value in parsed.items():
        commands = USED_BY.get(name, (command,))
        if command in commands:
            config[name] = value
        elif f"trainer.{name}" in typed and value is not False:  # what is not done is honoured
            raise InputError(f"--trainer.{name} is for {' and '.join(commands)}, not {command}.")
    for name in ("callbacks", "plugins"):
        config[name] = _listed(config[name])
    return config


def wants_our_bars(config: dict[str, Any]) -> bool:
    return config["enable_progress_bar"] is not False and not _has(config, ProgressBar)


def make_trainer(
    command: str, config: dict[str, Any], given: Flags, callbacks: Sequence[Callback]
) -> tuple[Trainer, list[Note]]:
    """With our `callbacks` before the user's. The notes say why a GPU is not used."""
    config = {**config, "callbacks": [*callbacks, *config["callbacks"]]}
    notes: list[Note] = []
    if isinstance(config["accelerator"], str):
        forks = str(config["strategy"]).startswith(("ddp_fork", "ddp_notebook"))
        config["accelerator"], notes = choose_accelerator(config["accelerator"], probe=not forks)
    config |= launch_options(command, config, given)
    if not any(isinstance(plugin, CheckpointIO) for plugin in config["plugins"]):
        config["plugins"] = [*config["plugins"], AtomicCheckpointIO()]
    if config["enable_progress_bar"] is not False:
        config["enable_progress_bar"] = _has(config, ProgressBar)
    if config.get("enable_checkpointing") is not False:
        config["enable_checkpointing"] = _has(config, Checkpoint)
    try:
        trainer = QuietTrainer(**{"enable_model_summary": False, **config})
    except (ValueError, TypeError, ImportError, MisconfigurationException) as error:
        flags = listing(f"--{flag}" for flag in given if flag.startswith("trainer."))
        raise InputError(f"Lightning refuses a value among {flags}: {brief(error)}") from None
    lightning_internals.leave_signals_alone(trainer)
    return trainer, notes


def _has(config: dict[str, Any], kind: type[Callback]) -> bool:
    return any(isinstance(callback, kind) for callback in config["callbacks"])


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
