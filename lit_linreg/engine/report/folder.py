"""A run's folder: which may be used, and keeping it for one writer at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from lit_linreg.errors import InputError

CHECKPOINT = "model.ckpt"
CONFIG = "config.yaml"
CONFIG_HEADER = "# Written by lit-linreg. `lit-linreg fit --config` runs it again.\n"
LOCK = ".lock"
# What a run leaves if it stops before its first checkpoint, and then all that a run can hold.
_LEFTOVERS = (CONFIG, LOCK, "hparams.yaml", "events.out.tfevents.*", ".*.partial")
_RUN_FILES = (
    *_LEFTOVERS,
    *(CHECKPOINT, "results.json", "model.json", "report.html"),
    *("coefficients.csv", "influence.csv", "effects.csv"),
)


def is_run_file(path: Path) -> bool:
    in_run = any((path.parent / name).is_file() for name in (CHECKPOINT, "results.json"))
    return in_run and any(fnmatch(path.name.lower(), pattern) for pattern in _RUN_FILES)


def check_unused(folder: Path, flag: str) -> None:
    """It is new or empty, or has only what a run of ours left before it had anything to keep."""
    if not folder.exists():
        return
    if (folder / CHECKPOINT).is_file():
        raise InputError(
            f"{flag} {folder} is already used. Choose another, or resume that run with "
            f"--ckpt_path {folder / CHECKPOINT}."
        )
    if not folder.is_dir() or not _has_only_leftovers(folder):
        raise InputError(f"{flag} {folder} is already used. Choose another.")


def _has_only_leftovers(folder: Path) -> bool:
    names = {path.name for path in folder.iterdir()} - {LOCK}
    if not names:
        return True
    ours = CONFIG in names and (folder / CONFIG).read_bytes().startswith(CONFIG_HEADER.encode())
    return ours and all(any(fnmatch(name, each) for each in _LEFTOVERS) for name in names)


def clear_leftovers(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_file() and path.name not in (LOCK, CONFIG):
            path.unlink()


def next_version(series: Path) -> Path:
    """A new folder `version_N`, which no other run gets too."""
    versions = (re.fullmatch(r"version_(\d+)", path.name) for path in series.glob("*"))
    first = max((int(found[1]) for found in versions if found), default=-1) + 1
    series.mkdir(parents=True, exist_ok=True)
    for number in count(first):
        with suppress(FileExistsError):  # another run was quicker
            (folder := series / f"version_{number}").mkdir()
            break
    return folder


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it. The system lets go if this process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Choose another folder.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows keeps an open file, and deletes it on release
            (folder / LOCK).unlink()
        lock.release()
