"""What the data layer hands to the model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from lit_linreg.engine.linalg.effects.demean import Absorption
from lit_linreg.engine.linalg.folds import DEFAULT_FOLDS, MAX_ENTRIES, Folding, Folds, measure_folds
from lit_linreg.engine.linalg.moments import Moments, UnusableRowsError, is_small, measure_moments
from lit_linreg.engine.linalg.rows import Batch, Rows
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.terms.fixed_effects import Effects, Ids
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError

Members = dict[str, slice | Tensor]  # the rows of a block that belong to each split


@dataclass(frozen=True)
class Absorbed:
    absorption: Absorption
    ids: list[Ids]  # for each column, those that have training rows


@dataclass(frozen=True)
class Dataset:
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
    mixed: Callable[[], Iterable[tuple[Batch, Members]]] | None = None  # all splits in one pass
    folding: Folding | None = None  # None for a user's loader
    absorbed: Absorbed | None = None  # all the rows are then what its effects leave of them
    has_row_numbers: bool = True  # a user's loader may hide each row's place in the input
    gives_vectors: bool = False  # and may give a single feature as (rows,)

    def by_split(self) -> Iterable[tuple[Batch, Members]]:
        """Every row once. A stream is read once, and not again for each split."""
        if self.mixed is not None:
            return self.mixed()
        splits = {"train": self.train, "val": self.val, "test": self.test}
        return ((block, {n: slice(None)}) for n, rows in splits.items() if rows for block in rows)

    @property
    def absorption(self) -> Absorption | None:
        return None if self.absorbed is None else self.absorbed.absorption

    def effects(self, weight: Tensor) -> Effects | None:
        """The best absorbed effects beside these weights (targets, terms)."""
        if self.absorbed is None:
            return None
        return Effects(
            self.schema.absorbed, self.absorbed.ids, self.absorbed.absorption.effects(weight)
        )

    @property
    def has_folds(self) -> bool:
        """Whether the user asked for them."""
        return self.folding is not None and self.folding.asked

    def folds(self) -> Folds:
        """Those that were asked for, or else a few of the same split. Every rank must call this."""
        return self._folds

    @cached_property
    def _folds(self) -> Folds:
        if self.folding is None:
            return Folds.interleaved(self.train, DEFAULT_FOLDS)
        parts = self.folding.parts
        if parts * (self.train.terms + self.train.targets) ** 2 > MAX_ENTRIES:
            raise InputError(
                f"The sums of {parts:,} folds of {self.train.terms:,} terms would take over 2 GB. "
                "Lower --data.folds."
            )
        return measure_folds(self.train, self.folding, careful=self._is_small)

    @property
    def _is_small(self) -> bool:
        return is_small(self.sizes["train"], self.train.terms + self.train.targets)

    @cached_property
    def moments(self) -> Moments:
        if self.absorbed is not None:
            return self.absorbed.absorption.moments
        if self.has_folds and not self._is_small and self._folds.whole is not None:
            return self._folds.whole  # which spares a pass
        try:
            return measure_moments(self.train)
        except UnusableRowsError as error:
            raise InputError(f"{self.provenance.name} cannot be fitted: {error}.") from None
