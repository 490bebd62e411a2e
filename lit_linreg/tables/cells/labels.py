"""Labels, and the levels that they stand for."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_linreg.tables.cells.text import plain
from lit_linreg.tables.formats.grid import cell_text
from lit_linreg.tables.names import tidy
from lit_linreg.terms.schema import MISSING_LEVEL

UNSEEN = -1


@dataclass(frozen=True)
class Labels:
    """A column of labels: row i has names[places[i]]. A name may occur more than once."""

    names: list[str]
    places: NDArray[np.int32]

    @classmethod
    def of(cls, array: pa.Array) -> "Labels":
        array = plain(array)
        if pa.types.is_null(array.type) or pa.types.is_float16(array.type):
            array = array.cast(pa.float64())
        coded = array.dictionary_encode()
        values = coded.dictionary.to_pylist()
        names = [MISSING_LEVEL if value != value else tidy(cell_text(value)) for value in values]
        return cls([*names, MISSING_LEVEL], coded.indices.fill_null(len(names)).to_numpy())

    def totals(self, weights: NDArray[np.float64] | NDArray[np.bool_]) -> dict[str, float]:
        """The weight of the rows of each label that has any."""
        found: dict[str, float] = {}
        sums = np.bincount(self.places, weights, len(self.names))
        for place in np.flatnonzero(sums):
            found[self.names[place]] = found.get(self.names[place], 0) + float(sums[place])
        return found


def _number(label: str) -> float | None:
    try:
        value = float(label)
    except ValueError:
        return None
    return value if math.isfinite(value) and abs(value) < 2**53 else None


def sorted_levels(labels: Iterable[str]) -> tuple[str, ...]:
    """By value if they are all numbers, else by their characters. The missing level is last."""
    present = set(labels)
    named = sorted(present - {MISSING_LEVEL})
    if all(_number(label) is not None for label in named):
        named.sort(key=float)
    return (*named, *present & {MISSING_LEVEL})


class Codes:
    """The code of each level. 1109 finds 01109 and 2.0 finds 2, as spreadsheets respell them."""

    def __init__(self, levels: Sequence[str]) -> None:
        self._by_name = {level: code for code, level in enumerate(levels)}
        values = [_number(level) for level in levels]
        repeats = Counter(values)
        self._by_value = {v: c for c, v in enumerate(values) if v is not None and repeats[v] == 1}

    def __getitem__(self, label: str) -> int:
        if label in self._by_name:
            return self._by_name[label]
        value = _number(label)
        return UNSEEN if value is None else self._by_value.get(value, UNSEEN)

    def encode(self, labels: Labels) -> NDArray[np.int32]:
        return np.array([self[name] for name in labels.names], dtype=np.int32)[labels.places]
