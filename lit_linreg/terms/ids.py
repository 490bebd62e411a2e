"""Ids: labels that may be millions, as of absorbed columns and clusters."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Texts = NDArray[np.object_]
UNSEEN = -1
MOST_SPARSENESS = 8  # numbers that lie this close together are looked up in a table


@dataclass(frozen=True)
class Ids:
    """The different ids of a column. A code is a place among the numbers and then the texts."""

    numbers: Integers  # both are sorted, so the codes do not depend on the order of the rows
    texts: Texts

    @classmethod
    def of(cls, chunks: Iterable[tuple[Integers, Texts]]) -> "Ids":
        numbers, texts = [np.empty(0, np.int64)], set[str]()
        for new_numbers, new_texts in chunks:
            numbers.append(pd.unique(new_numbers))
            if sum(map(len, numbers)) > 2**20 + 2 * len(numbers[0]):
                numbers = [_distinct(numbers)]
            texts.update(new_texts)
        return cls(_distinct(numbers), np.array(sorted(texts), object))

    @classmethod
    def unpack(cls, packed: NDArray[np.uint8]) -> "Ids":
        content = packed.tobytes()
        count = int.from_bytes(content[:8], "little")
        numbers = np.frombuffer(content, "<i8", count, offset=8).astype(np.int64)
        return cls(numbers, np.array(json.loads(content[8 + 8 * count :]), object))

    @cached_property
    def packed(self) -> NDArray[np.uint8]:
        """As bytes, for a cache or a checkpoint: the count of numbers, those, and JSON texts."""
        numbers = np.append(len(self.numbers), self.numbers).astype("<i8").tobytes()
        texts = json.dumps(self.texts.tolist()).encode()
        return np.frombuffer(bytearray(numbers + texts), np.uint8)

    def __len__(self) -> int:
        return len(self.numbers) + len(self.texts)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ids, (self.numbers, self.texts)  # without the hash tables

    def only(self, kept: NDArray[np.bool_]) -> "Ids":
        return Ids(self.numbers[kept[: len(self.numbers)]], self.texts[kept[len(self.numbers) :]])

    def names(self) -> pa.Array:
        texts = pa.array(self.texts, pa.string())
        return pa.concat_arrays([pa.array(self.numbers).cast(pa.string()), texts])

    def find(self, numbers: Integers, texts: Texts) -> NDArray[np.int32]:
        """The code of each of these numbers and then texts, or UNSEEN."""
        codes = self._by_text.get_indexer(pd.Index(texts, dtype=object))
        codes = np.where(codes == UNSEEN, UNSEEN, codes + len(self.numbers))
        return np.concatenate([self._find_numbers(numbers), codes], dtype=np.int32)

    def _find_numbers(self, numbers: Integers) -> NDArray[np.signedinteger[Any]]:
        if self._by_offset is None:
            return self._by_number.get_indexer(pd.Index(numbers, copy=False))
        places: Integers = numbers - (self.numbers[0] - 1)
        return self._by_offset.take(places, mode="clip")

    @cached_property
    def _by_offset(self) -> NDArray[np.int32] | None:
        """The codes from one below the least number to one above the greatest."""
        numbers = self.numbers
        if not len(numbers) or numbers[-1] - numbers[0] > MOST_SPARSENESS * len(numbers):
            return None
        table = np.full(numbers[-1] - numbers[0] + 3, UNSEEN, np.int32)
        table[numbers - (numbers[0] - 1)] = np.arange(len(numbers))
        return table

    @cached_property
    def _by_number(self) -> "pd.Index[int]":
        return pd.Index(self.numbers)

    @cached_property
    def _by_text(self) -> "pd.Index[str]":
        return pd.Index(self.texts, dtype=object)


def _distinct(numbers: list[Integers]) -> Integers:
    return np.sort(pd.unique(np.concatenate(numbers)))
