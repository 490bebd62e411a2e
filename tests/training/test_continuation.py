"""A second fit or a resume keeps the weights when the rows' sums differ only by rounding."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning import Callback
from torch.utils.data import DataLoader, TensorDataset

from lit_linreg import Arrays, LinearRegression, Table
from lit_linreg.engine.store.dataset import Dataset
from tests.support import close, houses, trainer

pytestmark = pytest.mark.filterwarnings(
    "ignore::lit_linreg.FitWarning", "ignore:You defined a `validation_step", "ignore:.*workers"
)
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(120, 4))
Y = X @ [1, 2, 3, 4] + RANDOM.normal(size=120)
WIDE = RANDOM.normal(size=(40, 5001))
NOISE = 5 * RANDOM.normal(size=120)


def arrays(x=X, y=Y):
    return Arrays(x, y, test_fraction=0)


def loader(x=X, y=Y):
    return DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), batch_size=60)


def table(formula):
    return Table(houses(), formula=formula)


CASES = {
    "whitened": (arrays, {}),
    "standardized": (arrays, {"scaling": "standardize"}),
    "unscaled": (arrays, {"scaling": "none"}),
    "lasso": (arrays, {"lasso": "auto"}),
    "huber": (lambda: arrays(y=Y + NOISE), {"loss": "huber"}),
    "loader": (loader, {}),
    "means of zero": (lambda: arrays(X - X.mean(0), Y - Y.mean()), {}),
    "large offset": (lambda: arrays(X + 1e9), {}),
    "nearly collinear": (lambda: arrays(X[:, :1] + 1e-9 * X), {}),
    # Orthonormal terms leave the axes of the SVD to rounding.
    "two ridges": (
        lambda: arrays(np.linalg.qr(X - X.mean(0))[0], np.column_stack([Y, Y[::-1]])),
        {"ridge": "auto"},
    ),
    "absorbed": (lambda: table("price ~ area + w | street + rooms"), {}),
    "wide": (lambda: arrays(WIDE, Y[:40]), {"ridge": 100.0}),
}


class Start(Callback):
    """Records the model's weights and its count of epochs before the first step."""

    def on_fit_start(self, trainer, model):
        self.weight = model.current_fit().weight
        self.epochs = model.epochs


def start_of_fit(model, data, **options):
    start = Start()
    trainer(start, max_epochs=2).fit(model, data, **options)
    return start


def round_differently(monkeypatch):
    """Move every sum in the moments of later fits by a few units in its last place."""
    measure = Dataset._measure_moments
    generator = torch.Generator().manual_seed(0)

    def moved(values, size):
        return values + 4e-16 * size * torch.randn(values.shape, generator=generator).double()

    def perturbed(data):
        moments = measure(data)
        changes = {
            "x_mean": moved(moments.x_mean, moments.x_spread + moments.x_mean.abs()),
            "y_mean": moved(moments.y_mean, moments.y_variance.sqrt() + moments.y_mean.abs()),
            "factor": moved(moments.factor, moments.factor.norm(dim=0)).triu(),
        }
        if data.schema.is_wide:
            changes["variances"] = moved(moments.variances, moments.variances)
        return replace(moments, **changes)

    monkeypatch.setattr(Dataset, "_measure_moments", perturbed)


@pytest.mark.parametrize("case", CASES)
def test_a_second_fit_and_a_resume_keep_the_weights(case, monkeypatch):
    make_data, options = CASES[case]
    model = LinearRegression(tolerance=0, **options)
    first = trainer(max_epochs=1)
    first.fit(model, make_data())
    first.save_checkpoint("first.ckpt")
    reached = model.current_fit().weight
    assert reached.any()

    round_differently(monkeypatch)
    second = start_of_fit(model, make_data())
    assert (second.weight.equal(reached), second.epochs, model.epochs) == (True, 1, 3)

    resumed = LinearRegression(tolerance=0, **options)
    start = start_of_fit(resumed, make_data(), ckpt_path="first.ckpt")
    close(start.weight, reached, rtol=0, atol=1e-10 * float(reached.abs().max()))
    assert (start.epochs, resumed.epochs) == (1, 2)


def test_a_basis_that_another_cpu_learned_is_the_same_basis():
    model = LinearRegression(tolerance=0)
    trainer(max_epochs=1).fit(model, table("price ~ poly(area, 2)"))
    reached = model.current_fit().weight
    formula = model.schema.formula
    (basis,) = formula.factors
    basis = replace(basis, scales=tuple(np.nextafter(basis.scales, 0)))
    model.schema = replace(model.schema, formula=replace(formula, factors=(basis,)))
    start = start_of_fit(model, table("price ~ poly(area, 2)"))
    assert (start.weight.equal(reached), start.epochs) == (True, 1)


CENTRED = X - X.mean(0)
OTHER_ROWS = {
    "shifted": (CENTRED + 1e-5, Y),
    "another target": (CENTRED, Y + 1e-5),
    "rescaled": (CENTRED * [1, 1, 1, 1.05], Y),
    "correlated": (np.column_stack([CENTRED[:, :3], CENTRED[::-1, 3]]), Y),
}


@pytest.mark.parametrize("change", OTHER_ROWS)
def test_other_rows_get_a_whitening_of_their_own(change):
    model = LinearRegression()
    trainer(max_epochs=1).fit(model, loader(CENTRED))
    start = start_of_fit(model, loader(*OTHER_ROWS[change]))
    assert (bool(start.weight.any()), start.epochs) == (False, 0)


def test_unscaled_weights_are_kept_for_other_rows_but_their_epochs_are_not():
    model = LinearRegression(scaling="none")
    trainer(max_epochs=1).fit(model, loader())
    reached = model.current_fit().weight
    start = start_of_fit(model, loader(X + 1e-5))
    assert (start.weight.equal(reached), start.epochs) == (True, 0)
