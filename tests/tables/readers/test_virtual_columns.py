"""Columns that come from the names of folders and from the entries of lists."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lit_linreg import InputError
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
    with pytest.raises(InputError, match="have 3 entries, but the model takes 2"):
        read_for(found.schema, embeddings([[1.0, 2, 3]] * 24))
