"""The same table, in every format and as people save it, gives the same fit."""

import datetime
import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lit_linreg import InputError, Table
from tests.support import analytic, close, design, fitted, houses, predictions, saved, with_bias

FRAME = houses().drop(columns=["w", "street"])
TEXT = FRAME.to_csv(index=False, lineterminator="\n")
BEST = np.linalg.lstsq(design(FRAME), FRAME.price, rcond=1e-15)[0]


def formatted(number, **options):
    changed = {name: FRAME[name].map(number) for name in ("area", "price")}
    return FRAME.assign(**changed).to_csv(index=False, **options)


def european(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


def lines(change):
    return "".join(change(line) + "\n" for line in TEXT.splitlines())


DATES = ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y", "%d-%b-%y", "%B %d, %Y", "%Y/%m/%d"]
SAVED = {
    "clean": TEXT,
    **{f"separator {s!r}": FRAME.to_csv(index=False, sep=s) for s in ";\t| "},
    **{f"line end {end!r}": TEXT.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n")},
    **{f"date {form}": FRAME.to_csv(index=False, date_format=form) for form in DATES},
    "time stamps": FRAME.to_csv(index=False, date_format="%Y-%m-%dT01:00:00+01:00"),
    "decimal comma": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal comma": FRAME.to_csv(index=False, decimal=","),
    "thousands": formatted("{:,.2f}".format),
    "european thousands": formatted(european, sep=";"),
    "spaced thousands": formatted(lambda v: european(v).replace(".", "\u202f"), sep=";"),
    "currency": formatted("${:,.2f}".format),
    "scientific": formatted("{:.10E}".format),
    "bom": "\ufeff" + TEXT,
    "no last line end": TEXT.rstrip(),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "spaces": lines(lambda line: " " + line.replace(",", " , ") + " "),
    "upper-case header": FRAME.rename(columns=str.upper).to_csv(index=False),
    "title": "House price list\nExported 2024, by area\n\n" + TEXT,
    "separator line": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "empty rows": lines(lambda line: line + "\n\n,,,,"),
    "empty columns": lines(lambda line: "," + line + ",,"),
    "named empty column": FRAME.assign(remarks="").to_csv(index=False),
    "pandas' index": FRAME.to_csv(),
    "pandas' index, saved again": FRAME.to_csv(index_label="Unnamed: 0"),
    "R's write.table": FRAME.set_axis(range(1, 62)).to_csv(sep="\t", index_label=False),
    "decomposed letters": TEXT.replace("Ö", "O\u0308"),
}


def check(path, **options):
    close(
        with_bias(analytic(Table(path, "price", test_fraction=0, **options)).analytic), BEST, 1e-8
    )


@pytest.fixture(scope="module")
def model():
    return fitted(Table(FRAME, "price", test_fraction=0), solver="analytic")


@pytest.mark.parametrize("way", SAVED)
def test_as_people_save_it(way, model):
    Path("t.csv").write_bytes(SAVED[way].encode())
    check("t.csv")
    predicted = predictions(model, Table("t.csv"))[:, 0]
    close(predicted[~np.isnan(predicted)], design(FRAME) @ BEST, 1e-9)


@pytest.mark.parametrize(
    "name", ["t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.csv.zip", "T.TSV", "t.txt"]
)
def test_compressed_and_renamed(name):
    FRAME.to_csv(name, index=False, sep="," if "csv" in name else "\t")
    check(name)


@pytest.mark.parametrize("path", ["parts", "parts/*.parquet"])
def test_parquet_in_parts(path):
    Path("parts").mkdir()
    Path("parts/_SUCCESS").touch()
    FRAME[:20].astype({"district": "category"}).to_parquet("parts/a.parquet")
    FRAME.iloc[list(range(20, 61)), ::-1].to_parquet("parts/b.parquet", row_group_size=7)
    check(path)


def test_hive_folders_are_columns():
    FRAME.to_parquet("parts", partition_cols=["district"])
    check("parts", features="area,rooms,district,sold")


def test_excel_with_a_title_and_another_sheet():
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"read me": ["first"]}).to_excel(book, sheet_name="About")
        pd.DataFrame(["Sales"]).to_excel(book, sheet_name="Data", header=False, index=False)
        FRAME.to_excel(book, sheet_name="Data", startrow=3, startcol=1)
    check("t.xlsx")
    check("t.xlsx", sheet="data")


def test_a_frame_of_any_types():
    types = {"rooms": "Int8", "district": "category", "area": "object"}
    check(FRAME.astype(types).assign(sold=FRAME.sold.dt.date).set_axis(FRAME.price.to_numpy()))
    check(FRAME.assign(sold=FRAME.sold.dt.tz_localize(datetime.UTC)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "message", "flags"),
    [
        (TEXT.encode("cp1252"), "--data.encoding", ["--data.encoding", "cp1252"]),
        (TEXT.encode("utf-16"), "--data.encoding", ["--data.encoding", "utf-16"]),
        (
            TEXT.partition("\n")[2].encode(),
            "--data.columns",
            ["--data.columns", "area,rooms,district,sold,price"],
        ),
        *(
            (TEXT.replace(",", s).encode(), "--data.separator", ["--data.separator", s])
            for s in "#~:"
        ),
    ],
    ids=["cp1252", "utf-16", "no header", "#", "~", ":"],
)
def test_an_option_settles_it(lit, refused, content, message, flags):
    Path("t.csv").write_bytes(content)
    line = "fit --data.path t.csv --data.target price --data.test_fraction 0 --run_dir run"
    assert message in refused(line)
    lit(f"{line} --model.solver analytic", *flags)
    close(saved()["analytic"]["weight"][0], BEST[1:], 1e-8)
    lit("predict --ckpt_path run/model.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize(("mark", "slope"), [(",", 1), (".", 1e-3)])
def test_an_ambiguous_comma(lit, refused, mark, slope):
    Path("t.csv").write_text('x,y\n"1,000",1\n"2,000",2\n"4,000",4\n')
    line = "fit --data.path t.csv --data.target y --data.test_fraction 0 --run_dir run"
    assert "column 'x', data row 1 (line 2): '1,000' is ambiguous" in refused(line)
    lit(line, "--data.decimal", mark)
    close(saved()["analytic"]["weight"], slope)


@pytest.mark.parametrize(("day_first", "slope"), [(True, 1), (False, 1 / 31)])
def test_an_ambiguous_date(day_first, slope):
    Path("t.csv").write_text("x,y\n03/04/2024,0\n04/04/2024,1\n")
    with pytest.raises(InputError, match=r"'03/04/2024' is ambiguous.*--data\.day_first"):
        analytic(Table("t.csv", "y"))
    close(
        analytic(Table("t.csv", "y", day_first=day_first, test_fraction=0)).analytic.weight, slope
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"", "is empty"),
        ("t.csv", b"x,price\n", "no usable data rows"),
        ("t.csv", (TEXT + "1,2\n").encode(), "line 63: 2 cells"),
        ("t.csv", (TEXT + TEXT).encode(), r"data row 62 \(line 63\): 'price'"),
        ("t.csv", TEXT.replace(",North", ',"North', 1).encode(), "line"),
        ("t.csv", f"{TEXT},,Total,,{FRAME.price.sum()}\n".encode(), "line 63.*row of totals"),
        ("t.csv.gz", gzip.compress(TEXT.encode(), mtime=0)[:400], "incomplete"),
        ("t.parquet", FRAME.to_parquet()[:-9], "incomplete"),
        ("t.xlsx", TEXT.encode(), "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        analytic(Table(name, "price"))


def test_prose_over_several_lines_is_one_cell():
    frame = houses()[["area", "district", "price"]].copy()
    frame.loc[3, "district"] = "\nquiet, green, near the shops, and dear\n"
    frame.to_csv("t.csv", index=False)
    assert analytic(Table("t.csv", "price", test_fraction=0)).rows["train"] == len(frame)
