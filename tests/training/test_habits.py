"""Compiling, converting, several loaders, a stock checkpoint, and a loss of another size."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from scipy import optimize
from torch.utils.data import DataLoader, TensorDataset

from lit_linreg import AnalyticSolution, DivergedError, InputError, LinearRegression, Table
from tests.support import ROOT, close, fitted, houses, notes, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")
X = torch.linspace(0, 1, 20, dtype=torch.float64)[:, None]
LOADER = DataLoader(TensorDataset(X, 2 * X + 1), batch_size=20)


def prices():
    return Table(ROOT / "data" / "houses.csv", target="price", drop="id")


def train(model):
    trainer(AnalyticSolution()).fit(model, prices())
    return model.results


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # torch's compiler warns of its own code.
def test_a_compiled_model_converges_as_the_model_does():
    plain = train(LinearRegression())
    compiled = train(torch.compile(LinearRegression(), backend="eager"))
    assert compiled.converged
    assert compiled.sgd.epochs == plain.sgd.epochs
    close(compiled.sgd.weight, plain.sgd.weight)


@pytest.mark.slow
def test_the_manuals_own_loss_reaches_its_minimum_on_prices():
    manual = (ROOT / "docs/guides/lightning.md").read_text("utf-8")
    names = {"torch": torch, "LinearRegression": LinearRegression}
    exec(re.search(r"```python\n(from math.*?)```", manual, re.DOTALL)[1], names)
    model = names["LogCosh"]()
    frame = pd.read_csv(ROOT / "data" / "houses.csv").dropna()
    frame.loc[::20, "price"] *= 2
    trainer().fit(model, Table(frame, target="price", features="area", test_fraction=0))
    design = np.column_stack([np.ones(len(frame)), frame.area])
    # The minimum is where the residuals' tanh is orthogonal to the terms.
    best = optimize.fsolve(
        lambda weights: np.tanh((design @ weights - frame.price) / model.width) @ design,
        x0=np.linalg.lstsq(design, frame.price)[0],
    )
    close(model.predict(frame).predicted_price, design @ best, 0.005)


class Absolute(LinearRegression):
    def loss(self, prediction, y):
        return (prediction - y).abs()


@pytest.mark.slow
def test_a_loss_too_flat_for_the_automatic_rate_gets_a_remedy_that_works():
    advice = notes(train(Absolute()))["not_converged"]
    assert "learned little" in advice
    assert "automatic learning rate is chosen for the squared error" in advice
    residual = float(re.search(r"at a residual of (\S+),", advice)[1])

    class Scaled(Absolute):
        def loss(self, prediction, y):
            return residual * super().loss(prediction, y)

    median = train(LinearRegression(loss="quantile", solver="analytic"))
    close(train(Scaled()).sgd.train.mae, median.analytic.train.mae, 0.02)


def test_a_loss_that_overflows_is_not_blamed_on_the_rate_alone():
    class Overflowing(LinearRegression):
        def loss(self, prediction, y):
            return (prediction - y).cosh().log()

    with pytest.raises(DivergedError, match=r"Overflowing\.loss and its gradient stay finite"):
        train(Overflowing())


@pytest.mark.slow
def test_a_loss_too_steep_for_the_automatic_rate_is_offered_a_lower_one():
    class Steep(LinearRegression):
        def loss(self, prediction, y):
            return 20 * (prediction - y).square()

    with pytest.raises(DivergedError, match="is chosen for the squared error") as raised:
        train(Steep())
    lower = float(re.search(r"--model.lr (\S+)", str(raised.value))[1])
    assert train(Steep(lr=lower)).gap < 0.05


def test_float32_is_refused_with_a_remedy_that_works():
    model = fitted(LOADER)
    close(model.to_linear().float()(X.float()).detach(), 2 * X + 1, 1e-5)
    with pytest.raises(InputError, match=r"model\.to_linear\(\)\.float\(\)"):
        model.float()(X.float())


def test_several_loaders_are_predicted_and_otherwise_refused():
    model = fitted(LOADER)
    for batches in trainer().predict(model, [LOADER, LOADER]):
        close(torch.cat(batches), 2 * X + 1, 1e-5)
    for score in (trainer().test, trainer().validate):
        with pytest.raises(InputError, match="one loader at a time, not 2"):
            score(model, {"a": LOADER, "b": LOADER})
    for loaders in [([LOADER, LOADER], None), (LOADER, [LOADER, LOADER])]:
        with pytest.raises(InputError, match="one loader for training and one for validation"):
            trainer().fit(LinearRegression(), *loaders)


@pytest.mark.parametrize("ridge", [0, 1])  # A ridge has no standard errors to add.
def test_a_stock_checkpoint_predicts_y_from_log_y(ridge):
    frame = houses()
    saver = ModelCheckpoint("checkpoints")
    data = Table(frame, formula="log(price) ~ area", test_fraction=0)
    trainer(AnalyticSolution(), saver, enable_checkpointing=True).fit(
        LinearRegression(ridge=ridge), data
    )
    predicted = LinearRegression.load_from_checkpoint(saver.best_model_path).predict(frame)
    median = np.exp(predicted["predicted_log(price)"])
    close(predicted.predicted_price, median * (frame.price / median).mean())
