"""Statistics that the data cannot support are withheld, and a note says why."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

from lit_linreg import Arrays, Synthetic, Table
from lit_linreg.engine.stats.inference import sandwich
from lit_linreg.sklearn import LitRegressor
from tests.support import analytic, close, fitted, notes, public_table, with_bias


def line(results, start):
    return next(each for each in str(results).splitlines() if each.startswith(start))


@pytest.mark.slow
def test_terms_that_are_constant_within_a_person_are_not_identified():
    frame = public_table("wooldridge", "wagepan")[:800]
    data = Table(frame, "lwage", "educ,black,union,nr", categorical="nr", test_fraction=0)
    results = analytic(data)
    assert {"(bias)", "educ", "black"} <= set(results.unidentified)
    assert "union" not in results.unidentified
    assert (
        "not identified, and have no t, p or interval: educ, black," in notes(results)["collinear"]
    )
    assert np.isnan(results.to_frame()[["t", "p", "lower", "upper"]][:3]).all(axis=None)
    assert line(results, "educ (not identified)").split()[-5:] == ["-"] * 5
    within = smf.ols("lwage ~ union + C(nr)", frame).fit()
    close(results.analytic.weight_p[0, 2], within.pvalues["union"], 1e-8)
    without = smf.ols("lwage ~ educ + black + union", frame).fit()
    (test,) = results.analytic.tests
    close([test.f[0], test.p[0], test.df], within.compare_f_test(without), 1e-8)


@pytest.mark.parametrize("rows", [40, 60_000])
@pytest.mark.parametrize("seed", range(3))
def test_a_dependency_names_its_own_terms_and_no_others(rows, seed):
    random = np.random.default_rng(seed)
    x = random.normal(3, 1, (rows, 4))
    x = np.column_stack([x, 2 * x[:, 0] - 1e-4 * x[:, 2]])
    scaled = x * np.r_[1, 10.0 ** random.integers(-9, 9, 3), 1]
    results = analytic(Arrays(scaled, random.normal(size=rows)))
    assert (results.aliased, results.unidentified) == (["x4"], ["x0", "x2"])
    assert "the weight of x0 estimates x0 + 2 * x4" in notes(results)["collinear"]


@pytest.mark.parametrize("rows", [11, 120_000])
@pytest.mark.parametrize("kind", ["classical", "hc1"])
def test_an_exact_fit_has_no_t(kind, rows):
    results = analytic(Synthetic(rows=rows, weight=[[0.1, 0.7]]), kind)
    assert not with_bias(results.analytic, "_se").any()
    assert np.isnan([*with_bias(results.analytic, "_t"), *results.analytic.f_statistic]).all()
    assert list(notes(results)) == ["exact_fit"]
    assert "std error" not in str(results)


@pytest.mark.parametrize("rows", [60, 60_000])
def test_fixed_effects_clustered_by_their_own_column(rows):
    group = np.arange(rows) % 5
    x = np.eye(5)[group, 1:]
    y = 100 + group + np.random.default_rng(0).normal(size=rows)
    results = analytic(Arrays(x, y, cluster=group, test_fraction=0))
    assert np.isnan(results.to_frame()[["se", "t", "p", "lower"]]).all(axis=None)
    assert "single cluster" in notes(results)["errors_withheld"]
    assert "F =" not in line(results, "Adjusted R2:")
    assert "no_f_test" in notes(results)
    estimator = LitRegressor(standard_errors="cluster").fit(x, y, cluster=group)
    assert np.isnan([estimator.intercept_se_, *estimator.coef_se_]).all()


def test_a_level_of_one_row_under_hc1():
    level = np.r_[np.arange(400) % 2, 2]
    x = np.eye(3)[level]
    y = np.random.default_rng(0).normal(5, 1, 401)
    means = analytic(Arrays(x, y, test_fraction=0), "hc1", bias=False)
    close(means.analytic.weight_se[0], [*sm.OLS(y, x).fit(cov_type="HC1").bse[:2], np.nan])
    # Against a reference level its error is that level's alone, which is no better.
    differences = analytic(Arrays(x[:, 1:], y, test_fraction=0), "hc1")
    assert np.isnan(with_bias(differences.analytic, "_p")).tolist() == [False, False, True]
    assert "for x1. Each depends on a single row" in notes(differences)["errors_withheld"]


def test_a_single_treated_cluster_is_pointed_out():
    group = np.arange(60) % 6
    random = np.random.default_rng(0)
    x = np.column_stack([random.normal(size=60), group == 0])
    results = analytic(Arrays(x, random.normal(size=60), cluster=group, test_fraction=0))
    assert (
        "the F test, or the standard error, p and interval of x1."
        in notes(results)["errors_too_small"]
    )


@pytest.mark.parametrize("kind", ["hc1", "cluster"])
def test_a_very_noisy_group_does_not_drown_the_others(kind):
    group = np.arange(90) % 3
    cluster = np.arange(90) // 2
    y = np.random.default_rng(0).normal(size=90) * np.where(group == 2, 1e9, 1)
    data = Arrays(np.eye(3)[group, 1:], y, cluster=cluster, test_fraction=0)
    residual = (y - y[group == 0].mean()) * (group == 0)
    correction = 90 / 87 if kind == "hc1" else 45 / 44 * 89 / 87
    wanted = np.sqrt(correction * (residual**2).sum()) / 30  # no cluster has two of its rows
    close(analytic(data, kind).analytic.bias_se, wanted, 1e-6)


@pytest.mark.parametrize("kind", ["hc1", "cluster"])
def test_many_targets_keep_their_errors_without_their_covariances(kind, monkeypatch):
    random = np.random.default_rng(0)
    x = random.normal(size=(50, 3))
    y = random.normal(size=(50, 4))
    data = Arrays(x, y, cluster=np.arange(50) % 9, test_fraction=0)
    whole = analytic(data, kind)
    monkeypatch.setattr(sandwich, "MAX_MEAT_ENTRIES", 63)
    lean = fitted(data, kind, solver="analytic")
    close(lean.results.analytic.weight_se, whole.analytic.weight_se)
    assert lean.uncertainty.root.shape == (1, 4, 4)
    assert {"no_f_test", "classical_intervals"} <= set(notes(lean.results))


def test_a_tiny_p_is_not_printed_as_zero():
    results = analytic(Synthetic(rows=5000, noise=0.1))
    assert line(results, "x ").split()[4] == "<1e-300"
    assert line(results, "Adjusted R2:").endswith(", p < 1e-300.")


def test_ridge_auto_is_not_advised_to_those_who_used_it():
    x = np.arange(100.0)
    data = Arrays(x, np.where(x < 80, x, 0) + 9 * np.cos(x), split="ordered")
    assert notes(analytic(data))["negative_test_r2"].endswith("Try --model.ridge auto.")
    assert "Try" not in notes(analytic(data, ridge="auto"))["negative_test_r2"]
