"""Absorbs the fixed effects of a dataset's columns, and writes the notes about them.

The mathematics is in `linalg/effects/`. This module adds the limits on memory, the ids of the
levels, and what the user is told.
"""

from lit_linreg.engine.linalg.effects.demean import Absorption, absorb
from lit_linreg.engine.linalg.rows import Rows
from lit_linreg.engine.store.dataset import Absorbed
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.terms.fixed_effects import Ids, unseen_notes
from lit_linreg.errors import InputError, Note, counted, listing

# The effects have levels x (terms + targets) entries. This many take 4 GB.
MAX_EFFECT_ENTRIES = 2**29
# The demeaned rows are kept in memory if they have at most this many entries, which take 128 MB.
MAX_HELD_ENTRIES = 2**24


def absorb_columns(
    train: Rows, ids: dict[str, Ids], provenance: Provenance
) -> tuple[Absorbed, list[Note]]:
    """Estimate fixed effects from the training rows, and return them with notes for the user.

    Every rank must call this.

    Args:
        train: The training rows, with the codes of their levels.
        ids: For each absorbed column, the ids that occur in any split.
        provenance: Gives the number of rows and of clusters.
    """
    levels = [len(column_ids) for column_ids in ids.values()]
    if sum(levels) * (train.terms + train.targets) > MAX_EFFECT_ENTRIES:
        raise InputError(
            f"The effects of {sum(levels):,} levels (--data.absorb) on {train.terms:,} terms would "
            "take over 4 GB. Fit fewer terms, or absorb their columns of labels too."
        )
    hold = can_hold_demeaned_rows(provenance, train)
    absorption = absorb(train, levels, provenance.clusters, hold=hold)
    trained = []
    unseen = {}
    for (column, column_ids), is_trained in zip(ids.items(), absorption.trained, strict=True):
        trained.append(column_ids.only(is_trained.numpy()))
        unseen[column] = column_ids.only(~is_trained.numpy())
    notes = [*_absorption_notes(absorption, list(ids)), *unseen_notes(unseen)]
    return Absorbed(absorption, trained), notes


def can_hold_demeaned_rows(provenance: Provenance, train: Rows) -> bool:
    """Return whether the rows are few enough to keep in memory with their effects subtracted."""
    # A row has its terms, its targets and their offsets, and a weight, a cluster and a number.
    entries_per_row = train.terms + 2 * train.targets + 3
    return provenance.rows * entries_per_row <= MAX_HELD_ENTRIES


def _absorption_notes(absorption: Absorption, columns: list[str]) -> list[Note]:
    counts = absorption.counts
    notes = []
    if counts.singletons:
        message = (
            f"Singletons: {counted(counts.singletons, 'row')}. Each has an effect to itself and "
            "is fitted exactly, which flatters the training scores. The errors leave them out."
        )
        notes.append(Note("singletons", message))
    if counts.sets > 1:
        message = (
            f"The levels of {listing(columns)} fall into {counts.sets:,} sets that no row "
            "connects. The coefficients are sound, but effects compare, and new pairs of levels "
            "can be predicted, only within a set."
        )
        notes.append(Note("effects_disconnected", message))
    if not absorption.converged:
        message = (
            f"The absorbed effects have not converged after {counted(absorption.steps, 'step')}: "
            f"they are off by {absorption.error:.0e} of a column's spread or more, and so both "
            "solvers' weights may be wrong. Few rows link the levels; absorb fewer columns."
        )
        notes.append(Note("effects_not_converged", message))
    return notes
