"""What cells mean: decimal marks, missing values, codes, units and ids."""

import numpy as np
import pandas as pd
import pytest
import torch

from lit_linreg import Arrays, InputError, Table
from lit_linreg.engine.tables.readers import csv
from tests.support import analytic, close, public_table, saved
from tests.tables.reading import PLAIN, read, read_for, refusal, same, text_of, written


@pytest.fixture(params=[60, 2**22], ids=["small blocks", "one block"])
def any_blocks(request, monkeypatch):
    """In small blocks, some of a column's chunks are plain numbers and others are not."""
    monkeypatch.setattr(csv, "BLOCK_BYTES", request.param)


def with_cells(cells, column="a", frame=PLAIN, **options):
    frame = frame.astype({column: object})
    for row, cell in cells.items():
        frame.loc[row, column] = cell
    return written(text_of(frame, **options))


def column_of(cells, **options):
    return written(text_of(pd.DataFrame({"a": cells, "y": range(len(cells))}), **options))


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


def test_labels_that_start_as_numbers_keep_their_spelling(any_blocks):
    cells = ["1.50"] * 12 + ["NA"] + ["low", "high"] * 15
    assert read(column_of(cells)).schema.labels[0].levels == ("1.50", "NA", "high", "low")
    cells = ["None"] * 30 + ["Pool", ""]
    assert read(column_of(cells)).schema.labels[0].levels == ("None", "Pool", "")
    cells = ["10001"] * 20 + ["01109"]
    assert read(column_of(cells)).schema.labels[0].levels == ("01109", "10001")


def test_a_stray_leading_zero(any_blocks):
    cells = ["7", "8", "12"] * 8 + ["07"]
    found = read(column_of(cells))
    assert list(found.frame.a) == list(map(int, cells))
    assert "leading_zeros" in found.notes
    note = read("t.csv", categorical="a").notes["labels_differ_in_case"]
    assert "07 / 7" in note


def test_one_and_one_point_zero_are_one_label():
    frame = PLAIN.assign(g=np.arange(24) % 3)
    written(text_of(frame[:12]), "d/1.csv")
    written(text_of(frame[12:].astype({"g": float})), "d/2.csv")
    same(read("d", categorical="g"), read(frame, categorical="g").frame)
    ours, wanted = (analytic(Table(each, "y", cluster="g")).analytic for each in ("d", frame))
    assert ours.clusters == 3
    close(ours.weight_se, wanted.weight_se)


@pytest.mark.parametrize("gap", ["NA", "nan", "..", "NULL", "-9"])
@pytest.mark.parametrize("stem", ["", "school "])
def test_a_missing_cluster_id(gap, stem):
    frame = PLAIN.assign(g=[f"{stem}{n % 4}" for n in range(24)])
    message = refusal(with_cells({5: gap}, "g", frame), cluster="g", na_values="g=-9")
    assert f"'g', data row 6 (line 7): '{gap}' is missing" in message


def test_namibia_is_a_cluster():
    path = written(text_of(PLAIN.assign(g=["NA", "ZA", "BW"] * 8)))
    assert "NA is taken for a group" in same(read(path, cluster="g")).notes["cluster_named_missing"]


@pytest.mark.parametrize(
    "ids",
    [
        np.array([1, np.nan, 2]),
        torch.tensor([1, np.nan, 2]),
        ["a", None, "b"],
        ["a", np.nan, "b"],
        pd.Series([1, None, 2], dtype="Int64"),
        pd.Series(["a", None, "b"], dtype="category"),
        np.ma.masked_equal([1, -1, 2], -1),
    ],
)
def test_a_missing_cluster_id_in_arrays(ids):
    with pytest.raises(InputError, match=r"cluster\[1\] is missing"):
        Arrays([1, 2, 3], [1, 2, 4], cluster=ids)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a,y\n1.234,1\n", "a;y\n1,234;2\n"),
        ("a,y\n1.234,1.5\n", "a;y\n1,234;2\n"),
        ("a,y\n1.234,1\n0.5,3\n", "a;y\n1,234;2\n"),
        ("a;y\n1,5;1\n", "a,y\n1.234,2\n"),
        ("a\ty\n1.5\t1\n", "a\ty\n1,234\t2\n"),
        ("a\ty\n1.234\t1.5\n", "a\ty\n1,234\t2,5\n"),
    ],
)
def test_files_that_disagree_about_the_decimal_mark(first, second):
    written(first, "d/1.csv")
    written(second, "d/2.csv")
    assert "234' is ambiguous" in refusal("d")


def test_files_that_agree_settle_each_other():
    written("a;y\n45.000;1,5\n", "d/1.csv")
    written("a;y\n46.000;2\n", "d/2.csv")
    assert list(read("d").frame.a) == [45000, 46000]


def test_a_late_decimal_comma_settles_earlier_points(any_blocks):
    path = written("a;y\n" + "45.000;1\n" * 30 + "46.000;2,5\n")
    assert list(read(path).frame.a) == [45000] * 30 + [46000]
    assert "ambiguous" in refusal(written("a;y\n" + "45.000;1\n" * 30))
    assert list(read(written("a;y\n" + "45.000;1\n" * 99 + "0.125;2\n")).frame.a)[-2:] == [
        45,
        0.125,
    ]


@pytest.mark.parametrize(
    ("trained", "new", "value"),
    [
        ("a;y\n1;2,5\n2;3\n", "a\n45.000\n", 45000),
        ("a;y\n1;2,5\n2;3\n", "a;b\n1,234;1\n", 1.234),
        ("a,y\n1.5,2\n2,3\n", 'a,b\n"1,234",1\n', 1234),
        ("a;y\n1;2,5\n2;3\n", "a\n45.000\n0.5\n", 45),
    ],
)
def test_the_model_remembers_the_decimal_mark(trained, new, value):
    x, notes = read_for(read(written(trained)).schema, written(new, "new.csv"))
    assert x[0, 0] == value
    assert ("decimal_assumed" in notes) == (len(x) == 1)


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


def test_ids_that_are_fitted_draw_a_note():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"user_id": random.integers(0, 1000, 5000), "paid": 1, "y": 1.0})
    assert "numbers: user_id. " in read(frame).notes["looks_like_id"]
    assert not read(frame, features="user_id").notes
    ames = public_table("openintro", "ames")[["Order", "PID", "area", "Year.Built", "price"]]
    assert "numbers: Order, PID. " in read(ames, "price").notes["looks_like_id"]
    assert not read(pd.DataFrame({"week": range(50), "y": 1.0})).notes
