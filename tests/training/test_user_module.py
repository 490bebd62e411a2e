"""AnalyticSolution judges anybody's affine module."""

import numpy as np
import pytest
import torch
from lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lit_linreg import AnalyticSolution, Arrays, DivergedError, FitWarning, InputError, Table
from lit_linreg.callbacks import Report
from tests.support import close, houses, saved, trainer, with_bias

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(64, 3)).astype(np.float32).astype(float)
Y = (X @ [1, 2, 3] + 4 + RANDOM.normal(size=64)).astype(np.float32).astype(float)


class Theirs(LightningModule):
    def __init__(self, net, lr=0.3):
        super().__init__()
        self.net = net
        self.lr = lr
        self.batches = []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        self.batches.append(batch)
        x, y, *weight = batch
        errors = (self(x) - y).square().flatten()
        return errors @ weight[0] / weight[0].sum() if weight else errors.mean()

    def validation_step(self, batch, batch_idx):
        pass

    def test_step(self, batch, batch_idx):
        self.log("mse", (self(batch[0]) - batch[1]).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def loader(x=X, y=Y[:, None], dtype=torch.float32):
    pairs = TensorDataset(torch.tensor(x).to(dtype), torch.tensor(y).to(dtype))
    return DataLoader(pairs, batch_size=64)


def judged(module, data, *callbacks, epochs=60):
    torch.manual_seed(0)
    trainer(check := AnalyticSolution(), *callbacks, max_epochs=epochs).fit(module, data)
    return check.results


def best(x=X, weight=None, bias=True):
    root = np.ones(len(x)) if weight is None else weight**0.5
    design = np.insert(x, 0, 1, 1) if bias else x
    return np.linalg.lstsq(root[:, None] * design, root * Y, rcond=None)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("source", ["loader", "ours", "weighted"])
def test_a_plain_layer(dtype, source):
    weight = np.arange(64.0) % 3 + 1 if source == "weighted" else None
    data = Arrays(X, Y, weight, test_fraction=0, batch_size=64)
    module = Theirs(layer := nn.Linear(3, 1, dtype=dtype))
    results = judged(module, loader(dtype=dtype) if source == "loader" else data)
    close(with_bias(results.analytic), best(weight=weight))
    close(results.sgd.weight, layer.weight.detach(), torch.finfo(dtype).eps)
    assert results.sgd.bias.tolist() == layer.bias.tolist()
    assert (results.converged, results.sgd.epochs, results.sgd.lr) == (True, 60, 0.3)
    assert [part.dtype for part in module.batches[0]] == [dtype] * (2 + (source == "weighted"))


def test_falling_short_warns_with_the_real_gap():
    module = Theirs(nn.Linear(3, 1), lr=0.01)
    with pytest.warns(FitWarning, match="not converged after 3 epochs"):
        results = judged(module, loader(), Report("report"), epochs=3)
    errors = module(torch.tensor(X).float()).detach()[:, 0].numpy() - Y
    least = ((np.insert(X, 0, 1, 1) @ best() - Y) ** 2).mean()
    close(saved("report")["gap"], ((errors**2).mean() - least) / Y.var(), 1e-5)
    assert results.converged is False


def test_a_module_with_no_bias_is_judged_without_one():
    results = judged(Theirs(nn.Linear(3, 1, bias=False)), loader())
    close(results.analytic.weight[0], best(bias=False))
    assert results.converged


def test_a_bias_that_starts_at_zero_is_a_bias():
    layer = nn.Linear(3, 1)
    nn.init.zeros_(layer.bias)
    assert judged(Theirs(layer), loader()).has_bias


def test_layers_in_a_row_and_vectors():
    net = nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 4), nn.Linear(4, 1), nn.Flatten(0))
    results = judged(Theirs(net, lr=0.03), loader(X[:, 0], Y), epochs=150)
    close(with_bias(results.sgd), best(X[:, :1]), 1e-4)


@pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")
def test_judging_changes_nothing():
    def trained(*callbacks):
        torch.manual_seed(0)
        module = Theirs(nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.1), nn.Linear(3, 1)), 0.05)
        shuffled = DataLoader(loader().dataset, batch_size=16, shuffle=True)
        trainer(*callbacks, max_epochs=3).fit(module, shuffled)
        return module.state_dict()

    torch.testing.assert_close(trained(AnalyticSolution()), trained(), rtol=0, atol=0)


@pytest.mark.parametrize("bend", [nn.ReLU(), nn.Tanh(), nn.Softplus(), nn.LayerNorm(8)])
def test_a_module_that_is_not_affine_is_refused_before_it_trains(bend):
    module = Theirs(nn.Sequential(nn.Linear(3, 8), bend, nn.Linear(8, 1)))
    with pytest.raises(InputError, match=r"must be affine.*Theirs\.forward is not"):
        judged(module, loader())
    assert module.batches == []


@pytest.mark.parametrize("shape", [(2, 1), (3, 2)])
def test_a_module_of_the_wrong_size_is_refused(shape):
    with pytest.raises(InputError, match="rows of 3 terms and return a tensor with 1 value"):
        judged(Theirs(nn.Linear(*shape)), loader())


def test_divergence():
    with pytest.raises(DivergedError, match="Theirs diverged"):
        judged(Theirs(nn.Linear(3, 1), lr=100), loader())


def test_a_table_serves_it_at_every_stage():
    frame = houses()[["rooms", "district", "w"]]
    data = Table(frame, "w", val_fraction=0.1)
    module = Theirs(nn.Linear(3, 1), lr=0.01)
    with pytest.warns(FitWarning):
        results = judged(module, data, epochs=2)
    assert results.terms == ["rooms", "district[South]", "district[Öst End]"]
    close(trainer().test(module, data, verbose=False)[0]["mse"], results.sgd.test.mse[0], 1e-5)
    assert torch.cat(trainer().predict(module, data)).shape == (len(frame), 1)
