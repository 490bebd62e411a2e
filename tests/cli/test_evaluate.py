"""The commands that use a trained model: `validate`, `test` and `predict`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.support import close, design, finish, houses, saved, start

FIT = "fit --data.path train.csv --data.target price --data.drop w,street --run_dir run"
TEST = "test --ckpt_path run/model.ckpt --output run/scores.json"
PREDICT = "predict --ckpt_path run/model.ckpt --data.path new.csv"
TRAIN = houses()
NEW = houses(9, seed=1)
BEST = np.linalg.lstsq(design(TRAIN), TRAIN.price, rcond=1e-15)[0]


@pytest.fixture(autouse=True)
def files():
    TRAIN.to_csv("train.csv", index=False)
    NEW.to_csv("new.csv", index=False)


@pytest.fixture
def run(lit):
    """Fit every row analytically into run/, and delete the training file."""
    lit(f"{FIT} --data.test_fraction 0 --model.solver analytic")
    Path("train.csv").unlink()


def predicted():
    """Return the predicted prices in predictions.csv."""
    return pd.read_csv("predictions.csv", skip_blank_lines=False).predicted_price


@pytest.mark.slow
def test_fit_then_test_and_predict_in_new_processes():
    outcomes = [finish(start(FIT)), finish(start(TEST)), finish(start(PREDICT, fresh=True))]
    assert [outcome.err for outcome in outcomes] == ["", "", ""]
    fit = saved()["sgd"]
    close(saved(name="scores.json")["mse"], fit["test"]["mse"])
    close(predicted(), design(NEW) @ np.r_[fit["bias"], fit["weight"][0]])
    assert {p.name for p in Path().iterdir()} == {"train.csv", "new.csv", "predictions.csv", "run"}


@pytest.mark.slow
def test_the_split_comes_from_the_checkpoint_and_flags_win(lit):
    lit(f"{FIT} --data.seed 5 --data.test_fraction 0.3 --data.val_fraction 0.1")
    for command, split in [("test", "test"), ("validate", "val")]:
        assert "Warning" not in lit(TEST.replace("test", command)).out
        close(saved(name="scores.json")["mae"], saved()["sgd"][split]["mae"])
    assert "may include training rows" in lit(f"{TEST} --data.seed 6").prose


@pytest.mark.slow
@pytest.mark.parametrize("data", ["Boston", "Synthetic --data.noise 1 --data.test_fraction 0.3"])
def test_built_in_data(lit, data):
    lit(f"fit --data {data} --run_dir run")
    lit(TEST)
    close(saved(name="scores.json")["mse"], saved()["sgd"]["test"]["mse"])
    lit("predict --ckpt_path run/model.ckpt --config run/config.yaml")
    assert len(pd.read_csv("predictions.csv")) == sum(saved()["rows"].values())


def test_a_path_means_all_of_its_rows(run, lit):
    lit(f"{TEST} --data.path new.csv")
    close(saved(name="scores.json")["mse"], ((design(NEW) @ BEST - NEW.price) ** 2).mean(), 1e-8)


@pytest.mark.slow
def test_a_changed_training_file_has_no_held_out_rows(lit, refused):
    lit(FIT)
    TRAIN[::-1].to_csv("train.csv", index=False)
    assert "has changed since the fit" in refused(TEST)


@pytest.mark.slow
def test_other_rows_would_make_another_split(lit):
    TRAIN.assign(area=TRAIN.area.where(TRAIN.index > 2)).to_csv("train.csv", index=False)
    lit(FIT)
    assert "may include training rows" in lit(f"{TEST} --data.missing mean").prose


def test_columns_match_by_name(run, lit):
    changed = NEW.drop(columns="price").assign(extra="?").iloc[:, ::-1].rename(columns=str.upper)
    changed.to_csv("new.csv", sep=";", decimal=",", date_format="%d.%m.%Y", index=False)
    lit(PREDICT)
    close(predicted(), design(NEW) @ BEST, 1e-9)


def test_a_row_out_for_each_row_in(run, lit):
    new = NEW.assign(id=[f"0{n}" for n in range(9)])
    new.loc[[0, 8], "area"] = np.nan
    new.loc[3, "district"] = "Mars"
    new.to_csv("new.csv", index=False)
    prose = lit(f"{PREDICT} --keep id").prose
    terms = design(new)
    terms[3, 3:5] = design(TRAIN)[:, 3:5].mean(0)
    close(predicted(), terms @ BEST, 1e-9)
    assert pd.read_csv("predictions.csv", dtype=str).id.tolist() == new.id.tolist()
    assert "There is no prediction for 2 rows with missing values: area (2)" in prose
    assert "district (1 row: Mars)" in prose
    lit(f"{PREDICT} --data.missing mean --keep id --output out.parquet")
    terms[[0, 8], 1] = TRAIN.area.mean()
    close(pd.read_parquet("out.parquet").predicted_price, terms @ BEST, 1e-9)


def test_a_formula_stays_text(run, lit):
    cells = ["=1+1", "@SUM(A1)", "+cmd", "-x", "\t=1", "-1.5", "a,b", 'say "hi"', "x\ny"]
    NEW.assign(**{"=name": cells}).to_csv("new.csv", index=False)
    lit(f"{PREDICT} --keep =name")
    expected = ["'" + cell for cell in cells[:5]] + cells[5:]
    assert pd.read_csv("predictions.csv")["'=name"].tolist() == expected


def test_a_failure_leaves_the_old_output(run, refused):
    Path("predictions.csv").write_text("old")
    NEW.astype(str).assign(rooms=[*"12345678", "many"]).to_csv("new.csv", index=False)
    assert "column 'rooms', data row 9 (line 10): 'many'" in refused(PREDICT)
    assert Path("predictions.csv").read_text() == "old"
    assert not list(Path().glob(".*"))


@pytest.mark.slow
def test_refusals(run, refused):
    NEW.drop(columns="rooms").to_csv("short.csv", index=False)
    NEW.drop(columns="price").to_csv("blind.csv", index=False)
    for line, message in [
        ("test --data Boston", "--ckpt_path"),
        ("predict --ckpt_path last", "no checkpoint file last"),
        (TEST, "no longer exists"),
        (f"{TEST} --data.path blind.csv", "no column 'price'"),
        (f"{PREDICT} --data.path short.csv", "no column 'rooms'"),
        (f"{PREDICT} --keep nothing", "no column 'nothing'"),
        (f"{PREDICT} --output new.csv", "overwrite an input"),
        (f"{PREDICT} --output out.xlsx", ".csv, .tsv or .parquet"),
        (f"{PREDICT} --interval 95", "between 0 and 1"),
        (f"{PREDICT} --model.ridge 1", "fixed by the fit"),
        (f"{PREDICT} --data.drop area", "fixed by the fit"),
    ]:
        assert message in refused(line)


@pytest.mark.slow
def test_unconverged_weights_are_flagged_when_used(lit):
    lit(f"{FIT} --trainer.max_epochs 1")
    assert "has not converged" in lit(PREDICT).prose


class Trap:
    """Creates the file "sprung" if it is ever unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"state_dict": c["state_dict"]}, "not a lit-linreg checkpoint"),
        (lambda c: torch.ones(1), "not a lit-linreg checkpoint"),
        (lambda c: c | {"lit_linreg": c["lit_linreg"] | {"format": 99}}, "newer lit-linreg"),
        (lambda c: c | {"extra": Trap()}, "cannot be loaded"),
        (lambda c: c | {"hyper_parameters": {"_instantiator": "os.mkdir"}}, "names code"),
    ],
)
def test_a_checkpoint_that_is_not_ours(run, refused, change, message):
    torch.save(change(torch.load("run/model.ckpt")), "run/model.ckpt")
    assert message in refused(PREDICT)
    assert not Path("sprung").exists()


def test_a_truncated_or_damaged_checkpoint(run, refused):
    path = Path("run/model.ckpt")
    whole = path.read_bytes()
    weight = np.array(saved()["analytic"]["weight"]).tobytes()
    for damaged in (b"", whole[: len(whole) // 2], whole.replace(weight, weight[::-1])):
        path.write_bytes(damaged)
        assert "truncated or damaged" in refused(PREDICT)
