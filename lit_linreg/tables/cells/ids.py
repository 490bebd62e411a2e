"""Cells of ids, which may have millions of levels.

Whole numbers stay numbers, and no step handles one id at a time in Python unless it is text.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from lit_linreg.tables.cells.labels import Labels
from lit_linreg.tables.cells.reading import Reading
from lit_linreg.tables.cells.text import is_text
from lit_linreg.tables.formats.part import Chunk
from lit_linreg.tables.names import tidy
from lit_linreg.terms.ids import Integers, Texts

T = TypeVar("T", bound=np.generic)
_WHOLE = r"^(0|-?[1-9]\d{0,17})(\.0+)?$"  # with a leading zero it is text; pandas writes 1 as 1.0
_NOT_TIDY = r"^[^!-~]|[^!-~]$|[^ -~]"


@dataclass(frozen=True)
class IdCells:
    """Some rows of a column. Row i has the id at places[i] among the numbers and then the texts."""

    numbers: Integers
    texts: Texts
    places: NDArray[np.integer[Any]] | None = None  # None where each row has its own number

    @classmethod
    def of(cls, reading: Reading, chunk: Chunk, chosen: Integers) -> "IdCells":
        array = chunk.columns[reading.name]
        if len(chosen) < chunk.size or (chosen[1:] < chosen[:-1]).any():
            array = array.take(chosen)
        is_plain = not array.null_count and not reading.notation.na_values
        if is_plain and (numbers := _whole_numbers(array)) is not None:
            return cls(numbers, np.empty(0, object))
        if is_plain and is_text(array.type):
            coded = array if pa.types.is_dictionary(array.type) else array.dictionary_encode()
            names, places = _tidied(coded.dictionary.cast(pa.string())), coded.indices.to_numpy()
        else:
            labels = Labels.of(array, reading.notation.na_values)
            names, places = pa.array(labels.names, pa.string()), labels.places
        present = np.bincount(places, minlength=len(names)) > 0
        is_whole = pc.match_substring_regex(names, _WHOLE).to_numpy(zero_copy_only=False)
        whole, others = np.flatnonzero(present & is_whole), np.flatnonzero(present & ~is_whole)
        order = np.zeros(len(names), np.int64)
        order[np.append(whole, others)] = np.arange(len(whole) + len(others))
        digits = pc.replace_substring_regex(names.take(whole), r"\.0+$", "")
        texts = names.take(others).to_numpy(zero_copy_only=False)
        return cls(digits.cast(pa.int64()).to_numpy(), texts, order[places])

    def by_row(self, values: NDArray[T]) -> NDArray[T]:
        """From a value for each of the numbers and then the texts."""
        return values if self.places is None else values.take(self.places)

    def fingerprints(self) -> Integers:
        """For each row, the same whatever the chunks and the file's format."""
        hashes = [xxhash.xxh3_64_intdigest(text.encode()) >> 1 for text in self.texts]
        return self.by_row(np.append(self.numbers, np.array(hashes, np.int64)))


def _whole_numbers(array: pa.Array) -> Integers | None:
    if not pa.types.is_integer(array.type) and array.type != pa.float64():
        return None
    values = array.to_numpy()
    most = 1e16 if array.type == pa.float64() else 1e18  # past these, ids are spelled as text
    if not (values.min(initial=0) > -most and values.max(initial=0) < most):
        return None
    numbers: Integers = values.astype(np.int64, copy=False)
    return numbers if pa.types.is_integer(array.type) or (numbers == values).all() else None


def _tidied(names: pa.Array) -> pa.Array:
    untidy = pc.match_substring_regex(names, _NOT_TIDY)
    if not untidy.true_count:
        return names
    mended = pa.array(map(tidy, names.filter(untidy).to_pylist()), pa.string())
    return pc.replace_with_mask(names, untidy, mended)
