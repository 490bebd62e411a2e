"""`solve` on small, easy data skips QR, and still gives the digits of exact arithmetic."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from lit_linreg import solve
from lit_linreg.api.solve import solve_arrays
from lit_linreg.engine.solvers.objective import Objective
from lit_linreg.engine.store.matrices import Matrices
from tests.support import close

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(600, 4))
NOISE = RANDOM.normal(size=(600, 2))
SLOPES = np.array([[1, -2, 0, 3], [0, 0, 1e-3, 1]]).T
EASY = {
    "plain": X,
    "units": X * [1e-100, 1, 1e7, 1e100],
    "offsets": X + np.array([2000, -500, 0, 1]),
    "dummies": (X > 1).astype(float),
    "outlier": np.vstack([X[1:], [1e6, 0, 0, 0]]),
    "correlated": X[:, :1] + 0.2 * X,
    "strongly correlated": X[:, :1] + 0.01 * X,
}


def exact_solution(design, y):
    """Return the coefficients (k, columns), by Gauss-Jordan elimination on fractions."""
    columns = np.vectorize(Fraction)(np.column_stack([design, y]))
    width = design.shape[1]
    system = columns[:, :width].T @ columns
    for pivot in range(width):
        row = system[pivot] / system[pivot, pivot]
        system -= np.outer(system[:, pivot], row)
        system[pivot] = row
    return system[:, width:].T.astype(float)


def method_of(x, y, sample_weight=None, **options):
    data = Matrices.of(x, y, sample_weight)
    return solve_arrays(data, Objective(**options), only_weights=True).analytic.method


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", EASY)
def test_every_coefficient_is_correctly_rounded(name, bias):
    x = EASY[name]
    y = (x - x.mean(0)) / x.std(0) @ SLOPES + 7 + NOISE
    assert method_of(x, y, bias=bias) == "cholesky+refinement"
    found = solve(x, y, bias=bias)
    exact = exact_solution(np.column_stack([np.ones(len(x)), x]) if bias else x, y)
    np.testing.assert_array_equal(found.weight, exact[:, -4:])
    np.testing.assert_array_equal(found.bias, exact[:, 0] * bias)


def test_what_only_qr_can_judge_is_left_to_it():
    y = X @ SLOPES + NOISE
    barely_varying = X + np.array([1e14, 0, 0, 0])
    assert method_of(barely_varying, y) == "qr+refinement"
    assert method_of(X, X @ SLOPES) == "qr+refinement"
    assert method_of(X[:, :1] + 1e-6 * X, y) == "qr+refinement"
    assert method_of(X, y, sample_weight=abs(NOISE[:, 0])) == "qr+refinement"
    assert method_of(X, y, ridge=1.0) == "qr"


def test_rows_on_a_gpu_give_the_same_digits(gpu):
    y = X @ SLOPES + NOISE
    exact = exact_solution(np.column_stack([np.ones(len(X)), X]), y)
    close(solve(torch.from_numpy(X).cuda(), y).weight, exact[:, 1:], 1e-15)


def test_the_thread_count_is_left_as_it_was():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        solve(X, NOISE)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
