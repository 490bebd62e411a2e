"""Models without terms: `y ~ 1` has only a bias, and `y ~ 1 | a` only effects."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch

from lit_linreg import FitWarning, InputError, LinearRegression, fit
from tests.support import close, saved


def sales(rows=81):
    draw = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": draw.integers(0, 6, rows), "year": draw.integers(0, 4, rows)})
    y = frame.shop - frame.year + draw.lognormal(size=rows)
    return frame.assign(w=draw.uniform(1, 2, rows), y=y)


@pytest.mark.parametrize("solver", ["analytic", "sgd"])
@pytest.mark.parametrize("errors", ["classical", "hc1", "hc3", "cluster"])
def test_a_bias_alone_is_the_weighted_mean_with_its_error(solver, errors):
    frame = sales()
    cluster = "shop" if errors == "cluster" else None
    model = fit(
        frame, "y ~ 1", solver=solver, sample_weight="w", standard_errors=errors, cluster=cluster
    )
    kind = {"classical": "nonrobust", "cluster": "cluster"}.get(errors, errors.upper())
    groups = {"groups": frame.shop} if cluster else None
    theirs = smf.wls("y ~ 1", frame, weights=frame.w).fit(cov_type=kind, cov_kwds=groups)
    close(model.results.analytic.bias_se, theirs.bse)
    close(model.predict(frame).predicted_y, theirs.fittedvalues)
    assert model.results.analytic.adjusted_r2 == 0


@pytest.mark.parametrize(("solver", "tolerance"), [("analytic", 1e-8), ("sgd", 0.02)])
def test_a_bias_alone_is_a_quantile_under_that_loss(solver, tolerance):
    frame = sales()
    model = fit(frame, "y ~ 1", solver=solver, loss="quantile", quantile=0.3)
    expected = np.quantile(frame.y, 0.3, method="inverted_cdf")
    close(model.predict(frame[:1]).predicted_y, [expected], 0, tolerance)


@pytest.mark.parametrize("solver", ["analytic", "sgd"])
def test_effects_alone_equal_their_dummies(solver):
    frame = sales()
    model = fit(frame, "y ~ 1 | shop + year", solver=solver, sample_weight="w")
    theirs = smf.wls("y ~ C(shop) + C(year)", frame, weights=frame.w).fit()
    close(model.predict(frame[["year", "shop", "w"]]).predicted_y, theirs.fittedvalues, 1e-9)
    close(model.residuals(frame), theirs.resid, 1e-8)
    close(model.results.analytic.residual_sd, [np.sqrt(theirs.scale)])
    close(model.results.analytic.adjusted_r2, [theirs.rsquared_adj])


@pytest.mark.figures
def test_every_command_takes_a_bias_alone(lit):
    frame = sales()
    frame.to_csv("t.csv", index=False)
    frame[["year"]][:3].to_csv("new.csv", index=False)
    frame[["year"]][:3].to_parquet("new.parquet")
    theirs = smf.ols("y ~ 1", frame[:64]).fit()
    fitting = "fit --data.path t.csv --data.split ordered --data.formula"
    assert "ridge" not in lit(f"{fitting} y~1 --run_dir run").out
    assert saved(name="model.json")["weight"] == [[]]
    assert "from ," not in Path("run/report.html").read_text(encoding="utf-8")

    lit("test --ckpt_path run --output scores.json")
    close(saved(".", "scores.json")["mse"], [(frame.y[64:] - frame.y[:64].mean()).pow(2).mean()])
    for file in ("new.csv", "new.parquet"):
        lit(f"predict --ckpt_path run --data.path {file} --interval 0.95 --output {file}.csv")
        bounds = pd.read_csv(f"{file}.csv")[["lower_y", "upper_y"]]
        close(bounds, theirs.get_prediction(frame[:3]).conf_int(obs=True))
    lit(f"{fitting} y~year --model.solver analytic --run_dir other")
    assert "y~1" in lit("compare run other").out

    layer = LinearRegression.load_from_checkpoint("run").to_linear()
    close(layer(torch.zeros(2, 0, dtype=layer.bias.dtype)).detach(), [theirs.params] * 2, 1e-6)


def test_an_export_of_effects_alone_says_that_it_lacks_them():
    with pytest.warns(FitWarning, match="in place of the absorbed effects of shop"):
        fit(sales(), "y ~ 1 | shop").to_linear()


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ 0", {}, "no terms to fit on"),
        ("y ~ 1", {"bias": False}, "leaves nothing to fit"),
        ("y ~ 1", {"ridge": "auto"}, "ridge= has nothing to penalise"),
        ("y ~ 1 | shop", {"lasso": 0.1}, "lasso= has nothing to penalise"),
    ],
)
def test_what_makes_no_sense_is_refused(formula, options, message):
    with pytest.raises(InputError, match=message):
        fit(sales(), formula, **options)
