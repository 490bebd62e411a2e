"""SGD, through a stock Trainer."""

import numpy as np
import pytest
import torch
from lightning import Callback
from torch import nn

from lit_linreg import (
    AnalyticSolution,
    Arrays,
    Boston,
    DivergedError,
    FitWarning,
    InputError,
    LinearRegression,
    Synthetic,
    Table,
)
from lit_linreg.training.sgd import descent
from tests.support import close, fitted, houses, notes, trainer


def awkward(name):
    random = np.random.default_rng(0)
    x = random.normal(size=(3001, 6))
    weight = None
    y = x @ np.arange(6.0) + random.normal(size=len(x))
    match name:
        case "units":
            x = x * 10.0 ** np.array([-9, -3, 0, 3, 6, 9]) + [0, 0, 1e6, 0, 0, 0]
        case "correlated":
            x = x[:, :1] + 1e-4 * x
        case "aliased":
            x = np.column_stack([x, x[:, 0] - x[:, 1], np.ones(len(x))])
        case "heavy tails":
            x = random.standard_cauchy(x.shape)
        case "seen once":
            x = np.column_stack([x, np.eye(len(x), 30)])
        case "sorted":
            x = x[y.argsort()]
            y = np.sort(y)
        case "uneven weights":
            weight = random.lognormal(0, 3, len(x))
        case "unlike targets":
            y = np.column_stack([1e8 * y, 1e-8 * x[:, 0] ** 3, np.full(len(x), 0.1)])
        case "three rows":
            x = x[:3, :1]
            y = y[:3]
        case "no signal":
            y = random.normal(1e6, 1, len(x))
    return x, y, weight


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("units", "correlated", "aliased", "heavy tails", "seen once", "sorted"),
        *("uneven weights", "unlike targets", "three rows", "no signal"),
    ],
)
def test_the_defaults_converge_within_30_epochs(name):
    x, y, weight = awkward(name)
    model = fitted(Arrays(x, y, weight, test_fraction=0))
    assert model.results.gap <= 1e-10
    assert model.results.sgd.epochs <= 30
    # Again without the package's own yardstick.
    root = np.ones((len(x), 1)) if weight is None else weight[:, None] ** 0.5
    y = y.reshape(len(x), -1)
    scaled = np.column_stack([np.ones(len(x)), (x - x.mean(0)) / (x.std(0) + (x.std(0) == 0))])
    best = scaled @ np.linalg.lstsq(root * scaled, root * y, rcond=1e-10)[0]
    excess = np.average((model(x).detach().numpy() - best) ** 2, 0, root[:, 0] ** 2)
    assert (excess <= 2e-10 * y.var(0) + 1e-24 * y.mean(0) ** 2).all()


@pytest.mark.parametrize(
    "options", [{"bias": False}, {"momentum": 0.5}, {"scaling": "standardize"}, {"scaling": "none"}]
)
def test_other_settings_converge_on_easy_data(options):
    assert fitted(Synthetic(rows=500, inputs=3, noise=1), **options).results.converged


@pytest.mark.slow
def test_textbook_minibatch_sgd_says_what_holds_it_back():
    results = fitted(Synthetic(rows=200, inputs=3, noise=5), variance_reduction=False).results
    assert 1e-10 < results.gap < 1e-3
    assert "--model.variance_reduction true" in notes(results)["not_converged"]


def test_the_weights_are_bit_identical_without_the_callback():
    alone = LinearRegression()
    trainer().fit(alone, Boston())
    assert isinstance(alone.linear, nn.Linear)
    torch.testing.assert_close(alone.state_dict(), fitted(Boston()).state_dict(), rtol=0, atol=0)


def test_falling_short_warns_even_without_the_callback():
    with pytest.warns(FitWarning, match="not converged"):
        trainer(max_epochs=1).fit(LinearRegression(), Boston())


def test_a_tolerance_of_zero_runs_every_epoch():
    assert fitted(Synthetic(), tolerance=0).results.sgd.epochs == 100


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"scaling": "none", "lr": 0.01}, {"lr": 1.2}])
def test_divergence_names_a_rate_that_is_stable(options):
    with pytest.raises(DivergedError) as caught:
        fitted(Boston(), **options)
    rate = float(str(caught.value).split("--model.lr ")[1].split(". ")[0])
    gaps = fitted(Boston(), **options | {"lr": rate}).results.traces.gaps
    assert gaps[-1] < gaps[0] / 2


def test_every_row_is_used_once_an_epoch_in_a_new_order():
    class Watch(Callback):
        def on_train_epoch_start(self, *_):
            epochs.append([])

        def on_train_batch_start(self, trainer, module, batch, index):
            epochs[-1] += batch.row.tolist()

    epochs = []
    trainer(Watch(), AnalyticSolution()).fit(LinearRegression(), Synthetic(rows=301, noise=1))
    assert all(sorted(rows) == list(range(301)) for rows in epochs)
    assert epochs[0] != epochs[1]


def test_a_model_can_be_fitted_again_on_other_data():
    model = fitted(Table(houses(), "price"))
    trainer(AnalyticSolution()).fit(model, Synthetic())
    close(model(torch.tensor([[20.0]])).detach(), [[41]], 1e-4)


def test_input_of_the_wrong_shape_is_refused():
    with pytest.raises(InputError, match="no weights yet"):
        LinearRegression()(torch.ones(3, 1))
    with pytest.raises(InputError, match="13 terms"):
        fitted(Boston(), solver="analytic")(torch.ones(3, 1))


@pytest.mark.parametrize("option", [{"lr": 0}, {"momentum": 1}, {"scaling": "z"}, {"solver": "qr"}])
def test_bad_options_are_refused(option):
    with pytest.raises(InputError, match=f"--model.{next(iter(option))}"):
        LinearRegression(**option)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"ridge": 9.0}, {"lasso": 0.1}])
def test_the_shortcut_for_large_batches_takes_the_same_steps(monkeypatch, options):
    x, y, weight = awkward("uneven weights")
    data = Arrays(x + 50, np.column_stack([y, y**2]), weight, batch_size=400)
    gaps = []
    for large in (0, np.inf):
        monkeypatch.setattr(descent, "LARGE_BATCH", large)
        gaps.append(fitted(data, **options).results.traces.gaps)
    close(*gaps, 1e-5, 1e-15)


@pytest.mark.parametrize("solver", ["sgd", "analytic"])
def test_weight_and_bias_are_copies_in_the_units_of_the_data(solver):
    model = fitted(Synthetic(), solver=solver)
    assert model.weight.shape == (1, 1)
    assert model.bias.shape == (1,)
    close(model.weight, [[2]])
    close(model.bias, [1])
    model.weight.zero_()
    model.bias.zero_()
    close(model(torch.tensor([[10.0]])).detach(), [[21]])


def test_weight_and_bias_of_several_targets_survive_saving():
    x = np.random.default_rng(0).normal(size=(50, 3))
    weight = np.array([[1.0, -2.0, 3.0], [0.5, 4.0, -1.0]])
    fitted(Arrays(x, x @ weight.T + [7, -7])).save("run")
    loaded = LinearRegression.load_from_checkpoint("run")
    close(loaded.weight, weight, rtol=1e-8)
    close(loaded.bias, [7, -7], rtol=1e-8)


def test_bias_is_none_without_an_intercept():
    model = fitted(Synthetic(bias=0.0), bias=False)
    assert model.bias is None
    close(model.weight, [[2]])


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_weight_and_bias_are_absent_before_a_fit(name):
    with pytest.raises(AttributeError, match=f"no {name} yet: fit it"):
        getattr(LinearRegression(), name)


@pytest.mark.parametrize("is_fitted", [False, True])
@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("kind", ["attribute", "parameter", "buffer", "module"])
def test_a_subclass_may_use_the_names_weight_and_bias(kind, name, is_fitted):
    model = LinearRegression(solver="analytic")
    if is_fitted:
        trainer().fit(model, Synthetic())
    own = {
        "attribute": 0.5,
        "parameter": torch.nn.Parameter(torch.ones(3)),
        "buffer": torch.ones(3),
        "module": torch.nn.Identity(),
    }[kind]
    register = {"buffer": model.register_buffer, "module": model.add_module}
    register.get(kind, model.__setattr__)(name, own)
    assert getattr(model, name) is own
    trainer().fit(model, Synthetic())
    assert getattr(model, name) is own
    close(model.current_fit().weight, [[2]])
