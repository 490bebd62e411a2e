"""Huber and quantile fits, against scikit-learn, HiGHS and R."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize, sparse
from sklearn.linear_model import HuberRegressor

from lit_linreg import FitWarning, solve
from lit_linreg.api.solve import problem_of
from lit_linreg.engine.solvers.objective import Objective
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.solvers.robust import huber, passes, quantile
from lit_linreg.engine.solvers.solve import excess, solve_reference
from lit_linreg.engine.store.matrices import Matrices
from tests.support import REFERENCE, close, needs_reference, public_table, saved

LOSSES = [{"loss": "huber"}, {"loss": "quantile", "quantile": 0.8}]


def noisy(rows=300, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(1, 1, (rows, 3)).round(3)
    y = (x @ [1, 2, 3] + 4)[:, None] + random.standard_t(2, (rows, 2)) * [1, 5]
    return x, y, random.integers(1, 4, rows).astype(float)


def reference(x, y, weight=None, **options):
    data = Matrices.of(x, y, weight)
    return solve_reference(problem_of(data, Objective(**options)), data.rows())


def least_pinball(x, y, weight, level):
    """Return the least mean pinball loss, as HiGHS finds it from the dual linear program."""
    design = sparse.csr_matrix(x.T * weight)
    found = optimize.linprog(
        -y * weight, A_eq=design, b_eq=np.zeros(x.shape[1]), bounds=(level - 1, level)
    )
    return -found.fun / weight.sum()


def pinball(residual, weight, level):
    return np.average(residual * (level - (residual < 0)), weights=weight)


@pytest.mark.parametrize("bias", [True, False])
def test_huber_is_scikit_learns(bias):
    x, y, w = noisy()
    ours = reference(x, y, w, loss="huber", bias=bias)
    assert ours.duality_gap.max() < 1e-9
    for target in range(2):
        theirs = HuberRegressor(alpha=0, fit_intercept=bias, tol=1e-12).fit(x, y[:, target], w)
        close(ours.fit.weight[target], theirs.coef_, 1e-4)
        close([ours.fit.bias[target], ours.scale[target]], [theirs.intercept_, theirs.scale_], 1e-4)
        constant = HuberRegressor(alpha=0, tol=1e-12).fit(0 * x, y[:, target], w)
        close(ours.constant[target], constant.intercept_, 1e-4)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("level", [0.05, 0.5, 0.95])
@pytest.mark.parametrize("rows", [300, 6000])  # the second has its near rows gathered
def test_a_quantile_is_the_linear_programs(rows, level, bias):
    x, y, w = noisy(rows)
    x = np.column_stack([x, x[:, 0] - x[:, 1]])
    y = y[:, 0]
    ours = reference(x, y, w, loss="quantile", quantile=level, bias=bias)
    design = np.column_stack([np.ones((rows, int(bias))), x[:, :3]])
    residual = y - x @ ours.fit.weight[0].numpy() - float(ours.fit.bias)
    close([pinball(residual, w, level), *ours.objective], least_pinball(design, y, w, level))
    assert ours.duality_gap < 1e-11
    order = np.argsort(y)
    best_constant = y[order][np.searchsorted(np.cumsum(w[order]), level * w.sum())]
    close(ours.baseline, pinball(y - best_constant, w, level))


@pytest.mark.parametrize(
    ("seed", "rows", "terms", "level"),
    [
        (138, 200, 1, 0.95),
        (683, 200, 1, 0.95),
        (93, 200, 3, 0.95),
        (28, 200, 3, 0.5),
        (26, 6000, 3, 0.95),
    ],
)
def test_a_row_of_great_leverage_does_not_make_the_steps_cycle(seed, rows, terms, level):
    random = np.random.default_rng(seed)
    x = random.lognormal(0, 3, (rows, terms))
    y = x.sum(1) * random.lognormal(0, 1, rows) * (random.random(rows) >= 0.6)
    ours = reference(x, y, loss="quantile", quantile=level)
    ones = np.ones(rows)
    residual = y - x @ ours.fit.weight[0].numpy() - float(ours.fit.bias)
    close(pinball(residual, ones, level), least_pinball(np.column_stack([ones, x]), y, ones, level))
    assert ours.duality_gap < 1e-11
    assert ours.passes < 100


def awkward(name):
    random = np.random.default_rng(0)
    x = random.normal(size=(5000, 3))
    noise = random.normal(size=5000)
    share = random.random(5000)
    level = random.integers(0, 9, 5000)
    line = x.sum(1)
    return {
        "counts": (np.eye(9)[level], random.poisson(1 + level)),
        "mostly zero": (x, np.where(share < 0.7, 0, np.exp(line / 2 + noise))),
        "gross errors": (x, np.where(share < 0.1, 1e12, line + noise)),
        "exact": (x, line + 3),
        "constant": (x, np.full(5000, 7.0)),
        "wild terms": (x / share[:, None], line / share + noise),
        "three rows": (x[:3], noise[:3]),
    }[name]


@pytest.mark.parametrize(
    "name",
    ["counts", "mostly zero", "gross errors", "exact", "constant", "wild terms", "three rows"],
)
def test_awkward_targets_are_certified(name):
    assert reference(*awkward(name), loss="huber").duality_gap < 1e-9
    for level in (0.05, 0.5, 0.9):
        assert reference(*awkward(name), loss="quantile", quantile=level).duality_gap < 1e-11


def test_the_size_of_an_outlier_is_of_no_account():
    x, y = awkward("gross errors")
    close(solve(x, y, loss="huber").weight, solve(x, y.clip(max=99), loss="huber").weight, 1e-9)


@pytest.mark.parametrize("options", LOSSES)
def test_gross_outliers_do_not_drown_a_small_excess(options):
    def excess_of_a_nudge(x, y):
        data = Matrices.of(x, y, None)
        problem = problem_of(data, Objective(**options))
        best = solve_reference(problem, data.rows())
        fit = Fit.about(best.fit.centre, best.fit.value_at_centre, best.fit.weight + 1e-4)
        return excess(problem, data.rows(), best, fit)

    x, y = awkward("gross errors")
    close(excess_of_a_nudge(x, y), excess_of_a_nudge(x, y.clip(max=99)), 1e-4)


def test_a_collapsed_scale_is_explained():
    x, y = awkward("mostly zero")
    found = solve(x, y, loss="huber")
    assert [note.code for note in found.notes] == ["scale_collapsed"]
    close(found.weight, 0, 0, 1e-12)


@pytest.mark.parametrize("options", LOSSES)
def test_only_the_units_change(options):
    x, y, _ = noisy()
    x = (1000 * x).round()
    plain = solve(x, y, **options)
    moved = solve(x + np.array([1e9, 0, 0]), 1e6 * y, **options)
    close(moved.weight, 1e6 * plain.weight, 1e-9)


@pytest.mark.parametrize("options", LOSSES)
def test_a_weight_is_a_repeated_row_and_a_stream_is_an_array(options, monkeypatch):
    x, y, w = noisy(3001)
    weighted = solve(x, y, sample_weight=w, **options)
    monkeypatch.setattr(passes, "MAX_TRANSFORMED_ENTRIES", 0)
    repeated = solve(x.repeat(w.astype(int), 0), y.repeat(w.astype(int), 0), **options)
    close(repeated.weight, weighted.weight, 1e-8)


@pytest.mark.parametrize(("module", "options"), [(huber, LOSSES[0]), (quantile, LOSSES[1])])
def test_a_solver_that_stops_short_says_so_and_bounds_its_excess(module, options, monkeypatch):
    x, y, _ = noisy()
    best = reference(x, y, **options)
    monkeypatch.setattr(module, "MAX_PASSES", 3)
    short = reference(x, y, **options)
    assert (short.duality_gap * short.baseline >= short.objective - best.objective).all()
    with pytest.warns(FitWarning, match="not proven"):
        solve(x, y, **options)


@pytest.mark.slow
def test_diamonds():
    frame = public_table("ggplot2", "diamonds")
    x = pd.get_dummies(frame.drop(columns="price"), drop_first=True)
    y = frame.price
    found = reference(x, y, loss="huber")
    assert found.duality_gap < 1e-9
    assert found.passes <= 20
    for level in (0.05, 0.5, 0.95):
        assert reference(x, y, loss="quantile", quantile=level).duality_gap < 1e-11


@needs_reference
def test_against_r():
    cases = saved(REFERENCE, "from_r.json")
    frame = public_table("quantreg", "engel")
    found = reference(frame.income, frame.foodexp, loss="quantile")
    close(found.objective, cases["median"]["expect"]["objective"], 1e-11)


@pytest.mark.parametrize("options", [*LOSSES, {"lasso": "auto"}])
def test_a_gpu_gives_the_answer_of_the_cpu(gpu, options):
    x, y, w = noisy(4500)
    found = solve(torch.tensor(x, device="cuda"), y[:, 0], sample_weight=w, **options)
    close(found.weight, solve(x, y[:, 0], sample_weight=w, **options).weight, 1e-8)
