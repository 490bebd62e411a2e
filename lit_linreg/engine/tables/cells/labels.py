"""Columns of labels, and the mapping from labels to the levels of a categorical variable."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_linreg.engine.tables.cells.text import mask_na_values
from lit_linreg.engine.tables.readers.chunk import cell_text
from lit_linreg.engine.tables.readers.header import tidy
from lit_linreg.engine.terms.formula import MISSING_LEVEL
from lit_linreg.engine.terms.ids import UNSEEN


@dataclass(frozen=True)
class Labels:
    """A dictionary-encoded column of labels: row i has the label `names[indices[i]]`.

    A name may occur more than once in `names`, because different cells can tidy to the same label.
    """

    names: list[str]
    indices: NDArray[np.int32]  # (rows,)

    @classmethod
    def of(cls, array: pa.Array, na_values: Sequence[str] = ()) -> "Labels":
        """Read an array of any type as labels. Null, NaN and `na_values` become `MISSING_LEVEL`."""
        array = mask_na_values(array, na_values)
        if pa.types.is_null(array.type) or pa.types.is_float16(array.type):
            array = array.cast(pa.float64())
        encoded = array.dictionary_encode()
        names = [
            MISSING_LEVEL if value != value else tidy(cell_text(value))  # Only NaN != NaN.
            for value in encoded.dictionary.to_pylist()
        ]
        if missing_numbers := numeric_na_values(na_values):
            names = [
                MISSING_LEVEL if label_value(name) in missing_numbers else name for name in names
            ]
        indices = encoded.indices.fill_null(len(names)).to_numpy()
        return cls(names=[*names, MISSING_LEVEL], indices=indices)

    def totals(self, weights: NDArray[np.float64] | NDArray[np.bool_]) -> dict[str, float]:
        """Return the sum of the rows' `weights` for each label, leaving out sums of zero."""
        totals: dict[str, float] = {}
        sums = np.bincount(self.indices, weights, minlength=len(self.names))
        for index in np.flatnonzero(sums):
            name = self.names[index]
            totals[name] = totals.get(name, 0) + float(sums[index])
        return totals


class LevelCodes:
    """Maps a label to the index of its level in `levels`, or to `UNSEEN` if it has none.

    Spreadsheets and pandas respell labels that look like numbers. So a label with no exact match is
    also matched by its value, if only one level has that value: 1109 finds 01109, and 2.0 finds 2.
    """

    def __init__(self, levels: Sequence[str]) -> None:
        self._by_name = {level: code for code, level in enumerate(levels)}
        values = [label_value(level) for level in levels]
        occurrences = Counter(values)
        self._by_value = {
            value: code
            for code, value in enumerate(values)
            if value is not None and occurrences[value] == 1
        }

    def __getitem__(self, label: str) -> int:
        for spelling in (label, _without_zero_decimals(label)):
            if spelling in self._by_name:
                return self._by_name[spelling]
        value = label_value(label)
        return UNSEEN if value is None else self._by_value.get(value, UNSEEN)

    def encode(self, labels: Labels) -> NDArray[np.int32]:
        """Return the code of each row's label, shaped (rows,)."""
        return np.array([self[name] for name in labels.names], dtype=np.int32)[labels.indices]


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


def merged_spellings(weights: Counter[str]) -> Counter[str]:
    """Return the labels' weights, with labels such as 1 and 1.0 added up under the shorter one."""
    shortest: dict[str, str] = {}
    merged: Counter[str] = Counter()
    for label in sorted(weights, key=len):
        spelling = shortest.setdefault(_without_zero_decimals(label), label)
        merged[spelling] += weights[label]
    # The labels go back into their original order.
    return Counter({label: merged[label] for label in weights if label in merged})


def label_value(label: str) -> float | None:
    """Return the number that a label spells, or None if it is not a finite number below 2^53.

    Above 2^53, different integers can round to the same float.
    """
    try:
        value = float(label)
    except ValueError:
        return None
    return value if math.isfinite(value) and abs(value) < 2**53 else None


def numeric_na_values(na_values: Sequence[str]) -> list[float]:
    """Return the `na_values` that are numbers. They are matched by value, so -200 finds -200.0."""
    return [value for value in map(label_value, na_values) if value is not None]


def _without_zero_decimals(label: str) -> str:
    """Return "1" for "1.0", which is how pandas writes 1 in a column that has a missing value."""
    match = re.fullmatch(r"(-?\d+)\.0+", label)
    return match[1] if match else label
