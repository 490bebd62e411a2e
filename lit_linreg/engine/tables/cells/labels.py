"""Labels, and the levels that they stand for.

Cells of text, made ready to be read as numbers or dates.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_linreg.engine.tables.readers.chunk import cell_text, tidy
from lit_linreg.engine.terms.fixed_effects import UNSEEN
from lit_linreg.engine.terms.formula import MISSING_LEVEL

MISSING = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-", "."])
# No letter or digit, such as .. or ***; or a spreadsheet's error, such as #DIV/0! or #WERT!
MARK_OF_MISSING = r"[^\pL\pN∞]+|#\S+[!?]|#n/?[dv]|err:\d{3}"


def plain(array: pa.Array) -> pa.Array:
    """Without dictionary encoding, and with one type for all text."""
    if pa.types.is_dictionary(array.type):
        array = plain(array.dictionary).take(array.indices)
    return array.cast(pa.string()) if is_text(array.type) else array


def is_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def without_declared(array: pa.Array, na_values: Sequence[str]) -> pa.Array:
    """A plain array, whose text is null where it is one of `na_values`, in any case."""
    array = plain(array)
    if not na_values or not is_text(array.type):
        return array
    declared = pc.utf8_lower(pa.array(na_values, pa.string()))
    return pc.if_else(
        pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(array)), declared), None, array
    )


def normalised(cells: pa.Array) -> pa.Array:
    """Trimmed, in lower case and plain characters, and null where the cell says it is missing."""
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        # Normalising would make one more digit of a footnote's raised number.
        cells = pc.replace_substring_regex(cells, r"\p{No}", r"^\0")
        cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\u2212", "-")
    cells = pc.utf8_lower(pc.utf8_trim(cells, " \t\r\n\0"))
    return pc.if_else(pc.is_in(cells, MISSING), None, cells)


def cleaned(cells: pa.Array) -> pa.Array:
    """Normalised, and null also for the marks that among numbers and dates mean missing."""
    cells = normalised(cells)
    return pc.if_else(matching(cells, MARK_OF_MISSING), None, cells)


def matching(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def says_missing(labels: Sequence[str]) -> list[bool]:
    """For each label, whether among numbers it would be missing."""
    gaps: list[bool] = cleaned(pa.array(labels, pa.string())).is_null().to_pylist()
    return gaps


@dataclass(frozen=True)
class Labels:
    """A column of labels: row i has names[places[i]]. A name may occur more than once."""

    names: list[str]
    places: NDArray[np.int32]

    @classmethod
    def of(cls, array: pa.Array, na_values: Sequence[str] = ()) -> "Labels":
        array = without_declared(array, na_values)
        if pa.types.is_null(array.type) or pa.types.is_float16(array.type):
            array = array.cast(pa.float64())
        coded = array.dictionary_encode()
        values = coded.dictionary.to_pylist()
        names = [MISSING_LEVEL if value != value else tidy(cell_text(value)) for value in values]
        if codes := number_codes(na_values):
            names = [MISSING_LEVEL if label_value(name) in codes else name for name in names]
        return cls([*names, MISSING_LEVEL], coded.indices.fill_null(len(names)).to_numpy())

    def totals(self, weights: NDArray[np.float64] | NDArray[np.bool_]) -> dict[str, float]:
        """The weight of the rows of each label that has any."""
        found: dict[str, float] = {}
        sums = np.bincount(self.places, weights, len(self.names))
        for place in np.flatnonzero(sums):
            found[self.names[place]] = found.get(self.names[place], 0) + float(sums[place])
        return found


def label_value(label: str) -> float | None:
    try:
        value = float(label)
    except ValueError:
        return None
    return value if math.isfinite(value) and abs(value) < 2**53 else None


def number_codes(na_values: Sequence[str]) -> list[float]:
    """Those that are numbers, which match by value: -200 finds -200.0."""
    return [value for value in map(label_value, na_values) if value is not None]


def without_zero_decimals(label: str) -> str:
    """pandas writes the label 1 as 1.0 in any file where its column has a gap."""
    match = re.fullmatch(r"(-?\d+)\.0+", label)
    return match[1] if match else label


def merged_spellings(weights: Counter[str]) -> Counter[str]:
    """Where both 1 and 1.0 occur, they are one level."""
    shortest: dict[str, str] = {}
    merged: Counter[str] = Counter()
    for label in sorted(weights, key=len):
        merged[shortest.setdefault(without_zero_decimals(label), label)] += weights[label]
    return Counter({label: merged[label] for label in weights if label in merged})


def sorted_levels(labels: Iterable[str]) -> tuple[str, ...]:
    """By value if they are all numbers, else by their characters. The missing level is last."""
    present = set(labels)
    named = sorted(present - {MISSING_LEVEL})
    if all(label_value(label) is not None for label in named):
        named.sort(key=float)
    return (*named, *present & {MISSING_LEVEL})


class Codes:
    """The code of each level. 1109 finds 01109 and 2.0 finds 2, as spreadsheets respell them."""

    def __init__(self, levels: Sequence[str]) -> None:
        self._by_name = {level: code for code, level in enumerate(levels)}
        values = [label_value(level) for level in levels]
        repeats = Counter(values)
        self._by_value = {v: c for c, v in enumerate(values) if v is not None and repeats[v] == 1}

    def __getitem__(self, label: str) -> int:
        for spelling in (label, without_zero_decimals(label)):
            if spelling in self._by_name:
                return self._by_name[spelling]
        value = label_value(label)
        return UNSEEN if value is None else self._by_value.get(value, UNSEEN)

    def encode(self, labels: Labels) -> NDArray[np.int32]:
        return np.array([self[name] for name in labels.names], dtype=np.int32)[labels.places]
