"""Scores in the units of y, for a target that is log(y)."""

import numpy as np
import pytest
import statsmodels.formula.api as smf

import lit_linreg
from tests.support import close, houses


@pytest.mark.parametrize("function", ["log", "log1p"])
def test_duans_smearing_and_the_scores(function):
    frame = houses(100).assign(price=lambda f: f.price / 1e5)
    options = {"sample_weight": "w", "test_fraction": 0.3, "split": "ordered"}
    results = lit_linreg.fit(frame, f"{function}(price) ~ area + rooms", **options).results
    train = frame[:70]
    test = frame[70:]
    shift = function == "log1p"
    theirs = smf.wls(f"np.{function}(price) ~ area + rooms", train, weights=train.w).fit()
    smearing = np.average(np.exp(theirs.resid), weights=train.w)
    error = np.exp(theirs.predict(test)) * smearing - shift - test.price
    found = results.analytic.original_units["test"]
    close(results.analytic.smearing, smearing)
    close([*found.mse, *found.mae], np.average([error**2, abs(error)], 1, test.w), 1e-9)
    close(results.baseline.original_units["train"].r2, 0, 0, 1e-12)
    assert "price: RMSE" in str(results)
