"""CSV and its relatives, compressed or not."""

import codecs
import csv
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import fsspec

from lit_linreg.errors import InputError
from lit_linreg.tables.formats.grid import TOP_LINES, Line, Top, find_top, grid_part
from lit_linreg.tables.formats.part import Layout, Part

SEPARATORS = (",", ";", "\t", "|")
SPACES = " "  # any run of them
_SPELLED = {"tab": "\t", "\\t": "\t", "space": SPACES, "hash": "#", "tilde": "~"}


def delimited_part(path: Path, layout: Layout) -> Part:
    if layout.separator is not None:
        candidates = [_SPELLED.get(layout.separator, layout.separator)]
        if len(candidates[0]) != 1:
            raise InputError("--data.separator takes one character, 'tab' or 'space'.")
    else:
        candidates = [*SEPARATORS, SPACES]
    tops = {
        separator: find_top(islice(_lines(path, layout, separator, False), TOP_LINES), layout)
        for separator in candidates
    }
    separator = max(candidates, key=lambda each: _merit(tops[each], each))
    lines = partial(_lines, path, layout, separator, True)
    return grid_part(str(path), lines, tops[separator], layout, separator)


def _merit(top: Top | None, separator: str) -> tuple[float, ...]:
    """The right separator shows the expected names, and cuts the lines into equal numbers."""
    if top is None:
        return ()
    splits = len(top.names) > 1 and top.agreement > 0.5
    # Any title has spaces between its words, so they count only if the lines below agree.
    found = top.found if separator != SPACES or top.agreement > 0.5 else 0
    return (found > 0, splits, separator != SPACES, found, top.agreement, len(top.names))


def _lines(path: Path, layout: Layout, separator: str, strict: bool) -> Iterator[Line]:
    try:
        encoding = codecs.lookup(layout.encoding).name
    except LookupError:
        raise InputError(f"--data.encoding {layout.encoding} is not a known encoding.") from None
    opened = fsspec.core.OpenFile(
        fsspec.filesystem("file"),
        str(path),
        "rt",
        compression="infer",
        encoding="utf-8-sig" if encoding == "utf-8" else encoding,
        newline="",
    )
    line = 0
    try:
        with opened as text:
            source = map(str.strip, text) if separator == SPACES else text
            reader = csv.reader(source, delimiter=separator, skipinitialspace=True)
            for cells in reader:
                # Only a quote left open makes a row that spans lines and swallows other rows.
                if strict and reader.line_num > line + 1 and _swallowed(cells, separator):
                    raise csv.Error("a quote is not closed")
                yield line + 1, cells
                line = reader.line_num
    except UnicodeError:
        raise InputError(
            f"{path} is not {layout.encoding} text. Name its encoding with --data.encoding "
            "(Excel on Windows saves cp1252 or utf-16), or save it as UTF-8."
        ) from None
    except csv.Error as error:
        if strict:
            raise InputError(f"{path}, line {line + 1}: {error}. Check its quotes.") from None


def _swallowed(cells: list[str], separator: str) -> bool:
    """Whether the later lines of the last cell all look like whole rows."""
    later = [text for text in cells[-1].splitlines()[1:] if text.strip()]
    whole = all(text.count(separator) >= len(cells) - 1 for text in later)
    return whole and separator != SPACES and len(later) > 1 - cells[-1].endswith(("\n", "\r"))
