"""Dates as days since 1970-01-01. A time is a fraction of a day, in UTC if it has an offset."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_linreg.engine.tables.cells.labels import cleaned, matching

_TIME = r"(?:(?:t|,? +)\d\d?:\d\d.*)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_YEAR = r"(?:\d{4}|\d\d)"
# Day and month in an order that the file must show. With points the day always comes first.
EITHER_ORDER = rf"\d\d?[/-]\d\d?[/-]{_YEAR}{_TIME}"
DAY_FIRST = rf"(?:1[3-9]|2\d|3[01])[/-]\d\d?[/-]{_YEAR}{_TIME}"
MONTH_FIRST = rf"\d\d?[/-](?:1[3-9]|2\d|3[01])[/-]{_YEAR}{_TIME}"
DATE = (
    rf"{EITHER_ORDER}|(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?\.\d\d?\.\d{{4}}|\d\d\.\d\d\.\d\d"
    rf"|(?:[a-z]{{3,9}},? )?(?:{_DAY}[ -]{_MONTH},?[ -]|{_MONTH} {_DAY},? ){_YEAR}){_TIME}"
    rf"|\d{{4}}-(?:0[1-9]|1[0-2])|{_MONTH}[ -]\d{{4}}"  # a month stands for its first day
)
SHORT_YEAR = rf"(\D*\d\d?\D+(?:\d\d?[-/.])?)(\d\d)({_TIME})"
# Spreadsheets put 50 to 68 in one century and POSIX in the other, so those are not read.
FIRST_YEAR, LAST_YEAR = 1969, 2049
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})\b(.*)")
_PER_DAY = {"s": 86_400, "ms": 86_400_000, "us": 86_400_000_000, "ns": 86_400_000_000_000}


def is_date(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def days(array: pa.Array) -> NDArray[np.float64]:
    """Of an array of dates, time stamps or durations; NaN where it is null."""
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("ms"))
    per_day = _PER_DAY[array.type.unit]
    whole, part = np.divmod(array.cast(pa.int64()).fill_null(0).to_numpy(), per_day)
    return np.where(array.is_null().to_numpy(zero_copy_only=False), np.nan, whole + part / per_day)


def parse_dates(cells: pa.Array, day_first: bool) -> tuple[NDArray[np.float64], int | None]:
    """The days, NaN where missing, and the place of the first cell that is not a date."""
    coded = cleaned(cells).dictionary_encode()
    shaped = pc.if_else(matching(coded.dictionary, DATE), coded.dictionary, "")
    texts = pd.Series([_year_first(text, day_first) for text in shaped.to_pylist()], dtype=object)
    values = _days_of(texts, "ISO8601")
    # The general parser is slow, and would take 2024-31-01 for January: it gets only the rest.
    swapped = texts.str.match(r"\d{4}[-/.](?:1[3-9]|[2-9]\d)").to_numpy(dtype=bool)
    if (others := np.isnan(values) & ~swapped).any():
        values[others] = _days_of(texts[others], "mixed")
    places = coded.indices.fill_null(len(values)).to_numpy()
    parsed = np.append(values, np.nan)[places]
    strays = np.flatnonzero(np.isnan(parsed) & (places < len(values)))
    return parsed, int(strays[0]) if len(strays) else None


def unclear_century(cell: str) -> bool:
    text = cell.strip().lower()
    return bool(re.fullmatch(DATE, text)) and not _year_first(text, day_first=False)


def _year_first(text: str, day_first: bool) -> str:
    if match := re.fullmatch(SHORT_YEAR, text):  # pandas would go by today's date
        year = FIRST_YEAR + (int(match[2]) - FIRST_YEAR) % 100
        text = f"{match[1]}{year}{match[3]}" if year <= LAST_YEAR else ""
    if match := _YEAR_LAST.fullmatch(text):
        first, mark, second, digits, time = match.groups()
        day, month = (first, second) if day_first or mark == "." else (second, first)
        text = f"{digits}-{month:0>2}-{day:0>2}{time}"
    return text.upper()


def _days_of(texts: "pd.Series[Any]", form: str) -> NDArray[np.float64]:
    with warnings.catch_warnings(action="ignore"):  # what is not understood is refused by name
        stamps = pd.to_datetime(texts, format=form, utc=True, errors="coerce")
    return days(pa.array(stamps))
