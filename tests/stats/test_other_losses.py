"""What a lasso, Huber or quantile run reports."""

import numpy as np
import pandas as pd
import pytest

import lit_linreg
from lit_linreg import InputError
from lit_linreg.sklearn import LitRegressor
from tests.support import (
    REFERENCE,
    close,
    finish,
    houses,
    needs_reference,
    notes,
    public_table,
    saved,
    start,
)

HELD_OUT = {"test_fraction": 0.3, "split": "ordered", "sample_weight": "w"}


def test_a_quantiles_scores():
    frame = houses(200)
    model = lit_linreg.fit(frame, "price ~ area + rooms", loss="quantile", quantile=0.8, **HELD_OUT)
    results = model.results
    train = frame[:140]
    test = frame[140:]
    residual = test.price - model.predict(test).predicted_price
    pinball = np.average(residual * (0.8 - (residual < 0)), weights=test.w)
    scores = results.analytic.test
    close([*scores.pinball, *scores.below], [pinball, np.average(residual < 0, weights=test.w)])
    close(results.analytic.objective, results.analytic.train.pinball)
    repeated = train.price.repeat(train.w.astype(int))  # The weights are whole numbers.
    close(results.baseline.bias, np.quantile(repeated, 0.8, method="inverted_cdf"))
    assert "best constant" in str(results)


def test_a_quantile_of_a_logarithm_is_not_smeared():
    results = lit_linreg.fit(houses(), "log(price) ~ area", loss="quantile").results
    assert results.analytic.smearing == 1


def test_hubers_scale_and_outliers():
    frame = houses(200)
    model = lit_linreg.fit(frame, "price ~ area + rooms", loss="huber", test="area = 150")
    fit = model.results.analytic
    z = (frame.price - model.predict(frame).predicted_price) / fit.scale[0]
    close((z.clip(-1.35, 1.35) ** 2).mean(), 1, 1e-8)
    assert f"{(abs(z) > 1.35).sum()} of 200 rows" in str(model.results)
    close(fit.tests[0].f, ((fit.weight[0, 0] - 150) / fit.weight_se[0, 0]) ** 2, 1e-8)


def test_a_lasso_lists_what_it_kept():
    results = lit_linreg.fit(houses(200), "price", lasso=2000.0).results
    listed = [term for term in results.terms if f"\n{term} " in str(results)]
    assert listed == ["area", "rooms", "district[South]"]
    assert "keeps 3 of 8 terms" in str(results)
    assert "lasso" in notes(results)["no_standard_errors"]


@pytest.mark.parametrize("options", [{"standard_errors": "hc3"}, {"influence": True}])
def test_what_is_for_least_squares_is_refused(options):
    with pytest.raises(InputError, match="least squares"):
        lit_linreg.fit("absent.csv", "price", loss="huber", **options)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"lasso": "auto"}, {"loss": "huber"}, {"loss": "quantile"}])
def test_the_estimators_two_solvers_agree(options):
    random = np.random.default_rng(0)
    x = random.normal(size=(101, 5))
    y = x[:, :2] + random.normal(size=(101, 2))
    sgd, exact = (LitRegressor(solver, **options).fit(x, y) for solver in ("sgd", "analytic"))
    close(sgd.coef_, exact.coef_, 0, 1e-3)


@needs_reference
@pytest.mark.slow
def test_the_quantiles_of_r(lit):
    for name, case in saved(REFERENCE, "from_r.json").items():
        if "quantile" in case["flags"]:
            public_table(*case["table"].split("/")).to_csv("t.csv", index=False)
            line = "fit --data.path t.csv --data.test_fraction 0 --model.solver analytic --run_dir"
            lit(line, name, *case["flags"])
            close(saved(name)["analytic"]["objective"], case["expect"]["objective"], 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--model.loss huber", "--model.loss quantile --model.quantile 0.7"]
)
def test_three_ranks_in_a_stream_agree_with_one(lit, flags):
    houses(30_001).to_parquet("t.parquet", row_group_size=4000)
    line = "fit --data.path t.parquet --data.target price --data.cluster street"
    line += f" --model.solver analytic {flags}"
    lit(f"{line} --run_dir one")
    three_ranks = "--trainer.devices 3 --trainer.accelerator cpu"
    finish(start(f"{line} --run_dir three --data.memory_mb 1 {three_ranks}"))
    one, three = (saved(folder)["analytic"] for folder in ("one", "three"))
    assert three["duality_gap"][0] < 1e-11
    for key in ("weight", "bias", "weight_se", "objective"):
        close(three[key], one[key], 1e-7)
    close(pd.DataFrame(three["test"]), pd.DataFrame(one["test"]), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "score"), [("huber", "outliers"), ("quantile", "below")])
def test_the_test_command_gives_the_scores_of_the_fit(lit, loss, score):
    houses(200).to_csv("t.csv", index=False)
    line = f"fit --data.path t.csv --model.solver analytic --model.loss {loss} --run_dir run"
    lit(line, "--data.formula", "log(price) ~ area + rooms")
    out = lit("test --ckpt_path run/model.ckpt --output scores.json").out
    wanted = saved()["analytic"]["test"]
    found = saved(".", "scores.json")
    assert score in wanted
    close([found[name] for name in wanted], list(wanted.values()))
    assert ("pinball" if loss == "quantile" else "Huber loss") in out
