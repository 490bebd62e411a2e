"""The model works with a user's own Trainer, loggers, callbacks and loaders, as Lightning's do."""

import copy
import pickle
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from lightning import LightningDataModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

from lit_linreg import (
    AnalyticSolution,
    Arrays,
    Boston,
    FitWarning,
    InputError,
    LinearRegression,
    Synthetic,
    Table,
)
from lit_linreg.callbacks import Report
from tests.support import close, design, finish, fitted, houses, start, trainer, with_bias


@pytest.mark.slow
def test_a_stock_trainer_and_its_checkpoint():
    stock = Trainer(accelerator="cpu", callbacks=[AnalyticSolution()])
    model = LinearRegression()
    data = Boston()
    stock.fit(model, data)
    assert model.results.converged
    scores = stock.test(model, data, verbose=False)[0]
    close(scores["test/mse"], model.results.sgd.test.mse[0], 1e-13)
    loaded = LinearRegression.load_from_checkpoint(stock.checkpoint_callback.best_model_path)
    assert loaded(torch.ones(2, 13)).equal(model(torch.ones(2, 13)))
    assert trainer().test(loaded, Boston(), verbose=False)[0] == scores


def test_new_data_is_scored_whole():
    x = np.random.default_rng(0).normal(size=(40, 2))
    model = fitted(Arrays(x[:30], x[:30, 0] ** 3), solver="analytic")
    scores = trainer().test(model, Arrays(x[30:], x[30:, 0] ** 3), verbose=False)[0]
    close(scores["test/mae"], abs(model(x[30:]).detach()[:, 0].numpy() - x[30:, 0] ** 3).mean())
    with pytest.warns(FitWarning, match="may include training rows"):
        trainer().test(model, Arrays(x[:30], x[:30, 0] ** 3, seed=1), verbose=False)


@pytest.mark.slow
def test_other_loggers_get_the_scalars_and_report_writes_the_files():
    logger = CSVLogger(".")
    trainer(AnalyticSolution(), Report(), logger=logger).fit(LinearRegression(), Boston())
    logged = pd.read_csv(Path(logger.log_dir) / "metrics.csv")
    close(logged["analytic/loss"].dropna(), 22.7783795218)
    assert logged["test/mse"].count() == 1
    assert (Path(logger.log_dir) / "results.json").exists()


@pytest.mark.parametrize("monitor", ["val/loss", "train/loss"])
def test_early_stopping(monitor):
    model = LinearRegression(tolerance=0)
    stop = EarlyStopping(monitor, min_delta=1e-9, patience=8)
    trainer(stop, AnalyticSolution()).fit(model, Boston(val_fraction=0.1))
    assert 8 < model.results.sgd.epochs < 30


def test_fast_dev_run():
    run = trainer(AnalyticSolution(), fast_dev_run=True)
    model = LinearRegression()
    run.fit(model, Boston(val_fraction=0.1))
    assert (run.global_step, model.results.converged) == (1, False)


@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {"shuffle": False}, {"shuffle": True, "drop_last": True}]
)
def test_someone_elses_loader(options):
    frame = houses(203).sort_values("price")
    x = torch.tensor(design(frame)[:, 1:]).float()
    y = torch.tensor(frame.price.to_numpy()).float()

    class Theirs(LightningDataModule):
        def train_dataloader(self):
            return DataLoader(TensorDataset(x, y), batch_size=32, **options)

        def val_dataloader(self):
            return DataLoader(TensorDataset(x[:9], y[:9]), batch_size=4)

    torch.manual_seed(0)
    results = fitted(Theirs()).results
    best = np.linalg.lstsq(np.insert(x.double().numpy(), 0, 1, 1), y.double(), rcond=1e-15)[0]
    close(with_bias(results.analytic), best, 1e-8)
    assert results.converged
    assert (results.rows["train"], results.rows["val"]) == (203, 9)
    assert fitted(Theirs().train_dataloader()).results.converged


def test_a_faulty_pipeline_is_caught():
    class Faulty(LinearRegression):
        def on_before_optimizer_step(self, optimizer):
            self.linear.weight.grad[0, 0] = 0

    with pytest.warns(FitWarning, match="not converged"):
        trainer(AnalyticSolution(), max_epochs=20).fit(Faulty(), Boston())


@pytest.mark.slow
def test_rows_that_change_between_passes_are_suspected():
    random = np.random.default_rng(0)
    x = torch.from_numpy(random.normal(size=(64, 2)))

    def noisy(rows):
        batch = torch.stack(rows)
        return batch, batch.sum(1) + torch.from_numpy(random.normal(size=len(rows)))

    results = fitted(DataLoader(x, batch_size=16, collate_fn=noisy)).results
    assert "same rows on every pass" in results.notes[-1].message


def test_a_batch_of_another_form_is_refused():
    with pytest.raises(InputError, match=r"\(x, y\)"):
        fitted(DataLoader([{"x": 1.0, "y": 2.0}]))


def test_results_as_a_frame_and_as_text():
    results = fitted(Table(houses(), "price,w", "area,district")).results
    frame = results.to_frame().set_index(["target", "term"])
    assert len(frame) == 8
    assert frame.analytic["w", "district[South]"] == results.analytic.weight[1, 1]
    assert "district[South]" in str(results)


@pytest.mark.slow
def test_a_fitted_model_pickles_without_its_data():
    x = np.random.default_rng(0).normal(size=(50_000, 9))
    model = fitted(Arrays(x, x.sum(1)))
    assert len(pickle.dumps(model)) < x.nbytes / 5
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert twin(x[:3]).equal(model(x[:3]))


@pytest.mark.parametrize("bias", [True, False])
def test_to_linear(bias):
    model = fitted(Boston(), bias=bias)
    x = torch.rand(5, 13, dtype=torch.float64)
    layer = model.to_linear()
    assert type(layer) is torch.nn.Linear
    assert (layer.bias is not None) == bias
    close(layer(x).detach(), model(x).detach(), 1e-12)


@pytest.mark.slow
def test_onnx_runs_at_any_batch_size():
    model = fitted(Synthetic(rows=40, inputs=3, outputs=2, noise=1))
    model.to_onnx("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    for rows in (1, 2, 57):
        x = np.random.default_rng(0).normal(size=(rows, 3))
        close(session.run(None, {"x": x})[0], model(x).detach(), 1e-12)


@pytest.mark.slow
def test_importing_changes_no_global_state():
    Path("check.py").write_text(
        """
import gc, logging, os, signal, sys, warnings
import lit_linreg
assert "torch" not in sys.modules
lit_linreg.solve([0, 1, 2], [1, 3, 5])
assert "lightning" not in sys.modules
import lightning, matplotlib, numpy, pandas, pyarrow.parquet, scipy.special, sklearn.base, torch
import torch.utils.tensorboard  # It imports any boto3, which adds a warning filter.

def state():
    return (
        torch.get_default_dtype(), torch.get_num_threads(), torch.get_rng_state().tolist(),
        dict(os.environ), list(warnings.filters), logging.root.manager.disable, gc.isenabled(),
        logging.getLogger("lightning.pytorch").level, dict(dict.items(matplotlib.rcParams)),
        numpy.geterr(), signal.getsignal(signal.SIGTERM),
    )

before = state()
from lit_linreg import *
import lit_linreg.cli.check, lit_linreg.cli.evaluate, lit_linreg.cli.fit, lit_linreg.cli.predict
import lit_linreg.engine.report.plots.figures, lit_linreg.sklearn
print([(a, b) for a, b in zip(before, state()) if a != b])
"""
    )
    assert finish(start("check.py", [sys.executable], fresh=True)).out == "[]\n"


def test_a_frame_as_an_array_keeps_its_names_and_their_order():
    frame = houses()
    x = frame[["area", "rooms"]]
    model = fitted(Arrays(x, frame.price))
    assert model.results.terms == ["area", "rooms"]
    assert model(x).equal(model(x.to_numpy()))
    with pytest.raises(InputError, match="area, rooms, in that order"):
        model(x.iloc[:, ::-1])
    with pytest.raises(InputError, match="area, rooms, in that order"):
        trainer().predict(model, Arrays(x.iloc[:, ::-1], frame.price))
