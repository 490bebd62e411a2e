"""Splitting delimited text into cells.

There are two parsers, which must agree. Arrow's is fast, but is used only for a block in which
every line is one complete row. Python's `csv` module takes all other text, one row at a time.
"""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lit_linreg.engine.tables.readers.find_header import COMMENT, SPACES, GridRow

# If a row has more characters than this, a quote in it is taken to have been left open.
LONGEST_ROW = 2**26


@dataclass(frozen=True)
class Dialect:
    """The separator and the escape character of a delimited text file."""

    separator: str
    escape: str | None

    def split_lines(
        self, texts: Sequence[str], first_line: int
    ) -> tuple[list[GridRow], GridRow | None]:
        """Split lines of text into rows with Python's `csv` module. A quoted cell may span lines.

        Args:
            texts: The lines, with their line endings.
            first_line: The line number of `texts[0]` in the file.

        Returns:
            The complete rows, and the unfinished last row if the text ends inside a quote.
        """
        csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_ROW))
        # The extra line is a sentinel: only a row whose quote is still open reads on into it.
        lines = [*texts, "\n"]
        if self.separator == SPACES:
            lines = [text.replace("\t", " ").strip() + "\n" for text in lines]
        rows: list[GridRow] = []
        start = 0
        while start < len(texts):
            # A comment ends with its line, even if it has an unmatched quote.
            stop = start + 1 if COMMENT.match(texts[start]) else len(lines)
            reader = csv.reader(
                map(lines.__getitem__, range(start, stop)),
                delimiter=self.separator,
                escapechar=self.escape,
                skipinitialspace=True,
            )
            cells = next(reader)
            end = start + reader.line_num
            row = GridRow(first_line + start, cells, texts[start:end])
            if end > len(texts):
                return rows, row
            rows.append(row)
            start = end
        return rows, None

    def split_regular(self, block: bytes, width: int, named_width: int) -> list[pa.Array] | None:
        """Split a block of whole lines into `width` columns of text with Arrow's parser.

        Returns None if the block needs `split_lines`. That is so unless every line is one row of
        `width` cells, no row is blank, and all cells after the first `named_width` are blank.
        """
        if not f"{self.separator}{self.escape}".isascii():
            return None
        has_quotes = b'"' in block or self.escape is not None
        if has_quotes and (self.separator == SPACES or self._has_space_before_quote(block)):
            return None
        if self.separator == SPACES:
            block = b"\n".join([b" ".join(line.split()) for line in block.splitlines()]) + b"\n"
        columns = self._parse_with_arrow(block, width)
        if columns is None or (has_quotes and _has_multiline_cell(block, columns)):
            return None
        if b" " in block and self.separator != SPACES:
            # This matches the `skipinitialspace` of the other parser.
            columns = [pc.ascii_ltrim(column, " ") for column in columns]
        has_comment = self.separator == SPACES and pc.equal(columns[0], "#").true_count
        if has_comment or _has_blank_row(columns):
            return None
        if any(_is_blank(column).false_count for column in columns[named_width:]):
            return None
        return columns

    def _has_space_before_quote(self, block: bytes) -> bool:
        """Return whether a cell starts with spaces and a quote, which Arrow would take for text."""
        cell_starts = re.escape(self.separator.encode()) + rb"\r\n"
        return b' "' in block and bool(re.search(rb'(?:^|[%b]) +"' % cell_starts, block))

    def _parse_with_arrow(self, block: bytes, width: int) -> list[pa.Array] | None:
        """Return the columns as text, or None if a row has another width or is not UTF-8."""
        names = [str(position) for position in range(width)]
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
        except pa.ArrowInvalid:
            return None
        return [column.chunk(0) for column in table.combine_chunks().columns]


def _has_multiline_cell(block: bytes, columns: list[pa.Array]) -> bool:
    """Return whether a cell spans lines, or the block ends inside a quote."""
    lines = block.count(b"\n")
    if b"\r" in block:
        lines += block.count(b"\r") - block.count(b"\r\n")
    last_cell: str = columns[-1][-1].as_py()
    return lines != len(columns[0]) or last_cell.endswith(("\n", "\r"))


def _has_blank_row(columns: list[pa.Array]) -> bool:
    blank = _is_blank(columns[0])
    for column in columns[1:]:
        if not blank.true_count:
            break
        blank = pc.and_(blank, _is_blank(column))
    return bool(blank.true_count)


def _is_blank(cells: pa.Array) -> pa.Array:
    return pc.or_(pc.equal(cells, ""), pc.utf8_is_space(cells))
