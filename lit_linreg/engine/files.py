"""Writing a file so that it is whole or absent, and keeping users' text harmless in it."""

import errno
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lit_linreg.errors import printable

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")  # all but tabs and line ends
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-]?[\d.,]*([eE][+-]?\d+)?\s*")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a sibling to write, which takes the place of `path` only if nothing goes wrong."""
    # The name is this writer's own, so that two of them never mix.
    partial = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno in NO_ROOM or error.filename == str(partial):
            raise OSError(error.errno, os.strerror(error.errno or 0), str(path)) from None
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def spreadsheet_text(text: str) -> str:
    """Text that neither a spreadsheet nor a terminal will act on.

    A leading apostrophe stops a formula from running, and control characters are spelled out.
    """
    text = _CONTROL.sub(lambda found: printable(found[0]), text)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
