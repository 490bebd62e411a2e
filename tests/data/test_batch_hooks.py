"""Every pass sees the batches as a user's hooks leave them, against statsmodels on changed rows."""

import warnings
from functools import partial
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
from lit_linreg.data import hooked_rows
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


def test_a_tuple_that_loses_the_columns_to_keep_gets_a_warning():
    data = with_hook(Table, lambda self, batch, _: (2 * batch[0], batch[1]))(
        HOUSES, target="price", features="area"
    )
    model = fit(data)
    data.keep = "rooms"
    with pytest.warns(FitWarning, match="lack the columns of --keep"):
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


def noise(self, batch, _):
    return batch[0] + torch.randn_like(batch[0]), batch[1]


def mismatched(data, model=None, **options):
    """Return the results of a fit that must warn of its hooks, and must not count as converged."""
    with pytest.warns(FitWarning) as caught:
        results = fit(data, model, **options).results
    assert notes(results)["batch_hooks"] in [str(each.message) for each in caught]
    assert not results.converged
    return results


@pytest.mark.parametrize(
    ("hook", "rows"), [(noise_in_training, "as validation sees them"), (noise, "before Own")]
)
def test_noise_is_trained_as_written_and_compared_with_the_plain_rows(hook, rows):
    results = mismatched(arrays(with_hook(Arrays, hook)))
    assert f"the scores describe the rows {rows}" in notes(results)["batch_hooks"]
    close(with_bias(results.analytic), ols(X, Y).params)
    # Noise of variance 1 acts as a ridge of 1 for each row.
    centred = X - X.mean(0)
    ridge = np.linalg.solve(centred.T @ centred + len(X) * np.eye(2), centred.T @ Y)
    close(results.sgd.weight[0], ridge, 0, 0.05)
    analytic = mismatched(arrays(with_hook(Arrays, hook)), LinearRegression(solver="analytic"))
    close(with_bias(analytic.analytic), ols(X, Y).params)


def test_dropout_that_makes_the_loss_steep_does_not_diverge():
    def dropout(self, batch, _):
        return torch.nn.functional.dropout(batch.x, 0.2), batch.y

    x = X + 10
    results = mismatched(with_hook(Arrays, dropout)(x, Y, test_fraction=0))
    # On average, dropout acts as a ridge of p / (1 - p) times each term's sum of squares.
    centred = X - X.mean(0)
    ridge = np.linalg.solve(centred.T @ centred + np.diag((x**2).sum(0) / 4), centred.T @ Y)
    close(results.sgd.weight[0], ridge, 0, 0.03)


def test_a_tiny_gap_to_other_rows_is_not_convergence():
    own = with_hook(Arrays, lambda self, batch, _: (batch.x + 1e-7 * torch.randn(96, 2), batch.y))
    assert mismatched(arrays(own, batch_size=96)).gap < 1e-12


def test_a_fit_with_no_analytic_solution_warns_too():
    with pytest.warns(FitWarning, match="the hook is random"):
        trainer(max_epochs=2).fit(LinearRegression(), arrays(with_hook(Arrays, noise)))


def test_a_change_in_training_alone_is_scored_as_the_trainer_scores_it():
    def double(self, batch, _):
        return batch._replace(x=2 * batch.x) if self.trainer.training else batch

    data = arrays(with_hook(Arrays, double), test_fraction=0.25)
    with pytest.warns(FitWarning, match="fitted and scored on different values"):
        model = fit(data)
    (scores,) = trainer().test(model, data, verbose=False)
    close(model.results.sgd.test.r2, scores["test/r2"])


@pytest.mark.parametrize("base", [Arrays, Loaders])
@pytest.mark.parametrize(
    "change",
    [
        lambda model, x: x + torch.randn_like(x),
        lambda model, x: x - x.mean(0),
        lambda model, x: x + 0.1 * model.linear.weight.detach().sign(),
    ],
)
def test_a_hook_that_is_not_row_wise_is_compared_with_the_rows_before_it(base, change):
    own = with_hook(LinearRegression, lambda self, batch, _: (change(self, batch[0]), batch[1]))
    results = mismatched(Loaders() if base is Loaders else arrays(), own(), max_epochs=3)
    assert "describe the rows before Own.on_after_batch_transfer" in notes(results)["batch_hooks"]
    close(with_bias(results.analytic, "_se"), ols(X, Y).bse)
    close(results.analytic.train.r2, ols(X, Y).rsquared)


def rescale_later(self, batch, _):
    return batch[0] * (2 if self.trainer.current_epoch < 2 else 1), batch[1]


@pytest.mark.parametrize("base", [Arrays, Loaders])
def test_a_hook_that_changes_is_trained_as_written_and_compared_with_its_first_rows(base):
    own = with_hook(base, rescale_later)
    results = mismatched(own() if base is Loaders else arrays(own), LinearRegression(lr=0.1))
    assert "returned them at the start" in notes(results)["batch_hooks"]
    close(with_bias(results.analytic), ols(2 * X, Y).params)
    close(results.analytic.train.r2, ols(2 * X, Y).rsquared)
    close(with_bias(results.sgd), ols(X, Y).params, 0, 0.15)


def test_a_hook_that_changes_is_refused_if_the_rows_are_too_many_to_keep(monkeypatch):
    monkeypatch.setattr(hooked_rows, "MAX_COPIED_ENTRIES", 100)
    with pytest.raises(InputError, match="too many rows to keep"):
        fit(arrays(with_hook(Arrays, rescale_later)))


def test_a_faulty_hook_keeps_its_own_error():
    with pytest.raises(ZeroDivisionError):
        fit(arrays(with_hook(Arrays, lambda self, batch, _: 1 / 0)))


@pytest.mark.parametrize(
    ("hook", "options", "cause"),
    [
        (lambda self, batch, _: batch[:2], {"sample_weight": "w"}, "drops the weights"),
        (double_area, {"absorb": "street"}, "after --data.absorb"),
        (lambda self, batch, _: batch.take(batch.x[:, 0] > 999)[:2], {}, "number of rows"),
    ],
)
def test_a_hook_that_the_passes_cannot_follow_leaves_the_plain_solution(hook, options, cause):
    options = {"target": "price", "features": "area", **options}
    results = mismatched(with_hook(Table, hook)(HOUSES, **options), max_epochs=3)
    assert cause in notes(results)["batch_hooks"]
    close(results.analytic.weight, fit(Table(HOUSES, **options)).results.analytic.weight)


def test_a_tuple_of_the_same_values_goes_with_absorbed_effects():
    options = {"formula": "price ~ area | street"}
    ours = fit(with_hook(Table, lambda self, batch, _: batch[:2])(HOUSES, **options)).results
    plain = fit(Table(HOUSES, **options)).results
    assert ours.converged
    close([ours.sgd.weight, ours.sgd.test.r2[None]], [plain.sgd.weight, plain.sgd.test.r2[None]])


def test_a_hook_that_the_passes_cannot_follow_cannot_add_terms():
    with pytest.raises(InputError, match="changes the number of terms and also drops the weights"):
        fit(with_hook(Table, widen)(HOUSES, target="price", features="area", sample_weight="w"))


# ---- After the fit


def test_the_model_is_not_used_without_its_hooks_in_silence():
    model = fit(with_hook(Table, double_area)(HOUSES, formula="price ~ area + district"))
    warns = partial(
        pytest.warns, FitWarning, match="fitted with the hook Own.on_after_batch_transfer"
    )
    doubled = HOUSES.assign(area=2 * HOUSES.area)
    with warns():
        terms = model.to_terms(doubled).to_numpy()
    close(terms[:, 0], doubled.area)
    expected = terms @ model.results.sgd.weight.T + model.results.sgd.bias
    for rows in (doubled, terms):
        with warns():
            close(model.predict(rows), expected)
    for data in (Table(doubled), DataLoader(terms, 61)):
        with warns():
            close(torch.cat(trainer().predict(model, data)), expected)
    with warns():
        trainer().test(model, Table(doubled), verbose=False)
    with warns():
        close(model.to_linear()(torch.tensor(terms)).detach(), expected)


def test_a_table_without_the_hook_that_adds_terms_is_refused():
    model = fit(with_hook(Table, widen)(HOUSES, target="price", features="area"))
    for use in (model.predict, model.to_terms):
        with pytest.raises(InputError, match="takes the 2 terms that Own"):
            use(HOUSES)
    with pytest.raises(InputError, match="do not go through that hook"):
        trainer().test(model, Table(HOUSES))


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
    with pytest.warns(FitWarning, match="fitted with the hook Own"):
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
