import numpy as np
import pandas as pd
import pytest

import lit_linreg
from lit_linreg import FitWarning, InputError, Table
from tests.formulas.test_fitting import fit, quietly
from tests.support import agree, close, houses, notes, saved, trainer

WHERE = "rooms > 1 and district != 'North' and sold < '2024-10-01'"


@pytest.mark.parametrize("target", ["price", "log(price) ~ ns(area, 2) + district"])
def test_it_is_the_fit_of_those_rows_alone(target):
    frame = houses(200)
    frame.loc[::7, "area"] = np.nan
    frame.loc[::11, "w"] = 0
    kept = frame.query(WHERE)
    frame.loc[frame.rooms == 1, ["price", "area", "w"]] = [-1, np.inf, -1]  # of no concern
    options = {"test_fraction": 0.2, "sample_weight": "w"}
    filtered = fit(frame, target, where=WHERE, **options).results.to_dict()
    alone = fit(kept, target, **options).results.to_dict()
    assert filtered["rows"].pop("excluded") == 200 - len(kept)
    alone["rows"].pop("excluded", None)
    assert filtered["rows"]["dropped"] > 0
    agree(alone, filtered)


def test_rows_that_it_cannot_decide_are_left_out_with_a_note():
    frame = houses().astype({"rooms": float})
    frame.loc[:9, "rooms"] = np.nan
    results = fit(frame, "price ~ area", where="rooms < 4 or w == 3").results
    undecided = (frame.w[:10] != 3).sum()
    assert results.rows["train"] == len(frame.query("rooms < 4 or w == 3"))
    assert results.rows["dropped"] == 0
    assert f"In {undecided} of them" in notes(results)["where_undecided"]
    assert "values_filled" not in notes(results)


def test_labels_that_are_numbers_or_truths():
    frame = houses().assign(
        new=lambda rows: rows.rooms > 2, zip=lambda rows: "0" + rows.street.astype(str)
    )
    for where, options in (("new", {}), ("new == true", {"categorical": "new"})):
        assert (
            fit(frame, "price ~ area", where=where, **options).results.rows["train"]
            == frame.new.sum()
        )
    rows = fit(frame, "price ~ area", where="zip in (3, '04')").results.rows
    assert rows["train"] == frame.street.isin([3, 4]).sum()


def test_a_count_is_not_a_truth():
    for where in ("rooms", "area > 0 and not rooms"):
        with pytest.raises(InputError, match="neither true nor false"):
            lit_linreg.fit(houses(), "price", where=where)


def test_it_can_leave_out_a_row_of_totals():
    frame = houses()[["district", "area", "price"]]
    frame.loc[61] = ["Total", frame.area.sum(), frame.price.sum()]
    frame.to_csv("t.csv", index=False)
    with pytest.raises(InputError, match="totals"):
        fit("t.csv", "log(price) ~ area")
    assert fit("t.csv", "price", where="district != 'Total'").results.rows["train"] == 61


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("district != 'north'", "Did you mean 'North'?"),
        ("district == North", "quotes: 'North'"),
        ("romos > 1", "Did you mean 'rooms'?"),
        ("rooms = 1", "write =="),
        ("rooms + 1", "neither true nor false"),
        ("sold > 2023", "year(...)"),
        ("rooms > 99", "meets the condition"),
    ],
)
def test_refusals(where, expected):
    with pytest.raises(InputError, match=r"^where=") as refusal:
        lit_linreg.fit(houses(), "price", where=where)
    assert expected in str(refusal.value)


def test_it_holds_for_scoring_and_not_for_predicting():
    model = fit(houses(200), "price ~ area", where=WHERE)
    new = houses(seed=1).query("district != 'North'").rename(columns=str.upper)
    errors = (quietly(model.predict, new[["AREA"]]).predicted_price - new.PRICE).abs()
    assert errors.notna().all()
    for where, rows in ((None, WHERE), ("w == 2", "w == 2"), ("", "area > 0")):
        (scores,) = trainer().test(model, Table(new, where=where), verbose=False)
        close(scores["test/mae"], errors[new.rename(columns=str.lower).eval(rows)].mean())


def test_a_trainer_warns_that_it_predicts_every_row():
    model = fit(houses(), "price ~ area")
    with pytest.warns(FitWarning, match="every row is predicted"):
        (predicted,) = trainer().predict(model, Table(houses(), where="rooms > 3"))
    assert len(predicted) == 61


@pytest.mark.slow
def test_on_the_command_line(lit, refused):
    lit("fit --data Boston --run_dir run --analytic.influence true --data.where", "MEDV < 50")
    assert saved()["rows"] == {"train": 392, "val": 0, "test": 98, "dropped": 0, "excluded": 16}
    assert 162 not in pd.read_csv("run/influence.csv").row.tolist()  # the first that has 50
    assert "98 held-out rows" in lit("test --ckpt_path run").out
    assert "--data.path" in refused("test --ckpt_path run --data.where CHAS==1")
    assert "506 rows" in lit("predict --ckpt_path run").out
    assert "every row" in refused("predict --ckpt_path run --data.where CHAS==1")
