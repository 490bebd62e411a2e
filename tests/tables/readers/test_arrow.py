"""Frames, and the formats that a library loads whole: Feather, JSON lines, Stata, SPSS and SAS."""

import shutil
import sys
import zipfile
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest

from tests.support import close
from tests.tables.reading import (
    PLAIN,
    SIDES,
    WITH_DUMMY,
    read,
    read_for,
    refusal,
    same,
    text_of,
    written,
)


def zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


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


def test_json_that_is_not_lines():
    assert "read_json" in refusal(written(PLAIN.to_json(orient="records"), "t.json"))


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
        assert "A table must be a path, or a data frame" in refusal(table)


def test_a_named_index_is_a_column_on_request():
    indexed = SIDES.set_index(["g", "b"])
    same(read(indexed), PLAIN[["a", "y"]])
    found = same(read(indexed, features="a,b,g"), WITH_DUMMY)
    close(read_for(found.schema, indexed)[0], WITH_DUMMY.iloc[:, :3].astype(float))
    same(read(indexed, categorical="g"), WITH_DUMMY.drop(columns="b"))
