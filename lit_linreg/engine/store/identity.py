"""Recognises the data that a model was fitted on, when a run is resumed or scored.

An identity is a dict of plain values, because a checkpoint stores it.
"""

from dataclasses import asdict
from typing import Any

from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.tables.split import Split

Identity = dict[str, Any]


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
    """Return whether two identities hold out the same rows for validation and testing."""
    return (
        _split_of(one) == _split_of(other)
        and one.get("rows") == other.get("rows")
        and one.get("held_out", "") == other.get("held_out", "")
    )


def _split_of(identity: Identity) -> Split | None:
    """Parse the stored split, so that a field which an older checkpoint lacks takes its default."""
    return Split(**identity["split"]) if "split" in identity else None
