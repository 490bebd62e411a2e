"""The commands reproduce known answers: the awkward tables of tests/cases/, Boston and NIST's."""

import json
import math
import re
from decimal import Decimal

import pandas as pd
import pytest

from tests.support import CASES, REFERENCE, close, needs_reference, saved

EXPECTED = json.loads((CASES / "expected.json").read_text())
FIT_ALL = "fit --run_dir run --data.test_fraction 0 --data.target"
BOSTON = {
    "CRIM": -0.2021352972,
    "ZN": 0.0441276341,
    "INDUS": 0.0526739364,
    "CHAS": 1.8847431487,
    "NOX": -14.9281486819,
    "RM": 4.7603867318,
    "AGE": 0.0028873453,
    "DIS": -1.3002527814,
    "RAD": 0.4616619530,
    "TAX": -0.0155434673,
    "PTRATIO": -0.8116323690,
    "B": -0.0019717443,
    "LSTAT": -0.5322734312,
}
NOTES = {
    "dummy_trap": "collinear",
    "constant_column": "constant",
    "more_features_than_rows": "more_terms_than_rows",
}


def by_term(results, solver="analytic", suffix=""):
    """Return the first target's bias and weights from results.json, keyed by term."""
    fit = results[solver]
    named = dict(zip(results["terms"], fit[f"weight{suffix}"][0], strict=True))
    return {"intercept": fit[f"bias{suffix}"][0], **named}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in EXPECTED.items() if "error" not in case])
@pytest.mark.figures
def test_case(lit, name):
    case = EXPECTED[name]
    new = str(CASES / f"{name}.new.csv")
    lit(FIT_ALL, case["target"], "--data.path", str(CASES / f"{name}.csv"), *case["flags"])
    results = saved()
    fit = results["analytic"]
    assert results["converged"]
    assert name not in NOTES or NOTES[name] in [note["code"] for note in results["notes"]]
    for term, value in case.get("coef", {}).items():
        close(by_term(results)[term], value)
        close(by_term(results, "sgd")[term], value, 1e-3)
    for term, value in case.get("std_error", {}).items():
        close(by_term(results, suffix="_se")[term], value, 1e-8)
    if "n_used" in case:
        assert results["rows"]["train"] == case["n_used"]
        assert fit["degrees_of_freedom"] == case["df_resid"]
        close(fit["train"]["mse"] + fit["train"]["r2"], [case["train_mse"], case["r2"]], 1e-8)
    else:
        assert fit["weight_se"] is None
    if "predictions" in case:
        lit("predict --ckpt_path run/model.ckpt --data.path", new)
        close(pd.read_csv("predictions.csv").predicted_y, case["predictions"], 0, 1e-4)
    if "test_mse" in case:
        lit("test --ckpt_path run/model.ckpt --output run/scores.json --data.path", new)
        close(saved(name="scores.json")["mse"], case["test_mse"], 1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("infinite_values", r"column '(log_x', data row 4|y', data row 11)\b.*infinite"),
        ("duplicate_headers", "'y' is repeated"),
    ],
)
def test_refused_case(refused, name, message, tmp_path):
    assert re.search(message, refused(FIT_ALL, "y", "--data.path", str(CASES / f"{name}.csv")))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_boston(lit):
    outcome = lit("fit --data Boston")
    results = saved("runs/boston/version_0")
    fit = results["analytic"]
    assert results["terms"] == list(BOSTON)
    close(list(by_term(results).values()), [30.0771669229, *BOSTON.values()], 0, 1e-10)
    scores = fit["train"]["mse"] + fit["test"]["mse"] + fit["test"]["r2"]
    close(scores, [22.7783795218, 32.7998626802, -0.2198531504], 0, 1e-10)
    assert results["rows"] == {"train": 404, "val": 0, "test": 102, "dropped": 0}
    assert results["gap"] <= 1e-10
    assert results["sgd"]["epochs"] <= 30
    assert re.search(r"Test R2 is negative.*\(16\).*\(24\.2\)", outcome.prose)
    summary = outcome.out[outcome.out.index("Boston Housing:") :]
    assert summary.count("\n") <= 39
    assert not outcome.err


@pytest.mark.slow
@needs_reference
@pytest.mark.parametrize(
    ("file", "flags", "mses"),
    [
        ("boston_house_prices.csv", "", [22.7783795218, 32.7998626802]),
        ("Boston_R_write_csv.csv", "", [22.7783795218, 32.7998626802]),
        ("housing.data", f"--data.columns {','.join(BOSTON)},MEDV", [22.7783795218, 32.7998626802]),
        ("HousingData.csv", "", [20.3694941069, 26.9736755832]),
        ("HousingData.csv", "--data.missing mean", [23.6148960108, 33.5820383335]),
    ],
)
def test_boston_as_it_circulates(lit, file, flags, mses):
    line = f"fit --run_dir run --data.target MEDV --data.split ordered {flags} --data.path"
    lit(line, str(REFERENCE / "boston" / file))
    fit = saved()["analytic"]
    close(fit["train"]["mse"] + fit["test"]["mse"], mses, 0, 1e-10)


@needs_reference
def test_boston_with_no_header_names_the_option(refused):
    path = str(REFERENCE / "boston" / "housing.data")
    assert "14 columns in order with --data.columns" in refused(
        FIT_ALL, "MEDV", "--data.path", path
    )


def digits(found, certified):
    """Return the number of correct digits in the least accurate value, up to 15."""
    errors = [
        abs(Decimal(found[k]) - Decimal(v)) / (abs(Decimal(v)) or 1) for k, v in certified.items()
    ]
    return -math.log10(max(*errors, 1e-15))


@pytest.mark.slow
@needs_reference
@pytest.mark.parametrize(
    "name",
    ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
    + [f"Wampler{number}" for number in range(1, 6)],
)
def test_nist(lit, name):
    folder = REFERENCE / "nist"
    certified = saved(folder, "certified.json")[name]
    limit = saved(folder, "float64_limit.json")[name]
    lit(FIT_ALL, "y", f"--data.path={folder / name}.csv", f"--model.bias={certified['intercept']}")
    results = saved()
    assert digits(by_term(results), certified["coef"]) >= limit["coef"] - 0.5
    errors = digits(by_term(results, suffix="_se"), certified["std_error"])
    assert errors >= (6 if name == "Filip" else 10)
    assert ("few_digits" in [note["code"] for note in results["notes"]]) == (name == "Filip")
    assert results["converged"]
