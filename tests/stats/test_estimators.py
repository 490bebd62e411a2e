"""Sandwich errors for Huber and quantile fits, by how often their intervals hold the truth."""

import numpy as np
import pytest
import torch
from scipy import stats

from lit_linreg.sklearn import LitRegressor

DRAWS = 300  # so a coverage has a standard deviation of 1.3%


def table(design, random):
    """Return x, a column of noise for each draw, and the keywords that `fit` needs."""
    rows = 600
    x = np.column_stack([random.uniform(0, 2, rows), random.random(rows) < 0.3])
    noise = random.normal(size=(rows, DRAWS))
    if design == "uneven":
        return x, noise * (0.5 + x[:, :1]), {}
    if design == "weighted":
        return x, noise, {"sample_weight": random.uniform(0.2, 3, rows)}
    if design == "clustered":
        cluster = np.arange(rows) // 6
        shared = random.normal(size=(rows, DRAWS))[cluster]
        return x[cluster], (noise + shared) / 2**0.5, {"cluster": cluster}
    return x, random.standard_t(2, (rows, DRAWS)), {}


@pytest.mark.slow
@pytest.mark.parametrize("design", ["heavy tails", "uneven", "weighted", "clustered"])
@pytest.mark.parametrize(("loss", "level"), [("huber", 0.5), ("quantile", 0.9)])
def test_coverage(loss, level, design):
    x, noise, keywords = table(design, np.random.default_rng(0))
    kind = "cluster" if design == "clustered" else "hc1"
    model = LitRegressor(loss=loss, quantile=level, standard_errors=kind)
    with torch.inference_mode():  # This makes the many small operations quicker.
        model.fit(x, (x @ [2, 3] + 1)[:, None] + noise, **keywords)
    shift = stats.t(2).ppf(level) if design == "heavy tails" else stats.norm.ppf(level)
    truth = [1 + shift / 2, 2 + shift, 3] if design == "uneven" else [1 + shift, 2, 3]
    found = np.column_stack([model.intercept_, model.coef_])
    errors = np.column_stack([model.intercept_se_, model.coef_se_])
    coverage = (abs(found - truth) < 1.96 * errors).mean(0)
    assert (abs(coverage - 0.95) < 0.045).all()


@pytest.mark.slow
def test_hubers_intercept_allows_for_its_fitted_scale_under_lopsided_noise():
    random = np.random.default_rng(0)
    model = LitRegressor(loss="huber").fit(
        random.normal(size=(500, 1)), random.lognormal(size=(500, 400))
    )
    assert np.median(model.intercept_se_) / model.intercept_.std() == pytest.approx(1, abs=0.07)


def test_there_are_none_where_most_rows_lie_on_the_fit():
    x = np.arange(100.0)[:, None]
    y = np.arange(100) % 10 == 0
    for loss in ("huber", "quantile"):
        assert np.isnan(LitRegressor(loss=loss).fit(x, y).coef_se_).all()
