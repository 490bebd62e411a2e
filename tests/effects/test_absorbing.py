from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.api as sm
import torch
from sklearn.linear_model import Lasso, Ridge
from torch.utils.data import DataLoader, TensorDataset

import lit_linreg
from lit_linreg import FitWarning, InputError, LinearRegression, Table
from lit_linreg.engine.linalg.effects import schur
from tests.effects.panels import panel, ring
from tests.formulas.test_fitting import fit, quietly
from tests.support import close, notes, predictions, saved, trainer
from tests.test_docs import blocks


def within(frame, columns, absorbed):
    dummies = pd.get_dummies(frame[absorbed].astype(str), dtype=float)
    return (
        frame[columns]
        - dummies.to_numpy() @ np.linalg.lstsq(dummies, frame[columns], rcond=1e-10)[0]
    )


@pytest.mark.parametrize("absorbed", ["worker", "firm,worker", "year,worker,firm", "region,worker"])
@pytest.mark.parametrize("options", [{}, {"sample_weight": "w", "standard_errors": "hc1"}])
def test_it_is_the_fit_with_dummies(absorbed, options):
    frame = panel(600).eval("v = x * y")
    options = options | {"test_fraction": 0.2}
    ours = fit(frame, "y,v", features="x,z", absorb=absorbed, **options)
    theirs = fit(frame, "y,v", features=f"x,z,{absorbed}", categorical=absorbed, **options)
    found = ours.results.analytic
    expected = theirs.results.analytic
    assert found.degrees_of_freedom == expected.degrees_of_freedom
    close(found.weight, expected.weight[:, :2], 1e-10)
    close(found.weight_se, expected.weight_se[:, :2], 1e-10)
    close(found.adjusted_r2, expected.adjusted_r2)
    for split in ("train", "test"):
        for name in ("mse", "mae", "r2"):
            close(
                getattr(getattr(found, split), name), getattr(getattr(expected, split), name), 1e-9
            )
    close(ours.results.baseline.test.mse, theirs.results.baseline.test.mse)
    new = frame[:20].drop(columns=["y", "v"])
    close(ours.predict(new), quietly(theirs.predict, new), 1e-9)


def test_sgd_finds_the_weights_and_the_within_r2():
    frame = panel()
    model = fit(frame, "y ~ x + z | worker + firm", solver="sgd")
    left = within(frame, ["x", "z", "y"], ["worker", "firm"])
    reference = sm.OLS(left.y, left[["x", "z"]]).fit()
    assert model.results.converged
    assert model.results.absorbed == {"worker": 40, "firm": 9}
    close(model.results.sgd.weight[0], reference.params, 1e-4)
    close(model.results.analytic.within_r2, reference.rsquared)
    close(model.predict(frame).predicted_y, frame.y - reference.resid, 0, 1e-3)


@pytest.mark.parametrize("solver", ["analytic", "sgd"])
def test_penalties_leave_the_effects_free(solver):
    frame = panel().eval("educ = worker % 5 / 3")
    left = within(frame, ["x", "z", "y"], ["worker", "firm"])
    peers = {"ridge": Ridge(30), "lasso": Lasso(0.3, tol=1e-14)}
    for name, peer in peers.items():
        options = {name: peer.alpha, "standardize_penalty": False, "solver": solver}
        results = fit(frame, "y ~ x + z + educ | worker + firm", **options).results
        assert results.converged in (None, True)
        close(results.analytic.weight[0], [*peer.fit(left[["x", "z"]], left.y).coef_, 0], 1e-9)


def test_terms_that_the_effects_explain_are_aliased():
    frame = panel().eval("born = 1950 + worker * 0.37").eval("age = year - born")
    frame = frame.eval("shifted = x * 3 + born").eval("slight = born + 1e-6 * w")
    results = fit(frame, "y ~ born + age + x + shifted + slight | worker + year + firm").results
    assert results.aliased == ["born", "age", "shifted"]
    assert "absorbed effects explain them completely (aliased): born, age" in str(results.notes)


def test_weakly_connected_data_takes_the_coarse_solve(monkeypatch):
    frame = ring(workers=500, firms=200)
    expected = fit(frame, "y ~ x + C(firm) | worker").results.analytic
    monkeypatch.setattr(schur, "MAX_GROUPS", 30)
    monkeypatch.setattr(schur, "MAX_STEPS", 100)  # too few for the diagonal alone
    results = fit(frame, "y ~ x | worker + firm").results
    assert "effects_not_converged" not in notes(results)
    close(results.analytic.weight, expected.weight[:, :1], 1e-12)
    close(results.analytic.weight_se, expected.weight_se[:, :1], 1e-11)

    monkeypatch.setattr(schur, "MAX_GROUPS", 0)
    with pytest.warns(FitWarning, match="effects have not converged"):
        lit_linreg.fit(frame, "y ~ x | worker + firm")


def test_an_even_chain_converges(monkeypatch):
    row = np.arange(6000)
    frame = panel(6000).assign(worker=row // 4, firm=(row + 2) // 4)
    monkeypatch.setattr(schur, "MAX_STEPS", 300)  # the diagonal alone takes a step for each firm
    assert "effects_not_converged" not in notes(fit(frame, "y ~ x | worker + firm").results)


def test_a_new_level_gets_the_average_effect():
    frame = panel()
    model = fit(frame, "log(w) ~ x | worker + firm", sample_weight="year")
    known = model.predict(frame.assign(x=1, firm="f3"))
    with pytest.warns(FitWarning, match=r"worker \(2 levels: 77, \(missing\)\)"):
        new = model.predict(pd.DataFrame({"x": 1, "firm": "f3", "worker": [77, None], "year": 1}))
    close(new["predicted_log(w)"], np.average(known["predicted_log(w)"], weights=frame.year))
    held_out = fit(frame, "y ~ x | worker", split="group", split_by="worker", test_fraction=0.1)
    assert "worker (" in notes(held_out.results)["unseen_levels"]
    assert held_out.results.absorbed["worker"] < 40


def test_ids_are_the_same_however_a_table_holds_them():
    frame = panel()
    model = fit(frame, "y ~ x | worker")
    expected = model.predict(frame)
    text = frame.worker.astype(str)
    forms = [frame.worker * 1.0, text, " " + text + ".0", frame.worker.astype("category")]
    for worker in [*forms, text.astype("category"), frame.worker.astype("uint8")]:
        close(model.predict(frame.assign(worker=worker)), expected, 0)
    large = pa.table({"x": frame.x, "y": frame.y, "worker": 2**62 + frame.worker})
    assert fit(large, "y ~ x | worker").results.absorbed == {"worker": 40}
    gaps = fit(frame.assign(worker=frame.worker.mask(frame.index < 9)), "y ~ x | worker").results
    assert "(missing)" in notes(gaps)["level_named_missing"]


def test_an_absorbed_column_can_be_in_terms_and_filters():
    frame = panel()
    ours = fit(frame, "y ~ x:C(year) | year", where="year > 2001")
    theirs = fit(frame, "y ~ x:C(year) + C(year)", where="year > 2001")
    new = frame.query("year > 2001")
    close(ours.predict(new), theirs.predict(new))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model.loss huber", "only with --model.loss mse"),
        ("--model.bias false", "include a constant"),
        ("--data.folds 3", "--data.folds"),
        ("--analytic.standard_errors hc3", "Use hc1"),
        ("--analytic.influence true", "leverage"),
    ],
)
def test_what_is_not_built_is_refused_before_reading(refused, flags, expected):
    assert expected in refused(
        f"fit --data.path absent.csv --data.target y --data.absorb a {flags}"
    )


def test_nothing_predicts_without_the_effects_in_silence():
    frame = panel()
    model = fit(frame, "y ~ x | worker")
    with pytest.raises(InputError, match="errors of the absorbed effects"):
        model.predict(frame, interval=0.9)
    with pytest.raises(InputError, match="named columns"):
        model.predict(np.ones((3, 1)))
    bare = LinearRegression()
    bare.load_state_dict(model.state_dict())
    with pytest.raises(InputError, match="not in a state dict"):
        bare.predict(frame)
    with pytest.warns(FitWarning, match="in place of the absorbed effects of worker"):
        model.to_linear()
    pairs = TensorDataset(torch.tensor(frame[["x"]].to_numpy()), torch.tensor(frame.y.to_numpy()))
    for use in (trainer().predict, partial(trainer().test, verbose=False)):
        with pytest.warns(FitWarning, match="in place of the absorbed effects of worker"):
            use(model, DataLoader(pairs, batch_size=100))


def test_a_row_beyond_the_training_rows_warns():
    frame = panel().assign(fixed=20)
    model = fit(frame, "y ~ x + z + fixed | worker")
    model.predict(frame)
    with pytest.warns(FitWarning, match="z is over 100 standard deviations"):
        model.predict(frame.assign(z=frame.z * 10))
    with pytest.warns(FitWarning, match="fixed was constant"):
        model.predict(frame.assign(fixed=21))


def test_an_own_loss_is_refused():
    class Absolute(LinearRegression):
        def loss(self, prediction, y):
            return (prediction - y).abs()

    with pytest.raises(InputError, match=r"not with Absolute\.loss"):
        trainer().fit(Absolute(), Table(panel(), formula="y ~ x | worker"))


def test_many_levels_are_offered_absorbing():
    frame = pd.DataFrame({"x": np.arange(6000) % 7, "y": np.arange(6000) % 5})
    frame["user"] = [f"u{row % 5500}" for row in range(6000)]
    assert "absorb=" in notes(fit(frame, "y").results)["columns_left_out"]
    for formula in ("y ~ user", "y ~ C(x):user"):
        with pytest.raises(InputError, match="absorb="):
            fit(frame, formula)
    assert fit(frame, "y", absorb="user").results.absorbed == {"user": 5500}


def test_a_stock_trainer_keeps_the_effects_of_each_checkpoint(tmp_path):
    frame = panel()
    model = LinearRegression(tolerance=0)
    data = Table(frame, formula="y ~ x | worker", test_fraction=0, val_fraction=0.1)
    stock = trainer(enable_checkpointing=True, default_root_dir=tmp_path, max_epochs=2)
    quietly(stock.fit, model, data)
    loaded = LinearRegression.load_from_checkpoint(stock.checkpoint_callback.best_model_path)
    close(predictions(loaded, Table(frame)), quietly(model.predict, frame), 1e-14)
    (scores,) = quietly(trainer().validate, loaded, data, verbose=False)
    close(scores["val/loss"], stock.callback_metrics["val/loss"])


@pytest.mark.slow
def test_a_run_through_its_life(lit, refused):
    frame = panel(workers=90).replace({"firm": {"f1": "=1+1"}})
    frame.to_csv("t.csv", index=False)
    first = "fit --data.path t.csv --data.target y --data.absorb worker,firm --data.cluster region"
    first += " --data.memory_mb 0.001 --data.cache_dir kept"
    lit(f"{first} --trainer.max_epochs 1 --run_dir runs/panel")
    assert "has changed" in refused("fit --ckpt_path runs/panel --data.absorb worker")
    out = lit("fit --ckpt_path runs/panel --trainer.max_epochs 100 --run_dir runs/panel").prose
    assert "Absorbed fixed effects: worker (" in out
    assert "Within R2" in out
    results = saved("runs/panel")
    assert results["converged"]

    lit("test --ckpt_path runs/panel --output scores.json")
    close(saved(".", "scores.json")["r2"], results["sgd"]["test"]["r2"])
    frame.assign(worker=frame.worker[::-1].to_numpy()).to_csv("t.csv", index=False)
    assert "has changed" in refused("test --ckpt_path runs/panel")

    lit("predict --ckpt_path runs/panel --data.path t.csv")
    model = saved("runs/panel", "model.json")
    effects = pd.read_csv("runs/panel/effects.csv")
    assert (model["format"], model["absorbed"]) == (2, ["worker", "firm"])
    assert "'=1+1" in effects.level.tolist()
    rows = pd.read_csv("t.csv", dtype={"worker": str})
    names = {"pd": pd, "rows": rows, "saved": model, "folder": "runs/panel"}
    names["predicted"] = (
        rows[model["terms"]].to_numpy() @ np.transpose(model["weight"]) + model["bias"]
    )
    exec(
        blocks("docs/guides/effects.md")[-1][1].partition("# The effects")[2].partition("\n")[2],
        names,
    )
    close(names["predicted"], pd.read_csv("predictions.csv"), 1e-9)
