"""The LightningCLI, which parses a command's flags into a model, a DataModule and a callback.

It differs from the stock class in two ways. It builds no Trainer, because each command builds its
own. And it parses the flags twice, because the defaults depend on what was given: `--data.path`
implies `--data Table`, and `--ckpt_path` brings back the options of that run.
"""

from __future__ import annotations

import json
import pkgutil
import re
import sys
from argparse import ArgumentError
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import Namespace
from lightning import LightningDataModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, LRSchedulerTypeTuple
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lit_linreg.callbacks.analytic import AnalyticSolution
from lit_linreg.cli.arguments import local_configs, quote_text_values, short_message
from lit_linreg.cli.saved_options import default_config, saved_options
from lit_linreg.data import arrays, boston  # noqa: F401  --data searches the imported classes.
from lit_linreg.data.synthetic import Synthetic
from lit_linreg.data.table import Table
from lit_linreg.engine.config import Flags, absolute_if_path, flags_of
from lit_linreg.engine.locations import Location, locate
from lit_linreg.engine.tables.readers.header import Names
from lit_linreg.errors import InputError
from lit_linreg.model import LinearRegression
from lit_linreg.serving.predict import IntervalFor
from lit_linreg.training.checkpoint import ENTRY, Checkpoint, checkpoint_file, read_checkpoint
from lit_linreg.training.user_optimizer import Factory

TRAINER_DEFAULTS = {
    "accelerator": "auto",
    "devices": 1,
    "max_epochs": 100,
    "precision": "64-true",
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}


# These two arguments of the model are top-level flags, as in any LightningCLI, and not --model.*.
OPTIMIZER_FLAGS = ("optimizer", "lr_scheduler")
MAX_TRIAL_EPOCHS = 10_000


class RegressionCLI(LightningCLI):
    """Parses the flags of `fit`, `validate`, `test` or `predict`, and builds what they describe.

    Attributes:
        command: The name of the command.
        model: The LightningModule, from `--model.*`, `--optimizer` and `--lr_scheduler`.
        datamodule: The DataModule, from `--data` and `--data.*`.
        analytic_solution: The callback, from `--analytic.*`.
        flags: Every option's final value, defaults included, under names such as "model.ridge".
        config_tree: The same options, nested as in config.yaml.
        given: The options that the user set, on the command line or in a `--config` file.
        typed: The options on the command line itself, except any that repeat a `--config` file.
        spelled_out: The names of the flags on the command line, even those that repeat a file.
        saved: The options stored in the checkpoint, if there is one.
        config_files: The files named by `--config`.
        checkpoint_path: The file that `--ckpt_path` leads to, if that flag was given.
        checkpoint: The content of that file.
    """

    model: LinearRegression

    def __init__(self, command: str, args: Sequence[str]) -> None:
        self.command = command
        self.given: Flags = {}
        self.typed: Flags = {}
        self.spelled_out = {
            word.partition("=")[0].removeprefix("--").replace(".init_args", "")
            for word in args
            if word.startswith("--")
        }
        self.saved: Flags = {}
        self.checkpoint: Checkpoint | None = None
        self.checkpoint_path: Location | None = None
        try:
            super().__init__(
                model_class=LinearRegression,
                datamodule_class=LightningDataModule,
                subclass_mode_data=True,
                trainer_defaults=TRAINER_DEFAULTS,
                seed_everything_default=0,
                parser_kwargs={"exit_on_error": False, "prog": f"lit-linreg {command}"},
                args=quote_text_values(args),
                run=False,
                # RunFolder writes config.yaml.
                save_config_callback=None,
                # Lightning would ask for the model's parameters before the layer exists.
                auto_configure_optimizers=False,
                # Lightning would store the name of a function to import in the checkpoint.
                load_from_checkpoint_support=False,
            )
        except ArgumentError as error:
            raise InputError(short_message(error)) from None

    # LightningCLI's constructor calls the next four methods, in this order.

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add `--trainer.*`, `--model.*` and `--data.*`, from the constructors' signatures."""
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
        options: dict[str, Any] = {"skip": set(OPTIMIZER_FLAGS), "fail_untyped": False}
        if self.subclass_mode_model:
            parser.add_subclass_arguments(LinearRegression, "model", required=True, **options)
        else:
            parser.add_class_arguments(LinearRegression, "model", sub_configs=True, **options)
        parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add the other flags. Every command knows those of `fit`, so it accepts a fit's config."""
        parser.add_optimizer_args((Optimizer,))
        parser.add_lr_scheduler_args(LRSchedulerTypeTuple)
        parser.add_lightning_class_args(AnalyticSolution, "analytic")
        parser.add_argument("--run_dir", type=str | None, help="The folder that a fit writes.")
        parser.add_argument("--ckpt_path", type=str | None, help="A run's folder or checkpoint.")
        parser.add_argument(
            "--overwrite",
            type=bool,
            nargs="?",
            const=True,
            default=False,
            help="Replace the run in --run_dir, once this fit has succeeded.",
        )
        if self.command != "fit":
            parser.add_argument("--output", type=str | None, help="The file to write.")
        if self.command == "predict":
            parser.add_argument("--keep", type=Names, help="Input columns to copy through.")
            parser.add_argument("--interval", type=float | None, help="A level such as 0.95.")
            parser.add_argument(
                "--interval_for",
                type=IntervalFor | None,
                help="Whether the intervals are for a new `row`, the default, or for the `mean`.",
            )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Parse the flags, and the config files that they name, which may be URLs."""
        args = ["--help" if word == "--help-all" else word for word in args]
        with local_configs(args) as (local_args, urls):
            self._parse_twice(local_args)
        self.config_files += urls

    def instantiate_classes(self) -> None:
        """Build the model, the DataModule and the `AnalyticSolution` callback, but no Trainer."""
        self.config_tree = self._portable_config()
        self.flags = flags_of(self.config_tree)
        try:
            self.config_init = self.parser.instantiate_classes(self.config)
        except (ValueError, TypeError) as error:
            raise InputError(short_message(error)) from None
        built = self.config_init
        self.model = built.model
        self.datamodule = built.data
        self.analytic_solution: AnalyticSolution = built.analytic
        if built.optimizer is not None:
            self.model.optimizer = _optimizer_factory(built.optimizer)
        if built.lr_scheduler is not None:
            self.model.lr_scheduler = _scheduler_factory(
                built.lr_scheduler, self.model.optimizer, epochs=built.trainer.max_epochs or 0
            )

    def _parse_twice(self, args: list[str]) -> None:
        """Parse once to learn what the user gave, and again on top of the defaults it implies."""
        settings = _without_requests_to_print(args)
        only_prints = len(settings) < len(args)
        self._find_given_flags(settings)
        if "ckpt_path" in self.given:
            self.checkpoint_path = checkpoint_file(self.given["ckpt_path"])
            self.checkpoint = read_checkpoint(self.checkpoint_path)
            self.saved = saved_options(self.checkpoint)
        elif self.command != "fit" and not only_prints:
            raise InputError(f"{self.command} needs a trained model: give --ckpt_path RUN.")
        elif only_prints and "data" not in self.given and "data.path" not in self.given:
            self.given["data"] = "Synthetic"
        if self.command != "fit" and self.typed.get("overwrite"):
            raise InputError(f"--overwrite is for fit, not {self.command}.")
        if "trainer.default_root_dir" in self.given:
            # This refuses a URL with credentials, which config.yaml would otherwise store.
            locate(self.given["trainer.default_root_dir"], "--trainer.default_root_dir")
        defaults = default_config(self.command, given=self.given, saved=self.saved)
        self.config = self.parser.parse_args([f"--config={json.dumps(defaults)}", *args])

    def _find_given_flags(self, args: list[str]) -> None:
        """Do the first parse, which sets `given`, `typed` and `config_files`."""
        try:
            parsed = self._parse_without_defaults(args)
        except ArgumentError as error:
            if not re.search(r"(key|Group) ['\"]model['\"]", str(error)):
                raise
            # These are not options of LinearRegression. They may be `--model CLASS` and the options
            # of that subclass, which need a parser in LightningCLI's subclass mode.
            self.subclass_mode_model = True
            self.setup_parser(
                add_subcommands=False, main_kwargs=self.parser_kwargs, subparser_kwargs={}
            )
            parsed = self._parse_without_defaults(args)
        self.config_files: list[Location] = [
            Path(str(path)) for path in parsed.get("config") or [] if path
        ]
        self.given = _flags_set_by_user(parsed)
        self.typed = self.given
        if self.config_files:
            only_files = [f"--config={path}" for path in self.config_files]
            in_files = _flags_set_by_user(self._parse_without_defaults(only_files))
            self.typed = {
                flag: value for flag, value in self.given.items() if in_files.get(flag) != value
            }

    def _parse_without_defaults(self, args: list[str]) -> Namespace:
        """Return the options that `args` set, with no defaults except a placeholder for a class.

        The parser accepts `--data.*` only once it has a class for `--data`, and the user may not
        have named one. So each placeholder class is tried in turn.
        """
        errors = []
        for data in _DATA_PLACEHOLDERS:
            placeholders: dict[str, Any] = {"data": data}
            if self.subclass_mode_model:
                placeholders["model"] = "LinearRegression"
            config = f"--config={json.dumps(placeholders)}"
            try:
                return self.parser.parse_args([config, *args], defaults=False)
            except ArgumentError as error:
                errors.append(error)
        # The most helpful error comes from a class that has the option and refuses only its value.
        bad_values = [error for error in errors if "is not accepted" not in str(error)]
        raise (bad_values or errors)[0]

    def _portable_config(self) -> dict[str, Any]:
        """Return the options as a config that starts the same fit anew from any working folder."""
        dump = self.parser.dump(self.config, skip_none=False, skip_validation=True)
        tree: dict[str, Any] = yaml.safe_load(dump)
        del tree["run_dir"]
        del tree["ckpt_path"]
        del tree["overwrite"]
        # A resumed model restores its optimizer and scheduler by itself, but a new run needs them.
        for flag in OPTIMIZER_FLAGS:
            saved = None if self.checkpoint is None else self.checkpoint[ENTRY].get(flag)
            if tree[flag] is None and saved is not None and _describes_torch_class(saved):
                tree[flag] = saved
            if tree[flag] is None:
                del tree[flag]
        arguments = tree["data"].get("init_args", {})
        is_table = issubclass(pkgutil.resolve_name(tree["data"]["class_path"]), Table)
        for name in arguments:
            value = self.config[f"data.init_args.{name}"]
            if isinstance(value, list) and all(isinstance(each, str) for each in value):
                arguments[name] = list(value)  # Dumping has reinterpreted each name as YAML.
            elif is_table and isinstance(value, str):
                arguments[name] = absolute_if_path(name, value)
        if is_table and arguments.get("test_path") and "test_fraction" in arguments:
            arguments["test_fraction"] = 0.0  # A subclass's default would be refused if written.
        return tree


@contextmanager
def allow_local_imports() -> Iterator[None]:
    """Let a flag such as `--model own.Model` import own.py from the working folder.

    The folder goes last on `sys.path`, so that its files shadow no installed package.
    """
    folder = str(Path.cwd())
    sys.path.append(folder)
    try:
        yield
    finally:
        # Remove the last occurrence, since the folder may have been on the path already.
        sys.path.reverse()
        sys.path.remove(folder)
        sys.path.reverse()


class _UnnamedTable(Table):
    """A placeholder that accepts `--data.*` until the user or a checkpoint has named the class."""


class _UnnamedSynthetic(Synthetic):
    """A placeholder for the `--data.*` options that `Synthetic` has and `Table` lacks."""


_DATA_PLACEHOLDERS = (
    {"class_path": f"{__name__}._UnnamedTable", "init_args": {"path": ""}},
    {"class_path": f"{__name__}._UnnamedSynthetic"},
)


def _flags_set_by_user(parsed: Namespace) -> Flags:
    """Return the parsed flags, except for the data placeholder and values cleared with `null`."""
    flags = flags_of(parsed.as_dict())
    flags.pop("config", None)
    if "._Unnamed" in flags["data"]:
        del flags["data"]
    return {flag: value for flag, value in flags.items() if value not in (None, "")}


def _without_requests_to_print(args: list[str]) -> list[str]:
    """Return the words before any request for help, without `--print_config`.

    Either request makes the parser print and exit, which must wait for the second parse.
    """
    settings = []
    for word in args:
        flag = word.partition("=")[0]
        if flag == "--help" or (flag.startswith("--") and flag.endswith(".help")):
            break
        if not word.startswith("--print_config"):
            settings.append(word)
    return settings


def _describes_torch_class(description: dict[str, Any]) -> bool:
    """Return whether a saved optimizer or scheduler is from `torch.optim` and has its arguments."""
    return description["class_path"].startswith("torch.optim.") and bool(description["init_args"])


def _optimizer_factory(option: Namespace) -> Factory:
    """Return a function from parameters to the `--optimizer`, after trying one step with it.

    The model's layer does not exist until the data has been read, which can take minutes. The trial
    uses a dummy layer, so that a bad value is refused at once.
    """
    make_optimizer = _partial_constructor(option)
    with _blame_flag("--optimizer", option):
        optimizer = make_optimizer(_dummy_parameters())
        optimizer.step(lambda: torch.zeros(()))
    return make_optimizer


def _scheduler_factory(option: Namespace, make_optimizer: Factory | None, epochs: int) -> Factory:
    """Return a function from an optimizer to the `--lr_scheduler`, after trying its schedule.

    The trial steps through all `epochs`, because some schedulers fail only when they run out.
    """
    make_scheduler = _partial_constructor(option)
    with _blame_flag("--lr_scheduler", option):
        optimizer = (make_optimizer or torch.optim.SGD)(_dummy_parameters())
        scheduler = make_scheduler(optimizer)
        # ReduceLROnPlateau needs a metric to step, and never runs out.
        if not isinstance(scheduler, ReduceLROnPlateau):
            for _ in range(min(epochs, MAX_TRIAL_EPOCHS)):
                scheduler.step()
    return make_scheduler


def _partial_constructor(option: Namespace) -> Factory:
    arguments = dict(option.get("init_args") or {}) | dict(option.get("dict_kwargs") or {})
    return partial(pkgutil.resolve_name(option.class_path), **arguments)


def _dummy_parameters() -> list[torch.Tensor]:
    """Return a 1 x 1 layer's parameters with zero gradients. No random numbers are drawn."""
    layer = torch.nn.utils.skip_init(torch.nn.Linear, 1, 1).double()
    parameters = list(layer.parameters())
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    return parameters


@contextmanager
def _blame_flag(flag: str, option: Namespace) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise InputError(f"{flag} {option.class_path} cannot be used: {error}") from None
