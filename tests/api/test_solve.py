"""`solve`, against exact arithmetic and scikit-learn."""

import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch.profiler import ProfilerActivity, profile

from lit_linreg import FitWarning, InputError, solve
from tests.support import close


@pytest.fixture(autouse=True)
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def exact(x, y):
    """Return the least-squares [bias, weights], computed in rational arithmetic."""
    rows = [[Fraction(1), *map(Fraction, row)] for row in np.column_stack([x, y])]
    size = len(rows[0]) - 1
    system = [[sum(r[i] * r[j] for r in rows) for j in range(size + 1)] for i in range(size)]
    for i in range(size):
        pivot = system[i] = [value / system[i][i] for value in system[i]]
        for j in set(range(size)) - {i}:
            system[j] = [a - system[j][i] * b for a, b in zip(system[j], pivot, strict=True)]
    return [float(row[-1]) for row in system]


def answer(solution):
    return np.r_[solution.bias[0], solution.weight[0]]


def planted(rows=50, width=4, seed=0):
    random = np.random.default_rng(seed)
    x = random.integers(-99, 99, (rows, width)).astype(float)
    weight = np.arange(1.0, width + 1)
    return x, x @ weight + 7, weight


def test_the_line():
    found = solve(range(11), [2 * x + 1 for x in range(11)])
    assert (found.weight.tolist(), found.bias.tolist()) == ([[2.0]], [1.0])


@pytest.mark.parametrize("noise", [0, 1e3, 1e7])
@pytest.mark.parametrize("degree", [2, 5, 7])
def test_polynomials_keep_every_digit(degree, noise):
    x = np.arange(21.0)[:, None] ** np.arange(1, degree + 1)
    y = 1 + x.sum(1) + noise * np.random.default_rng(0).normal(size=21).round(2)
    close(answer(solve(x, y)), exact(x, y), 3e-15)


def test_a_large_ill_conditioned_problem_keeps_every_digit():
    x = np.tile(np.arange(21)[:, None] ** np.arange(1, 6), (3000, 1)).astype(float)
    y = 1 + x.sum(1) + 1e6 * np.repeat([1, -1], len(x) // 2)  # the residuals cancel exactly
    close(answer(solve(x, y)), np.ones(6), 3e-15)


@pytest.mark.parametrize("rows", [60, 120_000])
def test_units_and_offsets_cost_nothing(rows):
    x, y, weight = planted(rows)
    scale = 2.0 ** np.array([-60, 0, 40, 0])
    shift = np.array([0, 2.0**26, 0, 0])
    close(solve(x * scale + shift, y).weight[0], weight / scale, 1e-12)


@pytest.mark.parametrize("rows", [40, 60_000])
@pytest.mark.parametrize("seed", range(4))
def test_the_later_of_collinear_columns_loses(rows, seed):
    x, y, weight = planted(rows, seed=seed)
    wider = np.column_stack([x, 0.1 * x[:, 1], np.full(rows, 0.1), x[:, 0] / 3 - x[:, 2] + 5])
    found = solve(wider, y)
    assert found.aliased == [4, 5, 6]
    close(answer(found), [7, *weight, 0, 0, 0])
    assert [note.code for note in found.notes] == ["constant", "collinear"]


def test_a_weight_is_a_repeated_row():
    random = np.random.default_rng(1)
    x = random.normal(size=(30, 3))
    y = random.normal(size=30)
    times = random.integers(0, 4, 30)
    repeated = exact(x.repeat(times, 0), y.repeat(times))
    close(answer(solve(x, y, sample_weight=times)), repeated, 1e-14)


@pytest.mark.parametrize(
    "convert",
    [
        *(lambda a, t=t: a.astype(t) for t in ("int8", "float16", ">f4", "object")),
        *(lambda a, t=t: torch.tensor(a).to(t) for t in (torch.int32, torch.bfloat16)),
        np.asfortranarray,
        lambda a: a[::-1].copy()[::-1],
        lambda a: torch.tensor(a, requires_grad=True),
        lambda a: a.tolist(),
    ],
)
def test_any_numeric_array(convert):
    x, y, weight = planted()
    close(answer(solve(convert(x), y)), [7, *weight], 1e-14)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(80, 6), (6, 25), (30_000, 12)])
@pytest.mark.parametrize("alpha", [1e-2, 300.0])
def test_ridge_is_scikit_learns(alpha, shape, bias):
    random = np.random.default_rng(2)
    x = random.normal(2, 1, shape) * random.uniform(0.1, 9, shape[1])
    y = random.normal(size=(shape[0], 3)) + x[:, :3]
    w = random.uniform(0.1, 3, shape[0])
    theirs = Ridge(alpha, fit_intercept=bias, solver="svd").fit(x, y, sample_weight=w)
    ours = solve(x, y, sample_weight=w, bias=bias, ridge=alpha)
    close(ours.weight, theirs.coef_, 1e-8, 1e-13)
    close(ours.bias, theirs.intercept_, 1e-8)


def test_a_standardised_penalty_ignores_units():
    x, y, _ = planted()
    theirs = Ridge(5.0).fit(x / x.std(0), y).coef_ / x.std(0)
    close(solve(x * 1e6, y, ridge=5.0, standardize_penalty=True).weight[0], theirs / 1e6)


def allocated(work):
    """Return the bytes that `work` needs: NumPy's peak plus torch's largest allocation."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as seen:
        tracemalloc.start()
        work()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak + max([0, *(event.self_cpu_memory_usage for event in seen.events())])


@pytest.mark.slow
def test_x_is_not_copied():
    x, y, _ = planted(400_000, 25)
    tensor = torch.from_numpy(x)
    solve(x[:9000], y[:9000])
    assert allocated(x.copy) >= x.nbytes
    assert allocated(tensor.clone) >= x.nbytes
    assert allocated(lambda: solve(x, y)) < x.nbytes / 5
    assert allocated(lambda: solve(tensor, y)) < x.nbytes / 5


def test_doubtful_answers_warn():
    x, y, _ = planted()
    with pytest.warns(FitWarning, match="more parameters"):
        solve(x[:3], y[:3])
    with pytest.warns(FitWarning, match="Only about .* of the weights"):
        solve(np.column_stack([x, x[:, 0] + 1e-8 * np.cos(y)]), y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [[1.0], [np.nan], [3]]}, r"x\[1, 0\] is nan"),
        ({"x": np.ma.masked_equal([1, 2, 3], 2)}, r"x\[1, 0\] is nan"),
        ({"y": [1, 2, np.inf]}, r"y\[2, 0\] is inf"),
        ({"y": [1, 2]}, "x has 3 rows, but y has 2"),
        ({"x": ["a", "b", "c"]}, "real numbers"),
        ({"x": [1j, 2, 3]}, "real numbers"),
        ({"x": np.ones((3, 2, 2))}, "rows by columns"),
        ({"x": np.ones((3, 5001))}, "at most 5,000"),
        ({"sample_weight": [1, -1, 1]}, r"sample_weight\[1\] is -1"),
        ({"sample_weight": [0, 0, 0]}, "is zero"),
        ({"ridge": -1}, "ridge"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        solve(**{"x": [1, 2, 3], "y": [2, 4, 7]} | change)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "levels"), [(500_000, 5), (200_000, 20), (20_000, 200)])
@pytest.mark.parametrize("in_order", [False, True])
def test_repeated_dummies_are_aliased_in_long_tables(rows, levels, in_order):
    random = np.random.default_rng(0)
    codes = random.integers(0, levels, rows)
    y = random.normal(size=rows)
    codes = np.sort(codes) if in_order else codes
    dummies = np.eye(levels, dtype=np.int8)[codes]
    solution = solve(np.column_stack([dummies, dummies[:, ::-1]]), y)
    assert solution.aliased == list(range(levels - 1, 2 * levels))
    means = np.bincount(codes, y) / np.bincount(codes)
    close(solution.weight[0, :levels] + solution.bias, means, 0, 1e-12)
