"""Writing files safely: atomic replacement, errors of a full disk, and the CSV writer."""

from __future__ import annotations

import csv
import errno
import os
import re
import secrets
import shlex
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from lit_linreg.errors import InputError, printable

if TYPE_CHECKING:
    import pandas as pd

# The error numbers of a full disk, an exhausted quota and a file over the size limit.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A DataFrame is converted to Python objects this many rows at a time, to bound the memory.
FRAME_BATCH_ROWS = 2**14

# Every control character except the tab and the line endings.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_FORMULA_START = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")
_NUMBER = re.compile(r"\s*[+-]?[\d.,]*([eE][+-]?\d+)?\s*")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and move it to `path` if the block raises no error.

    The move is atomic, so nobody ever sees a half-written file. Missing folders are created. An
    `OSError` about the temporary file or about a full disk is raised again with `path` in it.
    """
    # The random part keeps two processes that write the same path from sharing a temporary file.
    temporary = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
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


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8 and without translating its line endings."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def shell_word(path: Path) -> str:
    """Return `path` with the quotes, if any, that it needs in a command for the user to copy."""
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(str(path))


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
