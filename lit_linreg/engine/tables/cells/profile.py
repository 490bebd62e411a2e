"""Counting the forms that a column's cells take, to decide if it holds numbers, dates or labels.

Every cell is counted, because the first rows of a file often differ from the rest.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lit_linreg.engine.tables.cells import dates, numbers
from lit_linreg.engine.tables.cells.column_parser import is_number
from lit_linreg.engine.tables.cells.labels import Labels, label_value
from lit_linreg.engine.tables.cells.numbers import AMBIGUOUS, MarkEvidence, majority_mark
from lit_linreg.engine.tables.cells.text import (
    PLACEHOLDER,
    fullmatch,
    is_text,
    mask_na_values,
    normalised,
    says_missing,
)
from lit_linreg.engine.tables.readers.chunk import Chunk
from lit_linreg.engine.terms.formula import MISSING_LEVEL
from lit_linreg.engine.terms.schema import MAX_TERMS, ColumnKind
from lit_linreg.errors import InputError

# A few times, such as the starts of three shifts, are probably meant as labels.
MAX_TIMES_AS_LABELS = 5
_CLOCK_TIME = r"(?i)-?\d+:[0-5]\d(:[0-5]\d)?([.,]\d+)? ?([ap]\.?m\.?|h|min)?"
# A few values with a unit, such as "36 months" and "60 months", are labels. More distinct values
# than this, such as "12 kg", "13 kg" and so on, are numbers.
MAX_LABELS_WITH_A_UNIT = 20
# A column with a few words and more distinct numbers than this is measurements and not labels.
MAX_NUMBERED_LABELS = 20

_NUMBER = r"[-+]?\d[\d.,]*"
_FOOTNOTED = re.compile(rf"{_NUMBER} ?(?:[*†‡§⁰¹²³⁴-⁹ᵃ-ᶻ]+|\[\w\]|\(\w\))|{_NUMBER} [a-z]")
_DETECTION_LIMIT = re.compile(rf"[<>≤≥]=? ?{_NUMBER}")  # <0.5
# The plain numbers that are also valid with a decimal comma, such as 12 and 1.234.
_VALID_WITH_EITHER_MARK = r"[-+]?(?:\d+|[1-9]\d{0,2}\.\d{3})(?:[eE][-+]?\d+)?"


@dataclass
class CellCounts:
    """How many of a column's cells take each form. One cell may be counted under several.

    Attributes:
        rows: The cells that went through `Profile.add_chunk`, including missing ones.
        converted: The cells that went through `Profile.add_converted`, including missing ones.
        present: The cells that are not missing.
        text: The cells that are not missing, and that reached `Profile.add_chunk` as text.
        placeholders: Missing cells such as *** or #DIV/0!.
        point_numbers: Valid numbers if the decimal mark is a point.
        comma_numbers: Valid numbers if the decimal mark is a comma.
        booleans: The words true and false.
        zero_padded: Cells of several digits that start with 0.
        dates: Dates in any form.
        short_years: Dates with a two-digit year.
        day_first: Dates such as 31/01/2024, in which the day must come first.
        month_first: Dates such as 01/31/2024, in which the month must come first.
    """

    rows: int = 0
    converted: int = 0
    present: int = 0
    text: int = 0
    placeholders: int = 0
    point_numbers: int = 0
    comma_numbers: int = 0
    booleans: int = 0
    zero_padded: int = 0
    dates: int = 0
    short_years: int = 0
    day_first: int = 0
    month_first: int = 0

    @property
    def numbers(self) -> int:
        """The number of cells that are numbers, with the decimal mark that suits more of them."""
        return max(self.point_numbers, self.comma_numbers)


@dataclass
class Profile:
    """What a column's cells look like. The `add_` methods collect it, and properties judge it.

    Attributes:
        name: The column's key in the chunks.
        as_labels: Whether the column is labels whatever its cells look like.
        na_values: The cells that the user has declared to be missing.
        counts: How many cells take each form.
        mark_evidence: What the cells show about the decimal mark, by file.
        symbols: How many cells have each currency symbol or %.
        units: How many cells are a number followed by each unit, such as kg.
        digit_widths: How many of the text cells that are all digits have each length.
        padded_width: The length of the longest such cell that has a leading zero.
        labels: The distinct cells that `add_chunk` has seen, as labels. Collecting stops once
            there are more than `MAX_TERMS`.
        order_ambiguity: The error about the first date such as 01/02/2024, to raise if nothing
            shows whether the day comes first.
    """

    name: str
    as_labels: bool = False
    na_values: tuple[str, ...] = ()
    counts: CellCounts = field(default_factory=CellCounts)
    mark_evidence: dict[str, MarkEvidence] = field(
        default_factory=lambda: defaultdict(MarkEvidence)
    )
    symbols: Counter[str] = field(default_factory=Counter)
    units: Counter[str] = field(default_factory=Counter)
    digit_widths: Counter[int] = field(default_factory=Counter)
    padded_width: int = 0
    labels: set[str] = field(default_factory=set)
    order_ambiguity: InputError | None = None

    @property
    def kind(self) -> ColumnKind:
        """Whether the column holds numbers, dates or labels, judged by the majority of its cells.

        A few bad cells therefore do not turn a column of numbers into labels. They are reported
        when the column is parsed.
        """
        counts = self.counts
        if self.as_labels or self._is_zero_padded_code or self._is_scale_of_symbols:
            return "label"
        if 2 * counts.numbers >= counts.present or counts.booleans == counts.present:
            return "number"
        if 2 * counts.dates >= counts.present:
            return "date"
        return "number" if self._is_numbers_with_unit or self._is_measurements else "label"

    @property
    def has_clock_times(self) -> bool:
        """Whether most labels are times such as 7:30, and the user has not asked for labels."""
        if self.as_labels or len(self.labels) <= MAX_TIMES_AS_LABELS:
            return False
        times = fullmatch(pa.array(list(self.labels), pa.string()), _CLOCK_TIME).true_count
        return bool(2 * times > len(self.labels))

    @property
    def unit(self) -> str:
        """The column's most common currency symbol or %, or "" if it has none.

        % counts only if at least half of the cells have it, so that a stray one is an error.
        """
        for symbol, cells in self.symbols.most_common(1):
            if symbol != numbers.PERCENT or 2 * cells >= self.counts.present:
                return symbol
        return ""

    @property
    def has_numbers(self) -> bool:
        """Whether any cell is a number or a boolean, or the column's `kind` is "number".

        The `kind` is also "number" for an empty column, and for numbers with a unit such as 12 kg.
        """
        return self.kind == "number" or self.counts.numbers > 0 or self.counts.booleans > 0

    @property
    def has_words(self) -> bool:
        """Whether any cell that is present is neither a number, a truth value nor a date."""
        counts = self.counts
        return max(counts.numbers + counts.booleans, counts.dates) < counts.present

    @property
    def has_only_numerals(self) -> bool:
        """Whether every label that is not missing spells a number, as in a category of integers."""
        words = [label for label in self.labels if not re.fullmatch(_NUMBER, label)]
        return len(words) < len(self.labels) and all(says_missing(words))

    @property
    def has_stray_zeros(self) -> bool:
        """Whether the cells are integers whose leading zeros seem accidental, as in 7, 8, 07, 12.

        That is so if the cells with a leading zero are outnumbered by shorter, unpadded cells.
        """
        shorter = sum(
            cells for width, cells in self.digit_widths.items() if width < self.padded_width
        )
        return self._is_all_digits and shorter > self.counts.zero_padded > 0

    @property
    def has_stray_booleans(self) -> bool:
        """Whether true or false occurs among numbers that may be other than 1 and 0."""
        other_numbers = {label_value(label) for label in self.labels} - {None, 0, 1}
        return self.counts.booleans > 0 and bool(other_numbers or self.counts.converted)

    @property
    def shown_day_first(self) -> bool | None:
        """Whether the column's own dates put the day first, or None if no date shows the order."""
        if not self.counts.day_first and not self.counts.month_first:
            return None
        return self.counts.day_first > self.counts.month_first

    def day_first(self, elsewhere: set[bool]) -> bool | None:
        """Return whether dates are read with the day first, or None if no date depends on that.

        If the column's dates are ambiguous, it follows `elsewhere`, which holds this answer for the
        other columns or for the training file. If that is empty or mixed, it raises `InputError`.
        """
        if self.shown_day_first is not None or self.order_ambiguity is None:
            return self.shown_day_first
        if len(elsewhere) != 1:
            raise self.order_ambiguity
        return next(iter(elsewhere))

    def add_chunk(self, chunk: Chunk) -> None:
        """Count the column's cells in `chunk`, which may be text or of any other type."""
        array = mask_na_values(chunk.columns[self.name], self.na_values)
        self.counts.rows += len(array)
        if not self.as_labels and is_text(array.type):
            self._add_text(chunk, _DistinctCells(array))
        elif not self.as_labels:
            self.add_typed(array.type, cells=len(array) - array.null_count)
        if len(self.labels) <= MAX_TERMS:
            self.labels.update(Labels.of(pc.unique(array)[: 2 * MAX_TERMS], self.na_values).names)
            self.labels.discard(MISSING_LEVEL)

    def add_typed(self, dtype: pa.DataType, cells: int) -> None:
        """Count `cells` non-missing cells of an Arrow type other than text, by the type alone."""
        self.counts.present += cells
        if is_number(dtype):
            self.counts.point_numbers += cells
            self.counts.comma_numbers += cells
        elif dates.is_date(dtype):
            self.counts.dates += cells

    def add_converted(self, chunk: Chunk, values: pa.Array) -> None:
        """Count a chunk of text that `lossless_numbers` has already converted to `values`.

        This is the fast path. The text is examined only for what it shows of the decimal mark.
        """
        present = len(values) - values.null_count
        self.add_typed(values.type, present)
        # Missing cells count too: if the column turns out to be labels, then NA is one of them.
        self.counts.converted += len(values)
        evidence = self.mark_evidence[chunk.file]
        if pa.types.is_integer(values.type):
            return
        text = chunk.columns[self.name]
        if (
            majority_mark([evidence]) == "."
            or _needs_decimal_point(text[: numbers.PROBE_CELLS], values[: numbers.PROBE_CELLS])
            or _needs_decimal_point(text, values)
        ):
            evidence.point += present
        elif evidence.ambiguity is None:
            has_point = pc.match_substring(pc.if_else(values.is_valid(), text, None), ".")
            if has_point.true_count:
                row = has_point.index(True).as_py()
                evidence.ambiguity = chunk.cell_error(self.name, row, AMBIGUOUS)

    def _add_text(self, chunk: Chunk, distinct: "_DistinctCells") -> None:
        cells = normalised(distinct.cells)
        is_placeholder = fullmatch(cells, PLACEHOLDER)
        cells = pc.if_else(is_placeholder, None, cells)
        present = distinct.count(cells.is_valid())
        booleans = distinct.count(fullmatch(cells, numbers.BOOLEAN))
        self.counts.present += present
        self.counts.text += present
        self.counts.placeholders += distinct.count(is_placeholder)
        self.counts.booleans += booleans
        self._add_digit_widths(distinct, cells)
        numeric = self._add_numbers(chunk, distinct, cells)
        if max(numeric, booleans) != present:
            self.units += distinct.count_captures(cells, numbers.WITH_UNIT)
            self._add_dates(chunk, distinct, cells)

    def _add_digit_widths(self, distinct: "_DistinctCells", cells: pa.Array) -> None:
        widths = pc.if_else(pc.ascii_is_decimal(cells), pc.binary_length(cells), None)
        for width in pc.unique(widths).drop_null().to_pylist():
            self.digit_widths[width] += distinct.count(pc.equal(widths, width))
        is_padded = pc.and_(pc.starts_with(cells, "0"), pc.greater(widths, 1))
        if is_padded.true_count:
            self.counts.zero_padded += distinct.count(is_padded)
            self.padded_width = max(self.padded_width, pc.max(widths.filter(is_padded)).as_py())

    def _add_numbers(self, chunk: Chunk, distinct: "_DistinctCells", cells: pa.Array) -> int:
        """Count the numbers under each decimal mark, and return the larger of the two counts."""
        self.symbols += distinct.count_captures(cells, f"(?P<symbol>{numbers.SYMBOL})")
        bare = numbers.without_unit(cells, numbers.SYMBOL if self.symbols else "")
        valid_with_point = fullmatch(bare, numbers.number_pattern("."))
        valid_with_comma = fullmatch(bare, numbers.number_pattern(","))
        points = distinct.count(valid_with_point)
        commas = distinct.count(valid_with_comma)
        self.counts.point_numbers += points
        self.counts.comma_numbers += commas

        valid_with_one = pc.or_(valid_with_point, valid_with_comma)
        valid_with_both = pc.and_(valid_with_point, valid_with_comma)
        has_comma = pc.match_substring(bare, ",")
        is_ambiguous = pc.and_(valid_with_both, pc.or_(has_comma, pc.match_substring(bare, ".")))
        evidence = self.mark_evidence[chunk.file]
        evidence.point += points
        evidence.comma += commas
        evidence.has_comma |= bool(pc.and_(has_comma, valid_with_one).true_count)
        evidence.has_ambiguous_comma |= bool(pc.and_(has_comma, valid_with_both).true_count)
        if is_ambiguous.true_count and evidence.ambiguity is None:
            row = distinct.first_row(is_ambiguous)
            evidence.ambiguity = chunk.cell_error(self.name, row, AMBIGUOUS)
        return max(points, commas)

    def _add_dates(self, chunk: Chunk, distinct: "_DistinctCells", cells: pa.Array) -> None:
        self.counts.dates += distinct.count(fullmatch(cells, dates.DATE))
        self.counts.short_years += distinct.count(fullmatch(cells, dates.SHORT_YEAR))
        self.counts.day_first += distinct.count(fullmatch(cells, dates.DAY_FIRST))
        self.counts.month_first += distinct.count(fullmatch(cells, dates.MONTH_FIRST))
        either_order = fullmatch(cells, dates.EITHER_ORDER)
        if self.order_ambiguity is None and either_order.true_count:
            why = (
                "is ambiguous: no date in the column shows whether the day or the month comes "
                "first. Say which with --data.day_first true or --data.day_first false."
            )
            row = distinct.first_row(either_order)
            self.order_ambiguity = chunk.cell_error(self.name, row, why)

    @property
    def _is_all_digits(self) -> bool:
        return self.digit_widths.total() == self.counts.present

    @property
    def _is_zero_padded_code(self) -> bool:
        """Whether the cells are digits whose leading zeros matter, as in the postal code 01109."""
        return self._is_all_digits and self.counts.zero_padded > 0 and not self.has_stray_zeros

    @property
    def _is_scale_of_symbols(self) -> bool:
        """Whether cells that look like placeholders are really the values, as in 0, + and ++."""
        if self.counts.placeholders <= self.counts.present:
            return False
        symbols = [label for label in self.labels if not any(map(str.isalnum, label))]
        others = len(self.labels) - len(symbols)
        # In a flag, each cell is either a symbol, such as a star, or empty.
        is_flag = others == 0 and self.counts.placeholders < self.counts.rows
        return is_flag or (len(symbols) > 1 and others <= 1)

    @property
    def _is_numbers_with_unit(self) -> bool:
        """Whether most cells are percentages, or are varied numbers with one unit, as in 12 kg."""
        for unit, cells in self.units.most_common(1):
            if 2 * cells > self.counts.present:
                return unit == numbers.PERCENT or len(self.labels) > MAX_LABELS_WITH_A_UNIT
        return False

    @property
    def _is_measurements(self) -> bool:
        """Whether the column is many distinct numbers, though most of its cells are not numbers.

        The other cells must be footnoted numbers, or a few distinct words such as n.d. or <0.5.
        """
        values = {label for label in self.labels if re.fullmatch(_NUMBER, label)}
        footnoted = set(filter(_FOOTNOTED.fullmatch, self.labels))
        # All detection limits together count as one word.
        words = {_DETECTION_LIMIT.sub("<", label) for label in self.labels - values - footnoted}
        distinct_numbers = len(values) + len(footnoted)
        seldom_repeated = len(values) >= max(4, self.counts.numbers / 2)
        has_many_numbers = distinct_numbers > MAX_NUMBERED_LABELS or seldom_repeated
        return has_many_numbers and len(words) <= min(5, distinct_numbers // 3)


class _DistinctCells:
    """The distinct cells of a column in a chunk, so that each is matched with a pattern only once.

    The methods take arrays with one entry for each distinct cell, and answer in rows of the chunk.
    """

    def __init__(self, cells: pa.Array) -> None:
        encoded = cells.dictionary_encode()
        self.cells = encoded.dictionary
        self._indices = encoded.indices
        self._rows = np.bincount(encoded.indices.drop_null().to_numpy(), minlength=len(self.cells))

    def count(self, mask: pa.Array) -> int:
        """Return the number of rows whose cell is true in `mask`."""
        return int(self._rows[mask.fill_null(False).to_numpy(zero_copy_only=False)].sum())

    def first_row(self, mask: pa.Array) -> int:
        """Return the first row whose cell is true in `mask`."""
        return int(mask.take(self._indices).index(True).as_py())

    def count_captures(self, cells: pa.Array, pattern: str) -> Counter[str]:
        """Return the number of rows for each text that the one group of `pattern` captures."""
        captures = pc.struct_field(pc.extract_regex(cells, pattern), [0]).dictionary_encode()
        matched = captures.is_valid().to_numpy(zero_copy_only=False)
        rows = np.bincount(captures.indices.drop_null().to_numpy(), weights=self._rows[matched])
        return Counter(dict(zip(captures.dictionary.to_pylist(), map(int, rows), strict=True)))


def _needs_decimal_point(text: pa.Array, values: pa.Array) -> bool:
    """Return whether any number in `text`, which parsed as `values`, rules out a decimal comma."""
    present = pc.ascii_trim_whitespace(pc.if_else(values.is_valid(), text, None))
    return bool(fullmatch(present, _VALID_WITH_EITHER_MARK).false_count)
