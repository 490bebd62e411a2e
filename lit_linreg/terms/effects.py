"""The absorbed effects of a fitted model: a value for each level and target."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lit_linreg.errors import Note, counted, listing
from lit_linreg.linalg.rows import Block
from lit_linreg.terms.factors import level_name
from lit_linreg.terms.ids import UNSEEN, Ids

TABLE_ROWS = 2**16  # at a time


@dataclass(frozen=True)
class Offsets:
    """A model's effects in the order of some table's own codes, on the batches' device."""

    tables: list[Tensor]  # for each absorbed column, (levels, targets)
    codes: list[Tensor]  # for each, (levels,): the model's code of that level, or UNSEEN
    notes: list[Note]

    def __call__(self, block: Block) -> Block:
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
