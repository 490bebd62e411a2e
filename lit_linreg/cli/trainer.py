"""Building a Lightning Trainer from the `--trainer.*` flags.

A flag on the command line either takes effect or is refused with a message that names it. A flag
that only another command uses is skipped if it comes from a config file, or is false.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.io import CheckpointIO

from lit_linreg.cli.arguments import short_message
from lit_linreg.cli.launch import LeaveAfterFailure, launch_options, supervise_ranks
from lit_linreg.cli.lightning_cli import RegressionCLI
from lit_linreg.engine import progress
from lit_linreg.engine.config import Flags
from lit_linreg.errors import InputError, Note, listing
from lit_linreg.training import lightning_internals
from lit_linreg.training.checkpoint import AtomicCheckpointIO
from lit_linreg.training.devices import choose_accelerator
from lit_linreg.training.quiet import QuietTrainer

_FIT_ONLY = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "max_time",
    "limit_train_batches",
    "val_check_interval",
    "check_val_every_n_epoch",
    "num_sanity_val_steps",
    "overfit_batches",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "detect_anomaly",
    "log_every_n_steps",
    "enable_checkpointing",
    "enable_model_summary",
    "sync_batchnorm",
    "reload_dataloaders_every_n_epochs",
    "fast_dev_run",
)
# The commands that use each option. Every command uses the options that are not listed.
_USED_BY: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_FIT_ONLY, ("fit",)),
    "limit_val_batches": ("fit", "validate"),
    "limit_test_batches": ("test",),
    "limit_predict_batches": ("predict",),
    "logger": ("fit", "validate", "test"),
    "enable_autolog_hparams": ("fit", "validate", "test"),
}
_MINIMUMS = {"accumulate_grad_batches": 1, "check_val_every_n_epoch": 1, "log_every_n_steps": 0}
_UNSUPPORTED = {
    "barebones": "it would save no model. Turn off the logger, bars or checkpoints one by one",
    "model_registry": "models are saved only in the run's folder",
}


@dataclass
class TrainerOptions:
    """The Trainer's keyword arguments for one command. `options["max_epochs"]` reads one of them.

    Attributes:
        command: The command that the Trainer will run, such as "fit".
        arguments: The keyword arguments. "callbacks" and "plugins" are always lists.
        given: The flags that the user set, which tells a deliberate value from a default.
    """

    command: str
    arguments: dict[str, Any]
    given: Flags

    @classmethod
    def from_cli(cls, cli: RegressionCLI) -> Self:
        """Check the parsed `--trainer.*` flags, and keep those that apply to the command.

        A flag of another command is refused if the user typed it. It is skipped if it came from a
        config file, so that a fit's config.yaml can be given to `test` or `predict`.
        """
        parsed = cli.config_init.trainer.as_dict()
        _refuse_unsupported_values(parsed)
        arguments = {}
        for name, value in parsed.items():
            commands = _USED_BY.get(name, (cli.command,))
            if cli.command in commands:
                arguments[name] = value
            # Turning off something that the command never does is harmless.
            elif f"trainer.{name}" in cli.typed and value is not False:
                raise InputError(
                    f"--trainer.{name} is for {' and '.join(commands)}, not {cli.command}."
                )
        for name in ("callbacks", "plugins"):
            arguments[name] = _as_list(arguments[name])
        return cls(command=cli.command, arguments=arguments, given=cli.given)

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def uses_default_logger(self) -> bool:
        """Whether the user has neither turned logging off nor named a logger."""
        return self["logger"] in (None, True)

    @property
    def uses_default_progress_bar(self) -> bool:
        """Whether the user has neither turned progress bars off nor added a `ProgressBar`."""
        is_enabled = self["enable_progress_bar"] is not False
        return is_enabled and not _contains(self["callbacks"], ProgressBar)

    def choose_accelerator(self) -> tuple[str | Accelerator, list[Note]]:
        """Resolve `--trainer.accelerator`, and return it with notes on why a GPU is not used.

        Lightning's own "auto" would pick any GPU, even one that lacks float64 or that this build
        of torch cannot run on. Here "auto" falls back to the CPU in those cases.
        """
        accelerator = self["accelerator"]
        if not isinstance(accelerator, str):
            return accelerator, []
        will_fork = str(self["strategy"]).startswith(("ddp_fork", "ddp_notebook"))
        return choose_accelerator(accelerator, probe=not will_fork)


def build_trainer(
    options: TrainerOptions,
    *,
    accelerator: str | Accelerator,
    logger: Logger | bool,
    callbacks: Sequence[Callback],
) -> Trainer:
    """Return a Trainer with these options, adapted to the processes that a launcher has started.

    The command's `callbacks` run before those that the user named with `--trainer.callbacks`.
    """
    callbacks = [*callbacks, *options["callbacks"]]
    arguments = {
        "enable_model_summary": False,
        **options.arguments,
        "accelerator": accelerator,
        "logger": logger,
        "callbacks": callbacks,
    }
    arguments |= launch_options(options.command, arguments, options.given)
    if not _contains(arguments["plugins"], CheckpointIO):
        arguments["plugins"] = [*arguments["plugins"], AtomicCheckpointIO()]
    # Left enabled without a callback of the kind, Lightning would add its own default one.
    if arguments["enable_progress_bar"] is not False:
        arguments["enable_progress_bar"] = _contains(callbacks, ProgressBar)
    if arguments.get("enable_checkpointing") is not False:
        arguments["enable_checkpointing"] = _contains(callbacks, Checkpoint)
    try:
        trainer = QuietTrainer(**arguments)
    except (ValueError, TypeError, ImportError, MisconfigurationException) as error:
        flags = listing(f"--{flag}" for flag in options.given if flag.startswith("trainer."))
        message = f"Lightning refuses a value among {flags}: {short_message(error)}"
        raise InputError(message) from None
    # It is added here, and not above, because the Trainer moves checkpoint callbacks to the end.
    trainer.callbacks.append(LeaveAfterFailure())  # type: ignore[attr-defined]
    lightning_internals.leave_signals_alone(trainer)
    return trainer


@contextmanager
def supervise(trainer: Trainer, options: TrainerOptions) -> Iterator[None]:
    """Wrap a call such as `trainer.fit`: show progress, and make a failure end cleanly.

    The other ranks are stopped if this one fails, and Lightning's complaints about the options
    are raised as `InputError`, which the command prints in one line.
    """
    show_progress = options.uses_default_progress_bar and trainer.is_global_zero
    try:
        with progress.shown(show_progress), supervise_ranks(trainer):
            yield
    except MisconfigurationException as error:
        raise InputError(short_message(error)) from None
    except ValueError as error:
        # Lightning can check this option only once it knows the number of batches.
        if "`val_check_interval`" in str(error):
            raise InputError(short_message(error)) from None
        raise


def _refuse_unsupported_values(parsed: dict[str, Any]) -> None:
    if parsed["precision"] not in ("64-true", "64", 64):
        raise InputError("All arithmetic is in float64, so leave --trainer.precision at 64-true.")
    for name, reason in _UNSUPPORTED.items():
        if parsed[name]:
            raise InputError(f"--trainer.{name} is not supported: {reason}.")
    for name, minimum in _MINIMUMS.items():
        if parsed[name] is not None and parsed[name] < minimum:
            raise InputError(f"--trainer.{name} must be at least {minimum}, not {parsed[name]}.")


def _contains(objects: Sequence[object], kind: type) -> bool:
    return any(isinstance(each, kind) for each in objects)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
