"""Lags and differences, compared with pandas' `reindex` and `shift`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import lit_linreg
from lit_linreg import FitWarning, InputError, LinearRegression, Table
from tests.support import close, notes, saved, with_bias

pytestmark = pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")
IN_TIME = {"time": "year", "unit": "firm"}
FLAGS = "--data.time year --data.unit firm --model.solver analytic --run_dir run --overwrite"
YEARS = range(2000, 2020)


def panel(seed=0):
    """Return 8 firms over 20 years in a random order, with a tenth of the rows left out."""
    random = np.random.default_rng(seed)
    index = pd.MultiIndex.from_product([list("abcdefgh"), YEARS], names=["firm", "year"])
    frame = index.to_frame(index=False)
    frame["x"] = random.uniform(1, 3, len(frame))
    frame["y"] = frame.x + random.normal(size=len(frame))
    frame["rating"] = random.choice(["high", "low"], len(frame))
    return frame.sample(frac=0.9, random_state=seed).reset_index(drop=True)


def lag(frame, values, k=1):
    """Return the values of each row's firm k years earlier."""
    rows = pd.MultiIndex.from_frame(frame[["firm", "year"]])
    every_year = pd.MultiIndex.from_product([frame.firm.unique(), YEARS])
    complete = values.astype(float).set_axis(rows).reindex(every_year)
    return complete.groupby(level=0).shift(k).reindex(rows).set_axis(frame.index)


def diff(frame, values):
    return values - lag(frame, values)


def ols(y, *terms):
    return sm.OLS(y, sm.add_constant(pd.concat(terms, axis=1).to_numpy()), missing="drop").fit()


def check(results, expected):
    close(with_bias(results.analytic), expected.params, 1e-9)
    close(with_bias(results.analytic, "_se"), expected.bse, 1e-9)


FORMULAS = {
    "y ~ lag(y) + x + lag(x, k=3)": lambda d: [d.y, lag(d, d.y), d.x, lag(d, d.x, 3)],
    "diff(y) ~ lag(y, 2) + lag(x, 0)": lambda d: [diff(d, d.y), lag(d, d.y, 2), d.x],
    "lag(y) ~ diff(diff(x))": lambda d: [lag(d, d.y), diff(d, diff(d, d.x))],
    "y ~ lag(diff(log(x) * y), 2)": lambda d: [d.y, lag(d, diff(d, np.log(d.x) * d.y), 2)],
    "y ~ x:lag(x) + lag(x)^2": lambda d: [d.y, lag(d, d.x) ** 2, d.x * lag(d, d.x)],
    "y ~ diff(rating == 'low')": lambda d: [d.y, diff(d, d.rating == "low")],
    "y ~ lag(rating)": lambda d: [d.y, lag(d, d.rating == "low")],
    "y ~ ifelse(x > 2, lag(x), 0)": lambda d: [d.y, lag(d, d.x) * (d.x > 2)],
    "y ~ lag(x) + . - rating": lambda d: [d.y, lag(d, d.x), d.x],
    "y ~ year + lag(x)": lambda d: [d.y, d.year, lag(d, d.x)],
}


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_fit_and_its_predictions(formula):
    frame = panel()
    y, *terms = FORMULAS[formula](frame)
    expected = ols(y, *terms)
    model = lit_linreg.fit(frame, formula, **IN_TIME)
    check(model.results, expected)
    assert f"absent lags ({len(frame) - expected.nobs:.0f})" in notes(model.results)["rows_dropped"]

    model.save("run")
    other = panel(seed=1)
    y, *terms = FORMULAS[formula](other)
    predicted = expected.params.iloc[0] + np.column_stack(terms) @ expected.params.iloc[1:]
    loaded = LinearRegression.load_from_checkpoint("run/model.ckpt")
    close(loaded.predict(other).iloc[:, 0], predicted, 1e-8)
    close(loaded.residuals(other), y - predicted, 1e-8)


def write_in_parts(frame):
    """Write a CSV file and a Parquet file into one folder, so that lags cross between them."""
    Path("parts").mkdir()
    frame[:70].to_csv("parts/a.csv", index=False)
    frame[70:].to_parquet("parts/b.parquet", row_group_size=20)
    return "parts/*"


def write_stata(frame):
    frame.astype({"rating": "category"}).to_stata("t.dta", write_index=False)
    return "t.dta"


def write_german(frame):
    frame.to_csv("t.csv", sep=";", decimal=",", index=False)
    return "t.csv"


def write_parquet(frame):
    frame.astype({"firm": "category", "year": "category"}).to_parquet("t.parquet")
    return "t.parquet"


@pytest.mark.parametrize("write", [write_in_parts, write_stata, write_german, write_parquet])
@pytest.mark.parametrize("solver", [{}, {"solver": "sgd", "max_epochs": 1}])
def test_files_in_a_stream_and_in_the_cache(write, solver):
    frame = panel()
    expected = ols(diff(frame, frame.y), lag(frame, frame.x), lag(frame, frame.rating == "low"))
    options = {"memory_mb": 0.001, "cache_dir": "cache", **solver}
    path = write(frame)
    for _ in range(2):
        model = lit_linreg.fit(
            path, "diff(y) ~ lag(x) + lag(rating == 'low')", **IN_TIME, **options
        )
        check(model.results, expected)
        assert model.predict(path).iloc[:, 0].count() == expected.nobs


def test_the_order_of_the_rows_changes_nothing():
    options = {**IN_TIME, "split": "time", "split_by": "year", "test_fraction": 0.2}
    one, other = (
        lit_linreg.fit(frame, "y ~ lag(y) + diff(x) | firm", cluster="firm", **options).results
        for frame in (panel(), panel().sort_values(["year", "firm"], ascending=False))
    )
    close(one.analytic.weight, other.analytic.weight, 1e-12)
    close(one.analytic.weight_se, other.analytic.weight_se, 1e-12)
    close(one.analytic.test.mse, other.analytic.test.mse, 1e-12)
    assert "lagged_target_split" not in notes(one)


def test_batches_carry_the_unit_and_the_period():
    frame = panel()
    (batch,) = Table(frame, "y", test_fraction=0, **IN_TIME).prepare().train
    rows = frame.iloc[batch.row.numpy()]
    assert batch.period.tolist() == (rows.year - 2000).tolist()
    assert batch.unit.tolist() == rows.firm.map("abcdefgh".index).tolist()


def test_lags_are_taken_before_the_filter_and_may_be_in_it():
    frame = panel()
    kept = (frame.year >= 2010) & (diff(frame, frame.x) > -1)
    model = lit_linreg.fit(frame, "y ~ lag(y)", where="year >= 2010 and diff(x) > -1", **IN_TIME)
    check(model.results, ols(frame.y[kept], lag(frame, frame.y)[kept]))
    assert model.predict(frame.drop(columns="x")).iloc[:, 0].count() == lag(frame, frame.y).count()


def test_a_missing_cell_is_filled_but_an_absent_lag_is_not():
    frame = panel()
    frame.loc[::7, "x"] = -99
    has_earlier_row = lag(frame, frame.y).notna()
    lagged = lag(frame, frame.x.replace(-99, np.nan))[has_earlier_row]
    model = lit_linreg.fit(frame, "y ~ lag(x)", missing="mean", na_values="x=-99", **IN_TIME)
    check(model.results, ols(frame.y[has_earlier_row], lagged.fillna(lagged.mean())))
    assert model.predict(frame).predicted_y.notna().equals(has_earlier_row)
    assert f"lag(x,1) ({lagged.isna().sum()})" in notes(model.results)["values_filled"]


def test_rows_without_a_time_or_a_unit_are_dropped(lit):
    frame = panel()
    frame.loc[:2, "year"] = np.nan
    frame.loc[3:4, "firm"] = None
    frame.to_csv("t.csv", index=False)
    printed = lit(f"fit --data.path t.csv --data.target y {FLAGS}").out
    assert "Dropped 5 rows with missing values: year (3), firm (2)." in printed
    lit("test --ckpt_path run --output scores.json")
    close(saved(".", "scores.json")["mse"], saved()["analytic"]["test"]["mse"])
    model = LinearRegression.load_from_checkpoint("run/model.ckpt")
    assert model.predict(frame[["x", "rating"]]).predicted_y.notna().all()


def test_a_unit_named_like_a_missing_value_is_a_series():
    frame = panel()
    results = lit_linreg.fit(frame.replace({"a": "NA"}), "y ~ lag(x)", **IN_TIME).results
    check(results, ols(frame.y, lag(frame, frame.x)))
    assert "NA is treated as the name of a unit" in notes(results)["unit_named_missing"]


def test_a_saved_run_and_a_given_table_have_their_lags(lit):
    panel().to_csv("t.csv", index=False)
    other = panel(seed=1)
    other.rename(columns=str.upper).to_csv("other.csv", index=False)
    fit = f"fit --data.path t.csv --data.formula y~lag(y)+x {FLAGS}"
    assert "a lag of the target is among" in lit(fit).out
    lit("test --ckpt_path run --output scores.json")
    close(saved(".", "scores.json")["mse"], saved()["analytic"]["test"]["mse"])

    assert "a lag of the target is among" not in lit(f"{fit} --data.test_path other.csv").out
    bias, on_lag, on_x = ols(panel().y, lag(panel(), panel().y), panel().x).params
    errors = other.y - bias - on_lag * lag(other, other.y) - on_x * other.x
    close(saved()["analytic"]["test"]["mse"], [errors.pow(2).mean()])
    lit("test --ckpt_path run --data.path other.csv --output scores.json")
    close(saved(".", "scores.json")["mse"], [errors.pow(2).mean()])

    document = saved(name="model.json")
    assert document["format"] == 3
    assert document["timeline"]["lags"] == [{"name": "lag(y,1)", "column": "y", "periods": 1}]


def test_a_model_keeps_its_step():
    frame = pd.DataFrame({"year": range(2000, 2010), "y": np.arange(10.0) ** 2})
    model = lit_linreg.fit(frame, "y ~ lag(y)", time="year")
    with pytest.warns(FitWarning, match="There is no prediction for 5 rows .* a step of 1"):
        assert model.predict(frame[::2]).predicted_y.isna().all()
    next_year = pd.DataFrame({"year": [2010, 2009], "y": [np.nan, 81]})
    close(
        model.predict(next_year).predicted_y, [with_bias(model.results.analytic) @ [1, 81], np.nan]
    )
    with pytest.raises(InputError, match="no column 'year'"):
        model.predict(frame[["y"]])
    with pytest.raises(InputError, match="no column 'y' "):
        model.predict(frame[["year"]])


def test_an_unseen_level_in_a_lag_draws_a_warning():
    model = lit_linreg.fit(panel(), "y ~ lag(rating)", **IN_TIME)
    with pytest.warns(FitWarning, match=r"lag\(rating,1\) \(\d+ rows: new\)"):
        model.predict(panel().replace({"low": "new"}))


def test_errors_name_the_cell_and_give_advice_that_works():
    frame = panel()
    spoilt = frame.x.astype(str).where(frame.index != 5, "oops")
    with pytest.raises(InputError, match="column 'x', data row 6: 'oops' is not a number"):
        lit_linreg.fit(frame.assign(x=spoilt), "y ~ lag(x)", **IN_TIME)
    with pytest.raises(InputError, match=r"where='`lag\(y,1\)` > 0'"):
        lit_linreg.fit(frame, "x ~ lag(log(y))", **IN_TIME)
    model = lit_linreg.fit(frame, "x ~ lag(log(y))", where="`lag(y,1)` > 0", **IN_TIME)
    check(model.results, ols(frame.x, np.log(lag(frame, frame.y.where(frame.y > 0)))))


def test_a_split_by_a_lagged_column_is_found_again(lit):
    panel().to_csv("t.csv", index=False)
    split = "--data.split time --data.split_by x --data.where x>1.2"
    lit(f"fit --data.path t.csv --data.formula y~lag(x) {split} {FLAGS}")
    lit("test --ckpt_path run --output scores.json")
    close(saved(".", "scores.json")["mse"], saved()["analytic"]["test"]["mse"])


def test_each_lag_has_its_own_marginal_effect():
    frame = panel()
    model = lit_linreg.fit(frame, "diff(y) ~ diff(log(x)) + lag(y)", **IN_TIME)
    slope = with_bias(model.results.analytic)[1]
    earlier = lag(frame, frame.x).dropna()
    with pytest.warns(FitWarning, match="on both sides"):
        effects = model.marginal_effects(frame).estimate
    assert list(effects.index) == ["x", "lag(x,1)", "lag(y,1)"]
    close(effects, [(slope / frame.x[earlier.index]).mean(), (-slope / earlier).mean(), np.nan])


def test_a_repeated_period_is_refused_with_its_rows():
    frame = panel().sort_values(["firm", "year"], ignore_index=True)
    with pytest.raises(InputError, match=r"same period.*name their column in unit="):
        lit_linreg.fit(frame, "y ~ x", time="year")
    frame.loc[len(frame)] = frame.loc[2]
    cells = f"firm a and year {frame.year[2]}"
    with pytest.raises(InputError, match=f"row 3, with {cells}, and .* row 145, with {cells}"):
        lit_linreg.fit(frame, "y ~ x", **IN_TIME)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data.formula y~lag(x)", "needs --data.time, to name the column of periods"),
        ("--data.target y --data.where diff(x)>0", "diff(...) needs --data.time"),
        ("--data.target y --data.unit firm", "--data.unit also needs"),
        ("--data.time year --data.formula y~lag(x,-1)", "leads are not supported"),
        ("--data.time year --data.formula y~lag(x,1:3)", "lag(x, 1) + lag(x, 2)"),
        ("--data.time year --data.formula y~lag(x,0.5)", "whole number"),
        ("--data.time year --data.formula y~diff(x,12)", "I(x - lag(x, 12))"),
        ("--data.time year --data.formula y~x+lag(2)", "needs a column's name"),
        (
            f"--data.time year --data.formula y~{'diff(' * 30}x{')' * 30}",
            "too many nested differences",
        ),
    ],
)
def test_mistakes_are_refused_before_the_data_is_read(refused, flags, message):
    Path("t.parquet").write_bytes(b"unreadable")
    assert message in refused(f"fit --data.path t.parquet {flags}")


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ lag(x, 30)", {}, r"no usable data rows.*absent lags.*a step of 1"),
        ("y ~ lag(y, 0)", {}, "this is the target"),
        ("y ~ diff(rating)", {}, "holds labels"),
        ("y ~ lag(x)", {"drop": "x"}, "left out by drop="),
        ("y ~ lag(x, 2)", {}, r"has a column 'lag\(x,2\)'"),
        ("y ~ x", {"sample_weight": "1 / lag(x)"}, "cannot use lags"),
        ("y ~ x", {"unit": "year"}, "'year' cannot be used for both time= and unit="),
        ("y ~ l(x)", {}, r"Did you mean lag\(x, k\)"),
        ("y ~ d(x)", {}, r"Did you mean diff\(x\)"),
        ("y ~ S12.x", {}, r"write I\(x - lag\(x, 12\)\)"),
    ],
)
def test_other_mistakes(formula, options, message):
    frame = panel().assign(**{"lag(x,2)": 1.0})
    with pytest.raises(InputError, match=message):
        lit_linreg.fit(frame, formula, **IN_TIME | options)
