"""Columns that name rows or people, rather than describe them."""

import re
from collections.abc import Sequence

import numpy as np

from lit_linreg.errors import Note, listing
from lit_linreg.tables.cells.profile import Profile
from lit_linreg.tables.cells.reading import Floats
from lit_linreg.tables.formats.source import Source
from lit_linreg.terms.schema import MOST_TERMS

MOST_LEVELS = 500  # unless the user names the column
FEWEST_COUNTED_ROWS = 30  # in a shorter table, 1, 2, 3, ... is as likely to be a variable
_ID = re.compile(r"(?i:id|.*[_ .]id)|.*[a-z]I[Dd]")
_PERHAPS_ID = re.compile(r"\w*id|id[_ .]?\w*|(.*[_ .])?(key|no|nr)\.?", re.IGNORECASE)
_COUNTS_SOMETHING = re.compile(
    r"[txn]\d*|.*(time|trend|da[ty]|week|month|quarter|qtr|year|period|hour|min|sec|step|age|rank).*",
    re.IGNORECASE,
)


def names_rows(source: Source, profile: Profile) -> bool:
    """Whether a column is so surely ids or free text that it is left out."""
    levels, rows = len(profile.labels), source.rows or 0
    if profile.kind == "label":
        return levels > min(MOST_LEVELS, max(10, rows // 2)) or levels == rows > 3
    if profile.kind != "number" or not _ID.fullmatch(profile.name):
        return False
    first = next(source.chunks([profile.name], "Looking at the columns"), None)
    ids = [] if first is None else first.columns[profile.name][:MOST_TERMS].to_pylist()
    whole = all(re.fullmatch(r"\s*\d+(\.0)?\s*", str(each)) for each in ids)
    return whole and len(set(ids)) == len(ids) > 3


def id_notes(found: Sequence[str]) -> list[Note]:
    if not found:
        return []
    message = (
        f"Fitted as numbers, but they look like ids or row numbers: {listing(found)}. Leave them "
        "out with --data.drop, or give each value its own term with --data.categorical."
    )
    return [Note("looks_like_id", message)]


def looks_like_id(name: str, values: Floats) -> bool:
    """By its name and first values."""
    values = values[:MOST_TERMS]
    values = values[~np.isnan(values)]
    if len(values) < 4 or values.min() < 0 or (np.floor(values) != values).any():
        return False
    different = np.unique(values)
    if _ID.fullmatch(name):
        return len(different) > 2
    if len(different) < len(values) or len(values) < FEWEST_COUNTED_ROWS:
        return False
    counts_rows = different[0] <= 1 and different[-1] - different[0] == len(values) - 1
    return bool(
        _PERHAPS_ID.fullmatch(name) or (counts_rows and not _COUNTS_SOMETHING.fullmatch(name))
    )
