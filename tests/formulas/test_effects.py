"""Formulas beside absorbed effects: event studies, and the notation of other programs."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import lit_linreg
from lit_linreg import FitWarning, InputError, LinearRegression
from tests.formulas.test_fitting import fit
from tests.support import close, notes

YEARS = [2001, 2002, 2004, 2005]  # These are all the years but the reference.


def panel():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"unit": np.repeat(range(12), 5), "year": np.tile(range(2001, 2006), 12)})
    return frame.assign(
        treat=frame.unit % 2,
        arm=np.where(frame.unit % 2, "treated", "control"),
        x=random.normal(size=60),
        y=random.normal(size=60),
    )


@pytest.mark.parametrize("treatment", ["treat", "arm", "I(arm == 'treated')", "C(treat)"])
def test_the_named_level_is_left_out_where_the_effects_hold_the_rest(treatment):
    frame = panel()
    model = fit(frame, f"y ~ x + {treatment}:C(year, 2003) | unit + year")
    dummies = {f"in_{year}": frame.treat * (frame.year == year) for year in YEARS}
    formula = f"y ~ x + {' + '.join(dummies)} + C(unit) + C(year)"
    wanted = smf.ols(formula, frame.assign(**dummies)).fit()
    results = model.results
    assert [term[-5:-1] for term in results.terms[1:]] == list(map(str, YEARS))
    close(results.analytic.weight[0], wanted.params[["x", *dummies]])
    close(results.analytic.weight_se[0], wanted.bse[["x", *dummies]])
    model.save("run")
    close(LinearRegression.load_from_checkpoint("run").predict(frame).predicted_y, wanted.predict())


def test_a_reference_that_nothing_stands_for_draws_a_note():
    frame = panel()
    results = fit(frame, "y ~ x:C(year, 2003) | unit").results
    wanted = smf.ols("y ~ x:C(year) + C(unit)", frame).fit()
    close(results.analytic.weight[0], wanted.params.filter(like="x:"))
    assert "named for year is not used" in notes(results)["reference_unused"]
    assert "reference_unused" not in notes(fit(frame, "y ~ x * C(year, 2003) | unit").results)


@pytest.mark.parametrize(
    ("formula", "doubt"),
    [
        ("y ~ x | price", "price may be absorbed by mistake.*fractions, such as 0.5"),
        ("y ~ x + treat | treat + year", "treat may be absorbed by mistake.*also a term"),
    ],
)
def test_instruments_after_the_bar_draw_a_warning(formula, doubt):
    frame = panel().assign(price=np.arange(60) % 7 / 2)
    with pytest.warns(FitWarning, match=f"{doubt}.*ivreg"):
        lit_linreg.fit(frame, formula)


def test_ordinary_effects_draw_no_such_warning():
    frame = panel().astype({"unit": float})
    for formula in ("y ~ x | unit + arm", "y ~ treat * C(year, 2003) | unit + year"):
        assert "absorbed_numbers" not in notes(fit(frame, formula).results)


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        ("y ~ L.x", "write lag(x, 1)"),
        ("y ~ L2D.x", "write lag(diff(x), 2)"),
        ("y ~ i.year", "write C(year)"),
        ("y ~ x | unit[year]", "add the term year:C(unit)"),
        ("y ~ x[0]", "backticks: `x[0]`"),
        ("y ~ I(x in [1, 2])", "a choice of values"),
    ],
)
def test_the_notation_of_other_programs_is_named(formula, advice):
    with pytest.raises(InputError) as refusal:
        lit_linreg.fit(panel(), formula)
    assert advice in str(refusal.value)
    assert "Did you mean" not in str(refusal.value)


def test_effects_with_only_an_empty_feature_are_refused():
    with pytest.raises(InputError, match="has no values in x"):
        lit_linreg.fit(panel()[["y", "unit"]].assign(x=np.nan), "y", absorb="unit")
