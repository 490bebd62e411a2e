"""A large frame of numbers is fitted from its own memory, with the results that a store gives."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from lightning import Trainer

import lit_linreg
from lit_linreg import AnalyticSolution, LinearRegression, Table
from lit_linreg.data.base import Needs
from lit_linreg.engine.store import table_storage
from lit_linreg.engine.store.storage import Store, Stream
from lit_linreg.engine.tables.readers import chunk

pytestmark = pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")

ROWS = 9000
FEATURES = ["time", "a", "b", "c"]


def make_frame(rows=ROWS):
    """Return rows that are sorted by a column far from zero, with uneven and heavy-tailed noise."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.standard_normal((rows, 4)), columns=FEATURES)
    frame["time"] = 1e6 + np.arange(rows) / rows
    noise = random.standard_t(3, rows) * np.exp(frame["a"] / 2)
    return frame.assign(y=frame[FEATURES] @ [3, 1, -2, 0.5] + noise, w=random.uniform(1, 2, rows))


@pytest.fixture
def frames_are_large(monkeypatch):
    monkeypatch.setattr(table_storage, "MAX_SMALL_ENTRIES", 0)
    monkeypatch.setattr(chunk, "CHUNK_CELLS", 2**14)


def least_squares(frame):
    x = frame[FEATURES] - frame[FEATURES].mean()
    return np.linalg.lstsq(x, frame["y"] - frame["y"].mean())[0]


def fit_with_trainer(table):
    model = LinearRegression(solver="analytic")
    trainer = Trainer(
        accelerator="cpu", callbacks=[AnalyticSolution()], logger=False, enable_checkpointing=False
    )
    trainer.fit(model, table)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sample_weight": "w", "standard_errors": "hc3"},
        {"split": "time", "split_by": "w", "val_fraction": 0.1},
        {"ridge": "auto", "missing": "mean"},
        {"where": "a > -1", "loss": "huber"},
    ],
    ids=lambda options: ",".join(options),
)
@pytest.mark.parametrize("has_gap", [False, True])
def test_a_streamed_frame_gives_the_results_of_a_store(options, has_gap, request):
    frame = make_frame()
    if has_gap:
        frame.loc[ROWS - 5, "b"] = np.nan
    options = {"features": FEATURES, "test_fraction": 0.2, **options}
    stored = lit_linreg.fit(frame, "y", **options).results
    request.getfixturevalue("frames_are_large")
    streamed = lit_linreg.fit(frame, "y", **options).results

    assert streamed.rows == stored.rows
    assert streamed.notes == stored.notes
    assert streamed.analytic.method == stored.analytic.method
    np.testing.assert_allclose(streamed.analytic.weight, stored.analytic.weight, rtol=1e-8)
    np.testing.assert_allclose(streamed.analytic.test.mae, stored.analytic.test.mae, rtol=1e-8)
    if stored.analytic.weight_se is not None:
        np.testing.assert_allclose(
            streamed.analytic.weight_se, stored.analytic.weight_se, rtol=1e-8
        )
    if stored.analytic.influential is not None:
        rows = [[each.row for each in fit.analytic.influential[0]] for fit in (streamed, stored)]
        assert rows[0] == rows[1]


@pytest.mark.parametrize("weight", [None, "w"])
def test_sorted_rows_lose_no_digits_to_the_shift_of_the_gram_matrix(weight, monkeypatch):
    monkeypatch.setattr(table_storage, "MAX_SMALL_ENTRIES", 0)
    frame = make_frame(600_000)
    table = Table(frame, "y", features=FEATURES, sample_weight=weight)
    data = table.prepare(Needs(streamed=True))
    assert data.is_streamed
    assert data.moments.gram_condition is not None
    assert data.moments.cancellation < 1.1  # A shift by the first rows would give 2.


@pytest.mark.usefixtures("frames_are_large")
def test_only_plain_numbers_for_the_analytic_solver_are_streamed():
    frame = make_frame(200)
    assert isinstance(Table(frame, "y").load(streamed=True), Stream)
    assert isinstance(Table(frame, "y").load(streamed=False), Store)
    assert isinstance(Table(frame.assign(kind=["p", "q"] * 100), "y").load(streamed=True), Store)
    assert isinstance(Table(frame, formula="y ~ a * b").load(streamed=True), Store)
    assert isinstance(Table(frame, "y", folds=3).load(streamed=True), Store)
    assert isinstance(Table(frame[:8], "y").load(streamed=True), Store)


def test_a_large_frame_is_not_copied():
    values = np.random.default_rng(0).standard_normal((100_000, 40))
    frame = pd.DataFrame({f"x{index}": column for index, column in enumerate(values.T)})
    tracemalloc.start()
    try:
        data = Table(frame, "x0").prepare(Needs(streamed=True))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert data.train_gram.rows == 80_000
    assert peak < values.nbytes / 2


@pytest.mark.usefixtures("frames_are_large")
def test_a_second_fit_sees_what_was_written_to_the_frame():
    frame = make_frame().drop(columns="w")
    table = Table(frame, "y", test_fraction=0)
    first = fit_with_trainer(table).results.analytic.weight[0]
    np.testing.assert_allclose(first, least_squares(frame), rtol=1e-8)

    frame.loc[: ROWS // 2, "y"] += 5 * frame["c"]
    second = fit_with_trainer(table).results.analytic.weight[0]
    np.testing.assert_allclose(second, least_squares(frame), rtol=1e-8)
    assert second[3] > first[3] + 2
