"""Rows of totals, and codes for a missing value such as -200, whether declared or not."""

import shlex

import numpy as np
import pandas as pd
import pytest

from lit_linreg.engine.tables.cells.suspects import summary_labels
from tests.support import saved
from tests.tables.reading import PLAIN, column_of, read, read_for, refusal, same, with_cells


@pytest.mark.parametrize(
    ("cell", "declared"),
    [
        ("-200.0", -200),
        ("-200", "-9,-200"),
        ("<=0.5", "<=0.5"),
        (" N.D.", "a=n.d."),
        ("inf", "inf"),
    ],
)
def test_declared_missing_values(cell, declared, any_blocks):
    found = same(read(with_cells({3: cell}), na_values=declared), PLAIN.drop(3))
    x, notes = read_for(found.schema, "t.csv")
    assert np.isnan(x[:, 0]).tolist() == [row == 3 for row in range(24)]
    assert "rows_not_predicted" in notes


def test_declared_values_in_typed_columns():
    frame = pd.DataFrame(
        {
            "a": np.array([-999.9, 1, 2, 3], dtype=np.float32),
            "day": np.array(
                ["2024-01-01", "9999-12-31T23:59", "1970-01-02", "1970-01-03"], "M8[s]"
            ),
            "g": [1, 1, 1, 9],
            "y": [9, 9, 9, 9],
        }
    )
    found = read(frame, na_values=["-999.9", "9999-12-31", "g=9.0"], categorical="g")
    assert found.frame.to_dict("list") == {
        "a": [2, 3],
        "day": [1, 2],
        "g[(missing)]": [0, 1],
        "y": [9, 9],
    }
    assert "no column 'h' (--data.na_values)" in refusal(frame, na_values="h=9")


@pytest.mark.slow
def test_declared_values_make_a_model_of_format_2(lit):
    line = f"fit --data.path {with_cells({3: -9})} --data.target y --model.solver analytic"
    lit(f"{line} --run_dir run --data.na_values a=-9")
    model = saved(name="model.json")
    assert model["format"] == 2
    assert [column.get("na_values") for column in model["columns"]] == [["-9"], None]


@pytest.mark.parametrize("codes", [[9999] * 2, [-200] * 3, [-999.9] * 2, [-9, -8, -9], [997, 999]])
def test_an_undeclared_code_draws_a_note(codes, any_blocks):
    note = read(with_cells(dict(enumerate(codes, start=9)))).notes["suspect_code"]
    assert f"{codes[0]} in a (" in note
    assert "--data.na_values" in note


@pytest.mark.parametrize("cells", [[9999], [99, 99], [0, 0], [-1, -1], [5000, 5000]])
def test_what_is_no_code(cells):
    assert "suspect_code" not in read(with_cells(dict(enumerate(cells)))).notes


def test_a_date_that_is_a_code():
    cells = ["2024-01-05", "2024-03-01", "2024-02-11", "1900-01-01", "1900-01-01"]
    assert "1900-01-01 in a (2 rows)" in read(column_of(cells)).notes["suspect_code"]


COURSES = {"Guitar": 40, "Piano": 30, "Violin": 35}


@pytest.mark.parametrize(
    "summaries",
    [
        {"Guitar Total": 4, "Piano Total": 4, "Violin Total": 4},
        {"Total for Piano": 1},
        {"Grand Total": 1, "Subtotal": 20},
        {"TOTAL:": 3},
        {"Average": 1},
    ],
)
def test_labels_of_totals(summaries):
    assert summary_labels(COURSES | summaries) == list(summaries)


@pytest.mark.parametrize(
    "label_rows",
    [
        {"Good": 40, "Average": 1, "Poor": 30},
        {"Shell": 60, "BP": 50, "Total": 10},
        {"Colgate": 60, "Colgate Total": 15, "Crest": 50},
        COURSES | {"Total Recall": 1},
        {"Total": 5},
    ],
)
def test_ordinary_labels_are_no_totals(label_rows):
    assert summary_labels(label_rows) == []


@pytest.mark.parametrize("column", ["g", "Course name"])
@pytest.mark.parametrize("group", ["Guitar", "Kid's $5"])
def test_the_advised_condition_leaves_out_exactly_the_subtotals(column, group):
    labels = [*[group] * 10, f"{group} Total", *["Piano"] * 11, "", "Piano Total"]
    frame = PLAIN.assign(**{column: labels})
    warning = read(frame).notes["subtotal_rows"]
    assert f"in {column}, {group} Total (1 row), Piano Total (1 row)." in warning
    quoted = warning.partition("--data.where ")[2].removesuffix(".")
    assert quoted.startswith("'") == ("`" in quoted or "$" in quoted)
    (condition,) = shlex.split(quoted)
    found = read(frame, where=condition)
    assert list(found.frame.y) == list(PLAIN.y.drop([10, 23]))
    assert "subtotal_rows" not in found.notes
