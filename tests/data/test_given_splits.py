"""`--data.test_path` and `--data.val_path`: rows that are already set aside."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.linear_model import Ridge

import lit_linreg
from lit_linreg import FitWarning, InputError, Table
from lit_linreg.engine.tables.given_splits import pooled_notes
from tests.support import (
    agree,
    analytic,
    close,
    design,
    finish,
    fitted,
    houses,
    notes,
    saved,
    start,
    trainer,
    with_bias,
)

pytestmark = pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")
PLAIN = {"target": "price", "drop": "w,street"}
FIT = "fit --data.path train.csv --data.target price --data.drop w,street --run_dir run"
GIVEN = {"val_path": "val.csv", "test_path": "test.csv"}
BOTH = "--data.test_path test.csv --data.val_path val.csv"


@pytest.fixture
def tables(own_folder):
    """Write train.csv, val.csv and test.csv, and return their frames in that order."""
    frames = {"train": houses(90), "val": houses(25, seed=1), "test": houses(31, seed=2)}
    for name, frame in frames.items():
        frame.to_csv(f"{name}.csv", index=False)
    return frames.values()


def awkward_test_rows():
    """Return test rows from which a fit would learn other levels, means, knots and types."""
    test = houses(40, seed=2)
    test["area"] = (3 * test.area).mask(test.index % 9 == 0)
    test["rooms"] += 2
    test.loc[:4, "district"] = "Airport"
    test["street"] += 3
    return test[test.columns[::-1]]


def test_the_scores_are_those_of_numpy(tables):
    train, val, test = tables
    data = Table("train.csv", "price", drop="street", sample_weight="w", **GIVEN)
    results = analytic(data)
    root = np.sqrt(train.w.to_numpy())
    expected = np.linalg.lstsq(design(train) * root[:, None], train.price * root)[0]
    close(with_bias(results.analytic), expected, 1e-8)
    assert results.rows == {"train": 90, "val": 25, "test": 31, "dropped": 0}
    for scores, frame in ((results.analytic.val, val), (results.analytic.test, test)):
        errors = frame.price - design(frame) @ expected
        close(scores.mse, np.average(errors**2, weights=frame.w), 1e-8)


@pytest.mark.parametrize("memory_mb", [256, 1e-4])
@pytest.mark.parametrize(
    ("options", "model_options"),
    [
        (PLAIN | {"missing": "mean"}, {"solver": "sgd"}),
        (PLAIN | {"where": "rooms > 3", "folds": 3}, {"lasso": "auto"}),
        ({"formula": "log(price) ~ ns(area, 3) + C(rooms) + district", "cluster": "street"}, {}),
        ({"formula": "price ~ area + rooms | street + district", "sample_weight": "w"}, {}),
        ({"target": "district", "features": "area,price"}, {}),
        (PLAIN | {"split": "time", "split_by": "sold", "val_fraction": 0.2}, {"loss": "huber"}),
    ],
)
def test_nothing_is_learned_from_the_test_rows(options, model_options, memory_mb):
    houses(90).to_parquet("train.parquet")
    awkward_test_rows().to_parquet("test.parquet")
    options = options | {"memory_mb": memory_mb, "cache_dir": "cache"}
    model_options = {"solver": "analytic"} | model_options
    alone = fitted(Table("train.parquet", test_fraction=0, **options), **model_options)
    model = fitted(Table("train.parquet", test_path="test.parquet", **options), **model_options)
    assert model.schema.to_dict() == alone.schema.to_dict()
    for name, values in alone.state_dict().items():
        assert name == "_extra_state" or values.equal(model.state_dict()[name])
    np.testing.assert_array_equal(
        model.results.analytic.weight_se, alone.results.analytic.weight_se
    )

    (scores,) = trainer().test(alone, Table("test.parquet"), verbose=False)
    final = model.results.sgd or model.results.analytic
    close(final.test.mse.mean(), scores["test/mse"])
    unseen = [each for each in model.results.notes if each.code.startswith("unseen")]
    assert unseen
    assert all(each.message.startswith("In the test rows") for each in unseen)


def test_absorbed_effects_are_matched_by_their_ids():
    train = houses(90)
    test = houses(40, seed=2).query("street > 3")
    results = lit_linreg.fit(train, "price ~ area | street", test_path=test).results

    def with_dummies(frame):
        return np.column_stack([frame.area, np.eye(9)[frame.street]])

    expected = np.linalg.lstsq(with_dummies(train), train.price)[0]
    errors = test.price - with_dummies(test) @ expected
    close(results.analytic.test.mse, np.mean(errors**2), 1e-8)


def test_a_wide_table_takes_given_rows():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=6500), "user": np.arange(6500) % 5200})
    frame["y"] = frame.x + frame.user % 3
    train, test = frame[:6000], frame[6000:]
    model = lit_linreg.fit(train, "y", categorical="user", ridge=2.0, test_path=test)
    assert len(model.results.terms) == 5201
    close(model.results.analytic.test.mse, np.mean((model.predict(test).squeeze() - test.y) ** 2))


def test_ridge_is_chosen_on_the_given_validation_rows():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(90, 20))).add_prefix("x")
    frame["y"] = frame.x0 + 2 * random.normal(size=90)
    train, val = frame[:40], frame[40:]
    results = lit_linreg.fit(train, "y", ridge="auto", val_path=pl.DataFrame(dict(val))).results

    def error(alpha):
        model = Ridge(alpha).fit(train.drop(columns="y"), train.y)
        return np.mean((model.predict(val.drop(columns="y")) - val.y) ** 2)

    (alpha,) = results.ridge
    close(results.analytic.val.mse, error(alpha))
    assert error(alpha) < min(error(alpha / 2), error(alpha * 2))
    assert alpha != lit_linreg.fit(train, "y", ridge="auto").results.ridge


def test_the_other_fraction_keeps_its_default(tables):
    rows = analytic(Table("train.csv", **PLAIN, val_path="val.csv")).rows
    assert rows == {"train": 72, "val": 25, "test": 18, "dropped": 0}


@pytest.mark.slow
def test_a_saved_run_scores_the_given_rows_without_its_training_file(tables, lit, monkeypatch):
    prose = lit(f"{FIT} {BOTH}").prose
    assert "Validation rows: val.csv. Test rows: test.csv." in prose
    results = saved()
    assert (results["val_data"], results["test_data"]) == ("val.csv", "test.csv")
    lit("fit --config run/config.yaml --run_dir again")
    agree(results, saved("again"))
    assert "31 held-out rows" in lit("test --ckpt_path run --config run/config.yaml").out
    assert "all 90 rows" in lit("test --ckpt_path run --data.path train.csv").out
    assert "all 25 rows" in lit("test --ckpt_path run --data.test_path val.csv").out

    Path("train.csv").unlink()
    monkeypatch.chdir("again")
    for command, split, rows in (("test", "test", 31), ("validate", "val", 25)):
        out = lit(f"{command} --ckpt_path ../run").out
        assert f"{rows} held-out rows" in out
        assert f"{results['sgd'][split]['rmse'][0]:.6g}" in out


@pytest.mark.parametrize("solver", ["sgd", "analytic"])
@pytest.mark.slow
def test_a_gpu_agrees_with_the_cpu(gpu, tables, lit, solver):
    line = f"{FIT} {BOTH} --data.drop w --data.absorb street --model.solver {solver}"
    lit(f"{line} --trainer.max_epochs 2 --trainer.accelerator cpu --run_dir cpu")
    assert "Ran on cuda:0" in lit(f"{line} --trainer.max_epochs 2").out
    agree(saved("cpu"), saved())


@pytest.mark.slow
def test_the_config_of_a_subclass_runs_again(tables, lit):
    Path("own_table.py").write_text("from lit_linreg import Table\nclass Own(Table): ...\n")
    lit(f"fit --data own_table.Own {FIT.removeprefix('fit')} {BOTH} --model.solver analytic")
    lit("fit --config run/config.yaml --run_dir again")
    agree(saved(), saved("again"))


def test_a_fit_from_python_stores_the_path(tables, lit):
    lit_linreg.fit("train.csv", **PLAIN, test_path=Path("test.csv")).save("run")
    assert "31 held-out rows" in lit("test --ckpt_path run").out


def test_predict_does_not_ignore_the_flag_of_a_given_table(tables, refused):
    lit_linreg.fit("train.csv", **PLAIN, test_path="test.csv").save("run")
    for flag in ("--data.test_path", "--data.val_path"):
        message = refused(f"predict --ckpt_path run {flag} test.csv")
        assert f"takes no {flag}. Name the rows with --data.path" in message


@pytest.mark.parametrize(("command", "split"), [("test", "test"), ("validate", "val")])
def test_two_tables_to_score_are_refused(tables, lit, refused, command, split):
    lit_linreg.fit("train.csv", **PLAIN, **GIVEN).save("run")
    houses(17, seed=3).to_csv("new.csv", index=False)
    table = {"class_path": "lit_linreg.Table", "init_args": {"path": "new.csv"}}
    Path("new.yaml").write_text(json.dumps({"data": table}))
    line = f"{command} --ckpt_path run"
    for other in ("--data.path new.csv", "--data.path train.csv", "--config new.yaml"):
        message = refused(f"{line} {other} --data.{split}_path {split}.csv")
        assert f"given both --data.path and --data.{split}_path" in message

    line += " --config run/config.yaml"
    assert f"{len(pd.read_csv(f'{split}.csv'))} held-out rows" in lit(line).out
    assert "all 17 rows" in lit(f"{line} --data.path new.csv").out
    assert "all 17 rows" in lit(f"{line} --data.{split}_path new.csv").out
    train = Path("train.csv").resolve()
    # The config file has absolute paths, so in each pair one flag only repeats it.
    for path, given in [("new.csv", Path(f"{split}.csv").resolve()), (train, "new.csv")]:
        message = refused(line, f"--data.path={path}", f"--data.{split}_path", str(given))
        assert f"given both --data.path and --data.{split}_path" in message


def test_a_changed_file_is_noticed(tables, lit, refused):
    lit(f"{FIT} {BOTH} --trainer.max_epochs 2")
    lit("fit --ckpt_path run --run_dir run --trainer.max_epochs 3")
    houses(31, seed=3).to_csv("test.csv", index=False)
    assert "(--data.test_path) has changed since the fit" in refused("test --ckpt_path run")
    assert "the rows of --data.test_path" in refused("fit --ckpt_path run --trainer.max_epochs 9")
    assert "would overwrite" in refused("validate --ckpt_path run --output test.csv")
    assert "--data.val_path was fixed" in refused("test --ckpt_path run --data.val_path x.csv")


def test_the_cache_follows_both_files(tables):
    train, val, _ = tables

    def val_mse(memory_mb):
        options = {"memory_mb": memory_mb, "cache_dir": f"cache{memory_mb}"}
        data = Table("train.csv", **PLAIN, val_path="val.csv", **options)
        return analytic(data).analytic.val.mse

    first = val_mse(1e-4)
    assert len(list(Path("cache0.0001").glob("*/about.json"))) == 2
    assert val_mse(1e-4) == first
    train[train.columns[::-1]].to_csv("train.csv", index=False)
    close(val_mse(1e-4), first)
    val[:20].to_csv("val.csv", index=False)
    close(val_mse(1e-4), val_mse(256))


def test_a_new_fit_checks_a_streamed_frame_of_test_rows_again(tables):
    values = np.random.default_rng(0).integers(0, 9, size=(3, 50)).astype(float)
    test = pd.DataFrame(values.T, columns=["area", "price", "street"], copy=False)
    data = Table("train.csv", formula="price ~ area | street", test_path=test)
    assert analytic(data).rows["test"] == 50
    values[1, 0] = np.nan
    assert analytic(data).rows["test"] == 49


def test_the_test_rows_may_be_piped_in(tables, lit, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("test.csv").read_bytes())))
    lit(f"{FIT} --model.solver analytic --data.cache_dir cache --data.test_path -")
    assert saved()["rows"]["test"] == 31


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{BOTH} --data.test_fraction 0.2", "--data.test_fraction must be 0 or left out, not 0.2"),
        (f"{BOTH} --data.val_fraction 0.1", "--data.val_fraction must be 0"),
        ("--data.val_path none.csv", "There is no file none.csv (--data.val_path)"),
        ("--data.test_path test.csv --data.path t*.csv", "--data.path includes it too"),
        ("--data.val_path val.csv --data.test_path [tv][ea]*.csv", "--data.val_path includes it"),
        (
            f"{BOTH} --data.split group --data.split_by street",
            "because --data.test_path gives the test",
        ),
        ("--data.val_path=", "--data.val_path is empty"),
        ("--data.test_path x.npy", "--data.test_path cannot be used with .npy"),
        (
            f"{BOTH} --data.path x.npy --data.target y.npy",
            "--data.val_path cannot be used with .npy",
        ),
        ("--data.test_path - --data.path -", "Only one of the tables can come from a pipe"),
    ],
)
def test_contradictions_are_refused_before_any_row_is_read(flags, message, refused):
    for name in ("train.csv", "val.csv", "test.csv", "x.npy", "y.npy"):
        Path(name).touch()
    assert message in refused(f"{FIT} {flags}")


def test_python_refuses_the_default_fraction_if_it_is_written(tables):
    with pytest.raises(InputError, match="test_fraction must be 0"):
        Table("train.csv", "price", test_fraction=0.2, test_path="test.csv")


def test_an_error_names_the_given_table_and_its_row(tables, refused):
    train, _, test = tables
    test = test.astype({"rooms": object})
    test.loc[6, "rooms"] = "many"
    test.to_csv("test.csv", index=False)
    assert "test.csv, column 'rooms', data row 7 (line 8)" in refused(f"{FIT} {BOTH}")
    with pytest.raises(InputError, match=r"In the test rows \(test_path=\): .*'price'"):
        lit_linreg.fit(train, "price", test_path=train.drop(columns="price"))


def test_a_copy_of_the_training_rows_draws_a_warning():
    with pytest.warns(FitWarning, match="are the same as the training rows"):
        lit_linreg.fit(houses(), "price", test_path=houses())


def test_a_folder_of_splits_is_pooled_with_a_warning():
    for seed, name in enumerate(["train", "test"]):
        Path(f"all/split={name}").mkdir(parents=True)
        houses(30, seed).to_parquet(f"all/split={name}/part-0.parquet")
    with pytest.warns(FitWarning, match="split=train and split=test look like ready-made splits"):
        results = lit_linreg.fit("all", "price ~ area").results
    assert results.rows["train"] == 60
    results = lit_linreg.fit("all", "price ~ area", where="split == 'train'").results
    assert "splits_pooled" not in notes(results)


@pytest.mark.parametrize(
    ("files", "is_pooled"),
    [
        ("d/train-00000-of-00002-3fa9.parquet d/test-00000-of-00001-77bc.parquet", True),
        ("d/train/part-0.csv d/validation/part-0.csv", True),
        ("d.zip/Train.csv d.zip/Test.csv", True),
        ("s3://b/housesTrain.csv.gz s3://b/housesDev.csv", True),
        ("d/adult.train d/adult.test", True),
        ("d/2024/X_train1.csv d/2025/X_val.csv", True),
        ("d/trainset.csv d/test_with_labels.csv", True),
        ("d/train.csv d/latest.csv", False),
        ("d/training_hours.csv d/test_scores.csv", False),
        ("d/constraints.csv d/test.csv", False),
        ("test/train-0.csv test/train-1.csv", False),
        ("d/train_test_0.csv d/train_test_1.csv", False),
        ("d/test.csv d/validation.csv", False),
    ],
)
def test_which_names_are_splits(files, is_pooled):
    assert bool(pooled_notes(files.split())) == is_pooled


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["sgd", "analytic"])
def test_three_ranks_agree_with_one(solver, lit):
    houses(90).to_parquet("train.parquet", row_group_size=20)
    houses(2, seed=1).to_parquet("val.parquet")
    awkward_test_rows().to_parquet("test.parquet", row_group_size=25)
    line = (
        "fit --data.path train.parquet --data.target price --data.drop w --data.absorb street "
        "--data.val_path val.parquet --data.test_path test.parquet --data.memory_mb 0.0001 "
        f"--data.cache_dir cache --model.solver {solver} --trainer.accelerator cpu"
    )
    lit(f"{line} --run_dir one")
    finish(start(f"{line} --run_dir three --trainer.devices 3"))
    agree(saved("one"), saved("three"))


def test_runs_on_the_same_given_rows_compare(tables):
    train, _, test = tables
    other_rows = houses(len(test), seed=3)
    whole, part, other = (
        lit_linreg.fit(rows, **PLAIN, test_path=given)
        for rows, given in [(train, test), (train[:60], test), (train, other_rows)]
    )
    assert lit_linreg.compare(whole, part).warnings == []
    assert "different rows" in lit_linreg.compare(whole, other).warnings[0]
