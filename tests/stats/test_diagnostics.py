"""VIF, influence, Breusch-Pagan and RESET, against statsmodels and R."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from statsmodels.stats.diagnostic import het_breuschpagan, linear_reset
from statsmodels.stats.outliers_influence import variance_inflation_factor

import lit_linreg
from lit_linreg import Arrays, Boston, Synthetic
from lit_linreg.engine.stats.diagnostics import checks
from tests.stats.test_covariance import FEATURES
from tests.support import (
    REFERENCE,
    ROOT,
    analytic,
    close,
    design,
    finish,
    houses,
    needs_reference,
    notes,
    public_table,
    saved,
    start,
)


@pytest.mark.parametrize("rows", [61, 50_000])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("bias", [True, False])
def test_against_statsmodels(bias, weighted, rows):
    frame = houses(rows)
    x = design(frame) if bias else design(frame)[:, [1, 2, 5]]
    results = lit_linreg.fit(
        frame,
        "price",
        features=FEATURES if bias else "area,rooms,sold",
        sample_weight="w" if weighted else None,
        bias=bias,
        influence=True,
    ).results
    fit = results.analytic
    root = np.sqrt(frame.w.to_numpy() ** weighted)
    y = frame.price.to_numpy() * root
    white = x * root[:, None]
    theirs = sm.OLS(y, white).fit(method="qr")

    table = results.traces.influence
    influence = theirs.get_influence()
    close(table.row, np.arange(rows) + 1)
    close(table.residual[:, 0] * root, theirs.resid, 0, 1e-5)
    close(table.leverage, influence.hat_matrix_diag, 1e-7)
    close(table.cooks_distance[:, 0], influence.cooks_distance[0], 1e-5, 1e-12)
    worst = np.argsort(-influence.cooks_distance[0])[:5]
    assert [row.row for row in fit.influential[0]] == list(worst + 1)
    close(
        [[row.standardized_residual, row.cooks_distance] for row in fit.influential[0]],
        np.column_stack([influence.resid_studentized, influence.cooks_distance[0]])[worst],
        1e-7,
    )

    statistic, p, *_ = het_breuschpagan(theirs.resid, sm.add_constant(white))
    close([fit.breusch_pagan.statistic[0], fit.breusch_pagan.p[0]], [statistic, p], 1e-6)
    fitted = theirs.fittedvalues / root / 1e5
    wider = sm.OLS(y, np.column_stack([white, root * fitted**2, root * fitted**3])).fit(method="qr")
    close(
        [fit.reset.statistic[0], fit.reset.p[0], fit.reset.df[0]],
        wider.compare_f_test(theirs),
        1e-6,
    )
    if bias and not weighted:
        close(fit.vif, [variance_inflation_factor(x, term) for term in range(1, 6)], 1e-8)


def test_boston_draws_three_notes_of_a_line_each():
    results = analytic(Boston())
    frame = pd.read_csv(ROOT / "data" / "boston_data.csv")[:404]
    theirs = sm.OLS(frame.MEDV, sm.add_constant(frame[results.terms])).fit()
    close(results.analytic.reset.statistic, linear_reset(theirs, use_f=True).fvalue, 1e-6)
    moves = theirs.get_influence().dfbeta / theirs.bse.to_numpy()
    row, term = np.unravel_index(abs(moves).argmax(), moves.shape)
    wanted = f"Row {row + 1} alone changes the weight of {results.terms[term - 1]} "
    wanted += f"by {abs(moves).max():.1f} "
    assert notes(results)["influential_row"].startswith(wanted)
    assert {"uneven_noise", "curved_residuals"} <= set(notes(results))
    assert "uneven_noise" not in notes(analytic(Boston(), "hc3"))


def test_a_small_fault_in_a_large_table_draws_no_note():
    random = np.random.default_rng(0)
    x = random.normal(size=100_000)
    y = x + 0.03 * x**2 + random.normal(size=len(x)) * (1 + 0.03 * x)
    results = analytic(Arrays(x, y))
    assert max(*results.analytic.breusch_pagan.p, *results.analytic.reset.p) < 1e-9
    assert not results.notes


@pytest.mark.parametrize(
    ("value", "effect"), [(999, "changes the weight of x1"), (1e12, "decides the weight of x1")]
)
def test_one_wild_row_is_named(value, effect):
    x = np.random.default_rng(0).normal(size=(5000, 3))
    y = x.sum(1) + np.cos(np.arange(5000))
    x[1234, 1] = value
    results = analytic(Arrays(x, y, test_fraction=0))
    assert notes(results)["influential_row"].startswith(f"Row 1235 alone {effect}")


def test_nearly_repeated_columns_are_named():
    frame = houses().assign(feet=lambda f: (f.area * 10.76).round(-2))
    results = lit_linreg.fit(frame, "price", features="area,rooms,feet").results
    assert "feet (" in notes(results)["high_vif"]
    assert "rooms" not in notes(results)["high_vif"]


def test_a_column_whose_name_is_part_of_another_is_named():
    random = np.random.default_rng(0)
    age = random.normal(size=100)
    frame = pd.DataFrame({"age": age, "wage": age + random.normal(0, 0.01, 100)})
    frame["y"] = age + random.normal(size=100)
    vif = 1 / (1 - frame.age.corr(frame.wage) ** 2)
    message = notes(lit_linreg.fit(frame, "y ~ age + wage").results)["high_vif"]
    assert f": age ({vif:,.0f}), wage ({vif:,.0f})." in message
    message = notes(lit_linreg.fit(frame, "y ~ age + I(age^2) + wage").results)["high_vif"]
    assert ": wage (" in message


def with_an_outlier():
    """Return 60 rows of `y` on `x` in groups `g`, the 8th of which is far from the line."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=60), "g": np.arange(60) % 12})
    frame["y"] = frame.x + random.normal(size=60)
    frame.loc[7, ["x", "y"]] = [8, -12]
    return frame


@pytest.mark.parametrize("kind", ["hc1", "hc3", "cluster"])
def test_a_row_moves_a_weight_by_the_errors_that_are_printed(kind):
    frame = with_an_outlier()
    options = {"cluster": "g"} if kind == "cluster" else {}
    results = lit_linreg.fit(frame, "y ~ x", standard_errors=kind, **options).results
    x = sm.add_constant(frame.x)
    groups = {"cov_kwds": {"groups": frame.g}} if kind == "cluster" else {}
    theirs = sm.OLS(frame.y, x).fit(cov_type=kind, **groups)
    change = abs(theirs.params.x - sm.OLS(frame.y.drop(7), x.drop(7)).fit().params.x)
    assert notes(results)["influential_row"] == (
        f"Row 8 alone changes the weight of x by {change / theirs.bse.x:.2f} standard errors, or "
        f"{change:.3g} in its own units. Check this row for mistakes."
    )


def test_without_errors_a_move_is_given_in_the_units_of_the_weight():
    frame = with_an_outlier().assign(g=1)
    change = np.polyfit(frame.x.drop(7), frame.y.drop(7), 1) - np.polyfit(frame.x, frame.y, 1)
    results = lit_linreg.fit(frame, "y ~ x", cluster="g").results
    wanted = f"Row 8 alone changes the weight of x by {change[0]:.3g}. "
    assert notes(results)["influential_row"].startswith(wanted)


@pytest.mark.parametrize(
    ("rare_rows", "influence", "kind"), [(1, "auto", "hc1"), (1, False, "hc1"), (9, "auto", "hc3")]
)
def test_the_advice_on_uneven_noise_works(rare_rows, influence, kind):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.uniform(0, 3, 400), "rare": np.arange(400) < rare_rows})
    frame["y"] = frame.x + frame.x**2 * random.normal(size=400)
    results = lit_linreg.fit(frame, "y", influence=influence).results
    assert notes(results)["uneven_noise"].endswith(f'Try standard_errors="{kind}".')
    advised = lit_linreg.fit(frame, "y", standard_errors=kind).results.analytic
    theirs = sm.OLS(frame.y, sm.add_constant(frame[["x", "rare"]].astype(float))).fit(cov_type=kind)
    close(advised.weight_t[0, 0], theirs.tvalues.x, 1e-8)


def test_the_advice_on_uneven_noise_is_to_use_clusters_that_were_given():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.uniform(0, 3, 400), "g": np.arange(400) % 40})
    frame["y"] = frame.x + frame.x**2 * random.normal(size=400)
    found = notes(lit_linreg.fit(frame, "y ~ x", cluster="g", standard_errors="classical").results)
    assert "For clustered errors" in found["clusters_unused"]
    assert found["uneven_noise"].endswith('Try standard_errors="cluster".')


def test_group_means_have_no_reset():
    fit = lit_linreg.fit(houses(), "price", features="district").results.analytic
    assert fit.reset.df[0] == 0
    assert np.isnan(fit.reset.p[0])


def test_influence_is_left_out_where_it_is_costly_or_unwanted(monkeypatch):
    assert lit_linreg.fit(houses(), "price", influence=False).results.analytic.influential is None
    monkeypatch.setattr(checks, "MAX_AUTOMATIC_WORK", 10)
    assert analytic(Synthetic(noise=1)).analytic.influential is None


@needs_reference
def test_against_r():
    cases = saved(REFERENCE, "from_r.json")
    frame = public_table("carData", "Duncan")
    lit_linreg.fit(frame, "prestige", features="income,education", influence=True).save("run")
    wanted = cases["influence"]["expect"]
    table = pd.read_csv("run/influence.csv")
    assert list(table) == ["row", "residual", "leverage", "cooks_distance"]
    close(saved()["analytic"]["vif"], wanted["vif"])
    close(table.leverage, wanted["leverage"])
    close(table.cooks_distance, wanted["cooks_distance"], 1e-8)

    frame = public_table("datasets", "swiss")
    wanted = cases["joint_test"]["expect"]
    model = lit_linreg.fit(frame, "Fertility", test="Agriculture = Examination = 0")
    (test,) = model.results.analytic.tests
    close([*test.f, *test.p], [wanted["f"], wanted["p"]])


@pytest.mark.slow
def test_three_ranks_agree_with_one(lit):
    frame = houses(5003)
    frame.loc[[3, 700], "area"] = np.nan
    frame.loc[4000, "price"] *= 9
    frame.to_csv("t.csv", index=False)
    line = (
        "fit --data.path t.csv --data.target price,rooms --data.sample_weight w "
        "--data.cluster street --model.solver analytic --analytic.influence true "
        "--analytic.test area=sold=0 --data.test_fraction 0.01"
    )
    lit(f"{line} --run_dir one")
    finish(start(f"{line} --run_dir three --trainer.devices 3 --trainer.accelerator cpu"))
    one, three = (saved(folder)["analytic"] for folder in ("one", "three"))
    close(three["vif"], one["vif"])
    for name in ("breusch_pagan", "reset"):
        close(three[name]["statistic"], one[name]["statistic"], 1e-8)
    close([test["f"] for test in three["tests"]], [test["f"] for test in one["tests"]], 1e-8)
    close(pd.DataFrame(three["influential"][0]), pd.DataFrame(one["influential"][0]), 1e-8)
    assert three["influential"][0][0]["row"] == 4001
    tables = [pd.read_csv(f"{folder}/influence.csv") for folder in ("one", "three")]
    pd.testing.assert_frame_equal(*tables, rtol=1e-7)
    assert not tables[0].row.isin([4, 701]).any()
