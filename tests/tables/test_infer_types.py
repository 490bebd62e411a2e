"""Whether a column is numbers, labels or ids, and how units and missing cells in it are read."""

import numpy as np
import pandas as pd
import pytest

from tests.support import close, public_table
from tests.tables.reading import PLAIN, column_of, read, read_for, refusal, same, with_cells


@pytest.mark.parametrize("mark", ["..", ":", "***", "\u2014", "…", "#DIV/0!", "#WERT!", "Err:502"])
def test_a_mark_among_numbers_is_missing(mark, any_blocks):
    found = same(read(with_cells({3: mark, 20: mark})), PLAIN.drop([3, 20]))
    assert "a (2)" in found.notes["rows_dropped"]


@pytest.mark.parametrize("cell", ["12¹", "½", "12*", "12[1]", "①", "∞", "0x1F"])
def test_a_footnote_is_not_a_digit(cell, any_blocks):
    assert f"data row 21 (line 22): '{cell}' is not a number" in refusal(with_cells({20: cell}))


@pytest.mark.parametrize("marks", [["n.d."], ["<0.5", "<0.1", "BDL"], ["suppressed", ".."]])
def test_measurements_with_many_words_are_not_labels(marks, any_blocks):
    path = with_cells({row: marks[row % len(marks)] for row in range(8, 24)})
    assert "--data.na_values" in refusal(path)
    assert "16 of 24 rows would be dropped" in refusal(path, na_values=marks)


def test_mostly_footnoted_measurements_are_not_labels():
    assert "is not a number" in refusal(with_cells({n: f"{n}.5*" for n in range(4, 24)}))


@pytest.mark.parametrize("levels", [["+", "++", "0"], ["$", "$$"], ["1", "2", "3+", "4+", "none+"]])
def test_symbols_may_be_labels(levels):
    assert read(column_of(levels * 8)).schema.labels[0].levels == tuple(sorted(levels))


def test_a_column_of_one_mark_is_empty_unless_it_is_a_flag():
    assert "are empty: c" in same(read(PLAIN.assign(c=".."))).notes["columns_left_out"]
    assert read(column_of(["*", ""] * 8)).schema.labels[0].levels == ("*", "")


def test_a_stray_leading_zero(any_blocks):
    cells = ["7", "8", "12"] * 8 + ["07"]
    found = read(column_of(cells))
    assert list(found.frame.a) == list(map(int, cells))
    assert "leading_zeros" in found.notes
    note = read("t.csv", categorical="a").notes["labels_differ_in_case"]
    assert "07 / 7" in note


def test_another_currency_draws_a_warning():
    schema = read(column_of(["$5", "$7.50"])).schema
    assert "a (¥ here, $ in the fit)" in read_for(schema, column_of(["¥900"]))[1]["other_currency"]
    assert not read_for(schema, column_of(["$9"]))[1]
    assert not read_for(schema, column_of(["9"]))[1]


def test_percentages_are_fractions(any_blocks):
    found = read(column_of(["11%", "2,5 %", "-40%", "..", "(3%)"], sep=";"))
    close(found.frame.a, [0.11, 0.025, -0.4, -0.03], 1e-15)
    assert "percentages" in found.notes
    assert "other_unit" in read_for(found.schema, column_of(["11"]))[1]
    assert "'5' is not a percentage" in refusal(column_of(["5"] * 20 + ["11%"] * 30))
    assert "'11%' is not a number" in refusal(column_of(["5"] * 20 + ["11%"]))


def test_true_among_counts_draws_a_note(any_blocks):
    assert "booleans_among_numbers" in read(column_of(["900", "3"] * 9 + ["TRUE"])).notes
    assert not read(column_of(["TRUE", "0", "false"])).notes


def test_ids_that_are_fitted_draw_a_note():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"user_id": random.integers(0, 1000, 5000), "paid": 1, "y": 1.0})
    assert "numbers: user_id. " in read(frame).notes["looks_like_id"]
    assert not read(frame, features="user_id").notes
    ames = public_table("openintro", "ames")[["Order", "PID", "area", "Year.Built", "price"]]
    assert "numbers: Order, PID. " in read(ames, "price").notes["looks_like_id"]
    assert not read(pd.DataFrame({"week": range(50), "y": 1.0})).notes


def test_mixed_currencies_are_named_as_the_cause():
    message = refusal(column_of(["€5.10", "€7.50", "$962.10", "€3.20"]))
    assert "'$962.10' has the currency symbol $, but other cells of the column have €" in message


@pytest.mark.parametrize("spelling", ["{}:30", "0{}:05:59", "{}:15 PM"])
def test_clock_times_get_a_note_unless_they_are_meant_as_labels(spelling):
    times = [spelling.format(hour) for hour in range(1, 9)]
    assert "a (8 levels)" in read(column_of(times * 3)).notes["times_as_labels"]
    assert not read("t.csv", categorical="a").notes
    assert not read(column_of(times[:3] * 8)).notes
