"""fit: the callbacks of a run, and its folder."""

import re
from pathlib import Path
from typing import Any

from lightning import Callback
from lightning.pytorch.loggers.logger import DummyLogger

from lit_linreg.callbacks.moving_line import MovingLine
from lit_linreg.callbacks.printing import EpochBar, PrintSummary
from lit_linreg.callbacks.report import Report
from lit_linreg.callbacks.run_folder import RunFolder
from lit_linreg.callbacks.save_model import SaveModel
from lit_linreg.cli.launch import check_world, launched, ranks_ended
from lit_linreg.cli.parser import OPTIMIZATION, Cli
from lit_linreg.cli.saved_options import kept_options
from lit_linreg.cli.trainer import make_trainer, trainer_config, wants_our_bars
from lit_linreg.engine import progress
from lit_linreg.errors import InputError
from lit_linreg.model import LinearRegression
from lit_linreg.training.config import config_text
from lit_linreg.training.options import overridden
from lit_linreg.training.resume import class_name


def fit(cli: Cli) -> None:
    _refuse_what_would_be_ignored(cli)
    config = trainer_config("fit", cli.config_init.trainer.as_dict(), cli.typed)
    analytic = cli.config_init.analytic
    callbacks: list[Callback] = [analytic, EpochBar()]
    folder = None
    if config["fast_dev_run"]:  # a trial, which writes nothing
        config["logger"] = False
    else:
        folder = _run_folder(cli, root=config["default_root_dir"] or "runs")
        callbacks += [folder, Report(), MovingLine()]
        if config["enable_checkpointing"] is not False:
            callbacks.append(SaveModel(kept_options(cli.flags)))
        _set_up_logging(cli, config)
    callbacks.append(PrintSummary(folder))

    trainer, notes = make_trainer("fit", config, cli.given, callbacks)
    analytic.add_notes(notes)
    check_world(trainer)
    if folder is not None and launched() is None and trainer.is_global_zero:
        folder.check()  # before the data is read, where no other rank is waiting yet
    with progress.shown(wants_our_bars(config) and trainer.is_global_zero), ranks_ended(trainer):
        trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=cli.checkpoint_path)


def _refuse_what_would_be_ignored(cli: Cli) -> None:
    seed = cli.config.seed_everything
    if cli.saved.get("seed_everything", seed) != seed:
        raise InputError("--seed_everything cannot change on resume: the weights are drawn.")
    own = overridden(cli.model, LinearRegression, ["configure_optimizers"])
    for name in OPTIMIZATION:
        if name in cli.given and own is not None:
            raise InputError(f"--{name} cannot be honoured, as {own} makes its own.")


def _run_folder(cli: Cli, root: str | Path) -> RunFolder:
    """`--run_dir`, or else the next version in a folder named after the data."""
    data = cli.flags.get("data.path") or class_name(cli.flags["data"]).lower()
    name = re.sub(r"[^\w.-]+", "_", Path(str(data)).name.split(".")[0]).strip("_-")
    path = cli.config.run_dir or Path(root) / (name or "table")
    return RunFolder(
        path=Path(path).expanduser(),
        numbered=not cli.config.run_dir,
        resumed=cli.checkpoint_path,
        config=config_text(cli.tree),
    )


def _set_up_logging(cli: Cli, config: dict[str, Any]) -> None:
    if config["logger"] in (None, True):
        config["logger"] = DummyLogger()  # until there is a folder for TensorBoard
    # A log makes the host wait for the device, so we log by epoch. Others' code may log by step.
    only_ours = not config["callbacks"] and type(cli.model) is LinearRegression
    if config["log_every_n_steps"] is None and only_ours:
        config["log_every_n_steps"] = 0
