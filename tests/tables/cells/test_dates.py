"""Two-digit years, and dates that name only a month or are centuries away."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from lit_linreg import InputError, Table
from lit_linreg.engine.tables.cells.dates import parse_dates
from tests.support import analytic, close, notes

SHORT = ["%d-%b-%y", "%m/%d/%y", "%d.%m.%y", "%b %d, %y", "%a, %d %B %y %H:%M"]


def daily_rise(dates, form):
    """Fit the number of days since 1970 to the same dates, written in the format `form`."""
    frame = pd.DataFrame({"when": dates.strftime(form), "y": (dates - pd.Timestamp(0)).days})
    return analytic(Table(frame, "y", test_fraction=0))


@pytest.mark.parametrize("form", SHORT)
def test_two_digit_years_do_not_depend_on_today(form):
    results = daily_rise(pd.date_range("1969-01-31", "2049-12-31", freq="YE"), form)
    close([results.analytic.weight[0, 0], results.analytic.bias[0]], [1, 0], atol=1e-9)
    assert "1969 to 2049: when" in notes(results)["century_assumed"]


@pytest.mark.parametrize("form", SHORT)
def test_an_unclear_century_is_refused(form):
    with pytest.raises(InputError, match=r"'when', data row 1: .*67.* does not show its century"):
        daily_rise(pd.date_range("1967", "2015", freq="YE"), form)


@pytest.mark.parametrize("form", ["%Y-%m", "%b %Y", "%B-%Y", "%d %b %Y"])
def test_a_month_is_its_first_day(form):
    results = daily_rise(pd.date_range("1967-07", "1975", freq="MS"), form)
    close([results.analytic.weight[0, 0], results.analytic.bias[0]], [1, 0], atol=1e-9)
    assert "century_assumed" not in notes(results)


def test_years_beyond_the_range_of_nanoseconds():
    cells = ["1500-01-01", "0001-01-01", "9999-12-31 18:00", "29 Feb 1600", "1500-02-29"]
    days, first_bad = parse_dates(pa.array(cells), day_first=False)
    wanted = np.array(["1500-01-01", "0001-01-01", "9999-12-31T18", "1600-02-29"], "M8[h]")
    assert days[:4].tolist() == (wanted.astype(float) / 24).tolist()
    assert first_bad == 4  # The year 1500 is no leap year.
