"""One random table means the same in every form that it takes, whichever role a column plays."""

import warnings
import zlib

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lit_linreg
from lit_linreg import FitWarning, Table
from tests.support import close

ROWS = 90
LONG_ID = 1234567890123456700
# Each column's distinct values. They are the kinds of cell that programs write in different ways.
VALUES = {
    "dose": np.array([0.1, 0.2, 0.3, 0.7, 1.1], np.float32),
    "count": np.array([-3, 0, 2, 10, 11]),
    "user": LONG_ID + np.arange(5),
    "code": np.array(["1.1", "1.10", "07", "7", "A", "B", "C", "D", "E"]),
    "zip": np.array(["00501", "01109", "10001", "94110", "02134"]),
    "town": np.array(["Öst End", "north", "North", "a, b", "it's"]),
    "day": pd.to_datetime(["2023-12-31", "2024-01-01", "2024-02-29", "2024-03-01", "2024-10-05"]),
    "time": pd.Timestamp("2024-03-01") + pd.to_timedelta([0, 90, 600, 1440, 2000], "min"),
    "flag": np.array([True, False]),
}


def random_table(seed):
    """Return a table with each column of `VALUES`, a number `x`, a target `y`, and `gaps`."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": random.normal(size=ROWS), "y": random.normal(size=ROWS)})
    for name, values in VALUES.items():
        levels = random.permutation(ROWS) % len(values)
        frame[name] = values[levels]
        frame["y"] += random.normal(size=len(values))[levels]
    frame["gaps"] = pd.Series(random.integers(0, 4, ROWS), dtype="Int64").replace(3, pd.NA)
    return frame


def every_form(frame):
    """Save a frame in each format, and return the paths and the frames that hold it, by name."""
    polars = pl.from_pandas(frame)
    frame.to_csv("pandas.csv", index=False)
    polars.write_csv("polars.csv")
    frame.to_parquet("t.parquet")
    polars.write_ipc("t.feather")
    # Stata has no 64-bit integers, so its users keep long ids as text.
    for_stata = frame.astype({"user": str, "gaps": float})
    for_stata.to_stata("t.dta", write_index=False, version=118, convert_dates={"day": "td"})
    paths = ["pandas.csv", "polars.csv", "t.parquet", "t.feather", "t.dta"]
    return {"pandas": frame, "polars": polars} | {path: path for path in paths}


def fit(table, formula, **options):
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        return lit_linreg.fit(table, formula, influence=False, **options)


def as_levels(column):
    """Return the formula and the options of each role in which a column's values are levels."""
    roles = {
        "C": (f"y ~ x + C({column})", {}),
        "categorical": ("y", {"features": ["x", column], "categorical": column}),
        "absorbed": (f"y ~ x | {column}", {}),
        "cluster": ("y ~ x", {"cluster": column}),
        "group": ("y ~ x", {"split": "group", "split_by": column, "test_fraction": 0.3}),
    }
    return [pytest.param(column, *how, id=f"{column} as {role}") for role, how in roles.items()]


def least_squares(frame, dummies_of=None):
    """Return the fitted values of y on a constant, x and a column's dummies, by NumPy."""
    design = frame[["x"]].assign(constant=1.0)
    if dummies_of is not None:
        design = design.join(pd.get_dummies(frame[dummies_of], dtype=float))
    return design @ np.linalg.lstsq(design, frame.y, rcond=None)[0]


@pytest.mark.parametrize(
    ("column", "formula", "options"), [case for column in VALUES for case in as_levels(column)]
)
def test_levels_are_the_same_in_every_form(column, formula, options, request):
    frame = random_table(seed=zlib.crc32(request.node.name.encode()))
    forms = every_form(frame)
    models = {name: fit(table, formula, **options) for name, table in forms.items()}
    first = models["pandas"].results

    for name, model in models.items():
        results = model.results
        assert results.rows == first.rows, name
        close(results.analytic.weight, first.analytic.weight, 1e-9)
        close(results.analytic.weight_se, first.analytic.weight_se, 1e-9)
        # A level keeps the spelling of its file: true or 1 for True, and its form of a time.
        spells_times = column == "time" or (column == "day" and name == "polars.csv")
        is_respelled = column == "flag" or (spells_times and name.endswith(".csv"))
        assert is_respelled or results.terms == first.terms, name

    levels = frame[column].nunique()
    if "cluster" in options:
        assert first.analytic.clusters == levels
    elif "split" in options:
        assert first.rows["test"] % (ROWS // levels) == 0
    else:
        wanted = least_squares(frame, dummies_of=column)
        for model in models.values():
            for table in forms.values():
                close(model.predict(table).predicted_y, wanted, 1e-8, 1e-10)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + dose + count + day + time + flag + gaps", {}),
        ("y ~ x + code + zip + town", {}),
        ("y ~ I(dose <= 0.2) + I(code == '1.10') + I(user > 1234567890123456701) + hour(time)", {}),
        ("y ~ x + gaps + is.na(gaps)", {"missing": "mean"}),
        ("I(dose > 0.3) ~ x", {"sample_weight": "gaps"}),
        ("y ~ x", {"split": "time", "split_by": "time", "test_fraction": 0.3}),
    ],
)
def test_values_are_the_same_in_every_form(formula, options):
    forms = every_form(random_table(seed=1))
    first = fit(forms["pandas"], formula, **options)
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        wanted = first.predict(forms["pandas"])
        for name, table in forms.items():
            model = fit(table, formula, **options)
            assert (model.results.rows, model.results.terms) == (
                first.results.rows,
                first.results.terms,
            ), name
            # A float32 is fitted with every digit, of which a CSV file has only the first eight.
            tolerance = 1e-6 if "+ dose" in formula else 1e-9
            close(model.results.analytic.weight, first.results.analytic.weight, tolerance)
            for other in forms.values():
                close(model.predict(other), wanted, tolerance, tolerance)


def typed(value):
    """Return a value as a user would type it in a condition."""
    return repr(str(value)) if isinstance(value, str | pd.Timestamp) else str(value)


@st.composite
def comparisons(draw):
    """Draw one comparison, as its text for `where` and as a function that pandas evaluates."""
    column = draw(st.sampled_from([*VALUES, "gaps"]))
    values = list(VALUES.get(column, [0, 1, 2]))
    value = draw(st.sampled_from(values))
    methods = {"==": "eq", "!=": "ne"}
    if not isinstance(value, str):
        methods |= {"<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
    sign = draw(st.sampled_from([*methods, "in", "is.na"]))
    if sign == "is.na":
        return f"is.na({column})", lambda frame: frame[column].isna()
    if sign == "in":
        other = draw(st.sampled_from(values))
        text = f"{column} in ({typed(value)}, {typed(other)})"
        return text, lambda frame: (frame[column] == value) | (frame[column] == other)
    text = f"{column} {sign} {typed(value)}"
    return text, lambda frame: getattr(frame[column], methods[sign])(value)


def negated(condition):
    text, mask = condition
    return f"not ({text})", lambda frame: ~mask(frame)


def joined(left, word, right):
    method = {"and": "__and__", "or": "__or__"}[word]

    def mask(frame):
        return getattr(left[1](frame).astype("boolean"), method)(right[1](frame).astype("boolean"))

    return f"({left[0]}) {word} ({right[0]})", mask


CONDITIONS = st.recursive(
    comparisons(),
    lambda inner: (
        inner.map(negated) | st.builds(joined, inner, st.sampled_from(["and", "or"]), inner)
    ),
    max_leaves=3,
)


def test_where_keeps_the_rows_that_pandas_keeps():
    frame = random_table(seed=2)
    frame["y"] = np.arange(ROWS, dtype=float)
    forms = every_form(frame)

    @settings(max_examples=80)
    @given(CONDITIONS)
    def check(condition):
        text, mask = condition
        # Row 0 is always kept, because a filter that leaves no row is refused.
        wanted = frame.y[mask(frame).fillna(False).astype(bool) | (frame.y == 0)].tolist()
        for name, table in forms.items():
            data = Table(table, "y", "x", where=f"({text}) or y == 0", test_fraction=0).prepare()
            kept = sorted(value for block in data.train for value in block.y[:, 0].tolist())
            assert kept == wanted, (name, text)

    check()
