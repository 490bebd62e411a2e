"""What `validate`, `test` and `predict` share: loading a trained model, and checking the flags.

The flags must agree with what the fit decided, and `--output` must not overwrite an input, the
training data or one of a run's own files.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lightning import Callback, LightningDataModule, Trainer
from lightning.pytorch.accelerators import Accelerator

from lit_linreg.callbacks.run_folder import direct_profiler
from lit_linreg.cli.lightning_cli import OPTIMIZER_FLAGS, RegressionCLI
from lit_linreg.cli.trainer import TrainerOptions, build_trainer, supervise
from lit_linreg.data.table import Table
from lit_linreg.engine.config import Flags, is_npy
from lit_linreg.engine.files import is_file, is_same_file, list_folder
from lit_linreg.engine.locations import Location, is_url, locate
from lit_linreg.engine.report.folder import is_run_file
from lit_linreg.engine.tables.readers.header import name_key, name_list
from lit_linreg.engine.tables.readers.paths import find_files
from lit_linreg.engine.tables.roles import OPTIONS_SETTLED_BY_FIT
from lit_linreg.engine.tables.split import SplitName
from lit_linreg.errors import InputError, Note
from lit_linreg.training.overrides import overridden

# After the fit, no flag of these groups can change, and neither can these --data.* options.
_FIXED_GROUPS = ("model", "analytic")
_FIXED_DATA_OPTIONS = (*OPTIONS_SETTLED_BY_FIT, "folds")
# Each command's stage, as Lightning spells it in `val_dataloader` and `limit_val_batches`.
_STAGES = {"validate": "val", "test": "test", "predict": "predict"}
# The split whose table each command reads. Without --data.path, `predict` reads the training table.
_SPLITS: dict[str, SplitName] = {"validate": "val", "test": "test", "predict": "train"}


def load_trained_model(cli: RegressionCLI, output: Location | None) -> None:
    """Load the checkpoint into `cli.model`, and check the flags and the output file against it.

    If the user gave `--data.path`, this also tells the table to score all of its rows.
    """
    model = cli.model
    assert cli.checkpoint is not None
    model.on_load_checkpoint(cli.checkpoint)
    model.load_state_dict(cli.checkpoint["state_dict"])
    for flag in ("data.test_path", "data.val_path"):
        if cli.command == "predict" and flag in cli.typed:
            raise InputError(f"predict takes no --{flag}. Name the rows with --data.path.")
    _refuse_changed_fit_options(cli)
    if cli.command == "predict" and "data.where" in cli.typed:
        raise InputError("predict writes a prediction for every row, so it takes no --data.where.")
    # An explicit `--data.missing drop` or `error` overrides the means that the fit filled in.
    if cli.given.get("data.missing", "mean") != "mean":
        model.forget_fills()
    if isinstance(cli.datamodule, Table):
        _refuse_two_tables_to_score(cli)
        cli.datamodule.all_rows = _names_table_to_score(cli)
        _require_files(cli.datamodule, _SPLITS[cli.command])
    _require_dataloader(cli)
    if output is not None:
        _refuse_overwriting(output, cli)
    if cli.flags[_limit_flag(cli)] == 0:
        raise InputError(f"--{_limit_flag(cli)} 0 leaves {cli.command} nothing to do.")


def caveats(cli: RegressionCLI) -> list[Note]:
    """Return the notes to print with the result: the fit's warnings, and any limit on batches."""
    notes = cli.model.record.cautions()
    flag = _limit_flag(cli)
    limit = cli.flags[flag]
    if limit is not None:
        notes.append(
            Note("batches_limited", f"Rows may have been left out, because --{flag} is {limit}.")
        )
    return notes


@contextmanager
def inference_trainer(
    cli: RegressionCLI, options: TrainerOptions, accelerator: str | Accelerator, callback: Callback
) -> Iterator[Trainer]:
    """Yield a Trainer that runs `callback`, and has no logger unless the user asked for one."""
    logger = options.arguments.get("logger") or False
    trainer = build_trainer(options, accelerator=accelerator, logger=logger, callbacks=[callback])
    assert cli.checkpoint_path is not None
    direct_profiler(trainer, cli.checkpoint_path.parent)
    with supervise(trainer, options):
        yield trainer


def _names_table_to_score(cli: RegressionCLI) -> bool:
    """Return whether `--data.path` names the rows to use, and not the fit's training table.

    It names the training table if the command's own `--data.test_path` or `--data.val_path` is
    given beside it, as in a fit's config file.
    """
    flags = cli.typed if "data.path" in cli.typed else cli.given
    return "data.path" in flags and f"data.{_SPLITS[cli.command]}_path" not in flags


def _refuse_two_tables_to_score(cli: RegressionCLI) -> None:
    """Refuse a `--data.path` that `--data.test_path` or `--data.val_path` would leave unread.

    A fit's config file may have both, because its `data.path` only records the training table.
    """
    split_flag = f"data.{_SPLITS[cli.command]}_path"
    if not {"data.path", split_flag} <= cli.given.keys():
        return
    are_both_typed = {"data.path", split_flag} <= cli.spelled_out
    is_training_table = cli.flags["data.path"] == cli.saved.get("data.path")
    is_only_a_record = is_training_table and "data.path" not in cli.typed
    if are_both_typed or not (_names_table_to_score(cli) or is_only_a_record):
        raise InputError(
            f"{cli.command} scores one table, but it was given both --data.path and "
            f"--{split_flag}. Leave one of them out."
        )


def _limit_flag(cli: RegressionCLI) -> str:
    return f"trainer.limit_{_STAGES[cli.command]}_batches"


def _refuse_changed_fit_options(cli: RegressionCLI) -> None:
    """Refuse a flag that contradicts the fit. Repeating the fit's own value is allowed."""
    changed = [flag for flag in cli.typed if flag in OPTIMIZER_FLAGS]
    unread_tables = {"data.test_path", "data.val_path"} - {f"data.{_SPLITS[cli.command]}_path"}
    for flag in cli.given:
        # A config file may hold options that the checkpoint did not store.
        is_comparable = flag in cli.saved or flag in cli.typed
        is_fixed = _is_fixed_by_fit(flag) or flag in unread_tables
        if is_fixed and is_comparable and cli.flags.get(flag) != cli.saved.get(flag):
            changed.append(flag)
    if isinstance(cli.datamodule, Table) and _names_other_targets(cli):
        changed.append("data.target")
    if changed:
        raise InputError(f"--{changed[0]} was fixed by the fit, so {cli.command} cannot change it.")


def _is_fixed_by_fit(flag: str) -> bool:
    group, _, option = flag.partition(".")
    if group == "data":
        return option in _FIXED_DATA_OPTIONS
    return group in _FIXED_GROUPS and option != ""


def _names_other_targets(cli: RegressionCLI) -> bool:
    fitted = cli.model.input_schema().targets
    given = cli.given.get("data.target")
    if given is None or is_npy(given):
        return False
    return [name_key(name) for name in name_list(given, fitted)] != [
        name_key(name) for name in fitted
    ]


def _require_files(table: Table, split: SplitName) -> None:
    try:
        table.input_files(split)
    except InputError:
        if table.all_rows or split in table.given:  # The original message names the right flag.
            raise
        raise InputError(
            f"The training data {table.path} no longer exists. Name the table to use with "
            "--data.path."
        ) from None


def _require_dataloader(cli: RegressionCLI) -> None:
    hook = f"{_STAGES[cli.command]}_dataloader"
    if overridden(cli.datamodule, LightningDataModule, [hook]) is None:
        raise InputError(f"--data {cli.flags['data']} has no {hook}(), which {cli.command} needs.")


def _refuse_overwriting(output: Location, cli: RegressionCLI) -> None:
    resolved = output.resolve()  # The path new/../t.csv leads to t.csv as soon as new is created.
    is_folder = resolved.is_dir() if isinstance(resolved, Path) else bool(list_folder(resolved))
    if is_folder:
        raise InputError(f"--output {output} is a folder. Name a file.")
    if is_file(resolved):
        protected = {
            "an input": _input_files(cli),
            "the training data": _training_files(cli, output),
        }
        for what, files in protected.items():
            existing = [file for file in files if is_url(file) or file.exists()]
            if any(is_same_file(resolved, file) for file in existing):
                raise InputError(f"--output {output} would overwrite {what}. Choose another name.")
    if is_run_file(output):
        raise InputError(
            f"--output {output} would overwrite a run's own file. Choose another name."
        )


def _input_files(cli: RegressionCLI) -> list[Location]:
    files = [file.expanduser() for file in cli.config_files]
    if cli.checkpoint_path is not None:
        files.append(cli.checkpoint_path)
    if isinstance(cli.datamodule, Table):
        return files + cli.datamodule.input_files(_SPLITS[cli.command])
    return files + _files_in_data_flags(cli.flags)


def _training_files(cli: RegressionCLI, output: Location) -> list[Location]:
    """Return the files of the fit's data that `output` could be."""
    files = _files_in_data_flags(cli.saved)
    trained_on = cli.model.trained_on
    patterns = [
        table.get("source") for table in (trained_on, *trained_on.get("given", {}).values())
    ]
    if is_npy(cli.saved.get("data.target")):
        patterns.append(cli.saved["data.target"])
    for pattern in filter(None, patterns):
        if is_url(pattern) != is_url(output):  # A store that is out of reach must not stop us.
            continue
        with suppress(InputError):  # Data that no longer exists needs no protection.
            files += find_files(str(pattern))
    return files


def _files_in_data_flags(flags: Flags) -> list[Location]:
    """Return every file that a `--data.*` value names, since a user's DataModule may read it."""
    values = [value for flag, value in flags.items() if flag.startswith("data.")]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    texts = [os.path.expanduser(item) for item in items if isinstance(item, str)]  # noqa: PTH111
    # Unlike os.path.isfile, Path.is_file raises an error for text that is too long to be a path.
    files: list[Location] = [Path(text) for text in texts if os.path.isfile(text)]  # noqa: PTH113
    for url in filter(is_url, texts):
        with suppress(InputError):  # It may be the address of a database, and not of a file.
            files.append(locate(url))
    return files
