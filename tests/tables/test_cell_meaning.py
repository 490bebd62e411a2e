"""Cells that could be taken in two ways mean the same to features, ids, filters and formulas."""

import datetime
import decimal
import json
import shlex
import warnings

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
import statsmodels.formula.api as smf

import lit_linreg
from lit_linreg import FitWarning, InputError, Table
from lit_linreg.engine.terms.decisions import Evaluator
from tests.formulas.test_fitting import fit, quietly
from tests.support import close, notes, rewrite_schema, trainer
from tests.tables.reading import read, read_for, refusal, text_of, written

LONG_ID = 1234567890123456700
DAYS = pd.date_range("2024-01-05", periods=12)


def table(rows=60, **columns):
    """Return random `x` and `y`, and these columns, whose values are repeated in turn."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=rows), "y": random.normal(size=rows)})
    for name, values in columns.items():
        frame[name] = pd.Series(values).iloc[np.arange(rows) % len(values)].array
    return frame


def kept(source, where, **options):
    """Return the target in the rows that `where` keeps."""
    return read(source, features="x", where=where, **options).frame.y.tolist()


def predicted(model, source):
    return model.predict(source).iloc[:, 0]


# ---- Labels


@pytest.mark.parametrize("label", ["1.1", "1.10", "07", "7"])
def test_a_label_in_a_condition_is_that_level_alone(label):
    frame = table(code=["1.1", "1.10", "07", "7", *"ABCDE"])
    is_label = frame.code == label
    assert kept(frame, f"code == '{label}'") == frame.y[is_label].tolist()
    assert kept(frame, f"code != {label}") == frame.y[~is_label].tolist()
    found = read(
        frame, None, formula=f"I(code == '{label}') ~ x + I(x * (code == '{label}'))"
    ).frame
    assert found.iloc[:, 2].tolist() == is_label.tolist()
    assert found.iloc[:, 1].tolist() == (frame.x * is_label).tolist()


@pytest.mark.parametrize("role", ["categorical", "absorb", "cluster"])
@pytest.mark.parametrize("others", [["2.5"], ["07", "7", "A"]])
def test_a_filter_keeps_apart_what_the_fit_keeps_apart(role, others):
    frame = table(code=["1.1", "1.10", *others])
    model = fit(frame, "y", where="code != '1.10'", test_fraction=0.2, **{role: "code"})
    assert model.results.rows["excluded"] == (frame.code == "1.10").sum()
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        (scores,) = trainer().test(model, Table(frame, "y"), verbose=False)
    close(scores["test/mse"], model.results.analytic.test.mse[0])


def test_a_label_is_not_taken_for_another_that_its_table_has_too():
    frame = table(code=["1.1", "1.10", *"ABC"])
    for formula in ("y ~ x + code", "y ~ x | code"):
        with pytest.warns(FitWarning, match=r"do not occur in the training rows.*1\.10"):
            fit(frame[frame.code != "1.10"], formula).predict(frame)
    for formula in ("y ~ I(code == '1.10')", "y ~ C(code, '1.10')"):
        assert "the value '1.10'" in refusal(frame, None, formula=formula, where="code != '1.10'")


def test_a_label_finds_its_level_among_very_many():
    frame = table(12_000, zip=[f"{number:05}" for number in range(11_999)] + ["7"])
    assert kept(frame, "zip == 11998") == [frame.y[11_998]]
    assert kept(frame, "zip == '7'") == [frame.y[11_999]]


def test_a_stored_filter_keeps_the_meaning_that_it_had_in_the_fit():
    frame = table(code=["1.1", "1.10", "07", "A"])
    model = fit(frame, "y ~ x", where="code in ('1.10', '07')", categorical="code")
    # The new table lacks 1.10, and a spreadsheet has taken the zero from 07.
    new = table(code=[1.1, 7.0])
    (scores,) = trainer().test(model, Table(new), verbose=False)
    errors = (quietly(model.predict, new).predicted_y - new.y).abs()
    close(scores["test/mae"], errors[new.code == 7].mean())


def test_padded_ids_are_found_without_their_zeros():
    frame = table(g=["007", "012", "100"])
    model = fit(frame, "y ~ x | g")
    close(predicted(model, frame.astype({"g": int})), smf.ols("y ~ x + g", frame).fit().predict())


def test_ids_that_differ_only_in_their_zeros_draw_a_note():
    found = read(table(g=["007", "07", "8"]), features="x", cluster="g")
    assert "g (007 / 07)" in found.notes["labels_differ_in_case"]


def test_true_is_one_level_in_any_case():
    frame = table(g=["TRUE", "true", "False", "false"])
    assert len(read(frame, categorical="g").schema.labels[0].levels) == 2
    assert fit(frame, "y ~ x | g").results.absorbed == {"g": 2}


def test_a_filter_may_order_labels_that_are_numbers():
    frame = table(cyl=pd.Categorical([4, 6, 8]))
    found = read(frame, where="cyl > 4")
    assert list(found.frame) == ["x", "cyl[8]", "y"]
    assert found.frame.y.tolist() == frame.y[frame.cyl != 4].tolist()


def test_na_among_labels_is_a_level_with_a_note():
    frame = table(region=["NA", "north", "west"])
    found = read(written(text_of(frame)))
    assert found.schema.labels[0].levels == ("NA", "north", "west")
    assert "NA in region (20 rows)" in found.notes["label_named_missing"]
    assert "--data.where \"region != 'NA'\"" in found.notes["label_named_missing"]
    assert "label_named_missing" not in read("t.csv", where="region != 'NA'").notes
    assert "label_named_missing" not in read(table(pool=["None", "heated"])).notes


def test_na_in_the_condition_of_a_target_is_a_warning():
    frame = table(sold=["yes", "no", "NA", "yes"])
    with pytest.warns(FitWarning, match='NA in sold.*na_values="sold=NA"'):
        lit_linreg.fit(frame, "I(sold == 'yes') ~ x")
    results = lit_linreg.fit(frame, "I(sold == 'yes') ~ x", na_values="sold=NA").results
    wanted = smf.ols("I(1.0 * (sold == 'yes')) ~ x", frame[frame.sold != "NA"]).fit()
    close(results.analytic.weight[0], wanted.params.iloc[1:])


# ---- Numbers


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "where",
    ["dose <= 0.2", "dose != 0.1", "dose in (0.1, 0.3)", "dose - 0.1 == 0", "dose == wide"],
)
def test_narrow_floats_compare_as_they_are_written(dtype, where):
    wide = table(dose=[0.1, 0.2, 0.3], wide=[0.1, 0.2])
    narrow = wide.astype({"dose": dtype})
    narrow.to_parquet("t.parquet")
    wanted = wide.query(where).y.tolist()
    assert kept(narrow, where) == wanted
    assert kept("t.parquet", where) == wanted


def test_a_threshold_taken_from_a_float32_column_is_one_of_its_values():
    frame = table(dose=np.array([0.1, 0.7, 0.9], np.float32))
    assert kept(frame, f"dose <= {float(frame.dose[1])}") == frame.y[frame.dose < 0.8].tolist()


def test_a_widened_copy_of_a_float32_has_its_level():
    narrow = table(dose=np.array([0.1, 0.2, 0.3], np.float32))
    widened = narrow.astype({"dose": float})
    for fitted_on, other in ((narrow, widened), (widened, narrow)):
        model = fit(fitted_on, "y ~ x + C(dose)")
        close(predicted(model, other), predicted(model, fitted_on))


def test_an_earlier_model_decides_as_it_did_in_its_fit():
    narrow = table(dose=np.array([0.1, 0.2, 0.3], np.float32), code=["07", "7", *"ABC"])
    widened = narrow.astype({"dose": float})
    model = fit(widened, "y ~ I(dose <= 0.2)", where="code in ('07', '7')")
    model.save("run")

    def as_format_2_wrote_it(schema):
        del schema["trained_on"]["is_exact"]
        schema["where"] = "code == '7'"
        schema["other_columns"] = [each | {"levels": []} for each in schema["other_columns"]]
        return json.dumps(schema)

    rewrite_schema("run/model.ckpt", as_format_2_wrote_it)
    earlier = lit_linreg.LinearRegression.load_from_checkpoint("run")
    close(predicted(earlier, narrow), predicted(model, widened))
    (scores,) = trainer().test(earlier, Table(narrow), verbose=False)
    close(scores["test/mse"], model.results.analytic.train.mse[0])


def test_a_float32_is_fitted_with_every_digit():
    frame = table(dose=np.array([0.1, 0.2, 0.3], np.float32))
    found = read(frame, None, formula="y ~ dose + I(dose > 0.1)", where="dose < 1").frame
    assert found.dose.tolist() == frame.dose.astype(float).tolist()


@pytest.mark.parametrize(
    "write",
    [
        lambda user: user,
        lambda user: np.uint64(10**19 + user),
        lambda user: f"{user:,}",
        lambda user: str(10**25 + user),
        lambda user: decimal.Decimal(user),
        lambda user: -user,
    ],
)
def test_long_ids_compare_exactly(write):
    users = [write(LONG_ID + number) for number in range(10)]
    frame = table(user=users)
    second = str(users[1]).replace(",", "")
    for source in (frame, written(text_of(frame))):
        assert kept(source, f"user == {second}") == frame.y[1::10].tolist()
        assert len(kept(source, f"user <= {second}")) == (54 if second[0] == "-" else 12)
        model = fit(source, f"y ~ x + C(user, {second})")
        assert model.results.reference_levels == {"user": second}
        wanted = smf.ols("y ~ x + C(k)", frame.assign(k=np.arange(60) % 10)).fit().predict()
        close(predicted(model, source), wanted, 1e-8)


def test_the_neighbour_of_a_long_id_is_unseen():
    frame = table(user=[2**60, 2**60 + 512])
    with pytest.warns(FitWarning, match=f"do not occur in the training rows.*{2**60 + 1}"):
        fit(frame, "y ~ x + C(user)").predict(frame.assign(user=2**60 + 1))


@pytest.mark.parametrize("rows", [61, 67, 103])
def test_a_computed_level_does_not_depend_on_the_position_of_its_row(rows):
    frame = table(rows, d=[1, 13, 29, 100])
    model = fit(frame, "y ~ C(d^0.3)")
    assert len(model.results.terms) == 3
    means = frame.groupby("d").y.transform("mean")
    close(predicted(model, frame), means)
    close([predicted(model, frame[row : row + 1]).item() for row in range(4)], means[:4])
    assert kept(frame, "d^0.3 == 13^0.3") == frame.y[frame.d == 13].tolist()


def test_a_computed_level_is_found_when_its_last_digit_differs():
    frame = table(d=[2.0, 13.0, 29.0])
    model = fit(frame, "y ~ C(log(d))")
    close(predicted(model, frame.assign(d=frame.d * (1 + 4e-16))), predicted(model, frame))


def test_nested_chains_of_comparisons_do_not_double_the_work(monkeypatch):
    decided = []
    decide = Evaluator._decide
    monkeypatch.setattr(Evaluator, "_decide", lambda *args: decided.append(1) or decide(*args))
    frame = table()
    counts = []
    for depth in (5, 10):
        where = "x"
        for _ in range(depth):
            where = f"(0 < {where} < 2)"
        decided.clear()
        assert kept(frame, where) == frame.query("0 < x < 2").y.tolist()
        counts.append(len(decided))
    assert counts[1] == 2 * counts[0]


def test_a_model_remembers_quoted_decimal_commas():
    schema = read(written('a,y\n"1,5",2\n"2,25",3\n')).schema
    x, found = read_for(schema, written("a,b\n1.250,1\n", "new.csv"))
    assert x[0, 0] == 1250
    assert "decimal_assumed" in found


def test_the_decimal_mark_of_another_program_is_not_assumed():
    schema = read(written("a;y\n1,5;2\n2,25;3\n")).schema
    with pytest.raises(InputError, match="ambiguous"):
        read_for(schema, written("a,b\n1.250,1\n", "new.csv"))


def test_a_saved_model_remembers_its_separator():
    fit(written('a,y\n"1,5",3\n"2,25","4,5"\n4,8\n'), "y").save("run")
    model = lit_linreg.LinearRegression.load_from_checkpoint("run/model.ckpt")
    close(quietly(model.predict, written("a,b\n1.250,1\n", "new.csv")), [[2500]])


# ---- Missing values


@pytest.mark.parametrize(
    "where", ["g != ''", "not is.na(g)", "g != 'NA'", "g not in ('', 99)", "!is.na(g + 1)"]
)
@pytest.mark.parametrize("gap", ["", "NA"])
def test_rows_with_no_id_can_be_left_out(where, gap):
    frame = table(g=[1, 2, None, 3])
    path = written(text_of(frame, na_rep=gap))
    assert 'use --data.where "not is.na(g)"' in read(path, absorb="g").notes["level_named_missing"]
    found = read(path, absorb="g", where=where)
    assert len(found.frame) == 45
    assert not {"level_named_missing", "where_undecided"} & found.notes.keys()


def test_the_note_on_text_ids_names_a_filter_that_works():
    frame = table(**{"shop id": ["a", "b", "NA", None]})
    note = read(frame, absorb="shop id").notes["level_named_missing"]
    option = note[note.index("--data.where") :].removesuffix(".")
    assert option == """--data.where '`shop id` not in ("NA", "")'"""
    assert len(read(frame, absorb="shop id", where=shlex.split(option)[1]).frame) == 30


@pytest.mark.parametrize("values", [[1.5, None, 2], ["a", None, "b"], [DAYS[0], None, DAYS[1]]])
def test_a_row_is_not_dropped_for_a_value_that_only_is_na_reads(values):
    frame = table(z=values)
    wanted = smf.ols("y ~ x + gap", frame.assign(gap=frame.z.isna() * 1.0)).fit()
    model = fit(frame, "y ~ x + is.na(z)", missing="error")
    assert model.results.terms == ["x", "is.na(z)"]
    assert not {"rows_dropped", "values_filled"} & notes(model.results).keys()
    close(predicted(model, frame), wanted.predict())
    as_target = fit(frame, "is.na(z) ~ x").results
    close(as_target.analytic.weight[0], np.polyfit(frame.x, frame.z.isna(), 1)[:1])


def test_is_na_sees_a_value_before_it_is_filled():
    frame = table(z=[1.5, None, -2, 7, 4])
    filled = frame.assign(
        z=frame.z.fillna(frame.z.mean()), gap=frame.z.isna() * 1.0, no_log=1.0 - (frame.z > 0)
    )
    model = fit(frame, "y ~ z + is.na(z) + is.na(log(z))", missing="mean")
    close(
        model.results.analytic.weight[0], smf.ols("y ~ z + gap + no_log", filled).fit().params[1:]
    )
    assert fit(frame, "y ~ z + I(x * is.na(z))").results.rows["dropped"] == 12


# ---- Dates


@pytest.mark.parametrize("form", ["%Y-%m-%d 00:00:00", "%Y-%m-%dT00:00Z", "%d %b %Y", "%m/%d/%y"])
def test_a_day_is_one_group_however_it_is_spelled(form):
    frame = table(48, day=DAYS)
    spelled = frame.day.dt.strftime("%Y-%m-%d").where(frame.index < 24, frame.day.dt.strftime(form))
    check_twelve_days(frame.assign(day=spelled), frame)


def test_a_day_is_one_group_whatever_its_type():
    frame = table(48, day=DAYS)
    written("", "parts/_SUCCESS")
    frame[:24].assign(day=frame.day.dt.date).to_parquet("parts/1.parquet")
    frame[24:].to_parquet("parts/2.parquet")
    check_twelve_days("parts", frame)


def check_twelve_days(source, frame):
    wanted = smf.ols("y ~ x + C(day)", frame).fit().predict()
    absorbed = fit(source, "y ~ x | day", cluster="day")
    assert absorbed.results.absorbed == {"day": 12}
    assert absorbed.results.analytic.clusters == 12
    for model in (absorbed, fit(source, "y", categorical="day")):
        close(predicted(model, source), wanted)
        close(predicted(model, frame), wanted)
    split = {"split": "group", "split_by": "day", "test_fraction": 0.5}
    data = Table(source, "y", "x", **split).prepare()
    train, test = (
        {frame.day[row] for b in rows for row in b.row.tolist()} for rows in (data.train, data.test)
    )
    assert len(train) == len(test) == 6


def test_codes_that_look_like_dates_are_not_merged_among_other_labels():
    frame = table(g=["1-13-20", "01-13-20", "A", "B", "C"])
    assert fit(frame, "y ~ x | g").results.absorbed == {"g": 5}


def test_nanoseconds_keep_ids_apart():
    frame = table(t=DAYS[0] + pd.to_timedelta([1, 2, 3], "ns"))
    assert fit(frame, "y ~ x | t").results.absorbed == {"t": 3}


def test_days_in_an_unknown_order_are_not_guessed():
    model = fit(table(day=pd.to_datetime(["2024-01-02", "2024-02-01"])), "y ~ x | day")
    with pytest.warns(FitWarning, match="do not occur in the training rows"):
        model.predict(table(day=["01/02/2024", "02/01/2024"]))
    found = model.predict(table(day=["02/01/2024", "01/02/2024"]), day_first=True)
    close(found, model.predict(table(day=pd.to_datetime(["2024-01-02", "2024-02-01"]))))


@pytest.mark.parametrize(
    ("formula", "options"), [("y ~ x | day", {}), ("y", {"categorical": "day"})]
)
def test_a_file_to_predict_may_put_the_day_first(formula, options):
    frame = table(day=pd.to_datetime(["2024-01-02", "2024-02-01", "2024-01-13"]))
    american, british = (
        frame.assign(day=frame.day.dt.strftime(form)) for form in ("%m/%d/%Y", "%d/%m/%Y")
    )
    close(
        predicted(fit(american, formula, **options), british),
        smf.ols("y ~ x + C(day)", frame).fit().predict(),
    )
    with pytest.warns(FitWarning, match="day first and some the month"):
        lit_linreg.fit(pd.concat([american, british]), formula, **options)


@pytest.mark.parametrize(
    ("formula", "where"),
    [
        ("y ~ x", "weekday(t) == 'Mon'"),
        ("y ~ x", "t >= '2024-01-08'"),
        ("y ~ x", "t >= '2024-01-08' and t < '2024-01-12 00:00+01:00'"),
        ("y ~ weekday(t)", None),
        ("hour(t + x) ~ y", None),
    ],
)
def test_local_times_read_in_utc_draw_a_warning(formula, where):
    frame = table(t=DAYS.tz_localize("Europe/Berlin"))
    for source in (frame, written(text_of(frame))):
        assert "calendar_in_utc" in read(source, None, formula=formula, where=where).notes
    naive = frame.assign(t=frame.t.dt.tz_localize(None))
    assert "calendar_in_utc" not in read(naive, None, formula=formula, where=where).notes


def test_a_time_with_its_own_offset_draws_no_warning():
    frame = table(t=DAYS.tz_localize("Europe/Berlin"))
    found = read(frame, where="t >= '2024-01-08T00:00+01:00'")
    assert found.frame.y.tolist() == frame.y[frame.t >= "2024-01-08"].tolist()
    assert "calendar_in_utc" not in found.notes


# ---- What each format stores


@pytest.mark.parametrize("values", [[4, 6, 8], [0.5, 1.5], DAYS[:3]])
def test_a_pandas_category_is_labels_in_parquet_too(values):
    frame = table(g=pd.Categorical(values))
    frame.to_parquet("t.parquet")
    found = read("t.parquet").frame
    assert found.shape[1] == len(values) + 1
    pd.testing.assert_frame_equal(found, read(frame).frame)


SCHOOL = {8: "primary", 12: "high school", 16: "college"}


@pytest.mark.parametrize("write", [pyreadstat.write_sav, pyreadstat.write_dta])
def test_arithmetic_uses_the_codes_of_value_labels(write):
    frame = table(school=list(SCHOOL))
    path = "t.sav" if write is pyreadstat.write_sav else "t.dta"
    write(frame, path, variable_value_labels={"school": SCHOOL})
    for formula in ("y ~ log(school)", "y ~ school + I(school^2)", "y ~ x + I(school == 12)"):
        close(predicted(fit(path, formula), path), predicted(fit(frame, formula), frame))
    for where in ("school > 8", "school != 8", "school > 0 and school != 'primary'"):
        found = read(path, where=where).frame
        assert list(found) == ["x", "school[high school]", "y"]  # It is still fitted as labels.
        assert found.y.tolist() == frame.y[frame.school > 8].tolist()
    assert fit(path, "y ~ school").results.terms == ["school[high school]", "school[primary]"]
    assert "holds labels" in refusal(path, None, formula="y ~ log(school)", categorical="school")


def test_value_labels_that_spell_other_numbers_are_not_computed_with():
    frame = table(cyl=pd.Categorical(["4", "6", "8"]))
    frame.to_stata("t.dta", write_index=False)  # The codes are 0, 1 and 2.
    assert kept("t.dta", "cyl == 4") == frame.y[frame.cyl == "4"].tolist()
    assert "holds labels" in refusal("t.dta", where="cyl > 1")
    assert "holds labels" in refusal("t.dta", None, formula="y ~ I(2 * cyl)")


def test_the_codes_do_not_depend_on_which_labels_a_file_uses():
    labels = {"kids": {1: "0", 2: "1", 3: "2 or more"}}
    frame = table(kids=[1, 2, 3])
    fewer = frame[frame.kids < 3]
    pyreadstat.write_sav(frame, "all.sav", variable_value_labels=labels)
    pyreadstat.write_sav(fewer, "fewer.sav", variable_value_labels=labels)
    model = fit("all.sav", "y ~ log(kids)")
    close(predicted(model, "fewer.sav"), predicted(model, fewer))
    assert kept("fewer.sav", "kids == 1") == kept("all.sav", "kids == 1")


@pytest.mark.parametrize("declared", ["school=16", "school=college"])
def test_a_value_label_is_declared_missing_by_its_text_or_its_code(declared):
    frame = table(school=list(SCHOOL))
    pyreadstat.write_sav(frame, "t.sav", variable_value_labels={"school": SCHOOL})
    assert len(read("t.sav", None, formula="y ~ log(school)", na_values=declared).frame) == 40
    assert read("t.sav", na_values=declared).frame["school[(missing)]"].sum() == 20
    assert len(kept("t.sav", "is.na(school)", na_values=declared)) == 20


@pytest.mark.parametrize(
    ("values", "formula", "where"),
    [
        ([4, 6, 8], "y ~ log(g) + I(g > 4)", "g * 2 > 3"),
        ([4, 6, 8], "g ~ x", None),
        (DAYS[:3], "y ~ weekday(g)", "g > '2024-01-05'"),
        ([True, False], "y ~ x", "g"),
    ],
)
def test_a_category_is_its_values_where_labels_would_not_do(values, formula, where):
    wanted = read(table(g=values), None, formula=formula, where=where).frame
    table(g=pd.Categorical(values)).to_parquet("t.parquet")
    pd.testing.assert_frame_equal(
        read("t.parquet", None, formula=formula, where=where).frame, wanted
    )


@pytest.mark.parametrize("unit", ["tm", "tq", "th", "tw"])
def test_the_periods_of_stata_are_dates(unit):
    frame = table(t=pd.to_datetime(["1959-02-10", "2023-12-31", "2024-08-15", None]))
    frame.to_stata("t.dta", write_index=False, convert_dates={"t": unit})
    dated = pd.read_stata("t.dta")
    pd.testing.assert_frame_equal(read("t.dta").frame, read(dated).frame)
    close(predicted(fit("t.dta", "y ~ x | t"), dated), predicted(fit(dated, "y ~ x | t"), "t.dta"))


@pytest.mark.parametrize("formula", ["y ~ x + t", "y ~ x | t", "y ~ C(t)"])
def test_a_model_of_counts_of_months_still_takes_them(formula):
    frame = table(t=pd.date_range("2020-01-01", periods=3, freq="MS"))
    frame.to_stata("t.dta", write_index=False, convert_dates={"t": "tm"})
    counts = table(t=[720, 721, 722])
    model = fit(counts, formula)
    close(predicted(model, "t.dta"), predicted(model, counts))


def test_a_month_of_stata_may_be_compared_with_its_count():
    frame = table(t=pd.date_range("2020-01-01", periods=3, freq="MS"))
    frame.to_stata("t.dta", write_index=False, convert_dates={"t": "tm"})
    is_later = frame.t > "2020-01-01"
    assert (
        kept("t.dta", "t > 720") == kept("t.dta", "t > '2020-01-01'") == frame.y[is_later].tolist()
    )
    assert (
        read("t.dta", None, formula="y ~ I(t > 720)").frame.iloc[:, 0].tolist() == is_later.tolist()
    )


@pytest.mark.parametrize("formula", ["y ~ I(t - 720)", "y ~ t + t^2", "y ~ C(t, 721)", "t ~ x"])
def test_arithmetic_on_the_months_of_stata_uses_their_counts(formula):
    frame = table(t=pd.date_range("2020-01-01", periods=3, freq="MS"))
    frame.to_stata("t.dta", write_index=False, convert_dates={"t": "tm"})
    wanted = read(table(t=[720, 721, 722]), None, formula=formula).frame
    pd.testing.assert_frame_equal(read("t.dta", None, formula=formula).frame, wanted)
    assert read("t.dta", where="t - 720 > 0").frame.t.min() == 18_293  # It is fitted in days.


@pytest.mark.parametrize("gap", [None, "NA"])
def test_the_durations_of_a_sheet_are_days(gap):
    book = openpyxl.Workbook()
    book.active.append(["took", "y"])
    for y, minutes in enumerate([90, 1800, 45]):
        book.active.append([datetime.timedelta(minutes=minutes), y])
    book.active.append([gap, 3])
    book.save("t.xlsx")
    assert read("t.xlsx").frame.took.tolist() == [90 / 1440, 1800 / 1440, 45 / 1440]


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_text_ids_of_polars_with_held_out_rows(dtype):
    frame = table(g=["a", "b", "c", "d", "e"])
    options = {"test_fraction": 0.2, "cluster": "g", "where": "x > -1"}
    model = fit(pl.from_pandas(frame).cast({"g": dtype}), "y ~ x | g", **options)
    wanted = fit(frame, "y ~ x | g", **options).results.analytic
    close(model.results.analytic.weight_se, wanted.weight_se)
    close(model.results.analytic.test.mse, wanted.test.mse)


def test_128_bit_integers_are_named():
    frame = pl.from_pandas(table(n=[1, 2])).cast({"n": pl.Int128})
    frame.write_parquet("t.parquet")
    frame.write_ipc("t.feather")
    for source in (frame, "t.parquet", "t.feather"):
        assert "128-bit integers" in refusal(source)


@pytest.mark.parametrize("dtype", [pa.binary(2), pa.binary_view()])
def test_binary_data_of_any_type_is_left_out(dtype):
    frame = pa.table(table()).append_column("raw", pa.array([b"ab", b"cd"] * 30, dtype))
    assert "binary data" in read(frame).notes["columns_left_out"]


def test_missing_values_in_a_mapping_are_refused():
    frame = pd.DataFrame({"x": [1, 2, -9, 4], "y": [1, 3, 2, 5]})
    with pytest.raises(InputError, match="For one column, write column=value"):
        lit_linreg.fit(frame, "y", na_values={"x": [-9]})
