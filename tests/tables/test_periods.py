"""How the periods of `--data.time` are counted."""

import numpy as np
import pandas as pd
import pytest

from lit_linreg import InputError, Table, fit

WITHOUT_FOURTH = [0, 1, 2, 4, 5, 6, 7, 8]


def counted_periods(times):
    """Return the step, each row's period and the notes' codes, for a series with these times."""
    frame = pd.DataFrame({"t": times, "x": np.arange(len(times)) ** 2, "y": 1.0})
    data = Table(frame, "y", time="t", test_fraction=0).prepare()
    (batch,) = data.train
    periods = batch.period[batch.row.argsort()].tolist()
    assert data.provenance.periods == len(times)
    assert data.schema.terms == ["x"]
    return str(data.schema.timeline.step), periods, {note.code for note in data.provenance.notes}


@pytest.mark.parametrize(
    ("frequency", "step"),
    [
        ("YS", "1 year"),
        ("YE", "1 year"),
        ("6MS", "2 quarters"),
        ("QE", "1 quarter"),
        ("MS", "1 month"),
        ("ME", "1 month"),
        ("BME", "1 month"),
        ("W-FRI", "1 week"),
        ("D", "1 day"),
        ("h", "1 hour"),
        ("15min", "15 minutes"),
        ("100ms", "100 milliseconds"),
    ],
)
@pytest.mark.parametrize("as_text", [False, True])
def test_a_missing_calendar_period_is_a_gap(frequency, step, as_text):
    times = pd.date_range("1968-01-01", periods=9, freq=frequency)[WITHOUT_FOURTH]
    found, periods, codes = counted_periods(times.astype(str) if as_text else times)
    assert (found, periods) == (step, WITHOUT_FOURTH)
    assert "trading_days" not in codes


@pytest.mark.parametrize("zone", ["Europe/London", "Europe/Berlin", "America/New_York"])
@pytest.mark.parametrize(
    ("start", "frequency", "step"),
    [("2024-03-08", "D", "1 day"), ("2024-03-28", "D", "1 day"), ("2024-01-01", "MS", "1 month")],
)
def test_a_change_of_the_clocks_is_no_gap(zone, start, frequency, step):
    times = pd.date_range(start, periods=9, freq=frequency, tz=zone)[WITHOUT_FOURTH]
    assert counted_periods(times)[:2] == (step, WITHOUT_FOURTH)


def test_whole_numbers_go_by_their_greatest_common_step():
    assert counted_periods([2005, 1990, 1995, 2020]) == ("5", [3, 0, 1, 6], set())
    assert counted_periods([-3, 1, 3])[:2] == ("2", [0, 2, 3])


def test_trading_days_have_no_gaps():
    days = pd.bdate_range("2024-01-01", periods=12).delete(3)
    assert counted_periods(days) == ("1 trading day", list(range(11)), {"trading_days"})


@pytest.mark.parametrize("times", [[202311, 202312, 202401], [20231231, 20240101], [20234, 20241]])
def test_numbers_that_look_like_dates_draw_a_warning(times):
    assert "time_looks_like_dates" in counted_periods(times)[2]


@pytest.mark.parametrize(
    "times", [[1, 2, 2.5], [1, 2, np.inf], [1, 2, 2**60], ["2023Q3", "2023Q4", "2024Q1"]]
)
def test_other_times_are_refused(times):
    with pytest.raises(InputError, match=r"column 't', data row \d: .* is not a period"):
        counted_periods(times)


def test_a_long_break_in_trading_days_draws_a_warning():
    days = pd.bdate_range("2024-01-01", periods=100).delete(slice(20, 60))
    assert counted_periods(days)[2] == {"trading_days_gap"}


def test_a_lag_that_is_spelled_otherwise_is_suggested():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["x", "y"])
    model = fit(frame.assign(t=range(40)), "y ~ lag(x) + lag(x, 2)", time="t")
    with pytest.raises(InputError, match=r"did you mean lag\(x\)\?"):
        model.results.t_test("lag(x,1)")
