"""Spotting data that the user probably does not want to fit: ids, subtotals and missing values.

An id identifies a row, as a customer number does. A column that is almost certainly ids is left
out, and one that only may be is fitted with a note. In this module a "code" is a value that stands
for a missing one, such as -200 or 9999. What looks like a code is fitted with a warning.
"""

import datetime
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Floats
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

# These patterns are for labels in lower case. Spreadsheets write "Guitar Total" or "Total Guitar".
_SUBTOTAL = re.compile(r"(sub[ -]?|grand )totals?|(grand|overall) (average|mean)")
_SUMMARY = re.compile(r"totals?|sum|average|avg|mean")
_SUMMARY_WORD = r"(?:(?:sub[ -]?)?totals?|sum|average|avg|mean)"
_GROUP_SUMMARY = re.compile(rf"(.+?)[ :-]+{_SUMMARY_WORD}|{_SUMMARY_WORD}(?: for| of)?[ :-]+(.+)")
# Beside one of these words, "average" is a grade on a scale.
_GRADE = re.compile(r"\b(good|poor|bad|fair|excellent|high|low|above|below)\b")
# A label such as "Total" is rare if the column's median label has this many times as many rows.
RARITY = 3

# This many distinct values are remembered at each end of a column's range. That leaves room for a
# few codes for a missing value, such as 97, 98 and 99, and for real values next to them.
KEPT_PER_END = 6
MAX_CODES_PER_END = KEPT_PER_END // 2

_USUAL_CODE = re.compile(
    r"-[7-9]|-?(9+[6-9](\.9*[6-9])?|8{3,}|7{3,})"  # Surveys and instruments use these.
    r"|-?(3276[78]|65535|214748364[78])"  # These are the limits of integer types.
)
_PLACEHOLDER_DATES = (
    "0001-01-01",
    "1753-01-01",
    "1899-12-30",
    "1900-01-01",
    "1970-01-01",
    "2099-12-31",
    "9999-12-31",
)
_PLACEHOLDER_DATE_BY_DAY = {
    (datetime.date.fromisoformat(text) - datetime.date(1970, 1, 1)).days: text
    for text in _PLACEHOLDER_DATES
}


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
        f"These columns look like ids or row numbers, but are fitted as numbers: {listing(names)}. "
        "Leave them out with --data.drop, or give each value its own term with --data.categorical."
    )
    return [Note("looks_like_id", message)]


def summary_labels(label_rows: Mapping[str, int]) -> list[str]:
    """Return those labels of a column that seem to mark rows of totals or averages.

    "Subtotal" and "Grand Total" always do. "Total" may be a brand, so it has to be rare. So does
    "Guitar Total", unless other groups have such a label too, and "Guitar" has to be a label.

    Args:
        label_rows: The number of rows that have each label. With more than `MAX_TERMS` labels, the
            column holds ids, and is not searched.
    """
    if len(label_rows) > MAX_TERMS:
        return []
    words = {label: label.lower().strip(" :.") for label in label_rows if label}
    known = set(words.values())
    is_scale = any(map(_GRADE.search, known))
    certain = set()
    possible = set()
    of_groups = set()
    for label, word in words.items():
        if _SUBTOTAL.fullmatch(word):
            certain.add(label)
        elif is_scale and re.search("average|avg", word):
            continue
        elif _SUMMARY.fullmatch(word):
            possible.add(label)
        elif (found := _GROUP_SUMMARY.fullmatch(word)) and (found[1] or found[2]) in known:
            of_groups.add(label)
    if len(of_groups) > 1:
        certain |= of_groups
    possible |= of_groups
    others = [label_rows[label] for label in words.keys() - certain - possible]
    if not others:
        return sorted(certain)
    # There is at most one row of totals for each of the other labels.
    most_rows = max(1, min(len(others), statistics.median(others) / RARITY))
    return sorted(certain | {label for label in possible if label_rows[label] <= most_rows})


@dataclass
class Extremes:
    """A column's smallest and largest values, kept to find codes for a missing value, such as -999.

    Attributes:
        dates: Whether the values are dates, as days since 1970.
        counts: How many rows have each value. For a value that cannot be a code, it may be too low.
    """

    dates: bool
    counts: Counter[float] = field(default_factory=Counter)

    def update(self, values: NDArray[np.float64], least: float, most: float) -> None:
        """Record a chunk's `values`, which have no NaN and range from `least` to `most`."""
        if not self._as_code(least) and not self._as_code(most):
            # This is the usual case, and it needs no sorting.
            self.counts.update({least, most})
        else:
            distinct, counts = np.unique(values, return_counts=True)
            at_ends = np.ones(len(distinct), dtype=bool)
            at_ends[KEPT_PER_END:-KEPT_PER_END] = False
            pairs = zip(distinct[at_ends].tolist(), counts[at_ends].tolist(), strict=True)
            self.counts.update(dict(pairs))
        if len(self.counts) > 100:
            for value in sorted(self.counts)[KEPT_PER_END:-KEPT_PER_END]:
                del self.counts[value]

    def suspects(self) -> dict[str, int]:
        """Return the values that seem to stand for a missing value, as text, with their row counts.

        Such a value looks like -999 or 9999. It lies far outside the range of the other values, or
        is negative where none of them is. Larger sets of suspects are tried first.
        """
        ordered = sorted(self.counts)
        for low in range(MAX_CODES_PER_END, -1, -1):
            for high in range(MAX_CODES_PER_END, -1, -1):
                below = ordered[:low]
                others = ordered[low : len(ordered) - high]
                above = ordered[len(ordered) - high :]
                if len(others) > 1 and all(self._are_codes(end, others) for end in (below, above)):
                    return {self._as_code(code): self.counts[code] for code in [*below, *above]}
        return {}

    def _are_codes(self, candidates: list[float], others: list[float]) -> bool:
        """Return whether the `candidates` look like codes for a missing value, such as -999.

        They must lie far from the column's other values, `others`, which are sorted, or be common
        negative codes where no other value is negative. Together they must occur at least twice.
        An empty list of candidates passes.
        """
        if not candidates:
            return True
        rows = sum(self.counts[value] for value in candidates)
        if not all(map(self._as_code, candidates)) or rows < 2:
            return False
        least = others[0]
        most = others[-1]
        spread = most - least
        distance = min(max(least - value, value - most) for value in candidates)
        if self.dates:
            return distance > 3 * spread
        has_wrong_sign = max(candidates) < 0 <= least
        if all(_USUAL_CODE.fullmatch(self._as_code(value)) for value in candidates):
            return has_wrong_sign or distance > 2 * spread
        return has_wrong_sign and distance > spread

    def _as_code(self, value: float) -> str:
        """Return a value as text if it could be a code for a missing value, or else "".

        Any negative integer could, and so could numbers such as 9999 and dates such as 1900-01-01.
        """
        if self.dates:
            return _PLACEHOLDER_DATE_BY_DAY.get(int(value // 1), "")
        text = f"{value:.0f}" if value.is_integer() else f"{value:.7g}"
        return text if _USUAL_CODE.fullmatch(text) or (value < 0 and value.is_integer()) else ""
