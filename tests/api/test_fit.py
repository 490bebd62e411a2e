"""`lit_linreg.fit`, and predicting with and saving the model that it returns."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.api as sm
import torch

from lit_linreg import FitWarning, InputError, LinearRegression, fit, solve
from tests.support import close, design, houses, saved, with_bias

TRAIN = houses().drop(columns=["w", "street"])
NEW = houses(5, seed=1).set_axis(list("edcba"))
THEIRS = sm.OLS(TRAIN.price, design(TRAIN)).fit(method="qr")


def test_two_lines_print_and_write_nothing(capfd):
    state = torch.get_rng_state()
    model = fit(TRAIN, "price")
    predicted = model.predict(NEW, interval=0.9)
    close(with_bias(model.results.analytic), THEIRS.params, 1e-8)
    theirs = THEIRS.get_prediction(design(NEW))
    close(predicted, np.column_stack([theirs.predicted, theirs.conf_int(True, 0.1)]), 1e-8)
    assert list(predicted) == ["predicted_price", "lower_price", "upper_price"]
    assert predicted.index.equals(NEW.index)
    assert (model.results.solver, model.results.rows["test"]) == ("analytic", 0)
    assert (capfd.readouterr(), list(Path().iterdir())) == (("", ""), [])
    assert torch.get_rng_state().equal(state)
    assert "<table" in model.results._repr_html_()
    assert pickle.loads(pickle.dumps(model)).predict(NEW).equals(model.predict(NEW))


def test_options_reach_the_data_the_model_and_the_errors():
    options = {"drop": "sold", "test_fraction": 0.2, "split": "ordered"}
    results = fit(TRAIN, "price", solver="sgd", standard_errors="hc3", **options).results
    theirs = sm.OLS(TRAIN.price[:48], design(TRAIN)[:48, :-1]).fit(cov_type="HC3")
    close(with_bias(results.analytic, "_se"), theirs.bse, 1e-8)
    assert results.converged


def test_arrays():
    x = design(TRAIN)[:, 1:]
    y = TRAIN.price.to_numpy()
    model = fit(x, y, sample_weight=np.ones(len(x)))
    for new in (x, torch.tensor(x), pd.DataFrame(x, columns=list("abcde"))):
        close(model.predict(new).predicted_y, THEIRS.fittedvalues, 1e-9)
    close(fit([0, 1, 2], [1, 3, 5]).predict([10]), [[21]])


def test_a_row_that_cannot_be_predicted_keeps_its_place():
    model = fit(TRAIN, "price")
    new = NEW.assign(area=NEW.area.mask(NEW.index == "d"))
    new.loc["b"] = None
    with pytest.warns(FitWarning, match="There is no prediction for 2 rows"):
        predicted = model.predict(new).predicted_price
    assert predicted.isna().tolist() == [False, True, False, True, False]
    filled = model.predict(new.drop("b"), missing="mean", keep="rooms")
    close(filled.predicted_price["d"], model.predict(NEW.assign(area=TRAIN.area.mean())).iloc[1, 0])
    assert filled.rooms.tolist() == new.rooms.dropna().tolist()


def test_a_row_beyond_the_training_rows_warns():
    with pytest.warns(FitWarning, match="fixed was constant"):
        fit(TRAIN.assign(fixed=20), "price").predict(NEW.assign(fixed=900))


def test_terms_are_what_the_layer_takes():
    model = fit(TRAIN, "price")
    terms = model.to_terms(NEW)
    close(terms, design(NEW)[:, 1:])
    close(model.to_linear()(torch.tensor(terms.to_numpy())).detach(), model.predict(NEW), 1e-9)
    with pytest.raises(InputError, match="needs a frame"):
        model.predict(terms.to_numpy())


@pytest.mark.slow
def test_a_run_saved_from_a_path_serves_the_command_line(lit, monkeypatch):
    TRAIN.to_csv("t.csv", index=False)
    model = fit("t.csv", "price", test_fraction=0.3, seed=4, ridge=2)
    model.save("runs/houses")
    monkeypatch.chdir("runs")
    lit("test --ckpt_path houses --output scores.json")
    close(saved(".", "scores.json")["mse"], model.results.analytic.test.mse)
    lit("fit --config houses/config.yaml --run_dir again")
    assert saved("again")["analytic"] == saved("houses")["analytic"]
    assert {path.name for path in Path("again").iterdir()} > {
        p.name for p in Path("houses").iterdir()
    }
    with pytest.raises(InputError, match="already used"):
        model.save("houses")


@pytest.mark.slow
def test_a_run_saved_from_a_frame_asks_for_a_path(lit, refused):
    with pytest.warns(FitWarning, match="raise max_epochs="):
        model = fit(TRAIN, "price", solver="sgd", max_epochs=2)
    model.save("run")
    TRAIN.to_parquet("t.parquet")
    for line in ("predict --ckpt_path run", "fit --config run/config.yaml"):
        assert "--data.path" in refused(line)
    assert (
        "not converged" in lit("predict --ckpt_path run --data.path t.parquet --interval 0.9").prose
    )
    with pytest.warns(FitWarning, match="not converged"):
        expected = LinearRegression.load_from_checkpoint("run").predict(TRAIN, 0.9)
    pd.testing.assert_frame_equal(pd.read_csv("predictions.csv"), expected)
    lit("fit --ckpt_path run --data.path t.parquet --trainer.max_epochs 99 --run_dir run")
    assert saved()["converged"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(TRAIN, "price", ridge=-1), "^ridge= must be"),
        (lambda: solve([1, 2], [1, 2], ridge=-1), "^ridge= must be"),
        (lambda: fit(TRAIN, "price", test_fraction=1), "test_fraction="),
        (lambda: fit(TRAIN, "price", standard_errors="cluster"), "with cluster="),
        (lambda: fit(TRAIN, "price", rigde=1), "Did you mean ridge="),
        (lambda: fit(TRAIN, "prize"), "Did you mean 'price'"),
        (lambda: fit(TRAIN, "price", lr=0.1), 'Add solver="sgd"'),
        (lambda: fit(TRAIN, "price", batch_size=8), 'Add solver="sgd"'),
        (lambda: fit(TRAIN, "price", solver="analytic", lr_scheduler=print), "^lr_scheduler= has"),
        (lambda: fit(TRAIN[["area"]], TRAIN.price[::-1]), "different indexes"),
        (lambda: fit(TRAIN), "Name what to predict"),
        (lambda: fit(np.ones((3, 2)), "y"), r"fit\(x, y\)"),
        (lambda: fit([1, 2], [1, 2], drop="a"), "for a table"),
        (lambda: fit(TRAIN, "price", split="ordered"), "nothing to split"),
        (lambda: fit(TRAIN, "price").predict(NEW, interval=95), "^interval= must be a level"),
        (lambda: LinearRegression().predict(NEW), "no weights yet"),
    ],
)
def test_errors_spell_options_as_python_does(call, message):
    with pytest.raises(InputError, match=message) as caught:
        call()
    assert "--" not in str(caught.value)


def test_so_do_warnings_and_the_summary():
    with pytest.warns(FitWarning, match='Try ridge="auto"'):
        results = fit(np.eye(3), [1, 2, 4]).results
    assert "--" not in str(results)


def test_a_streamed_formula_is_scored_against_its_own_targets():
    TRAIN.to_parquet("t.parquet")
    options = {"test_fraction": 0.2, "memory_mb": 0.001, "cache_dir": "cache"}
    streamed = fit("t.parquet", "price ~ area + rooms", **options).results.analytic
    plain = fit(TRAIN, "price", features="area,rooms", test_fraction=0.2).results.analytic
    close([streamed.train.mse, streamed.test.mse], [plain.train.mse, plain.test.mse])


def test_a_dict_and_no_rows_can_be_predicted():
    model = fit(TRAIN, "price", features="area,rooms")
    close(model.predict(NEW.to_dict("list")), model.predict(NEW))
    assert model.predict(NEW[:0], interval=0.9).shape == (0, 3)


def test_a_stream_that_can_be_read_only_once_takes_a_formula():
    stream = pa.table(TRAIN).to_reader()
    found, expected = (fit(each, "price ~ area").results.analytic for each in (stream, TRAIN))
    close(found.weight, expected.weight)
