"""Whether the point or the comma is the decimal mark, where 1,234 could be read with either."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from lit_linreg.errors import InputError
from lit_linreg.terms.schema import Mark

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
