"""How a Table chooses its columns, and treats labels, weights and missing values."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_linreg import InputError, Table
from lit_linreg.engine.tables.readers import csv
from tests.support import analytic, close, design, fitted, houses, notes, predictions, with_bias

FRAME = houses().drop(columns=["w", "street"])


def from_csv(frame, **options):
    frame.to_csv("t.csv", index=False)
    return analytic(Table("t.csv", "price", **{"test_fraction": 0} | options))


def with_cell(column, cell, row=40):
    frame = houses().astype(str)
    frame.loc[row, column] = cell
    return frame


@pytest.mark.parametrize(
    ("cells", "reference", "levels"),
    [
        (["None", "NA", "", "Pool"], "NA", ["None", "Pool", "(missing)"]),
        (["10001", "01109", "02134"], "01109", ["02134", "10001"]),
        (["#1", "#2", "=3"], "#1", ["#2", "=3"]),
    ],
)
def test_labels_keep_their_spelling(cells, reference, levels):
    results = from_csv(FRAME.assign(tag=np.resize(cells, 61)), features="tag")
    assert results.reference_levels == {"tag": reference}
    assert results.terms == [f"tag[{level}]" for level in levels]
    assert results.rows["train"] == 61


def test_numbers_as_labels_sort_by_value():
    results = from_csv(FRAME.assign(n=np.resize([10, 2, 1], 61)), features="n", categorical="n")
    assert results.terms == ["n[2]", "n[10]"]


@pytest.mark.parametrize("spelling", ["north", "North.", "\uff2eorth"])
def test_labels_that_differ_in_case_draw_a_note(spelling):
    note = notes(from_csv(with_cell("district", spelling)))["labels_differ_in_case"]
    assert f"North / {spelling}" in note


def test_ids_and_free_text_are_left_out_unless_named():
    frame = FRAME.assign(id=range(61), remark=[f"remark {n // 2} here" for n in range(61)])
    results = from_csv(frame)
    assert "id, remark. To include one" in notes(results)["columns_left_out"]
    close(with_bias(results.analytic), np.linalg.lstsq(design(FRAME), FRAME.price, 1e-15)[0], 1e-8)
    assert "remark[remark 9 here]" in from_csv(frame, categorical="remark").terms
    assert from_csv(frame, features="id").terms == ["id"]


@pytest.mark.parametrize(
    ("column", "cell", "cause"),
    [
        ("area", "unknown", "not a number.*--data.categorical"),
        ("area", "12²", "not a number"),
        ("area", "12 m2", "not a number"),
        ("area", "-inf", "infinite"),
        ("area", "1e999", "infinite"),
        ("price", "sold", "not a number"),
        ("sold", "2023-02-30", "not a date"),
        ("w", "-1", "negative"),
    ],
)
def test_a_bad_cell_is_named(column, cell, cause, monkeypatch):
    monkeypatch.setattr(csv, "BLOCK_BYTES", 3000)
    frame = pd.concat([houses(), with_cell(column, cell)]).astype({column: str})
    frame["sold"] = frame.sold.astype(str).str[:10]
    with pytest.raises(
        InputError, match=rf"t.csv, column '{column}', data row 102 .*{cause}"
    ) as error:
        from_csv(frame, sample_weight="w")
    assert f"'{cell}'" in str(error.value)


def test_a_late_decimal_is_not_rounded():
    x = [*range(300_000), 1.5]
    Path("t.csv").write_text("x,y\n" + "".join(f"{each},{2 * each}\n" for each in x))
    assert analytic(Table("t.csv", "y", test_fraction=0)).analytic.train.mse < 1e-18


def test_missing_values_are_counted_by_column():
    frame = FRAME.copy()
    frame.loc[[1, 2, 3], "area"] = np.nan
    frame.loc[[3, 4], "price"] = np.nan
    results = from_csv(frame)
    assert results.rows["dropped"] == 4
    assert "area (3), price (2)" in notes(results)["rows_dropped"]
    close(results.analytic.weight, from_csv(frame.dropna()).analytic.weight)
    with pytest.raises(InputError, match=r"'area', data row 2 .*is missing"):
        from_csv(frame, missing="error")


def test_losing_most_rows_suggests_mean():
    with pytest.raises(InputError, match=r"40 of 61 rows.*--data\.missing mean"):
        from_csv(FRAME.assign(area=FRAME.area.where(FRAME.index >= 40)))


def test_means_and_levels_come_from_the_training_rows():
    frame = FRAME.copy()
    frame.loc[[0, 60], "area"] = np.nan
    frame.loc[59, ["area", "district"]] = [1e6, "Alps"]
    results = from_csv(frame, missing="mean", split="ordered", test_fraction=0.1)
    train = frame[:54].fillna({"area": frame.area[:54].mean()})
    close(with_bias(results.analytic), np.linalg.lstsq(design(train), train.price, 1e-15)[0], 1e-8)
    assert "district (1 row: Alps)" in notes(results)["unseen_levels"]


def test_constant_and_collinear_terms_are_named():
    results = from_csv(FRAME.assign(rate=0.1, feet=FRAME.area * 10.7639))
    assert results.aliased == ["rate", "feet"]
    assert "rate" in notes(results)["constant"]
    assert "feet" in notes(results)["collinear"]


def test_without_a_bias_every_level_has_a_term():
    results = analytic(Table(FRAME, "price", "district", test_fraction=0), bias=False)
    close(results.analytic.weight[0], FRAME.groupby("district").price.mean())


def test_a_zero_weight_is_no_row():
    frame = houses().drop(columns="street")
    extra = frame[:7].assign(w=0.0, district="Alps", area=np.inf)
    one, other = (
        fitted(Table(each, "price", sample_weight="w")).results.to_dict()
        for each in (frame, pd.concat([extra, frame]))
    )
    for each in other["analytic"]["influential"][0]:
        each["row"] -= len(extra)  # Rows are named by their number in the input.
    for key in ("terms", "analytic", "sgd"):
        assert one[key] == other[key]


def test_too_many_terms_are_refused_before_allocating():
    frame = pd.DataFrame({"key": np.arange(300_000).astype(str), "x": 1.0, "price": 2.0})
    with pytest.raises(InputError, match=r"at most 5,000. The most terms come from key"):
        analytic(Table(frame, "price", categorical="key"))


def predicted(frame, on=None, solver="analytic", **options):
    model = fitted(Table(frame, "price", test_fraction=0, **options), solver=solver)
    return predictions(model, Table(frame if on is None else on))


SOLVERS = st.sampled_from([("analytic", 1e-9), ("sgd", 1e-4)])


@pytest.mark.slow
@given(st.permutations(range(61)), st.permutations(range(5)), SOLVERS)
def test_the_order_of_rows_and_columns_does_not_matter(rows, columns, solver):
    close(predicted(FRAME.iloc[rows, columns], FRAME, solver[0]), predicted(FRAME), solver[1])


@pytest.mark.slow
@given(st.floats(-30, 30), st.floats(-1e7, 1e7), st.sampled_from([-1, 1]), SOLVERS)
def test_the_unit_and_origin_of_a_feature_do_not_matter(power, shift, sign, solver):
    changed = FRAME.assign(area=sign * 10**power * (FRAME.area + shift))
    close(predicted(changed, solver=solver[0]), predicted(FRAME), solver[1])


@pytest.mark.slow
@given(st.lists(st.integers(1, 2), min_size=61, max_size=61), SOLVERS)
def test_a_weight_of_two_is_a_repeated_row(times, solver):
    weighted = predicted(FRAME.assign(w=times), solver=solver[0], sample_weight="w")
    close(weighted, predicted(FRAME.loc[FRAME.index.repeat(times)], FRAME), solver[1])


def test_a_category_of_numbers_is_labels():
    results = analytic(Table(houses().astype({"rooms": "category"}), "price", "rooms"))
    assert results.terms == [f"rooms[{count}]" for count in range(2, 7)]


def test_labels_that_are_not_features_draw_a_note():
    data = Table(houses(), "price", "area", categorical="rooms,street", cluster="street")
    assert "not among the features: rooms, street" in notes(analytic(data))["columns_left_out"]


def test_a_target_cannot_be_dates():
    with pytest.raises(InputError, match="'sold' holds labels or dates"):
        analytic(Table(houses(), "sold"))
