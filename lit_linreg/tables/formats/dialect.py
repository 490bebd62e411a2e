"""Splitting delimited text into cells: by Arrow where each line is one row, else by `csv`."""

import csv
import re
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lit_linreg.tables.formats.header import COMMENT, SPACES, Line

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
