"""Converting dates to days since 1970-01-01.

A time of day becomes a fraction of a day. A time that has a UTC offset is converted to UTC.
"""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from lit_linreg.engine.tables.cells.text import cleaned, decoded, fullmatch, is_text

# Two-digit years are read as falling in this range. The years 50 to 68 are refused, because
# spreadsheets put them in the 1900s and POSIX puts them in the 2000s.
FIRST_YEAR = 1969
LAST_YEAR = 2049

# These patterns are for cells that have been `cleaned`, and so are in lower case.
_TIME = r"(?:(?:t|,? +)\d\d?:\d\d.*)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_YEAR = r"(?:\d{4}|\d\d)"
# In 01/02/2024 and 01-02-2024, either the day or the month may come first. A number above 12
# somewhere in the column shows which. In 01.02.2024, the day always comes first.
EITHER_ORDER = rf"\d\d?[/-]\d\d?[/-]{_YEAR}{_TIME}"
DAY_FIRST = rf"(?:1[3-9]|2\d|3[01])[/-]\d\d?[/-]{_YEAR}{_TIME}"
MONTH_FIRST = rf"\d\d?[/-](?:1[3-9]|2\d|3[01])[/-]{_YEAR}{_TIME}"
# Every accepted form. A month with no day, such as 2024-03, stands for its first day.
DATE = (
    rf"{EITHER_ORDER}|(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?\.\d\d?\.\d{{4}}|\d\d\.\d\d\.\d\d"
    rf"|(?:[a-z]{{3,9}},? )?(?:{_DAY}[ -]{_MONTH},?[ -]|{_MONTH} {_DAY},? ){_YEAR}){_TIME}"
    rf"|\d{{4}}-(?:0[1-9]|1[0-2])|{_MONTH}[ -]\d{{4}}"
)
# A date with a two-digit year. The groups are the text before the year, the year, and the time.
SHORT_YEAR = rf"(\D*\d\d?\D+(?:\d\d?[-/.])?)(\d\d)({_TIME})"
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})\b(.*)")
_MONTH_ABOVE_12 = r"\d{4}[-/.](?:1[3-9]|[2-9]\d)"
_UTC_OFFSET = r":\d\d[\d:.]* ?[-+](?:0[1-9]|1\d|00:?[1-5])"  # It is not +00:00.
_FOUR_DIGITS = re.compile(r"\d{4}")

# pandas 2 parses only these years. The calendar repeats every 400 years, so a date of another year
# is moved into them by whole cycles, and moved back after it has been parsed.
_PANDAS_YEARS = range(1678, 2262)
_CYCLE_YEARS = 400
_CYCLE_DAYS = 146_097

_UNITS_PER_DAY = {"s": 86_400, "ms": 86_400_000, "us": 86_400_000_000, "ns": 86_400_000_000_000}


def parse_dates(cells: pa.Array, day_first: bool) -> tuple[NDArray[np.float64], int | None]:
    """Parse a column of text as days since 1970. Each distinct cell is parsed only once.

    `day_first` says whether 01/02/2024 is the 1st of February.

    Returns:
        The days, with NaN for a missing cell, and the index of the first cell that is not a date,
        or None if there is no such cell.
    """
    encoded = cleaned(cells).dictionary_encode()
    distinct = pc.if_else(fullmatch(encoded.dictionary, DATE), encoded.dictionary, "")
    texts = pd.Series([_year_first(text, day_first) for text in distinct.to_pylist()], dtype=object)
    distinct_days = _parse_with_pandas(texts, date_format="ISO8601")
    # pandas' general parser is slow, so it gets only what is left. It must not get 2024-31-01,
    # which it would silently read as the 31st of January.
    has_bad_month = texts.str.match(_MONTH_ABOVE_12).to_numpy(dtype=bool)
    left = np.isnan(distinct_days) & ~has_bad_month
    if left.any():
        distinct_days[left] = _parse_with_pandas(texts[left], date_format="mixed")

    missing_index = len(distinct_days)
    indices = encoded.indices.fill_null(missing_index).to_numpy()
    days = np.append(distinct_days, np.nan)[indices]
    bad_rows = np.flatnonzero(np.isnan(days) & (indices != missing_index))
    return days, int(bad_rows[0]) if len(bad_rows) else None


def to_days(array: pa.Array, added_days: ArrayLike = 0) -> NDArray[np.float64]:
    """Convert Arrow dates or timestamps to days since 1970, or durations to days. Null is NaN.

    The whole number `added_days` is added before the time of day, so that it changes no rounding.
    """
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("ms"))
    per_day = _UNITS_PER_DAY[array.type.unit]
    whole_days, remainder = np.divmod(array.cast(pa.int64()).fill_null(0).to_numpy(), per_day)
    is_null = array.is_null().to_numpy(zero_copy_only=False)
    return np.where(is_null, np.nan, whole_days + added_days + remainder / per_day)


def is_date(dtype: pa.DataType) -> bool:
    """Return whether an Arrow type is a date or a timestamp."""
    return bool(pa.types.is_timestamp(dtype) or pa.types.is_date(dtype))


def has_utc_offset(times: pa.Array) -> bool:
    """Return whether any of the times, which may be text, is in a zone other than UTC."""
    times = decoded(times)
    if is_text(times.type):
        return bool(pc.match_substring_regex(times, _UTC_OFFSET).true_count)
    return pa.types.is_timestamp(times.type) and times.type.tz not in (None, "UTC", "+00:00")


def has_unclear_century(cell: str) -> bool:
    """Return whether a cell is a date whose two-digit year is 50 to 68, which is not guessed."""
    text = cell.strip().lower()
    return bool(re.fullmatch(DATE, text)) and not _year_first(text, day_first=False)


def _year_first(text: str, day_first: bool) -> str:
    """Give a date a four-digit year, and rewrite a date of only numbers in the order of ISO 8601.

    The result is in upper case, as pandas expects, or is "" if the century is unclear.
    """
    if match := re.fullmatch(SHORT_YEAR, text):
        # Left to itself, pandas would choose the century by today's date.
        before, short_year, time = match.groups()
        year = FIRST_YEAR + (int(short_year) - FIRST_YEAR) % 100
        text = f"{before}{year}{time}" if year <= LAST_YEAR else ""
    if match := _YEAR_LAST.fullmatch(text):
        first, mark, second, full_year, time = match.groups()
        starts_with_day = day_first or mark == "."
        day = first if starts_with_day else second
        month = second if starts_with_day else first
        text = f"{full_year}-{month:0>2}-{day:0>2}{time}"
    return text.upper()


def _parse_with_pandas(texts: "pd.Series[Any]", date_format: str) -> NDArray[np.float64]:
    added_days = np.zeros(len(texts), dtype=np.int64)
    if pd.__version__.startswith("2."):
        moved = [_into_pandas_years(text) for text in texts]
        texts = pd.Series([text for text, _ in moved], dtype=object)
        added_days[:] = [days for _, days in moved]
    # pandas' warnings are not needed: a cell that it cannot parse is reported as an error.
    with warnings.catch_warnings(action="ignore"):
        timestamps = pd.to_datetime(texts, format=date_format, utc=True, errors="coerce")
    return to_days(pa.array(timestamps), added_days)


def _into_pandas_years(text: str) -> tuple[str, int]:
    """Return the same day of a year that pandas 2 can parse, and the days to add to it."""
    year = _FOUR_DIGITS.search(text)
    if year is None or int(year[0]) in _PANDAS_YEARS:
        return text, 0
    cycles, year_of_cycle = divmod(int(year[0]) - 1800, _CYCLE_YEARS)
    return text.replace(year[0], str(1800 + year_of_cycle), 1), cycles * _CYCLE_DAYS
