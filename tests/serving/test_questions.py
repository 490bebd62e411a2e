"""Residuals, intervals for the mean and the model's summary, checked against statsmodels."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import torch
from scipy import sparse

from lit_linreg import AnalyticSolution, Arrays, FitWarning, InputError, LinearRegression, fit
from tests.support import close, houses, trainer

FRAME = houses(120).set_axis([f"sale {number}" for number in range(120, 0, -1)])
FORMULA = "price ~ area * district + rooms"
X = FRAME[["area", "rooms"]].to_numpy()
ENDS = ["lower_price", "upper_price"]


def test_residuals_are_on_the_index_and_in_the_targets_scale():
    found = fit(FRAME, "log(price) ~ area * district", sample_weight="w").residuals(FRAME)
    wanted = smf.wls("np.log(price) ~ area * district", FRAME, weights=FRAME.w).fit().resid
    assert found.name == "log(price)"
    assert found.index.equals(FRAME.index)
    close(found, wanted, atol=1e-10)


def test_residuals_of_several_targets_with_absorbed_effects_after_loading():
    fit(FRAME, "cbind(price, w) ~ area | street + district").save("run")
    found = LinearRegression.load_from_checkpoint("run").residuals(FRAME)
    assert list(found.columns) == ["price", "w"]
    for target in found:
        wanted = smf.ols(f"{target} ~ area + C(street) + district", FRAME).fit().resid
        close(found[target], wanted, 1e-8)


def test_rows_outside_the_fit_have_residuals_unless_they_cannot_be_scored():
    frame = FRAME.copy()
    frame.loc[frame.index[0], "price"] = 0
    frame.loc[frame.index[1], "area"] = 0
    frame.loc[frame.index[2], "price"] = np.nan
    frame.loc[frame.index[3], "area"] = np.nan
    frame.loc[frame.index[4], "w"] = 0
    frame.loc[frame.index[5], "w"] = np.nan
    where = "price > 0 and area > 0 and rooms < 6"
    model = fit(frame, "log(price) ~ log(area) | street", where=where, sample_weight="w")
    with pytest.warns(FitWarning, match="There is no residual for 4 rows"):
        found = model.residuals(frame)
    assert found[:4].isna().all()
    rest = FRAME[4:]
    close(found[4:], np.log(rest.price) - model.predict(rest)["predicted_log(price)"], atol=1e-12)


def test_residuals_of_files_line_up_with_their_rows():
    Path("a.csv").write_text("x,sold\n1,yes\n,\n2,\n3,no\n")
    Path("b.csv").write_text("x,sold\n,no\n4,yes\n")
    model = fit("*.csv", "I(sold == 'yes') ~ x")
    first, second, third = sm.OLS([1, 0, 1], sm.add_constant([1, 3, 4])).fit().resid
    with pytest.warns(FitWarning, match="There is no residual for 3 rows"):
        found = model.residuals("*.csv")
    close(found, [first, np.nan, np.nan, second, np.nan, third])


def test_residuals_of_arrays():
    y = FRAME.price.to_numpy()
    wanted = sm.OLS(y, sm.add_constant(X)).fit().resid
    model = fit(X, y)
    close(model.residuals((X, y)), wanted, 1e-8)
    close(model.residuals((sparse.csr_array(X), list(y))), wanted, 1e-8)
    for data, message in [
        (X, r"residuals\(\(x, y\)\)"),
        ((X, y[:1]), "y must have the shape"),
        ((pd.DataFrame(X), FRAME.price), "different indexes"),
    ]:
        with pytest.raises(InputError, match=message):
            model.residuals(data)
    with pytest.raises(InputError, match=r"computes log\(price\)"):
        fit(FRAME, "log(price) ~ area").residuals((FRAME, y))


def test_targets_that_are_given_apart_are_matched_by_name():
    model = fit(FRAME, "cbind(price, w) ~ area")
    close(model.residuals((FRAME, FRAME[["w", "price"]])), model.residuals(FRAME))


def test_residuals_of_classes_are_those_of_their_indicators():
    indicators = pd.get_dummies(FRAME.district).to_numpy(float)
    design = sm.add_constant(X)
    wanted = indicators - design @ np.linalg.lstsq(design, indicators)[0]
    model = fit(FRAME[["area", "rooms", "district"]], "district")
    close(model.residuals(FRAME), wanted, 1e-8)
    close(model.residuals((X, FRAME.district)), wanted, 1e-8)


def test_a_wide_model_has_residuals_and_no_marginal_effects():
    x = sparse.random_array((50, 5001), density=0.01, random_state=0, format="csr")
    y = np.random.default_rng(0).normal(size=50)
    model = fit(x, y, ridge=1)
    close(model.residuals((x, y)), y - x @ model.weight[0].numpy() - model.bias.item())
    with pytest.raises(InputError, match="at most 5,000 terms"):
        model.marginal_effects(x)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_what_a_batch_hook_has_changed_is_refused():
    class Squares(LinearRegression):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch._replace(x=batch.x**2, y=batch.y**2)

    y = FRAME.price.to_numpy()
    model = Squares(solver="analytic")
    trainer(AnalyticSolution()).fit(model, Arrays(X, y))
    with pytest.raises(InputError, match="residuals does not run that hook"):
        model.residuals((X, y))
    with pytest.raises(InputError, match="cannot tell how that hook makes them"):
        model.marginal_effects(X)


@pytest.mark.parametrize("kind", ["classical", "hc1", "hc3", "cluster"])
def test_intervals_for_the_mean(kind):
    errors = {} if kind == "classical" else {"cov_type": kind}
    cluster = None
    if kind == "cluster":
        errors["cov_kwds"] = {"groups": FRAME.street}
        cluster = "street"
    model = fit(FRAME, FORMULA, standard_errors=kind, sample_weight="w", cluster=cluster)
    theirs = smf.wls(FORMULA, FRAME, weights=FRAME.w).fit(use_t=True, **errors)
    found = model.predict(FRAME, interval=0.9, interval_for="mean")
    prediction = theirs.get_prediction()
    if kind == "cluster":  # statsmodels takes t's freedom from the clusters for coefficients only.
        prediction.dist_args = [theirs.df_resid_inference]
    close(found[ENDS], prediction.conf_int(alpha=0.1), 1e-9)
    assert model.predict(FRAME, 0.9, "row").equals(model.predict(FRAME, 0.9))


def test_the_command_gives_intervals_for_the_mean(lit, refused):
    fit(FRAME, FORMULA).save("run")
    FRAME.assign(area=FRAME.area.mask(FRAME.rooms == 1)).to_csv("new.csv", index=False)
    line = "predict --ckpt_path run --data.path new.csv --interval_for mean"
    lit(f"{line} --interval 0.95")
    wanted = smf.ols(FORMULA, FRAME).fit().get_prediction().conf_int()
    wanted[FRAME.rooms == 1] = np.nan
    close(pd.read_csv("predictions.csv")[ENDS], wanted, 1e-9)
    assert "--interval_for needs a level" in refused(line)


def test_the_mean_of_a_logged_target_has_an_interval_only_in_logs():
    model = fit(FRAME, "log(price) ~ area")
    with pytest.warns(FitWarning, match="only for the mean of the logarithm of price"):
        found = model.predict(FRAME, interval=0.95, interval_for="mean")
    wanted = smf.ols("np.log(price) ~ area", FRAME).fit().get_prediction().conf_int()
    close(found[["lower_log(price)", "upper_log(price)"]], wanted)
    assert [name for name in found if name.endswith("_price")] == ["predicted_price"]


def test_a_mean_that_the_fit_does_not_determine_has_no_interval():
    frame = FRAME.assign(total=FRAME.area + FRAME.rooms)
    new = frame[:3].assign(total=frame.total[:3] + np.array([0, 50, 0]))
    with pytest.warns(FitWarning) as caught:
        found = fit(frame, "price ~ area + rooms + total").predict(new, 0.95, "mean")
    assert "There is no interval for the mean of 1 row." in [str(each.message) for each in caught]
    wanted = smf.ols("price ~ area + rooms", frame).fit().get_prediction(new).conf_int()
    wanted[1] = np.nan
    close(found[ENDS], wanted)


@pytest.mark.parametrize(
    ("options", "asked", "message"),
    [
        ({}, (None, "mean"), "interval_for= needs a level too, such as interval=0.95"),
        ({}, (0.9, "confidence"), "takes row or mean"),
        ({"ridge": 1}, (0.9, "mean"), "needs standard errors"),
        ({"loss": "quantile"}, (0.9, "mean"), "is for least squares"),
        ({"absorb": "street"}, (0.9, "mean"), "absorbed effects"),
    ],
)
def test_intervals_that_cannot_be_given_are_refused(options, asked, message):
    with pytest.raises(InputError, match=message):
        fit(FRAME, "price ~ area", **options).predict(FRAME, *asked)


def test_a_model_on_the_gpu(gpu):
    fit(FRAME, FORMULA, accelerator="cuda").save("run")
    model = LinearRegression.load_from_checkpoint("run", map_location="cuda")
    theirs = smf.ols(FORMULA, FRAME).fit()
    close(model.residuals(FRAME), theirs.resid, 1e-8)
    close(model.predict(FRAME, 0.95, "mean")[ENDS], theirs.get_prediction().conf_int())


def test_a_fitted_model_shows_its_summary():
    model = fit(FRAME, FORMULA)
    assert model.summary() == str(model.results)
    assert "<table" in model._repr_html_()
    assert LinearRegression()._repr_html_() is None


def test_a_model_without_results_says_how_to_get_them():
    model = LinearRegression()
    with pytest.raises(InputError, match="no weights yet"):
        model.summary()
    trainer().fit(model, Arrays(X, FRAME.price.to_numpy()))
    for ask in (model.summary, lambda: model.marginal_effects(X)):
        with pytest.raises(InputError, match="AnalyticSolution"):
            ask()


def test_statsmodels_names_lead_to_ours():
    model = fit(FRAME, FORMULA)
    for theirs, ours in {
        "params": "model.results.params",
        "resid": "model.residuals",
        "get_margeff": "model.marginal_effects",
        "get_prediction": 'interval_for="mean"',
    }.items():
        with pytest.raises(AttributeError, match=ours):
            getattr(model, theirs)
    model.params = torch.nn.Parameter(torch.ones(1))  # A subclass stays free to use the name.
    assert model.params.item() == 1


def test_the_results_lead_to_our_names_too():
    model = fit(FRAME, FORMULA)
    for theirs, ours in {
        "resid": "model.residuals(data)",
        "fittedvalues": "model.predict(data)",
        "predict": "model.predict",
        "weight": "model.weight",
        "HC1_se": 'model.results.bse, after a fit with standard_errors="hc1"',
    }.items():
        with pytest.raises(AttributeError) as raised:
            getattr(model.results, theirs)
        assert str(raised.value) == f"model.results has no attribute '{theirs}'. Use {ours}."
    with pytest.raises(AttributeError, match="'Results' object has no attribute 'nonsense'"):
        _ = model.results.nonsense
    assert pickle.loads(pickle.dumps(model.results)).to_dict() == model.results.to_dict()


@pytest.mark.parametrize("name", ["scale", "mse_resid", "ssr", "df_model", "fvalue", "f_pvalue"])
def test_following_a_hint_gives_the_number_of_statsmodels(name):
    model = fit(FRAME, "price ~ area + district", sample_weight="w")
    theirs = smf.wls("price ~ area + district", FRAME, weights=FRAME.w).fit()
    with pytest.raises(AttributeError) as raised:
        getattr(model.results, name)
    hint = str(raised.value).partition(" Use ")[2].removesuffix(".")
    np.testing.assert_allclose(eval(hint, {"model": model}), getattr(theirs, name), rtol=1e-8)
