"""Adds the rows of `--data.val_path` and `--data.test_path` to the `Dataset` of a fit.

Each of those tables has a store or a stream of its own, which is encoded by the training table's
schema. The training rows are therefore exactly those of a fit without them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from lit_linreg.engine.linalg.effects.demean import WithinTransform
from lit_linreg.engine.linalg.rows import Batch, Rows
from lit_linreg.engine.store.batches import Collator, Reiterable
from lit_linreg.engine.store.dataset import Dataset, SplitBlocks
from lit_linreg.engine.store.storage import Storage
from lit_linreg.engine.tables.given_splits import with_given_rows
from lit_linreg.engine.tables.groups import match_effects
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.tables.split import SplitName
from lit_linreg.engine.terms.fixed_effects import Effects
from lit_linreg.errors import InputError, Note


def add_given_rows(
    data: Dataset, given: Mapping[SplitName, Storage], day_first: bool | None
) -> Dataset:
    """Return `data` with all the rows of each given table as its split. Every rank must call this.

    `day_first` is the order of the dates among absorbed ids, if the user has given it.
    """
    if not given:
        return data
    ranks = data.train.ranks
    loaders = dict(data.loaders)
    splits: dict[SplitName, Rows] = {}
    provenances: dict[SplitName, Provenance] = {}
    for split, storage in given.items():
        provenance = storage.provenance
        if len(set(ranks.collect(provenance.checksum))) > 1:
            raise InputError(f"The ranks have read different data from {provenance.name}.")
        within, effect_notes = _within_transform(data, storage, day_first)
        collate = Collator(
            data.schema, ranks, subtract_effects=within, sparse_entries=storage.sparse_entries
        )
        loaders[split] = storage.batches(range(provenance.rows), collate)
        splits[split] = Rows(
            read=loaders[split].__iter__, terms=collate.terms, targets=collate.targets, ranks=ranks
        )
        provenances[split] = replace(provenance, notes=[*provenance.notes, *effect_notes])
    return replace(
        data,
        provenance=with_given_rows(data.provenance, provenances),
        val=splits.get("val", data.val),
        test=splits.get("test", data.test),
        blocks=Reiterable(partial(_all_blocks, data, splits)),
        sizes={**data.sizes, **{split: each.rows for split, each in provenances.items()}},
        loaders=loaders,
    )


def _all_blocks(data: Dataset, given: dict[SplitName, Rows]) -> Iterator[tuple[SplitName, Batch]]:
    yield from data.blocks
    yield from SplitBlocks(given)


def _within_transform(
    data: Dataset, storage: Storage, day_first: bool | None
) -> tuple[WithinTransform | None, list[Note]]:
    """Return what subtracts the training rows' effects from a given table, if any are absorbed.

    The table numbers its levels in its own way, so the effects are matched to them by their ids.
    The notes name the levels that the training rows lack, whose effects are zero.
    """
    if data.absorbed is None:
        return None, []
    absorption = data.absorbed.absorption
    pairs = zip(absorption.within.tables, absorption.trained, strict=True)
    effects = Effects(
        columns=data.schema.absorbed,
        ids=data.absorbed.ids,
        values=[table.cpu()[is_trained] for table, is_trained in pairs],
    )
    matched = match_effects(effects, storage.absorbed_ids, day_first, data.train.ranks.device)
    return replace(absorption.within, tables=matched.tables), matched.notes
