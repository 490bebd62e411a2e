"""Cross-validation, against a plain loop over scikit-learn's folds."""

from functools import partial
from itertools import pairwise
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model, metrics
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_linreg import Arrays, InputError, Table, fit
from lit_linreg.engine.linalg import moments
from lit_linreg.engine.tables.split import Split, shuffled
from lit_linreg.engine.tables.split_by import partition_arrays
from tests.support import analytic, close, finish, houses, notes, saved, start

RANDOM = np.random.default_rng(0)
ROWS = 203
X = RANDOM.normal(size=(ROWS, 4)) * [1, 5, 0.2, 1] + [0, 100, 0, 3]
Y = X @ RANDOM.normal(size=(4, 2)) + RANDOM.normal(size=(ROWS, 2))
WEIGHT = RANDOM.uniform(0.5, 2, ROWS)
KEYS = {"group": RANDOM.integers(0, 23, ROWS), "time": RANDOM.permutation(ROWS)}


@pytest.fixture(params=[0, 10**9], ids=["Gram", "QR"])
def either_method(request, monkeypatch):
    monkeypatch.setattr(moments, "SMALL_ENTRIES", request.param)


def their_folds(split, count=5, rows=None):
    rows = np.arange(ROWS) if rows is None else rows
    if split == "group":
        # Older versions of scikit-learn leave the order of equally large groups to the CPU.
        with mock.patch.object(np, "argsort", partial(np.argsort, kind="stable")):
            folds = list(GroupKFold(count).split(rows, groups=KEYS["group"][rows]))
    elif split == "time":
        rows = rows[np.argsort(KEYS["time"][rows])]
        folds = TimeSeriesSplit(count).split(rows)
    else:
        if split == "random":
            rows = rows[np.argsort(shuffled(rows, ROWS, seed=0))]
        folds = KFold(count).split(rows)
    return [(rows[train], rows[held]) for train, held in folds]


def scores(y, predicted, weight):
    options = {"sample_weight": weight, "multioutput": "raw_values"}
    measures = (metrics.mean_squared_error, metrics.mean_absolute_error, metrics.r2_score)
    return [measure(y, predicted, **options) for measure in measures]


def check(cv, model, folds, x=X, y=Y, weight=None, rtol=1e-9):
    every = []
    for fold, (train, held) in zip(cv.per_fold, folds, strict=True):
        options = {} if weight is None else {"sample_weight": weight[train]}
        every.append(model.fit(x[train], y[train], **options).predict(x[held]))
        assert fold.rows == len(held)
        own = None if weight is None else weight[held]
        close([fold.mse, fold.mae, fold.r2], scores(y[held], every[-1], own), rtol)
    held = np.concatenate([held for _, held in folds])
    own = None if weight is None else weight[held]
    close([cv.mse, cv.mae, cv.r2], scores(y[held], np.concatenate(every), own), rtol)


def arrays(split="ordered", x=X, y=Y, **options):
    options = {"test_fraction": 0, "folds": 5} | options
    return Arrays(x, y, split=split, split_by=KEYS.get(split), **options)


@pytest.mark.parametrize("split", ["random", "ordered", "group", "time"])
def test_each_kind_of_split(split, either_method):
    cv = analytic(arrays(split, sample_weight=WEIGHT)).cv
    assert (cv.folds, cv.optimistic) == (5, False)
    check(cv, linear_model.LinearRegression(), their_folds(split), weight=WEIGHT)


@pytest.mark.parametrize("split", ["random", "ordered", "group", "time"])
def test_folds_lie_inside_the_training_rows_and_leave_the_fit_alone(split, either_method):
    data = arrays(split, test_fraction=0.2, val_fraction=0.1, folds=3)
    results = analytic(data)
    plain = analytic(arrays(split, test_fraction=0.2, val_fraction=0.1, folds=0))
    assert plain.cv is None
    close(results.to_frame().iloc[:, 3:6], plain.to_frame().iloc[:, 3:6], 1e-11)
    train = np.sort(np.concatenate([block.row for block in data.prepare().train]))
    check(results.cv, linear_model.LinearRegression(), their_folds(split, 3, train))


@pytest.mark.parametrize(
    ("options", "model", "rtol"),
    [
        ({"ridge": 30}, linear_model.Ridge(30), 1e-9),
        ({"bias": False}, linear_model.LinearRegression(fit_intercept=False), 1e-9),
        (
            {"ridge": 30, "standardize_penalty": True},
            make_pipeline(StandardScaler(), linear_model.Ridge(30)),
            1e-9,
        ),
        ({"lasso": 0.1}, make_pipeline(StandardScaler(), linear_model.Lasso(0.1, tol=1e-14)), 1e-9),
        (
            {"loss": "quantile", "quantile": 0.7},
            linear_model.QuantileRegressor(quantile=0.7, alpha=0),
            1e-6,
        ),
    ],
    ids=["ridge", "no bias", "standardised", "lasso", "quantile"],
)
def test_each_objective(options, model, rtol, either_method):
    cv = analytic(arrays(y=Y[:, 0]), **options).cv
    check(cv, model, their_folds("ordered"), y=Y[:, 0], rtol=rtol)


def test_leave_one_out_is_press():
    design = np.column_stack([np.ones(30), X[:30]])
    hat = design @ np.linalg.pinv(design)
    deleted = (Y[:30] - hat @ Y[:30]) / (1 - hat.diagonal()[:, None])
    close(analytic(arrays("random", X[:30], Y[:30], folds=30)).cv.mse, (deleted**2).mean(0), 1e-9)


def test_a_term_that_one_fold_alone_has(either_method):
    x = np.column_stack([X, 0.1 * (np.arange(ROWS) < 7)])
    results = analytic(arrays(x=x))
    check(results.cv, linear_model.LinearRegression(), their_folds("ordered"), x)
    assert "x4" in notes(results)["absent_from_folds"]


def test_an_offset_or_an_outlier_costs_the_other_rows_no_digits(either_method):
    x = np.round(X * 1024)
    close(analytic(arrays(x=x + 1e12)).cv.mse, analytic(arrays(x=x)).cv.mse, 1e-6)
    x[0, 0] = 1e13
    first = analytic(arrays(x=x)).cv.per_fold[0]
    train, held = their_folds("ordered")[0]
    predicted = linear_model.LinearRegression().fit(x[train], Y[train]).predict(x[held])
    close(first.mse, scores(Y[held], predicted, None)[0], 1e-9)


def test_equal_times_stay_in_one_fold():
    times = KEYS["time"] // 10
    cv = analytic(Arrays(X, Y, test_fraction=0, split="time", split_by=times, folds=4)).cv
    edges = [4, 8, 12, 16, 99]  # TimeSeriesSplit cuts before rows 43, 83, 123 and 163
    folds = [
        (np.flatnonzero(times < start), np.flatnonzero((times >= start) & (times < stop)))
        for start, stop in pairwise(edges)
    ]
    check(cv, linear_model.LinearRegression(), folds)


@pytest.mark.parametrize(
    "sizes",
    [[6, 8, 10, 14, 20, 30, 45, 70], [70, 45, 30, 20, 14, 10, 8, 6], [6, 6, 6, 161, 6, 6, 6, 6]],
)
def test_years_of_unequal_size_get_a_fold_each(sizes):
    years = np.repeat(np.arange(8), sizes)[KEYS["time"]]
    cv = analytic(Arrays(X, Y, test_fraction=0, split="time", split_by=years, folds=7)).cv
    folds = [(np.flatnonzero(years < year), np.flatnonzero(years == year)) for year in range(1, 8)]
    check(cv, linear_model.LinearRegression(), folds)
    with pytest.raises(
        InputError, match=r"needs 9 different times.* has only 8. Use --data.folds 7"
    ):
        analytic(Arrays(X, Y, test_fraction=0, split="time", split_by=years, folds=8))


@given(st.lists(st.integers(1, 30), min_size=3, max_size=12), st.data())
def test_time_folds_need_only_enough_times(sizes, data):
    times = np.repeat(np.arange(len(sizes), dtype=float), sizes)
    folds = data.draw(st.integers(2, len(sizes) - 1))
    partition = partition_arrays(Split(0, 0, "time", seed=0, folds=folds), len(times), times)
    parts = partition.part_of(np.arange(len(times)))
    assert list(parts[np.diff(parts, prepend=-1) != 0]) == list(range(folds + 1))
    assert not np.diff(parts)[np.diff(times) == 0].any()
    theirs = [times[held[0]] for _, held in TimeSeriesSplit(folds).split(times)]
    if len({0, *theirs}) == folds + 1:
        assert list(times[1:][np.diff(parts) > 0]) == theirs


@pytest.mark.parametrize("split", ["ordered", "time"])
def test_ridge_auto_chooses_by_the_folds(split, either_method):
    x = np.column_stack([X, np.random.default_rng(1).normal(size=(ROWS, 25))])
    results = analytic(arrays(split, x, Y[:, 0]), ridge="auto")
    (alpha,) = results.ridge
    check(results.cv, linear_model.Ridge(alpha), their_folds(split), x, Y[:, 0])
    for other in (alpha / 10**0.1, alpha * 10**0.1):
        assert analytic(arrays(split, x, Y[:, 0]), ridge=other).cv.mse > results.cv.mse
    assert results.cv.optimistic
    assert "optimistic" in str(results)


@pytest.mark.slow
def test_the_run_shows_and_stores_them(lit):
    out = lit("fit --data Boston --data.folds 4 --model.solver analytic --run_dir run").prose
    cv = saved()["cv"]
    assert [fold["rows"] for fold in cv["per_fold"]] == [101] * 4
    close(cv["mse"], np.mean([fold["mse"] for fold in cv["per_fold"]], axis=0))
    assert f"cv analytic {cv['mse'][0]:.6g}" in out
    assert "4 folds of consecutive rows. RMSE by fold: " in out
    log = EventAccumulator("run").Reload()
    close(log.Scalars("cv/mse")[0].value, cv["mse"][0], 1e-6)
    close(
        [each.value for each in log.Scalars("cv_folds/rmse")],
        [f["rmse"][0] for f in cv["per_fold"]],
        1e-6,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--data.split group --data.split_by street --model.solver analytic --model.ridge auto",
        "--data.split time --data.split_by sold",
    ],
)
def test_three_ranks_beyond_memory(flags, lit):
    houses(1001).to_parquet("t.parquet", row_group_size=150)
    line = f"fit --data.path t.parquet --data.target price --data.folds 4 {flags}"
    lit(f"{line} --run_dir one")
    large = "--data.memory_mb 0.01 --data.cache_dir kept"
    finish(start(f"{line} {large} --run_dir three --trainer.devices 3 --trainer.accelerator cpu"))
    one = saved("one")
    three = saved("three")
    assert one["rows"] == three["rows"]
    close(three["ridge"], one["ridge"])
    for name in ("mse", "mae", "r2"):
        close(*(pd.DataFrame(run["cv"]["per_fold"])[name].tolist() for run in (three, one)), 1e-9)
        close(three["analytic"]["test"][name], one["analytic"]["test"][name], 1e-9)


def test_a_table_is_as_its_arrays():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=Y[:, 0], g=KEYS["group"])
    cv = analytic(Table(frame, "y", test_fraction=0, split="group", split_by="g", folds=5)).cv
    check(cv, linear_model.LinearRegression(), their_folds("group"), y=Y[:, 0])


def test_on_a_gpu(gpu, either_method):
    options = {"folds": 5, "split": "group", "split_by": KEYS["group"], "sample_weight": WEIGHT}
    cv = fit(X, Y, accelerator="cuda", **options).results.cv
    check(cv, linear_model.LinearRegression(), their_folds("group"), weight=WEIGHT)
