"""fixest's i(), against indicators that are built by hand."""

import numpy as np
import pandas as pd
import pytest
import torch

from lit_linreg import InputError, LinearRegression
from tests.formulas.test_fitting import fit, quietly
from tests.support import close, notes, saved

PERIODS = [-10, -2, -1, 0, 2, 10]


def panel(units=30):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"unit": np.repeat(range(units), 6), "t": np.tile(PERIODS, units)})
    frame["treat"] = frame.unit % 2
    frame["x"] = random.normal(size=len(frame))
    frame["g"] = random.choice(["p", "q", "r"], len(frame))
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.t, "D")
    frame["y"] = frame.treat * (frame.t >= 0) + frame.x + random.normal(size=len(frame))
    return frame.sample(frac=1, random_state=0)


def indicators(frame, reference):
    return np.column_stack([frame.t == t for t in PERIODS if t != reference]).astype(float)


def named(pattern, reference=None):
    return [pattern.format(t) for t in PERIODS if t != reference]


@pytest.mark.parametrize(
    ("right", "terms"),
    [
        ("i(t, ref=-1)", named("t[{}]", -1)),
        ("i(t, -1)", named("t[{}]", -1)),
        ("0 + i(t, ref=\u22121.0)", named("t[{}]", -1)),
        ("i(t)", named("t[{}]", -10)),
        ("0 + i(t)", named("t[{}]")),
        ("factor(t)", named("t[{}]", -10)),
        ("i(t, treat, 0) + x", [*named("treat:t[{}]", 0), "x"]),
        ("treat + i(t, treat)", ["treat", *named("treat:t[{}]")]),
        ("i(t, ref=2) + i(t, var=x)", [*named("t[{}]", 2), *named("x:t[{}]")]),
        ("i(g, log(unit + 1), ref='q')", ["log(unit+1):g[p]", "log(unit+1):g[r]"]),
        ("i(g, t > 0, ref='p')", ["t>0:g[q]", "t>0:g[r]"]),
        (
            "i(g, ref='q') * C(treat)",
            ["g[p]", "g[r]", "treat[1]", "g[p]:treat[1]", "g[r]:treat[1]"],
        ),
        # x:g lacks a level, so it cannot stand for x in the next product.
        ("i(g, x, ref='q') + x:C(treat)", ["x:g[p]", "x:g[r]", "x:treat[0]", "x:treat[1]"]),
    ],
)
def test_the_terms(right, terms):
    results = fit(panel(), f"y ~ {right}").results
    assert results.terms == terms
    assert not {"margin_missing", "reference_unused"} & notes(results).keys()


def test_dates_are_in_order():
    model = fit(panel(), "y ~ x + i(day, treat, ref='2023-12-31') + g")
    days = ["2023-12-22", "2023-12-30", "2024-01-01", "2024-01-03", "2024-01-11"]
    assert model.results.terms[1:6] == [f"treat:day[{day}]" for day in days]


@pytest.mark.parametrize("multiplier", ["treat", "x"])
def test_the_reference_is_dropped_beside_effects(multiplier):
    frame = panel()
    results = fit(frame, f"y ~ i(t, {multiplier}, ref=-1) | unit + t").results
    terms = indicators(frame, -1) * frame[[multiplier]].to_numpy()
    x = np.column_stack([terms, pd.get_dummies(frame.unit), indicators(frame, 0)])
    close(results.analytic.weight[0], np.linalg.lstsq(x, frame.y)[0][:5], 1e-8)


def test_the_reference_is_dropped_under_a_penalty_and_after_loading():
    frame = panel()
    model = fit(frame, "y ~ i(t, treat, ref=-1) + g", ridge=0.1)
    x = np.column_stack([indicators(frame, -1) * frame[["treat"]].values, pd.get_dummies(frame.g)])
    by_hand = fit(pd.DataFrame(x).add_prefix("c").assign(y=frame.y.values), "y ~ .", ridge=0.1)
    close(model.results.analytic.weight, by_hand.results.analytic.weight)
    assert model.results.reference_levels == {"t": "-1"}

    model.save("run")
    assert torch.load("run/model.ckpt")["lit_linreg"]["format"] == 3
    assert saved("run", "model.json")["format"] == 2  # It lists the levels of each term.
    loaded = LinearRegression.load_from_checkpoint("run/model.ckpt")
    expected = x @ by_hand.results.analytic.weight[0] + by_hand.results.analytic.bias
    close(quietly(loaded.predict, frame).predicted_y, expected)


def test_the_reference_is_dropped_in_a_wide_fit():
    frame = panel(units=900).assign(user=np.arange(5400) % 5100)
    model = fit(frame, "y ~ i(t, x, ref=-1) + i(g, ref='r') + C(user)", ridge=0.1)
    assert model.results.terms[:8] == [*named("x:t[{}]", -1), "g[p]", "g[q]", "user[0]"]
    new = frame[:12].assign(t=[*PERIODS, 5] + [-1] * 5)
    shares = np.where(new[["t"]] == 5, 1 / 6, indicators(new, -1))
    weight = model.results.analytic.weight[0]
    x = np.column_stack([shares * new[["x"]].values, new.g == "p", new.g == "q"])
    expected = x @ weight[:7] + weight[7 + new.user] + model.results.analytic.bias
    close(quietly(model.predict, new).predicted_y, expected)

    by_hand = frame.assign(
        **dict(zip("abcde", indicators(frame, -1).T * frame.x.values, strict=True))
    )
    formula = "y ~ a + b + c + d + e + I(g == 'p') + I(g == 'q') + C(user)"
    close(weight, fit(by_hand, formula, ridge=0.1).results.analytic.weight[0], 1e-6, 1e-9)
    with pytest.raises(
        InputError, match="cannot leave a reference level out of the interaction t:user"
    ):
        fit(frame, "y ~ i(t, ref=-1):C(user)", ridge=0.1)


@pytest.mark.parametrize(
    ("right", "why"),
    [
        ("i(t, ref=1)", "no training row of t has the value '1'"),
        ("i(g, x, ref='Q')", "Did you mean 'q'"),
        ("i(g, ref=q)", "If it is a label, put it in quotes"),
        ("i(t, g)", "has to be a number"),
        ("i(t, ref=0) + C(t)", "repeats"),
        ("i(t, x):x", "repeats"),
        ("i(t, ref=0) + i(t, x, ref=2)", "'0' already"),
        ("i(t, y)", "the target"),
        ("x + i(3)", "needs a column's name"),
        ("log(i(t))", "cannot be inside an expression"),
    ],
)
def test_a_mistake_is_refused(right, why):
    with pytest.raises(InputError, match=why):
        fit(panel(), f"y ~ {right}")
