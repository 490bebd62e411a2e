"""Replacing several files of a folder together, so that a failure loses none of the earlier ones.

No file system can replace many files in one step. So the earlier files are first copied to a
backup folder, and a journal is written beside them. The swap is complete when the journal has been
deleted. Whoever finds a journal undoes the swap, as a database rolls back a transaction.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from lit_linreg.engine.files import (
    copy_file,
    files_under,
    is_file,
    list_folder,
    make_folder,
    read_bytes,
    remove_file,
    remove_folder,
    write_text,
)
from lit_linreg.engine.locations import Location

BACKUP = ".lit-linreg-earlier"
# This file in the backup folder lists the new files, one to a line.
JOURNAL = ".journal"
# Readers take these files for a sign of a whole run, so they are the first to go and last to come.
_LAST_FILES = ("model.ckpt", "results.json")


@contextmanager
def staging_folder(folder: Location) -> Iterator[Path]:
    """Yield a local temporary folder for files that are to be swapped into `folder`.

    It is inside `folder` if that is local, because a file can be renamed only within one disk.
    """
    parent = folder if isinstance(folder, Path) else None
    with tempfile.TemporaryDirectory(dir=parent, prefix=".", suffix=".partial") as name:
        yield Path(name)


def swap_in(folder: Location, source: Location, stale: Iterable[str]) -> None:
    """Put all the files of `source` into `folder`, and delete its `stale` files, or do neither.

    Args:
        folder: The folder to change. Call `roll_back` on it before you decide what is stale.
        source: The folder of new files, which the caller deletes afterwards.
        stale: Relative paths, such as "figures/gap.png". They need not exist.
    """
    new = _in_order(files_under(source))
    earlier = _in_order(_existing(folder, [*stale, *new]))
    if not earlier:
        _put_files(new, source=source, folder=folder)
        return
    backup = folder / BACKUP
    try:
        for name in earlier:
            copy_file(folder / name, backup / name)
        write_text(backup / JOURNAL, "\n".join(new))
        for name in reversed(earlier):
            remove_file(folder / name)
        _put_files(new, source=source, folder=folder)
        remove_file(backup / JOURNAL)
    except BaseException as error:
        _roll_back_after(error, folder)
        raise
    with suppress(OSError):  # The swap has succeeded, and the next one will clear what is left.
        remove_folder(backup)


def roll_back(folder: Location) -> None:
    """Put back the earlier files, if a swap in `folder` was cut short, and delete its backup."""
    backup = folder / BACKUP
    saved = set(files_under(backup))
    if JOURNAL in saved:
        new = set(read_bytes(backup / JOURNAL).decode().split("\n"))
        for name in reversed(_in_order(new.intersection(files_under(folder)))):
            remove_file(folder / name)
        for name in _in_order(saved - {JOURNAL}):
            copy_file(backup / name, folder / name)
        remove_file(backup / JOURNAL)
    remove_folder(backup)


def is_cut_short(folder: Location) -> bool:
    """Return whether a swap in `folder` has begun, and has been neither completed nor undone."""
    return is_file(folder / BACKUP / JOURNAL)


def _roll_back_after(error: BaseException, folder: Location) -> None:
    """Undo the swap that `error` has stopped, or raise an error that says where its backup is."""
    try:
        roll_back(folder)
    except OSError:
        cause = str(error).rstrip(".") or "Interrupted"
        raise OSError(
            f"{cause}. Any file of the earlier run that is missing from {folder} is in "
            f"{folder / BACKUP}. The next run into that folder restores it."
        ) from None


def _put_files(names: Sequence[str], source: Location, folder: Location) -> None:
    for name in names:
        file = source / name
        target = folder / name
        if isinstance(file, Path) and isinstance(target, Path):
            make_folder(target.parent)
            file.replace(target)
        else:
            copy_file(file, target)


def _existing(folder: Location, names: Sequence[str]) -> set[str]:
    """Return those of the relative paths that are files in `folder`, by listing their parents."""
    found = set()
    for parent in {PurePosixPath(name).parent for name in names}:
        entries = list_folder(folder.joinpath(*parent.parts))
        found |= {str(parent / entry) for entry in entries if not entry.endswith("/")}
    return found.intersection(names)


def _in_order(names: Iterable[str]) -> list[str]:
    """Return the paths in the order in which their files should arrive."""
    return sorted(names, key=lambda name: (name in _LAST_FILES, name))
