"""Standard errors of each kind, against statsmodels."""

from functools import partial
from typing import get_args

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

from lit_linreg import Arrays, Table
from lit_linreg.engine.stats.inference import sandwich
from lit_linreg.engine.stats.inference.kinds import KINDS, KindName, SandwichKind
from lit_linreg.sklearn import LitRegressor
from tests.support import analytic, close, design, houses, notes, saved, with_bias

FEATURES = "area,rooms,district,sold"


def reference(x, y, weight, groups, kind):
    """Return the fit of statsmodels with the same kind of standard errors."""
    options = {"cov_type": {"classical": "nonrobust", "cluster": kind}.get(kind, kind.upper())}
    options |= {"cov_kwds": {"groups": groups}} if kind == "cluster" else {}
    return sm.WLS(y, x, weight).fit(method="qr", use_t=True, **options)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", ["classical", "hc0", "hc1", "hc2", "hc3", "cluster"])
def test_errors_and_statistics(kind, weighted):
    frame = houses()
    weight = "w" if weighted else None
    data = Table(frame, "price", FEATURES, sample_weight=weight, cluster="street", test_fraction=0)
    ours = analytic(data, kind).analytic
    theirs = reference(design(frame), frame.price, frame.w**weighted, frame.street, kind)
    lower, upper = theirs.conf_int().T.to_numpy()
    expected = {"": theirs.params, "_se": theirs.bse, "_t": theirs.tvalues, "_p": theirs.pvalues}
    for suffix, values in (expected | {"_lower": lower, "_upper": upper}).items():
        close(with_bias(ours, suffix), values, 1e-8)
    close(ours.adjusted_r2, theirs.rsquared_adj)
    close(ours.residual_sd, theirs.scale**0.5)
    close([ours.f_statistic[0], ours.f_p[0]], [theirs.fvalue, theirs.f_pvalue], 1e-8)
    assert ours.degrees_of_freedom == theirs.df_resid


@pytest.mark.parametrize("kind", ["classical", "hc0", "hc1", "hc2", "hc3", "cluster"])
def test_several_targets_no_bias_and_an_aliased_term(kind, monkeypatch):
    monkeypatch.setattr(sandwich, "MAX_SCORE_ENTRIES", 30)  # clusters take several passes
    random = np.random.default_rng(0)
    x = random.normal(1, 1, (90, 3))
    y = random.normal(size=(90, 2))
    groups = np.arange(90) % 11
    data = Arrays(np.insert(x, 2, x[:, 0] + x[:, 1], 1), y, cluster=groups, test_fraction=0)
    ours = analytic(data, kind, bias=False).analytic
    for target in range(2):
        theirs = reference(x, y[:, target], 1.0, groups, kind)
        close(ours.weight_se[target], np.insert(theirs.bse, 2, np.nan), 1e-8)
        close(ours.adjusted_r2[target], theirs.rsquared_adj)
        close(ours.f_statistic[target], theirs.fvalue, 1e-8)
    assert np.isnan(ours.bias_se).all()


@pytest.mark.parametrize(
    ("rows", "cluster", "kind", "ridge", "reason"),
    [
        (9, None, "auto", 1.0, "ridge"),
        (3, None, "auto", 0, "no degrees of freedom"),
        (9, [4] * 9, "auto", 0, "single cluster"),
        (9, None, "hc3", 0, "leverage 1"),
    ],
)
def test_undefined_errors_are_absent_with_a_reason(rows, cluster, kind, ridge, reason):
    x = np.column_stack([np.arange(rows), np.arange(rows) == 1])
    data = Arrays(x, np.cos(np.arange(rows)), cluster=cluster, test_fraction=0)
    results = analytic(data, kind, ridge=ridge)
    assert results.to_dict()["analytic"]["weight_se"] is None
    assert reason in notes(results)["no_standard_errors"]


@pytest.mark.slow
def test_fixed_effects_of_the_clusters(lit):
    frame = houses()
    frame.to_csv("t.csv", index=False)
    flags = "--data.features street,area --data.categorical street --data.cluster street"
    lit(f"fit --data.path t.csv --data.target price {flags} --data.test_fraction 0 --run_dir run")
    theirs = smf.ols("price ~ C(street) + area", frame).fit(
        cov_type="cluster", cov_kwds={"groups": frame.street}
    )
    ours = pd.read_csv("run/coefficients.csv")
    close(ours[["analytic", "se"]], np.column_stack([theirs.params, theirs.bse]), 1e-8)
    assert "all 61 rows" in lit("test --ckpt_path run/model.ckpt --data.path t.csv").out


def test_every_kind_has_a_name_and_an_entry():
    assert tuple(KINDS) == get_args(KindName)


def test_a_new_kind_needs_only_an_entry_in_the_table(monkeypatch):
    hc2 = SandwichKind(
        title="HC2",
        needs_leverage=True,
        needs_least_squares=True,
        sum_meat=partial(sandwich.sum_squared_residuals, leverage_power=0.5),
        correction=lambda size: 1,
    )
    monkeypatch.setitem(KINDS, "hc2", hc2)
    frame = houses()
    x = design(frame)
    ours = LitRegressor(standard_errors="hc2").fit(x[:, 1:], frame.price, sample_weight=frame.w)
    theirs = reference(x, frame.price, frame.w, None, "hc2")
    close([ours.intercept_se_, *ours.coef_se_], theirs.bse, 1e-8)


def test_a_kind_is_named_in_any_letter_case(lit):
    lit("fit --data Boston --model.solver analytic --analytic.standard_errors HC2 --run_dir run")
    assert saved()["analytic"]["standard_errors"] == "hc2"


@pytest.mark.parametrize(("kind", "is_noted"), [("hc1", True), ("auto", False)])
def test_clusters_that_the_errors_ignore_are_noted(kind, is_noted):
    results = analytic(Table(houses(), "price", FEATURES, cluster="street"), kind)
    assert ("clusters_unused" in notes(results)) == is_noted
