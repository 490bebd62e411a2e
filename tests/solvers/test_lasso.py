"""The lasso and the elastic net, against scikit-learn at a tight tolerance."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import ElasticNet, Lasso

from lit_linreg import FitWarning, InputError, solve
from lit_linreg.api.solve import problem_of
from lit_linreg.engine.linalg.folds import FoldMoments
from lit_linreg.engine.linalg.moments import measure_moments
from lit_linreg.engine.solvers import active_set
from lit_linreg.engine.solvers.build import build_problem
from lit_linreg.engine.solvers.lasso import duality_gap
from lit_linreg.engine.solvers.objective import Objective
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.solvers.solve import solve_reference
from lit_linreg.engine.store.matrices import Matrices
from tests.support import close, public_table

TIGHT = {"tol": 1e-14, "max_iter": 100_000}


def sparse(rows=80, width=12, seed=0):
    random = np.random.default_rng(seed)
    x = (random.normal(1, 1, (rows, width)) + random.normal(size=(rows, 1))) * random.uniform(
        0.3, 4, width
    )
    y = x[:, :4] @ random.normal(size=(4, 2)) + random.normal(size=(rows, 2))
    return x, y, random.uniform(0.2, 3, rows)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("share", [1, 0.4])
@pytest.mark.parametrize("shape", [(80, 12), (25, 60), (20_000, 12)])
def test_the_elastic_net_is_scikit_learns(shape, share, bias):
    x, y, w = sparse(*shape)
    theirs = ElasticNet(0.2, l1_ratio=share, fit_intercept=bias, **TIGHT).fit(x, y, w)
    alphas = {"lasso": 0.2 * share, "ridge": w.sum() * 0.2 * (1 - share)}
    ours = solve(x, y, sample_weight=w, bias=bias, standardize_penalty=False, **alphas)
    close(ours.weight, theirs.coef_, 1e-8)  # so the zeros are exact
    close(ours.bias, theirs.intercept_, 1e-8)
    assert (ours.weight == 0).any()
    assert ours.duality_gap.max() < 1e-12


def test_by_default_only_the_units_change():
    x, y, _ = sparse()
    x = x.round(3) * 1000
    theirs = Lasso(0.2, **TIGHT).fit(x / x.std(0), y).coef_ / x.std(0)
    x[:, 0] += 1e9
    x[:, 1] *= 1e-7
    theirs[:, 1] *= 1e7
    close(solve(x, 1e6 * y, lasso=0.2e6).weight, 1e6 * theirs, 1e-7)


def test_an_unstandardised_time_stamp_is_certified_and_hides_nothing():
    x, y, _ = sparse(300)
    stamps = 1.7e15 + np.random.default_rng(1).uniform(0, 3e13, len(x))
    options = {"lasso": "auto", "standardize_penalty": False}
    found = solve(np.column_stack([x, stamps]), y, **options)
    without = solve(x, y, **options)
    assert found.duality_gap.max() < 1e-12
    close(found.weight[:, :-1], without.weight, 0, 0.03)


def test_the_first_of_two_twins_takes_the_weight():
    x, y, _ = sparse()
    wider = np.column_stack([x, 5 - 2 * x[:, 0], np.full(len(x), 0.1)])
    close(
        solve(wider, y, lasso=0.1).weight, np.pad(solve(x, y, lasso=0.1).weight, [(0, 0), (0, 2)])
    )
    cheaper = solve(wider, y, lasso=0.01, standardize_penalty=False).weight
    assert (cheaper[:, 0] == 0).all()


@pytest.mark.parametrize("seed", range(30))
def test_any_design_is_certified(seed):
    random = np.random.default_rng(seed)
    rows, width = random.integers(3, 90, 2)
    x = random.standard_t(2, (rows, width)) + random.choice([0, 30]) * random.normal(size=(rows, 1))
    x = np.column_stack([x, np.eye(6)[random.integers(0, 6, rows)], x[:, 0] + x[:, 1]])
    y = x @ random.normal(size=x.shape[1]) + random.choice([0, 1]) * random.normal(size=rows)
    options = {"bias": seed % 3 > 0, "standardize_penalty": seed % 2 > 0}
    found = solve(x, y, lasso=y.std() * 10 ** random.uniform(-5, 0), **options)
    assert found.duality_gap <= 1e-12


@pytest.mark.parametrize("share", [1e-2, 1e-3, 1e-5])
def test_spectra_which_are_nearly_collinear(share):
    frame = public_table("modeldata", "meats")
    assert solve(frame.iloc[:, :100], frame.fat, lasso=share * frame.fat.std()).duality_gap < 1e-9


def test_the_gap_bounds_the_excess_of_any_weights():
    x, y, w = sparse()
    data = Matrices.of(x, y, w)
    problem = problem_of(data, Objective(lasso=0.3, ridge=2.0))
    best = solve_reference(problem, data.rows())
    for size in (1, 1e-2, 1e-4):
        weight = best.fit.weight + size * torch.cos(torch.arange(24.0)).reshape(2, 12)
        fit = Fit.about(problem.centre, problem.y_centre, weight)
        spread = np.sqrt(np.cov(x.T, aweights=w, ddof=0).diagonal())
        scaled = weight.numpy() * spread
        direct = np.average((y - fit(torch.tensor(x)).numpy()) ** 2, 0, w)
        direct += 2 * (scaled**2).sum(1) / w.sum() + 0.6 * abs(scaled).sum(1)
        close(problem.objective(fit), direct)
        close(problem.excess(fit, best.fit), direct - best.objective.numpy(), 1e-7)
        assert (duality_gap(problem, weight) >= problem.excess(fit, best.fit)).all()


def test_a_solver_that_stops_short_says_so(monkeypatch):
    monkeypatch.setattr(active_set, "MAX_STEPS", 1)
    x, y, _ = sparse()
    with pytest.warns(FitWarning, match="not proven"):
        solve(x, y, lasso=0.01)


@pytest.mark.parametrize("forward", [False, True])
@pytest.mark.parametrize("bias", [True, False])
def test_the_search_is_a_plain_loop_over_the_folds(bias, forward):
    x, y, w = sparse(120, 8)
    part = np.arange(120) // 30

    def moments(rows):
        return measure_moments(Matrices.of(x[rows], y[rows, 0], w[rows]).rows())

    folds = FoldMoments([moments(part == each) for each in range(4)], forward)
    problem = build_problem(moments(part >= 0), Objective(bias, lasso="auto"), folds=lambda: folds)

    def score(alpha):
        errors = []
        weights = []
        for held in range(int(forward), 4):
            train = part < held if forward else part != held
            test = part == held
            scaled = x / np.sqrt(np.cov(x[train].T, aweights=w[train], ddof=0).diagonal())
            model = Lasso(alpha, fit_intercept=bias, **TIGHT).fit(
                scaled[train], y[train, 0], w[train]
            )
            errors += [*(model.predict(scaled[test]) - y[test, 0])]
            weights += [*w[test]]
        return np.average(np.square(errors), weights=weights)

    path = problem.path
    close(path.scores[::12], [score(alpha) for alpha in path.alphas[::12].tolist()], 1e-7)
    assert problem.lasso == path.alphas[path.scores.argmin()]


def test_auto_finds_a_few_columns_among_many():
    random = np.random.default_rng(0)
    x = random.normal(size=(100, 300))
    found = solve(x, x[:, :5] @ [3, -2, 2, 1.5, -1] + random.normal(size=100), lasso="auto")
    close(found.weight[0, :5], [3, -2, 2, 1.5, -1], 0, 0.45)
    assert found.weight.count_nonzero() < 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lasso": -1}, "lasso"),
        ({"lasso": 1, "ridge": "auto"}, "must be a number"),
        ({"lasso": 1, "loss": "huber"}, "works only with"),
        ({"quantile": 0.9}, "only with"),
        ({"loss": "quantile", "quantile": 1}, "between 0 and 1"),
        ({"loss": "mae"}, "mse, huber or quantile"),
    ],
)
def test_what_is_not_built_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        solve([1, 2, 3], [2, 4, 7], **options)
