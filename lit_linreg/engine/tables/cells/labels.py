"""Cells as labels: naming them, and deciding which spellings are one level.

Features, group ids, `--data.where` and formulas all follow these two rules:

1. Spellings that can only mean the same thing are *one level*: 1 and 1.0, true and TRUE, or one
   date written in two ways. `level_of_each` applies this rule to a table's own labels.
2. A label that is none of the levels still *matches* the level that has the same numeric value, if
   only one has: 1109 finds 01109. Spreadsheets and pandas respell such labels, and so do people.
   But 07 and 7 stay apart where either table has both. `LevelCodes` applies this rule to the labels
   of another table, and to those that a user types.
"""

import datetime
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Mask
from lit_linreg.engine.tables.cells import dates
from lit_linreg.engine.tables.cells.text import decoded, is_text, mask_na_values, value_type
from lit_linreg.engine.tables.readers.chunk import Chunk, cell_text
from lit_linreg.engine.tables.readers.header import tidy
from lit_linreg.engine.terms.decisions import shortest_decimals
from lit_linreg.engine.terms.formula import MISSING_LEVEL, UNSEEN
from lit_linreg.engine.terms.tensor_expressions import LONG_INTEGER
from lit_linreg.errors import Note

# Whether labels are dates is judged from about this many of them.
SAMPLED_LABELS = 1000

TRUTH_VALUES = {"true": 1.0, "false": 0.0}
# `tidy` can change only text that has outer spaces or characters other than printable ASCII.
_MAY_BE_UNTIDY = r"^[^!-~]|[^!-~]$|[^ -~]"
# This is how pandas writes 1 in a column that has a missing value.
_ZERO_DECIMALS = re.compile(r"(-?\d+)\.0+")
# `_plain_identity` can change only such labels.
_MAY_BE_RENAMED = r"(?i)\.0+$|^(true|false)$"
_DATE = re.compile(dates.DATE, re.IGNORECASE)
_EITHER_ORDER = re.compile(dates.EITHER_ORDER, re.IGNORECASE)
_DAY_FIRST = re.compile(dates.DAY_FIRST, re.IGNORECASE)
_MONTH_FIRST = re.compile(dates.MONTH_FIRST, re.IGNORECASE)
# A float64 of days tells microseconds apart, but not nanoseconds.
_HAS_NANOSECONDS = re.compile(r":\d\d\.\d{6}0*[1-9]")


@dataclass(frozen=True)
class Labels:
    """A dictionary-encoded column of labels: row i has the label `dictionary[indices[i]]`.

    A name may occur more than once in `dictionary`, because different cells can tidy to one label.
    """

    dictionary: pa.Array
    indices: NDArray[np.integer[Any]]  # (rows,)

    @classmethod
    def of(cls, array: pa.Array, na_values: Sequence[str] = ()) -> Self:
        """Read an array of any type as labels. Null, NaN and `na_values` become `MISSING_LEVEL`."""
        if not pa.types.is_dictionary(array.type) or len(array.dictionary) > len(array):
            array = _dictionary_encoded(decoded(array))
        names = _names(mask_na_values(array.dictionary, na_values))
        if missing_numbers := numeric_na_values(na_values):
            is_declared = [label_value(name) in missing_numbers for name in names.to_pylist()]
            names = pc.if_else(pa.array(is_declared, pa.bool_()), MISSING_LEVEL, names)
        indices = array.indices
        if indices.null_count:
            indices = indices.cast(pa.int32()).fill_null(len(names))
            names = pa.concat_arrays([names, pa.array([MISSING_LEVEL])])
        return cls(dictionary=names, indices=indices.to_numpy())

    @cached_property
    def names(self) -> list[str]:
        """The entries of `dictionary`, as Python strings."""
        names: list[str] = self.dictionary.to_pylist()
        return names

    def is_missing(self) -> Mask:
        """Return which rows have no label, shaped (rows,)."""
        is_missing: Mask = np.array([name == MISSING_LEVEL for name in self.names], bool)
        return is_missing.take(self.indices)


@dataclass(frozen=True)
class Spelling:
    """How a column writes its labels, which decides which of them are one level.

    Attributes:
        has_dates: Whether at least half of the labels are dates.
        day_first: Whether those dates put the day first, or None if none of them shows it.
        has_both_orders: Whether some of them put the day first, and others the month.
    """

    has_dates: bool = False
    day_first: bool | None = None
    has_both_orders: bool = False

    @classmethod
    def of(cls, labels: Sequence[str], day_first: bool | None = None) -> Self:
        """Infer the spelling from a column's distinct labels, or else take the given order."""
        sample = [label for label in labels[:: len(labels) // SAMPLED_LABELS + 1] if label]
        date_count = sum(bool(_DATE.fullmatch(label)) for label in sample)
        if not date_count or 2 * date_count < len(sample):
            return cls()
        shows_day_first = any(map(_DAY_FIRST.fullmatch, labels))
        shows_month_first = any(map(_MONTH_FIRST.fullmatch, labels))
        if shows_day_first and shows_month_first:
            return cls(has_dates=True, has_both_orders=True)
        if shows_day_first or shows_month_first:
            day_first = shows_day_first
        return cls(has_dates=True, day_first=day_first)

    def notes(self, column: str) -> list[Note]:
        """Return a warning if the column's labels are dates in both orders."""
        if not self.has_both_orders:
            return []
        message = (
            f"Some dates in {column} put the day first and some the month, so a label such as "
            "01/02/2024 may stand for two different days. Write them all like 2024-01-31."
        )
        return [Note("mixed_date_orders", message)]

    def identities(self, labels: Sequence[str]) -> list[Hashable]:
        """Return a key for each label. Labels with equal keys are one level."""
        keys: list[Hashable] = [_plain_identity(label) for label in labels]
        if not self.has_dates:
            return keys
        days, _ = dates.parse_dates(pa.array(labels, pa.string()), bool(self.day_first))
        for index in np.flatnonzero(~np.isnan(days)).tolist():
            label = labels[index]
            if self.day_first is None and _EITHER_ORDER.fullmatch(label):
                # Whichever comes first, 1/2/2024 and 01/02/2024 are the same day.
                keys[index] = ("day or month first", days[index])
            elif not _HAS_NANOSECONDS.search(label):
                keys[index] = ("date", days[index])
        return keys


def level_of_each(labels: Sequence[str], spelling: Spelling) -> list[str]:
    """Return the level of each of a column's labels, which is the shortest of its spellings."""
    keys = spelling.identities(labels)
    shortest: dict[Hashable, str] = {}
    for key, label in zip(keys, labels, strict=True):
        other = shortest.setdefault(key, label)
        if (len(label), label) < (len(other), other):
            shortest[key] = label
    return [shortest[key] for key in keys]


def merged_spellings(weights: Counter[str], day_first: bool | None) -> Counter[str]:
    """Add up the `weights` of the labels that are one level, such as 1 and 1.0, under its name."""
    labels = list(weights)
    spelling = Spelling.of(sorted(labels), day_first)
    may_merge = pc.match_substring_regex(pa.array(labels, pa.large_string()), _MAY_BE_RENAMED)
    if not spelling.has_dates and not may_merge.true_count:
        return weights
    levels = level_of_each(labels, spelling)
    merged: Counter[str] = Counter()
    for label, level in zip(labels, levels, strict=True):
        merged[level] += weights[label]
    return merged


class LevelCodes:
    """Finds the level that a label matches, by the rules at the top of this module.

    Args:
        levels: The levels. A level's code is its index here.
        labels: The distinct labels of the table whose rows will be looked up, as far as they are
            known. Two of them are never taken for each other, and they may show the order of dates.
        day_first: The order of that table's dates, if the user has given it.
        is_exact: If false, a typed label stands for every level of its value, as it did for the
            models of format 2.
    """

    def __init__(
        self,
        levels: Sequence[str],
        labels: Collection[str] = (),
        day_first: bool | None = None,
        is_exact: bool = True,
    ) -> None:
        self.levels = levels
        self._labels = labels if isinstance(labels, Mapping) else set(labels)
        self._is_exact = is_exact
        self._level_spelling = Spelling.of(levels)
        self._label_spelling = self._level_spelling
        if self._level_spelling.has_dates:
            # Where only one side shows the order of its dates, the other is taken to agree.
            of_labels = Spelling.of(sorted(labels), day_first)
            if of_labels.day_first is not None:
                self._label_spelling = of_labels
            if self._level_spelling.day_first is None:
                self._level_spelling = self._label_spelling

    def encode(self, labels: Labels) -> NDArray[np.int32]:
        """Return the code of each row's level, or `UNSEEN`, shaped (rows,)."""
        return self.find(labels.names).take(labels.indices)

    def find(self, labels: Sequence[str]) -> NDArray[np.int32]:
        """Return the code of each label, or `UNSEEN` unless it matches exactly one level."""
        codes = np.fromiter(map(self._by_name.get, labels, repeat(UNSEEN)), np.int32, len(labels))
        others = np.flatnonzero(codes == UNSEEN).tolist()
        for index, found in zip(others, self._respelled([labels[i] for i in others]), strict=True):
            if len(found) == 1:
                codes[index] = found[0]
        return codes

    def codes_of(self, label: str) -> list[int]:
        """Return the codes that a typed label stands for: its own level, or all of its value."""
        own = [self._by_name[label]] if label in self._by_name else self._respelled([label])[0]
        return own if self._is_exact else [*own, *self._by_value.get(_numeric_value(label), [])]

    def matching(self, label: str) -> list[str]:
        """Return the names of the levels that a typed label stands for."""
        return [self.levels[code] for code in self.codes_of(label)]

    def _respelled(self, labels: Sequence[str]) -> list[list[int]]:
        """Return the code of the level that each label is, or else of all that have its value."""
        if self._by_name and not any(map(may_be_respelled, labels)):
            return [[] for _ in labels]
        return [
            self._by_identity.get(key, [])[:1] or self._of_same_value(label)
            for key, label in zip(self._label_spelling.identities(labels), labels, strict=True)
        ]

    def _of_same_value(self, label: str) -> list[int]:
        codes = self._by_value.get(_numeric_value(label), [])
        keeps_them_apart = label in self._labels and any(
            self.levels[code] in self._labels for code in codes
        )
        return [] if keeps_them_apart else codes

    @cached_property
    def _by_name(self) -> dict[str, int]:
        # 01/02/2024 is another day if the two sides differ in their order.
        if self._label_spelling != self._level_spelling:
            return {}
        return {level: code for code, level in enumerate(self.levels)}

    @cached_property
    def _by_identity(self) -> dict[Hashable, list[int]]:
        return _codes_by_key(self._level_spelling.identities(self.levels))

    @cached_property
    def _by_value(self) -> dict[Hashable, list[int]]:
        return _codes_by_key(map(_numeric_value, self.levels))


def may_be_respelled(label: str) -> bool:
    """Return whether a label is a number, a truth value or a date, which have several spellings."""
    is_date = bool(_DATE.fullmatch(label))
    return is_date or _numeric_value(label) is not None or label.lstrip("-")[:16].isdigit()


def sorted_levels(labels: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct labels in order: by value if all are numbers, and otherwise as text.

    `MISSING_LEVEL` comes last.
    """
    distinct = set(labels)
    levels = sorted(distinct - {MISSING_LEVEL})
    if all(label_value(label) is not None for label in levels):
        levels.sort(key=float)
    if MISSING_LEVEL in distinct:
        levels.append(MISSING_LEVEL)
    return tuple(levels)


def label_value(label: str) -> float | None:
    """Return the number that a label spells, or None if it is not a finite number below 2^53.

    Above 2^53, different integers can round to the same float.
    """
    try:
        value = float(label)
    except ValueError:
        return None
    return value if math.isfinite(value) and abs(value) < LONG_INTEGER else None


def numeric_na_values(na_values: Sequence[str]) -> list[float]:
    """Return the `na_values` that are numbers. They are matched by value, so -200 finds -200.0."""
    return [value for value in map(label_value, na_values) if value is not None]


def as_checksummed(chunk: Chunk, column: str) -> pa.Array:
    """Return a column in the form whose labels a checksum covers. For most, that is its own array.

    Checkpoints store such checksums, so this form must never change. It has narrow floats with
    every digit, times as `isoformat` writes them, and Stata's months as the counts that it stores.
    """
    array = chunk.columns[column]
    dtype = value_type(array.type)
    if dates.is_date(dtype) and column in chunk.codes:
        return chunk.codes[column]
    if dtype in (pa.float32(), pa.float16()):
        return decoded(array).cast(pa.float64())
    if not pa.types.is_timestamp(dtype):
        return array
    encoded = decoded(array).dictionary_encode()
    names = pa.array([cell_text(time) for time in encoded.dictionary.to_pylist()], pa.string())
    return pa.DictionaryArray.from_arrays(encoded.indices, names)


def _dictionary_encoded(array: pa.Array) -> pa.DictionaryArray:
    if pa.types.is_null(array.type):
        return array.cast(pa.string()).dictionary_encode()
    if pa.types.is_float16(array.type):  # Arrow cannot hash this type.
        array = pa.array(shortest_decimals(array.to_numpy(zero_copy_only=False)))
    return array.dictionary_encode()


def _names(cells: pa.Array) -> pa.Array:
    """Return the label of each cell, as text. A typed cell is written as it would be in a CSV."""
    if is_text(cells.type):
        return _tidy_all(cells.fill_null(MISSING_LEVEL))
    if pa.types.is_integer(cells.type):
        return cells.cast(pa.string()).fill_null(MISSING_LEVEL)
    if pa.types.is_floating(cells.type):
        values = shortest_decimals(cells.to_numpy(zero_copy_only=False)).tolist()
    else:
        values = cells.to_pylist()
    return pa.array(map(_name, values), pa.string())


def _name(value: Any) -> str:
    if value is None or value != value:  # Only NaN != NaN.
        return MISSING_LEVEL
    if isinstance(value, datetime.datetime):
        return value.isoformat(sep=" ").removesuffix(" 00:00:00")
    return tidy(cell_text(value))


def _tidy_all(names: pa.Array) -> pa.Array:
    """Apply `tidy` to an array of text, calling it only for the names that it might change."""
    may_change = pc.match_substring_regex(names, _MAY_BE_UNTIDY)
    if not may_change.true_count:
        return names
    tidied = pa.array(map(tidy, names.filter(may_change).to_pylist()), pa.string())
    return pc.replace_with_mask(names, may_change, tidied)


def _plain_identity(label: str) -> str:
    if whole := _ZERO_DECIMALS.fullmatch(label):
        return whole[1]
    return label.lower() if label.lower() in TRUTH_VALUES else label


def _numeric_value(label: str) -> float | None:
    """Return the number that a label spells, with true and false as 1 and 0, or else None.

    A float32 that is written with every digit, such as 0.10000000149011612, counts as 0.1.
    """
    value = TRUTH_VALUES.get(label.lower(), label_value(label))
    if value is None or len(label) <= 10 or value.is_integer():
        return value
    narrow = np.array([value], np.float32)
    return float(shortest_decimals(narrow)[0]) if float(narrow[0]) == value else value


def _codes_by_key(keys: Iterable[Hashable]) -> dict[Hashable, list[int]]:
    codes = defaultdict(list)
    for code, key in enumerate(keys):
        if key is not None:
            codes[key].append(code)
    return dict(codes)
