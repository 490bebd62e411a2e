"""The `Dataset` of a fit whose batches go through a user's batch hooks.

The rows are what the hooks make of them, so a term or a target may no longer be what its column's
name says. One that the hooks leave alone keeps its name, and any other is named after its position,
such as `hooked_x0` or `hooked_y`.

Where our passes cannot follow the hooks, the steps see other rows than the analytic solution does.
Such a fit still trains, but it gets a warning, and never counts as converged. Every rank must call
the public functions here.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor

from lit_linreg.data.batch_hooks import BatchHooks, agree, count_rows, same_random_state
from lit_linreg.data.ranks import ranks_of
from lit_linreg.data.user_loader import (
    as_batch,
    check_rereadable,
    count_all_rows,
    dataset_from_loaders,
    without_weightless_rows,
)
from lit_linreg.engine.linalg.ranks import Ranks, collect_shares
from lit_linreg.engine.linalg.rows import Batch, Rows
from lit_linreg.engine.store.batches import Reiterable
from lit_linreg.engine.store.dataset import Dataset, Hooked, SplitBlocks
from lit_linreg.engine.tables.split import SplitName
from lit_linreg.engine.terms.formula import Target
from lit_linreg.engine.terms.schema import Column, Schema, check_size, numbered
from lit_linreg.errors import InputError, Note

# The rows are copied, in case the hooks change during the fit, if they take at most one gigabyte.
MAX_COPIED_ENTRIES = 2**27
NOT_ROW_WISE = "is random, or depends on the other rows of a batch or on the state of training"


def hook_users_loaders(trainer: Trainer, source: object, train: Any, val: Any) -> Dataset:
    """Return the rows of a user's training and validation loaders as the hooks leave them."""
    ranks = ranks_of(trainer)
    check_rereadable(train)
    hooks = BatchHooks(trainer, source, train)
    name = type(source).__name__
    if not hooks.is_row_wise:
        return _without_hooks(dataset_from_loaders(name, train, val, ranks), hooks, NOT_ROW_WISE)
    data = dataset_from_loaders(name, train, val, ranks, through=hooks.over)
    changes = _find_changes(hooks, train, ranks)
    data = replace(data, has_row_numbers=data.has_row_numbers and changes.keeps_rows)
    return _describe_hooks(_as_at_start(data, hooks), hooks, train, changes, original=None)


def hook_our_dataset(trainer: Trainer, source: object, data: Dataset) -> Dataset:
    """Return a dataset whose rows are those of `data` after the user's batch hooks have run.

    `source` is the DataModule of this package that made `data`. The analytic solution and the
    scores read the rows outside Lightning's loop, so they need the hooks applied here. The
    `loaders` are not changed, because Lightning runs the hooks on their batches itself. If the
    hooks cannot be applied here, the rows stay as they are, and the fit gets a warning.
    """
    batches = Reiterable(data.train.read)
    hooks = BatchHooks(trainer, source, batches)
    obstacle = _find_obstacle(hooks, batches, data.schema)
    if obstacle is not None:
        return _without_hooks(data, hooks, obstacle)
    changes = _find_changes(hooks, batches, data.train.ranks)
    passes = _Passes(hooks, terms=changes.terms.width, targets=changes.targets.width)

    splits = {split: passes.rows(rows, split) for split, rows in _splits_of(data).items()}
    sizes = data.sizes | {split: count_all_rows(rows) for split, rows in splits.items()}
    dropped = sum(data.sizes.values()) - sum(sizes.values())
    hooked = replace(
        data,
        schema=_rename(data.schema, changes),
        provenance=replace(data.provenance, dropped=data.provenance.dropped + dropped),
        train=splits["train"],
        val=splits.get("val"),
        test=splits.get("test"),
        blocks=Reiterable(partial(passes.blocks, data.blocks)),
        sizes=sizes,
        batch_rows=sizes["train"] / data.steps,
        is_streamed=False,  # A stream is scored in another thread, where hooks must not run.
        train_gram=None,
        level_rows=None if changes.terms.any else data.level_rows,
    )
    if not data.is_streamed:  # Only the analytic solver, which has no epochs, gets a stream.
        hooked = _as_at_start(hooked, hooks)
    return _describe_hooks(hooked, hooks, batches, changes, original=data)


@dataclass(frozen=True)
class _Passes:
    """Makes passes over our own batches, through hooks that give this many terms and targets."""

    hooks: BatchHooks
    terms: int
    targets: int

    def rows(self, plain: Rows, split: SplitName) -> Rows:
        """Return the rows of one split as the hooks leave them."""

        def read() -> Iterator[Batch]:
            return (block for _, block in self.blocks((split, each) for each in plain.read()))

        return Rows(read=read, terms=self.terms, targets=self.targets, ranks=plain.ranks)

    def blocks(self, plain: Iterable[tuple[SplitName, Batch]]) -> Iterator[tuple[SplitName, Batch]]:
        """Yield each block as the hooks leave it, with the name of its split."""
        for split, before in plain:
            if len(before.x):
                after = as_batch(self.hooks.for_pass(before, split))
                yield split, without_weightless_rows(self._complete(before, after))

    def _complete(self, before: Batch, after: Batch) -> Batch:
        """Check a block that the hooks returned, and restore the fields that a tuple lacks."""
        name = self.hooks.name
        if (after.x.shape[1], after.y.shape[1]) != (self.terms, self.targets):
            raise InputError(
                f"{name} must give every batch the same numbers of terms and targets, in training "
                "and outside it."
            )
        if not _tells_which_rows(before, after):
            raise InputError(
                f"{name} changes the number of rows, and does not say which rows remain. Return "
                "`batch.take(mask)`, or choose the rows with --data.where."
            )
        if after.row is None:
            return before._replace(x=after.x, y=after.y, weight=after.weight)
        if before.period is not None and (after.period is None or after.unit is None):
            raise InputError(
                f"{name} drops the periods of --data.time. Return `batch._replace(x=...)`."
            )
        return after


def _tells_which_rows(before: Batch, after: Batch) -> bool:
    """Return whether each row that the hooks returned can be traced to one that they were given."""
    if after.row is None:
        return len(after.x) == len(before.x)
    return count_rows(after) is not None


# ---- Hooks that our passes cannot follow


def _find_obstacle(hooks: BatchHooks, batches: Iterable[Batch], schema: Schema) -> str | None:
    """Return what the hooks do that our passes cannot follow, to complete "the hook", or None."""

    def after(batch: Batch) -> Batch:
        return as_batch(hooks.for_pass(batch, "train"))

    def keeps_weights(batch: Batch) -> bool:
        return batch.weight is None or after(batch).weight is not None

    def keeps_values(batch: Batch) -> bool:
        result = after(batch)
        return len(result.x) == len(batch.x) and agree(result[:3], batch[:3])

    if not hooks.is_row_wise:
        return NOT_ROW_WISE
    if schema.absorbed and not hooks.holds_for_all(batches, keeps_values):
        return (
            "changes the rows after --data.absorb has taken the effects out. Make the change in "
            "--data.formula instead"
        )
    if not hooks.holds_for_all(batches, keeps_weights):
        return "drops the weights of --data.sample_weight. Make it return `batch._replace(x=...)`"
    if not hooks.holds_for_all(batches, lambda batch: _tells_which_rows(batch, after(batch))):
        return (
            "changes the number of rows, and does not say which rows remain. Make it return "
            "`batch.take(mask)`"
        )
    return None


def _without_hooks(data: Dataset, hooks: BatchHooks, obstacle: str) -> Dataset:
    """Return `data` as it is before the hooks, with a warning that gives the `obstacle`."""
    first = _as_batch_or_none(hooks.first_result)
    keeps_width = first is None or first.x.shape[1] == data.train.terms
    if not all(data.train.ranks.collect(keeps_width)):
        raise InputError(
            f"The model cannot be set up for {hooks.name}, which changes the number of terms and "
            f"also {obstacle}."
        )
    warning = Note(
        "batch_hooks",
        f"The analytic solution and the scores describe the rows before {hooks.name}, but "
        f"Lightning's steps see the rows after it. That is because the hook {obstacle}.",
    )
    hooked = Hooked(
        name=hooks.name,
        changes_terms=True,
        changes_targets=True,
        original=None,
        find_mismatch=lambda: warning,
    )
    return replace(data, hooked=hooked)


def _as_at_start(data: Dataset, hooks: BatchHooks) -> Dataset:
    """Return `data` with passes that read a copy of its rows once the hooks have changed.

    The moments and the analytic solution are of the rows at the start, so the scores must be too.
    Until then the passes go through the hooks, so that they still show a loader whose rows vary.
    """
    is_copied = sum(data.sizes.values()) * data.train.terms <= MAX_COPIED_ENTRIES

    def steady(rows: Rows) -> Rows:
        copy = list(rows) if is_copied else None

        def read() -> Iterable[Batch]:
            if not hooks.has_changed():
                return rows.read()
            if copy is None:
                raise InputError(
                    f"The output of {hooks.name} for a row has changed during the fit, and there "
                    "are too many rows to keep a copy of the original output. Make the change in "
                    "`training_step`."
                )
            return copy

        return replace(rows, read=read)

    splits = {split: steady(rows) for split, rows in _splits_of(data).items()}
    return replace(
        data,
        train=splits["train"],
        val=splits.get("val"),
        test=splits.get("test"),
        blocks=SplitBlocks(splits),
    )


def _splits_of(data: Dataset) -> dict[SplitName, Rows]:
    splits: dict[SplitName, Rows | None] = {"train": data.train, "val": data.val, "test": data.test}
    return {split: rows for split, rows in splits.items() if rows is not None}


def _find_mismatch(hooks: BatchHooks) -> Note | None:
    """Return a warning if the steps have seen other rows than passes through the hooks do."""
    if hooks.has_changed_on_any_rank():
        return Note(
            "batch_hooks",
            f"The analytic solution and the scores describe the rows as {hooks.name} returned them "
            "at the start, but later steps saw other values. That is because the hook depends on "
            "the epoch, or on something else that has changed during the fit.",
        )
    if hooks.augments:
        return Note(
            "batch_hooks",
            "The analytic solution and the scores describe the rows as validation sees them, but "
            f"training steps see different rows. That is because {hooks.name} augments the rows.",
        )
    return None


# ---- What the hooks change


@dataclass(frozen=True)
class _ColumnChanges:
    """What the hooks do to the columns of x, or to those of y.

    Attributes:
        width: The number of columns that they return.
        intact: The positions of the columns that they return as they were given.
        any: Whether they change, add or remove any column.
    """

    width: int
    intact: frozenset[int]
    any: bool

    @classmethod
    def between(cls, before: Tensor | None, after: Tensor) -> "_ColumnChanges":
        """Compare two matrices. `before` is None if the hooks were given no such matrix."""
        width = after.shape[1]
        if before is None or len(before) != len(after):
            return cls(width=width, intact=frozenset(), any=True)
        given = before[:, :width].to(after.device)
        returned = after[:, : before.shape[1]]
        # Rounding to float32, which a user's own module asks for, does not count as a change.
        is_intact = ((returned == given) | (returned == given.float())).all(0)
        intact = frozenset(is_intact.nonzero().flatten().tolist())
        return cls(width=width, intact=intact, any=len(intact) < max(width, before.shape[1]))

    def merge(self, other: "_ColumnChanges") -> "_ColumnChanges":
        """Return the changes to two sets of rows together."""
        return replace(self, intact=self.intact & other.intact, any=self.any or other.any)

    def names(self, given: Sequence[str], stem: str) -> list[str]:
        """Return each column's name: the `given` one if it is intact, and else a numbered one."""
        made_up = numbered(f"hooked_{stem}", self.width)
        return [given[at] if at in self.intact else name for at, name in enumerate(made_up)]


@dataclass(frozen=True)
class _Changes:
    """What the hooks do to the terms and targets, and whether each batch keeps its length."""

    terms: _ColumnChanges
    targets: _ColumnChanges
    keeps_rows: bool

    @classmethod
    def between(cls, given: Any, after: Batch) -> "_Changes":
        """Compare the batch that the hooks were `given`, which has any form, with their result."""
        before = _as_batch_or_none(given)
        keeps_rows = count_rows(given) == len(after.x)
        if before is not None and before.row is not None and after.row is not None:
            before = before.take(torch.isin(before.row, after.row))
        return cls(
            terms=_ColumnChanges.between(None if before is None else before.x, after.x),
            targets=_ColumnChanges.between(None if before is None else before.y, after.y),
            keeps_rows=keeps_rows,
        )

    def merge(self, other: "_Changes") -> "_Changes":
        """Return the changes to two sets of rows together."""
        return _Changes(
            terms=self.terms.merge(other.terms),
            targets=self.targets.merge(other.targets),
            keeps_rows=self.keeps_rows and other.keeps_rows,
        )


def _find_changes(hooks: BatchHooks, batches: Iterable[Any], ranks: Ranks) -> _Changes:
    """Return what the hooks change in any of the training batches, on any rank."""

    def compare_own_batches() -> set[_Changes]:
        with same_random_state():
            return {
                _Changes.between(batch, as_batch(hooks.for_pass(batch, "train")))
                for batch in batches
                if count_rows(batch) != 0
            }

    shares = collect_shares(ranks, compare_own_batches)
    return reduce(_Changes.merge, (changes for share in shares for changes in share))


def _as_batch_or_none(batch: Any) -> Batch | None:
    try:
        return as_batch(batch)
    except InputError:
        return None


# ---- What the user is told


def _rename(schema: Schema, changes: _Changes) -> Schema:
    """Return the schema of the hooks' results, given that of the batches which they get."""
    if changes.targets.any and schema.classes is not None:
        raise InputError(
            f"A batch hook changes the targets, which are the indicators of the classes in "
            f"{schema.classes.name}. With classes, a hook may change only the terms."
        )
    if changes.targets.any:
        given = {target.name: target for target in schema.effective_formula.targets}
        names = changes.targets.names(list(schema.targets), stem="y")
        targets = tuple(given.get(name, Target(name, ("column", name))) for name in names)
        formula = None if schema.formula is None else replace(schema.formula, targets=targets)
        schema = replace(schema, targets=tuple(names), formula=formula)
    if changes.terms.any:
        # Each term becomes a numeric column, since it may no longer be a level or a basis function.
        check_size({"x": changes.terms.width})
        columns = tuple(map(Column, changes.terms.names(schema.terms, stem="x")))
        formula = schema.formula
        if formula is not None:
            factors = tuple(column.as_factor() for column in columns)
            products = tuple((column.name,) for column in columns)
            formula = replace(formula, factors=factors, products=products)
        schema = replace(schema, columns=columns, formula=formula)
    return schema


def _describe_hooks(
    data: Dataset,
    hooks: BatchHooks,
    batches: Iterable[Any],
    changes: _Changes,
    original: Dataset | None,
) -> Dataset:
    """Return `data` with a record of what the hooks do, and the notes that say so."""

    def is_same_when_scored(batch: Any) -> bool:
        return agree(hooks.for_pass(batch, "train"), hooks.run(batch, "val"))

    notes = list(data.provenance.notes)
    if changes.terms.any or changes.targets.any:
        message = f"The coefficients and scores are for the values that {hooks.name} returns."
        if original is not None:
            message += " A name that starts with hooked_ gives the position of a changed column."
        notes.append(Note("hooked_rows", message))
        if not hooks.holds_for_all(batches, is_same_when_scored):
            message = (
                f"The model is fitted and scored on different values, because {hooks.name} changes "
                "a row differently during training and outside it."
            )
            notes.append(Note("batch_hooks", message))
    hooked = Hooked(
        name=hooks.name,
        changes_terms=changes.terms.any,
        changes_targets=changes.targets.any,
        original=original,
        find_mismatch=partial(_find_mismatch, hooks),
    )
    return replace(data, provenance=replace(data.provenance, notes=notes), hooked=hooked)
