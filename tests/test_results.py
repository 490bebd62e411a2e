"""The members of `Results` that statsmodels also has, checked against statsmodels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from torch.utils.data import DataLoader, TensorDataset

import lit_linreg
from lit_linreg.engine.stats.inference import sandwich
from lit_linreg.errors import FitWarning, InputError
from tests.support import close, trainer

KINDS = ["classical", "hc0", "hc1", "hc2", "hc3", "cluster"]
STATISTICS = ["se", "t", "p", "lower", "upper"]


def panel(rows=120, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 3)), columns=["a", "b", "c"])
    frame["firm"] = [f"f{row % 12:02}" for row in range(rows)]
    frame["w"] = random.uniform(0.5, 3, rows)
    frame["y"] = 1 + frame.a - 0.5 * frame.b + random.normal(size=rows) * (1 + frame.a.abs())
    frame["z"] = frame.c + random.normal(size=rows)
    return frame


def results_of(frame, formula="y ~ a + b + c", **options):
    options = {"solver": "analytic", "test_fraction": 0, **options}
    return lit_linreg.fit(frame, formula=formula, **options).results


def reference(frame, x, kind="classical", weights=1.0, target="y"):
    model = sm.WLS(frame[target], x, weights=weights)
    if kind == "cluster":
        groups = {"groups": pd.factorize(frame.firm)[0]}
        return model.fit(cov_type="cluster", cov_kwds=groups, use_t=True)
    return model.fit(cov_type="nonrobust" if kind == "classical" else kind.upper(), use_t=True)


def t_table(test):
    return np.column_stack([test.effect, test.sd, test.tvalue, test.pvalue, test.conf_int()])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_everything_agrees_with_statsmodels(kind, weighted):
    frame = panel()
    ours = results_of(
        frame,
        standard_errors=kind,
        cluster="firm" if kind == "cluster" else None,
        sample_weight="w" if weighted else None,
        test="a + 2*b = 1",
    )
    x = sm.add_constant(frame[["a", "b", "c"]])
    theirs = reference(frame, x, kind, weights=frame.w if weighted else 1.0)

    assert list(ours.params.index) == ["(bias)", "a", "b", "c"]
    by_term = ["params", "bse", "tvalues", "pvalues"]
    for name in [*by_term, "nobs", "df_resid", "rsquared", "rsquared_adj", "llf", "aic", "bic"]:
        close(getattr(ours, name), getattr(theirs, name))
    close(ours.conf_int(0.1)[["lower", "upper"]], theirs.conf_int(0.1))
    close(ours.cov_params(), theirs.cov_params())
    close(ours.to_dict()["analytic"]["aic"], [theirs.aic])

    table = ours.t_test("a + 2*b = 1, a = b, bias + c, 3*b")
    assert list(table.index) == ["a + 2*b = 1", "a = b", "bias + c", "3*b"]
    assert list(table.columns) == ["estimate", *STATISTICS]
    close(table, t_table(theirs.t_test("a + 2*b = 1, a = b, const + c, 3*b")))
    joint = ours.f_test("a = b = 0")
    expected = theirs.f_test("a = 0, b = 0")
    close([joint.f[0], joint.df, joint.p[0]], [expected.fvalue, 2, expected.pvalue])
    assert joint.estimate is None

    entry = ours.to_dict()["analytic"]["tests"][0]
    columns = ["estimate", "se", "p", "lower", "upper"]
    close([entry[name][0] for name in columns], table.iloc[0][columns])


def test_an_expression_keeps_its_constant_and_an_equation_is_tested_against_it():
    results = results_of(panel())
    a, b = results.params[["a", "b"]]
    table = results.t_test(["a + 1", "1 = a", "a = b + 1", "a = b = 0"])
    assert list(table.index) == ["a + 1", "1 = a", "a = b + 1", "a = b", "b = 0"]
    close(table.estimate, [a + 1, a, a - b, a - b, b])
    close(table.t * table.se, [a + 1, a - 1, a - b - 1, a - b, b])


@pytest.mark.parametrize("kind", ["classical", "hc1"])
def test_a_large_offset_costs_no_digits(kind):
    frame = panel()
    frame["a"] = (frame.a * 1024).round()
    near = results_of(frame, standard_errors=kind)
    far = results_of(frame.assign(a=frame.a + 2**30), standard_errors=kind)
    close(far.t_test(f"bias + {2**30 + 5}*a"), near.t_test("bias + 5*a"), rtol=1e-8)
    close(far.f_test(f"bias + {2**30}*a = 1, b").f, near.f_test("bias = 1, b").f, rtol=1e-8)
    close(far.cov_params().iloc[1:, 1:], near.cov_params().iloc[1:, 1:], rtol=1e-8)
    close(far.llf, near.llf, rtol=1e-8)


def test_absorbed_effects_agree_with_dummies():
    frame = panel()
    ours = results_of(frame, "y ~ a + b | firm", standard_errors="hc1", sample_weight="w")
    dummies = pd.get_dummies(frame.firm, drop_first=True, dtype=float)
    x = sm.add_constant(pd.concat([frame[["a", "b"]], dummies], axis=1))
    theirs = reference(frame, x, "hc1", weights=frame.w)
    for name in ["df_resid", "rsquared", "rsquared_adj", "llf", "aic", "bic"]:
        close(getattr(ours, name), getattr(theirs, name))
    close(ours.cov_params().loc["a":, "a":], theirs.cov_params().loc["a":"b", "a":"b"])
    close(ours.t_test("a = b"), t_table(theirs.t_test("a = b")))
    assert ours.cov_params()["(bias)"].isna().all()
    with pytest.raises(InputError, match="no term 'bias'"):
        ours.t_test("bias")


def test_no_bias_and_rows_of_weight_zero():
    frame = panel()
    frame.loc[:9, "w"] = 0
    ours = results_of(frame, "y ~ 0 + a + b", sample_weight="w")
    used = frame[10:]
    theirs = reference(used, used[["a", "b"]], weights=used.w)
    assert list(ours.bse.index) == ["a", "b"]
    for name in ["params", "bse", "nobs", "rsquared", "rsquared_adj", "llf", "aic", "bic"]:
        close(getattr(ours, name), getattr(theirs, name))
    close(ours.cov_params(), theirs.cov_params())


def test_several_targets_have_a_column_or_a_block_each():
    frame = panel()
    ours = results_of(frame, "cbind(y, z) ~ a + b", standard_errors="hc3")
    for target in ["y", "z"]:
        theirs = reference(frame, sm.add_constant(frame[["a", "b"]]), "hc3", target=target)
        close(ours.bse[target], theirs.bse)
        close(ours.aic[target], theirs.aic)
        close(ours.conf_int().loc[target], theirs.conf_int())
        close(ours.cov_params().loc[target], theirs.cov_params())
        close(ours.t_test("a = b, a").loc[target], t_table(theirs.t_test("a = b, a")))


@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_a_robust_loss_has_tests_and_no_likelihood(loss):
    frame = panel()
    results = results_of(frame, loss=loss)
    # The coefficient of a, beside b - a, is the sum of those of a and b.
    restated = results_of(frame.assign(b=frame.b - frame.a), loss=loss)
    close(results.t_test("a + b").iloc[0, :2], [restated.params.a, restated.bse.a], rtol=1e-6)
    assert np.isnan([results.llf, results.aic, results.bic, results.rsquared_adj]).all()


@pytest.mark.parametrize("penalty", ["ridge", "lasso"])
def test_a_penalty_leaves_only_estimates(penalty):
    results = results_of(panel(), **{penalty: 0.1})
    assert results.bse.isna().all()
    assert results.conf_int().isna().all(axis=None)
    assert np.isnan([results.llf, results.df_resid]).all()
    with pytest.warns(FitWarning, match=penalty):
        table = results.t_test("a + b")
    close(table.estimate, results.params.a + results.params.b)
    assert table[STATISTICS].isna().all(axis=None)
    with pytest.warns(FitWarning, match=penalty):
        assert np.isnan(results.f_test("a = b = 0").f).all()
    with pytest.warns(FitWarning, match=penalty):
        assert results.cov_params().isna().all(axis=None)


def test_only_estimable_combinations_of_aliased_terms_have_numbers():
    frame = panel().assign(s=lambda rows: rows.a + rows.b, k=5.0)
    results = results_of(frame, "y ~ a + b + c + s + k")
    plain = results_of(frame)
    assert list(results.bse.dropna().index) == ["(bias)", "c"]
    assert results.cov_params().notna().sum(axis=None) == 4
    close(results.t_test("a + s, a - b, bias + 5*k"), plain.t_test("a, a - b, bias"))
    close(results.aic, plain.aic)
    with pytest.warns(FitWarning, match="a, s, a \\+ b, k, because .* aliased or not identified"):
        assert results.t_test("a, s, a + b, k").isna().all(axis=None)


def test_an_exact_fit_has_no_errors_and_no_likelihood():
    results = results_of(panel().assign(y=lambda rows: 1 + rows.a / 3))
    assert results.bse.isna().all()
    assert np.isnan(results.llf)
    with pytest.warns(FitWarning, match="exact"):
        assert results.t_test("a + b")[STATISTICS].isna().all(axis=None)


def test_few_clusters_withhold_what_the_summary_does():
    frame = panel().assign(half=lambda rows: rows.index % 2)
    with pytest.warns(FitWarning, match="2 clusters are too few"):
        assert np.isnan(results_of(frame, cluster="half").f_test("a = b = 0").f).all()
    results = results_of(frame, "y ~ firm", cluster="firm")
    assert results.bse.isna().all()
    with pytest.warns(FitWarning, match="There is no standard error"):
        assert results.t_test("firm[f01], firm[f01] = firm[f02]").se.isna().all()


def test_a_substitute_covariance_is_withheld(monkeypatch):
    frame = panel().assign(wave=lambda rows: rows.index // 40, half=lambda rows: rows.index % 2)
    indefinite = results_of(frame, cluster="wave,half")
    monkeypatch.setattr(sandwich, "MAX_MEAT_ENTRIES", 1)
    too_large = results_of(frame, standard_errors="hc1")
    assert too_large.bse.notna().all()
    for results, reason in [
        (indefinite, "two-way clustered variance"),
        (too_large, "too many targets"),
    ]:
        with pytest.warns(FitWarning, match=reason):
            assert results.cov_params().isna().all(axis=None)
        with pytest.warns(FitWarning, match=reason):
            assert results.t_test("a = b").se.isna().all()
        with pytest.warns(FitWarning, match=reason):
            assert np.isnan(results.f_test("a = b").p).all()


def test_mistakes_are_named():
    results = results_of(panel())
    mistakes = {
        "t_test, at 'd': there is no term 'd'": lambda: results.t_test("a + d"),
        "t_test takes text": lambda: results.t_test(np.eye(4)),
        "f_test takes text": lambda: results.f_test(" ; "),
        "f_test takes one hypothesis": lambda: results.f_test("a; b"),
        "t_test 'a = a' does not restrict": lambda: results.t_test("b, a = a"),
        "alpha must be between 0 and 1": lambda: results.conf_int(95),
    }
    for message, call in mistakes.items():
        with pytest.raises(InputError, match=message):
            call()


def test_the_summary_is_text_that_displays_itself():
    results = results_of(panel())
    summary = pickle.loads(pickle.dumps(results.summary()))
    assert summary == repr(summary) == str(results)
    assert summary._repr_html_() == results._repr_html_()


def test_a_stream_and_a_loader_give_the_same_likelihood_and_tests():
    frame = panel()
    frame.loc[:9, "w"] = 0
    used = frame[10:]
    theirs = reference(used, sm.add_constant(used[["a", "b"]]), "hc1", weights=used.w)
    frame.to_csv("panel.csv", index=False)
    options = {"sample_weight": "w", "standard_errors": "hc1"}
    streamed = results_of("panel.csv", "y ~ a + b", memory_mb=1e-3, **options)
    tensors = [torch.tensor(frame[names].to_numpy()) for names in (["a", "b"], ["y"], "w")]
    model = lit_linreg.LinearRegression(solver="analytic")
    loader = DataLoader(TensorDataset(*tensors), batch_size=50)
    trainer(lit_linreg.AnalyticSolution("hc1")).fit(model, loader)
    for ours in (streamed, model.results):
        close(ours.bic, theirs.bic)
        close(ours.t_test(" = ".join(ours.terms)), t_table(theirs.t_test("a = b")))


def test_a_fit_on_a_gpu_can_be_questioned_after_loading(gpu):
    frame = panel()
    options = {"formula": "y ~ a + b", "cluster": "firm", "sample_weight": "w"}
    lit_linreg.fit(frame, solver="analytic", test_fraction=0, accelerator="cuda", **options).save(
        "run"
    )
    ours = lit_linreg.LinearRegression.load_from_checkpoint("run", map_location="cuda").results
    theirs = reference(frame, sm.add_constant(frame[["a", "b"]]), "cluster", weights=frame.w)
    close(ours.aic, theirs.aic)
    close(ours.cov_params(), theirs.cov_params())
    close(ours.t_test("a = b"), t_table(theirs.t_test("a = b")))


@pytest.mark.parametrize("method", ["t_test", "f_test"])
def test_a_test_of_a_term_that_rests_on_one_row_is_distrusted(method):
    frame = panel().assign(first=[1] + [0] * 119)
    results = results_of(frame, "y ~ a + b + c + first", standard_errors="hc1")
    assert results.understated == ["first"]
    with pytest.warns(FitWarning, match="Do not trust the .* of first, because .* single row"):
        assert np.isfinite(getattr(results, method)("first").p).all()


@pytest.mark.parametrize(
    ("formula", "name", "suggestion"),
    [
        ("y ~ a * b", "b:a", "did you mean a:b"),
        ("y ~ a", "Intercept", "write bias"),
        ("y ~ a | firm", "bias", "it is absorbed"),
        ("y ~ 1", "a", "the model has no terms"),
    ],
)
def test_an_unknown_name_gets_the_suggestion_that_means_the_same(formula, name, suggestion):
    with pytest.raises(InputError, match=suggestion):
        results_of(panel(), formula).t_test(name)
