"""CSV and its relatives, read a block of lines at a time.

Splitting delimited text into cells: by Arrow where each line is one row, else by `csv`.
"""

import codecs
import csv
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lit_linreg.engine.linalg.threads import map_ahead
from lit_linreg.engine.tables.readers.chunk import Chunk, Header, Layout, Part
from lit_linreg.engine.tables.readers.header import (
    COMMENT,
    SPACES,
    TOP_LINES,
    Body,
    HeaderGuess,
    Line,
    checked_top,
    find_top,
    top_notes,
)
from lit_linreg.engine.tables.readers.paths import File
from lit_linreg.errors import InputError

LONGEST_ROW = 2**26  # characters. Past this, a quote is taken to have been left open


@dataclass(frozen=True)
class Dialect:
    separator: str
    escape: str | None

    def split_lines(self, texts: list[str], number: int) -> tuple[list[Line], Line | None]:
        """The rows in these lines, which start at line `number`, and a last one left open."""
        csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_ROW))
        fed = [*texts, "\n"]  # only a row whose quote is open reads on into this last line
        if self.separator == SPACES:
            fed = [text.replace("\t", " ").strip() + "\n" for text in fed]
        rows: list[Line] = []
        start = 0
        while start < len(texts):
            stop = start + 1 if COMMENT.match(texts[start]) else len(fed)
            reader = csv.reader(
                map(fed.__getitem__, range(start, stop)),
                delimiter=self.separator,
                escapechar=self.escape,
                skipinitialspace=True,
            )
            cells = next(reader)
            end = start + reader.line_num
            row = Line(number + start, cells, texts[start:end])
            if end > len(texts):
                return rows, row
            rows.append(row)
            start = end
        return rows, None

    def split_regular(self, block: bytes, width: int, named: int) -> list[pa.Array] | None:
        """The columns, if every line is a row of `width` cells, empty after the first `named`."""
        quoted = b'"' in block or self.escape is not None
        if not f"{self.separator}{self.escape}".isascii():
            return None
        if quoted and (self.separator == SPACES or self._has_spaced_quote(block)):
            return None
        if self.separator == SPACES:
            block = b"\n".join([b" ".join(line.split()) for line in block.splitlines()]) + b"\n"
        columns = self._read(block, width)
        if columns is None or (quoted and _spans_lines(block, columns)):
            return None
        if b" " in block and self.separator != SPACES:
            columns = [pc.ascii_ltrim(column, " ") for column in columns]
        if self.separator == SPACES and pc.equal(columns[0], "#").true_count:
            return None
        if _has_blank_row(columns) or any(_blank(each).false_count for each in columns[named:]):
            return None
        return columns

    def _has_spaced_quote(self, block: bytes) -> bool:
        """Arrow takes a quote for text unless it is the first character of its cell."""
        starts = re.escape(self.separator.encode()) + rb"\r\n"
        return b' "' in block and bool(re.search(rb'(?:^|[%b]) +"' % starts, block))

    def _read(self, block: bytes, width: int) -> list[pa.Array] | None:
        names = [str(place) for place in range(width)]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(block),
                pyarrow.csv.ReadOptions(
                    column_names=names, block_size=len(block) + 1, use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator,
                    escape_char=self.escape or False,
                    ignore_empty_lines=False,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:  # a row of another width, or bytes that are not UTF-8
            return None
        return [column.chunk(0) for column in table.combine_chunks().columns]


def _spans_lines(block: bytes, columns: list[pa.Array]) -> bool:
    lines = block.count(b"\n")
    if b"\r" in block:
        lines += block.count(b"\r") - block.count(b"\r\n")
    last_cell: str = columns[-1][-1].as_py()
    return lines != len(columns[0]) or last_cell.endswith(("\n", "\r"))


def _blank(cells: pa.Array) -> pa.Array:
    return pc.or_(pc.equal(cells, ""), pc.utf8_is_space(cells))


def _has_blank_row(columns: list[pa.Array]) -> bool:
    blank = _blank(columns[0])
    for column in columns[1:]:
        if not blank.true_count:
            break
        blank = pc.and_(blank, _blank(column))
    return bool(blank.true_count)


SEPARATORS = (",", ";", "\t", "|", SPACES)
BLOCK_BYTES = 2**22  # for up to 256 columns; for more, up to eight times this
TOP_BYTES = 2**17  # of long lines, a few are enough to find the header
_SPELLED = {"tab": "\t", "\\t": "\t", "space": SPACES, "hash": "#", "tilde": "~"}


def delimited_part(file: File, layout: Layout) -> Part:
    candidates = list(SEPARATORS)
    if layout.separator is not None:
        candidates = [_SPELLED.get(layout.separator, layout.separator)]
        if len(candidates[0]) != 1 or candidates[0] in '"\r\n':
            raise InputError("--data.separator takes one character, 'tab' or 'space'.")
    if layout.escape == layout.separator is not None:
        raise InputError("--data.escape and --data.separator cannot be the same character.")
    escape = None if layout.escape == '"' else layout.escape  # a doubled quote always counts
    skipped = layout.skip_rows or 0
    with _decoding(file, layout):
        texts = _first_lines(file, layout, skipped)
    if skipped and not texts:
        raise InputError(f"{file} has no lines below the {skipped:,} of --data.skip_rows.")
    tops = {}
    for separator in candidates:
        if separator != escape:
            lines, left_open = Dialect(separator, escape).split_lines(texts, skipped + 1)
            tops[separator] = find_top([*lines, *filter(None, [left_open])], layout, separator)
    if _mixes_tabs_and_spaces(tops.get("\t"), tops.get(SPACES)):
        del tops["\t"]
    separator = max(tops, key=lambda each: _merit(tops[each], each))
    top = checked_top(str(file), tops[separator])
    read = partial(_read, file, layout, Dialect(separator, escape), top)
    header = Header(str(file), top.names)
    shown = separator if len(top.names) > 1 else None
    return Part(header, read, separator=shown, notes=top_notes(str(file), top))


def _mixes_tabs_and_spaces(by_tabs: HeaderGuess | None, by_spaces: HeaderGuess | None) -> bool:
    """Whether some lines have spaces where others have tabs."""
    if by_tabs is None or by_spaces is None or not 0 < by_tabs.found <= by_spaces.found:
        return False
    return by_spaces.agreement == 1 and by_tabs.agreement < 1


def _merit(top: HeaderGuess | None, separator: str) -> tuple[float, ...]:
    """The right separator shows the expected names, and cuts the lines into equal numbers."""
    if top is None:
        return ()
    splits = len(top.names) > 1 and top.agreement > 0.5
    # Any title has spaces between its words, so they count only if the lines below agree.
    found = top.found if separator != SPACES or top.agreement > 0.5 else 0
    return (found > 0, splits, separator != SPACES, found, top.agreement, len(top.names))


def _read(
    file: File,
    layout: Layout,
    dialect: Dialect,
    top: HeaderGuess,
    places: dict[str, int],
    _mine: Callable[[], bool],
) -> Iterator[Chunk]:
    """Blocks are split on all cores, as if each began with a row. Few do not, and are redone."""
    body = Body(str(file), top, layout, places, dialect.separator)
    # Every row may end in a separator that the header lacks, or the other way round.
    width = max(body.named, len(top.rows[0].cells)) if top.rows else body.width
    split = partial(dialect.split_regular, width=width, named=body.named)
    size = BLOCK_BYTES * min(8, 1 + width // 256)
    number = top.above + 1  # of the next line
    left_open: Line | None = None
    with _decoding(file, layout):
        for block, columns in map_ahead(
            split, _blocks(file, layout, top.above, size), cores=pa.cpu_count()
        ):
            if columns is not None and left_open is None and not body.held_back:
                numbers = range(number, number + len(columns[0]))
                yield body.chunk({name: columns[at] for name, at in places.items()}, numbers)
                number = numbers.stop
                continue
            texts = _decoded_lines(block)
            carried = [] if left_open is None else left_open.texts
            lines, left_open = dialect.split_lines([*carried, *texts], number - len(carried))
            number += len(texts)
            yield from body.chunks(lines)
            if left_open is not None:
                body.refuse_swallowed_rows(left_open)
                if sum(map(len, left_open.texts)) > LONGEST_ROW:
                    break
    if left_open is not None:
        raise body.open_quote(left_open)


def _first_lines(file: File, layout: Layout, skipped: int) -> list[str]:
    """Enough to find the header in. Comments do not count, as there may be any number."""
    lines: list[str] = []
    count = size = 0
    for block in _blocks(file, layout, skipped, TOP_BYTES):
        for line in block.splitlines(keepends=True):
            lines.append(line.decode())
            if not line.startswith((b"# ", b"##", b"#\n", b"#\r")):
                count += 1
                size += len(line)
            if count == TOP_LINES or (size > TOP_BYTES and count > 10):
                return lines
            if len(lines) > 100 * TOP_LINES:
                return lines
    return lines


def _decoded_lines(block: bytes) -> list[str]:
    return [line.decode() for line in block.splitlines(keepends=True)]


def _blocks(file: File, layout: Layout, skipped: int, size: int) -> Iterator[bytes]:
    """Whole lines of UTF-8, about `size` bytes at a time, less the first `skipped` lines."""
    for place, block in enumerate(_whole_lines(file, layout, size)):
        if place == 0:
            block = block.removeprefix(codecs.BOM_UTF8)
        if skipped:
            dropped = block.splitlines(keepends=True)[:skipped]
            block = block[sum(map(len, dropped)) :]
            skipped -= len(dropped)
        if block:
            yield block


def _whole_lines(file: File, layout: Layout, size: int) -> Iterator[bytes]:
    with file.open() as raw:
        is_utf8 = codecs.lookup(layout.encoding).name == "utf-8"
        stream = raw if is_utf8 else codecs.EncodedFile(raw, "utf-8", layout.encoding)
        rest = b""
        while data := stream.read(size):
            # A last \r may be half of a \r\n.
            end = (data.rfind(b"\n") + 1) or (data.rfind(b"\r", 0, -1) + 1)
            if end:
                yield b"".join([rest, memoryview(data)[:end]])
                rest = b""
            rest += data[end:]
        if rest:
            yield rest + b"\n"


@contextmanager
def _decoding(file: File, layout: Layout) -> Iterator[None]:
    try:
        "".encode(layout.encoding)
    except LookupError:
        raise InputError(f"--data.encoding {layout.encoding} is not a known encoding.") from None
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"{file} is not {layout.encoding} text. Name its encoding with --data.encoding (Excel "
            "on Windows saves cp1252 or utf-16), or save it as UTF-8. Other formats are known by "
            "their suffix, such as .parquet."
        ) from None
