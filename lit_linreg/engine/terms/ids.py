"""The distinct ids of a column that may have millions of them, such as an absorbed column.

Cluster and group columns use them too. A `Column` keeps its levels as a tuple of strings, which
would be too slow and too large here, so ids are kept in NumPy arrays and looked up in bulk.
`Pairs` are the ids of two or more columns taken together, as in `state^year`.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Integers
from lit_linreg.engine.terms.formula import UNSEEN

Texts = NDArray[np.object_]

# Whole numbers are looked up by direct indexing if their range is at most this times their count.
MAX_SPARSENESS = 8
# Packed `Pairs` start with this number, where packed `Ids` start with a count.
_PAIRS_MARK = -1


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


@dataclass(frozen=True)
class Pairs:
    """The distinct pairs of two columns' ids. With three columns, `first` is itself `Pairs`.

    Attributes:
        first: The ids that the first member of a pair can have.
        second: The ids that its second member can have.
        keys: The `pair_keys` of the pairs that occur. A pair's code is the code of its key.
    """

    first: "Ids | Pairs"
    second: Ids
    keys: Ids

    @cached_property
    def packed(self) -> NDArray[np.uint8]:
        """The pairs as bytes, for a cache or a checkpoint.

        A mark and the sizes of the packed `first` and `second` come first, as little-endian int64.
        The three packed fields follow.
        """
        head = np.array([_PAIRS_MARK, len(self.first.packed), len(self.second.packed)], "<i8")
        fields = [self.first.packed, self.second.packed, self.keys.packed]
        return np.concatenate([head.view(np.uint8), *fields])

    def __len__(self) -> int:
        return len(self.keys)

    def only(self, kept: NDArray[np.bool_]) -> "Pairs":
        """Return the pairs that a mask selects. The mask has one entry for each code."""
        return replace(self, keys=self.keys.only(kept))

    def members(self) -> tuple[Integers, Integers]:
        """Return the code of each pair's member in `first`, and that of its member in `second`."""
        return np.divmod(self.keys.numbers, len(self.second))

    def names(self) -> pa.Array:
        """Return every pair as a string such as `Ohio^2003`, in the order of the codes.

        A `^` or a backslash within an id gets a backslash before it, so no two pairs share a name.
        """
        first_codes, second_codes = self.members()
        first = self.first.names() if isinstance(self.first, Pairs) else _escaped(self.first)
        second = _escaped(self.second)
        return pc.binary_join_element_wise(first.take(first_codes), second.take(second_codes), "^")

    def find(self, first: NDArray[np.int32], second: NDArray[np.int32]) -> NDArray[np.int32]:
        """Return the code of each pair, given its members' codes, or UNSEEN if it is unknown."""
        codes = self.keys.find(pair_keys(first, second, len(self.second)), np.empty(0, object))
        codes[(first == UNSEEN) | (second == UNSEEN)] = UNSEEN
        return codes


GroupIds = Ids | Pairs


def pair_keys(first: NDArray[np.int32], second: NDArray[np.int32], second_count: int) -> Integers:
    """Return a whole number for each pair of codes. The `second` ones are below `second_count`."""
    return first.astype(np.int64) * second_count + second


def unpack_ids(packed: NDArray[np.uint8]) -> GroupIds:
    """Rebuild `Ids` or `Pairs` from the bytes that their `packed` gives."""
    if np.frombuffer(packed[:8].tobytes(), "<i8")[0] != _PAIRS_MARK:
        return Ids.unpack(packed)
    sizes = np.frombuffer(packed[8:24].tobytes(), "<i8")
    first, second, keys = np.split(packed[24:], np.cumsum(sizes))
    return Pairs(first=unpack_ids(first), second=Ids.unpack(second), keys=Ids.unpack(keys))


def _escaped(ids: Ids) -> pa.Array:
    return pc.replace_substring(pc.replace_substring(ids.names(), "\\", "\\\\"), "^", "\\^")


def _sorted_distinct(numbers: list[Integers]) -> Integers:
    return np.sort(pd.unique(np.concatenate(numbers)))
