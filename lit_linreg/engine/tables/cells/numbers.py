"""Numbers as people write them: 1,234.5 or 1.234,5 or 1 234,5, with (brackets) or a currency.

Whether the point or the comma is the decimal mark, where 1,234 could be read with either.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from lit_linreg.engine.tables.cells.labels import cleaned, matching
from lit_linreg.engine.terms.schema import Mark
from lit_linreg.errors import InputError

PERCENT = "%"
SYMBOL = "[$€£¥₹%]"
PROBE = 64  # cells that are tried before the rest
_USUAL_GAPS = pa.array(["", "NA", "N/A", "NaN", "nan", "null", "NULL", "None", "?", "."])
BOOLEAN = "true|false"
WITH_UNIT = r"^[-+]?\d[\d., ]*?\s?(?P<unit>[%°\pL][^\d\s]{0,7}[23]?)$"


def pattern(decimal: Mark) -> str:
    point, group = re.escape(decimal), re.escape("," if decimal == "." else ".")
    grouped = (
        rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+"
        rf"|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"  # lakhs: 12,34,567
        r"|[1-9]\d{0,2}(?:[ '\x{2019}]\d{3})+"
    )
    digits = rf"(?:\d+|{grouped})(?:{point}\d*)?|{point}\d+"
    return rf"[-+]?(?:(?:{digits})(?:e[-+]?\d+)?|inf|infinity)"


def bare(cells: pa.Array, unit: str) -> pa.Array:
    """Cleaned cells without the pattern `unit`, and with the sign in front."""
    if unit:
        cells = pc.replace_substring_regex(cells, rf"\s?{unit}\s?", "", max_replacements=1)
    if pc.any(pc.match_substring_regex(cells, r"[)-]$")).as_py():
        cells = pc.replace_substring_regex(cells, r"^(?:\((.*)\)|(.*\d)-)$", r"-\1\2")
    return cells


def as_programs_write(cells: pa.Array) -> pa.Array | None:
    """The fast way, for cells that are all plain numbers or missing. Rounding is correct."""
    probe = cells[:PROBE]  # a cast that fails still goes through every cell
    if _cast(probe, pa.float64()) is not None and (values := _cast(cells, pa.float64())):
        return values
    if _cast(_without_gaps(probe), pa.float64()) is None:
        return None
    return _cast(_without_gaps(cells), pa.float64())


def lossless_numbers(cells: pa.Array) -> pa.Array | None:
    """As int64 or float64, if the text shows nothing else: no leading zero, and no overflow."""
    has_point = "." in (cells[0].as_py() or "").strip(".")  # which spares most columns the probe
    if not has_point and not matching(_without_gaps(cells[:PROBE]), r"[-+]?\d+").false_count:
        digits = _without_gaps(cells)
        zero_first = digits.filter(pc.starts_with(digits, "0"))
        if matching(zero_first, r"0\w+").true_count:
            return None
        if not pc.starts_with(digits, "-0").true_count and (whole := _cast(digits, pa.int64())):
            return whole
    values = as_programs_write(cells)
    return None if values is None or pc.is_inf(values).true_count else values


def parse_numbers(cells: pa.Array, decimal: Mark, unit: str) -> tuple[pa.Array, int | None]:
    """The values, null where missing, and the place of the first cell that is not a number."""
    if not unit and (decimal == "." or not pc.match_substring(cells, ".").true_count):
        pointed = cells if decimal == "." else pc.replace_substring(cells, ",", ".")
        if (values := as_programs_write(pointed)) is not None:
            return values, None
    cells = cleaned(cells)
    if unit == PERCENT:  # among percentages, a bare 5 could be 5% or 500%
        cells = pc.if_else(pc.match_substring(cells, PERCENT), cells, "bare")
    cells = bare(cells, re.escape(unit))
    cells = pc.if_else(
        pc.equal(cells, "true"), "1", pc.if_else(pc.equal(cells, "false"), "0", cells)
    )
    if (stray := pc.index(matching(cells, pattern(decimal)), False).as_py()) >= 0:
        return cells, stray
    cells = pc.replace_substring_regex(cells, rf"[^-+\w{decimal}]", "")
    return pc.replace_substring(cells, ",", ".").cast(pa.float64()), None


def _without_gaps(cells: pa.Array) -> pa.Array:
    cells = pc.ascii_trim_whitespace(cells)
    gaps = pc.is_in(cells, _USUAL_GAPS)
    return pc.if_else(gaps, None, cells) if gaps.true_count else cells


def _cast(cells: pa.Array, kind: pa.DataType) -> pa.Array | None:
    try:
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None


MARKS: tuple[Mark, Mark] = (".", ",")
AMBIGUOUS = (
    "is ambiguous: the mark may be a decimal or a thousands mark. Name the decimal mark "
    "with --data.decimal . or --data.decimal ,"
)


@dataclass
class Evidence:
    """What the cells of one column in one file show."""

    point: int = 0  # cells that can be read with a decimal point
    comma: int = 0  # and with a decimal comma
    has_comma: bool = False  # in any number
    comma_in_doubt: bool = False  # in a cell that can be read either way
    doubt: InputError | None = None  # about the first ambiguous cell, raised if nothing settles it


def shown_mark(evidence: Iterable[Evidence]) -> Mark | None:
    """The decimal mark, if more cells can be read with it than with the other."""
    lead = sum(each.point - each.comma for each in evidence)
    if lead == 0:
        return None
    return "." if lead > 0 else ","


@dataclass(frozen=True)
class Marks:
    """The evidence of a whole table."""

    columns: Mapping[str, Mapping[str, Evidence]]  # by column, and then by file
    separators: Mapping[str, str | None]  # by file

    @cached_property
    def shown(self) -> set[Mark]:
        return {mark for files in self.columns.values() if (mark := shown_mark(files.values()))}

    def of_column(self, name: str, trained: Mark | None) -> Mark | None:
        """By its own cells, else the other columns, else the training file. None for no sign."""
        files = self.columns[name]
        mark = shown_mark(files.values())
        if mark is None and len(self.shown) == 1:
            (mark,) = self.shown
        for file, evidence in files.items():
            if evidence.doubt is not None:
                settled = self._settle(name, file, mark, trained)
                if settled is None:
                    raise evidence.doubt
                if mark not in (None, settled):
                    raise InputError(
                        f"{evidence.doubt} The table's files disagree about it; if they are "
                        "written differently, save them alike."
                    )
                mark = settled
        return mark

    def _settle(
        self, name: str, file: str, likely: Mark | None, trained: Mark | None
    ) -> Mark | None:
        """The mark of a file in which the column has ambiguous cells."""
        evidence, separator = self.columns[name][file], self.separators.get(file)
        if own := shown_mark([evidence]):
            return own
        if beside := self._by_file[file]:
            return next(iter(beside)) if len(beside) == 1 else None
        if likely is not None and self._has_a_like(name, file, likely):
            return likely
        usual: Mark | None = None  # of files with this separator
        if separator in (",", ";"):
            usual = "." if separator == "," else ","
        if trained is not None and not self.shown:
            return trained if usual in (None, trained) else None
        return None if evidence.comma_in_doubt or usual == "," else "."

    @cached_property
    def _by_file(self) -> dict[str, set[Mark]]:
        marks: dict[str, set[Mark]] = defaultdict(set)
        for files in self.columns.values():
            for file, evidence in files.items():
                if mark := shown_mark([evidence]):
                    marks[file].add(mark)
        return marks

    def _has_a_like(self, name: str, file: str, mark: Mark) -> bool:
        """Whether a file that shows this mark seems to come from the same program."""
        separator = self.separators.get(file)
        needs_commas = self.columns[name][file].comma_in_doubt and separator != ","
        for other, its_separator in self.separators.items():
            if its_separator == separator and mark in self._by_file[other]:
                evidence = (files[other] for files in self.columns.values() if other in files)
                if not needs_commas or any(each.has_comma for each in evidence):
                    return True
        return False
