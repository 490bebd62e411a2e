"""Ridge regression and the search for its alpha, against scikit-learn and the definitions."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from lit_linreg import Arrays, FitWarning, Table, solve
from tests.support import analytic, close, fitted, houses


def noisy(rows=60, width=15):
    random = np.random.default_rng(0)
    x = random.normal(1, 1, (rows, width)) * random.uniform(0.5, 3, width)
    return x, x @ random.normal(size=(width, 2)) + random.normal(size=(rows, 2)) * [2, 12]


@pytest.mark.parametrize("batch_size", [7, "auto", 1000])
@pytest.mark.parametrize("shape", [(60, 15), (20, 45)])
@pytest.mark.parametrize("ridge", [25.0, "auto"])
def test_sgd_reaches_scikit_learns_ridge(ridge, shape, batch_size):
    x, y = noisy(*shape)
    results = fitted(Arrays(x, y, test_fraction=0, batch_size=batch_size), ridge=ridge).results
    theirs = Ridge(results.ridge, solver="svd").fit(x, y)
    close(results.analytic.weight, theirs.coef_, 1e-8)
    assert results.converged
    close(x @ results.sgd.weight.T + results.sgd.bias, theirs.predict(x), 0, 1e-4 * y.std())


def test_auto_minimises_generalised_cross_validation():
    x, y = noisy()
    centred = x - x.mean(0)

    def score(alpha, target):
        hat = (
            centred @ np.linalg.solve(centred.T @ centred + alpha * np.eye(15), centred.T) + 1 / 60
        )
        return ((target - hat @ target) ** 2).mean() / (1 - np.trace(hat) / 60) ** 2

    alphas = solve(x, y, ridge="auto").ridge.tolist()
    assert alphas[0] < alphas[1]
    grid = 10 ** (np.arange(-30, 60) / 10)
    close(alphas, [min(grid, key=lambda alpha, t=t: score(alpha, t)) for t in y.T])


def test_auto_uses_the_validation_rows_and_never_the_test_rows():
    x, y = noisy(100)
    split = {"test_fraction": 0.2, "val_fraction": 0.3, "split": "ordered"}
    chosen = analytic(Arrays(x, y[:, 0], **split), ridge="auto").ridge

    def score(alpha):
        return -Ridge(alpha).fit(x[:50], y[:50, 0]).score(x[50:80], y[50:80, 0])

    close(chosen, min(10 ** (np.arange(-20, 60) / 10), key=score))
    y[80:] = 1e6
    assert analytic(Arrays(x, y[:, 0], **split), ridge="auto").ridge == chosen


def test_the_edge_of_the_grid_warns():
    x, _ = noisy()
    with pytest.warns(FitWarning, match="best ridge alpha .* that was tried"):
        solve(x, x[:, 0], ridge="auto")


def test_ridge_drops_no_term_and_no_level():
    frame = houses().assign(twice=lambda f: 2 * f.area)
    results = analytic(Table(frame, "price", "area,twice,district"), ridge=1.0)
    assert results.terms[2:] == ["district[North]", "district[South]", "district[Öst End]"]
    assert not results.aliased
    close(results.analytic.weight[0, 1], 2 * results.analytic.weight[0, 0], 1e-7)


@pytest.mark.parametrize("val_fraction", [0, 0.3])
@pytest.mark.parametrize("shape", [(300, 40), (30, 40)])
@pytest.mark.parametrize("unit", [1e6, 1e9, 1e30])
def test_a_huge_column_does_not_hide_the_others(unit, shape, val_fraction):
    """In seconds the time stamp is already too large to feel the penalty, so its unit is moot."""
    x, y = noisy(*shape)
    seconds = 1.7e9 + np.random.default_rng(1).uniform(0, 3e7, len(x))
    x[:, 7] = x[:, 3]

    def auto(stamp):
        data = Arrays(np.insert(x, 5, stamp, 1), y[:, 0], val_fraction=val_fraction)
        return analytic(data, ridge="auto")

    huge = auto(unit * seconds)
    plain = auto(seconds)
    assert huge.ridge == plain.ridge < 1e3
    close(huge.analytic.test.mse, plain.analytic.test.mse, 1e-6)


def test_a_huge_column_twice():
    x, y = noisy(300)
    nanoseconds = 1.7e18 + np.random.default_rng(1).uniform(0, 3e16, len(x))
    once = solve(np.column_stack([x, nanoseconds]), y, ridge="auto")
    with pytest.warns(FitWarning, match="nearly collinear"):  # the penalty cannot part the two
        twice = solve(np.column_stack([nanoseconds, x, nanoseconds]), y, ridge="auto")
    close(twice.ridge, once.ridge, 0.3)
    close(twice.weight[:, 1:-1], once.weight[:, :-1], 0, 0.1)


def test_an_svd_that_fails_to_converge_is_tried_another_way(monkeypatch):
    random = np.random.default_rng(0)
    x = random.normal(size=(40, 6))
    y = x[:, 0] + random.normal(size=40)
    expected = solve(x, y, ridge="auto", bias=False)
    svd = torch.linalg.svd

    def fail_once(*_, **__):
        monkeypatch.setattr(torch.linalg, "svd", svd)
        raise torch.linalg.LinAlgError

    monkeypatch.setattr(torch.linalg, "svd", fail_once)
    close(solve(x, y, ridge="auto", bias=False).weight, expected.weight)
    assert torch.linalg.svd is svd
