"""SGD under a lasso, Huber's loss and a quantile's, against other people's solvers."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import ElasticNet, HuberRegressor, QuantileRegressor
from sklearn.metrics import mean_pinball_loss

from lit_linreg import Arrays, FitWarning, InputError, LinearRegression, Table, fit
from tests.support import ROOT, close, fitted, notes, public_table, saved, trainer

BOSTON = pd.read_csv(ROOT / "data" / "boston_data.csv")
X = BOSTON.drop(columns="MEDV").to_numpy()
Y = BOSTON.MEDV.to_numpy()
WEIGHT = np.arange(len(Y)) % 3 + 1.0
STANDARD = (X - X.mean(0)) / X.std(0)
OBJECTIVES = {
    "lasso": {"lasso": 0.3},
    "huber": {"loss": "huber"},
    "quantile": {"loss": "quantile", "quantile": 0.8},
}


def descend(x=X, y=Y, weight=None, **options):
    return fitted(Arrays(x, y, weight, test_fraction=0), **options)


def predicted(model, x=X):
    return model(x).detach().numpy()


@pytest.mark.parametrize(
    ("ridge", "weight", "bias"), [(0, None, True), (90, WEIGHT, True), (0, None, False)]
)
def test_the_lasso_ends_with_exact_zeros(ridge, weight, bias):
    options = {"lasso": 0.4, "ridge": ridge, "bias": bias, "standardize_penalty": False}
    results = descend(weight=weight, **options).results
    alpha = 0.4 + ridge / (len(Y) if weight is None else weight.sum())
    theirs = ElasticNet(alpha, l1_ratio=0.4 / alpha, fit_intercept=bias, tol=1e-14, max_iter=10**6)
    theirs.fit(X, Y, weight)
    close(results.sgd.weight[0] * X.std(0), theirs.coef_ * X.std(0), 0, 1e-4 * Y.std())
    assert np.array_equal(results.sgd.weight[0] == 0, theirs.coef_ == 0)
    assert 0 < (theirs.coef_ == 0).sum() < 13
    assert results.converged
    assert results.sgd.epochs <= 30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "target", "lasso", "most_epochs"),
    [("meats", "fat", 0.0066, 50), ("ames", "Sale_Price", 565, 30)],
)
def test_the_lasso_on_collinear_tables(table, target, lasso, most_epochs):
    frame = public_table("modeldata", table).drop(columns=["water", "protein"], errors="ignore")
    results = fitted(Table(frame, target, test_fraction=0), lasso=lasso).results
    assert results.converged
    assert results.sgd.epochs <= most_epochs
    assert np.array_equal(results.sgd.weight == 0, results.analytic.weight == 0)


@pytest.mark.parametrize("weight", [None, WEIGHT])
def test_huber(weight):
    model = descend(weight=weight, loss="huber")
    theirs = HuberRegressor(alpha=0, tol=1e-10, max_iter=10**4).fit(STANDARD, Y, weight)
    close(predicted(model)[:, 0], theirs.predict(STANDARD), 0, 2e-3)
    assert model.results.converged
    assert model.epochs <= 40
    errors = model.loss(model(X), torch.tensor(Y)[:, None]).detach()[:, 0]
    close(np.average(errors, weights=weight), model.results.analytic.objective, 1e-8)


@pytest.mark.slow
def test_gross_outliers_do_not_hide_a_poor_huber_fit():
    y = np.where(np.arange(len(Y)) % 50 == 0, 1e12, Y)
    results = descend(y=y, loss="huber").results
    assert results.converged
    assert (
        abs(results.sgd.weight - results.analytic.weight) < 0.02 * results.analytic.weight_se
    ).all()


@pytest.mark.slow
@pytest.mark.parametrize(("quantile", "weight"), [(0.1, None), (0.5, WEIGHT), (0.9, None)])
def test_a_quantile(quantile, weight):
    model = descend(weight=weight, loss="quantile", quantile=quantile)
    theirs = QuantileRegressor(quantile=quantile, alpha=0).fit(STANDARD, Y, weight)
    loss = partial(mean_pinball_loss, Y, alpha=quantile, sample_weight=weight)
    least = loss(theirs.predict(STANDARD))
    constant = min(loss(0 * Y + each) for each in set(Y))
    gap = (loss(predicted(model)[:, 0]) - least) / constant
    close(model.results.gap, gap, 1e-3, 1e-11)
    assert gap <= 1e-6
    assert model.results.converged


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTIVES)
def test_each_target_has_its_own_units(name):
    """Under a lasso, whose alpha is shared, the second target is only turned over."""
    factor = -1 if name == "lasso" else 1e6
    x = X + 1e9 * (np.arange(13) == 8)
    model = descend(x, np.column_stack([Y, factor * Y]), **OBJECTIVES[name])
    expected = predicted(descend(solver="analytic", **OBJECTIVES[name]))
    assert model.results.converged
    close(predicted(model, x), expected * [1, factor], 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_run_resumes_bit_equal(lit, refused, name):
    flags = " ".join(f"--model.{option} {value}" for option, value in OBJECTIVES[name].items())
    lit(f"fit --data Boston {flags} --run_dir whole")
    assert (
        "not converged"
        in lit(f"fit --data Boston {flags} --run_dir run --trainer.max_epochs 3").prose
    )
    resume = "fit --ckpt_path run --run_dir run --trainer.max_epochs 100"
    assert "cannot change" in refused(
        f"{resume} --model.lasso 0 --model.loss mse --model.quantile 0.5"
    )
    lit(resume)
    assert saved("run")["sgd"] == saved("whole")["sgd"]


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize(
    "options", [{"scaling": "standardize"}, {"optimizer": partial(torch.optim.Adam, lr=0.2)}]
)
def test_without_our_whitening_it_still_descends_and_says_how_far(name, options):
    with pytest.warns(FitWarning, match="not converged"):
        results = fit(X, Y, solver="sgd", max_epochs=12, **OBJECTIVES[name], **options).results
    assert results.gap < 0.8 * results.traces.gaps[0]
    assert f"{results.gap:.1e}" in notes(results)["not_converged"]


@pytest.mark.parametrize("name", OBJECTIVES)
def test_sgd_judges_itself_without_the_callback(name):
    with pytest.warns(FitWarning, match="not converged"):
        trainer(max_epochs=2).fit(LinearRegression(**OBJECTIVES[name]), Arrays(X, Y))


def test_too_many_matrices_are_refused():
    x = np.random.default_rng(0).normal(size=(9, 600))
    with pytest.raises(InputError, match="solver analytic"):
        descend(x, x, lasso=1)
