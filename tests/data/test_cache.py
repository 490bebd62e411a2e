"""Tables larger than memory, which a small --data.memory_mb stands in for."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from lit_linreg import InputError, Table
from lit_linreg.data import store
from lit_linreg.tables.formats import columnar, grid
from tests.support import analytic, close, fitted, houses

FRAME = houses(3001).sort_values("price")
FRAME.loc[::50, "area"] = np.nan
OPTIONS = {"sample_weight": "w", "cluster": "street", "missing": "mean", "val_fraction": 0.1}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(grid, "CHUNK_CELLS", 3000)
    monkeypatch.setattr(columnar, "CHUNK_CELLS", 1)
    monkeypatch.setattr(store, "BUCKET_BYTES", 9000)
    FRAME.to_csv("t.csv", index=False)
    FRAME.to_parquet("t.parquet", row_group_size=700, index=False)


def large(path="t.csv", **options):
    return Table(path, "price", memory_mb=0.01, cache_dir="kept", **OPTIONS | options)


def stores():
    return {p.parent: p.stat().st_mtime_ns for p in Path("kept").glob("*/numbers.npy")}


@pytest.mark.parametrize("path", ["t.csv", "t.parquet"])
def test_sgd_is_as_in_memory(path):
    streamed, held = (fitted(d).results for d in (large(path), Table(FRAME, "price", **OPTIONS)))
    assert len(stores()) == 1
    assert streamed.converged
    close(streamed.sgd.weight, held.sgd.weight)
    close(streamed.analytic.weight_se, held.analytic.weight_se)
    close(streamed.sgd.test.mse, held.sgd.test.mse)


def test_npy_is_as_in_memory():
    np.save("x.npy", FRAME[["rooms", "w", "street"]].to_numpy(np.float32))
    np.save("y.npy", FRAME.price)
    streamed, held = (Table("x.npy", "y.npy", memory_mb=mb, cache_dir="kept") for mb in (0.01, 99))
    assert fitted(streamed).linear.weight.equal(fitted(held).linear.weight)
    assert len(stores()) == 1


@pytest.mark.parametrize(("errors", "ridge"), [("cluster", 0), ("hc3", 0), ("auto", "auto")])
def test_the_analytic_solver_on_parquet_needs_no_cache(errors, ridge):
    tables = (large("t.parquet"), Table(FRAME, "price", **OPTIONS))
    streamed, held = (analytic(table, errors, ridge=ridge) for table in tables)
    assert not Path("kept").exists()
    close(streamed.to_frame().iloc[:, 2:], held.to_frame().iloc[:, 2:], 1e-8)
    close(streamed.analytic.test.mae, held.analytic.test.mae)


def test_the_cache_is_reused_until_the_input_or_an_option_changes():
    first, built = analytic(large()), stores()
    assert analytic(large()).to_dict() == first.to_dict()
    assert stores() == built
    assert analytic(large(drop="rooms")).terms != first.terms
    analytic(large())
    before, text = Path("t.csv").stat(), Path("t.csv").read_bytes()
    Path("t.csv").write_bytes(text.replace(b"North", b"Noord"))  # the same size and time
    os.utime("t.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert analytic(large()).reference_levels == {"district": "Noord"}
    assert len(stores()) == 1


@pytest.mark.parametrize("name", ["about.json", "numbers.npy"])
def test_a_half_written_cache_is_rebuilt(name):
    first = analytic(large())
    path = next(iter(stores())) / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert analytic(large()).to_dict() == first.to_dict()


def test_caches_do_not_pile_up_and_other_files_stay():
    Path("kept/mine").mkdir(parents=True)
    for number in range(5):
        analytic(large(shutil.copy("t.csv", f"{number}.csv")))
    assert len(stores()) == 3
    assert Path("kept/mine").exists()


def test_a_full_disk_is_explained(monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100))
    with pytest.raises(InputError, match=r"disk is full at kept.*--data\.cache_dir"):
        analytic(large())
    assert not stores()
