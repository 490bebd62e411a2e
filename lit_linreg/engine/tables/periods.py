"""Counting the periods in a column of times: finding their step, and placing them on its scale.

The functions here take the column's distinct times in rising order. Dates are days since 1970.
"""

import math
from typing import NamedTuple

import numpy as np

from lit_linreg.engine.array_types import Floats, Integers
from lit_linreg.engine.terms.timeline import MILLISECONDS_PER_DAY, Step
from lit_linreg.errors import Note

# Dates that mark months may differ by this many days, as the last business days of months do.
MAX_DAYS_OFF = 6
# Local times that mark days differ by an hour in UTC when the clocks change. The unit is a day.
MAX_CLOCK_CHANGE = 1.001 / 24

# Trading days that are further apart than this have more than a holiday between them.
MAX_HOLIDAY_DAYS = 14

# Numbers such as 20241, 202401 and 20240131 are a year and then a part of it. This gives the
# largest such part, by the power of ten that the year is multiplied by.
_LARGEST_PART = {10: 4, 100: 53, 10_000: 1231}
_YEARS = range(1600, 2200)


def find_step(times: Floats, *, are_dates: bool) -> Step:
    """Return the greatest common step of whole numbers, or the largest calendar step of dates."""
    if not are_dates:
        return Step("number", _common_step(times.astype(np.int64)) or 1)
    if _mark_months(times):
        return Step("month", math.gcd(_common_step(_calendar(times).month), 12))
    days = _days(times)
    if not _share_time_of_day(times) or not np.diff(days).all():
        milliseconds = _common_step(ticks_of(times, Step("millisecond")))
        return Step("millisecond", math.gcd(milliseconds, MILLISECONDS_PER_DAY))
    if _common_step(days) % 7 == 0:
        return Step("day", 7)
    is_daily = np.median(np.diff(days)) < 3  # Among weekdays, only a weekend makes a gap of three.
    # A local midnight east of Greenwich is late on the day before in UTC, so it has to be rounded.
    skips_weekends = _are_weekdays(days) or _are_weekdays(times.round().astype(np.int64))
    return Step("trading day" if is_daily and skips_weekends else "day")


def ticks_of(times: Floats, step: Step) -> Integers:
    """Return each time as a whole number on the step's scale. A period is `step.size` of those."""
    match step.scale:
        case "month":
            return _calendar(times).month
        case "day":
            return _days(times)
        case "trading day":
            ticks: Integers = np.unique(_days(times), return_inverse=True)[1]
            return ticks
        case "millisecond":
            return (times * MILLISECONDS_PER_DAY).round().astype(np.int64)
    return times.astype(np.int64)


def step_notes(column: str, times: Floats, step: Step) -> list[Note]:
    """Return a note if the periods of a column may not be counted as the user expects."""
    if step.scale == "trading day" and np.diff(times).max(initial=0) > MAX_HOLIDAY_DAYS:
        before = int(np.diff(times).argmax())
        first, second = _days(times)[before : before + 2].astype("datetime64[D]")
        message = (
            f"Lags reach across the long gap from {first} to {second}, which counts as one period "
            f"because the dates in {column} are treated as trading days. To keep the gap, number "
            "the periods yourself."
        )
        return [Note("trading_days_gap", message)]
    if step.scale == "trading day":
        message = (
            f"The dates in {column} are treated as trading days. Each distinct date in the table "
            "is one period, so a date with no row is not a gap."
        )
        return [Note("trading_days", message)]
    if step.scale == "number" and _look_like_dates(times):
        message = (
            f"The times in {column} look like dates, such as {times[0]:.0f}, but are counted as "
            "numbers, so each new year starts with a false gap. Write them as dates, such as "
            "2024-01 or 2024-01-31, or number the periods 1, 2, 3."
        )
        return [Note("time_looks_like_dates", message)]
    return []


class _Calendar(NamedTuple):
    """Each date's month, counted from January 1970, and the days from its start and to its end."""

    month: Integers
    days_before: Integers
    days_after: Integers


def _share_time_of_day(times: Floats) -> bool:
    elapsed = times - times[0]
    return bool(np.abs(elapsed - elapsed.round()).max() <= MAX_CLOCK_CHANGE)


def _days(times: Floats) -> Integers:
    """Return each time's day. A change of the clocks does not move one across midnight."""
    if _share_time_of_day(times):
        times = np.floor(times[0]) + (times - times[0]).round()
    return np.floor(times).astype(np.int64)


def _calendar(times: Floats) -> _Calendar:
    day = _days(times).astype("datetime64[D]")
    month = day.astype("datetime64[M]")
    return _Calendar(
        month=month.astype(np.int64),
        days_before=(day - month).astype(np.int64),
        days_after=(month + 1 - day).astype(np.int64),
    )


def _mark_months(times: Floats) -> bool:
    """Return whether no month has two of the dates, and all lie at about the same place in it."""
    calendar = _calendar(times)
    days_off = min(np.ptp(calendar.days_before), np.ptp(calendar.days_after))
    return bool(np.diff(calendar.month).all() and days_off <= MAX_DAYS_OFF)


def _common_step(ticks: Integers) -> int:
    """Return the greatest common divisor of the gaps, which is 0 for a single time."""
    return int(np.gcd.reduce(np.diff(ticks)))


def _are_weekdays(days: Integers) -> bool:
    return bool(np.is_busday(days.astype("datetime64[D]")).all())


def _look_like_dates(times: Floats) -> bool:
    for power, largest in _LARGEST_PART.items():
        years, parts = np.divmod(times, power)
        if years[0] in _YEARS and years[-1] in _YEARS:
            return bool(parts.min() >= 1 and parts.max() <= largest)
    return False
