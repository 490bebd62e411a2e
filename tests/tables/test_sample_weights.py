"""Weights as an expression, an array or a Series are those of a column with the same values."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
import torch

from lit_linreg import FitWarning, InputError, fit
from tests.support import close, notes, saved


def incomes(rows=60):
    draw = np.random.default_rng(0)
    income = draw.uniform(1, 9, rows)
    y = 1 + 2 * income + draw.normal(size=rows) * np.sqrt(income)
    frame = pd.DataFrame({"income": income, "sex": draw.choice(["f", "m"], rows), "y": y})
    return frame.set_axis(100 + np.arange(rows))


def assert_weighted(model, frame, weights):
    theirs = smf.wls("y ~ income", frame, weights=weights).fit()
    ours = model.results.to_dict()["analytic"]
    close(ours["weight"], [[theirs.params["income"]]])
    close(ours["weight_se"], [[theirs.bse["income"]]])
    return theirs


def test_an_expression_weights_the_fit_and_its_intervals():
    frame = incomes()
    model = fit(frame.drop(columns="sex"), "y", sample_weight="1 / income")
    theirs = assert_weighted(model, frame, 1 / frame.income)
    expected = theirs.get_prediction(frame, weights=1 / frame.income).conf_int(obs=True)
    close(model.predict(frame, interval=0.95)[["lower_y", "upper_y"]], expected, 1e-9)

    with pytest.warns(FitWarning, match="no prediction interval for 2 rows"):
        odd = model.predict(pd.DataFrame({"income": [0, -1, 2]}), interval=0.95)
    assert odd.predicted_y.notna().all()
    assert odd.lower_y.isna().tolist() == [True, True, False]


def test_an_expression_may_compare_labels_that_the_terms_do_not_read():
    frame = incomes()
    model = fit(frame, "y ~ income", sample_weight="1 + 2 * (sex == 'f')")
    weights = np.where(frame.sex == "f", 3.0, 1.0)
    theirs = assert_weighted(model, frame, weights)
    men = frame[frame.sex == "m"]
    expected = theirs.get_prediction(men, weights=1).conf_int(obs=True)[:, 0]
    close(model.predict(men, interval=0.95).lower_y, expected, 1e-9)
    with pytest.warns(FitWarning, match="lacks a column .* every row gets a weight of 1"):
        model.predict(frame[["income"]], interval=0.95)


@pytest.mark.parametrize("weight", ["1 / size", "1 / y^2", "ifelse(size > 2, 1 / income, 1)"])
def test_an_expression_may_read_a_category_or_the_target(weight):
    frame = incomes().assign(size=np.arange(60) % 4 + 1)
    weights = {"1 / size": 1 / frame["size"], "1 / y^2": frame.y**-2}.get(
        weight, (1 / frame.income).where(frame["size"] > 2, 1)
    )
    model = fit(frame, "y", features="income,size", categorical="size", sample_weight=weight)
    theirs = smf.wls("y ~ income + C(size)", frame, weights=weights).fit()
    expected = theirs.get_prediction(frame, weights=weights).conf_int(obs=True)
    close(model.predict(frame, interval=0.95)[["lower_y", "upper_y"]], expected, 1e-8)


def test_a_column_with_the_name_of_an_expression_is_the_weights():
    frame = incomes().assign(**{"1 / income": lambda rows: rows.income**2})
    assert_weighted(fit(frame, "y ~ income", sample_weight="1 / income"), frame, frame.income**2)


def test_a_name_in_backticks_is_a_column_and_no_feature():
    frame = incomes().drop(columns="sex").assign(**{"my-w": np.arange(1.0, 61)})
    assert_weighted(fit(frame, "y", sample_weight="`my-w`"), frame, frame["my-w"])


def test_missing_and_zero_weights_leave_their_rows_out():
    frame = incomes().assign(n=[np.nan, np.nan, 0, *range(1, 58)])
    model = fit(frame, "y ~ income", sample_weight="sqrt(n)")
    assert_weighted(model, frame[3:], np.sqrt(frame.n[3:]))
    assert notes(model.results)["rows_dropped"].endswith("missing values: sqrt(n) (2).")
    assert notes(model.results)["zero_weights"] == "Left out 1 row with a sample weight of 0."


@pytest.mark.parametrize(
    ("weight", "cell", "fault"),
    [("1 / n", 0, "infinite"), ("1 / n", -2, r"negative \(-0.5\)"), ("sqrt(n)", -2, "undefined")],
)
def test_an_unusable_weight_is_refused_by_its_row(weight, cell, fault):
    frame = incomes().assign(n=[1, 2, cell, *range(1, 58)])
    with pytest.raises(InputError, match=f"column 'n', data row 3: .* {fault}"):
        fit(frame, "y ~ income", sample_weight=weight)
    assert fit(frame, "y ~ income", sample_weight=weight, where="n > 0").results.rows["train"] == 59


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        ("1 / incme", "Did you mean 'income'"),
        ("1 / ", "a column or a value is missing"),
        ("1 / 2", "uses no column"),
        ("1 / sex", "holds labels"),
        ("my weight", "has no column 'my weight'"),
        (np.ones(59), "each of the frame's 60 rows"),
        (pd.Series(np.ones(60)), "different indexes"),
        (incomes().income[::-1], "different indexes"),
        (np.r_[1, -1, np.ones(58)], "data row 2: '-1' is negative"),
    ],
)
def test_mistakes_are_named(weight, message):
    with pytest.raises(InputError, match=message):
        fit(incomes(), "y ~ income", sample_weight=weight)


@pytest.mark.parametrize(
    "form", [pd.Series, np.array, list, lambda each: torch.tensor(np.array(each))]
)
def test_the_weights_can_be_given_beside_a_frame(form):
    frame = incomes()
    model = fit(frame, "y ~ income", sample_weight=form(1 / frame.income))
    assert_weighted(model, frame, 1 / frame.income)
    assert list(frame) == ["income", "sex", "y"]
    assert "data.sample_weight" not in model.record.options


def test_values_beside_a_frame_never_become_a_feature():
    frame = incomes().drop(columns="sex").assign(w=np.arange(1.0, 61))
    assert_weighted(fit(frame, "y", sample_weight=frame.w), frame, frame.w)
    table = pa.table({"income": frame.income, "y": frame.y})
    assert_weighted(fit(table, "y", sample_weight=frame.w.to_numpy()), frame, frame.w)
    with pytest.raises(InputError, match="different indexes"):
        fit(table, "y", sample_weight=frame.w)


def test_the_command_line_keeps_the_expression(lit):
    frame = incomes()
    frame.to_csv("t.csv", index=False)
    flags = "--data.path t.csv --data.target y --data.features income --data.split ordered"
    lit(f"fit {flags} --model.solver analytic --run_dir run --data.sample_weight", "1 / income^2")
    lit("fit --config run/config.yaml --run_dir again")
    lit("test --ckpt_path run --output scores.json")
    theirs = smf.wls("y ~ income", frame[:48], weights=frame.income[:48] ** -2).fit()
    test = frame[48:]
    close(saved("again")["analytic"]["weight"], [[theirs.params["income"]]])
    mse = np.average((test.y - theirs.predict(test)) ** 2, weights=test.income**-2)
    close(saved(".", "scores.json")["mse"], [mse])
