"""Finding a code for missing, such as -200 or 9999, that nobody has declared.

Columns that name rows or people, rather than describe them.
"""

import datetime
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from lit_linreg.engine.tables.cells.parser import Floats
from lit_linreg.engine.tables.cells.profile import Profile
from lit_linreg.engine.tables.readers.source import Source
from lit_linreg.engine.terms.schema import MAX_TERMS
from lit_linreg.errors import Note, listing

KEPT = 6  # different values at each end: a few codes, such as 97, 98 and 99, and real ones
_CODE = re.compile(
    r"-[7-9]|-?(9+[6-9](\.9*[6-9])?|8{3,}|7{3,})"  # of surveys and instruments
    r"|-?(3276[78]|65535|214748364[78])"  # the ends of integer types
)
_EPOCH = datetime.date(1970, 1, 1)
_DATES = ("0001-01-01", "1753-01-01", "1899-12-30", "1900-01-01", "1970-01-01", "2099-12-31")
_DATE_CODES = {(datetime.date.fromisoformat(d) - _EPOCH).days: d for d in (*_DATES, "9999-12-31")}


@dataclass
class Extremes:
    """The smallest and the largest values of a column, with how often each occurs."""

    dates: bool
    times: Counter[float] = field(default_factory=Counter)

    def see(self, values: NDArray[np.float64], least: float, most: float) -> None:
        """`values` has no NaN. For most chunks of measurements, its two ends tell enough."""
        if not self._spelling(least) and not self._spelling(most):
            self.times.update({least, most})
        else:
            different, times = np.unique(values, return_counts=True)
            ends = np.ones(len(different), dtype=bool)
            ends[KEPT:-KEPT] = False
            self.times.update(
                dict(zip(different[ends].tolist(), times[ends].tolist(), strict=True))
            )
        if len(self.times) > 100:
            for value in sorted(self.times)[KEPT:-KEPT]:
                del self.times[value]

    def suspects(self) -> dict[str, int]:
        """Codes that repeat far outside the other values, and their numbers of rows."""
        ordered = sorted(self.times)
        for low in range(KEPT // 2, -1, -1):
            for high in range(KEPT // 2, -1, -1):
                below, above = ordered[:low], ordered[len(ordered) - high :]
                others = ordered[low : len(ordered) - high]
                if len(others) > 1 and self._apart(below, others) and self._apart(above, others):
                    return {self._spelling(code): self.times[code] for code in [*below, *above]}
        return {}

    def _apart(self, codes: list[float], others: list[float]) -> bool:
        if not codes:
            return True
        if not all(map(self._spelling, codes)) or sum(self.times[code] for code in codes) < 2:
            return False
        least, most = others[0], others[-1]
        gap = min(max(least - code, code - most) for code in codes)
        if self.dates:
            return gap > 3 * (most - least)
        if all(_CODE.fullmatch(self._spelling(code)) for code in codes):
            wrong_sign = max(codes) < 0 <= least
            return wrong_sign or gap > 2 * (most - least)
        return max(codes) < 0 <= least and gap > most - least

    def _spelling(self, value: float) -> str:
        """Empty unless people use such a value as a code."""
        if self.dates:
            return _DATE_CODES.get(int(value // 1), "")
        text = f"{value:.0f}" if value.is_integer() else f"{value:.7g}"
        return text if _CODE.fullmatch(text) or (value < 0 and value.is_integer()) else ""


MAX_LEVELS = 500  # unless the user names the column
MIN_COUNTED_ROWS = 30  # in a shorter table, 1, 2, 3, ... is as likely to be a variable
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
        return levels > min(MAX_LEVELS, max(10, rows // 2)) or levels == rows > 3
    if profile.kind != "number" or not _ID.fullmatch(profile.name):
        return False
    first = next(source.chunks([profile.name], "Looking at the columns"), None)
    ids = [] if first is None else first.columns[profile.name][:MAX_TERMS].to_pylist()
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
    values = values[:MAX_TERMS]
    values = values[~np.isnan(values)]
    if len(values) < 4 or values.min() < 0 or (np.floor(values) != values).any():
        return False
    different = np.unique(values)
    if _ID.fullmatch(name):
        return len(different) > 2
    if len(different) < len(values) or len(values) < MIN_COUNTED_ROWS:
        return False
    counts_rows = different[0] <= 1 and different[-1] - different[0] == len(values) - 1
    return bool(
        _PERHAPS_ID.fullmatch(name) or (counts_rows and not _COUNTS_SOMETHING.fullmatch(name))
    )
