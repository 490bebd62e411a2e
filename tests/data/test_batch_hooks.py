"""Every pass sees the batches as a user's hooks leave them, against statsmodels on changed rows."""

import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from lightning import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import BatchSizeFinder
from torch.utils.data import DataLoader, TensorDataset

from lit_linreg import AnalyticSolution, Arrays, FitWarning, InputError, LinearRegression, Table
from lit_linreg.data.batch_hooks import HOOKS
from tests.support import (
    close,
    finish,
    houses,
    notes,
    predictions,
    saved,
    start,
    trainer,
    with_bias,
)

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(96, 2))
Y = X @ [1.0, 2.0] + X[:, 0] ** 2 + RANDOM.normal(0, 0.3, 96)
HOUSES = houses()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def squares(x):
    """Return twice each term, and then the square of the first."""
    return torch.cat([2 * x, x[:, :1].square()], dim=1)


def widen(self, batch, *_):
    return squares(batch[0]), 3 * batch[1]


def double_area(self, batch, *_):
    return batch._replace(x=torch.cat([2 * batch.x[:, :1], batch.x[:, 1:]], dim=1))


def with_hook(base, function, hook="on_after_batch_transfer"):
    """Return a subclass of `base`, called Own, that has `function` as its `hook`."""
    return type("Own", (base,), {hook: function})


class Loaders(LightningDataModule):
    def train_dataloader(self):
        rows = TensorDataset(torch.tensor(X), torch.tensor(Y))
        return DataLoader(rows, batch_size=32, shuffle=True)

    test_dataloader = train_dataloader


def arrays(base=Arrays, **options):
    return base(X, Y, **{"test_fraction": 0} | options)


def fit(data, model=None, *callbacks, **options):
    model = LinearRegression() if model is None else model
    trainer(*callbacks, AnalyticSolution(), **options).fit(model, data)
    return model


def ols(x, y):
    return sm.OLS(np.asarray(y), sm.add_constant(np.asarray(x, dtype=float))).fit()


WIDENED = ols(squares(torch.tensor(X)), 3 * Y)


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("owner", ["loaders", "arrays", "model on loaders", "model on arrays"])
def test_both_solvers_fit_what_the_steps_see(owner, hook):
    model_class = with_hook(LinearRegression, widen, hook) if "model" in owner else LinearRegression
    base = Loaders if "loaders" in owner else Arrays
    data_class = base if "model" in owner else with_hook(base, widen, hook)
    data = data_class() if base is Loaders else arrays(data_class)
    data.all_rows = True
    model = fit(data, model_class())
    results = model.results
    assert results.converged
    assert results.sgd.epochs < 50
    close(with_bias(results.analytic), WIDENED.params)
    close(with_bias(results.analytic, "_se"), WIDENED.bse)
    close(with_bias(results.sgd), WIDENED.params, 0, 1e-4)
    assert f"Own.{hook}" in notes(results)["hooked_rows"]
    (scores,) = trainer().test(model, data, verbose=False)
    close(scores["test/r2"], WIDENED.rsquared, 1e-9)


@pytest.mark.parametrize("memory_mb", [256, 0])  # The second table is streamed.
def test_every_split_fold_weight_and_cluster_is_as_for_a_changed_table(memory_mb):
    def change(self, batch, _):
        return batch.x.square(), batch.y / 2, batch.weight

    def results_of(base, frame):
        frame.to_csv(path := f"{base.__name__}.csv", index=False)
        data = base(
            path,
            target="price",
            features="area,rooms",
            sample_weight="w",
            cluster="street",
            val_fraction=0.2,
            folds=3,
            memory_mb=memory_mb,
            cache_dir="cache",
        )
        return fit(data, LinearRegression(solver="analytic")).results

    ours = results_of(with_hook(Table, change), HOUSES)
    changed = HOUSES.assign(area=HOUSES.area**2, rooms=HOUSES.rooms**2, price=HOUSES.price / 2)
    theirs = results_of(Table, changed)
    assert (ours.terms, ours.targets) == (["hooked_x0", "hooked_x1"], ["hooked_y"])
    close(with_bias(ours.analytic, "_se"), with_bias(theirs.analytic, "_se"))
    for split in ("train", "val", "test"):
        close(getattr(ours.analytic, split).r2, getattr(theirs.analytic, split).r2)
    close(ours.cv.r2, theirs.cv.r2)


@pytest.mark.figures
def test_a_formula_keeps_the_names_that_are_still_true_and_its_checkpoint_predicts():
    formula = "log(price) ~ area + district"
    own = with_hook(Table, double_area)
    model = fit(own(HOUSES, formula=formula), LinearRegression(solver="analytic"))
    plain = fit(Table(HOUSES, formula=formula), LinearRegression(solver="analytic"))
    assert model.results.terms == ["hooked_x0", *plain.results.terms[1:]]
    close(model.weight, plain.weight * torch.tensor([0.5, 1, 1]))
    close(model.record.smearing, plain.record.smearing)
    model.save("run")
    loaded = LinearRegression.load_from_checkpoint("run")
    new = HOUSES.assign(area=HOUSES.area.mask(HOUSES.index == 3))
    predicted = torch.cat(trainer().predict(loaded, own(new, missing="mean")))
    close(predicted[:, 0], plain.predict(new, missing="mean")["predicted_log(price)"])


def test_a_missing_value_is_filled_before_the_hook():
    own = with_hook(Table, double_area)
    model = fit(own(HOUSES, target="price", features="area", test_fraction=0))
    new = pd.DataFrame({"area": [np.nan, 1000], "other": [1, 2]})
    predicted = torch.cat(trainer().predict(model, own(new, missing="mean")))
    close(predicted[0], HOUSES.price.mean(), 1e-6)


def test_a_model_that_forgets_its_fills_leaves_a_row_unpredicted():
    own = with_hook(Table, double_area)
    model = fit(own(HOUSES, target="price", features="area", missing="mean"))
    new = own(pd.DataFrame({"area": [np.nan, 1000], "other": [1, 2]}))
    assert np.isfinite(predictions(model, new)).all()
    model.forget_fills()
    assert np.isnan(predictions(model, new)[:, 0]).tolist() == [True, False]


def test_a_tuple_that_loses_the_columns_to_keep_is_refused():
    data = with_hook(Table, lambda self, batch, _: (2 * batch[0], batch[1]))(
        HOUSES, target="price", features="area"
    )
    model = fit(data)
    data.keep = "rooms"
    with pytest.raises(InputError, match="would lack the columns of --keep"):
        trainer().predict(model, data)


def test_a_hook_that_works_in_place_leaves_the_rows_alone():
    def double(self, batch, _):
        batch.x.mul_(2)
        return batch

    x = X.copy()
    data = with_hook(Arrays, double)(x, Y, test_fraction=0)
    model = fit(data)
    close(with_bias(model.results.sgd), ols(2 * X, Y).params, 1e-4)
    close(torch.cat(trainer().predict(model, data))[:, 0], ols(X, Y).fittedvalues, 0, 1e-4)
    assert (x == X).all()


def test_a_hook_that_changes_nothing_gives_the_plain_fit():
    options = {"formula": "price ~ area + district | street"}
    model = fit(with_hook(Table, lambda self, batch, _: batch)(HOUSES, **options))
    plain = fit(Table(HOUSES, **options))
    close(model.weight, plain.weight)
    assert notes(model.results).keys() == notes(plain.results).keys()
    close(model.predict(HOUSES), plain.predict(HOUSES))


def test_a_hook_may_drop_rows():
    def ours(self, batch, _):
        return batch.take(batch.y[:, 0] < 4)

    def theirs(self, batch, _):
        x, y = batch
        return x[y < 4], y[y < 4]

    for data in (arrays(with_hook(Arrays, ours)), with_hook(Loaders, theirs)()):
        results = fit(data).results
        assert results.converged
        assert results.rows["train"] == (Y < 4).sum() < len(Y)
        close(with_bias(results.analytic, "_se"), ols(X[Y < 4], Y[Y < 4]).bse)


def test_a_hook_may_make_the_tuple_of_a_dict():
    rows = [{"x": torch.tensor(x), "y": torch.tensor(y)} for x, y in zip(X, Y, strict=True)]
    own = with_hook(LinearRegression, lambda self, batch, _: (batch["x"], batch["y"]))
    close(with_bias(fit(DataLoader(rows, 96), own()).results.sgd), ols(X, Y).params, 1e-4)


def test_a_users_module_is_judged_on_the_hooks_rows():
    class Plain(LightningModule):
        on_after_batch_transfer = widen

        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 1)

        def forward(self, x):
            return self.layer(x)

        def training_step(self, batch, batch_idx):
            return (self(batch[0]) - batch[1]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer(check := AnalyticSolution(), max_epochs=120).fit(Plain(), arrays(batch_size=96))
    assert check.results.converged
    close(with_bias(check.results.analytic), WIDENED.params, 1e-5)


def test_a_tuners_batch_size_keeps_the_hooks():
    model = fit(arrays(with_hook(Arrays, widen)), None, BatchSizeFinder(max_trials=4))
    assert model.results.sgd.batch_size == 16
    close(with_bias(model.results.sgd), WIDENED.params, 1e-4)


def test_a_hook_may_use_the_models_buffers_on_a_gpu(gpu):
    class Scaled(LinearRegression):
        def __init__(self):
            super().__init__()
            self.register_buffer("matrix", 2 * torch.eye(2))

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch._replace(x=batch.x @ self.matrix)

    model = fit(arrays(), Scaled(), accelerator="cuda", devices=1, precision="64-true")
    close(with_bias(model.results.sgd), ols(2 * X, Y).params, 1e-4)


# ---- Hooks that are no fixed function of a row


def noise_in_training(self, batch, _):
    x = batch[0]
    return x + torch.randn_like(x) if self.trainer.training else x, batch[1]


def test_augmentation_is_trained_as_written_and_compared_with_the_plain_rows():
    with pytest.warns(FitWarning, match="Own.on_after_batch_transfer augments the rows"):
        results = fit(arrays(with_hook(Arrays, noise_in_training))).results
    close(with_bias(results.analytic), ols(X, Y).params)
    # Noise of variance 1 acts as a ridge of 1 for each row.
    centred = X - X.mean(0)
    ridge = np.linalg.solve(centred.T @ centred + len(X) * np.eye(2), centred.T @ Y)
    close(results.sgd.weight[0], ridge, 0, 0.05)
    with pytest.raises(InputError, match="would ignore what Own"):
        fit(arrays(with_hook(Arrays, noise_in_training)), LinearRegression(solver="analytic"))


def test_a_change_in_training_alone_is_scored_as_the_trainer_scores_it():
    def double(self, batch, _):
        return batch._replace(x=2 * batch.x) if self.trainer.training else batch

    data = arrays(with_hook(Arrays, double), test_fraction=0.25)
    with pytest.warns(FitWarning, match="fitted to other values than it is scored on"):
        model = fit(data)
    (scores,) = trainer().test(model, data, verbose=False)
    close(model.results.sgd.test.r2, scores["test/r2"])


@pytest.mark.parametrize("base", [Arrays, Loaders])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, trainer: x + torch.randn_like(x), "is random, or depends on the other rows"),
        (lambda x, trainer: x - x.mean(0), "is random, or depends on the other rows"),
        (lambda x, trainer: x * (1 + trainer.current_epoch), "has changed during the fit"),
    ],
)
def test_rows_with_no_single_fit_are_refused(base, change, message):
    own = with_hook(base, lambda self, batch, _: (change(batch[0], self.trainer), batch[1]))
    with pytest.raises(InputError, match=f"Own.on_after_batch_transfer .* {message}"):
        fit(own() if base is Loaders else arrays(own))


@pytest.mark.parametrize(
    ("hook", "options", "message"),
    [
        (widen, {"sample_weight": "w"}, "would ignore --data.sample_weight"),
        (double_area, {"absorb": "street"}, "--data.absorb takes the effects out"),
        (lambda self, batch, _: batch[:2], {"absorb": "street"}, "--data.absorb takes the effects"),
        (lambda self, batch, _: batch.take(batch.x[:, 0] > 999)[:2], {}, "number of rows"),
    ],
)
def test_what_a_hook_would_spoil_is_refused(hook, options, message):
    with pytest.raises(InputError, match=message):
        fit(with_hook(Table, hook)(HOUSES, target="price", features="area", **options))


# ---- After the fit


def test_the_model_is_not_used_without_its_hooks_in_silence():
    model = fit(with_hook(Table, double_area)(HOUSES, target="price", features="area"))
    for use in (model.predict, model.to_terms):
        with pytest.raises(InputError, match="only a Trainer runs that hook"):
            use(HOUSES)
    for use in (trainer().test, trainer().predict):
        with pytest.raises(InputError, match="do not go through that hook"):
            use(model, Table(HOUSES))
    terms = 2 * HOUSES[["area"]].to_numpy()
    expected = terms @ model.results.sgd.weight.T + model.results.sgd.bias
    with pytest.warns(FitWarning, match="must have been changed in the same way"):
        close(torch.cat(trainer().predict(model, DataLoader(terms, 61))), expected)
    with pytest.warns(FitWarning, match="does not run Own.on_after_batch_transfer"):
        close(model.predict(terms), expected)
    with pytest.warns(FitWarning, match="does not run Own.on_after_batch_transfer"):
        close(model.to_linear()(torch.tensor(terms)).detach(), expected)


def test_changed_targets_are_predicted_under_another_name():
    own = with_hook(Table, lambda self, batch, _: batch._replace(y=batch.y[:, 0] / 2))
    formula = "log(price) ~ area + district"
    halved = fit(own(HOUSES, formula=formula)).predict(HOUSES)
    plain = fit(Table(HOUSES, formula=formula)).predict(HOUSES)
    assert list(halved) == ["predicted_hooked_y"]
    close(halved.predicted_hooked_y, plain["predicted_log(price)"] / 2, 1e-6)


def test_a_run_resumes_only_with_its_hooks():
    first = trainer(max_epochs=1)
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        first.fit(LinearRegression(), arrays(with_hook(Arrays, widen)))
    first.save_checkpoint("model.ckpt")
    with pytest.raises(InputError, match="hooks cannot change on resume"):
        trainer().fit(LinearRegression(), arrays(), ckpt_path="model.ckpt")
    model = LinearRegression()
    trainer().fit(model, arrays(with_hook(Arrays, widen)), ckpt_path="model.ckpt")
    close(model.weight[0], WIDENED.params[1:], 1e-4)


@pytest.mark.slow
def test_onnx_takes_the_terms_that_the_hook_returns():
    model = fit(arrays(), with_hook(LinearRegression, widen)(solver="analytic"))
    with pytest.warns(FitWarning, match="does not run Own"):
        model.to_onnx("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    (predicted,) = session.run(None, {"x": squares(torch.tensor(X)).numpy()})
    close(predicted[:, 0], WIDENED.fittedvalues)


OWN_TABLE = """
import torch
from lit_linreg import Table

class Squares(Table):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch._replace(x=torch.cat([batch.x, batch.x.square()], dim=1))
"""


@pytest.mark.slow
def test_the_command_line_on_two_ranks():
    Path("own.py").write_text(OWN_TABLE)
    HOUSES.to_csv("houses.csv", index=False)
    data = "--data own.Squares --data.path houses.csv"
    options = "--data.target price --data.features area --data.test_fraction 0"
    finish(
        start(f"fit {data} {options} --run_dir run --trainer.accelerator cpu --trainer.devices 2")
    )
    expected = ols(np.column_stack([HOUSES.area, HOUSES.area**2]), HOUSES.price)
    assert saved()["converged"]
    close(saved()["analytic"]["weight"][0], expected.params[1:], 1e-8)
    finish(start(f"predict --ckpt_path run {data} --output predicted.csv"))
    close(pd.read_csv("predicted.csv").predicted_price, expected.fittedvalues, 1e-5)
