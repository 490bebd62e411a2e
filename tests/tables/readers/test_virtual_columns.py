"""Columns that come from the names of folders and from the entries of lists."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lit_linreg import InputError, fit
from tests.support import close, saved
from tests.tables.reading import (
    HALVES,
    PLAIN,
    WITH_DUMMY,
    read,
    read_for,
    refusal,
    same,
    text_of,
    written,
)


def test_folders_are_columns_of_text_files_too():
    written(text_of(HALVES[0]), "d/g=east/t.csv")
    written(text_of(HALVES[1]), "d/g=west/t.csv")
    same(read("d"), WITH_DUMMY)


@pytest.mark.parametrize("inside", ["", "/part.parquet", "/*.parquet", "/../day=2024-01-03"])
def test_a_model_predicts_one_partition_of_its_table(inside):
    days = ["2024-01-01", "2024-01-03", "2024-01-09"]
    frame = PLAIN.assign(g=["east"] * 12 + ["west"] * 12, day=days * 8)
    for (side, day), part in frame.groupby(["g", "day"]):
        written(part[["a", "b", "y"]].to_parquet(), f"d/g={side}/day={day}/part.parquet")
    model = fit("d", "y")
    partition = f"d/g=west/day=2024-01-03{inside}"
    found = model.predict(partition, keep="g")
    wanted = model.predict(frame.query("g == 'west' and day == '2024-01-03'"))
    close(found.predicted_y, wanted.predicted_y)
    assert set(found.g) == {"west"}
    assert read(partition).schema.terms == ["a", "b"]


def test_a_model_of_one_partition_scores_its_held_out_rows(lit):
    written(text_of(PLAIN), "g=east/t.csv")
    lit("fit --data.path g=east --data.target y --model.solver analytic --run_dir run")
    assert "Warning" not in lit("test --ckpt_path run --output scores.json").out
    close(saved(".", "scores.json")["mse"], saved()["analytic"]["test"]["mse"])


def embeddings(vectors, kind=None):
    column = pa.array(vectors, kind or pa.list_(pa.float64()))
    tokens = [[7, 8]] * len(vectors)
    pq.write_table(pa.table({"e": column, "ids": tokens, "y": PLAIN.y}), "t.parquet", 10)
    return "t.parquet"


VECTORS = PLAIN[["a", "b"]].to_numpy().tolist()
SPREAD = PLAIN.set_axis(["e[0]", "e[1]", "y"], axis=1)


@pytest.mark.parametrize("kind", [None, pa.list_(pa.float64(), 2), pa.large_list(pa.float64())])
def test_a_column_of_vectors(kind):
    assert "ids" in same(read(embeddings(VECTORS, kind)), SPREAD).notes["columns_left_out"]
    same(read("t.parquet", features="e"), SPREAD)


def test_vectors_that_are_missing_or_of_another_length():
    found = same(read(embeddings([None, *VECTORS[1:]])), SPREAD[1:])
    assert "data row 24: the list has 1 entries" in refusal(embeddings([*VECTORS[1:], [1.0]]))
    assert "data row 2: the list has 1" in refusal(embeddings([[1.0, 2], [1.0], *VECTORS[2:]]))
    with pytest.raises(InputError, match="have 3 entries, but the model needs 2"):
        read_for(found.schema, embeddings([[1.0, 2, 3]] * 24))


def test_a_column_of_vectors_is_not_called_absent_where_one_column_is_needed():
    path = embeddings(VECTORS)
    for message in refusal(path, None, formula="y ~ e"), refusal(path, where="e > 0"):
        assert "holds vectors" in message
        assert "such as e[0]" in message
