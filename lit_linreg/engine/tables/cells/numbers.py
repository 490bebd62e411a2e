"""Parsing numbers as people write them: 1,234.5 or 1.234,5 or 1 234,5, ($12) or 11%.

A cell such as 1,234 is valid with either decimal mark, and the two readings differ by a factor of
1000. `DecimalMarks` chooses from the cells that are valid with only one, such as 1,5 or 1,234.5.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lit_linreg.engine.tables.cells.text import cleaned, fullmatch
from lit_linreg.engine.terms.schema import Mark
from lit_linreg.engine.terms.tensor_expressions import LONG_INTEGER
from lit_linreg.errors import InputError

PERCENT = "%"
# A failing Arrow cast still goes through every cell, so this many cells are tried first.
PROBE_CELLS = 64

# These patterns are for cells that have been `cleaned`.
CURRENCIES = "$€£¥₹"
SYMBOL = f"[{CURRENCIES}{PERCENT}]"
BOOLEAN = "true|false"
WITH_UNIT = r"^[-+]?\d[\d., ]*?\s?(?P<unit>[%°\pL][^\d\s]{0,7}[23]?)$"  # 12 kg, 80 m2

# The spellings of a missing cell that `_plain_floats` knows. Others make it give up.
_USUAL_MISSING = pa.array(["", "NA", "N/A", "NaN", "nan", "null", "NULL", "None", "?", "."])

# The end of the error message about an ambiguous cell.
AMBIGUOUS = (
    "is ambiguous: its point or comma may mark either decimals or thousands. Name the decimal mark "
    'with --data.decimal "." or --data.decimal ",".'
)
# The decimal mark that files with each of these separators usually have.
_USUAL_MARKS: dict[str | None, Mark] = {",": ".", ";": ","}


def parse_numbers(cells: pa.Array, decimal: Mark, unit: str) -> tuple[pa.Array, int | None]:
    """Parse a column of text as float64. The words true and false count as 1 and 0.

    Args:
        cells: The text.
        decimal: The decimal mark. The other mark is taken to group thousands.
        unit: A currency symbol or % to remove, or "". If it is %, a cell without one is not a
            number. Percentages are not divided by 100 here.

    Returns:
        The values, with null for a missing cell, and the index of the first cell that is not a
        number, or None if there is none. If there is such a cell, the values must not be used.
    """
    if not unit and (decimal == "." or not pc.match_substring(cells, ".").true_count):
        with_points = cells if decimal == "." else pc.replace_substring(cells, ",", ".")
        values = _plain_floats(with_points)
        if values is not None:
            return values, None

    cells = cleaned(cells)
    if unit == PERCENT:
        # Among percentages, a bare 5 could mean 5% or 500%. It is replaced by a word, to fail.
        cells = pc.if_else(pc.match_substring(cells, PERCENT), cells, "bare")
    cells = without_unit(cells, re.escape(unit))
    cells = pc.if_else(pc.equal(cells, "true"), "1", cells)
    cells = pc.if_else(pc.equal(cells, "false"), "0", cells)
    bad_row = pc.index(fullmatch(cells, number_pattern(decimal)), False).as_py()
    if bad_row >= 0:
        return cells, bad_row
    ungrouped = pc.replace_substring_regex(cells, rf"[^-+\w{decimal}]", "")
    return pc.replace_substring(ungrouped, ",", ".").cast(pa.float64()), None


def lossless_numbers(cells: pa.Array) -> pa.Array | None:
    """Convert text to int64 or float64 if every cell is a plain number or missing, or return None.

    The result replaces the text, so None is also returned if that would lose something that may
    matter later: the leading zeros or the last digits of integers, or a value that overflows to
    infinity.
    """
    # A point in the first cell rules out integers, so most columns of floats skip the next test.
    has_point = "." in (cells[0].as_py() or "").strip(".")
    if not has_point and _are_integers(cells[:PROBE_CELLS]):
        digits = _mask_usual_missing(cells)
        starting_with_zero = digits.filter(pc.starts_with(digits, "0"))
        if fullmatch(starting_with_zero, r"0\w+").true_count:
            return None
        # As an integer, -0 would lose its sign.
        if not pc.starts_with(digits, "-0").true_count:
            integers = _try_cast(digits, pa.int64())
            if integers:
                return integers
    values = _plain_floats(cells)
    if values is None:
        return None
    is_huge = pc.greater_equal(pc.abs(values), float(LONG_INTEGER))
    if not is_huge.true_count:
        return values
    has_long_integer = pc.match_substring_regex(cells.filter(is_huge), r"^[^eE]*$").true_count
    return None if has_long_integer or pc.is_inf(values).true_count else values


def exact_number(cell: Any, rounded: float, decimal: Mark) -> float:
    """Return a cell as an int if it is a whole number, and else `rounded`, its value in float64."""
    if isinstance(cell, int):
        return cell
    mark = re.escape(decimal if isinstance(cell, str) else ".")
    digits = re.sub(rf"{mark}0*\s*$|[^\w{mark}]", "", str(cell))
    if not digits.isdecimal() or len(digits) > 308 or float(digits) != abs(rounded):
        return rounded
    return int(digits) if rounded > 0 else -int(digits)


def number_pattern(decimal: Mark) -> str:
    """Return the RE2 pattern of a number with this decimal mark, and optionally grouped digits."""
    point = re.escape(decimal)
    group = re.escape("," if decimal == "." else ".")
    grouped = (
        rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+"  # 1,234,567
        rf"|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"  # 12,34,567, as in India
        r"|[1-9]\d{0,2}(?:[ '\x{2019}]\d{3})+"  # 1 234 567 and 1'234'567
    )
    digits = rf"(?:\d+|{grouped})(?:{point}\d*)?|{point}\d+"
    return rf"[-+]?(?:(?:{digits})(?:e[-+]?\d+)?|inf|infinity)"


def without_unit(cells: pa.Array, unit_pattern: str) -> pa.Array:
    """Remove a unit from `cleaned` cells, and rewrite the accountant's (12) and 12- as -12."""
    if unit_pattern:
        cells = pc.replace_substring_regex(cells, rf"\s?{unit_pattern}\s?", "", max_replacements=1)
    if pc.any(pc.match_substring_regex(cells, r"[)-]$")).as_py():
        cells = pc.replace_substring_regex(cells, r"^(?:\((.*)\)|(.*\d)-)$", r"-\1\2")
    return cells


@dataclass
class MarkEvidence:
    """What the cells of one column in one file show about the decimal mark.

    Attributes:
        point: The number of cells that are valid with a decimal point.
        comma: The number of cells that are valid with a decimal comma.
        has_comma: Whether any number contains a comma.
        has_ambiguous_comma: Whether a cell that is valid with both marks contains a comma.
        ambiguity: The error about the first ambiguous cell, to raise if nothing decides the mark.
    """

    point: int = 0
    comma: int = 0
    has_comma: bool = False
    has_ambiguous_comma: bool = False
    ambiguity: InputError | None = None


def majority_mark(evidence: Iterable[MarkEvidence]) -> Mark | None:
    """Return the decimal mark with which more cells are valid, or None if there is a tie."""
    lead = sum(each.point - each.comma for each in evidence)
    if lead == 0:
        return None
    return "." if lead > 0 else ","


@dataclass(frozen=True)
class DecimalMarks:
    """Chooses the decimal mark of each numeric column from the evidence of the whole table.

    Attributes:
        evidence: The evidence by column, and then by file.
        separators: The separator of each file, or None for a file that has none.
        trained_separator: The separator of a fitted model's training file, if it is known.
    """

    evidence: Mapping[str, Mapping[str, MarkEvidence]]
    separators: Mapping[str, str | None]
    trained_separator: str | None = None

    def of_column(self, name: str, trained: Mark | None) -> Mark | None:
        """Return a column's decimal mark, or None if nothing shows it and no cell depends on it.

        The column's own cells decide first, then the table's other columns, and then `trained`,
        which is the column's mark in the training file. If those leave it open, 1.234 has a
        decimal point, unless the file's separator suggests decimal commas. Raises an `InputError`
        if a cell is still ambiguous, or if the table's files need different marks.
        """
        files = self.evidence[name]
        mark = majority_mark(files.values())
        if mark is None and len(self._marks_in_table) == 1:
            (mark,) = self._marks_in_table
        for file, evidence in files.items():
            if evidence.ambiguity is None:
                continue
            in_file = self._mark_in_file(name, file, likely=mark, trained=trained)
            if in_file is None:
                raise evidence.ambiguity
            if mark not in (None, in_file):
                raise InputError(
                    f"{evidence.ambiguity} The table's files disagree about it; if they write "
                    "numbers differently, save them all in one format."
                )
            mark = in_file
        return mark

    def _mark_in_file(
        self, name: str, file: str, likely: Mark | None, trained: Mark | None
    ) -> Mark | None:
        """Return the mark of a column's ambiguous cells in one file, or None if it is unknown.

        `likely` is the mark that the rest of the table suggests, and `trained` is the column's mark
        in the training file.
        """
        evidence = self.evidence[name][file]
        if own_mark := majority_mark([evidence]):
            return own_mark
        if other_columns := self._marks_by_file[file]:
            return next(iter(other_columns)) if len(other_columns) == 1 else None
        if likely is not None and self._similar_file_shows(likely, name, file):
            return likely
        separator = self.separators.get(file)
        usual = _USUAL_MARKS.get(separator)
        if trained is not None and not self._marks_in_table:
            # A file with another separator, which suggests another mark, is from another program.
            is_alike = separator == self.trained_separator or usual in (None, trained)
            return trained if is_alike else None
        # With no other sign, 1.234 has a decimal point unless the separator is ";".
        return None if evidence.has_ambiguous_comma or usual == "," else "."

    def _similar_file_shows(self, mark: Mark, name: str, file: str) -> bool:
        """Return whether `mark` is shown by a file that seems to come from the same program.

        Such a file has the same separator as `file`. If the ambiguous cells of the column `name`
        have commas and the separator is not a comma, it must also have commas in its numbers.
        """
        separator = self.separators.get(file)
        needs_commas = self.evidence[name][file].has_ambiguous_comma and separator != ","
        for other, other_separator in self.separators.items():
            if other_separator == separator and mark in self._marks_by_file[other]:
                evidence = (files[other] for files in self.evidence.values() if other in files)
                if not needs_commas or any(each.has_comma for each in evidence):
                    return True
        return False

    @cached_property
    def _marks_in_table(self) -> set[Mark]:
        """The majority decimal mark of each column over all of the files, leaving out ties."""
        marks = (majority_mark(files.values()) for files in self.evidence.values())
        return {mark for mark in marks if mark is not None}

    @cached_property
    def _marks_by_file(self) -> dict[str, set[Mark]]:
        """For each file, the majority decimal mark of each of its columns, leaving out ties."""
        marks: dict[str, set[Mark]] = defaultdict(set)
        for files in self.evidence.values():
            for file, evidence in files.items():
                if mark := majority_mark([evidence]):
                    marks[file].add(mark)
        return marks


def _plain_floats(cells: pa.Array) -> pa.Array | None:
    """Convert text with Arrow's cast, or return None unless each cell is a plain number or missing.

    This is the fast path, for numbers as programs write them. The cast is correctly rounded.
    """
    probe = cells[:PROBE_CELLS]
    if _try_cast(probe, pa.float64()) is not None:
        values = _try_cast(cells, pa.float64())
        if values:
            return values
    if _try_cast(_mask_usual_missing(probe), pa.float64()) is None:
        return None
    return _try_cast(_mask_usual_missing(cells), pa.float64())


def _are_integers(cells: pa.Array) -> bool:
    return not fullmatch(_mask_usual_missing(cells), r"[-+]?\d+").false_count


def _mask_usual_missing(cells: pa.Array) -> pa.Array:
    cells = pc.ascii_trim_whitespace(cells)
    is_missing = pc.is_in(cells, _USUAL_MISSING)
    return pc.if_else(is_missing, None, cells) if is_missing.true_count else cells


def _try_cast(cells: pa.Array, dtype: pa.DataType) -> pa.Array | None:
    try:
        return cells.cast(dtype)
    except pa.ArrowInvalid:
        return None
