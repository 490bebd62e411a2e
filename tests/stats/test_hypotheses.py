"""`--analytic.test` and the F of each factor, against statsmodels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lit_linreg
from lit_linreg import InputError
from lit_linreg.engine.stats.inference.hypotheses import parse_hypotheses
from lit_linreg.engine.terms.schema import Column, Schema
from tests.stats.test_covariance import FEATURES, reference
from tests.support import close, design, houses, notes

NAMES = ["a", "b", "a b", "a-b", "2019", "log(x)"]
SCHEMA = Schema((*map(Column, NAMES), Column("g", "label", levels=("p", "q=1;", "r"))), ("y",))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", ["classical", "hc1", "hc3", "cluster"])
def test_under_every_kind_of_errors(kind, weighted):
    frame = houses()
    results = lit_linreg.fit(
        frame,
        "price",
        features=FEATURES,
        sample_weight="w" if weighted else None,
        cluster="street",
        standard_errors=kind,
        test="area = sold = 0; 60*area - rooms/2 = 4000, (bias) = 5; district[Öst End]",
    ).results
    theirs = reference(design(frame), frame.price, frame.w**weighted, frame.street, kind)
    rows = np.eye(6)
    wanted = [
        (rows[[1, 5]], [0, 0]),
        ([60 * rows[1] - rows[2] / 2, rows[0]], [4000, 5]),
        (rows[[4]], [0]),
        (rows[[3, 4]], [0, 0]),
    ]
    for test, (contrasts, values) in zip(results.analytic.tests, wanted, strict=True):
        right = theirs.f_test((np.array(contrasts), np.array(values)))
        close([test.f[0], test.p[0], test.df], [right.fvalue, right.pvalue, right.df_num], 1e-8)
    assert results.analytic.tests[-1].hypothesis == "district = 0"
    assert "\nTest of area = sold = 0: F " in str(results)


@pytest.mark.parametrize(
    ("text", "restrictions"),
    [
        ("a + 2*b = 1", [{"a": 1, "b": 2, "=": 1}]),
        ("(a - -b) / 2 == 1e-3", [{"a": 0.5, "b": 0.5, "=": 1e-3}]),
        ("a b = a-b", [{"a b": 1, "a-b": -1}]),
        ("`a` - b", [{"a": 1, "b": -1}]),
        ("a - b", [{"a": 1, "b": -1}]),
        ("`2019` = 2019", [{"2019": 1, "=": 2019}]),
        ("log( x ) = g[q=1;]", [{"log(x)": 1, "g[q=1;]": -1}]),
        ("a = b = 0, a + b = 0;", [{"a": 1, "b": -1}, {"b": 1}]),
    ],
)
def test_reading(text, restrictions):
    (found,) = parse_hypotheses(text, SCHEMA, bias=True)
    names = ["(bias)", *SCHEMA.terms, "="]
    wanted = [[each.get(name, 0) for name in names] for each in restrictions]
    close(np.column_stack([found.contrasts, found.values]), wanted)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("log(z) = 0", r"no term 'log\(z\)' \(did you mean log\(x\)"),
        ("g[p] = 0", r"the terms of g are g\[q=1;\], g\[r\]"),
        ("g = 0", "the terms of g are"),
        ("a * b = 0", "must be linear"),
        ("a > 0", "no term '>'|expected"),
        ("a = ", "at its end: expected a term"),
        ("a = 0 = 1", "contradicts itself"),
        ("a = a", "does not restrict any term"),
        ("a / 0", "divides by zero"),
        ("bias = 0", "no term 'bias'"),
        ("(" * 500 + "a", "too many brackets"),
        ("a+" * 9000, "at most 10,000"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(InputError, match=message):
        parse_hypotheses(text, SCHEMA, bias=False)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*NAMES, *"+-*/=,;()`[] 0.e", "g[r]", "1e999"]), max_size=9))
def test_any_text_is_read_or_refused(pieces):
    try:
        found = parse_hypotheses("".join(pieces), SCHEMA, bias=True)
    except InputError:
        return
    for each in found:
        assert np.linalg.matrix_rank(each.contrasts) == len(each.values) > 0


def test_only_what_is_identified_is_tested():
    frame = houses().assign(twice=lambda f: 2 * f.area)
    test = "area = 0; area + 2*twice = 150"
    results = lit_linreg.fit(frame, "price", features="area,rooms,twice", test=test).results
    plain = lit_linreg.fit(frame, "price", features="area,rooms", test="area = 150").results
    close([each.f[0] for each in results.analytic.tests], [np.nan, *plain.analytic.tests[0].f])
    assert "no test of area = 0" in notes(results)["not_tested"]


@pytest.mark.parametrize("option", [{"test": "area = 0"}, {"influence": True}])
def test_ridge_is_refused_before_the_data_is_read(option):
    with pytest.raises(InputError, match="ridge"):
        lit_linreg.fit("absent.csv", "price", ridge=1.0, **option)
