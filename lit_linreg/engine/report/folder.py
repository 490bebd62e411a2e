"""A run's folder: the names of its files, whether it is free to use, and its lock.

The folder may be local or a URL. A run that overwrites another is written into a subfolder, and
takes the place of the earlier run only in `finish_run`.
"""

import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from lit_linreg.engine.config import CONFIG_HEADER
from lit_linreg.engine.files import (
    is_file,
    list_folder,
    make_folder,
    read_bytes,
    remove_file,
    remove_folder,
    shell_word,
    write_text,
)
from lit_linreg.engine.locations import Location, store_errors
from lit_linreg.engine.report.swap import is_cut_short, roll_back, swap_in
from lit_linreg.errors import InputError

CHECKPOINT = "model.ckpt"
CONFIG = "config.yaml"
RESULTS = "results.json"
COEFFICIENTS_CSV = "coefficients.csv"
COEFFICIENTS_PARQUET = "coefficients.parquet"
EFFECTS = "effects.csv"
FIGURES = "figures"
EVENTS = "events.out.tfevents.*"
# Lightning's ModelCheckpoint writes to this subfolder, unless it is given another.
CHECKPOINTS = "checkpoints"
# A run that overwrites another is in this subfolder until it has succeeded.
REPLACEMENT = ".lit-linreg-new"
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
_EARLY_FILES = (CONFIG, LOCK, UNFINISHED, "hparams.yaml", EVENTS, _TEMPORARY)
_RUN_FILES = (*_EARLY_FILES, *_RESULT_FILES, CHECKPOINT)
# A run has these files only if it was given a ModelCheckpoint or a profiler.
_LIGHTNING_FILES = (f"{CHECKPOINTS}/*.ckpt", "fit-profile*.txt")


def is_run_file(path: Location) -> bool:
    """Return whether `path` leads into a run's folder, to the name of a file that runs write.

    The path may have `~`, `..` and links in it. If it is a link, both it and its target count.
    """
    path = path.expanduser()
    for file in (path.parent.resolve() / path.name, path.resolve()):
        # A figure is two levels down.
        for folder, depth in ((file.parent, 1), (file.parent.parent, 2)):
            has_run_name = _is_among("/".join(file.parts[-depth:]).lower(), _RUN_FILES)
            if has_run_name and (is_file(folder / CHECKPOINT) or is_file(folder / RESULTS)):
                return True
    return False


def is_replaced(file: Location, folder: Location) -> bool:
    """Return whether `file` has the place and the name of a file of the run in `folder`."""
    resolved = file.resolve()
    return resolved.parent == folder.resolve() and _is_among(resolved.name, _RUN_FILES)


def check_unused(folder: Location, flag: str, overwrite: bool = False) -> None:
    """Raise `InputError` unless a new run can use `folder` without destroying anything.

    The folder may be absent or empty, or hold only the leftovers of a run that stopped before its
    first checkpoint. With `overwrite` it may also hold a run. `flag` is how the message refers to
    the folder: "--run_dir" on the command line, and other words in Python.
    """
    resolved = folder.resolve()  # The path new/../old leads to old as soon as new is created.
    if _is_free(resolved):
        return
    used = f"{flag} {folder} is already used"
    option = "--overwrite" if flag.startswith("--") else "overwrite=True"
    if not _holds_run(resolved):
        raise InputError(
            f"{used}, and holds no run for {option} to replace. Choose another folder."
        )
    if overwrite:
        return
    advice = f"Choose another folder, or replace that run with {option}"
    if is_file(resolved / CHECKPOINT):
        advice += f", or resume it with --ckpt_path {shell_word(folder / CHECKPOINT)}"
    raise InputError(f"{used}. {advice}.")


def start_run(folder: Location, config: str, flag: str, overwrite: bool = False) -> Location:
    """Make a locked folder ready for a new run, and return the folder that the run must write to.

    That is `folder` itself or, if it holds a run to `overwrite`, a subfolder. It is cleared of
    leftovers, and gets config.yaml. Until `finish_run`, it is marked as unfinished. If the process
    is killed before it has saved a checkpoint, the mark tells the next run that it may delete what
    it finds.
    """
    # Another run may have taken the folder just before it was locked.
    check_unused(folder, flag, overwrite)
    if overwrite and not _is_free(folder):
        roll_back(folder)
        folder = folder / REPLACEMENT
        remove_folder(folder)
        make_folder(folder)
    _mark_unfinished(folder)
    for name in list_folder(folder):
        if name.endswith("/"):
            remove_folder(folder / name.removesuffix("/"))
        elif name not in (LOCK, UNFINISHED, CONFIG):
            remove_file(folder / name)
    write_text(folder / CONFIG, config)
    return folder


def finish_run(folder: Location, written: Location) -> None:
    """Mark the run as finished, so that no new run replaces it even if it has no checkpoint.

    `written` is the folder that `start_run` returned. If it is a subfolder, its files now replace
    those of the earlier run. Files that runs do not write stay where they are.
    """
    remove_file(written / UNFINISHED)
    if written == folder:
        return
    roll_back(folder)
    swap_in(folder, source=written, stale=_run_files_in(folder))
    with suppress(OSError):  # The run has succeeded, and the next one will clear what is left.
        remove_folder(written)


def next_version(parent: Location) -> Location:
    """Create and return the next folder `version_N` in `parent`. No two runs get the same one."""
    matches = (re.fullmatch(r"version_(\d+)/?", name) for name in list_folder(parent))
    version = max((int(match[1]) for match in matches if match), default=-1) + 1
    make_folder(parent)
    while True:
        folder = parent / f"version_{version}"
        try:
            _create_exclusively(folder)
        except FileExistsError:  # Another run has just taken this number.
            version += 1
        else:
            return folder


class FolderLock:
    """Creates a folder and keeps other runs out of it, until `release` or the end of a `with`.

    A local folder has a lock of the operating system, which is released if this process dies. The
    constructor raises `InputError` if another run holds it.

    A store has no such lock, and cannot tell a live run from a killed one. There, each run writes
    a random token into the lock's file, so the run that started last owns the folder. An earlier
    run finds that out by calling `check` before it writes.
    """

    def __init__(self, folder: Location) -> None:
        self._file = folder / LOCK
        self._token = secrets.token_hex(16)
        self._local_lock: FileLock | None = None
        make_folder(folder)
        if not isinstance(self._file, Path):
            write_text(self._file, self._token)
            return
        self._local_lock = FileLock(self._file)
        try:
            self._local_lock.acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"Another run is writing to {folder}. Choose another folder."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def check(self) -> None:
        """Raise `OSError` if a later run has taken the folder."""
        if not self._is_ours():
            raise OSError(
                f"Another run has started in {self._file.parent}, so this one stops. Give each "
                "run a folder of its own."
            )

    def release(self) -> None:
        """Let other runs use the folder."""
        # Windows cannot delete an open file, but `FileLock.release` does so there.
        with suppress(OSError):
            if self._is_ours():
                remove_file(self._file)
        if self._local_lock is not None:
            self._local_lock.release()

    def _is_ours(self) -> bool:
        if isinstance(self._file, Path):
            return True
        try:
            return read_bytes(self._file) == self._token.encode()
        except FileNotFoundError:  # The later run has ended already.
            return False


def _mark_unfinished(folder: Location) -> None:
    if isinstance(folder, Path):
        (folder / UNFINISHED).touch()  # `write_text` could leave a temporary file and no mark.
    else:
        write_text(folder / UNFINISHED, "")


def _create_exclusively(folder: Location) -> None:
    """Create a run's folder, or raise `FileExistsError` if another process has created it."""
    if isinstance(folder, Path):
        folder.mkdir()
        return
    # An object store has no folders, but it can refuse to write an object that exists.
    make_folder(folder)
    mark = folder / UNFINISHED
    with store_errors(folder, "write"):
        mark.fs.pipe_file(mark.path, b"", mode="create")


def _is_free(folder: Location) -> bool:
    """Return whether `folder` is absent, or a run that never got far wrote all that is in it."""
    names = [name for name in list_folder(folder) if name != LOCK]
    if not names:
        return not is_file(folder)
    is_unfinished = UNFINISHED in names
    is_ours = _has_our_config(folder) if CONFIG in names else is_unfinished
    has_link = isinstance(folder, Path) and any(
        (folder / name).is_symlink() for name in names if name != CONFIG
    )
    if not is_ours or has_link or CHECKPOINT in names:
        return False
    if is_unfinished and f"{FIGURES}/" in names:
        names.remove(f"{FIGURES}/")
        names += [f"{FIGURES}/{name}" for name in list_folder(folder / FIGURES)]
    files = _RUN_FILES if is_unfinished else _EARLY_FILES
    # The only other folder that a run makes is the temporary one in which it writes its results.
    return all(
        _is_among(name, [f"{_TEMPORARY}/"] if name.endswith("/") else files) for name in names
    )


def _holds_run(folder: Location) -> bool:
    """Return whether `folder` is a run's, with or without other files beside the run's own.

    One familiar name is not enough, because other programs also write model.ckpt or results.json,
    and users copy config.yaml into their projects.
    """
    names = set(list_folder(folder))
    if names >= {RESULTS, "model.json", "report.html"}:
        return True
    has_started = not names.isdisjoint({CHECKPOINT, RESULTS, UNFINISHED})
    return (has_started and _has_our_config(folder)) or is_cut_short(folder)


def _run_files_in(folder: Location) -> list[str]:
    """Return the relative paths of the files in `folder` that a run has written, less the lock."""
    names = list_folder(folder)
    for subfolder in (FIGURES, CHECKPOINTS):
        names += [f"{subfolder}/{name}" for name in list_folder(folder / subfolder)]
    patterns = (*_RUN_FILES, *_LIGHTNING_FILES)
    return [name for name in names if name != LOCK and _is_among(name, patterns)]


def _has_our_config(folder: Location) -> bool:
    config = folder / CONFIG
    return is_file(config) and read_bytes(config).startswith(CONFIG_HEADER.encode())


def _is_among(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
