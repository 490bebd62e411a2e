"""The LightningCLI."""

import logging
import warnings
from argparse import ArgumentError
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import yaml
from lightning import Callback, LightningDataModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lit_linreg.callbacks import AnalyticSolution, Report
from lit_linreg.callbacks.printing import EpochBar
from lit_linreg.callbacks.run_folder import RunFolder
from lit_linreg.callbacks.saving import SaveModel
from lit_linreg.cli import using
from lit_linreg.cli.arguments import (
    given_options,
    implied_words,
    kept_options,
    saved_options,
    with_names_quoted,
)
from lit_linreg.cli.config_file import rerun_config
from lit_linreg.cli.devices import check_world, device_options, keep_signals, launched, ranks_ended
from lit_linreg.cli.exits import process_rank
from lit_linreg.cli.usage import brief
from lit_linreg.data import arrays, boston  # noqa: F401  --data looks among imported classes
from lit_linreg.errors import InputError, printable
from lit_linreg.model import LinearRegression
from lit_linreg.report import progress
from lit_linreg.tables.names import Names
from lit_linreg.training.checkpoint import AtomicCheckpointIO, read_checkpoint

TRAINER_DEFAULTS = {
    "accelerator": "auto",
    "devices": 1,
    "max_epochs": 100,
    "precision": "64-true",
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}


def run_command(command: str, words: Sequence[str]) -> None:
    if command == "predict" and launched() and process_rank():
        return  # rank 0 predicts every row
    words = ["--help" if word == "--help-all" else word for word in with_names_quoted(words)]
    given = given_options(words)
    if any(word.startswith(("--help", "--data.help", "--print_config")) for word in words):
        if not given.keys() & {"data", "data.path", "ckpt_path"}:
            given["data"] = "Synthetic"
    elif command != "fit" and "ckpt_path" not in given:
        raise InputError(f"{command} needs a trained model: give --ckpt_path RUN/model.ckpt.")
    checkpoint = read_checkpoint(str(given["ckpt_path"])) if "ckpt_path" in given else None
    with _quiet():
        Cli(command, words, given, checkpoint)


@contextmanager
def _quiet() -> Iterator[None]:
    """Without the libraries' banners, tips and warnings. Ours are in the summary."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (ArgumentError, MisconfigurationException) as error:
        raise InputError(brief(error)) from None
    finally:
        logging.disable(before)


class Cli(LightningCLI):
    model: LinearRegression

    def __init__(
        self,
        command: str,
        words: Sequence[str],
        given: dict[str, Any],
        checkpoint: dict[str, Any] | None,
    ) -> None:
        self.command, self.given, self.checkpoint = command, given, checkpoint
        self.saved = {} if checkpoint is None else saved_options(checkpoint)
        parser = {"exit_on_error": False, "prog": "lit-linreg"}
        super().__init__(
            LinearRegression,
            LightningDataModule,
            subclass_mode_data=True,
            save_config_callback=None,  # RunFolder writes it
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_kwargs={**parser, command: parser},
            args=[command, *implied_words(command, given, self.saved), *words],
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,  # it would name code in the checkpoint
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one in use: each parser takes a tenth of a second to build."""
        hidden = {"weights_only", "verbose", "return_predictions"}
        return {self.command: LightningCLI.subcommands()[self.command] | hidden}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self.command == "fit":
            parser.add_argument("--run_dir", type=str | None, help="The run's folder.")
            parser.add_lightning_class_args(AnalyticSolution, "analytic")
            return
        parser.add_argument("--output", type=str | None, help="The file to write.")
        # These two are here so that a fit's config is accepted.
        for flag in ("--run_dir", "--analytic.standard_errors"):
            parser.add_argument(flag, type=str | None, help="Only for fit.")
        if self.command == "predict":
            parser.add_argument("--keep", type=Names, help="Input columns to copy through.")
            parser.add_argument("--interval", type=float | None, help="A level such as 0.95.")

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint win over the flags. `implied_words` has done this."""

    def instantiate_classes(self) -> None:
        self.options = self.config[self.command]
        self.config_text = rerun_config(self._parser(self.command), self.options)
        self.flags: dict[str, Any] = yaml.safe_load(self.config_text)
        try:
            super().instantiate_classes()
        except (ValueError, TypeError) as error:
            raise InputError(brief(error)) from None

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config_init[self.command].trainer.as_dict()
        callbacks, plugins = (_listed(config[key]) for key in ("callbacks", "plugins"))
        self.bars = config["enable_progress_bar"] is not False
        own_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        self.bars &= not own_bar
        if self.command == "fit":
            callbacks = self._fit_callbacks(config) + callbacks
        logged = self.command == "fit" and config["logger"] not in (None, True)
        config |= device_options(self.command, config, self.given) | {
            "callbacks": callbacks,
            "plugins": [*plugins, AtomicCheckpointIO()],
            "logger": config["logger"] if logged else False,
            "enable_progress_bar": own_bar,
            "enable_checkpointing": self.command == "fit"
            and config["enable_checkpointing"] is not False,
        }
        return Trainer(**config)

    def _fit_callbacks(self, config: dict[str, Any]) -> list[Callback]:
        options, report, saver = self.options, Report(), SaveModel(kept_options(self.flags))
        data = self.flags["data"].get("init_args", {}).get("path")
        self.folder = RunFolder(
            options.run_dir,
            data or self.flags["data"]["class_path"].rpartition(".")[2].lower(),
            options.ckpt_path,
            self.config_text,
            tensorboard=config["logger"] in (None, True),
            writers=(report, saver),
        )
        callbacks = [self.config_init.fit.analytic, self.folder, report, EpochBar()]
        return callbacks + [saver] * (config["enable_checkpointing"] is not False)

    def _run_subcommand(self, subcommand: str) -> None:
        trainer = self.trainer
        keep_signals(trainer)
        if subcommand != "predict":
            check_world(trainer)
        with progress.shown(self.bars and trainer.is_global_zero), ranks_ended(trainer):
            text = self._fit() if subcommand == "fit" else using.use_model(self)
        if trainer.is_global_zero:
            print(text, flush=True)

    def _fit(self) -> str:
        if launched() is None and self.trainer.is_global_zero:
            self.folder.check()  # before the data is read, where no other rank is waiting yet
        if (
            self.saved.get("seed_everything", self.options.seed_everything)
            != self.options.seed_everything
        ):
            raise InputError("--seed_everything cannot change on resume: the weights are drawn.")
        self.trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=self.options.ckpt_path)
        path = printable(str(self.folder.path))
        board = f" Curves: tensorboard --logdir {path}" if self.trainer.loggers else ""
        return f"{self.model.results}\nSaved in {path}.{board}"


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
