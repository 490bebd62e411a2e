"""Writing tables as CSV and .npy."""

import io
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from lit_linreg import fit
from lit_linreg.engine import files
from lit_linreg.engine.tables.write import table_file
from tests.support import close
from tests.tables.reading import SIDES, text_of, written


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


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.string_view()])
def test_a_terminal_escape_is_spelled_out_in_csv(kind):
    with table_file(Path("p.csv")) as write:
        write(pa.table({"\x1b[2Jtag": pa.array(["\x1b]0;owned\x07"], kind)}))
    assert Path("p.csv").read_text().splitlines() == [r"\x1b[2Jtag", r"\x1b]0;owned\x07"]


def test_a_frame_is_written_as_pandas_writes_it(monkeypatch):
    monkeypatch.setattr(files, "FRAME_BATCH_ROWS", 4)
    values = [0.1, np.nan, -np.inf, -0.0, 1e16, 5e-324]
    frame = pd.DataFrame({"row": range(6), "value": values, "term": 'a, "b"'})
    text = io.StringIO()
    files.CsvWriter(text, line_end="\n").write_frame(frame)
    assert text.getvalue() == text_of(frame)


def test_formulas_are_escaped_in_csv_but_numbers_are_not():
    text = io.StringIO()
    files.CsvWriter(text).write_rows([["=1+1", "-2.5", -2.5, None]])
    assert text.getvalue() == "'=1+1,-2.5,-2.5,\r\n"


def test_escaping_keeps_different_texts_different():
    texts = ["".join(each) for size in range(5) for each in product("'=-1a \t", repeat=size)]
    escaped = pd.Series(map(files.spreadsheet_text, texts))
    undone = escaped.str.replace(r"^'(?='*(?:\s*[-+=@]|[\t\r]))", "", regex=True)
    assert undone.tolist() == texts
    assert files.spreadsheet_text("'tis") == "'tis"


def test_effects_csv_tells_a_formula_from_its_escaped_form():
    frame = pd.DataFrame({"g": ["=a", "'=a"] * 3, "x": [1, 2, 4, 3, 5, 9], "y": [1, 7, 2, 9, 4, 8]})
    fit(frame, "y ~ x | g").save("run")
    assert set(pd.read_csv("run/effects.csv").level) == {"'=a", "''=a"}


@pytest.mark.parametrize(
    ("name", "separator"), [("a.tsv.csv", ","), ("a.csv.TSV", "\t"), ("a.tsv.gz", "\t")]
)
def test_the_formats_own_suffix_sets_the_separator(name, separator):
    with table_file(Path(name)) as write:
        write(pa.table({"a": [1], "b": [2]}))
    assert pd.read_csv(name, sep=separator).to_dict("list") == {"a": [1], "b": [2]}
