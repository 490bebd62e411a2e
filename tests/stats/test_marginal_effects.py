"""Marginal effects agree with statsmodels' delta method on design matrices written out here.

The reference takes slopes by the complex step, which is exact but for rounding.
"""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from lit_linreg import FitWarning, InputError, LinearRegression, fit
from lit_linreg.engine.stats import marginal_effects
from tests.support import close

STATISTICS = ["estimate", "se", "t", "p", "lower", "upper"]
STEP = 1e-30


def sample(rows=300):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "x": random.uniform(0.5, 3, rows),
            "z": random.normal(size=rows),
            "g": random.choice(list("abc"), rows),
            "h": random.choice(list("pq"), rows),
            "k": random.integers(1, 4, rows),
            "w": random.uniform(0.5, 2, rows),
            "firm": random.integers(0, 25, rows),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 90, rows), "D"),
        }
    )
    mean = np.log(frame.x) * (1 + (frame.g == "b")) + frame.z * frame.k
    return frame.assign(y=mean + random.normal(size=rows) * frame.x)


FRAME = sample()
LEVELS = {"g": ["a", "b", "c"], "h": ["p", "q"], "k": [1, 2, 3]}


def dummies(rows, column):
    return [rows[column] == level for level in LEVELS[column][1:]]


def crossed(left, right):
    return [*left, *right, *(a * b for a in left for b in right)]


def natural_spline(values, knots):
    """Return the truncated power basis of the natural cubic splines with these knots."""

    def cube(knot):
        return (values - knot) ** 3 * (np.real(values) > knot)

    parts = [(cube(knot) - cube(knots[-1])) / (knots[-1] - knot) for knot in knots[:-1]]
    return [values, *(part - parts[-1] for part in parts[:-1])]


def expected(terms, columns, data=FRAME, weights=1.0, **errors):
    """Return statsmodels' statistics of the effects of `columns`, for a fit on `terms(rows)`."""

    def design(rows):
        arrays = {name: rows[name].to_numpy() for name in rows}
        return np.column_stack([np.ones(len(rows)), *terms(arrays)])

    contrasts = {}
    for column in columns:
        if column not in LEVELS:
            moved = data.assign(**{column: data[column] + STEP * 1j})
            contrasts[column] = design(moved).imag.mean(0) / STEP
            continue
        first, *others = (design(data.assign(**{column: each})).mean(0) for each in LEVELS[column])
        for level, means in zip(LEVELS[column][1:], others, strict=True):
            contrasts[f"{column}[{level}]"] = means - first
    fitted = sm.WLS(FRAME.y, design(FRAME), weights).fit(use_t=True, **errors)
    table = fitted.t_test(np.array(list(contrasts.values()))).summary_frame()
    return table.set_axis(list(contrasts)).set_axis(STATISTICS, axis=1)


def agree(found, wanted):
    assert list(found.columns) == STATISTICS
    assert sorted(found.index) == sorted(wanted.index)
    close(found.loc[wanted.index], wanted, rtol=1e-8)


KNOTS = np.quantile(np.log(FRAME.x), [0, 1 / 3, 2 / 3, 1])
FORMULAS = {
    "log(x) * g + z": ("xgz", lambda r: [*crossed([np.log(r["x"])], dummies(r, "g")), r["z"]]),
    "g * h * x": (
        "ghx",
        lambda r: crossed(crossed(dummies(r, "g"), dummies(r, "h")), [r["x"]]),
    ),
    "poly(x, 3) * C(k)": (
        "xk",
        lambda r: crossed([r["x"], r["x"] ** 2, r["x"] ** 3], dummies(r, "k")),
    ),
    "g * ns(log(x), 3) + poly(z, 2, raw=TRUE)": (
        "gxz",
        lambda r: [
            *crossed(natural_spline(np.log(r["x"]), KNOTS), dummies(r, "g")),
            *(r["z"], r["z"] ** 2),
        ],
    ),
    "I(z / x) + I(x^z) + sqrt(x):exp(-x) + log1p(x):asinh(z) + abs(z - x)": (
        "xz",
        lambda r: [
            r["z"] / r["x"],
            r["x"] ** r["z"],
            np.sqrt(r["x"]) * np.exp(-r["x"]),
            np.log(1 + r["x"]) * np.arcsinh(r["z"]),
            (r["z"] - r["x"]) * np.sign(np.real(r["z"] - r["x"])),
        ],
    ),
    "g + h:ifelse(g == 'b', log(x), z^2) + z:I(g != 'c')": (
        "ghxz",
        lambda r: [
            *dummies(r, "g"),
            *((r["h"] == h) * np.where(r["g"] == "b", np.log(r["x"]), r["z"] ** 2) for h in "pq"),
            r["z"] * (r["g"] != "c"),
        ],
    ),
    "i(k, x, ref=1) + z:I(k >= 2) + C(k > 2)": (
        "kxz",
        lambda r: [*(r["x"] * d for d in dummies(r, "k")), r["z"] * (r["k"] >= 2), r["k"] > 2],
    ),
}


@pytest.mark.parametrize("formula", FORMULAS)
def test_effects_go_through_the_formula(formula):
    columns, terms = FORMULAS[formula]
    other_rows = FRAME[:100].assign(x=FRAME.x[:100] * 1.5)  # Some are beyond the outer knot.
    found = fit(FRAME, f"y ~ {formula}").marginal_effects(other_rows)
    agree(found, expected(terms, columns, other_rows))


@pytest.mark.parametrize("kind", ["classical", "hc0", "hc1", "hc2", "hc3", "cluster"])
def test_errors_of_each_kind_with_weights(kind):
    errors = {} if kind == "classical" else {"cov_type": kind}
    cluster = None
    if kind == "cluster":
        errors["cov_kwds"] = {"groups": FRAME.firm}
        cluster = "firm"
    formula = "log(x) * g + z"
    model = fit(FRAME, f"y ~ {formula}", standard_errors=kind, sample_weight="w", cluster=cluster)
    columns, terms = FORMULAS[formula]
    agree(model.marginal_effects(FRAME), expected(terms, columns, weights=FRAME.w, **errors))


def test_a_loaded_model_streams_files_in_small_blocks(monkeypatch):
    formula = "g + h:ifelse(g == 'b', log(x), z^2) + z:I(g != 'c')"
    fit(FRAME, f"y ~ {formula}").save("run")
    FRAME[:130].to_parquet("part1.parquet")
    FRAME[130:].to_parquet("part2.parquet")
    monkeypatch.setattr(marginal_effects, "block_rows", lambda width: 47)
    found = LinearRegression.load_from_checkpoint("run").marginal_effects("part*.parquet")
    columns, terms = FORMULAS[formula]
    agree(found, expected(terms, columns))


def test_plain_columns_and_arrays_give_the_coefficients():
    model = fit(FRAME[["x", "g", "day", "y"]], "y")
    found = model.marginal_effects(FRAME)
    assert list(found.index) == ["x", "g[b]", "g[c]", "day"]
    close(found.estimate, model.weight[0])
    close(found.se, model.results.analytic.weight_se[0])
    x = FRAME[["x", "z"]].to_numpy()
    wanted = expected(lambda r: [r["x"], r["z"]], "xz").set_axis(["x0", "x1"])
    agree(fit(x, FRAME.y.to_numpy()).marginal_effects(x), wanted)


def test_the_reference_level_is_the_formulas_and_needs_no_bias():
    means = FRAME.groupby("g").y.mean()
    found = fit(FRAME, "y ~ C(g, 'b')").marginal_effects(FRAME).estimate
    assert list(found.index) == ["g[a]", "g[c]"]
    close(found, means[["a", "c"]] - means.b)
    close(fit(FRAME, "y ~ 0 + g").marginal_effects(FRAME).estimate, means[["b", "c"]] - means.a)


def test_absorbed_effects_are_held_fixed():
    def terms(rows):
        return [rows["x"], rows["x"] ** 2, *(rows["firm"] == firm for firm in range(1, 25))]

    model = fit(FRAME, "y ~ x + I(x^2) | firm", standard_errors="classical")
    agree(model.marginal_effects(FRAME[["x"]]), expected(terms, "x"))


@pytest.mark.parametrize("term", ["treat:x", "I(treat * x)"])
def test_an_effect_that_absorbed_effects_may_share_is_called_partial(term):
    frame = FRAME.assign(treat=FRAME.firm % 2)
    model = fit(frame, f"y ~ x + {term} | firm")
    with pytest.warns(FitWarning, match="effect of treat may be incomplete"):
        found = model.marginal_effects(frame)
    close(found.estimate.treat, model.weight[0, 1] * frame.x.mean())


def test_a_slope_for_each_level_is_the_whole_effect():
    with pytest.warns(FitWarning) as caught:
        fit(FRAME, "y ~ x:g | g").marginal_effects(FRAME)
    assert not any("may be incomplete" in str(each.message) for each in caught)


def test_several_targets_beside_an_undefined_effect():
    model = fit(FRAME, "cbind(y, I(2 * y)) ~ I(z > 0) + log(x)")
    with pytest.warns(FitWarning, match="There is no marginal effect for z"):
        found = model.marginal_effects(FRAME)
    wanted = expected(lambda r: [np.real(r["z"]) > 0, np.log(r["x"])], "x")
    close(found.loc[("y", "x")], wanted.loc["x"], 1e-8)
    close(found.estimate.iloc[3], 2 * wanted.estimate.x)
    assert found.estimate.isna().tolist() == [True, False, True, False]


def test_rows_with_missing_values_are_left_out_or_filled():
    model = fit(FRAME, "y ~ I(x^2)")
    holed = FRAME.assign(x=FRAME.x.mask(FRAME.index < 100))
    with pytest.warns(FitWarning, match=r"leave out 100 rows with missing values, in x \(100\)"):
        found = model.marginal_effects(holed)
    close(found.estimate, 2 * model.weight[0] * FRAME.x[100:].mean())
    filled = model.marginal_effects(holed, missing="mean")
    close(filled.estimate, 2 * model.weight[0] * holed.x.fillna(FRAME.x.mean()).mean())


def test_a_row_that_does_not_read_a_missing_value_has_a_slope_of_zero():
    holed = FRAME.assign(x=FRAME.x.mask(FRAME.index < 100))
    model = fit(holed, "y ~ ifelse(is.na(x), 0, x) + is.na(x)")
    with pytest.warns(FitWarning, match="slope of .* counts as 0"):
        close(model.marginal_effects(holed).estimate, model.weight[0, 0] * 2 / 3)


@pytest.mark.parametrize(
    ("formula", "column", "reason"),
    [
        ("y ~ z + x + I(x > 2)", "x", "prediction jump"),
        ("y ~ z + ifelse(x > 2, x, 0)", "x", "prediction jump"),
        ("y ~ z + C(k) + k:x", "k", "prediction jump"),
        ("y ~ z + day + month(day)", "day", "prediction jump"),
        ("y ~ z + weekday(day)", "day", "prediction jump"),
        ("y ~ z + x + is.na(gap)", "gap", "only whether it is missing"),
        ("y ~ z + abs(k - 2)", "k", "no slope"),
        ("y ~ z + sqrt(k - 1)", "k", "no slope"),
        ("y ~ z + I((k - 1)^0.3)", "k", "no slope"),
        ("I(y - x) ~ z + x", "x", "both sides"),
        ("y ~ z + x:k | k", "k", "absorbed"),
        ("y ~ z + x:k | k^h", "k", "absorbed"),
        ("y ~ z + i(k, treat, ref=1) | firm", "treat", "absorbed"),
        ("y ~ z + treat:C(k, 1) | firm", "treat", "absorbed"),
        ("y ~ z + treat * x | firm", "treat", "aliased"),
        ("y ~ z + x + w + total", "x", "aliased"),
        ("y ~ z + x + w + total", "total", "aliased"),
    ],
)
@pytest.mark.filterwarnings("ignore:The marginal effect of . may be incomplete")
def test_an_undefined_effect_has_a_reason_and_no_number(formula, column, reason):
    frame = FRAME.assign(
        treat=FRAME.firm % 2, total=FRAME.x + FRAME.w, gap=FRAME.w.mask(FRAME.w > 1)
    )
    model = fit(frame, formula)
    with pytest.warns(FitWarning, match=f"{column}.*{reason}"):
        found = model.marginal_effects(frame)
    assert found.loc[column].isna().all()
    assert found.loc["z"].notna().all()


def test_a_column_of_aliased_terms_still_has_an_effect():
    found = fit(FRAME, "y ~ x + I(2 * x)").marginal_effects(FRAME)
    agree(found, expected(lambda r: [r["x"]], "x"))


def test_a_contrast_that_needs_an_empty_cell_is_withheld():
    frame = FRAME[(FRAME.g != "c") | (FRAME.h != "q")]
    with pytest.warns(FitWarning, match="aliased"):
        found = fit(frame, "y ~ g * h").marginal_effects(frame)
    assert found.estimate.isna().to_dict() == {"g[b]": False, "g[c]": True, "h[q]": True}


def test_a_penalised_fit_has_estimates_and_no_errors():
    model = fit(FRAME, "y ~ g + x", ridge=5)
    with pytest.warns(FitWarning, match="There is no standard error"):
        found = model.marginal_effects(FRAME)
    a, b, c, x = model.weight[0].tolist()
    close(found.estimate, [b - a, c - a, x])
    assert found.drop(columns="estimate").isna().all(axis=None)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FRAME[:0], "no row to average over"),
        (FRAME.assign(x=np.nan), "no row to average over"),
        (FRAME.assign(x=0.0), "logarithm of 0"),
        (FRAME[["z"]], "the model needs it"),
        (np.ones((3, 1)), "needs a frame or a path"),
    ],
)
def test_unusable_data_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        fit(FRAME, "y ~ log(x)").marginal_effects(data)


def test_a_model_on_the_gpu(gpu):
    formula = "log(x) * g + z"
    fit(FRAME, f"y ~ {formula}", accelerator="cuda").save("run")
    model = LinearRegression.load_from_checkpoint("run", map_location="cuda")
    columns, terms = FORMULAS[formula]
    agree(model.marginal_effects(FRAME), expected(terms, columns))
