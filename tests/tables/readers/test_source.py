"""Tables made of folders, globs, zips, pipes and shards."""

import gzip
import io
import os
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lit_linreg import Table
from tests.tables.reading import (
    HALVES,
    PLAIN,
    TEXT,
    WITH_DUMMY,
    read,
    refusal,
    same,
    text_of,
    written,
)


@pytest.mark.parametrize("path", ["d", "d/**", "d/**/*", "d/**/*.csv", "d/*", "d/**/**"])
def test_each_file_is_read_once(path):
    written(text_of(HALVES[0]), "d/1/deep/t.csv")
    written(text_of(HALVES[1]), "d/2/t.csv")
    written("", "d/_SUCCESS")
    written(TEXT, "d/_temporary/0/t.csv")
    Path("d/3").mkdir()
    same(read(path))


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_a_link_is_the_same_file():
    Path(written(TEXT, "d/2024.csv")).with_name("latest.csv").symlink_to("2024.csv")
    same(read("d"))


def test_a_glob_keeps_a_table_whose_name_starts_with_an_underscore():
    written(text_of(HALVES[0]), "d/_a.csv")
    written(text_of(HALVES[1]), "d/b.csv")
    same(read("d/*.csv"))


def test_a_zip_is_a_folder():
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.writestr("README.txt", "About the data")
        archive.writestr("__MACOSX/g=east/._t.parquet", "junk")
        archive.writestr("g=west/t.parquet", HALVES[1].to_parquet(index=False))
        archive.writestr("g=east/t.parquet", HALVES[0].to_parquet(index=False))
    same(read("t.zip"), WITH_DUMMY)


def test_empty_parts_are_passed_over():
    for place, text in enumerate(["", "a,b,y\n", TEXT, "\n"]):
        written(gzip.compress(text.encode()), f"d/{place}.csv.gz")
    assert "0.csv.gz" in same(read("d")).notes["empty_files"]
    written(pd.DataFrame({"a": pd.Series([], dtype=str)}).to_parquet(), "p/0.parquet")
    written(PLAIN.to_parquet(), "p/1.parquet")
    same(read("p"))


@pytest.mark.parametrize("log", ["_delta_log/0.json", "metadata/v1.metadata.json"])
@pytest.mark.parametrize("path", ["d", "d/data", "d/**/*.parquet"])
def test_a_table_with_a_log_is_refused(log, path):
    written(PLAIN.to_parquet(), "d/data/0.parquet")
    written("{}", f"d/{log}")
    assert "rows that were deleted" in refusal(path)


@pytest.mark.parametrize(
    ("name", "advice"),
    [("t.pt", "PyTorch"), ("t.safetensors", ".npy"), ("t.rds", "In R")],
)
def test_a_format_that_is_not_read_is_named(name, advice):
    message = refusal(written(b"\x80\x00", name))
    assert "does not read" in message
    assert advice in message


@pytest.mark.parametrize("path", ["-", "/dev/stdin"])
def test_standard_input(path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    same(read(path, cache_dir="kept"))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_named_pipe():
    os.mkfifo("pipe")
    threading.Thread(target=written, args=(TEXT, "pipe"), daemon=True).start()
    same(read("pipe", cache_dir="kept"))


def test_a_far_time_stamp_of_spark():
    stamps = pa.array(np.array(["2024-01-01", "9999-12-31"], dtype="datetime64[us]"))
    table = pa.table({"until": stamps, "y": [1, 2]})
    pq.write_table(table, "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert list(read("t.parquet").frame.until) == [19723, 2932896]


@pytest.mark.parametrize(("path", "target"), [("x/*.npy", "y*_*.npy"), ("x", "y.npy")])
def test_shards_of_npy(path, target):
    Path("x").mkdir()
    np.save("y.npy", PLAIN.y)
    for shard in range(12):
        np.save(f"x/{shard}.npy", PLAIN[["a", "b"]][2 * shard : 2 * shard + 2])
        np.save(f"y_{shard}.npy", PLAIN.y[2 * shard : 2 * shard + 2])
    same(read(path, target), PLAIN.set_axis(["x0", "x1", "y"], axis=1))
    Path("x/3.npy").unlink()
    assert "--data.path has" in refusal(path, target)


def test_rows_are_known_by_their_place_in_the_input():
    written(text_of(HALVES[0].mask(HALVES[0].a == PLAIN.a[1], axis=0).assign(y=1)), "d/1.csv")
    written(text_of(HALVES[1]), "d/2.csv")
    provenance = Table("d", "y").prepare().provenance
    assert provenance.input_rows(np.array([22, 0, 1, 9])).tolist() == [24, 1, 3, 11]
    assert provenance.describe_row(8) == f"{Path('d/1.csv')}, row 10"
    assert provenance.describe_row(9) == f"{Path('d/2.csv')}, row 1"
