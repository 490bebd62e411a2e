"""A user's optimizer, schedule or loss is trained as written: step for step, as a plain loop."""

from functools import partial

import numpy as np
import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    EMAWeightAveraging,
    LearningRateFinder,
    StochasticWeightAveraging,
)
from lightning.pytorch.tuner import Tuner
from torch.nn.functional import huber_loss, mse_loss
from torch.optim import LBFGS, SGD, Adam
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau, StepLR

from lit_linreg import AnalyticSolution, Arrays, Boston, InputError, LinearRegression
from tests.support import close, notes, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(96, 3))
Y = X @ [1.0, 2.0, 3.0] + RANDOM.normal(0, 0.1, 96) + 100 * (np.arange(96) % 20 == 0)


class Watch(Callback):
    """Keeps the first parameters, and each epoch's batches and rate."""

    def on_train_start(self, trainer, model):
        self.start = {name: value.clone() for name, value in model.linear.state_dict().items()}
        self.epochs = []
        self.rates = []

    def on_train_batch_start(self, trainer, model, batch, index):
        if index == 0:
            self.epochs.append([])
            self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])
        self.epochs[-1].append(batch)


def train(model, *callbacks, batch_size=32, epochs=6):
    data = Arrays(X, Y, test_fraction=0, batch_size=batch_size)
    watch = Watch()
    trainer(watch, AnalyticSolution(), *callbacks, max_epochs=epochs).fit(model, data)
    return watch


def plain_loop(watch, make_optimizer, make_scheduler=None, loss=mse_loss):
    layer = torch.nn.Linear(3, 1, dtype=torch.float64)
    layer.load_state_dict(watch.start)
    optimizer = make_optimizer(layer.parameters())
    scheduler = make_scheduler and make_scheduler(optimizer)
    for batches in watch.epochs:
        for batch in batches:
            optimizer.zero_grad()
            loss(layer(batch.x), batch.y).backward()
            optimizer.step()
        if scheduler:
            scheduler.step()
    return layer


def assert_same_weights(model, layer):
    torch.testing.assert_close(model.linear.state_dict(), layer.state_dict(), rtol=1e-10, atol=0)


@pytest.mark.parametrize("in_subclass", [True, False])
@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        (partial(Adam, lr=1e-3), None),
        (partial(SGD, lr=0.03, momentum=0.9), None),
        (partial(SGD, lr=0.1), partial(StepLR, step_size=2, gamma=0.5)),
    ],
)
def test_an_optimizer_and_its_schedule(optimizer, scheduler, in_subclass):
    class Own(LinearRegression):
        def configure_optimizers(self):
            made = optimizer(self.parameters())
            return ([made], [scheduler(made)]) if scheduler else made

    textbook = {"scaling": "none", "variance_reduction": False}
    model = LinearRegression(**textbook, optimizer=optimizer, lr_scheduler=scheduler)
    watch = train(model := Own(**textbook) if in_subclass else model)
    assert_same_weights(model, plain_loop(watch, optimizer, scheduler))
    assert model.results.sgd.lr == watch.rates[-1]
    assert "least squares" in notes(model.results)["own_training"]
    assert "--model.lr" not in notes(model.results)["not_converged"]


def test_a_harmful_epoch_of_the_users_optimizer_is_not_undone():
    watch = train(model := LinearRegression(optimizer=partial(Adam, lr=30.0)), batch_size=96)
    assert watch.rates == [30.0] * 6
    assert model.results.traces.gaps[1] > 10 * model.results.traces.gaps[0]


@pytest.mark.slow
def test_lbfgs_gets_a_loss_that_agrees_with_its_gradient():
    search = partial(LBFGS, line_search_fn="strong_wolfe", tolerance_change=1e-30)
    train(model := LinearRegression(optimizer=search), epochs=30)
    assert model.results.converged


def test_a_rate_that_a_callback_sets_is_left_alone():
    class Warm(Callback):
        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == 2:
                trainer.optimizers[0].param_groups[0]["lr"] = 1e-4

    assert train(LinearRegression(), Warm()).rates[2:] == [1e-4] * 4


def test_a_plateau_scheduler_watches_the_training_loss():
    plateau = partial(ReduceLROnPlateau, patience=0, threshold=0.9, factor=0.5)
    rates = train(LinearRegression(lr=0.01, lr_scheduler=plateau), epochs=4).rates
    assert rates == [0.01, 0.01, 0.005, 0.0025]


class HuberLoss(LinearRegression):
    def loss(self, prediction, y):
        return huber_loss(prediction, y, reduction="none")


class HuberStep(LinearRegression):
    def training_step(self, batch, batch_idx):
        return huber_loss(self(batch.x), batch.y)


@pytest.mark.parametrize("own", [HuberLoss, HuberStep])
def test_another_loss(own):
    watch = train(model := own(scaling="none", lr=0.1), epochs=60)
    assert_same_weights(model, plain_loop(watch, partial(SGD, lr=0.1), loss=huber_loss))
    close(model.results.sgd.weight, [[1, 2, 3]], 0, 0.05)
    assert abs(model.results.analytic.weight - [1, 2, 3]).max() > 1
    assert own.__name__ in notes(model.results)["own_training"]
    assert "compared with" in notes(model.results)["not_converged"]
    assert "loader" not in str(model.results)


@pytest.mark.slow
@pytest.mark.parametrize("own", [HuberLoss, HuberStep])
def test_another_loss_with_no_tuning(own):
    train(model := own(), epochs=100, batch_size=4)
    close(model.results.sgd.weight, [[1, 2, 3]], 0, 0.1)


def test_the_loss_is_the_squared_errors():
    errors = LinearRegression().loss(torch.tensor([[1.0, 5.0]]), torch.tensor([[3.0, 2.0]]))
    assert errors.tolist() == [[4, 9]]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (HuberLoss(solver="analytic"), "would ignore HuberLoss.loss"),
        (LinearRegression(solver="analytic", optimizer=Adam), "has no effect"),
        (LinearRegression(lr=0.1, optimizer=Adam), "--model.lr"),
        (LinearRegression(momentum=0.1, optimizer=Adam), "--model.momentum"),
    ],
)
def test_what_would_be_ignored_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        train(model)


def test_stochastic_weight_averaging():
    class Keep(Callback):
        def on_train_epoch_start(self, trainer, model):
            weights.append(model.linear.weight.detach().clone())

    weights = []
    model = LinearRegression(lr=0.05, variance_reduction=False)
    averaging = StochasticWeightAveraging(0.2, swa_epoch_start=4, annealing_epochs=1)
    assert train(model, Keep(), averaging, epochs=8).rates[-1] == pytest.approx(0.2)
    close(model.linear.weight.detach(), torch.stack(weights[3:]).mean(0))
    close(model.results.sgd.weight, model.to_linear().weight.detach())


def test_an_exponential_average_is_what_gets_judged():
    train(model := LinearRegression(), EMAWeightAveraging(decay=0.9), epochs=20)
    assert model.results.sgd.epochs == 20
    assert model.results.traces.gaps[-1] < 1e-10 < model.results.gap


def test_a_checkpoint_restores_only_what_is_in_torch():
    slowing = partial(LambdaLR, lr_lambda=lambda epoch: 1 / (1 + epoch))
    first = trainer(max_epochs=2)
    first.fit(LinearRegression(optimizer=partial(Adam, lr=0.2), lr_scheduler=slowing), Boston())
    first.save_checkpoint("model.ckpt")
    loaded = LinearRegression.load_from_checkpoint("model.ckpt")
    assert (loaded.optimizer.func, loaded.optimizer.keywords) == (Adam, {"lr": 0.2})
    with pytest.raises(InputError, match=r"LambdaLR.*--lr_scheduler again"):
        trainer(max_epochs=4).fit(LinearRegression(), Boston(), ckpt_path="model.ckpt")
    model = LinearRegression(lr_scheduler=slowing)
    trainer(AnalyticSolution(), max_epochs=4).fit(model, Boston(), ckpt_path="model.ckpt")
    assert model.results.sgd.lr == pytest.approx(0.2 / 4)


@pytest.mark.slow
def test_the_tuner_finds_a_rate_and_a_batch_size():
    model = LinearRegression()
    data = Boston()
    run = trainer(AnalyticSolution())
    finder = Tuner(run).lr_find(model, datamodule=data, min_lr=1e-4, max_lr=10)
    assert max(finder.results["lr"]) > 0.1
    assert model.hparams.lr == finder.suggestion()
    size = Tuner(run).scale_batch_size(model, datamodule=data, max_trials=4)
    assert data.batch_size == size == 16
    run.fit(model, data)
    assert (model.results.sgd.lr, model.results.sgd.batch_size) == (finder.suggestion(), 16)
    assert model.results.sgd.epochs == run.current_epoch
    assert model.results.converged


@pytest.mark.slow
@pytest.mark.parametrize("finder", [LearningRateFinder(1e-4), BatchSizeFinder(max_trials=4)])
def test_the_tuners_callbacks(finder):
    trainer(finder, AnalyticSolution()).fit(model := LinearRegression(), data := Boston())
    assert model.results.converged
    assert model.hparams.lr in ("auto", model.results.sgd.lr)
    assert data.batch_size in ("auto", model.results.sgd.batch_size)
    assert [model.hparams.lr, data.batch_size].count("auto") == 1
