"""`Dataset`: the data of one fit, as the model, the solvers and the statistics see it.

A checkpoint keeps only the data's `Identity`: its path, checksums and split options. With that, a
run that is resumed or scored can tell whether it has the same rows and the same split.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from lit_linreg.engine.linalg.column_moments import measure_columns
from lit_linreg.engine.linalg.effects.demean import Absorption
from lit_linreg.engine.linalg.first_stage import FirstStage, StageRows
from lit_linreg.engine.linalg.folds import (
    DEFAULT_FOLDS,
    MAX_ENTRIES,
    FoldAssignment,
    FoldMoments,
    measure_folds,
)
from lit_linreg.engine.linalg.gram import ShiftedGram
from lit_linreg.engine.linalg.moments import (
    Moments,
    UnusableRowsError,
    check_no_underflow,
    is_small,
    measure_moments,
)
from lit_linreg.engine.linalg.rows import Batch, Rows
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.tables.split import Split, SplitName
from lit_linreg.engine.terms.absent_levels import AbsentLevels, find_absent_levels
from lit_linreg.engine.terms.fixed_effects import Effects
from lit_linreg.engine.terms.ids import GroupIds
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError, Note

Identity = dict[str, Any]  # This is a dict of plain values, because a checkpoint stores it.


@dataclass(frozen=True)
class Absorbed:
    """The fixed effects that were estimated from the training rows, and the ids of their levels.

    Attributes:
        absorption: The effects, and the training rows after they are subtracted.
        ids: For each absorbed column, its distinct values in the training rows.
    """

    absorption: Absorption
    ids: list[GroupIds]


@dataclass(frozen=True)
class Instrumented:
    """The first stage of a fit with instruments, and the rows that it was estimated from.

    Attributes:
        stage: The first stage.
        convert: Turns blocks of `rows` into those of either stage.
        rows: This rank's share of the training rows, with the instruments as their last terms.
        absorption: The fixed effects that were taken out of `rows`, if any.
    """

    stage: FirstStage
    convert: StageRows
    rows: Rows
    absorption: Absorption | None


@dataclass(frozen=True)
class Hooked:
    """What a user's batch hooks have done to the rows of a `Dataset`.

    Attributes:
        name: The hooks, as `Class.method`.
        changes_terms: Whether they change the terms of any training row, or may do so.
        changes_targets: The same for its targets.
        original: The data before the hooks, if it is from one of our DataModules and the rows of
            the `Dataset` have gone through them.
        find_mismatch: The function behind `Dataset.mismatch_with_steps`.
    """

    name: str
    changes_terms: bool
    changes_targets: bool
    original: "Dataset | None"
    find_mismatch: Callable[[], Note | None]


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """The training, validation and test rows of one fit, and what is known about them.

    Attributes:
        schema: The columns, and the terms that are made of them.
        provenance: Where the rows came from, and the notes made while reading them.
        train: This rank's share of the training rows. Iterating over it makes one pass.
        val: This rank's share of the validation rows, or None if the split has no rows.
        test: This rank's share of the test rows, or None if the split has no rows.
        blocks: This rank's share of all three splits, each block with the name of its split.
        sizes: The number of rows in each split, over all ranks.
        batch_size: The most rows in a training batch, over all ranks.
        steps: The number of training batches in an epoch.
        batch_rows: The number of rows in a typical training batch, over all ranks.
        loaders: The batches of each split, for our DataModules to hand to the Trainer. This is
            empty for a user's own loader.
        is_streamed: Whether `blocks` reads the table again. It then yields the splits mixed, in one
            pass, and not one split after another.
        train_gram: The Gram matrix of the training rows, if it was summed while they were checked.
            It saves `moments` a pass.
        fold_assignment: How the training rows are divided into folds. A user's loader has none.
        level_rows: The training rows with a 0/1 term for each level of each categorical factor. It
            is None if there is no such factor, or if effects are absorbed.
        absorbed: The absorbed fixed effects, if any. They are already subtracted from all rows.
        has_row_numbers: Whether each row's position in the input is known. A user's sampler may
            hide it.
        gives_vectors: Whether a user's loader gives its single feature the shape (rows,).
        hooked: What the user's batch hooks have done to the rows, or None if there are none.
        instrumented: The first stage, if there are instruments. `train`, its loader and `moments`
            are then the second stage's, with the fitted terms. All other rows have the actual ones.
    """

    schema: Schema
    provenance: Provenance
    train: Rows
    val: Rows | None
    test: Rows | None
    blocks: Iterable[tuple[SplitName, Batch]]
    sizes: dict[str, int]
    batch_size: int
    steps: int
    batch_rows: float
    loaders: dict[SplitName, Iterable[Batch]] = field(default_factory=dict)
    is_streamed: bool = False
    train_gram: ShiftedGram | None = None
    fold_assignment: FoldAssignment | None = None
    level_rows: Rows | None = None
    absorbed: Absorbed | None = None
    has_row_numbers: bool = True
    gives_vectors: bool = False
    hooked: Hooked | None = None
    instrumented: Instrumented | None = None

    @cached_property
    def moments(self) -> Moments:
        """The moments of the training rows, measured on first use. Every rank must ask for them."""
        moments = self._measure_moments()
        check_no_underflow(
            moments, self.train, terms=self.schema.terms, targets=self.schema.targets
        )
        return moments

    @cached_property
    def held_train(self) -> Rows:
        """The training rows for a wide fit's many passes, which stay in memory if they fit."""
        return self.train.held()

    def residual_rows(self, weight: Tensor) -> Rows:
        """Return `train` with the model's own residuals under the slopes `weight` (targets, terms).

        Only a fit with instruments needs any change, as `StageRows.with_actual_residuals` explains.
        """
        if self.instrumented is None:
            return self.train
        convert = self.instrumented.convert.with_actual_residuals
        change = partial(convert, weight=weight.to(self.train.ranks.device))
        return self.instrumented.rows.map(change, terms=self.train.terms)

    def _measure_moments(self) -> Moments:
        if self.instrumented is not None:
            return self.instrumented.stage.second_stage_moments()
        if self.absorbed is not None:
            return self.absorbed.absorption.moments
        if self.has_folds and not self._is_small and self._folds.whole is not None:
            return self._folds.whole  # The folds are needed anyway, so this saves a pass.
        try:
            if self.schema.is_wide:
                return measure_columns(self.held_train)
            return measure_moments(self.train, gram=self.train_gram)
        except UnusableRowsError as error:
            raise InputError(f"{self.provenance.name} cannot be fitted: {error}.") from None

    def mismatch_with_steps(self) -> Note | None:
        """Return a warning if batch hooks give the training steps other rows than these.

        That can become so during a fit. Every rank must call this.
        """
        return None if self.hooked is None else self.hooked.find_mismatch()

    @property
    def has_folds(self) -> bool:
        """Whether the user asked for cross-validation."""
        return self.fold_assignment is not None and self.fold_assignment.asked

    def folds(self) -> FoldMoments:
        """Return the moments of the folds of the training rows. Every rank must call this.

        If the user asked for no folds, a default number of them is made, to choose the penalty's
        alpha. The first call may take a pass over the rows.
        """
        return self._folds

    def folds_for_penalty(self) -> FoldMoments:
        """Return `folds`, scored so that a level which a fold lacks takes the average effect."""
        folds = self._folds
        recoded = {
            part: absent.held_out_moments(folds.parts[part])
            for part, absent in self.absent_levels.items()
        }
        return replace(folds, recoded=recoded)

    @cached_property
    def absent_levels(self) -> dict[int, AbsentLevels]:
        """The levels that folds lack, by the part that each holds out. Every rank must ask."""
        if self.level_rows is None or self.fold_assignment is None:
            return {}
        formula = self.schema.effective_formula
        return find_absent_levels(formula, self.level_rows, self.fold_assignment, self._folds)

    @property
    def absorption(self) -> Absorption | None:
        """The result of absorbing the fixed effects, or None if no column is absorbed."""
        return None if self.absorbed is None else self.absorbed.absorption

    def effects(self, weight: Tensor) -> Effects | None:
        """Return the fixed effects that fit best given the slopes `weight` (targets, terms).

        The result is None if no column is absorbed.
        """
        if self.absorbed is None:
            return None
        values = self.absorbed.absorption.effects(weight)
        return Effects(self.schema.absorbed, self.absorbed.ids, values)

    @cached_property
    def _folds(self) -> FoldMoments:
        if self.fold_assignment is None:
            return FoldMoments.interleaved(self.train, DEFAULT_FOLDS)
        parts = self.fold_assignment.parts
        if parts * (self.train.terms + self.train.targets) ** 2 > MAX_ENTRIES:
            raise InputError(
                f"The sums of {parts:,} folds of {self.train.terms:,} terms would need over 2 GB "
                "of memory. Lower --data.folds."
            )
        return measure_folds(self.train, self.fold_assignment, careful=self._is_small)

    @property
    def _is_small(self) -> bool:
        return is_small(self.sizes["train"], self.train.terms + self.train.targets)


@dataclass(frozen=True)
class SplitBlocks:
    """Iterates over one split after another, and yields each block with the name of its split."""

    splits: dict[SplitName, Rows]

    def __iter__(self) -> Iterator[tuple[SplitName, Batch]]:
        for name, rows in self.splits.items():
            for block in rows:
                yield name, block


def identity_of(source: str, split: Split, provenance: Provenance) -> Identity:
    """Return what a checkpoint keeps in order to recognise these rows and their split later.

    `source` is the absolute path of the rows' files, or empty if they are not in files.
    """
    return {
        "source": source,
        "checksum": provenance.checksum,
        "recipe": provenance.recipe,
        "split": asdict(split),
        "rows": provenance.rows,
        "held_out": provenance.held_out,
    }


def same_rows(one: Identity, other: Identity) -> bool:
    """Return whether two identities describe the same rows.

    Synthetic rows are compared by the checksum of their generator's inputs (the "recipe"), because
    CPUs round the generated values differently. Other rows are compared by the checksum of their
    values, and so are those of an older checkpoint, which has no recipe.
    """
    key = "recipe" if one.get("recipe") and other.get("recipe") else "checksum"
    return one.get(key) == other.get(key)


def same_split(one: Identity, other: Identity) -> bool:
    """Return whether two identities have equal split options, row counts and held-out checksums.

    If `same_rows` is true as well, they hold out the same rows for validation and testing.
    """
    return (
        _split_of(one) == _split_of(other)
        and one.get("rows") == other.get("rows")
        and one.get("held_out", "") == other.get("held_out", "")
    )


def _split_of(identity: Identity) -> Split | None:
    """Parse the stored split, so that a field which an older checkpoint lacks takes its default."""
    return Split(**identity["split"]) if "split" in identity else None
