"""Cells as text: reading them as labels, and cleaning them to be parsed as numbers or dates."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_linreg.engine.tables.readers.chunk import cell_text
from lit_linreg.engine.tables.readers.header import tidy
from lit_linreg.engine.terms.formula import MISSING_LEVEL
from lit_linreg.engine.terms.ids import UNSEEN

# These cells are missing in a column of numbers or dates. Among labels, only the empty one is.
MISSING_WORDS = pa.array(
    ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-", "."]
)
# So are placeholders: cells with no letter or digit, such as .. or ***, and the error values of
# spreadsheets, such as #DIV/0! or #WERT!.
PLACEHOLDER = r"[^\pL\pN∞]+|#\S+[!?]|#n/?[dv]|err:\d{3}"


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
        """Return the index of each row's level, or `UNSEEN`, shaped (rows,)."""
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
    """Merge labels such as 1 and 1.0 under the shorter spelling, and add up their `weights`.

    Both `weights` and the result map a label to the total sample weight of its rows.
    """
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


def is_text(dtype: pa.DataType) -> bool:
    """Return whether an Arrow type is one of the string types, or a dictionary of strings."""
    if pa.types.is_dictionary(dtype):
        dtype = dtype.value_type
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def decoded(array: pa.Array) -> pa.Array:
    """Return an array without dictionary encoding, and as `pa.string()` if it holds text."""
    if pa.types.is_dictionary(array.type):
        array = decoded(array.dictionary).take(array.indices)
    return array.cast(pa.string()) if is_text(array.type) else array


def mask_na_values(array: pa.Array, na_values: Sequence[str]) -> pa.Array:
    """Return the `decoded` array, with null for each text cell that is one of `na_values`.

    Case and the spaces around a cell are ignored. An array that is not text is not masked.
    """
    array = decoded(array)
    if not na_values or not is_text(array.type):
        return array
    declared = pc.utf8_lower(pa.array(na_values, pa.string()))
    is_declared = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(array)), declared)
    return pc.if_else(is_declared, None, array)


def normalised(cells: pa.Array) -> pa.Array:
    """Return text cells trimmed, in lower case and in Unicode's form NFKC.

    A cell that is one of `MISSING_WORDS` becomes null.
    """
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        # NFKC would turn the footnoted 12¹ into 121. A caret keeps the two apart: 12^1.
        cells = pc.replace_substring_regex(cells, r"\p{No}", r"^\0")
        cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\u2212", "-")
    cells = pc.utf8_lower(pc.utf8_trim(cells, " \t\r\n\0"))
    return pc.if_else(pc.is_in(cells, MISSING_WORDS), None, cells)


def cleaned(cells: pa.Array) -> pa.Array:
    """Return the `normalised` cells, with null also for placeholders such as *** and #DIV/0!."""
    cells = normalised(cells)
    return pc.if_else(fullmatch(cells, PLACEHOLDER), None, cells)


def fullmatch(cells: pa.Array, pattern: str) -> pa.Array:
    """Return for each cell whether all of it matches an RE2 `pattern`. A null cell gives null."""
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def says_missing(labels: Sequence[str]) -> list[bool]:
    """Return for each label whether it would be missing in a column of numbers, as NA would."""
    is_missing: list[bool] = cleaned(pa.array(labels, pa.string())).is_null().to_pylist()
    return is_missing


def _without_zero_decimals(label: str) -> str:
    """Return "1" for "1.0", which is how pandas writes 1 in a column that has a missing value."""
    match = re.fullmatch(r"(-?\d+)\.0+", label)
    return match[1] if match else label
