"""The absorbed effects of a fitted model: a value for each level and target.

Ids: labels that may be millions, as of absorbed columns and clusters.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_linreg.engine.linalg.rows import Batch
from lit_linreg.engine.terms.formula import level_name
from lit_linreg.errors import Note, counted, listing

Integers = NDArray[np.int64]
Texts = NDArray[np.object_]
UNSEEN = -1
MAX_SPARSENESS = 8  # numbers that lie this close together are looked up in a table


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
        if not len(numbers) or numbers[-1] - numbers[0] > MAX_SPARSENESS * len(numbers):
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


TABLE_ROWS = 2**16  # at a time


@dataclass(frozen=True)
class Offsets:
    """A model's effects in the order of some table's own codes, on the batches' device."""

    tables: list[Tensor]  # for each absorbed column, (levels, targets)
    codes: list[Tensor]  # for each, (levels,): the model's code of that level, or UNSEEN
    notes: list[Note]

    def __call__(self, block: Batch) -> Batch:
        assert block.levels is not None
        pairs = zip(self.tables, block.levels.T, strict=True)
        offset = torch.stack([table.index_select(0, codes) for table, codes in pairs]).sum(0)
        y = block.y - offset if block.y.shape[1] else block.y  # rows to predict have none
        return block._replace(y=y, levels=None, offset=offset)

    def own_codes(self, levels: Tensor) -> Tensor:
        """The model's codes for the table's, both (rows, absorbed columns)."""
        pairs = zip(self.codes, levels.T, strict=True)
        return torch.stack([own.index_select(0, theirs) for own, theirs in pairs], dim=1)


@dataclass(frozen=True)
class Effects:
    """Each column's effects average zero over the training rows, and so a new level's is zero."""

    columns: tuple[str, ...]
    ids: list[Ids]
    values: list[Tensor]  # for each column, (levels, targets)

    @classmethod
    def from_entry(cls, entry: list[dict[str, Any]]) -> "Effects":
        return cls(
            columns=tuple(each["column"] for each in entry),
            ids=[Ids.unpack(each["ids"].cpu().numpy()) for each in entry],
            values=[each["values"].cpu() for each in entry],
        )

    def to_entry(self) -> list[dict[str, Any]]:
        """For a checkpoint."""
        return [
            {"column": column, "ids": torch.from_numpy(ids.packed), "values": values}
            for column, ids, values in zip(self.columns, self.ids, self.values, strict=True)
        ]

    def offsets(self, theirs: Sequence[Ids], device: torch.device) -> Offsets:
        """For a table that has these ids."""
        tables, own_codes, unseen = [], [], {}
        for column, ids, values, other in zip(
            self.columns, self.ids, self.values, theirs, strict=True
        ):
            codes = torch.from_numpy(ids.find(other.numbers, other.texts))
            is_new = codes == UNSEEN
            tables.append(values[codes].masked_fill(is_new[:, None], 0).to(device))
            own_codes.append(codes.to(device))
            unseen[column] = other.only(is_new.numpy())
        return Offsets(tables, own_codes, unseen_notes(unseen))

    def tables(self, targets: Sequence[str]) -> Iterator[pa.Table]:
        """The rows of effects.csv."""
        for column, ids, values in zip(self.columns, self.ids, self.values, strict=True):
            levels = ids.names()
            for place, target in enumerate(targets):
                for start in range(0, len(levels), TABLE_ROWS):
                    part = levels.slice(start, TABLE_ROWS)
                    effect = np.ascontiguousarray(values[start : start + TABLE_ROWS, place].numpy())
                    yield pa.table(
                        {
                            "column": pa.repeat(column, len(part)),
                            "level": part,
                            "target": pa.repeat(target, len(part)),
                            "effect": effect,
                        }
                    )


def unseen_notes(unseen: dict[str, Ids]) -> list[Note]:
    shown = []
    for column, ids in unseen.items():
        if len(ids):
            examples = ", ".join(map(level_name, ids.names()[:3].to_pylist()))
            more = ", ..." if len(ids) > 3 else ""
            shown.append(f"{column} ({counted(len(ids), 'level')}: {examples}{more})")
    return unseen_levels(shown)


def unseen_levels(shown: list[str]) -> list[Note]:
    """`shown` has an entry for each column that has any, be it absorbed or not."""
    if not shown:
        return []
    message = (
        "Levels unseen in the training rows are predicted at their column's average effect: "
        f"{listing(shown)}."
    )
    return [Note("unseen_levels", message)]


def effects_left_out(absorbed: Sequence[str]) -> list[Note]:
    """For a use of the model that has its terms, but not the absorbed columns."""
    if not absorbed:
        return []
    message = (
        f"Terms alone are predicted at the average effect, without the effects of "
        f"{listing(absorbed)}. For those, give predict or a Table the columns themselves."
    )
    return [Note("effects_left_out", message)]
