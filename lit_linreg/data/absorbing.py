"""Absorbing the effects of a table's training rows, and what is said of that."""

from lit_linreg.errors import InputError, Note, counted, listing
from lit_linreg.linalg.effects.absorption import Absorption, absorb
from lit_linreg.linalg.rows import Rows
from lit_linreg.terms.effects import unseen_notes
from lit_linreg.terms.ids import Ids
from lit_linreg.terms.prepared import Absorbed
from lit_linreg.terms.provenance import Provenance

MOST_ENTRIES = 2**29  # levels x (terms + targets), which is 4 GB
MOST_HELD_ENTRIES = 2**24  # of the rows, which is 128 MB


def absorb_columns(
    train: Rows, ids: dict[str, Ids], provenance: Provenance
) -> tuple[Absorbed, list[Note]]:
    """`ids` are those of all the splits, by column. Every rank must call this."""
    levels = [len(each) for each in ids.values()]
    if sum(levels) * (train.terms + train.targets) > MOST_ENTRIES:
        raise InputError(
            f"The effects of {sum(levels):,} levels (--data.absorb) on {train.terms:,} terms would "
            "take over 4 GB. Fit fewer terms, or absorb their columns of labels too."
        )
    absorption = absorb(train, levels, provenance.clusters, hold=can_be_held(provenance, train))
    trained, unseen = [], {}
    for (column, each), has_rows in zip(ids.items(), absorption.trained, strict=True):
        trained.append(each.only(has_rows.numpy()))
        unseen[column] = each.only(~has_rows.numpy())
    return Absorbed(absorption, trained), [*_notes(absorption, list(ids)), *unseen_notes(unseen)]


def can_be_held(provenance: Provenance, train: Rows) -> bool:
    """Whether the rows that the effects leave are few enough to keep in memory."""
    return provenance.rows * (train.terms + 2 * train.targets + 3) <= MOST_HELD_ENTRIES


def _notes(absorption: Absorption, columns: list[str]) -> list[Note]:
    counts, notes = absorption.counts, []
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
