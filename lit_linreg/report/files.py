"""Writing a file so that it is whole or absent, and keeping users' text harmless in it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-]?[\d.,]*([eE][+-]?\d+)?\s*")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a sibling to write, which takes the place of `path` only if nothing goes wrong."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def spreadsheet_text(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running the cell as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
