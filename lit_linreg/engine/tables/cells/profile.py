"""Deciding how to read each column, from all of its cells and never from the first few."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lit_linreg.engine.tables.cells import dates, numbers
from lit_linreg.engine.tables.cells.labels import (
    MARK_OF_MISSING,
    Labels,
    is_text,
    label_value,
    matching,
    normalised,
    without_declared,
)
from lit_linreg.engine.tables.cells.numbers import AMBIGUOUS, MARKS, Evidence, shown_mark
from lit_linreg.engine.tables.cells.parser import is_number
from lit_linreg.engine.tables.readers.chunk import Chunk
from lit_linreg.engine.terms.formula import MISSING_LEVEL
from lit_linreg.engine.terms.schema import MAX_TERMS, Kind
from lit_linreg.errors import InputError

MAX_LABELS_WITH_A_UNIT = 20  # "36 months" and "60 months" are labels; a range of "12 kg" is not
MAX_NUMBERED_LABELS = 20  # beside a word or two, more numbers than this are measurements
_NUMBER = r"[-+]?\d[\d.,]*"
_FOOTNOTED = re.compile(rf"{_NUMBER} ?(?:[*†‡§⁰¹²³⁴-⁹ᵃ-ᶻ]+|\[\w\]|\(\w\))|{_NUMBER} [a-z]")
_LIMIT = re.compile(rf"[<>≤≥]=? ?{_NUMBER}")  # of detection, such as <0.5
_POINT_OF_THOUSANDS = r"[-+]?(?:\d+|[1-9]\d{0,2}\.\d{3})(?:[eE][-+]?\d+)?"


class _Distinct:
    """A chunk's distinct cells, so that each is looked at once however often it occurs."""

    def __init__(self, cells: pa.Array) -> None:
        coded = cells.dictionary_encode()
        self.cells = coded.dictionary
        self._places = coded.indices
        self._times = np.bincount(coded.indices.drop_null().to_numpy(), minlength=len(self.cells))

    def count(self, chosen: pa.Array) -> int:
        return int(self._times[chosen.fill_null(False).to_numpy(zero_copy_only=False)].sum())

    def first_row(self, chosen: pa.Array) -> int:
        return int(chosen.take(self._places).index(True).as_py())

    def captured(self, cells: pa.Array, pattern: str) -> Counter[str]:
        found = pc.struct_field(pc.extract_regex(cells, pattern), [0]).dictionary_encode()
        known = found.is_valid().to_numpy(zero_copy_only=False)
        times = np.bincount(found.indices.drop_null().to_numpy(), self._times[known])
        return Counter(dict(zip(found.dictionary.to_pylist(), map(int, times), strict=True)))


@dataclass
class Profile:
    """Counts of the forms that a column's cells take."""

    name: str
    as_labels: bool = False  # whatever the cells look like
    na_values: tuple[str, ...] = ()
    tally: Counter[str] = field(default_factory=Counter)
    marks: dict[str, Evidence] = field(default_factory=lambda: defaultdict(Evidence))  # by file
    symbols: Counter[str] = field(default_factory=Counter)  # currencies, and %
    units: Counter[str] = field(default_factory=Counter)
    widths: Counter[int] = field(default_factory=Counter)  # of cells that are all digits
    padded_width: int = 0  # of the longest that has a leading zero
    labels: set[str] = field(default_factory=set)  # up to just past MAX_TERMS
    order_doubt: InputError | None = None  # raised if nothing says whether the day comes first

    def see(self, chunk: Chunk) -> None:
        array = without_declared(chunk.columns[self.name], self.na_values)
        self.tally["rows"] += len(array)
        if not self.as_labels and is_text(array.type):
            self._see_text(chunk, _Distinct(array))
        elif not self.as_labels:
            self.see_type(array.type, len(array) - array.null_count)
        if len(self.labels) <= MAX_TERMS:
            self.labels.update(Labels.of(pc.unique(array)[: 2 * MAX_TERMS], self.na_values).names)
            self.labels.discard(MISSING_LEVEL)

    def see_type(self, kind: pa.DataType, cells: int) -> None:
        self.tally["cells"] += cells
        if is_number(kind):
            self.tally.update(dict.fromkeys(MARKS, cells))
        elif dates.is_date(kind):
            self.tally["date"] += cells

    def see_plain(self, chunk: Chunk, values: pa.Array) -> None:
        """Text that has all become these numbers. Only its decimal mark is left to be seen."""
        cells = len(values) - values.null_count
        self.see_type(values.type, cells)
        self.tally["plain"] += len(values)  # with the gaps: among labels, NA is one
        evidence = self.marks[chunk.file]
        if pa.types.is_integer(values.type):
            return
        if shown_mark([evidence]) != ".":
            text = chunk.columns[self.name]
            for size in (numbers.PROBE, len(text)):
                present = pc.if_else(values[:size].is_valid(), text[:size], None)
                either_way = matching(pc.ascii_trim_whitespace(present), _POINT_OF_THOUSANDS)
                if either_way.false_count:
                    break
            else:
                doubtful = pc.match_substring(present, ".")
                if doubtful.true_count and evidence.doubt is None:
                    evidence.doubt = chunk.refuse(
                        self.name, doubtful.index(True).as_py(), AMBIGUOUS
                    )
                return
        evidence.point += cells

    def _see_text(self, chunk: Chunk, distinct: _Distinct) -> None:
        tally, count = self.tally, distinct.count
        cells = normalised(distinct.cells)
        is_mark = matching(cells, MARK_OF_MISSING)
        cells = pc.if_else(is_mark, None, cells)
        present = count(cells.is_valid())
        booleans = count(matching(cells, numbers.BOOLEAN))
        tally.update(cells=present, text=present, marks=count(is_mark), boolean=booleans)
        self._see_digits(distinct, cells)
        if max(self._see_numbers(chunk, distinct, cells), booleans) == present:
            return
        self.units += distinct.captured(cells, numbers.WITH_UNIT)
        tally["date"] += count(matching(cells, dates.DATE))
        tally["short year"] += count(matching(cells, dates.SHORT_YEAR))
        tally["day first"] += count(matching(cells, dates.DAY_FIRST))
        tally["month first"] += count(matching(cells, dates.MONTH_FIRST))
        either_order = matching(cells, dates.EITHER_ORDER)
        if self.order_doubt is None and either_order.true_count:
            why = (
                "is ambiguous: no date in the column shows whether the day or the month comes "
                "first. Say which with --data.day_first true or --data.day_first false."
            )
            self.order_doubt = chunk.refuse(self.name, distinct.first_row(either_order), why)

    def _see_digits(self, distinct: _Distinct, cells: pa.Array) -> None:
        widths = pc.if_else(pc.ascii_is_decimal(cells), pc.binary_length(cells), None)
        for width in pc.unique(widths).drop_null().to_pylist():
            self.widths[width] += distinct.count(pc.equal(widths, width))
        padded = pc.and_(pc.starts_with(cells, "0"), pc.greater(widths, 1))
        if padded.true_count:
            self.tally["padded"] += distinct.count(padded)
            self.padded_width = max(self.padded_width, pc.max(widths.filter(padded)).as_py())

    def _see_numbers(self, chunk: Chunk, distinct: _Distinct, cells: pa.Array) -> int:
        """Returns how many cells are numbers, with the decimal mark that suits more of them."""
        self.symbols += distinct.captured(cells, f"(?P<symbol>{numbers.SYMBOL})")
        bare = numbers.bare(cells, numbers.SYMBOL if self.symbols else "")
        with_point, with_comma = (matching(bare, numbers.pattern(mark)) for mark in MARKS)
        points, commas = distinct.count(with_point), distinct.count(with_comma)
        self.tally.update({".": points, ",": commas})
        evidence = self.marks[chunk.file]
        evidence.point += points
        evidence.comma += commas
        has_comma = pc.match_substring(bare, ",")
        evidence.has_comma |= bool(pc.and_(has_comma, pc.or_(with_point, with_comma)).true_count)
        either_way = pc.and_(with_point, with_comma)
        evidence.comma_in_doubt |= bool(pc.and_(either_way, has_comma).true_count)
        doubtful = pc.and_(either_way, pc.or_(has_comma, pc.match_substring(bare, ".")))
        if doubtful.true_count and evidence.doubt is None:
            evidence.doubt = chunk.refuse(self.name, distinct.first_row(doubtful), AMBIGUOUS)
        return max(points, commas)

    @property
    def kind(self) -> Kind:
        """What most cells are. The others are then refused by name, not turned into levels."""
        tally, cells = self.tally, self.tally["cells"]
        if self.as_labels or self._is_padded_code or self._is_scale_of_symbols:
            return "label"
        if 2 * self._numbers >= cells or tally["boolean"] == cells:
            return "number"
        if 2 * tally["date"] >= cells:
            return "date"
        for unit, times in self.units.most_common(1):
            if 2 * times > cells and (unit == "%" or len(self.labels) > MAX_LABELS_WITH_A_UNIT):
                return "number"
        return "number" if self._is_measured else "label"

    @property
    def has_numbers(self) -> bool:
        """Also true of an empty column and of numbers with units, which have other messages."""
        return self.kind == "number" or self._numbers > 0 or self.tally["boolean"] > 0

    @property
    def has_stray_zeros(self) -> bool:
        """Whether a few whole numbers have a leading zero, as 07 among 7, 8 and 12."""
        shorter = sum(times for width, times in self.widths.items() if width < self.padded_width)
        return self.widths.total() == self.tally["cells"] and shorter > self.tally["padded"] > 0

    @property
    def unit(self) -> str:
        """Any currency symbol; but % only if most cells have it, so that the odd one is refused."""
        for symbol, times in self.symbols.most_common(1):
            if symbol != numbers.PERCENT or 2 * times >= self.tally["cells"]:
                return symbol
        return ""

    @property
    def has_stray_booleans(self) -> bool:
        """Whether true or false stands among numbers other than 1 and 0."""
        values = {label_value(label) for label in self.labels} - {None, 0, 1}
        return self.tally["boolean"] > 0 and bool(values or self.tally["plain"])

    @property
    def shown_order(self) -> bool | None:
        day, month = self.tally["day first"], self.tally["month first"]
        return day > month if day or month else None

    def day_first(self, others: set[bool]) -> bool | None:
        """`others` are the orders that other columns, or else the training file, show."""
        if self.shown_order is not None or self.order_doubt is None:
            return self.shown_order
        if len(others) != 1:
            raise self.order_doubt
        return next(iter(others))

    @property
    def _numbers(self) -> int:
        return max(self.tally[mark] for mark in MARKS)

    @property
    def _is_padded_code(self) -> bool:
        all_digits = self.widths.total() == self.tally["cells"]
        return all_digits and self.tally["padded"] > 0 and not self.has_stray_zeros

    @property
    def _is_scale_of_symbols(self) -> bool:
        """Such as 0, + and ++, where the marks are the values."""
        if self.tally["marks"] <= self.tally["cells"]:
            return False
        symbols = [label for label in self.labels if not any(map(str.isalnum, label))]
        others = len(self.labels) - len(symbols)
        is_flag = others == 0 and self.tally["marks"] < self.tally["rows"]  # a star, or nothing
        return is_flag or (len(symbols) > 1 and others <= 1)

    @property
    def _is_measured(self) -> bool:
        """Many different numbers, outnumbered by footnoted ones or by a few words such as n.d."""
        values = {label for label in self.labels if re.fullmatch(_NUMBER, label)}
        footnoted = set(filter(_FOOTNOTED.fullmatch, self.labels))
        words = {_LIMIT.sub("<", label) for label in self.labels - values - footnoted}
        different = len(values) + len(footnoted)
        seldom_repeated = len(values) >= max(4, self._numbers / 2)
        many = different > MAX_NUMBERED_LABELS or seldom_repeated
        return many and len(words) <= min(5, different // 3)
