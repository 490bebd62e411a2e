"""What the data layer hands to the model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from lit_linreg.errors import InputError, Note
from lit_linreg.linalg.moments import Moments, UnusableRowsError, measure_moments
from lit_linreg.linalg.rows import Block, Rows
from lit_linreg.terms.schema import Schema

Members = dict[str, slice | Tensor]  # the rows of a block that belong to each split


@dataclass(frozen=True)
class Provenance:
    """Where the rows came from, and what became of them."""

    name: str
    rows: int = 0  # used, over all splits
    dropped: int = 0
    cluster_codes: int = 0
    checksum: str = ""
    notes: list[Note] = field(default_factory=list)
    excluded: int = 0  # by --data.where; they are not among the dropped

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Provenance":
        return cls(**{**saved, "notes": [Note(**note) for note in saved["notes"]]})


@dataclass(frozen=True)
class Prepared:
    """Data ready to fit."""

    schema: Schema
    provenance: Provenance
    train: Rows
    val: Rows | None
    test: Rows | None
    sizes: dict[str, int]  # rows in each split, over all ranks
    batch_size: int  # over all ranks
    steps: int  # in an epoch
    batch_rows: float  # in a typical batch, which the loss is divided by
    mixed: Callable[[], Iterable[tuple[Block, Members]]] | None = None  # all splits in one pass

    def by_split(self) -> Iterable[tuple[Block, Members]]:
        """Every row once. A stream is read once, and not again for each split."""
        if self.mixed is not None:
            return self.mixed()
        splits = {"train": self.train, "val": self.val, "test": self.test}
        return ((block, {n: slice(None)}) for n, rows in splits.items() if rows for block in rows)

    @cached_property
    def moments(self) -> Moments:
        try:
            return measure_moments(self.train)
        except UnusableRowsError as error:
            raise InputError(f"{self.provenance.name} cannot be fitted: {error}.") from None
