"""Labels, and the levels that they stand for."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_linreg.tables.cells.text import without_declared
from lit_linreg.tables.formats.part import cell_text
from lit_linreg.tables.names import tidy
from lit_linreg.terms.factors import MISSING_LEVEL
from lit_linreg.terms.ids import UNSEEN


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
