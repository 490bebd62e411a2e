"""Large arrays are read in place, with the results that a shuffled copy of them gives."""

import warnings

import numpy as np
import pytest
import torch

from lit_linreg import Arrays, FitWarning, InputError, LinearRegression, fit
from lit_linreg.data.base import Needs
from lit_linreg.engine.store import array_storage
from tests.support import close, fitted, trainer

ROWS = 301
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(ROWS, 3))
Y = X @ [1.0, 2.0, 3.0] + RANDOM.normal(size=ROWS)
GROUP = RANDOM.integers(40, size=ROWS)
WEIGHT = RANDOM.integers(4, size=ROWS) / 2


@pytest.fixture(autouse=True)
def every_array_is_large(monkeypatch):
    monkeypatch.setattr(array_storage, "MAX_SMALL_ENTRIES", 0)


def same_values(one, other):
    """Assert that two nested results differ only by rounding."""
    if isinstance(one, dict):
        assert one.keys() == other.keys()
        for key in one.keys() - {"ran_on", "digits"}:
            same_values(one[key], other[key])
    elif isinstance(one, list):
        for pair in zip(one, other, strict=True):
            same_values(*pair)
    else:
        assert one == (pytest.approx(other, rel=1e-8, abs=1e-10) if type(one) is float else other)


def score(model, data):
    return trainer().test(model, data, verbose=False)[0]


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (Y, {}),
        (Y, {"test_fraction": 0.2, "val_fraction": 0.1, "ridge": "auto"}),
        (Y, {"test_fraction": 0.2, "sample_weight": WEIGHT, "cluster": GROUP}),
        (Y, {"test_fraction": 0.2, "split": "group", "split_by": GROUP, "ridge": "auto"}),
        (Y, {"test_fraction": 0.2, "split": "time", "split_by": GROUP, "lasso": 1.0}),
        (X.argmax(1), {"test_fraction": 0.2, "split": "ordered", "classes": True}),
    ],
)
def test_the_results_are_those_of_a_store(y, options, monkeypatch):
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        in_place = fit(X, y, **options)
        monkeypatch.setattr(array_storage, "MAX_SMALL_ENTRIES", X.size)
        stored = fit(X, y, **options)
    same_values(in_place.results.to_dict(), stored.results.to_dict())
    same_values(in_place.trained_on, stored.trained_on)


@pytest.mark.parametrize("x", [X, np.asfortranarray(X), np.hstack([X, X])[:, :3]])
def test_no_row_is_copied(x):
    (block,) = Arrays(x, Y, test_fraction=0, batch_size=ROWS).prepare(Needs(streamed=True)).train
    assert np.shares_memory(block.x.numpy(), x)


@pytest.mark.parametrize(
    "x",
    [X[::-1], X.astype(">f8"), X.astype(np.float16), torch.from_numpy(X).bfloat16(), X > 0],
)
def test_any_layout_and_type(x):
    values = x.double() if isinstance(x, torch.Tensor) else x
    design = np.column_stack([values, np.ones(ROWS)])
    model = fitted(Arrays(x, Y, test_fraction=0), solver="analytic")
    close(model.weight[0], np.linalg.lstsq(design, Y)[0][:3])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_bad_value_is_refused_unless_its_row_has_no_weight(dtype, value):
    x = torch.tensor(X, dtype=dtype)
    x[7, 1] = value
    with pytest.raises(InputError, match=rf"x\[7, 1\] is {value}"):
        Arrays(x, Y).prepare(Needs(streamed=True))
    data = Arrays(x, Y, sample_weight=np.arange(ROWS) != 7, test_fraction=0)
    close(data.prepare(Needs(streamed=True)).moments.x_mean, x.double()[x[:, 1] > -9].mean(0))


def test_sorted_rows_lose_no_digits():
    x = np.sort(np.random.default_rng(1).normal(size=(150_000, 1)), axis=0)
    y = x + np.cos(np.arange(len(x)))[:, None]
    in_place = Arrays(x, y).prepare(Needs(streamed=True)).moments
    assert in_place.cancellation < 1.01  # The first block's mean as a shift would cancel far more.


def test_sgd_afterwards_gets_a_shuffled_store():
    order = Y.argsort()
    data = Arrays(X[order], Y[order])
    fitted(data, solver="analytic")
    assert torch.equal(fitted(data).weight, fitted(Arrays(X[order], Y[order])).weight)


def test_changed_arrays_are_not_scored_as_the_old_ones_and_are_fitted_afresh():
    x = X.copy()
    data = Arrays(x, Y)
    model = fitted(data, solver="analytic")
    scores = score(model, data)
    close(scores["test/mse"], model.results.analytic.test.mse[0])
    x *= 2
    with pytest.raises(InputError, match="changed since the fit"):
        score(model, data)
    close(score(model, Arrays(X, Y))["test/mse"], scores["test/mse"])
    close(fitted(data, solver="analytic").weight, model.weight / 2)


def test_a_step_cannot_write_to_the_users_array():
    class Overwrites(LinearRegression):
        def test_step(self, batch, *args):
            batch.x.zero_()
            return super().test_step(batch, *args)

    x = X.copy()
    data = Arrays(x, Y, split="ordered")
    model = Overwrites(solver="analytic")
    trainer().fit(model, data)
    score(model, data)
    assert np.array_equal(x, X)
