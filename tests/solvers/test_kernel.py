"""Ridge with fewer rows than terms takes the kernel form, and gives what other methods give."""

from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import Ridge

from lit_linreg import FitWarning, InputError, fit, solve
from lit_linreg.api.solve import problem_of
from lit_linreg.engine.linalg import moments
from lit_linreg.engine.solvers.objective import Objective
from lit_linreg.engine.solvers.solve import solve_reference
from lit_linreg.engine.solvers.wide import preconditioner
from lit_linreg.engine.store.matrices import Matrices
from tests.solvers.test_error_bounds import correct_digits, exact
from tests.support import close, finish, saved, start

ROWS = 40
NARROW = 120
WIDE = 5200
SAMPLE_WEIGHT = 0.3 + np.arange(ROWS) % 4


@pytest.fixture
def nothing_is_small(monkeypatch):
    """Give the small data of these tests the methods of large data."""
    monkeypatch.setattr(moments, "SMALL_ENTRIES", 0)


def activations(terms, rows=ROWS):
    """Return correlated terms, one of them constant, and two targets that differ in their noise."""
    random = np.random.default_rng(0)
    x = 3 * random.normal(size=(rows, 5)) @ random.normal(size=(5, terms))
    x += 2 + random.normal(size=x.shape)
    x[:, 7] = 0.1
    return x, x[:, :2] + random.normal(size=(rows, 2)) * [0.1, 5]


def solved(x, y, sample_weight=None, **options):
    data = Matrices.of(x, y, sample_weight)
    problem = problem_of(data, Objective(**options))
    return problem, solve_reference(problem, data.rows())


OPTIONS = {
    "plain": {},
    "weights": {"sample_weight": SAMPLE_WEIGHT},
    "no bias": {"bias": False},
    "standardised": {"standardize_penalty": True, "sample_weight": SAMPLE_WEIGHT},
}


@pytest.mark.parametrize("ridge", [1e-4, 30.0, "auto"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("repeats_a_row", [False, True])
def test_it_reports_all_that_qr_reports(monkeypatch, ridge, options, repeats_a_row):
    x, y = activations(NARROW)
    if repeats_a_row:  # The kernel is then singular.
        x[1] = x[0]
    qr_problem, by_qr = solved(x, y, ridge=ridge, **options)
    monkeypatch.setattr(moments, "SMALL_ENTRIES", 0)
    problem, found = solved(x, y, ridge=ridge, **options)

    assert (by_qr.method, found.method) == ("qr", "kernel")
    assert problem.ridge.equal(qr_problem.ridge)
    close(found.fit.weight, by_qr.fit.weight, rtol=0, atol=1e-8)
    close(found.fit.bias, by_qr.fit.bias, rtol=0, atol=1e-7)
    close(found.condition_number, by_qr.condition_number, rtol=1e-5)
    close(found.digits, by_qr.digits, rtol=0, atol=0.01)
    if ridge == "auto":
        assert problem.path.alphas.equal(qr_problem.path.alphas)
        close(problem.path.scores, qr_problem.path.scores, rtol=1e-7)
        close(problem.path.weights, qr_problem.path.weights, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("unit", "method"), [(1, "kernel"), (1e5, "kernel"), (1e9, "qr")])
def test_a_huge_column_costs_no_digits(nothing_is_small, unit, method):
    random = np.random.default_rng(0)
    x = random.normal(size=(8, 14))
    y = random.normal(size=8)
    x[:, 0] *= unit
    _, found = solved(x, y, ridge=0.5)
    assert found.method == method
    correct = correct_digits(found, exact(x, y, np.ones(8), bias=True, ridge=Fraction(1, 2)))
    assert correct > max(12.5, found.digits)


def test_solve_still_warns_of_few_digits_with_the_condition_number(nothing_is_small):
    x, y = activations(NARROW)
    x[:, 0] += 1e11
    with pytest.warns(FitWarning, match=r"about 5 digits .*condition number \d\.\de\+0"):
        solve(x, y, ridge=1.0)


@pytest.mark.parametrize("options", [{}, {"lasso": 0.1}], ids=["no penalty", "lasso"])
@pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")
def test_other_objectives_get_the_same_answer_from_few_rows(monkeypatch, options):
    x, y = activations(NARROW)
    by_qr = solve(x, y, **options)
    monkeypatch.setattr(moments, "SMALL_ENTRIES", 0)
    found = solve(x, y, **options)
    assert found.aliased == by_qr.aliased
    close(found.weight, by_qr.weight, rtol=0, atol=1e-10)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e200])
def test_a_bad_value_among_few_rows_is_named(nothing_is_small, value):
    x, y = activations(NARROW)
    x[3, 5] = value
    with pytest.raises(InputError, match="5"):
        solve(x, y, ridge=1.0)


@pytest.mark.parametrize("terms", [NARROW, WIDE])
@pytest.mark.parametrize("bias", [True, False])
def test_both_solvers_agree_with_scikit_learn(nothing_is_small, terms, bias):
    x, y = activations(terms)
    wanted = Ridge(300.0, fit_intercept=bias, solver="svd").fit(x, y, SAMPLE_WEIGHT)
    options = {"ridge": 300.0, "bias": bias, "sample_weight": SAMPLE_WEIGHT}
    results = fit(x, y, solver="sgd", **options).results
    assert results.analytic.method == "kernel"
    assert results.converged
    close(results.analytic.weight, wanted.coef_, rtol=0, atol=1e-11)
    close(results.analytic.bias, wanted.intercept_, rtol=0, atol=1e-9)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_wide_rows_are_certified_in_a_few_passes_at_the_same_alpha(monkeypatch, options):
    x, y = activations(WIDE)
    problem, found = solved(x, y, ridge="auto", **options)
    monkeypatch.setattr(preconditioner, "MAX_KERNEL_ROWS", 0)
    iterated_problem, iterated = solved(x, y, ridge="auto", **options)

    assert (found.method, iterated.method) == ("kernel", "conjugate_gradients")
    assert problem.ridge.equal(iterated_problem.ridge)
    assert found.passes <= 4
    assert found.duality_gap.max() <= 1e-13
    close(found.fit.weight, iterated.fit.weight, rtol=0, atol=1e-7)


def test_wide_rows_with_a_timestamp_or_sparse_ones_are_iterated_on():
    x, y = activations(WIDE)
    assert solved(scipy.sparse.csr_array(x), y, ridge=30.0)[1].method == "conjugate_gradients"
    x[:, 0] = 1.7e9 + 1e7 * x[:, 0]
    _, found = solved(x, y, ridge=30.0)
    assert found.method == "conjugate_gradients"
    assert found.duality_gap.max() <= 1e-13


@pytest.mark.parametrize("terms", [NARROW, WIDE])
def test_it_runs_on_a_gpu(nothing_is_small, gpu, terms):
    x, y = activations(terms)
    results = fit(x, y, ridge=30.0, accelerator="cuda").results
    assert results.analytic.method == "kernel"
    close(results.analytic.weight, Ridge(30.0, solver="svd").fit(x, y).coef_, rtol=0, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("terms", [2000, WIDE])
def test_one_and_three_ranks_agree(lit, terms):
    x, y = activations(terms, rows=160)
    np.save("x.npy", x)
    np.save("y.npy", y)
    line = (
        "fit --data.path x.npy --data.target y.npy --model.ridge auto --model.solver analytic "
        "--trainer.accelerator cpu"
    )
    process = start(f"{line} --run_dir three --trainer.devices 3")
    lit(f"{line} --run_dir one")
    finish(process)
    one = saved("one")
    three = saved("three")
    assert one["analytic"]["method"] == three["analytic"]["method"] == "kernel"
    assert one["ridge"] == three["ridge"]
    close(three["analytic"]["weight"], one["analytic"]["weight"], rtol=0, atol=1e-11)
