"""The distinct ids of a column that may have millions of them, such as an absorbed column.

Cluster and group columns use them too. A `Column` keeps its levels as a tuple of strings, which
would be too slow and too large here, so ids are kept in NumPy arrays and looked up in bulk.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Integers
from lit_linreg.engine.terms.formula import UNSEEN

Texts = NDArray[np.object_]

# Whole numbers are looked up by direct indexing if their range is at most this times their count.
MAX_SPARSENESS = 8


@dataclass(frozen=True)
class Ids:
    """The distinct ids of one column, split into whole numbers and texts.

    An id's code is its position in `numbers` followed by `texts`. Both arrays are sorted, so the
    codes do not depend on the order of the rows.
    """

    numbers: Integers
    texts: Texts

    @classmethod
    def of(cls, chunks: Iterable[tuple[Integers, Texts]]) -> "Ids":
        """Collect the distinct ids from chunks of (numbers, texts)."""
        numbers = [np.empty(0, np.int64)]
        texts = set[str]()
        for new_numbers, new_texts in chunks:
            numbers.append(pd.unique(new_numbers))
            # Merging only when the list has doubled bounds both the memory and the time.
            if sum(map(len, numbers)) > 2**20 + 2 * len(numbers[0]):
                numbers = [_sorted_distinct(numbers)]
            texts.update(new_texts)
        return cls(_sorted_distinct(numbers), np.array(sorted(texts), object))

    @classmethod
    def unpack(cls, packed: NDArray[np.uint8]) -> "Ids":
        """Rebuild the ids from the bytes that `packed` gives."""
        content = packed.tobytes()
        count = int.from_bytes(content[:8], "little")
        numbers = np.frombuffer(content, "<i8", count, offset=8).astype(np.int64)
        return cls(numbers, np.array(json.loads(content[8 + 8 * count :]), object))

    @cached_property
    def packed(self) -> NDArray[np.uint8]:
        """The ids as bytes, for a cache or a checkpoint.

        The count of numbers and the numbers come first, as little-endian int64. The texts follow,
        as a JSON list.
        """
        numbers = np.append(len(self.numbers), self.numbers).astype("<i8").tobytes()
        texts = json.dumps(self.texts.tolist()).encode()
        return np.frombuffer(bytearray(numbers + texts), np.uint8)

    def __len__(self) -> int:
        return len(self.numbers) + len(self.texts)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the two arrays without the cached look-up tables."""
        return Ids, (self.numbers, self.texts)

    def only(self, kept: NDArray[np.bool_]) -> "Ids":
        """Return the ids that a mask selects. The mask has one entry for each code."""
        return Ids(self.numbers[kept[: len(self.numbers)]], self.texts[kept[len(self.numbers) :]])

    def names(self) -> pa.Array:
        """Return every id as a string, in the order of the codes."""
        texts = pa.array(self.texts, pa.string())
        return pa.concat_arrays([pa.array(self.numbers).cast(pa.string()), texts])

    def find(self, numbers: Integers, texts: Texts) -> NDArray[np.int32]:
        """Return the codes of `numbers` and then of `texts`, with UNSEEN for an unknown id."""
        codes = self._text_index.get_indexer(pd.Index(texts, dtype=object))
        codes = np.where(codes == UNSEEN, UNSEEN, codes + len(self.numbers))
        return np.concatenate([self._find_numbers(numbers), codes], dtype=np.int32)

    def _find_numbers(self, numbers: Integers) -> NDArray[np.signedinteger[Any]]:
        if self._direct_table is None:
            return self._number_index.get_indexer(pd.Index(numbers, copy=False))
        positions: Integers = numbers - (self.numbers[0] - 1)
        return self._direct_table.take(positions, mode="clip")

    @cached_property
    def _direct_table(self) -> NDArray[np.int32] | None:
        """The code of every integer in the ids' range, or None if the ids are too sparse for that.

        The table has one extra UNSEEN entry at each end, to which outside numbers are clipped.
        """
        numbers = self.numbers
        if not len(numbers) or numbers[-1] - numbers[0] > MAX_SPARSENESS * len(numbers):
            return None
        table = np.full(numbers[-1] - numbers[0] + 3, UNSEEN, np.int32)
        table[numbers - (numbers[0] - 1)] = np.arange(len(numbers))
        return table

    @cached_property
    def _number_index(self) -> "pd.Index[int]":
        return pd.Index(self.numbers)

    @cached_property
    def _text_index(self) -> "pd.Index[str]":
        return pd.Index(self.texts, dtype=object)


def _sorted_distinct(numbers: list[Integers]) -> Integers:
    return np.sort(pd.unique(np.concatenate(numbers)))
