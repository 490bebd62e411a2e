"""The LightningCLI, as far as its options: from words to a model and its data.

`--optimizer` and `--lr_scheduler`, as the callables that the model takes.

Each is tried on a stand-in for the layer, so that a bad value is refused before the data is read.
"""

import json
import pkgutil
import re
from argparse import ArgumentError
from collections.abc import Callable, Iterator, Sequence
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
from lit_linreg.cli.arguments import brief, with_names_quoted
from lit_linreg.cli.saved_options import default_config, saved_options
from lit_linreg.data import boston  # noqa: F401  --data looks among the imported classes
from lit_linreg.data.synthetic import Synthetic
from lit_linreg.data.table import Table
from lit_linreg.engine.tables.readers.chunk import Names
from lit_linreg.errors import InputError
from lit_linreg.model import LinearRegression
from lit_linreg.training.checkpoint import KEY, Checkpoint, checkpoint_file, read_checkpoint
from lit_linreg.training.config import Flags, flags_of, from_anywhere

Maker = Callable[..., Any]
MAX_TRIED_EPOCHS = 10_000


def optimizer_of(option: Namespace | None) -> Maker | None:
    if option is None:
        return None
    make = _maker(option)
    with _trying("--optimizer", option):
        make(_parameters()).step(lambda: torch.zeros(()))
    return make


def scheduler_of(
    option: Namespace | None, make_optimizer: Maker | None, epochs: int
) -> Maker | None:
    if option is None:
        return None
    make = _maker(option)
    with _trying("--lr_scheduler", option):
        scheduler = make((make_optimizer or torch.optim.SGD)(_parameters()))
        if not isinstance(scheduler, ReduceLROnPlateau):  # which needs a metric, and has no end
            for _ in range(min(epochs, MAX_TRIED_EPOCHS)):
                scheduler.step()
    return make


def _maker(option: Namespace) -> Maker:
    arguments = dict(option.get("init_args") or {}) | dict(option.get("dict_kwargs") or {})
    return partial(pkgutil.resolve_name(option.class_path), **arguments)


def _parameters() -> list[torch.Tensor]:
    parameters = list(torch.nn.utils.skip_init(torch.nn.Linear, 1, 1).double().parameters())
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    return parameters


@contextmanager
def _trying(flag: str, option: Namespace) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise InputError(f"{flag} {option.class_path} cannot be used: {error}") from None


TRAINER_DEFAULTS = {
    "accelerator": "auto",
    "devices": 1,
    "max_epochs": 100,
    "precision": "64-true",
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}
OPTIMIZATION = ("optimizer", "lr_scheduler")  # the model takes these as flags of their own


class _UnnamedTable(Table):
    """Takes `--data.*` options until the user, or a checkpoint, has named the class."""


class _UnnamedSynthetic(Synthetic):
    """The same, for the options that a table has not."""


_UNNAMED = (
    {"class_path": f"{__name__}._UnnamedTable", "init_args": {"path": ""}},
    {"class_path": f"{__name__}._UnnamedSynthetic"},
)


class Cli(LightningCLI):
    """The parser reads the words twice: for what was given, and then over the defaults that follow.

    Attributes:
        given: The options in the words and their config files.
        typed: Those of them that were in the words themselves.
        saved: The options in the checkpoint.
    """

    model: LinearRegression

    def __init__(self, command: str, words: Sequence[str]) -> None:
        self.command = command
        self.given: Flags = {}
        self.typed: Flags = {}
        self.saved: Flags = {}
        self.checkpoint: Checkpoint | None = None
        self.checkpoint_path: Path | None = None
        try:
            super().__init__(
                LinearRegression,
                LightningDataModule,
                subclass_mode_data=True,
                save_config_callback=None,  # RunFolder writes it
                trainer_defaults=TRAINER_DEFAULTS,
                seed_everything_default=0,
                parser_kwargs={"exit_on_error": False, "prog": f"lit-linreg {command}"},
                args=with_names_quoted(words),
                run=False,
                auto_configure_optimizers=False,  # it would ask for the layer before there is one
                load_from_checkpoint_support=False,  # it would name code in the checkpoint
            )
        except ArgumentError as error:
            raise InputError(brief(error)) from None

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
        options: dict[str, Any] = {"skip": set(OPTIMIZATION), "fail_untyped": False}
        if self.subclass_mode_model:
            parser.add_subclass_arguments(LinearRegression, "model", required=True, **options)
        else:
            parser.add_class_arguments(LinearRegression, "model", sub_configs=True, **options)
        parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # Every command knows a fit's options, so that it can be given a fit's config.
        parser.add_optimizer_args((Optimizer,))
        parser.add_lr_scheduler_args(LRSchedulerTypeTuple)
        parser.add_lightning_class_args(AnalyticSolution, "analytic")
        parser.add_argument("--run_dir", type=str | None, help="The folder that a fit writes.")
        parser.add_argument("--ckpt_path", type=str | None, help="A run's folder or checkpoint.")
        if self.command != "fit":
            parser.add_argument("--output", type=str | None, help="The file to write.")
        if self.command == "predict":
            parser.add_argument("--keep", type=Names, help="Input columns to copy through.")
            parser.add_argument("--interval", type=float | None, help="A level such as 0.95.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        words = ["--help" if word == "--help-all" else word for word in args]
        asks = next((place for place, word in enumerate(words) if _asks_for_help(word)), None)
        options = [word for word in words[:asks] if not word.startswith("--print_config")]
        only_shows = len(options) < len(words)
        self._read_given(options)
        if "ckpt_path" in self.given:
            self.checkpoint_path = checkpoint_file(self.given["ckpt_path"])
            self.checkpoint = read_checkpoint(self.checkpoint_path)
            self.saved = saved_options(self.checkpoint)
        elif self.command != "fit" and not only_shows:
            raise InputError(f"{self.command} needs a trained model: give --ckpt_path RUN.")
        elif only_shows and not {"data", "data.path"} & self.given.keys():
            self.given["data"] = "Synthetic"
        defaults = default_config(self.command, self.given, self.saved)
        self.config = self.parser.parse_args([f"--config={json.dumps(defaults)}", *words])

    def _read_given(self, words: list[str]) -> None:
        try:
            given = self._parse_alone(words)
        except ArgumentError as error:
            if not re.search(r"(key|Group) ['\"]model['\"]", str(error)):
                raise
            # Not the options of `LinearRegression`, so perhaps `--model CLASS` and its own.
            self.subclass_mode_model = True
            self.setup_parser(
                add_subcommands=False, main_kwargs=self.parser_kwargs, subparser_kwargs={}
            )
            given = self._parse_alone(words)
        self.config_files = [Path(str(path)) for path in given.get("config") or [] if path]
        self.given = self.typed = _named_flags(given)
        if self.config_files:
            in_files = _named_flags(self._parse_alone([f"--config={p}" for p in self.config_files]))
            self.typed = {k: v for k, v in self.given.items() if in_files.get(k) != v}

    def _parse_alone(self, words: list[str]) -> Namespace:
        """With no defaults, so that what is there was given."""
        errors = []
        for data in _UNNAMED:
            stand_ins: dict[str, Any] = {"data": data}
            if self.subclass_mode_model:
                stand_ins["model"] = "LinearRegression"
            first = f"--config={json.dumps(stand_ins)}"
            try:
                return self.parser.parse_args([first, *words], defaults=False)
            except ArgumentError as error:
                errors.append(error)
        # The telling error is from the class that knows the option, and refuses only its value.
        knowing = [error for error in errors if "is not accepted" not in str(error)]
        raise (knowing or errors)[0]

    def instantiate_classes(self) -> None:
        """All but the Trainer, which each command sets up for itself."""
        self.tree = self._config_tree()
        self.flags = flags_of(self.tree)
        try:
            self.config_init = self.parser.instantiate_classes(self.config)
        except (ValueError, TypeError) as error:
            raise InputError(brief(error)) from None
        self.datamodule = self.config_init.data
        self.model = self.config_init.model
        model, options = self.model, self.config_init
        epochs = options.trainer.max_epochs or 0
        model.optimizer = optimizer_of(options.optimizer) or model.optimizer
        scheduler = scheduler_of(options.lr_scheduler, model.optimizer, epochs)
        model.lr_scheduler = scheduler or model.lr_scheduler

    def _config_tree(self) -> dict[str, Any]:
        """The options, such that they start a new run from any folder."""
        dump = self.parser.dump(self.config, skip_none=False, skip_validation=True)
        tree: dict[str, Any] = yaml.safe_load(dump)
        del tree["run_dir"], tree["ckpt_path"]
        for name in OPTIMIZATION:  # the model takes these from the checkpoint by itself
            saved = None if self.checkpoint is None else self.checkpoint[KEY].get(name)
            if tree[name] is None and saved is not None and _is_torchs(saved):
                tree[name] = saved
            if tree[name] is None:
                del tree[name]
        arguments = tree["data"].get("init_args", {})
        is_ours = issubclass(pkgutil.resolve_name(tree["data"]["class_path"]), Table)
        for name in arguments:
            value = self.config[f"data.init_args.{name}"]
            if isinstance(value, list) and all(isinstance(each, str) for each in value):
                arguments[name] = list(value)  # the dump has read each name as YAML once more
            elif is_ours and isinstance(value, str):
                arguments[name] = from_anywhere(name, value)
        return tree


def _asks_for_help(word: str) -> bool:
    flag = word.partition("=")[0]
    return flag == "--help" or (flag.startswith("--") and flag.endswith(".help"))


def _named_flags(options: Namespace) -> Flags:
    """Without the stand-ins, and without what `null` has cleared."""
    flags = flags_of(options.as_dict())
    flags.pop("config", None)
    if "._Unnamed" in flags["data"]:
        del flags["data"]
    return {flag: value for flag, value in flags.items() if value not in (None, "")}


def _is_torchs(description: dict[str, Any]) -> bool:
    return description["class_path"].startswith("torch.optim.") and bool(description["init_args"])
