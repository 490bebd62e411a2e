"""A run's folder: the names of its files, whether it is free to use, and its lock."""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from filelock import FileLock, Timeout

from lit_linreg.engine.config import CONFIG_HEADER
from lit_linreg.engine.files import shell_word, write_text
from lit_linreg.errors import InputError

CHECKPOINT = "model.ckpt"
CONFIG = "config.yaml"
RESULTS = "results.json"
COEFFICIENTS_CSV = "coefficients.csv"
COEFFICIENTS_PARQUET = "coefficients.parquet"
EFFECTS = "effects.csv"
FIGURES = "figures"
LOCK = ".lock"
# A new run creates this empty file first, and deletes it once all its other files are in place.
UNFINISHED = ".lit-linreg-unfinished"

# These are the names of the figures that `draw_figures` can draw.
FIGURE_NAMES = (
    "coefficients",
    "fit",
    "gap",
    "influence",
    "lasso_path",
    "loss_contours",
    "predicted_vs_actual",
    "predictions",
    "qq",
    "residuals",
    "ridge_path",
)
# Only some fits write these files.
OPTIONAL_FILES = (
    COEFFICIENTS_CSV,
    COEFFICIENTS_PARQUET,
    EFFECTS,
    "influence.csv",
    *(f"{FIGURES}/{name}.png" for name in FIGURE_NAMES),
)
_RESULT_FILES = (RESULTS, "model.json", "report.html", *OPTIONAL_FILES)
_TEMPORARY = ".*.partial"
# A run writes these files before it has results, and none of them is worth keeping by itself.
_EARLY_FILES = (CONFIG, LOCK, UNFINISHED, "hparams.yaml", "events.out.tfevents.*", _TEMPORARY)
_RUN_FILES = (*_EARLY_FILES, *_RESULT_FILES, CHECKPOINT)


def is_run_file(path: Path) -> bool:
    """Return whether `path` leads into a run's folder, to the name of a file that runs write.

    The path may have `~`, `..` and links in it. If it is a link, both it and its target count.
    """
    path = path.expanduser()
    return any(
        _is_among(file.relative_to(folder).as_posix().lower(), _RUN_FILES)
        for file in (path.parent.resolve() / path.name, path.resolve())
        for folder in file.parents[:2]  # A figure is two levels down.
        if (folder / CHECKPOINT).is_file() or (folder / RESULTS).is_file()
    )


def check_unused(folder: Path, flag: str) -> None:
    """Raise `InputError` unless a new run can use `folder` without destroying anything.

    The folder may be absent or empty, or hold only the leftovers of a run that stopped before its
    first checkpoint. `flag` is how the message refers to the folder, such as "--run_dir".
    """
    resolved = folder.resolve()  # The path new/../old leads to old as soon as new is created.
    if not resolved.exists():
        return
    if (resolved / CHECKPOINT).is_file():
        raise InputError(
            f"{flag} {folder} is already used. Choose another, or resume that run with "
            f"--ckpt_path {shell_word(folder / CHECKPOINT)}."
        )
    if not resolved.is_dir() or not _has_only_leftovers(resolved):
        raise InputError(f"{flag} {folder} is already used. Choose another.")


def start_run(folder: Path, config: str, flag: str) -> None:
    """Make a `locked` folder ready for a new run: clear it of leftovers, and write config.yaml.

    Until `finish_run`, the folder is marked as unfinished. If the process is killed before it has
    saved a checkpoint, the mark tells the next run that it may delete what it finds.
    """
    check_unused(folder, flag)  # Another run may have taken the folder just before it was locked.
    (folder / UNFINISHED).touch()
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name not in (LOCK, UNFINISHED, CONFIG):
            path.unlink()
    write_text(folder / CONFIG, config)


def finish_run(folder: Path) -> None:
    """Mark the run as finished, so that no new run replaces it even if it has no checkpoint."""
    (folder / UNFINISHED).unlink(missing_ok=True)


def next_version(parent: Path) -> Path:
    """Create and return the next folder `version_N` in `parent`. No two runs get the same one."""
    matches = (re.fullmatch(r"version_(\d+)", path.name) for path in parent.glob("*"))
    version = max((int(match[1]) for match in matches if match), default=-1) + 1
    parent.mkdir(parents=True, exist_ok=True)
    while True:
        folder = parent / f"version_{version}"
        try:
            folder.mkdir()
        except FileExistsError:  # Another run has just taken this number.
            version += 1
        else:
            return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create `folder` and lock it against other runs, or raise `InputError` if one has locked it.

    The operating system releases the lock if this process dies.
    """
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Choose another folder.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file, but `release` does so there.
            (folder / LOCK).unlink()
        lock.release()


def _has_only_leftovers(folder: Path) -> bool:
    """Return whether a run that never finished wrote everything that is in `folder`."""
    entries = [path for path in folder.iterdir() if path.name != LOCK]
    if not entries:
        return True
    is_unfinished = folder / UNFINISHED in entries
    config = folder / CONFIG
    is_ours = _has_our_header(config) if config in entries else is_unfinished
    if not is_ours or any(path.is_symlink() and path != config for path in entries):
        return False
    if is_unfinished and (folder / FIGURES).is_dir():
        entries.remove(folder / FIGURES)
        entries += (folder / FIGURES).iterdir()
    expected = _RUN_FILES if is_unfinished else _EARLY_FILES
    # The only other folder that a run makes is the temporary one in which it writes its results.
    return all(
        _is_among(path.relative_to(folder).as_posix(), [_TEMPORARY] if path.is_dir() else expected)
        for path in entries
    )


def _has_our_header(config: Path) -> bool:
    return config.is_file() and config.read_bytes().startswith(CONFIG_HEADER.encode())


def _is_among(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
