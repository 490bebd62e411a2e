"""Nothing that an earlier fit, load or failure leaves behind changes a later answer."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.linear_model import Ridge
from torch.utils.data import DataLoader, TensorDataset

from lit_linreg import (
    AnalyticSolution,
    Arrays,
    Boston,
    DivergedError,
    FitWarning,
    LinearRegression,
    Synthetic,
    Table,
)
from tests.support import close, fitted, houses, notes, predictions, trainer

RANDOM = np.random.default_rng(0)
X, NEW = RANDOM.normal(size=(2, 60, 2))
Y = X @ [1.0, 2.0] + RANDOM.normal(size=60)
falls_short = pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")


def loader(x, y, **options):
    return DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), **options)


def mse(model, data):
    return trainer().test(model, data, verbose=False)[0]["test/mse"]


@pytest.mark.parametrize("origin", ["a loader", "a state dict"])
def test_new_rows_are_scored_whole(origin):
    model = fitted(loader(X, Y, batch_size=60) if origin == "a loader" else Arrays(X, Y))
    if origin == "a state dict":
        state = model.state_dict()
        model = LinearRegression()
        model.load_state_dict(state)
    close(mse(model, Arrays(NEW, Y)), ((model(NEW).detach()[:, 0].numpy() - Y) ** 2).mean())


def test_a_state_dict_still_knows_its_held_out_rows():
    trained = fitted(Arrays(X, Y))
    model = LinearRegression()
    model.load_state_dict(trained.state_dict())
    close(mse(model, Arrays(X, Y)), trained.results.sgd.test.mse[0])


def test_a_trainer_forgets_its_earlier_data():
    run = trainer(AnalyticSolution())
    run.fit(LinearRegression(), Arrays(X, Y, test_fraction=0))
    run.fit(model := LinearRegression(), loader(X, -Y, batch_size=20, shuffle=True))
    close(model.results.sgd.weight[0], Ridge(0).fit(X, -Y).coef_, 1e-4)


def test_an_analytic_fit_leaves_the_trainers_limits():
    run = trainer(min_epochs=15, min_steps=3)
    run.fit(LinearRegression(solver="analytic"), Boston())
    assert (run.global_step, run.min_epochs, run.min_steps) == (0, 15, 3)


def test_a_table_fills_though_the_fit_dropped():
    frame = houses()[["area", "rooms", "price"]]
    model = fitted(Table(frame, "price", test_fraction=0))
    new = frame.head(3).assign(area=np.nan)
    expected = model(new[["area", "rooms"]].fillna(frame.area.mean())).detach()
    close(predictions(model, Table(new, missing="mean")), expected)
    assert np.isnan(predictions(model, Table(new))).all()


def test_divergence_leaves_nothing_behind():
    run = trainer(AnalyticSolution())
    run.fit(good := LinearRegression(), Boston())
    run.save_checkpoint("good.ckpt")
    run = trainer(AnalyticSolution())
    model = LinearRegression(lr=50.0)
    with pytest.raises(DivergedError):
        run.fit(model, Synthetic(rows=20_000, inputs=3, noise=1))
    assert model.results is None
    assert model.linear.weight.abs().max() < 1e3
    assert len(pickle.dumps(model)) < 50_000
    scores = run.test(model, Boston(), ckpt_path="good.ckpt", verbose=False)
    close(scores[0]["test/mse"], good.results.sgd.test.mse[0])


@pytest.mark.slow
@falls_short
def test_the_logged_gap_is_that_of_the_weights_that_are_kept():
    class Truth(Callback):
        def on_train_epoch_start(self, trainer, model):
            errors.append(float((model(x)[:, 0].detach() - torch.tensor(y)).square().mean()))

    x = np.sort(np.random.default_rng(1).normal(size=(400, 1)), 0)
    y = np.sin(9 * x[:, 0]) + x[:, 0] ** 3
    errors = []
    logger = CSVLogger(".")
    x = np.column_stack([x, np.arange(400) > 390])
    model = LinearRegression()
    run = trainer(AnalyticSolution(), Truth(), logger=logger, max_epochs=9)
    run.fit(model, loader(x, y, batch_size=8))
    gaps = pd.read_csv(Path(logger.log_dir) / "metrics.csv")["analytic/gap"].dropna()
    assert model.record.descent_state["halvings"] > 0
    close(gaps[:-1], (errors[1:] - model.results.analytic.train.mse) / y.var(), 1e-6, 1e-14)


@falls_short
def test_a_refit_on_other_rows_counts_its_own_epochs():
    model = LinearRegression(scaling="none", tolerance=0)
    for x, epochs, total in [(X, 9, 9), (NEW, 5, 5), (NEW, 2, 7)]:
        trainer(AnalyticSolution(), max_epochs=epochs).fit(model, Arrays(x, Y))
        assert model.results.sgd.epochs == total


def test_hyperparameters_live_once():
    model = fitted(Arrays(X, Y, test_fraction=0))
    model.hparams.ridge = 50.0
    model.hparams.bias = False
    trainer(AnalyticSolution()).fit(model, Arrays(X, Y, test_fraction=0))
    close(model.results.sgd.weight[0], Ridge(50, fit_intercept=False).fit(X, Y).coef_, 1e-4)
    assert model.linear.bias is None


@pytest.mark.parametrize(("source", "holder"), [("analytic", "sgd"), ("sgd", "analytic")])
def test_a_state_dict_replaces_another_model_whole(source, holder):
    given = fitted(Arrays(X, Y), solver=source)
    model = fitted(Arrays(NEW, Y), solver=holder)
    model.load_state_dict(given.state_dict())
    assert model(NEW).equal(given(NEW))
    assert (model.results, model.uncertainty) == (None, None)


@pytest.mark.parametrize("solver", ["sgd", "analytic"])
@pytest.mark.parametrize("own", [False, True])
def test_a_stock_trainer_leaves_a_whole_checkpoint(solver, own):
    callbacks = [AnalyticSolution(), ModelCheckpoint("kept", save_last=True)][: 1 + own]
    stock = Trainer(accelerator="cpu", callbacks=callbacks)
    stock.fit(model := LinearRegression(solver, lr=np.float64(0.3)), Synthetic(noise=1))
    files = list(Path().rglob("*.ckpt"))
    assert len(files) == 1 + own
    assert Path(stock.checkpoint_callback.best_model_path).is_file()
    for file in files:
        loaded = LinearRegression.load_from_checkpoint(file)
        pd.testing.assert_frame_equal(loaded.predict(X[:, 0], 0.9), model.predict(X[:, 0], 0.9))
    assert "solver" in next(Path().rglob("hparams.yaml")).read_text()


@pytest.mark.parametrize(
    ("callbacks", "limit", "named"),
    [
        ([], {"max_epochs": 2}, "--trainer.max_epochs"),
        ([], {"max_steps": 20}, "--trainer.max_steps"),
        ([], {"max_time": {"microseconds": 1}}, "--trainer.max_time"),
        ([EarlyStopping("train/loss", min_delta=1e9, patience=1)], {}, "EarlyStopping"),
    ],
)
def test_the_advice_names_what_stopped_the_run(callbacks, limit, named):
    model = LinearRegression()
    with pytest.warns(FitWarning, match=named):
        trainer(AnalyticSolution(), *callbacks, **limit).fit(model, Boston())
    assert ("max_epochs" in notes(model.results)["not_converged"]) == ("max_epochs" in limit)


def test_a_trainer_warns_of_rows_beyond_the_training_rows():
    model = fitted(Arrays(np.column_stack([X, np.full(60, 20)]), Y), solver="analytic")
    with pytest.warns(FitWarning, match="x2 was constant"):
        trainer().predict(model, Arrays([[0, 0, 900]], [0]))


def test_an_influential_row_of_a_loader_is_named_rightly_or_not_at_all():
    y = Y + 99 * (np.arange(60) == 40)
    weight = (np.arange(60) > 4).astype(float)
    rows = TensorDataset(*map(torch.tensor, (X, y, weight)))
    shuffled = fitted(DataLoader(rows, batch_size=7, shuffle=True), solver="analytic")
    assert shuffled.results.analytic.influential[0][0].row == 41
    sampled = fitted(DataLoader(rows, batch_size=7, sampler=range(9, 60)), solver="analytic")
    assert sampled.results.analytic.influential is None
