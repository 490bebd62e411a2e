"""ifelse and asinh, against columns that are computed with NumPy."""

import numpy as np
import pandas as pd
import pytest
import torch

from lit_linreg import InputError, LinearRegression
from tests.formulas.test_fitting import fit, quietly
from tests.support import agree, close, finish, notes, saved, start
from tests.test_docs import blocks


def table():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(120, 3)), columns=["x", "z", "y"])
    frame["g"] = random.choice(["p", "q"], 120)
    frame["on"] = random.integers(0, 2, 120)
    frame.loc[::7, "x"] = None
    frame.loc[::11, "z"] = None
    return frame


def where(condition, yes, no, known=True):
    return np.where(known, np.where(condition, yes, no), np.nan)


VALUES = {
    "asinh(x)": lambda t: np.arcsinh(t.x),
    "ifelse(x > 0, log(x), -1)": lambda t: where(t.x > 0, np.log(t.x.abs()), -1, t.x.notna()),
    "ifelse(is.na(x), 0, x)": lambda t: t.x.fillna(0),
    "ifelse(g == 'p', x, z)": lambda t: where(t.g == "p", t.x, t.z),
    "ifelse(on, no=2, yes=x)": lambda t: where(t.on, t.x, 2),
    "ifelse(!is.na(x) & x > 0, x, 0)": lambda t: where(t.x > 0, t.x, 0),
    "ifelse(x > 0 or z > 0, 3, on)": lambda t: where(
        (t.x > 0) | (t.z > 0), 3, t.on, known=(t.x > 0) | (t.z > 0) | (t.x + t.z).notna()
    ),
    "ifelse(on, ifelse(x > 0, z, 1), 0)": lambda t: where(
        t.on, where(t.x > 0, t.z, 1, t.x.notna()), 0
    ),
    "factor(ifelse(on, x > 0, 0))": lambda t: where(t.on, where(t.x > 0, 1, 0, t.x.notna()), 0),
}


@pytest.mark.parametrize("term", VALUES)
def test_only_the_branch_that_is_taken_matters(term, tmp_path):
    frame = table()
    values = np.asarray(VALUES[term](frame))
    is_used = ~np.isnan(values)
    slope, bias = np.polyfit(values[is_used], frame.y[is_used], 1)
    model = fit(frame, f"y ~ {term}")
    assert model.results.rows["train"] == is_used.sum()
    close(model.results.analytic.weight, [[slope]])

    model.save("runs/curved")
    assert torch.load("runs/curved/model.ckpt")["lit_linreg"]["format"] == 3
    assert saved("runs/curved", "model.json")["format"] == 3
    loaded = LinearRegression.load_from_checkpoint("runs/curved/model.ckpt")
    close(quietly(loaded.predict, frame).predicted_y, bias + slope * values)

    (tmp_path / "data").mkdir()
    frame.to_csv("data/new_houses.csv", index=False)
    with np.errstate(invalid="ignore"):
        exec(blocks("docs/guides/formulas.md")[-1][1], recipe := {})
    close(recipe["predicted"][:, 0], bias + slope * values)


def test_the_note_counts_only_the_values_that_are_needed():
    frame = table()
    lacking = (frame.x.isna() & (frame.on == 1)).sum()
    results = fit(frame, "y ~ ifelse(on, x, 0) + ifelse(is.na(z), 0, z)").results
    expected = f"Dropped {lacking} rows with missing values: x ({lacking})."
    assert notes(results)["rows_dropped"] == expected
    with pytest.raises(InputError, match="is missing"):
        fit(frame, "y ~ ifelse(on, x, 0)", missing="error")
    assert fit(frame, "y ~ ifelse(is.na(x), 0, x)", missing="error").results.rows["train"] == 120


def test_a_target_with_a_branch_and_a_filled_feature():
    frame = table()
    target = where(frame.g == "p", frame.z, 0)
    used = frame[~np.isnan(target)]
    feature = where(used.on, used.x.fillna(used.x.mean()), 1)
    results = fit(frame, "ifelse(g == 'p', z, 0) ~ ifelse(on, x, 1)", missing="mean").results
    close(results.analytic.weight[0], np.polyfit(feature, target[used.index], 1)[:1])


def test_a_fitted_model_fills_with_the_mean_of_the_values_present():
    frame = table()
    model = fit(frame, "y ~ ifelse(on, x, 0)")
    new = pd.DataFrame({"on": [1, 1], "x": [None, frame.x.mean()]})
    filled, at_mean = quietly(model.predict, new, missing="mean").predicted_y
    close(filled, at_mean)


def test_a_filter():
    frame = table()
    model = fit(frame, "y ~ on", where="ifelse(g == 'p', asinh(x) > 0.1, true)")
    assert model.results.rows["train"] == ((frame.g != "p") | (np.arcsinh(frame.x) > 0.1)).sum()
    model.save("run")
    assert torch.load("run/model.ckpt")["lit_linreg"]["format"] == 3


def test_dates_as_branches():
    frame = table().assign(day=pd.date_range("2023-12-01", periods=120))
    results = fit(frame, "y ~ C(year(ifelse(on, day, '2020-01-01')))").results
    assert [term[-6:] for term in results.terms] == ["[2023]", "[2024]"]


@pytest.mark.parametrize(
    ("term", "why"),
    [
        ("ifelse(x > 9, log(x - 9), sqrt(x - 9))", "take the square root"),
        ("ifelse(log(x) > 0, 1, 2)", "take the logarithm"),
        ("ifelse(x > 0, 'high', 'low')", "the branches of ifelse cannot be labels"),
        ("ifelse(x > 0, g, 1)", "cannot be labels"),
        ("ifelse(x > 0, '2024-01-01', 1)", "one branch is a date"),
        ("ifelse(x > 0, 1)", "three arguments"),
        ("ifelse(g, 1, 2)", "neither true nor false"),
        ("ifelse(g == 'P', x, 2)", "Did you mean 'p'"),
    ],
)
def test_a_mistake_is_refused(term, why):
    with pytest.raises(InputError, match=why):
        fit(table(), f"y ~ {term}")


def test_the_other_branch_puts_no_nan_in_a_slope():
    frame = table()
    model = fit(frame, "y ~ ifelse(on, sqrt(x + 9), asinh(z))")
    new = pd.DataFrame({"on": [1, 0, 0], "x": [7, -20, None], "z": [None, 0.75, 0]})
    slopes = quietly(model.marginal_effects, new).estimate
    weight = model.results.analytic.weight.item()
    close(slopes[["x", "z"]], weight * np.array([1 / 8, 0.8 + 1]) / 3)


@pytest.mark.slow
def test_two_ranks_drop_the_same_rows(lit):
    table().to_parquet("t.parquet", row_group_size=25)
    fit = "fit --data.path t.parquet --data.formula y~ifelse(on,x,z) --model.solver analytic"
    lit(f"{fit} --trainer.accelerator cpu --run_dir one")
    finish(start(f"{fit} --trainer.accelerator cpu --trainer.devices 2 --run_dir two"))
    agree(saved("one"), saved("two"))
    assert saved("one")["notes"] == saved("two")["notes"]


@pytest.mark.slow
def test_a_gpu_and_a_stream_agree_with_the_cpu(gpu, lit):
    table().to_parquet("t.parquet", row_group_size=25)
    formula = "asinh(y) ~ ifelse(g == 'p', asinh(x), z) + i(g, on, ref='q')"
    flags = ["--data.path", "t.parquet", "--data.formula", formula, "--model.solver", "analytic"]
    lit("fit --trainer.accelerator cpu --run_dir cpu", *flags)
    assert "Ran on cuda:0" in lit("fit --run_dir cuda", *flags).out
    lit("fit --data.memory_mb 0.001 --run_dir streamed", *flags)
    agree(saved("cpu"), saved("cuda"))
    agree(saved("cpu"), saved("streamed"))
