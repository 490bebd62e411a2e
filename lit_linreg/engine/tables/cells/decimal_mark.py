"""Deciding whether the point or the comma is the decimal mark.

A cell such as 1,234 is a valid number with either mark, and the two readings differ by a factor of
1000. The choice is made from the cells that are valid with only one mark, such as 1,5 or 1,234.5.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from lit_linreg.engine.terms.schema import Mark
from lit_linreg.errors import InputError

# The end of the error message about an ambiguous cell.
AMBIGUOUS = (
    "is ambiguous: the mark may be a decimal or a thousands mark. Name the decimal mark "
    "with --data.decimal . or --data.decimal ,"
)
# The decimal mark that files with each of these separators usually have.
_USUAL_MARKS: dict[str | None, Mark] = {",": ".", ";": ","}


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
    """

    evidence: Mapping[str, Mapping[str, MarkEvidence]]
    separators: Mapping[str, str | None]

    def of_column(self, name: str, trained: Mark | None) -> Mark | None:
        """Return a column's decimal mark, or None if nothing shows it and no cell depends on it.

        The column's own cells decide first, then the table's other columns, and then `trained`,
        which is the column's mark in the training file. Raises an `InputError` if an ambiguous cell
        remains, or if the table's files need different marks.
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
                    f"{evidence.ambiguity} The table's files disagree about it; if they are "
                    "written differently, save them alike."
                )
            mark = in_file
        return mark

    def _mark_in_file(
        self, name: str, file: str, likely: Mark | None, trained: Mark | None
    ) -> Mark | None:
        """Return the mark of a column's ambiguous cells in one file, or None if it is unknown.

        `likely` is the mark that the rest of the table suggests.
        """
        evidence = self.evidence[name][file]
        if own_mark := majority_mark([evidence]):
            return own_mark
        if other_columns := self._marks_by_file[file]:
            return next(iter(other_columns)) if len(other_columns) == 1 else None
        if likely is not None and self._similar_file_shows(likely, name, file):
            return likely
        usual = _USUAL_MARKS.get(self.separators.get(file))
        if trained is not None and not self._marks_in_table:
            return trained if usual in (None, trained) else None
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
        """The marks that the columns show, each column taken over all of the files."""
        marks = (majority_mark(files.values()) for files in self.evidence.values())
        return {mark for mark in marks if mark is not None}

    @cached_property
    def _marks_by_file(self) -> dict[str, set[Mark]]:
        """The marks that the columns of each file show."""
        marks: dict[str, set[Mark]] = defaultdict(set)
        for files in self.evidence.values():
            for file, evidence in files.items():
                if mark := majority_mark([evidence]):
                    marks[file].add(mark)
        return marks
