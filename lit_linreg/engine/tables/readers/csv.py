"""Reading CSV and other delimited text, one block of lines at a time.

This module decodes the file, detects its separator and splits its lines into cells. `grid.py` then
finds the header and checks the rows below it.

There are two parsers, which must agree. Arrow's is fast, but is used only for a block in which
every line is one complete row. Python's `csv` module takes all other text, one row at a time.
"""

import codecs
import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lit_linreg.engine.linalg.threads import map_ahead
from lit_linreg.engine.tables.readers.chunk import Chunk, IsMyTurn, Layout, Reader
from lit_linreg.engine.tables.readers.grid import (
    COMMENT,
    SEARCH_LINES,
    SPACES,
    DataRows,
    GridRow,
    HeaderGuess,
    accepted,
    guess_header,
)
from lit_linreg.engine.tables.readers.header import Header
from lit_linreg.engine.tables.readers.paths import File
from lit_linreg.errors import InputError

# The separators that are tried when --data.separator is not given.
SEPARATORS = (",", ";", "\t", "|", SPACES)
# The size of a block for a table of under 256 columns. Wider tables get up to eight times as much.
BLOCK_BYTES = 2**22
# If lines are long, the search for the header reads only about this much.
SEARCH_BYTES = 2**17

# Names for the separators that are awkward to type in a shell or in YAML.
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": SPACES, "hash": "#", "tilde": "~"}

# If a row has more characters than this, a quote in it is taken to have been left open.
LONGEST_ROW = 2**26


class CsvReader(Reader):
    """Reads a delimited text file as columns of text.

    The separator and the header are detected together: the first lines are split with each
    candidate separator, and the candidate that gives the most plausible header is used.
    """

    def __init__(self, file: File, layout: Layout) -> None:
        dialects = _candidate_dialects(layout)
        guesses = _guess_headers(file, layout, dialects)
        dialect = max(guesses, key=lambda each: _plausibility(guesses[each], each.separator))
        guess = accepted(str(file), guesses[dialect])
        super().__init__(
            Header(str(file), guess.names),
            separator=dialect.separator if len(guess.names) > 1 else None,
            notes=guess.notes(str(file)),
        )
        self._file = file
        self._layout = layout
        self._dialect = dialect
        self._guess = guess

    def chunks(self, positions: Mapping[str, int], is_my_turn: IsMyTurn) -> Iterator[Chunk]:
        """Yield the rows below the header.

        Arrow splits the blocks in parallel, on the assumption that each block starts with a new
        row. A block that is irregular, or that starts inside a quoted cell, is split again here by
        the slower parser.
        """
        guess = self._guess
        data_rows = DataRows(
            file=self.header.file,
            guess=guess,
            layout=self._layout,
            positions=positions,
            separator=self._dialect.separator,
        )
        # Every row may end in a separator that the header lacks, or the other way round.
        width = data_rows.width
        if guess.rows:
            width = max(data_rows.named_width, len(guess.rows[0].cells))
        split = partial(self._dialect.split_regular, width=width, named_width=data_rows.named_width)
        block_bytes = BLOCK_BYTES * min(8, 1 + width // 256)
        blocks = _blocks(self._file, self._layout, skipped=guess.lines_above, size=block_bytes)

        next_line = guess.lines_above + 1
        unfinished: GridRow | None = None
        with _explaining_encoding(self._file, self._layout):
            for block, columns in map_ahead(split, blocks, cores=pa.cpu_count()):
                if columns is not None and unfinished is None and not data_rows.pending_empty_lines:
                    lines = range(next_line, next_line + len(columns[0]))
                    wanted = {name: columns[position] for name, position in positions.items()}
                    yield data_rows.next_chunk(wanted, lines)
                    next_line = lines.stop
                    continue
                texts = [line.decode() for line in block.splitlines(keepends=True)]
                carried = [] if unfinished is None else unfinished.texts
                rows, unfinished = self._dialect.split_lines(
                    [*carried, *texts], first_line=next_line - len(carried)
                )
                next_line += len(texts)
                yield from data_rows.chunks(rows)
                if unfinished is not None:
                    data_rows.check_quotes(unfinished)
                    if sum(map(len, unfinished.texts)) > LONGEST_ROW:
                        break
        if unfinished is not None:
            raise data_rows.open_quote_error(unfinished)


@dataclass(frozen=True)
class Dialect:
    """The separator and the escape character of a delimited text file."""

    separator: str
    escape: str | None

    def split_lines(
        self, texts: Sequence[str], first_line: int
    ) -> tuple[list[GridRow], GridRow | None]:
        """Split lines of text into rows with Python's `csv` module. A quoted cell may span lines.

        This raises that module's limit on the size of a cell, for the whole process.

        Args:
            texts: The lines, with their line endings.
            first_line: The line number of `texts[0]` in the file.

        Returns:
            The complete rows, and the unfinished last row if the text ends inside a quote, or None.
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

        Returns None if the block needs `split_lines`. Every line must be one row of `width` cells,
        no row may be blank, and all cells after the first `named_width` must be blank. None is also
        returned for text that Arrow would split differently, such as a space before a quote.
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


def _candidate_dialects(layout: Layout) -> list[Dialect]:
    separators = list(SEPARATORS)
    if layout.separator is not None:
        separator = _SEPARATOR_NAMES.get(layout.separator, layout.separator)
        if len(separator) != 1 or separator in '"\r\n':
            raise InputError("--data.separator takes one character, 'tab' or 'space'.")
        if layout.escape == separator:
            raise InputError("--data.escape and --data.separator cannot be the same character.")
        separators = [separator]
    # A doubled quote is always understood, so a quote needs no handling as an escape character.
    escape = None if layout.escape == '"' else layout.escape
    return [Dialect(separator, escape) for separator in separators if separator != escape]


def _guess_headers(
    file: File, layout: Layout, dialects: list[Dialect]
) -> dict[Dialect, HeaderGuess | None]:
    """Return each dialect's guess at the header, which is None if it finds only blank rows.

    The tab dialect is left out if the file separates its cells with both tabs and spaces.
    """
    skipped = layout.skip_rows or 0
    with _explaining_encoding(file, layout):
        texts = _first_lines(file, layout, skipped)
    if skipped and not texts:
        raise InputError(
            f"{file} has no lines left after the {skipped:,} that --data.skip_rows skips."
        )
    guesses = {}
    for dialect in dialects:
        rows, unfinished = dialect.split_lines(texts, first_line=skipped + 1)
        if unfinished is not None:
            rows.append(unfinished)
        guesses[dialect] = guess_header(rows, layout, dialect.separator)
    by_separator = {dialect.separator: guess for dialect, guess in guesses.items()}
    if _mixes_tabs_and_spaces(by_separator.get("\t"), by_separator.get(SPACES)):
        return {dialect: guess for dialect, guess in guesses.items() if dialect.separator != "\t"}
    return guesses


def _mixes_tabs_and_spaces(by_tabs: HeaderGuess | None, by_spaces: HeaderGuess | None) -> bool:
    """Return whether some lines separate their cells with spaces where others use tabs."""
    if by_tabs is None or by_spaces is None:
        return False
    spaces_find_the_names = 0 < by_tabs.names_found <= by_spaces.names_found
    return spaces_find_the_names and by_spaces.agreement == 1 and by_tabs.agreement < 1


def _plausibility(guess: HeaderGuess | None, separator: str) -> tuple[float, ...]:
    """Return a key by which the right separator sorts highest.

    The right separator reveals the expected names and cuts the lines into equally many cells.
    """
    if guess is None:
        return ()
    rows_agree = guess.agreement > 0.5
    # A title has spaces between its words too, so such names count only if the rows agree.
    names_found = guess.names_found if separator != SPACES or rows_agree else 0
    return (
        names_found > 0,
        len(guess.names) > 1 and rows_agree,
        separator != SPACES,
        names_found,
        guess.agreement,
        len(guess.names),
    )


def _first_lines(file: File, layout: Layout, skipped: int) -> list[str]:
    """Return enough lines to find the header in, starting after the first `skipped` lines.

    Comments do not count towards `SEARCH_LINES`, because a file may start with very many.
    """
    lines: list[str] = []
    uncommented_lines = 0
    uncommented_bytes = 0
    for block in _blocks(file, layout, skipped=skipped, size=SEARCH_BYTES):
        for line in block.splitlines(keepends=True):
            lines.append(line.decode())
            if not line.startswith((b"# ", b"##", b"#\n", b"#\r")):
                uncommented_lines += 1
                uncommented_bytes += len(line)
            if (
                uncommented_lines == SEARCH_LINES
                or (uncommented_bytes > SEARCH_BYTES and uncommented_lines > 10)
                or len(lines) > 100 * SEARCH_LINES
            ):
                return lines
    return lines


def _blocks(file: File, layout: Layout, skipped: int, size: int) -> Iterator[bytes]:
    """Yield the file's blocks of lines, without a byte order mark or the first `skipped` lines."""
    for index, block in enumerate(_utf8_blocks(file, layout, size)):
        if index == 0:
            block = block.removeprefix(codecs.BOM_UTF8)
        if skipped:
            dropped = block.splitlines(keepends=True)[:skipped]
            block = block[sum(map(len, dropped)) :]
            skipped -= len(dropped)
        if block:
            yield block


def _utf8_blocks(file: File, layout: Layout, size: int) -> Iterator[bytes]:
    """Yield the file as UTF-8, in blocks of about `size` bytes that end with a line ending."""
    with file.open() as raw:
        is_utf8 = codecs.lookup(layout.encoding).name == "utf-8"
        stream = raw if is_utf8 else codecs.EncodedFile(raw, "utf-8", layout.encoding)
        rest = b""
        while data := stream.read(size):
            # A block never ends at a final \r, which may be the first half of a \r\n.
            end = (data.rfind(b"\n") + 1) or (data.rfind(b"\r", 0, -1) + 1)
            if end:
                yield b"".join([rest, memoryview(data)[:end]])
                rest = b""
            rest += data[end:]
        if rest:
            yield rest + b"\n"


@contextmanager
def _explaining_encoding(file: File, layout: Layout) -> Iterator[None]:
    """Raise an `InputError` if the encoding is unknown, or if the `with` body fails to decode."""
    try:
        "".encode(layout.encoding)
    except LookupError:
        raise InputError(f"--data.encoding {layout.encoding} is not a known encoding.") from None
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"{file} is not {layout.encoding} text. Name its encoding with --data.encoding (Excel "
            "on Windows saves cp1252 or utf-16), or save it as UTF-8. Other formats are recognised "
            "by the file's suffix, such as .parquet."
        ) from None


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
