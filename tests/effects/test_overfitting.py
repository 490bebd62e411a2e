"""What the notes blame, and advise, when absorbed effects have too few rows."""

import numpy as np
import pandas as pd
import pytest

from lit_linreg import FitWarning, fit
from lit_linreg.engine.stats import notes as notes_module
from tests.support import notes

pytestmark = pytest.mark.filterwarnings("ignore:Some levels do not occur")


def clicks(rows=500, levels=120):
    """Return rows whose `spend` depends on `price`, and only a little on `user` and `ad`."""
    random = np.random.default_rng(0)
    user, ad = random.integers(0, levels, (2, rows))
    price = random.normal(size=rows)
    effects = random.normal(0, 0.2, (2, levels))
    spend = 0.5 * price + effects[0, user] + effects[1, ad] + random.normal(size=rows)
    return pd.DataFrame({"user": user, "ad": ad, "price": price, "spend": spend})


@pytest.mark.parametrize("ridge", [0, "auto"])
def test_the_effects_are_blamed_and_the_remedy_works(ridge):
    results = fit(clicks(), "spend", absorb="user,ad", test_fraction=0.2, ridge=ridge).results
    assert results.analytic.test.r2 < -0.3
    message = notes(results)["negative_test_r2"]
    assert "The absorbed effects overfit" in message
    assert 'Try ridge="auto", with user, ad in categorical= instead of absorb=.' in message
    advised = fit(clicks(), "spend", categorical="user,ad", test_fraction=0.2, ridge="auto")
    assert advised.results.analytic.test.r2 > 0.1


def test_the_remedy_suits_a_formula_and_the_limit_on_terms(monkeypatch):
    def advice():
        results = fit(clicks(), "spend ~ price | user + ad", test_fraction=0.2).results
        return notes(results)["negative_test_r2"]

    assert advice().endswith("to the formula, each in C(), instead of absorbing them.")
    advised = fit(clicks(), "spend ~ price + C(user) + C(ad)", test_fraction=0.2, ridge="auto")
    assert advised.results.analytic.test.r2 > 0.1
    monkeypatch.setattr(notes_module, "MAX_WIDE_TERMS", 200)
    assert advice().endswith("Try absorbing only columns that have many rows for each level.")


def test_effects_with_many_rows_are_not_blamed_for_a_slope_that_turns():
    frame = clicks(levels=5)
    frame.loc[400:, "price"] *= -1
    results = fit(frame, "spend", absorb="user,ad", test_fraction=0.2, split="ordered").results
    assert "effects" not in notes(results)["negative_test_r2"]


def test_more_effects_than_rows_are_not_left_to_ridge():
    with pytest.warns(FitWarning, match="more parameters.* in categorical= instead of absorb="):
        fit(clicks(rows=30), "spend", absorb="user,ad")
