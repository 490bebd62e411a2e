"""A run's folder: the names of its files, whether it is free to use, and its lock."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from filelock import FileLock, Timeout

from lit_linreg.engine.config import CONFIG_HEADER
from lit_linreg.errors import InputError

CHECKPOINT = "model.ckpt"
CONFIG = "config.yaml"
RESULTS = "results.json"
LOCK = ".lock"
# A run that stops before its first checkpoint leaves only these files, none of them worth keeping.
_LEFTOVERS = (CONFIG, LOCK, "hparams.yaml", "events.out.tfevents.*", ".*.partial")
_RUN_FILES = (
    *_LEFTOVERS,
    CHECKPOINT,
    RESULTS,
    "model.json",
    "report.html",
    "coefficients.csv",
    "influence.csv",
    "effects.csv",
)


def is_run_file(path: Path) -> bool:
    """Return whether `path` is in a run's folder and has the name of a file that runs write."""
    in_run = any((path.parent / name).is_file() for name in (CHECKPOINT, RESULTS))
    return in_run and any(fnmatch(path.name.lower(), pattern) for pattern in _RUN_FILES)


def check_unused(folder: Path, flag: str) -> None:
    """Raise `InputError` unless a new run can use `folder` without destroying anything.

    The folder may be absent or empty, or hold only the leftovers of a run that stopped before its
    first checkpoint. `flag` is how the message refers to the folder, such as "--run_dir".
    """
    if not folder.exists():
        return
    if (folder / CHECKPOINT).is_file():
        raise InputError(
            f"{flag} {folder} is already used. Choose another, or resume that run with "
            f"--ckpt_path {folder / CHECKPOINT}."
        )
    if not folder.is_dir() or not _has_only_leftovers(folder):
        raise InputError(f"{flag} {folder} is already used. Choose another.")


def clear_leftovers(folder: Path) -> None:
    """Delete every file in `folder` except the lock and config.yaml. Call `check_unused` first."""
    for path in folder.iterdir():
        if path.is_file() and path.name not in (LOCK, CONFIG):
            path.unlink()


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
    names = {path.name for path in folder.iterdir()} - {LOCK}
    if not names:
        return True
    is_run = CONFIG in names and (folder / CONFIG).read_bytes().startswith(CONFIG_HEADER.encode())
    return is_run and all(any(fnmatch(name, each) for each in _LEFTOVERS) for name in names)
