"""Spotting columns that identify rows or people, and so make no sense as features.

A column that is almost certainly ids is left out. One that only may be is fitted, with a note.
"""

import re
from collections.abc import Sequence

import numpy as np

from lit_linreg.engine.tables.cells.column_parser import Floats
from lit_linreg.engine.tables.cells.profile import Profile
from lit_linreg.engine.tables.readers.source import Source
from lit_linreg.engine.terms.schema import MAX_TERMS
from lit_linreg.errors import Note, listing

# A column of labels with more levels than this is left out, unless the user names it.
MAX_LEVELS = 500
# In a table with fewer rows, a column 1, 2, 3, ... is as likely to be a variable as a row number.
MIN_NUMBERED_ROWS = 30

_ID_NAME = re.compile(r"(?i:id|.*[_ .]id)|.*[a-z]I[Dd]")  # id, user_id, userId
_POSSIBLE_ID_NAME = re.compile(r"\w*id|id[_ .]?\w*|(.*[_ .])?(key|no|nr)\.?", re.IGNORECASE)
# The names of real variables that may well run 1, 2, 3, ...
_SEQUENCE_NAME = re.compile(
    r"[txn]\d*|.*(time|trend|da[ty]|week|month|quarter|qtr|year|period|hour|min|sec|step|age|rank).*",
    re.IGNORECASE,
)


def is_id_or_free_text(source: Source, profile: Profile) -> bool:
    """Return whether a column is so surely ids or free text that it is left out by default.

    That is so for labels with very many levels, and for a column that is named like an id and whose
    first values are distinct whole numbers.
    """
    if profile.kind == "label":
        levels = len(profile.labels)
        rows = source.rows or 0
        has_too_many = levels > min(MAX_LEVELS, max(10, rows // 2))
        return has_too_many or levels == rows > 3
    if profile.kind != "number" or not _ID_NAME.fullmatch(profile.name):
        return False
    first = next(source.chunks([profile.name], "Looking at the columns"), None)
    ids = [] if first is None else first.columns[profile.name][:MAX_TERMS].to_pylist()
    are_whole = all(re.fullmatch(r"\s*\d+(\.0)?\s*", str(each)) for each in ids)
    return are_whole and len(set(ids)) == len(ids) > 3


def looks_like_id(name: str, values: Floats) -> bool:
    """Return whether a numeric column may be ids or row numbers, by its name and first values."""
    values = values[:MAX_TERMS]
    values = values[~np.isnan(values)]
    if len(values) < 4 or values.min() < 0 or (np.floor(values) != values).any():
        return False
    distinct = np.unique(values)
    if _ID_NAME.fullmatch(name):
        return len(distinct) > 2
    if len(distinct) < len(values) or len(values) < MIN_NUMBERED_ROWS:
        return False
    if _POSSIBLE_ID_NAME.fullmatch(name):
        return True
    numbers_the_rows = distinct[0] <= 1 and distinct[-1] - distinct[0] == len(values) - 1
    return bool(numbers_the_rows and not _SEQUENCE_NAME.fullmatch(name))


def id_notes(names: Sequence[str]) -> list[Note]:
    """Return a note that the fitted columns `names` look like ids, or no note if there are none."""
    if not names:
        return []
    message = (
        f"Fitted as numbers, but they look like ids or row numbers: {listing(names)}. Leave them "
        "out with --data.drop, or give each value its own term with --data.categorical."
    )
    return [Note("looks_like_id", message)]
