"""Text files: where the table starts, and how its lines become rows."""

import csv
import io
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_linreg import InputError
from lit_linreg.engine.tables.readers import csv as csv_reader
from lit_linreg.engine.tables.readers.chunk import Layout
from lit_linreg.engine.tables.readers.csv import Dialect
from lit_linreg.engine.tables.readers.source import Source
from tests.tables.reading import PLAIN, TEXT, read, read_for, refusal, same, text_of, written

HEADER, *ROWS = TEXT.splitlines()
BODY = text_of(PLAIN, header=False)
NAMED = PLAIN.set_axis([f"car {n}" for n in range(len(PLAIN))])


@pytest.fixture(autouse=True, params=[40, 2**22], ids=["small blocks", "one block"])
def block_size(request, monkeypatch):
    monkeypatch.setattr(csv_reader, "BLOCK_BYTES", request.param)


def savetxt(**options):
    text = io.StringIO()
    np.savetxt(text, PLAIN, **options)
    return text.getvalue()


def with_text(cells, place=3):
    """Write PLAIN with a column `t`. `cells` gives some of its cells verbatim, by line number."""
    rows = [["a", "b", "y"], *(row.split(",") for row in ROWS)]
    for number, row in enumerate(rows):
        row.insert(place, cells.get(number + 1, "t"))
    return written("".join(",".join(row) + "\n" for row in rows))


ORDINARY = {
    "savetxt": savetxt(header="a b y", footer="the end"),
    "savetxt with commas": savetxt(header="From a rig\na,b,y", delimiter=","),
    "savetxt with a sentence as wide": savetxt(header="y is last\na b y"),
    "many comments": "# about y, and more\n" * 300 + TEXT,
    "comments among the rows": "\n".join([HEADER, *ROWS[:5], '# new day, "wet', "#x", *ROWS[5:]]),
    "R's names, spaces": text_of(NAMED, index=True, index_label=False, sep=" ", quoting=2),
    "R's names, unquoted": text_of(NAMED, index=True, index_label=False, sep="\t"),
    "tabs and spaces": TEXT.replace(",", " \t ", 30).replace(",", "   "),
    "a separator after each row": "\n".join([HEADER, *(f"{row}," for row in ROWS)]),
    "remarks in the margin": "\n".join([f"{HEADER},,", f"{ROWS[0]},check,", *ROWS[1:]]),
    "old Mac": TEXT.replace("\n", "\r"),
    "spaces before quotes": text_of(PLAIN, quoting=1).replace(",", ", "),
}


@pytest.mark.parametrize("form", ORDINARY)
def test_ordinary_files(form):
    same(read(written(ORDINARY[form])))


@pytest.mark.parametrize("place", [0, 1, 3])
@pytest.mark.parametrize(
    "cell",
    [
        '"12 Main St, Flat 3, Rear\nSpringfield, IL, USA, Earth\n1, The Mews, Leeds, 62704\n"',
        '"He said ""no"",\r\n\r\n# and left"',
        '12" vinyl',
        f'"{"0 1, " * 50_000}"',
    ],
    ids=["address", "prose", "inches", "long"],
)
def test_a_cell_may_hold_anything(cell, place):
    same(read(with_text({4: cell, 25: cell}, place), drop="t"))


@pytest.mark.parametrize("place", [0, 1, 3])
@pytest.mark.parametrize("closed_on", [6, 20, 99])
def test_a_stray_quote_never_swallows_rows(place, closed_on):
    path = with_text({5: '"Tall tales', closed_on: 'Vinyl 12"'}, place)
    assert "line 5: a quote is not closed" in refusal(path, drop="t")


@pytest.mark.parametrize(("cells", "line"), [({25: '"cut'}, 25), ({1: '"t', 4: 'x"'}, 1)])
def test_a_stray_quote_at_either_end(cells, line):
    assert f"line {line}: a quote is not closed" in refusal(with_text(cells), features="a,b")


def test_a_backslash_escape_is_named_and_then_read():
    path = with_text({3: r'"say \"a, b\""', 9: r'"c:\\"'})
    assert "--data.escape" in refusal(path)
    assert read(path, escape="\\").schema.labels[0].levels == ("c:\\", 'say "a, b"', "t")


@pytest.mark.parametrize(
    ("header", "row"), [("a,b,y,,", "1,234.5,6,7,"), ("a,b,y,t,", "1,234.5,6,7,north")]
)
def test_a_split_number_under_a_padded_header(header, row):
    rows = [f"{each},{'north' if 't' in header else ''}," for each in ROWS]
    rows[7] = row
    assert "line 9: " in refusal(written("\n".join([header, *rows])))


def test_a_decimal_comma_in_every_row_is_not_row_names():
    text = "name,a,y\n" + "".join(f"p{n},{n},5,{n * n}\n" for n in range(9))
    assert "line 2: 4 cells where the header has 3" in refusal(written(text))


def test_line_numbers_count_every_line():
    lines = ["Title", "", f"{HEADER},t", f'{ROWS[0]},"two\nlines"', "", "# note"]
    lines += [f"{row},t" for row in ROWS[1:]]
    assert "data row 25 (line 31): 'x'" in refusal(written("\r\n".join([*lines, "1,x,3,t"])))


@pytest.mark.parametrize(
    ("above", "skip_rows", "noted"),
    [
        ("", None, False),
        ("# y is the level\n#\n", None, False),
        ("Levels of y,,\n", None, True),
        ("p,q,r\n", None, True),
        ("p,q,y\n", None, True),
        ("a,b,y\n", None, False),
        ("y,b,a\n1,2,3\n", 2, False),
    ],
)
def test_columns_always_win(above, skip_rows, noted):
    path = written(above + BODY)
    found = same(read(path, columns="a,b,y", skip_rows=skip_rows))
    assert ("lines_skipped" in found.notes) == noted
    x, _ = read_for(found.schema, path, columns="a,b,y", skip_rows=skip_rows)
    np.testing.assert_array_equal(x, PLAIN[["a", "b"]])


def test_columns_that_contradict_the_header():
    assert "--data.skip_rows 1" in refusal(written(TEXT), columns="b,a,y")
    assert "has 3 columns, but --data.columns names 4" in refusal(written(BODY), columns="a,b,c,y")


def test_a_file_to_predict_may_have_a_header_of_its_own():
    schema = read(written(BODY), columns="a,b,y").schema
    x, _ = read_for(schema, written(text_of(PLAIN[["b", "a"]]), "new.csv"), columns="a,b,y")
    np.testing.assert_array_equal(x, PLAIN[["a", "b"]])


def test_skip_rows_passes_over_anything():
    path = written('"Report,,\ny,of,2024\n' + TEXT)
    schema = same(read(path, skip_rows=2)).schema
    for new in (path, written(TEXT, "new.csv")):
        np.testing.assert_array_equal(read_for(schema, new, skip_rows=2)[0], PLAIN[["a", "b"]])
    assert "--data.skip_rows" in refusal(path, skip_rows=3)
    assert "quote on line 1" in refusal(path)
    assert "no lines left after the 99" in refusal(path, skip_rows=99)


def test_empty_rows_are_predicted_but_not_at_the_end():
    schema = read(written(TEXT)).schema
    x, _ = read_for(schema, written("\n".join([HEADER, *[",,"] * 20, *ROWS, *[",,"] * 20])))
    assert np.isnan(x[:20]).all()
    np.testing.assert_array_equal(x[20:], PLAIN[["a", "b"]])


@pytest.mark.slow
def test_too_wide_a_file_is_refused_from_its_header():
    row = ",".join(["1.5"] * 20_000) + "\n"
    path = written(",".join(f"x{n}" for n in range(19_999)) + ",y\n" + row * 12 + "\0" * 9)
    assert "at most 5,000" in refusal(path)


CELL = st.text('ab ,;"\n#é', max_size=6).map(lambda text: f"w{text}w")


@settings(max_examples=40)
@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=12), st.sampled_from(["\n", "\r\n"]))
def test_what_the_csv_module_writes_comes_back(cells, line_end):
    frame = pd.DataFrame(cells, columns=["s", "t"]).assign(y="1")
    path = written(text_of(frame[["s", "y", "t"]], lineterminator=line_end, quoting=csv.QUOTE_ALL))
    chunks = list(Source(path, Layout("y"), None).chunks(["s", "t"], ""))
    for name in "st":
        assert [c for chunk in chunks for c in chunk.columns[name].to_pylist()] == list(frame[name])


PIECES = st.sampled_from(["1", "2.5", "a", " ", ",", ",", '"', "\n", "\r\n", "\r", "#", "\\", "\t"])
LINES = st.sampled_from(["1,2,3\n", '"a",2,"3"\n', "1, 2,\n"]) | st.lists(PIECES, max_size=8).map(
    "".join
)


@settings(max_examples=100)
@given(st.lists(LINES, max_size=6), st.sampled_from([None, "\\"]), st.booleans())
def test_arrow_and_the_csv_module_agree(lines, escape, keep_empty_rows):
    path = written("a,b,y\n1,2,3\n" + "".join(lines))
    layout = Layout("y", separator=",", escape=escape, keep_empty_rows=keep_empty_rows)

    def outcome():
        try:
            chunks = list(Source(path, layout, None).chunks(["a", "b", "y"], ""))
        except InputError as error:
            return str(error)
        columns = ((c.lines, *(each.to_pylist() for each in c.columns.values())) for c in chunks)
        rows = (row for each in columns for row in zip(*each, strict=True))
        return [[str(cell).lstrip(" ") for cell in row] for row in rows]  # as every reader does

    with mock.patch.object(Dialect, "split_regular", return_value=None):
        wanted = outcome()
    assert outcome() == wanted


def test_the_escape_cannot_be_a_separator_that_is_given_by_name():
    path = written(text_of(PLAIN, sep="\t"))
    assert "cannot be the same" in refusal(path, separator="tab", escape="\t")
