"""Newey-West errors, compared with statsmodels and with a direct sum over the pairs of rows."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import lit_linreg
from lit_linreg import AnalyticSolution, FitWarning, InputError, LinearRegression, Synthetic, Table
from lit_linreg.engine.stats import time_order
from lit_linreg.engine.stats.inference import newey_west
from lit_linreg.sklearn import LitRegressor
from tests.support import TORCHRUN, close, finish, fitted, notes, saved, start, with_bias

pytestmark = pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")


def panel(units=1, periods=120, correlation=0.5, kept=1.0, seed=0):
    """Return series whose terms and noise are autoregressive, in the order of `firm` and `t`."""
    random = np.random.default_rng(seed)
    series = random.normal(size=(4, units, periods))
    for period in range(1, periods):
        series[..., period] += correlation * series[..., period - 1]
    a, b, noise, other_noise = series.reshape(4, -1)
    firm, t = np.divmod(np.arange(units * periods), periods)
    frame = pd.DataFrame({"firm": firm, "t": t, "a": a, "b": b})
    frame["w"] = random.uniform(0.5, 3, len(frame))
    frame["y"] = 1 + 2 * a - b + noise
    frame["y2"] = b + 5 * other_noise
    return frame[random.random(len(frame)) < kept].reset_index(drop=True)


def fit(frame, formula="y ~ a + b", **options):
    """Fit the frame's rows in a shuffled order, and return the results."""
    defaults = {"time": "t", "standard_errors": "hac", "solver": "analytic", "test_fraction": 0}
    if frame.firm.nunique() > 1:
        defaults["unit"] = "firm"
    shuffled = frame.sample(frac=1, random_state=1)
    return lit_linreg.fit(shuffled, formula=formula, **defaults | options).results


def bartlett(frame, lags):
    """Return the weight (n, n) of each pair of rows."""
    apart = np.abs(np.subtract.outer(frame.t.to_numpy(), frame.t.to_numpy()))
    same_firm = np.equal.outer(frame.firm.to_numpy(), frame.firm.to_numpy())
    return same_firm * np.maximum(0, 1 - apart / (lags + 1))


def double_sum(frame, lags, target="y", weights=1.0, x=None):
    """Return the covariance of weighted least squares on `x`, by default a constant, a and b."""
    x = sm.add_constant(frame[["a", "b"]].to_numpy()) if x is None else x
    weighted = x * np.reshape(weights, (-1, 1))
    bread = np.linalg.inv(weighted.T @ x)
    y = frame[target].to_numpy()
    influence = (weighted * (y - x @ bread @ weighted.T @ y)[:, None]) @ bread
    return influence.T @ bartlett(frame, lags) @ influence * len(x) / (len(x) - x.shape[1])


def errors_of(covariance):
    return np.sqrt(np.diag(covariance))


@pytest.mark.parametrize("lags", [0, 3, "auto"])
def test_one_series_has_the_errors_and_tests_of_statsmodels(lags):
    frame = panel()
    results = fit(frame, lags=lags, test="a = 2, b = -1")
    assert results.analytic.lags == (4 if lags == "auto" else lags)
    theirs = sm.OLS(frame.y, sm.add_constant(frame[["a", "b"]])).fit(
        cov_type="HAC",
        cov_kwds={"maxlags": results.analytic.lags, "use_correction": True},
        use_t=True,
    )
    close(results.cov_params(), theirs.cov_params())
    close(results.pvalues, theirs.pvalues, 1e-8)
    close(results.conf_int(), theirs.conf_int())
    close(results.analytic.f_statistic, theirs.fvalue)
    close(results.analytic.tests[0].f, theirs.f_test("a = 2, b = -1").fvalue)
    close(results.t_test("a + 2*b").se, theirs.t_test("a + 2*b").sd.item())


def test_a_panel_has_the_errors_of_statsmodels():
    frame = panel(units=8, periods=15)
    theirs = sm.OLS(frame.y, sm.add_constant(frame[["a", "b"]])).fit(
        cov_type="hac-panel",
        cov_kwds={"groups": frame.firm.to_numpy(), "maxlags": 2, "use_correction": "hac"},
    )
    close(fit(frame).cov_params(), theirs.cov_params())


@pytest.mark.parametrize(("periods", "lags"), [(1, 1), (38, 3), (99, 3), (100, 4), (51_200, 16)])
def test_the_automatic_lags(periods, lags):
    assert newey_west.automatic_lags(periods) == lags


@pytest.mark.parametrize("run_entries", [2**23, 150, 1])
@pytest.mark.parametrize("lags", [2, 60])
def test_gaps_weights_and_several_targets_in_any_memory(monkeypatch, lags, run_entries):
    monkeypatch.setattr(time_order, "MAX_RUN_ENTRIES", run_entries)
    monkeypatch.setattr("lit_linreg.engine.linalg.rows.block_rows", lambda width: 16)
    monkeypatch.setattr(newey_west, "TARGETS_PER_PASS", 1 if run_entries == 150 else 8)
    frame = panel(units=5, periods=40, kept=0.7)
    results = fit(frame, "cbind(y, y2) ~ a + b", lags=lags, sample_weight="w")
    for target in ("y", "y2"):
        expected = double_sum(frame, lags, target, frame.w)
        close(results.cov_params().loc[target], expected)
        close(results.bse[target], errors_of(expected))


def test_dropped_excluded_and_held_out_rows_leave_gaps():
    frame = panel(units=3, periods=60)
    frame.loc[::7, "a"] = np.nan
    options = {"where": "w > 0.8", "test_fraction": 0.25, "influence": True, "missing": "drop"}
    results = fit(frame, lags=3, **options)
    positions = np.asarray(results.traces.influence.row).ravel() - 1
    train = frame.sample(frac=1, random_state=1).iloc[positions]
    assert len(train) == results.rows["train"] < 110
    close(results.cov_params(), double_sum(train, 3))


def test_periods_too_fine_for_one_sort_key():
    frame = panel(units=4000, periods=2).query("firm < 20 or t == 0").copy()
    frame.loc[frame.firm == 5, "t"] += 2**52
    close(fit(frame, lags=1).cov_params(), double_sum(frame, 1))


def test_absorbed_effects_give_the_errors_of_their_dummies():
    frame = panel(units=6, periods=25, kept=0.8)
    dummies = [pd.get_dummies(frame.firm), pd.get_dummies(frame.t, drop_first=True)]
    x = np.column_stack([frame.a, frame.b, *dummies]).astype(float)
    results = fit(frame, "y ~ a + b | firm + t", lags=3, sample_weight="w")
    expected = errors_of(double_sum(frame, 3, weights=frame.w, x=x))
    close(results.bse[["a", "b"]], expected[:2], 1e-8)


def test_instruments_in_a_panel_with_gaps_and_effects():
    frame = panel(units=6, periods=40, kept=0.8)
    frame["z"] = frame.a + frame.y2 / 5
    dummies = pd.get_dummies(frame.firm)
    x = np.column_stack([frame.b, frame.a, dummies]).astype(float)
    z = np.column_stack([frame.b, frame.z, dummies]).astype(float)
    bread = np.linalg.inv(z.T @ x)
    influence = (z * (frame.y.to_numpy() - x @ bread @ z.T @ frame.y)[:, None]) @ bread.T
    expected = influence.T @ bartlett(frame, 3) @ influence * len(x) / (len(x) - 8)
    results = fit(frame, "y ~ b | firm | a ~ z", lags=3)
    close(results.bse[["b", "a"]], errors_of(expected)[:2], 1e-8)
    first_stage = fit(frame, "a ~ b + z | firm", lags=3)
    close(results.analytic.first_stage[0].f, first_stage.tvalues["z"] ** 2, 1e-8)


@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_robust_losses_go_from_errors_by_row_to_errors_by_cluster_as_the_lags_grow(loss):
    frame = panel(units=30, periods=6)
    by_row = fit(frame, loss=loss, standard_errors="hc1")
    close(fit(frame, loss=loss, lags=0).bse, by_row.bse)
    clustered = fit(frame, loss=loss, standard_errors="cluster", cluster="firm")
    cluster_factor = 30 / 29 * 179 / 180
    close(fit(frame, loss=loss, lags=1_000_000).bse * cluster_factor**0.5, clustered.bse, 1e-5)


@pytest.mark.parametrize(
    ("periods", "lags", "understated"), [(1, 0, True), (5, 0, False), (5, 4, True), (40, 4, False)]
)
def test_the_error_of_a_brief_event_is_marked_as_too_small(periods, lags, understated):
    frame = panel()
    frame["strike"] = frame.t.between(50, 49 + periods) * 1.0
    results = fit(frame, "y ~ a + strike", lags=lags)
    assert results.understated == ["strike"] * understated


def test_so_are_the_errors_of_the_dummies_of_a_short_panel():
    results = fit(panel(units=3, periods=6), "y ~ a + C(firm)")
    assert results.understated == ["(bias)", "firm[1]", "firm[2]"]
    assert "short span of one series" in notes(results)["errors_too_small"]


def test_a_stream_and_a_loaded_model_have_the_same_errors():
    frame = panel(units=20, periods=50, kept=0.9)
    frame.sample(frac=1, random_state=0).to_parquet("panel.parquet", row_group_size=100)
    options = {"formula": "y ~ a + b", "time": "t", "unit": "firm", "test_fraction": 0}
    table = Table("panel.parquet", memory_mb=0.01, cache_dir="cache", **options)
    model = fitted(table, "hac", solver="analytic")
    expected = double_sum(frame, 3)
    close(with_bias(model.results.analytic, "_se"), errors_of(expected))
    model.save("saved")
    loaded = LinearRegression.load_from_checkpoint("saved")
    assert loaded.results.analytic.lags == 3
    close(loaded.results.cov_params(), expected)
    close(loaded.marginal_effects(frame).se, errors_of(expected)[1:])


def test_the_summary_and_a_comparison_show_the_lags(lit):
    panel().to_csv("series.csv", index=False)
    command = "fit --data.path series.csv --data.time t --model.solver analytic --data.formula y~a"
    shown = lit(f"{command} --run_dir hac --analytic.standard_errors hac --analytic.lags 7")
    assert "Standard errors: hac (7 lags)." in shown.prose
    lit(f"{command} --run_dir plain")
    assert (saved("hac")["analytic"]["lags"], saved("plain")["analytic"]["lags"]) == (7, None)
    compared = lit("compare hac plain").prose
    assert "hac lags 7" in compared
    assert compared.count("hac lags") == 1


def test_lags_that_do_not_suit_the_series_draw_a_warning():
    frame = panel(periods=60)
    assert "unsuitable_lags" not in notes(fit(frame))
    with pytest.warns(FitWarning, match="60 training rows are too few for 30 lags"):
        fit(frame, lags=30)
    with pytest.warns(FitWarning, match="only 1 of 60 training rows have an earlier row within 3"):
        fit(frame.assign(t=np.maximum(100 * frame.t, 99)))


@pytest.mark.parametrize("kind", ["auto", "hc1", "cluster"])
def test_lags_without_hac_are_refused(kind):
    with pytest.raises(InputError, match=r"lags .* needs --analytic.standard_errors hac"):
        AnalyticSolution(kind, lags=2)


@pytest.mark.parametrize("lags", [-1, 2.5, True, "two", None, 10**30])
def test_lags_must_be_a_count(lags):
    with pytest.raises(InputError, match="lags must be auto or a whole number"):
        AnalyticSolution("hac", lags=lags)


def test_hac_without_time_is_refused_before_the_data_is_read():
    Path("broken.csv").write_text("x,y\n")
    for data in (Table("broken.csv", target="y"), Synthetic()):
        with pytest.raises(InputError, match=r"hac needs each row's period.*--data\.time"):
            fitted(data, "hac")
    with pytest.raises(InputError, match="standard_errors='hac' needs each row's period"):
        LitRegressor(standard_errors="hac").fit(np.eye(5, 2), np.arange(5.0))


def test_a_batch_hook_may_drop_rows_but_not_their_periods():
    frame = panel()

    def fit_with(hook):
        table = Table(frame, formula="y ~ a + b", time="t", test_fraction=0)
        table.on_before_batch_transfer = lambda batch, index: hook(batch)
        return fitted(table, "hac", solver="analytic").results

    results = fit_with(lambda batch: batch.take(batch.y[:, 0] > 0))
    close(results.cov_params(), double_sum(frame.query("y > 0"), 4))
    with pytest.raises(InputError, match=r"drops the periods of --data\.time"):
        fit_with(lambda batch: type(batch)(batch.x, batch.y, row=batch.row))


def test_a_temporary_folder_that_cannot_be_written_is_named(monkeypatch):
    monkeypatch.setattr(time_order, "MAX_RUN_ENTRIES", 100)
    monkeypatch.setattr(tempfile, "tempdir", "absent")
    with pytest.raises(InputError, match=r"cannot be sorted .* in absent: .* Set TMPDIR"):
        fit(panel())


RANKS_SCRIPT = """
from lit_linreg.cli import main
from lit_linreg.engine.stats import time_order

time_order.MAX_RUN_ENTRIES = 200
main()
"""


@pytest.mark.slow
def test_three_ranks_that_each_sort_in_a_file():
    frame = panel(units=7, periods=40, kept=0.8)
    frame.sample(frac=1, random_state=0).to_csv("panel.csv", index=False)
    Path("ranks.py").write_text(RANKS_SCRIPT)
    command = (
        "--standalone --nproc_per_node 3 ranks.py fit --run_dir run --data.path panel.csv "
        "--data.formula y~a+b --data.time t --data.unit firm --data.test_fraction 0 "
        "--model.solver analytic --analytic.standard_errors hac --analytic.lags 5"
    )
    finish(start(command, TORCHRUN))
    results = saved()
    assert len(results["ran_on"]["ranks"]) == 3
    close(results["analytic"]["weight_se"][0], errors_of(double_sum(frame, 5))[1:])
    close(results["analytic"]["durbin_watson"], fit(frame).analytic.durbin_watson)
