"""`lit-linreg fit`: train a model, compare it with the analytic solution, and save the run."""

import re
from collections.abc import Sequence
from pathlib import Path

from lightning import Callback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger

from lit_linreg.callbacks.moving_line import MovingLine
from lit_linreg.callbacks.printing import EpochBar, PrintSummary
from lit_linreg.callbacks.report import Report
from lit_linreg.callbacks.run_folder import RunFolder
from lit_linreg.callbacks.save_model import SaveModel
from lit_linreg.cli.launch import check_world_size, detect_launch
from lit_linreg.cli.lightning_cli import OPTIMIZER_FLAGS, RegressionCLI, allow_local_imports
from lit_linreg.cli.saved_options import options_to_save
from lit_linreg.cli.trainer import TrainerOptions, build_trainer, supervise
from lit_linreg.data.table import Table
from lit_linreg.engine.config import TABLE_OPTIONS, config_text
from lit_linreg.engine.locations import Location, locate
from lit_linreg.errors import InputError
from lit_linreg.model import LinearRegression
from lit_linreg.training.overrides import overridden
from lit_linreg.training.quiet import quiet
from lit_linreg.training.user_optimizer import class_name


@quiet()
@allow_local_imports()
def fit(args: Sequence[str]) -> None:
    """Run `lit-linreg fit`. `args` are the words after `fit`, such as `["--data", "Boston"]`."""
    # 1. LightningCLI turns --model.* into the LightningModule, --data.* into the DataModule, and
    #    --analytic.* into the callback that solves the same problem exactly.
    cli = RegressionCLI("fit", args)
    model = cli.model
    datamodule = cli.datamodule
    analytic_solution = cli.analytic_solution
    _refuse_ignored_flags(cli)
    options = TrainerOptions.from_cli(cli)

    # 2. Callbacks do everything except train. Lightning calls them in this order, except that it
    #    moves checkpoint callbacks, such as `SaveModel`, to the end.
    callbacks: list[Callback] = [analytic_solution, EpochBar()]
    run_folder = None
    logger: Logger | bool = False
    if not options["fast_dev_run"]:  # Lightning's trial run writes nothing.
        run_folder = _run_folder(cli, options)
        callbacks += [run_folder, Report(), MovingLine()]
        if options["enable_checkpointing"] is not False:
            callbacks.append(SaveModel(options_to_save(cli.flags)))
        # TensorBoard logs into the run's folder, which is made only after the data has been read,
        # so that bad input leaves no folder behind. At that point `run_folder` replaces this
        # placeholder with `FolderLogger(folder)`.
        logger = DummyLogger() if options.uses_default_logger else options["logger"]
        if not _may_log_by_step(model, options):
            options.arguments["log_every_n_steps"] = 0  # Each log makes the host wait for the GPU.
    callbacks.append(PrintSummary(run_folder))

    # 3. The Trainer. Its accelerator is "auto" by default: a usable CUDA GPU, or else the CPU.
    accelerator, device_notes = options.choose_accelerator()
    analytic_solution.add_notes(device_notes)
    trainer = build_trainer(options, accelerator=accelerator, logger=logger, callbacks=callbacks)
    check_world_size(trainer)
    if run_folder is not None and detect_launch() is None and trainer.is_global_zero:
        run_folder.check()  # No other rank is waiting yet, so an occupied folder is refused early.

    # 4. Train, or resume training if --ckpt_path was given.
    resumed = None if cli.checkpoint_path is None else str(cli.checkpoint_path.absolute())
    with supervise(trainer, options):
        trainer.fit(model, datamodule=datamodule, ckpt_path=resumed, weights_only=True)


def _run_folder(cli: RegressionCLI, options: TrainerOptions) -> RunFolder:
    """Return the callback that creates `--run_dir`, or by default runs/<data name>/version_N."""
    if cli.config.run_dir:
        path = locate(cli.config.run_dir, "--run_dir")
    else:
        root = locate(options["default_root_dir"] or "runs", "--trainer.default_root_dir")
        path = root / _data_name(cli)
    return RunFolder(
        path=path.expanduser(),
        numbered=not cli.config.run_dir,
        resumed=cli.checkpoint_path,
        config=config_text(cli.config_tree),
        overwrite=cli.config.overwrite,
        inputs=_data_paths(cli),
        adds_logger=options.uses_default_logger,
    )


def _data_paths(cli: RegressionCLI) -> list[Location]:
    """Return the paths that the flags give for the training, validation and test tables."""
    if not isinstance(cli.datamodule, Table):
        return []
    paths = (cli.flags.get(f"data.{name}") for name in TABLE_OPTIONS)
    return [locate(path) for path in paths if isinstance(path, str)]


def _data_name(cli: RegressionCLI) -> str:
    """Return a folder name made from the table's file name, or from the DataModule's class."""
    data = cli.flags.get("data.path") or class_name(cli.flags["data"]).lower()
    stem = Path(str(data)).name.split(".")[0]
    return re.sub(r"[^\w.-]+", "_", stem).strip("_-") or "table"


def _may_log_by_step(model: LinearRegression, options: TrainerOptions) -> bool:
    """Return whether the user may want values logged by step.

    That is so with `--trainer.log_every_n_steps`, or with a user's own callback or model class.
    """
    runs_user_code = bool(options["callbacks"]) or type(model) is not LinearRegression
    return runs_user_code or options["log_every_n_steps"] is not None


def _refuse_ignored_flags(cli: RegressionCLI) -> None:
    """Refuse the flags that could have no effect on this fit."""
    if cli.config.overwrite and not cli.config.run_dir:
        raise InputError("--overwrite needs --run_dir, to name the run that it replaces.")
    seed = cli.config.seed_everything
    if cli.saved.get("seed_everything", seed) != seed:
        raise InputError(
            "--seed_everything cannot change on resume, because the initial weights were already "
            "drawn."
        )
    override = overridden(cli.model, LinearRegression, ["configure_optimizers"])
    for flag in OPTIMIZER_FLAGS:
        if flag in cli.given and override is not None:
            raise InputError(
                f"--{flag} would have no effect, because {override} makes its own optimizer and "
                "scheduler."
            )
