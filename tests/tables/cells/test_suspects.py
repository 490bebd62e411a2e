"""Codes for a missing value, such as -200, whether the user has declared them or not."""

import numpy as np
import pandas as pd
import pytest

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
