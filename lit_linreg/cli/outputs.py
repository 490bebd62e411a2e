"""No output takes the place of an input, of the training data, or of a run's own files."""

import os
from contextlib import suppress
from pathlib import Path

from lit_linreg.cli.parser import Cli
from lit_linreg.data.table import Table
from lit_linreg.errors import InputError
from lit_linreg.report.folder import is_run_file
from lit_linreg.tables.formats.files import find_files
from lit_linreg.training.config import is_npy


def check_output(output: Path, cli: Cli) -> None:
    if output.is_dir():
        raise InputError(f"--output {output} is a folder. Name a file.")
    protected = {"an input": _inputs(cli), "the training data": _training_files(cli)}
    for what, files in protected.items():
        if output.exists() and any(file.exists() and output.samefile(file) for file in files):
            raise InputError(f"--output {output} would overwrite {what}. Choose another name.")
    if is_run_file(output) or is_run_file(output.resolve()):
        raise InputError(
            f"--output {output} would overwrite a run's own file. Choose another name."
        )


def _inputs(cli: Cli) -> list[Path]:
    files = list(cli.config_files)
    if cli.checkpoint_path is not None:
        files.append(cli.checkpoint_path)
    if isinstance(cli.datamodule, Table):
        return files + cli.datamodule.input_files()
    return files + _named_files(cli.flags)


def _training_files(cli: Cli) -> list[Path]:
    files = _named_files(cli.saved)
    target = cli.saved.get("data.target")
    for pattern in (cli.model.trained_on.get("source"), target if is_npy(target) else None):
        with suppress(InputError):  # it is gone
            files += find_files(str(pattern)) if pattern else []
    return files


def _named_files(flags: dict[str, object]) -> list[Path]:
    """Somebody else's DataModule may read any file that its options name."""
    texts = [
        value
        for flag, value in flags.items()
        if flag.startswith("data.") and isinstance(value, str)
    ]
    return [Path(text) for text in texts if os.path.isfile(text)]  # noqa: PTH113  Path raises on long text
