"""The spelling of labels, and cluster ids that are missing."""

import numpy as np
import pandas as pd
import pytest
import torch

from lit_linreg import Arrays, InputError, Table
from tests.support import analytic, close
from tests.tables.reading import PLAIN, column_of, read, refusal, same, text_of, with_cells, written


def test_labels_that_start_as_numbers_keep_their_spelling(any_blocks):
    cells = ["1.50"] * 12 + ["NA"] + ["low", "high"] * 15
    assert read(column_of(cells)).schema.labels[0].levels == ("1.50", "NA", "high", "low")
    cells = ["None"] * 30 + ["Pool", ""]
    assert read(column_of(cells)).schema.labels[0].levels == ("None", "Pool", "")
    cells = ["10001"] * 20 + ["01109"]
    assert read(column_of(cells)).schema.labels[0].levels == ("01109", "10001")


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
    assert (
        "NA is treated as the name of a group"
        in same(read(path, cluster="g")).notes["cluster_named_missing"]
    )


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
