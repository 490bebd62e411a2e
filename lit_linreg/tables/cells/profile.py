"""Deciding how to read each column, from all of its cells and never from the first few."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from lit_linreg.errors import InputError
from lit_linreg.tables.cells import dates, numbers
from lit_linreg.tables.cells.labels import Labels
from lit_linreg.tables.cells.numbers import Mark
from lit_linreg.tables.cells.reading import is_number
from lit_linreg.tables.cells.text import cleaned, count, is_text, matching, plain
from lit_linreg.tables.formats.part import Chunk
from lit_linreg.terms.schema import MISSING_LEVEL, MOST_TERMS, Kind

MARKS: tuple[Mark, Mark] = (".", ",")
MOST_LABELS_WITH_A_UNIT = 20  # "36 months" and "60 months" are labels; a range of "12 kg" is not


@dataclass
class Profile:
    """Counts of the forms that a column's cells take."""

    name: str
    as_labels: bool = False  # whatever the cells look like
    tally: Counter[str] = field(default_factory=Counter)
    currencies: Counter[str] = field(default_factory=Counter)
    units: Counter[str] = field(default_factory=Counter)
    labels: set[str] = field(default_factory=set)  # up to just past MOST_TERMS
    doubts: dict[str, InputError] = field(default_factory=dict)  # raised if nothing settles them

    def see(self, chunk: Chunk) -> None:
        array = plain(chunk.columns[self.name])
        if not self.as_labels and is_text(array.type):
            plain_numbers = numbers.as_programs_write(array) is not None
            if plain_numbers and self.shown_mark == "." and self.tally["."] > MOST_TERMS:
                self.tally.update(dict.fromkeys(("cells", "."), len(array)))  # settled: be quick
                return
            self._see_text(chunk, cleaned(array))
        elif not self.as_labels:
            self.see_type(array.type, len(array) - array.null_count)
        if len(self.labels) <= MOST_TERMS:
            self.labels.update(Labels.of(array).names)
            self.labels.discard(MISSING_LEVEL)

    def see_type(self, kind: pa.DataType, cells: int) -> None:
        self.tally["cells"] += cells
        for form in MARKS if is_number(kind) else ["date"] if dates.is_date(kind) else []:
            self.tally[form] += cells

    def _see_text(self, chunk: Chunk, cells: pa.Array) -> None:
        tally, present = self.tally, len(cells) - cells.null_count
        self.currencies += _captured(cells, f"(?P<symbol>{numbers.CURRENCY})")
        bare = numbers.bare(cells, numbers.CURRENCY if self.currencies else "")
        point, comma = (matching(bare, numbers.pattern(mark)) for mark in MARKS)
        booleans = count(cells, numbers.BOOLEAN)
        tally.update({"cells": present, ".": point.true_count, ",": comma.true_count})
        tally.update(boolean=booleans, digits=count(cells, r"\d+"), padded=count(cells, r"0\d+"))
        both = pc.and_(pc.and_(point, comma), pc.match_substring_regex(bare, "[.,]"))
        tally["comma in doubt"] += pc.and_(both, pc.match_substring(bare, ",")).true_count
        self._doubt(
            "decimal",
            chunk,
            both,
            "is ambiguous: the mark may be a decimal or a thousands mark. Name the decimal mark "
            "with --data.decimal . or --data.decimal ,",
        )
        if max(point.true_count, comma.true_count, booleans) == present:
            return
        self.units += _captured(cells, numbers.WITH_UNIT)
        tally["date"] += count(cells, dates.DATE)
        tally["short year"] += count(cells, dates.SHORT_YEAR)
        tally["day first"] += count(cells, dates.DAY_FIRST)
        tally["month first"] += count(cells, dates.MONTH_FIRST)
        self._doubt(
            "order",
            chunk,
            matching(cells, dates.EITHER_ORDER),
            "is ambiguous: no date in the column shows whether the day or the month comes first. "
            "Say which with --data.day_first true or --data.day_first false.",
        )

    def _doubt(self, key: str, chunk: Chunk, cells: pa.Array, why: str) -> None:
        if key not in self.doubts and cells.true_count:
            self.doubts[key] = chunk.refuse(self.name, cells.index(True).as_py(), why)

    @property
    def kind(self) -> Kind:
        """What most cells are. The others are then refused by name, not turned into levels."""
        tally, cells = self.tally, self.tally["cells"]
        if self.as_labels or (tally["padded"] and tally["digits"] == cells):
            return "label"
        if 2 * max(tally["."], tally[","]) >= cells or tally["boolean"] == cells:
            return "number"
        if 2 * tally["date"] >= cells:
            return "date"
        for unit, times in self.units.most_common(1):
            if 2 * times > cells and (unit == "%" or len(self.labels) > MOST_LABELS_WITH_A_UNIT):
                return "number"
        return "label"

    @property
    def has_numbers(self) -> bool:
        """Also true of an empty column and of numbers with units, which have other messages."""
        forms = (".", ",", "boolean")
        return self.kind == "number" or any(self.tally[form] for form in forms)

    @property
    def shown_mark(self) -> Mark | None:
        """The decimal mark, if more cells can be read with it than with the other."""
        point, comma = self.tally["."], self.tally[","]
        return None if point == comma else "." if point > comma else ","

    @property
    def currency(self) -> str:
        return next((symbol for symbol, _ in self.currencies.most_common(1)), "")

    def decimal(self, others: set[Mark], separator: str | None) -> Mark:
        """`others` are the marks that the table's columns of numbers show."""
        if self.shown_mark or "decimal" not in self.doubts:
            return self.shown_mark or "."
        if len(others) == 1:
            return next(iter(others))
        if others or self.tally["comma in doubt"] or separator == ";":
            raise self.doubts["decimal"]
        return "."

    @property
    def shown_order(self) -> bool | None:
        day, month = self.tally["day first"], self.tally["month first"]
        return day > month if day or month else None

    def day_first(self, others: set[bool]) -> bool | None:
        """`others` are the orders that other columns, or else the training file, show."""
        if self.shown_order is not None or "order" not in self.doubts:
            return self.shown_order
        if len(others) != 1:
            raise self.doubts["order"]
        return next(iter(others))


def _captured(cells: pa.Array, pattern: str) -> Counter[str]:
    found: Iterable[dict[str, object]]
    found = pc.value_counts(pc.extract_regex(cells, pattern).drop_null().field(0)).to_pylist()
    return Counter({str(each["values"]): int(str(each["counts"])) for each in found})
