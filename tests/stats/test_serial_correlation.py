"""The Durbin-Watson statistic, and the notes on serial correlation and on random walks."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from statsmodels.stats.stattools import durbin_watson

from lit_linreg import FitWarning, Synthetic
from lit_linreg.engine.stats import time_order
from tests.stats.test_newey_west import fit, panel
from tests.support import analytic, close, notes, public_table

pytestmark = pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")
CODES = {"serial_correlation", "random_walk", "unsuitable_lags", "few_successive_periods"}


def classical(frame, formula="y ~ a + b", **options):
    return fit(frame, formula, standard_errors="auto", **options)


def codes(results):
    return notes(results).keys() & CODES


@pytest.mark.parametrize("weights", [None, "w"])
def test_one_series_has_the_statistic_of_statsmodels(weights):
    frame = panel()
    results = classical(frame, "cbind(y, y2) ~ a + b", sample_weight=weights)
    x = sm.add_constant(frame[["a", "b"]])
    fits = [sm.WLS(frame[y], x, frame.w if weights else 1.0).fit() for y in ("y", "y2")]
    expected = [durbin_watson(each.wresid) for each in fits]
    close(results.analytic.durbin_watson, expected)
    assert f"Durbin-Watson: {expected[0]:.3g}." in " ".join(str(results).split())


@pytest.mark.parametrize("run_entries", [2**23, 30])
def test_only_successive_periods_of_one_unit_are_compared(monkeypatch, run_entries):
    monkeypatch.setattr(time_order, "MAX_RUN_ENTRIES", run_entries)
    frame = panel(units=6, periods=30, kept=0.7)
    results = classical(frame, "y ~ a + b | firm")
    frame["e"] = sm.OLS.from_formula("y ~ a + b + C(firm)", frame).fit().resid
    pairs = frame.merge(frame.assign(t=frame.t + 1), on=["firm", "t"])
    expected = ((pairs.e_x - pairs.e_y) ** 2).mean() * (len(frame) - 1) / (frame.e**2).sum()
    close(results.analytic.durbin_watson, expected, 1e-8)


@pytest.mark.parametrize(
    "options",
    [
        {"test_fraction": 0.3},
        {"loss": "quantile", "quantile": 0.9},
        {"ridge": 1.0},
        {"formula": "y ~ a + b | firm"},
    ],
)
def test_independent_noise_gives_about_2_and_no_note(options):
    results = classical(panel(units=40, periods=40, correlation=0), **options)
    close(results.analytic.durbin_watson, 2, atol=0.15)
    assert not codes(results)


def test_the_effects_of_a_short_panel_draw_no_note():
    assert not codes(classical(panel(units=500, periods=3, correlation=0), "y ~ a + b | firm"))


def test_there_is_no_statistic_without_time_pairs_or_residuals():
    assert analytic(Synthetic()).analytic.durbin_watson is None
    frame = panel()
    for results in (classical(frame.assign(firm=frame.t)), classical(frame.assign(y=3 * frame.a))):
        assert results.to_dict()["analytic"]["durbin_watson"] == [None]
        assert not codes(results)


def test_serial_correlation_draws_a_note_until_the_errors_allow_for_it():
    frame = panel(units=20, periods=60)
    assert 'Use standard_errors="hac"' in notes(classical(frame))["serial_correlation"]
    assert codes(classical(frame, cluster="t")) == {"serial_correlation"}
    assert codes(classical(panel(correlation=-0.5))) == {"serial_correlation"}
    assert not codes(classical(frame, cluster="firm"))
    assert not codes(fit(frame))


def test_the_notes_on_uneven_and_on_correlated_noise_give_the_same_advice():
    frame = panel(periods=600)
    frame["y"] = frame.a + (frame.y2 - frame.b) * np.exp(frame.a / 2)
    found = notes(classical(frame))
    assert found["uneven_noise"].endswith('standard_errors="hac".')
    assert found["serial_correlation"].endswith('standard_errors="hac".')
    assert not notes(fit(frame)).keys() & {"uneven_noise", "serial_correlation"}


def test_the_textbook_series_draws_the_note():
    frame = public_table("wooldridge", "prminwge").assign(firm=0)
    results = classical(frame, "lprepop ~ lmincov + lprgnp + lusgnp + t", time="year")
    close(results.analytic.durbin_watson, 1.013709, 1e-6)
    assert codes(results) == {"serial_correlation"}


def test_too_few_lags_draw_a_note():
    frame = panel(periods=3000, correlation=0.92)
    assert "the 8 lags that hac allows for" in notes(fit(frame))["serial_correlation"]
    assert not codes(fit(frame, lags=40))


@pytest.mark.parametrize("kind", ["classical", "hac"])
@pytest.mark.parametrize(("units", "periods"), [(1, 100), (1, 2000), (10, 50)])
def test_random_walks_draw_a_warning_and_their_changes_do_not(units, periods, kind):
    frame = panel(units, periods, correlation=1)
    with pytest.warns(FitWarning, match=r"like a random walk.*Even .*hac.* diff\(y\) ~ diff\(x\)"):
        assert codes(fit(frame, standard_errors=kind)) == {"random_walk"}
    assert not codes(fit(frame, "diff(y) ~ diff(a) + diff(b)", standard_errors=kind))


def test_walks_that_move_together_draw_no_warning():
    frame = panel(periods=500, correlation=1)
    frame["y2"] = frame.a + np.random.default_rng(1).normal(size=500)
    assert not codes(classical(frame, "y2 ~ a"))
    message = notes(classical(frame, "cbind(y, y2) ~ a"))["random_walk"]
    assert "(Durbin-Watson, for y)" in message


@pytest.mark.parametrize("kind", ["classical", "hac"])
@pytest.mark.parametrize(("weeks", "moved", "step"), [(2, 0, "1 week"), (1, 1, "1 day")])
def test_random_walks_whose_rows_are_several_steps_apart_draw_a_warning(weeks, moved, step, kind):
    frame = panel(periods=300, correlation=1)
    days = 7 * weeks * frame.t - moved * (frame.t == 50)  # A holiday moves one week's date.
    frame["t"] = pd.Timestamp("2000-01-07") + pd.to_timedelta(days, unit="D")
    with pytest.warns(FitWarning, match=f"a step of {step}, but only 0 of 300 training rows"):
        fit(frame, standard_errors=kind)
