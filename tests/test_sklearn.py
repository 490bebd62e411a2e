"""`LitRegressor`, against scikit-learn's own checks and statsmodels."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from lit_linreg.sklearn import LitRegressor
from tests.support import close, houses

FRAME = houses()
X = FRAME[["area", "rooms"]]
Y = FRAME.price


# Some of the checks fit more features than rows.
@pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")
@parametrize_with_checks([LitRegressor(), LitRegressor(ridge=1.0), LitRegressor("sgd")])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("solver", "rtol"), [("analytic", 1e-10), ("sgd", 1e-6)])
def test_it_agrees_with_statsmodels_and_leaves_no_trace(solver, rtol, tmp_path, capfd):
    ours = LitRegressor(solver).fit(X, Y, sample_weight=FRAME.w)
    theirs = sm.WLS(Y, sm.add_constant(X), FRAME.w).fit()
    close([ours.intercept_, *ours.coef_], theirs.params, rtol)
    close([ours.intercept_se_, *ours.coef_se_], theirs.bse)
    assert list(ours.feature_names_in_) == ["area", "rooms"]
    close(pickle.loads(pickle.dumps(ours)).predict(X), theirs.fittedvalues, rtol)
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def test_clustered_errors():
    ours = LitRegressor(standard_errors="cluster").fit(X, Y, cluster=FRAME.street)
    theirs = sm.OLS(Y, sm.add_constant(X)).fit(
        cov_type="cluster", cov_kwds={"groups": FRAME.street}
    )
    close(ours.coef_se_, theirs.bse[1:], 1e-8)


def test_a_grid_search_over_a_pipeline_is_ridges():
    alphas = [0.01, 3.0, 100.0]
    targets = FRAME[["price", "w"]]
    searches = [
        GridSearchCV(make_pipeline(StandardScaler(), model), {name: alphas}).fit(X, targets)
        for model, name in [(LitRegressor(), "litregressor__ridge"), (Ridge(), "ridge__alpha")]
    ]
    close(*(search.cv_results_["mean_test_score"] for search in searches))
    assert searches[0].best_estimator_[-1].coef_.shape == (2, 2)


def test_doubtful_fits_warn():
    with pytest.warns(ConvergenceWarning):
        LitRegressor("sgd", max_epochs=1).fit(X, Y)
    with pytest.warns(UserWarning, match="more parameters"):
        LitRegressor().fit(np.eye(3, 5), [1, 2, 3])
