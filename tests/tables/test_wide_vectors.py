"""Sparse matrices in files, Spark's vectors, and other columns of very many entries."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import torch

import lit_linreg
from lit_linreg.engine.store import sparse_store
from lit_linreg.engine.tables.readers import arrow, npy, virtual_columns
from lit_linreg.errors import FitWarning, InputError
from tests.api.test_sparse_arrays import CERTIFIED, WIDE, direct_ridge, sparse_data, untidy
from tests.support import close, finish, saved, start

SPARK_VECTOR = pa.struct(
    [
        ("type", pa.int8()),
        ("size", pa.int32()),
        ("indices", pa.list_(pa.int32())),
        ("values", pa.list_(pa.float64())),
    ]
)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    """Make a few dozen rows take several chunks, and several buckets of a store."""
    for reader in (arrow, npy):
        monkeypatch.setattr(reader, "chunk_rows", lambda width: 17)
    monkeypatch.setattr(virtual_columns, "chunk_rows", lambda width: 7)
    monkeypatch.setattr(sparse_store, "BUCKET_ENTRIES", 100)


def spark_cells(x):
    """Return the rows as Spark's vectors, of which every seventh is dense."""
    rows = [x[[row]] for row in range(x.shape[0])]
    cells = [
        {"type": 0, "size": x.shape[1], "indices": row.indices, "values": row.data} for row in rows
    ]
    cells[::7] = [{"type": 1, "values": row.toarray()[0]} for row in rows[::7]]
    return cells


def write_spark(cells, y, **columns):
    table = pa.table({**columns, "features": pa.array(cells, SPARK_VECTOR), "label": y})
    pq.write_table(table, "t.parquet", row_group_size=40)
    return "t.parquet", "label"


def write(form, x, y):
    """Write the rows in one of the forms, and return the path and the target."""
    np.save("y.npy", y)
    if form == "spark":
        return write_spark(spark_cells(x), y)
    if form == "lists":
        pd.DataFrame({"features": list(x.toarray()), "label": y}).to_parquet("t.parquet")
        return "t.parquet", "label"
    if form == "npy":
        np.save("x.npy", x.toarray())
        return "x.npy", "y.npy"
    if form == "shards":
        Path("x").mkdir()
        sp.save_npz("x/part2.npz", x[:25], compressed=False)
        sp.save_npz("x/part10.npz", sp.coo_matrix(x[25:]))
        return "x", "y.npy"
    sp.save_npz("x.npz", untidy(x) if form == "csr" else x.asformat(form))
    return "x.npz", "y.npy"


@pytest.mark.parametrize(
    ("form", "memory_mb"),
    [("csr", 256), ("csc", 256), ("shards", 0), ("npy", 0), ("spark", 0), ("lists", 256)],
)
def test_wide_files_agree_with_a_direct_solve(form, memory_mb):
    x, y = sparse_data(60, WIDE)
    path, target = write(form, x, y)
    model = lit_linreg.fit(path, target, ridge=2.0, memory_mb=memory_mb, cache_dir="cache")
    weight, bias = direct_ridge(x, y, alpha=2.0)
    assert model.weight[0].numpy() == pytest.approx(weight, abs=CERTIFIED)
    assert model.schema.terms[17] == ("features[17]" if target == "label" else "x17")
    for rows in (path, x):
        predicted = model.predict(rows).iloc[:, 0].to_numpy()
        assert predicted == pytest.approx(x @ weight + bias, abs=CERTIFIED)


@pytest.mark.parametrize("form", ["csr", "shards", "spark"])
def test_narrow_files_give_what_the_dense_array_gives(form):
    x, y = sparse_data(60, 9, entries=3)
    sparse = lit_linreg.fit(*write(form, x, y), test_fraction=0.2)
    dense = lit_linreg.fit(*write("npy", x, y), test_fraction=0.2)
    torch.testing.assert_close(sparse.weight, dense.weight, rtol=1e-12, atol=0)


def test_a_file_is_split_and_shuffled_as_the_arrays_are_and_its_cache_is_reused(monkeypatch):
    x, y = sparse_data(90, WIDE)
    options = {"ridge": 2.0, "solver": "sgd", "test_fraction": 0.3}
    expected = lit_linreg.fit(x, y, **options).weight
    files = write("csr", x, y)
    for _ in range(2):
        model = lit_linreg.fit(*files, memory_mb=0, cache_dir="cache", **options)
        assert torch.equal(model.weight, expected)
        monkeypatch.setattr("lit_linreg.data.table.scan_table", None)


def test_a_vector_goes_with_other_columns_weights_and_missing_rows():
    x, y = sparse_data(60, WIDE)
    price = np.sin(np.arange(60))
    cells = spark_cells(x)
    cells[4] = None
    cells[5]["values"] = cells[5]["values"] * np.nan
    files = write_spark(cells, y, price=price, w=np.where(np.arange(60) == 6, 0, 2.0))
    model = lit_linreg.fit(*files, ridge=4.0, sample_weight="w")
    assert "2 rows with missing values: features (2)" in str(model.results)
    used = ~np.isin(np.arange(60), [4, 5, 6])
    terms = sp.hstack([price[:, None], x], format="csr")
    weight, _ = direct_ridge(terms[used], y[used], alpha=2.0)
    assert model.weight[0].numpy() == pytest.approx(weight, abs=CERTIFIED)
    with pytest.warns(FitWarning, match="There is no prediction for 2 rows"):
        assert np.flatnonzero(model.predict(files[0]).isna()).tolist() == [4, 5]


@pytest.mark.parametrize("form", ["spark", "lists"])
def test_a_vector_goes_with_labels(form):
    x, y = sparse_data(60, WIDE)
    path, target = write(form, x, y)
    shop = np.arange(60) % 3
    table = pq.read_table(path).add_column(0, "shop", pa.array(np.array(list("abc"))[shop]))
    table = table.append_column("price", pa.array(np.sin(y)))
    model = lit_linreg.fit(table, target, ridge=2.0)
    terms = sp.hstack([np.eye(3)[shop], x, np.sin(y)[:, None]], format="csr")
    weight, bias = direct_ridge(terms, y, alpha=2.0)
    assert model.weight[0].numpy() == pytest.approx(weight, abs=CERTIFIED)
    with pytest.warns(FitWarning, match="shop"):
        unseen = model.predict(table.set_column(0, "shop", pa.array(["d"] * 60)))
    expected = terms[:, 3:] @ weight[3:] + weight[:3].mean() + bias
    assert unseen.iloc[:, 0].to_numpy() == pytest.approx(expected, abs=CERTIFIED)


def test_spark_vectors_survive_pandas():
    x, y = sparse_data(30, 9)
    path, target = write("spark", x, y)
    model = lit_linreg.fit(pd.read_parquet(path), target, ridge=2.0)
    assert model.weight[0].numpy() == pytest.approx(direct_ridge(x, y, alpha=2.0)[0])


def test_entries_of_a_long_list_can_be_named():
    x, y = sparse_data(12, WIDE, entries=3000)
    model = lit_linreg.fit(*write("lists", x, y), features="features[1],features[5]")
    assert model.schema.terms == ["features[1]", "features[5]"]


@pytest.mark.parametrize("width", [9, WIDE])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 8}, "has 8 entries"),
        ({"indices": [10**6], "values": [1.0]}, "index outside"),
        ({"indices": [1, 2], "values": [1.0]}, "not a well-formed vector"),
        ({"type": 2}, "not a well-formed vector"),
        ({"indices": [3], "values": [np.inf]}, "is inf"),
    ],
)
def test_a_bad_vector_is_named(width, change, message):
    x, y = sparse_data(30, width)
    cells = spark_cells(x)
    cells[23] |= change
    with pytest.raises(InputError, match=f"column 'features.*data row 24.*{message}"):
        lit_linreg.fit(*write_spark(cells, y), ridge=1.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ridge": 0.0}, "6,000 terms.*ridge"),
        ({"missing": "mean"}, "vectors of 6,000 entries, which missing"),
        ({"cluster": "features"}, "no features"),
        ({"categorical": "features"}, "which categorical"),
        ({"na_values": -1}, "which na_values"),
    ],
)
def test_what_a_wide_vector_cannot_have_is_refused_before_the_scan(options, message, monkeypatch):
    files = write("spark", *sparse_data(10, WIDE))
    monkeypatch.setattr("lit_linreg.data.table.scan_table", None)
    with pytest.raises(InputError, match=message):
        lit_linreg.fit(*files, **{"ridge": 1.0, **options})


@pytest.mark.parametrize("split", ["group", "time"])
def test_rows_cannot_be_split_by_a_wide_vector(split):
    x, y = sparse_data(10, WIDE)
    files = write_spark(spark_cells(x), y, price=np.arange(10.0))
    with pytest.raises(InputError, match="which split_by= cannot use"):
        lit_linreg.fit(*files, ridge=1.0, split=split, split_by="features", test_fraction=0.2)


def test_files_that_do_not_suit_are_refused():
    x, y = sparse_data(30, WIDE)
    model = lit_linreg.fit(*write("shards", x, y), ridge=1.0)
    sp.save_npz("x/part2.npz", x[:25, 1:])
    with pytest.raises(InputError, match="must have one length"):
        lit_linreg.fit("x", "y.npy", ridge=1.0)
    with pytest.raises(InputError, match="does not have the 6,000 values"):
        model.predict("x/part2.npz")
    with pytest.raises(InputError, match="must be dense"):
        lit_linreg.fit("x/part2.npz", "y.npz", ridge=1.0)
    np.savez("x.npz", x=np.eye(30))
    with pytest.raises(InputError, match=r"Save a dense array with numpy\.save"):
        lit_linreg.fit("x.npz", "y.npy", ridge=1.0)
    sp.save_npz("x.npz", sp.csr_array((30, 10**9)))
    with pytest.raises(InputError, match="at most 10,000,000"):
        lit_linreg.fit("x.npz", "y.npy", ridge=1.0)
    x.indices[40] = WIDE
    sp.save_npz("x.npz", x)
    with pytest.raises(InputError, match=r"x\.npz cannot be read as a matrix"):
        lit_linreg.fit("x.npz", "y.npy", ridge=1.0)


@pytest.mark.slow
def test_the_command_line_fits_resumes_tests_and_predicts(lit):
    x, y = sparse_data(60, WIDE)
    write("csr", x, y)
    fit = "fit --data.path x.npz --data.target y.npy --model.ridge 2 --data.split ordered"
    lit(f"{fit} --trainer.max_epochs 1 --run_dir start")
    lit("fit --ckpt_path start/model.ckpt --trainer.max_epochs 100 --run_dir run")
    assert saved()["converged"]
    weight, bias = direct_ridge(x[:48], y[:48], alpha=2.0)
    assert "12 held-out rows" in lit("test --ckpt_path run/model.ckpt").out
    lit("predict --ckpt_path run/model.ckpt --data.path x.npz")
    predicted = pd.read_csv("predictions.csv")["predicted_y"].to_numpy()
    assert predicted == pytest.approx(x @ weight + bias, abs=1e-4)


@pytest.mark.slow
def test_three_ranks_stream_two_row_groups_of_vectors():
    x, y = sparse_data(60, WIDE)
    write("spark", x, y)
    data = "--data.path t.parquet --data.target label --data.test_fraction 0 --data.memory_mb 0"
    model = "--model.ridge 2 --model.solver analytic"
    finish(start(f"fit {data} {model} --trainer.accelerator cpu --trainer.devices 3 --run_dir run"))
    weight, _ = direct_ridge(x, y, alpha=2.0)
    assert saved()["analytic"]["weight"][0] == pytest.approx(weight, abs=CERTIFIED)


def test_an_archive_beside_a_text_table_is_not_part_of_it():
    Path("folder").mkdir()
    Path("folder/table.txt").write_text("a,y\n1,3\n2,5\n4,9\n5,11\n")
    np.savez("folder/cache.npz", a=np.eye(3))
    close(lit_linreg.fit("folder", "y", test_fraction=0).results.analytic.weight, [[2]])
