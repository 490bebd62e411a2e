"""Folders, globs, zips, pipes, frames and other programs' formats."""

import gzip
import io
import os
import shutil
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from lit_linreg import InputError, Table
from lit_linreg.engine.tables.write import table_file
from tests.support import close
from tests.tables.reading import PLAIN, read, read_for, refusal, same, text_of, written

TEXT = text_of(PLAIN)
HALVES = (PLAIN[:10], PLAIN[10:])
SIDES = PLAIN.assign(g=["east"] * 10 + ["west"] * 14)[["a", "b", "g", "y"]]
WITH_DUMMY = SIDES.assign(g=SIDES.g == "west").rename(columns={"g": "g[west]"})


def zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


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


def test_folders_are_columns_of_text_files_too():
    written(text_of(HALVES[0]), "d/g=east/t.csv")
    written(text_of(HALVES[1]), "d/g=west/t.csv")
    same(read("d"), WITH_DUMMY)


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


SAS_FILE = Path(__file__).with_name("sides.sas7bdat")  # SIDES, written by R's haven 2.5.5
WRITERS = {
    "t.dta": lambda name: SIDES.astype({"g": "category"}).to_stata(name, write_index=False),
    "t.sav": lambda name: pyreadstat.write_sav(SIDES, name),
    "t.xpt": lambda name: pyreadstat.write_xport(SIDES, name),
    "t.sas7bdat": lambda name: shutil.copy(SAS_FILE, name),
    "t.feather": SIDES.to_feather,
    "t.arrow": lambda name: pl.from_pandas(SIDES).write_ipc(name),
    "stream.arrow": lambda name: pl.from_pandas(SIDES).write_ipc_stream(name),
    "t.jsonl": lambda name: SIDES.to_json(name, orient="records", lines=True),
    "t.ndjson.gz": lambda name: SIDES.to_json(name, orient="records", lines=True),
    "t.parquet.gzip": lambda name: SIDES.to_parquet(name, compression="gzip"),
    "t.csv.zst": lambda name: written(b"".join(map(zstd, text_of(SIDES).partition("west"))), name),
}


@pytest.mark.parametrize("name", WRITERS)
def test_other_programs_formats(name):
    WRITERS[name](name)
    found = read(name).frame
    assert list(found) == list(WITH_DUMMY)
    close(found, WITH_DUMMY.astype(float), 1e-14)


@pytest.mark.parametrize("name", WRITERS)
def test_they_are_refused_when_cut_short(name):
    WRITERS[name](name)
    written(Path(name).read_bytes()[: Path(name).stat().st_size * 3 // 5 + 1], name)
    assert f"{name} cannot be read" in refusal(name)


def test_value_labels_are_levels_unless_numbers_are_needed():
    frame = pd.DataFrame({"sex": [1.0, 2, 2, 1], "age": [30.0, 41, 52, 90], "y": [0.0, 1, 1, 0]})
    labels = {"sex": {1: "man", 2: "woman"}, "age": {90: "90 or more"}, "y": {0: "no", 1: "yes"}}
    pyreadstat.write_sav(frame, "t.sav", variable_value_labels=labels)
    same(read("t.sav"), frame.assign(sex=frame.sex - 1).rename(columns={"sex": "sex[woman]"}))


def test_two_codes_with_one_label_stay_apart():
    frame = pd.DataFrame({"county": [1, 2, 3], "y": 1.0})
    labels = {"county": {1: "Lincoln", 2: "Adams", 3: "Lincoln"}}
    frame.to_stata("t.dta", write_index=False, value_labels=labels)
    assert read("t.dta").schema.labels[0].levels == ("Adams", "Lincoln (1)", "Lincoln (3)")


@pytest.mark.parametrize("name", ["t.xlsx", "t.dta", "t.feather"])
def test_any_format_in_a_zip(name):
    write = WRITERS.get(name, lambda name: SIDES.to_excel(name, index=False))
    write(name)
    with zipfile.ZipFile("t.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(name)
    same(read("t.zip"), WITH_DUMMY)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    assert "lit-linreg[readstat]" in refusal(written("", "t.dta"))


@pytest.mark.parametrize(
    ("name", "advice"),
    [("t.npz", "numpy.save"), ("t.pt", "PyTorch"), ("t.safetensors", ".npy"), ("t.rds", "In R")],
)
def test_a_format_that_is_not_read_is_named(name, advice):
    message = refusal(written(b"\x80\x00", name))
    assert "does not read" in message
    assert advice in message


def test_json_that_is_not_lines():
    assert "read_json" in refusal(written(PLAIN.to_json(orient="records"), "t.json"))


@pytest.mark.parametrize("path", ["-", "/dev/stdin"])
def test_standard_input(path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    same(read(path, cache_dir="kept"))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_named_pipe():
    os.mkfifo("pipe")
    threading.Thread(target=written, args=(TEXT, "pipe"), daemon=True).start()
    same(read("pipe", cache_dir="kept"))


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        lambda frame: pl.from_pandas(frame).cast({"g": pl.Categorical}),
        pa.table,
        lambda frame: pa.concat_tables([pa.table(frame)[:5], pa.table(frame)[5:]]).to_reader(),
    ],
)
def test_any_frame_of_arrow(convert):
    same(read(convert(SIDES)), WITH_DUMMY)


def test_what_is_not_a_frame():
    for table in (pl.from_pandas(PLAIN).lazy(), PLAIN.a, PLAIN.to_numpy()):
        assert "A table is a path, or a frame" in refusal(table)


def test_a_named_index_is_a_column_on_request():
    indexed = SIDES.set_index(["g", "b"])
    same(read(indexed), PLAIN[["a", "y"]])
    found = same(read(indexed, features="a,b,g"), WITH_DUMMY)
    close(read_for(found.schema, indexed)[0], WITH_DUMMY.iloc[:, :3].astype(float))
    same(read(indexed, categorical="g"), WITH_DUMMY.drop(columns="b"))


def test_a_far_time_stamp_of_spark():
    stamps = pa.array(np.array(["2024-01-01", "9999-12-31"], dtype="datetime64[us]"))
    table = pa.table({"until": stamps, "y": [1, 2]})
    pq.write_table(table, "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert list(read("t.parquet").frame.until) == [19723, 2932896]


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


@pytest.mark.slow
def test_predictions_as_npy_and_zstd(lit, refused):
    written(text_of(SIDES))
    lit("fit --data.path t.csv --data.target y --model.solver analytic --run_dir run")
    line = "predict --ckpt_path run/model.ckpt --interval 0.9 --output"
    lit(f"{line} p.npy --keep a")
    lit(f"{line} p.csv.zst --keep a")
    close(np.load("p.npy"), pd.read_csv(pa.input_stream("p.csv.zst")), 1e-15)
    assert "--keep g is not a column of numbers" in refused(f"{line} p.npy --keep g")


def test_npy_is_written_in_batches():
    with table_file(Path("p.npy")) as write:
        for _ in range(30):
            write(pa.table({"p": [1.0, None] * 200}))
    np.testing.assert_array_equal(np.load("p.npy"), [[1], [np.nan]] * 6000)


def sheet(frame, *merged):
    """With a title, and the header in row 2 from column B."""
    book = openpyxl.Workbook()
    for row in [["", "Yields"], ["", *frame], *(["", *row] for row in frame.to_numpy().tolist())]:
        book.active.append([cell or None for cell in row])
    for cells in ("B1:E1", *merged):
        book.active.merge_cells(cells)
    book.save("t.xlsx")
    return "t.xlsx"


def test_merged_cells_count_in_each_row():
    frame = SIDES.assign(a=[5.5] * 4 + list(SIDES.a[4:]))
    found = same(read(sheet(frame, "D3:D12", "D13:D26", "B3:B6")), WITH_DUMMY.assign(a=frame.a))
    assert "D13" in found.notes["merged_cells"]
    assert "B9 is merged across columns" in refusal(sheet(SIDES, "B9:C9"))


def test_labels_written_once_draw_a_note():
    frame = SIDES.assign(g=SIDES.g.mask(SIDES.g.duplicated()))
    assert "fill it down" in read(written(text_of(frame))).notes["merged_cells"]


def test_rows_are_known_by_their_place_in_the_input():
    written(text_of(HALVES[0].mask(HALVES[0].a == PLAIN.a[1], axis=0).assign(y=1)), "d/1.csv")
    written(text_of(HALVES[1]), "d/2.csv")
    provenance = Table("d", "y").prepare().provenance
    assert provenance.input_rows(np.array([22, 0, 1, 9])).tolist() == [24, 1, 3, 11]
    assert provenance.describe_row(8) == f"{Path('d/1.csv')}, row 10"
    assert provenance.describe_row(9) == f"{Path('d/2.csv')}, row 1"


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.string_view()])
def test_a_terminal_escape_is_spelled_out_in_csv(kind):
    with table_file(Path("p.csv")) as write:
        write(pa.table({"\x1b[2Jtag": pa.array(["\x1b]0;owned\x07"], kind)}))
    assert Path("p.csv").read_text().splitlines() == [r"\x1b[2Jtag", r"\x1b]0;owned\x07"]
