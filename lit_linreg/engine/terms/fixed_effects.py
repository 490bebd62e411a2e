"""The fixed effects of a fitted model: storing them, applying them to new rows, and notes on them.

An absorbed column has no terms. In their place the model keeps one value, an effect, for each level
and target, and adds it to the prediction. `engine.linalg.effects` estimates the effects.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from lit_linreg.engine.linalg.rows import Batch
from lit_linreg.engine.terms.formula import UNSEEN, level_name
from lit_linreg.engine.terms.ids import GroupIds, unpack_ids
from lit_linreg.errors import Note, counted, listing

TABLE_ROWS = 2**16  # effects.csv is written this many rows at a time.


@dataclass(frozen=True)
class Effects:
    """The fitted effect of every level of every absorbed column.

    Each column's effects average zero over the training rows. A level that the training rows lack
    gets that average, so its effect is zero.

    Attributes:
        columns: The names of the absorbed columns. A pair of columns, `a^b`, counts as one.
        ids: For each column, its levels in the training rows.
        values: For each column, the effects, shaped (levels, targets).
    """

    columns: tuple[str, ...]
    ids: list[GroupIds]
    values: list[Tensor]

    @classmethod
    def from_entry(cls, entry: list[dict[str, Any]]) -> "Effects":
        """Rebuild the effects, on the CPU, from what `to_entry` put in a checkpoint."""
        return cls(
            columns=tuple(each["column"] for each in entry),
            ids=[unpack_ids(each["ids"].cpu().numpy()) for each in entry],
            values=[each["values"].cpu() for each in entry],
        )

    def to_entry(self) -> list[dict[str, Any]]:
        """Return the effects as tensors and plain values, for a checkpoint."""
        return [
            {"column": column, "ids": torch.from_numpy(ids.packed), "values": values}
            for column, ids, values in zip(self.columns, self.ids, self.values, strict=True)
        ]

    def offsets(
        self,
        table_ids: Sequence[GroupIds],
        found: Sequence[NDArray[np.int32]],
        device: torch.device,
    ) -> "Offsets":
        """Arrange the effects by the levels of another table, such as one to predict.

        For each absorbed column, `table_ids` has that table's ids, and `found` the model's code for
        each of them. An `UNSEEN` id gets an effect of zero, and is counted in the result's notes.
        The code after the last id is for rows that cannot be predicted, and its effect is NaN.
        """
        tables = []
        model_codes = []
        unseen = {}
        for column, values, wanted, codes in zip(
            self.columns, self.values, table_ids, map(torch.from_numpy, found), strict=True
        ):
            is_unseen = codes == UNSEEN
            table = values[codes].masked_fill(is_unseen[:, None], 0)
            tables.append(pad(table, (0, 0, 0, 1), value=torch.nan).to(device))
            model_codes.append(pad(codes, (0, 1), value=UNSEEN).to(device))
            unseen[column] = wanted.only(is_unseen.numpy())
        return Offsets(tables=tables, codes=model_codes, notes=unseen_notes(unseen))

    def tables(self, targets: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the rows of effects.csv, in tables of at most `TABLE_ROWS` rows."""
        for column, ids, values in zip(self.columns, self.ids, self.values, strict=True):
            levels = ids.names()
            for index, target in enumerate(targets):
                for start in range(0, len(levels), TABLE_ROWS):
                    part = levels.slice(start, TABLE_ROWS)
                    effect = np.ascontiguousarray(values[start : start + TABLE_ROWS, index].numpy())
                    yield pa.table(
                        {
                            "column": pa.repeat(column, len(part)),
                            "level": part,
                            "target": pa.repeat(target, len(part)),
                            "effect": effect,
                        }
                    )


@dataclass(frozen=True)
class Offsets:
    """A model's effects, indexed by the level codes of one table and placed on its batches' device.

    Attributes:
        tables: For each absorbed column, the effects, shaped (the table's levels + 1, targets).
        codes: For each absorbed column, the model's code for each of the table's levels, or UNSEEN.
        notes: A note that names the levels that the model has not seen, if there are any.
    """

    tables: list[Tensor]
    codes: list[Tensor]
    notes: list[Note]

    def __call__(self, block: Batch) -> Batch:
        """Return the block with each row's total effect in `offset`, and subtracted from `y`.

        The result has no `levels`.
        """
        assert block.levels is not None
        pairs = zip(self.tables, block.levels.T, strict=True)
        offset = torch.stack([table.index_select(0, codes) for table, codes in pairs]).sum(0)
        has_targets = block.y.shape[1] > 0  # Rows to predict have none.
        y = block.y - offset if has_targets else block.y
        return block._replace(y=y, levels=None, offset=offset)

    def own_codes(self, levels: Tensor) -> Tensor:
        """Translate the table's level codes into the model's. Both are (rows, absorbed columns)."""
        pairs = zip(self.codes, levels.T, strict=True)
        return torch.stack([to_model.index_select(0, codes) for to_model, codes in pairs], dim=1)


def unseen_notes(unseen: dict[str, GroupIds]) -> list[Note]:
    """Return a note on the ids, given by absorbed column, that the training rows lack, if any."""
    descriptions = []
    for column, ids in unseen.items():
        if len(ids):
            examples = ", ".join(map(level_name, ids.names()[:3].to_pylist()))
            more = ", ..." if len(ids) > 3 else ""
            descriptions.append(f"{column} ({counted(len(ids), 'level')}: {examples}{more})")
    return unseen_levels(descriptions)


def unseen_levels(descriptions: list[str]) -> list[Note]:
    """Return the note that unseen levels are predicted at the average effect, if there are any.

    `descriptions` has one phrase for each column with unseen levels, whether it is absorbed or not.
    """
    if not descriptions:
        return []
    message = (
        "Some levels do not occur in the training rows, so their predictions use the average "
        f"effect of their column: {listing(descriptions)}."
    )
    return [Note("unseen_levels", message)]


def effects_left_out(absorbed: Sequence[str]) -> list[Note]:
    """Return the note that a prediction from terms alone lacks these absorbed columns' effects.

    The list is empty if the model absorbs no columns.
    """
    if not absorbed:
        return []
    message = (
        "These predictions use the average effect in place of the absorbed effects of "
        f"{listing(absorbed)}, because only the terms were given. To include those effects, give "
        "the original columns to predict or to a Table."
    )
    return [Note("effects_left_out", message)]
