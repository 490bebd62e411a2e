"""Tables that are larger than memory, and so are cached on disk or streamed.

A tiny `memory_mb` makes a table of 3,001 rows count as large.
"""

import gc
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from lit_linreg import InputError, Table
from lit_linreg.data.base import Needs
from lit_linreg.engine.linalg import moments
from lit_linreg.engine.store import cache, storage
from lit_linreg.engine.tables.encode import EarlySums
from lit_linreg.engine.tables.readers import chunk, csv, source
from lit_linreg.engine.tables.readers.chunk import Layout
from lit_linreg.engine.tables.readers.source import Source
from tests.support import agree, analytic, close, finish, fitted, houses, saved, start

FRAME = houses(3001).sort_values("price")
FRAME.loc[::50, "area"] = np.nan
OPTIONS = {"sample_weight": "w", "cluster": "street", "missing": "mean", "val_fraction": 0.1}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Write the table, and make it take several chunks to read and several buckets to shuffle."""
    monkeypatch.setattr(csv, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr(chunk, "CHUNK_CELLS", 1)
    monkeypatch.setattr(storage, "BUCKET_BYTES", 9000)
    FRAME.to_csv("t.csv", index=False)
    FRAME.to_parquet("t.parquet", row_group_size=700, index=False)


def large(path="t.csv", **options):
    return Table(path, "price", memory_mb=0.01, cache_dir="kept", **OPTIONS | options)


def in_memory(**options):
    return Table(FRAME, "price", **OPTIONS | options)


def without_timings(results):
    return results.to_dict() | {"ran_on": None}


def stores():
    """Return the folder of each store in the cache, with the time at which it was written."""
    return {p.parent: p.stat().st_mtime_ns for p in Path("kept").glob("*/numbers.npy")}


@pytest.mark.slow
@pytest.mark.parametrize("path", ["t.csv", "t.parquet"])
def test_sgd_is_as_in_memory(path):
    cached = fitted(large(path)).results
    held = fitted(in_memory()).results
    assert len(stores()) == 1
    assert cached.converged
    close(cached.sgd.weight, held.sgd.weight)
    close(cached.analytic.weight_se, held.analytic.weight_se)
    close(cached.sgd.test.mse, held.sgd.test.mse)


@pytest.mark.slow
def test_npy_is_as_in_memory():
    np.save("x.npy", FRAME[["rooms", "w", "street"]].to_numpy(np.float32))
    np.save("y.npy", FRAME.price)
    cached = Table("x.npy", "y.npy", memory_mb=0.01, cache_dir="kept")
    held = Table("x.npy", "y.npy", memory_mb=99, cache_dir="kept")
    assert fitted(cached).linear.weight.equal(fitted(held).linear.weight)
    assert len(stores()) == 1


@pytest.mark.parametrize(("errors", "ridge"), [("cluster", 0), ("hc3", 0), ("auto", "auto")])
def test_the_analytic_solver_on_parquet_needs_no_cache(errors, ridge):
    streamed = analytic(large("t.parquet"), errors, ridge=ridge)
    held = analytic(in_memory(), errors, ridge=ridge)
    assert not Path("kept").exists()
    close(streamed.to_frame().loc[:, "sgd":"upper"], held.to_frame().loc[:, "sgd":"upper"], 1e-8)
    close(streamed.analytic.test.mae, held.analytic.test.mae)


@pytest.mark.slow
def test_the_cache_is_reused_until_the_input_or_an_option_changes():
    first = analytic(large())
    built = stores()
    assert without_timings(analytic(large())) == without_timings(first)
    assert stores() == built
    assert analytic(large(drop="rooms")).terms != first.terms
    analytic(large())
    before = Path("t.csv").stat()
    text = Path("t.csv").read_bytes()
    Path("t.csv").write_bytes(text.replace(b"North", b"Noord"))  # The size and the time stay.
    os.utime("t.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert analytic(large()).reference_levels == {"district": "Noord"}
    assert len(stores()) == 1


@pytest.mark.parametrize("name", ["about.json", "numbers.npy"])
def test_a_half_written_cache_is_rebuilt(name):
    first = analytic(large())
    path = next(iter(stores())) / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert without_timings(analytic(large())) == without_timings(first)


@pytest.mark.slow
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


def test_plain_numbers_in_text_need_no_cache(monkeypatch):
    monkeypatch.setattr(source, "MEMORY_BYTES", 1000)
    streamed = analytic(large(drop="sold"))
    held = analytic(in_memory(drop="sold"))
    assert not list(Path("kept").iterdir())
    close(streamed.to_frame().loc[:, "sgd":"upper"], held.to_frame().loc[:, "sgd":"upper"], 1e-8)
    close(streamed.analytic.test.mae, held.analytic.test.mae)


@pytest.mark.parametrize("name", ["numbers.npy", "y.npy", "codes.npy", "row.npy", "about.json"])
def test_a_damaged_cache_is_rebuilt(name, caplog):
    first = analytic(large())
    path = next(iter(stores())) / name
    content = path.read_bytes()
    if name == "about.json":
        path.write_bytes(content.replace(b"North", b"Nurth"))
    else:
        path.write_bytes(content[:4096] + bytes(512) + content[4608:])
    assert without_timings(analytic(large())) == without_timings(first)
    assert "is damaged" in caplog.text
    assert len(stores()) == 1


@pytest.mark.slow
def test_a_store_that_another_job_uses_is_not_deleted(monkeypatch):
    with monkeypatch.context() as other_job:
        other_job.setattr(cache, "_PROCESS_ID", "another")
        rows = large().load(streamed=False)
    (theirs,) = stores()
    large(drop="rooms").load(streamed=False)
    assert (theirs / "numbers.npy").exists()
    del rows
    gc.collect()
    large(drop="area").load(streamed=False)
    assert not theirs.exists()


def test_a_store_that_cannot_be_deleted_is_no_obstacle(monkeypatch):
    """Windows keeps a file for as long as it is mapped."""
    analytic(large())
    monkeypatch.setattr(shutil, "rmtree", lambda *args, **options: None)
    assert "rooms" not in analytic(large(drop="rooms")).terms


@pytest.mark.skipif(os.name == "nt", reason="no limit on the size of files")
@pytest.mark.parametrize("spool_bytes", [1000, 10**9], ids=["while parsing", "while storing"])
def test_a_write_that_fails_is_explained(spool_bytes, monkeypatch):
    import resource

    monkeypatch.setattr(source, "MEMORY_BYTES", spool_bytes)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(InputError, match=r"disk is full at kept.*--data\.cache_dir"):
            large().load(streamed=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not stores()


@pytest.mark.parametrize("change", ["shorter", "longer", "other values", "deleted"])
@pytest.mark.parametrize("kind", ["parquet", "npy"])
def test_an_input_that_changes_between_passes(change, kind):
    def save(frame):
        frame.to_parquet("t.parquet", row_group_size=700, index=False)
        np.save("t.npy", frame[["rooms", "w"]])

    save(FRAME)
    np.save("y.npy", FRAME.price)
    table = large("t.parquet") if kind == "parquet" else Table("t.npy", "y.npy", memory_mb=0.01)
    stream = table.prepare(Needs(streamed=True)).blocks
    if change == "deleted":
        Path(f"t.{kind}").unlink()
    else:
        size = {"shorter": 2000, "longer": 4000, "other values": len(FRAME)}[change]
        save(houses(size, seed=1))
    with pytest.raises(InputError, match=f"t.{kind} changed while it was being read"):
        list(stream)


def test_a_text_file_that_grows_while_it_is_read():
    chunks = Source("t.csv", Layout("price"), None).chunks(["price"], "Reading")
    next(chunks)
    with Path("t.csv").open("a") as file:
        file.write("1,2")
    with pytest.raises(InputError, match="changed while it was being read"):
        list(chunks)


@pytest.mark.slow
def test_ranks_share_the_checking(lit):
    flags = " ".join(f"--data.{name} {value}" for name, value in OPTIONS.items())
    line = f"fit --data.path t.parquet --data.target price --model.solver analytic {flags}"
    lit(f"{line} --run_dir one")
    line += " --data.memory_mb 0.01 --trainer.devices 3 --trainer.accelerator cpu"
    finish(start(f"{line} --run_dir three"))
    agree(saved("one"), saved("three"))
    # One process recognises the rows that three have checked, so their checksums agree.
    assert "held-out" in lit("test --ckpt_path three/model.ckpt").out
    FRAME.assign(rooms=FRAME.rooms.mask(FRAME.index == 7, np.inf)).to_parquet("t.parquet")
    assert "column 'rooms'" in finish(start(f"{line} --run_dir bad"), status=2).err


@pytest.mark.parametrize("path", ["t.parquet", "t.csv"])
@pytest.mark.parametrize("gap_in_row", [None, 0, 3000])
def test_a_whole_table_is_summed_as_it_is_checked(path, gap_in_row, monkeypatch):
    frame = houses(3001)[["area", "rooms"]].assign(price=np.sin(np.arange(3001)))
    frame = frame.assign(area=frame.area.mask(frame.index == gap_in_row))
    frame.to_csv("t.csv", index=False)
    frame.to_parquet("t.parquet", row_group_size=700)
    options = {"val_fraction": 0.1, "split": "ordered" if gap_in_row else "random"}
    held = analytic(Table(frame, "price", **options))
    made = []
    chunks = Source.chunks

    def counted_chunks(source, names, doing, ranks=None):
        made.append(doing)
        return chunks(source, names, doing, ranks)

    monkeypatch.setattr(Source, "chunks", counted_chunks)
    monkeypatch.setattr(moments, "SMALL_ENTRIES", 0)  # Small tables would be solved by QR.
    streamed = analytic(Table(path, "price", memory_mb=0.01, **options))
    close(streamed.to_frame().loc[:, "sgd":"upper"], held.to_frame().loc[:, "sgd":"upper"], 1e-8)
    passes = len(made)
    made.clear()
    monkeypatch.setattr(EarlySums, "possible", False)
    analytic(Table(path, "price", memory_mb=0.01, **options))
    assert len(made) - passes == (1 if gap_in_row is None else 0)
