import numpy as np
import pandas as pd
import pytest

from tests.support import close
from tests.terms.support import computed, filtered

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "x": RANDOM.uniform(0.1, 3, 200),
        "z": RANDOM.integers(-3, 4, 200),
        "a": RANDOM.choice(["p", "q", "it's"], 200),
        "t": pd.Timestamp("2024-01-01") + pd.to_timedelta(RANDOM.integers(0, 24 * 9, 200), "h"),
    }
)


@pytest.mark.parametrize(
    "text",
    [
        "-x**2",
        "2**-x**2",
        "x - z - 1",
        "x / 3 * z",
        "x / (3 * x) - -z",
        "abs(z)**0.5 + exp(-x)",
        "log(x) * log1p(x) / sqrt(x)",
    ],
)
def test_arithmetic_is_pandas(text):
    close(computed(f"I({text})", FRAME), FRAME.eval(text), 1e-14)


@pytest.mark.parametrize(
    "text",
    [
        "x > 1 or z == 0 and not a == 'p'",
        '(x > 1 | z <= 0) & a != "it\'s"',
        "-1 < z <= 2",
        "'q' == a or 2 > x",
        "z in (1, -2) or a not in ('p', 'q')",
        "t >= '2024-01-03 05:00' and '2024-01-08' > t",
    ],
)
def test_conditions_are_pandas(text):
    assert filtered(text, FRAME).tolist() == FRAME.eval(text).tolist()


def test_what_is_missing_decides_nothing():
    nan = np.nan
    frame = pd.DataFrame({"x": [1, 0, nan, 1, nan], "z": [nan, nan, nan, 1, 0]})
    close(filtered("x and z", frame), [nan, 0, nan, 1, 0])
    close(filtered("x or z", frame), [1, nan, nan, 1, nan])
    close(filtered("not x in (1, 2)", frame), [0, 1, nan, 0, nan])
    close(filtered("log(x) < 1", frame), [1, nan, nan, 1, nan])
    close(filtered("x > 0 and log(x) < 1", frame), [1, 0, nan, 1, nan])


def test_the_calendar_is_pandas():
    days = pd.date_range("1690-01-01", "2250-01-01", freq="D")
    times = pd.Series(days + pd.to_timedelta(np.arange(len(days)) % 24, "h"))
    times = pd.concat([times, times - pd.Timedelta(seconds=1)])
    frame = pd.DataFrame({"t": times})
    for part in ("year", "month", "weekday", "hour"):
        assert (
            computed(f"{part}(t)", frame)
            == getattr(times.dt, part.replace("weekday", "day_of_week"))
        ).all()
    assert (filtered("weekday(t) >= 'Saturday'", frame) == (times.dt.day_of_week >= 5)).all()
