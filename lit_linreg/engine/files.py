"""Writing files safely: atomic replacement, errors of a full disk, and the CSV writer.

A `Location` may be a local path or a URL. The functions that look at a URL raise an error if its
store fails, whereas `UPath.is_file` and its like would answer that there is no such file.
"""

from __future__ import annotations

import csv
import errno
import os
import re
import secrets
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from lit_linreg.engine.locations import Location, store_errors
from lit_linreg.errors import InputError, printable

if TYPE_CHECKING:
    import pandas as pd
    from upath import UPath

# The error numbers of a full disk, an exhausted quota and a file over the size limit.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A DataFrame is converted to Python objects this many rows at a time, to bound the memory.
FRAME_BATCH_ROWS = 2**14

# Every control character except the tab and the line endings.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_FORMULA_START = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")
_NUMBER = re.compile(r"\s*[+-]?[\d.,]*([eE][+-]?\d+)?\s*")


# ---- Writing


def replacing(path: Location) -> AbstractContextManager[Path]:
    """Yield a local temporary path to write to, which replaces `path` if the block raises no error.

    The replacement is atomic, so nobody ever sees a half-written file. Missing folders are created.
    """
    return _renamed_to(path) if isinstance(path, Path) else _uploaded_to(path)


@contextmanager
def _renamed_to(path: Path) -> Iterator[Path]:
    """An `OSError` about the temporary file or a full disk is raised again with `path` in it."""
    temporary = path.with_name(temporary_name(path.name))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("r+b") as written:
            os.fsync(written.fileno())
        temporary.replace(path)
    except OSError as error:
        if error.errno in NO_ROOM or error.filename == str(temporary):
            raise OSError(error.errno, os.strerror(error.errno or 0), str(path)) from None
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def _uploaded_to(path: UPath) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="lit-linreg-") as folder:
        temporary = Path(folder, "upload")
        yield temporary
        with store_errors(path, "write"):
            _upload(temporary, path)


def _upload(file: Path, path: UPath) -> None:
    if _is_in_object_store(path):  # An object appears only once it is whole.
        path.fs.put_file(str(file), path.path)
        return
    make_folder(path.parent)
    temporary = path.with_name(temporary_name(path.name))
    try:
        path.fs.put_file(str(file), temporary.path)
        path.fs.mv(temporary.path, path.path)
    finally:
        with suppress(OSError):
            remove_file(temporary)


def _is_in_object_store(path: UPath) -> bool:
    from upath.implementations.cloud import CloudPath

    return isinstance(path, CloudPath)


def temporary_name(name: str) -> str:
    """Return a hidden name, whose random part keeps two processes from sharing a temporary file."""
    return f".{name[:100]}.{secrets.token_hex(4)}.partial"


def write_text(path: Location, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8 and without translating its line endings."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def copy_file(source: Location, target: Location) -> None:
    """Copy a file atomically. Either end may be a URL."""
    with (
        replacing(target) as temporary,
        temporary.open("wb") as copy,
        store_errors(source),
        source.open("rb") as original,
    ):
        shutil.copyfileobj(original, copy)


def make_folder(folder: Location) -> None:
    """Create a folder and its parents, if they are missing.

    An object store has no folders, and nothing is done there. fsspec would create the bucket.
    """
    if isinstance(folder, Path) or not _is_in_object_store(folder):
        with store_errors(folder, "write"):
            folder.mkdir(parents=True, exist_ok=True)


def remove_file(path: Location) -> None:
    """Delete a file, if it exists."""
    with suppress(FileNotFoundError), store_errors(path, "delete"):
        if isinstance(path, Path):
            path.unlink()
        else:
            path.fs.rm_file(path.path)


def remove_folder(folder: Location) -> None:
    """Delete a folder with all that it holds, if it exists."""
    if isinstance(folder, Path):
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)
        return
    for name in list_folder(folder):
        if name.endswith("/"):
            remove_folder(folder / name.removesuffix("/"))
        else:
            remove_file(folder / name)
    if not _is_in_object_store(folder):
        with suppress(FileNotFoundError), store_errors(folder, "delete"):
            folder.fs.rmdir(folder.path)


# ---- Looking and reading


def list_folder(folder: Location) -> list[str]:
    """Return the sorted names in a folder, where a slash ends the name of each folder.

    The list is empty if `folder` does not exist, or is a file.
    """
    with suppress(FileNotFoundError, NotADirectoryError), store_errors(folder, "list"):
        if isinstance(folder, Path):
            return sorted(path.name + "/" * path.is_dir() for path in folder.iterdir())
        return sorted(
            entry["name"].rstrip("/").rpartition("/")[2] + "/" * (entry["type"] == "directory")
            for entry in folder.fs.ls(folder.path, detail=True)
            # A store lists a file as its own content, and may have an object that marks a folder.
            if entry["name"].strip("/") != folder.path.strip("/")
        )
    return []


def files_under(folder: Location) -> Iterator[str]:
    """Yield the relative path of each file in a folder and its subfolders, such as "a/b.png"."""
    for name in list_folder(folder):
        if name.endswith("/"):
            yield from (name + inner for inner in files_under(folder / name.removesuffix("/")))
        else:
            yield name


def is_file(path: Location) -> bool:
    """Return whether `path` is a file."""
    if isinstance(path, Path):
        return path.is_file()
    with suppress(FileNotFoundError), store_errors(path):
        return bool(path.fs.info(path.path)["type"] == "file")
    return False


def is_same_file(first: Location, second: Location) -> bool:
    """Return whether two paths that exist are one file or folder, however each is spelled."""
    if isinstance(first, Path) and isinstance(second, Path):
        return first.samefile(second)
    if isinstance(first, Path) or isinstance(second, Path):
        return False
    # One file system may have several protocols, such as s3 and s3a.
    return type(first.fs) is type(second.fs) and first.resolve().path == second.resolve().path


def read_bytes(path: Location) -> bytes:
    """Return the content of a file."""
    with store_errors(path):
        return path.read_bytes()


# ---- Messages


def shell_word(path: Location) -> str:
    """Return `path` with the quotes, if any, that it needs in a command for the user to copy."""
    return subprocess.list2cmdline([str(path)]) if os.name == "nt" else shlex.quote(str(path))


@contextmanager
def room_in(folder: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into an `InputError` that blames the cache `folder`."""
    try:
        yield
    except OSError as error:
        cause = "The disk is full" if error.errno in NO_ROOM else "Cannot write"
        raise InputError(
            f"{cause} at {folder}, where a large table is cached ({error.strerror}). "
            "Free some space, or choose another folder with --data.cache_dir."
        ) from None


# ---- CSV


class CsvWriter:
    """Writes rows as CSV, with every text cell escaped by `spreadsheet_text`.

    A float is written with the fewest digits that read back exactly, and None as an empty cell.

    Args:
        file: An open text stream that does not translate line endings (`newline=""`).
        delimiter: The character between cells.
        line_end: The end of each row. The default is that of RFC 4180.
    """

    def __init__(self, file: IO[str], delimiter: str = ",", line_end: str = "\r\n") -> None:
        self._writer = csv.writer(file, delimiter=delimiter, lineterminator=line_end)

    def write_rows(self, rows: Iterable[Iterable[object]]) -> None:
        """Write each of `rows` as a line. A header is a row like any other."""
        self._writer.writerows(map(_escaped, rows))

    def write_columns(self, columns: Iterable[Iterable[object]]) -> None:
        """Write the rows of a table that is given as columns of equal length."""
        self._writer.writerows(zip(*map(_escaped, columns), strict=True))

    def write_frame(self, frame: pd.DataFrame, header: bool = True) -> None:
        """Write a DataFrame without its index. NaN is written as an empty cell."""
        if header:
            self.write_rows([frame.columns])
        for start in range(0, len(frame), FRAME_BATCH_ROWS):
            batch = frame.iloc[start : start + FRAME_BATCH_ROWS]
            cells = batch.astype(object).where(batch.notna(), None)
            self.write_columns(column.tolist() for _, column in cells.items())


def _escaped(cells: Iterable[object]) -> list[object]:
    return [spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in cells]


def spreadsheet_text(text: str) -> str:
    """Return `text` escaped so that neither a spreadsheet nor a terminal will execute it.

    Text that could start a formula, and is not a number such as -1, gets a leading apostrophe,
    which prevents CSV injection. Such text gets one more if it has leading apostrophes already, so
    that `=a` and `'=a` stay different. Control characters other than tabs and line endings are
    replaced with their backslash escapes.
    """
    text = _CONTROL.sub(lambda found: printable(found[0]), text)
    is_formula = _FORMULA_START.match(text) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
