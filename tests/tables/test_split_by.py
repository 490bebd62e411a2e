"""Splits by group and by time, and the notes on splits that leak."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_linreg import Arrays, InputError, Table
from lit_linreg.data.base import Needs
from lit_linreg.engine.tables import split_by
from tests.support import analytic, close, houses, notes, saved

FRAME = houses(301).drop(columns="w").assign(street=np.arange(301) * 7 % 40)


def sides(data, streamed=False):
    """Return the sorted row numbers of each split."""
    prepared = data.prepare(Needs(streamed=streamed))
    splits = {"train": prepared.train, "val": prepared.val, "test": prepared.test}
    return {
        name: sorted(row for block in rows for row in block.row.tolist())
        for name, rows in splits.items()
        if rows is not None
    }


KEYS = st.lists(st.integers(0, 30), min_size=40, max_size=90).filter(lambda k: len(set(k)) > 15)


@pytest.mark.slow
@given(KEYS, st.integers(0, 9))
def test_no_group_is_on_two_sides(keys, seed):
    keys = np.array(keys)
    found = sides(Arrays(keys, keys, split="group", split_by=keys, val_fraction=0.1, seed=seed))
    assert sorted(row for rows in found.values() for row in rows) == list(range(len(keys)))
    assert sum(len(set(keys[rows])) for rows in found.values()) == len(set(keys))
    assert 0 <= len(found["test"]) - 0.2 * len(keys) < np.bincount(keys).max()


@given(KEYS)
def test_the_latest_rows_are_held_out_and_no_tie_is_cut(keys):
    keys = np.array(keys)
    found = sides(Arrays(keys, keys, split="time", split_by=keys, val_fraction=0.1))
    train, val, test = (keys[found[name]] for name in ("train", "val", "test"))
    assert train.max() < val.min() <= val.max() < test.min()
    assert len(train) + len(val) + len(test) == len(keys)
    assert (test > test.min()).sum() < np.ceil(round(0.2 * len(keys), 6)) <= len(test)


@pytest.mark.parametrize(("split", "column"), [("group", "street"), ("time", "sold")])
def test_every_source_and_order_gives_the_same_sides(split, column, monkeypatch):
    monkeypatch.setattr(split_by, "MAX_TIMES_IN_MEMORY", 10)
    options = {"split": split, "val_fraction": 0.1}
    wanted = sides(Arrays(FRAME.area, FRAME.price, split_by=FRAME[column], **options))
    FRAME.to_csv("t.csv", index=False)
    FRAME.to_parquet("t.parquet", row_group_size=70)
    options |= {"split_by": column, "memory_mb": 0.001, "cache_dir": "kept"}
    assert sides(Table(FRAME, "price", features="area", **options)) == wanted
    assert sides(Table("t.parquet", "price", **options), streamed=True) == wanted
    for _ in ("built", "cached"):
        assert sides(Table("t.csv", "price", **options)) == wanted
    backwards = sides(Table(FRAME[::-1], "price", **options))
    assert sorted(300 - row for row in backwards["test"]) == wanted["test"]


def test_a_group_column_is_a_feature_only_if_named():
    options = {"split": "group", "split_by": "street"}
    assert "street" not in analytic(Table(FRAME, "price", **options)).terms
    assert "street" in analytic(Table(FRAME, "price", "area,street", **options)).terms
    assert "sold" in analytic(Table(FRAME, "price", split="time", split_by="sold")).terms


def test_levels_and_means_come_from_the_past():
    frame = FRAME.assign(
        area=FRAME.area.mask(FRAME.index == 0), year=FRAME.sold.dt.year.astype(str) + "y"
    )
    table = Table(frame, "price", missing="mean", split="time", split_by="sold", test_fraction=0.6)
    past = frame.iloc[sides(table)["train"]]
    schema = table.prepare().schema
    close(schema.columns[0].fill, past.area.mean())
    assert schema.labels[-1].levels == ("2023y",)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["group --data.split_by street", "time --data.split_by sold"])
def test_test_finds_the_held_out_rows_again(flags, lit):
    FRAME.to_csv("t.csv", index=False)
    line = "fit --data.path t.csv --data.target price --data.features area,district --run_dir run"
    lit(f"{line} --data.split {flags}")
    assert "Warning" not in lit("test --ckpt_path run --output scores.json").out
    close(saved(".", "scores.json")["mse"], saved()["sgd"]["test"]["mse"])
    FRAME[["area", "district", "price"]][:9].to_csv("new.csv", index=False)
    assert "all 9 rows" in lit("test --ckpt_path run --data.path new.csv").out
    lit("predict --ckpt_path run --data.path new.csv")
    FRAME.assign(street=FRAME.street[::-1].to_numpy(), sold=FRAME.sold[::-1].to_numpy()).to_csv(
        "t.csv", index=False
    )
    assert "the split differs" in lit("test --ckpt_path run").prose


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "group"}, "needs a column to split by"),
        ({"split_by": "street"}, "needs --data.split group"),
        ({"split": "time", "split_by": "sold", "test_fraction": 0}, "nothing to split"),
        ({"split": "time", "split_by": "district"}, "dates or numbers"),
        ({"split": "time", "split_by": "one"}, "too few different times"),
        ({"split": "time", "split_by": "rooms", "folds": 9}, "--data.folds 9"),
        ({"split": "group", "split_by": "one"}, "has only 1 group"),
        ({"split": "group", "split_by": "district", "folds": 3}, "has only 2 among"),
        ({"split": "group", "split_by": "gap"}, r"data row 6: '' is missing.*split_by"),
        ({"split": "time", "split_by": "gap"}, "data row 6: '' is not a date or a number"),
        ({"split": "group", "split_by": "street,rooms"}, "one column"),
        ({"folds": 1}, "--data.folds must be 0, or from 2"),
        ({"folds": 300}, "only 240 rows"),
    ],
)
def test_what_cannot_be_split(options, message):
    frame = FRAME.assign(one=1, gap=FRAME.street.mask(FRAME.index == 5))
    with pytest.raises(InputError, match=message):
        analytic(Table(frame, "price", features="area", **options))


def test_keys_of_arrays_are_checked():
    x = np.arange(9.0)
    with pytest.raises(InputError, match=r"split_by\[2\] is missing"):
        Arrays(x, x, split="time", split_by=pd.to_datetime(["2024-01-01"] * 2 + [None] * 7))
    with pytest.raises(InputError, match="split_by has 3"):
        Arrays(x, x, split="group", split_by=[1, 2, 3])
    with pytest.raises(InputError, match="dates or numbers"):
        Arrays(x, x, split="time", split_by=list("abcdefghi"))


def test_a_random_split_of_clusters_draws_a_note():
    def codes(data):
        return notes(analytic(data))

    assert "--data.split" in codes(Table(FRAME, "price", cluster="street"))["cluster_on_both_sides"]
    x = FRAME.area
    y = FRAME.price
    street = FRAME.street
    assert "cluster_on_both_sides" in codes(Arrays(x, y, None, street, test_fraction=0, folds=3))
    for options in ({"test_fraction": 0}, {"split": "group", "split_by": street}):
        assert "cluster_on_both_sides" not in codes(Arrays(x, y, None, street, **options))


def test_dates_that_run_backwards_draw_a_note():
    def found(frame):
        return notes(analytic(Table(frame, "price", split="ordered"))).get("dates_run_backwards")

    assert '--data.split time with --data.split_by "sold"' in found(FRAME.sort_values("sold")[::-1])
    assert not found(FRAME.sort_values("sold"))
    assert not found(FRAME)
