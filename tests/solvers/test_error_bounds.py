"""The reported `digits` never overstate the accuracy, as rational arithmetic measures it."""

import math
from fractions import Fraction

import numpy as np
import pytest

from lit_linreg.engine.linalg import moments
from lit_linreg.engine.solvers.build import build_problem
from lit_linreg.engine.solvers.least_squares import least_squares
from lit_linreg.engine.solvers.objective import Objective
from lit_linreg.engine.store.matrices import Matrices


def exact(x, y, weight, bias, ridge):
    """Return the bias, if any, and the weights, by exact elimination on the normal equations."""
    table = np.column_stack([np.ones((len(x), int(bias))), x, y])
    rows = np.vectorize(Fraction, otypes=[object])(table)
    system = (rows[:, :-1].T * [Fraction(each) for each in weight]) @ rows
    for place in range(int(bias), len(system)):
        system[place, place] += Fraction(ridge)
    for place in range(len(system)):
        pivot = system[place] / system[place, place]
        system -= np.outer(system[:, place], pivot)
        system[place] = pivot
    return system[:, -1]


def solved(x, y, weight=None, **options):
    rows = Matrices.of(x, y, weight).rows()
    return least_squares(build_problem(moments.measure_moments(rows), Objective(**options)), rows)


def correct_digits(found, wanted):
    values = [*found.fit.bias.tolist(), *found.fit.weight[0].tolist()][-len(wanted) :]
    errors = [abs(Fraction(value) / right - 1) for value, right in zip(values, wanted, strict=True)]
    return -math.log10(max(*errors, 1e-17))


def claimed_and_correct(seed, repeats):
    """Return the claimed and the correct digits on a random, awkward table of repeated rows."""
    random = np.random.default_rng(seed)
    width = random.integers(1, 5)
    bias = random.random() < 0.8
    x = random.standard_t(random.choice([1, 3, 50]), (24, width))
    x[:, -1] = x[:, 0] + 10.0 ** -random.choice([0, 0, 1, 2, 5]) * x[:, -1]
    x[:, 0] = x[:, 0] > np.median(x[:, 0]) if random.random() < 0.2 else x[:, 0]
    x = (x + random.choice([0, 0, 10, 1e4], width)) * 10.0 ** random.uniform(-4, 8, width)
    y = x @ random.normal(size=width) + 3 + random.choice([0, 1, 1e4]) * random.normal(size=24)
    weight = random.uniform(0.1, 9, 24) if random.random() < 0.3 else np.ones(24)
    ridge = random.choice([0, 0, 1e-3, 50])
    order = np.arange(24 * repeats)
    order = order % 24 if random.random() < 0.5 else order // repeats
    found = solved(x[order], y[order], weight[order], bias=bias, ridge=ridge * repeats)
    return found.digits, correct_digits(found, exact(x, y, weight, bias, ridge))


@pytest.mark.parametrize("repeats", [1, 5000])
def test_digits_never_overstate_and_are_of_use(repeats):
    claimed, correct = np.array([claimed_and_correct(seed, repeats) for seed in range(40)]).T
    assert (claimed <= correct.clip(min=0)).all()
    assert np.median(claimed) > 6


@pytest.mark.parametrize("scale", [1e7, 1e11, 1e13])
def test_a_dominant_term_is_refined(scale):
    random = np.random.default_rng(0)
    x = random.normal(size=(30, 3)) * [scale, 1, 1]
    y = x @ [1, 2, 3] + random.normal(size=30)
    found = solved(np.tile(x, (3000, 1)), np.tile(y, 3000))
    assert found.method == "cholesky+refinement"
    assert correct_digits(found, exact(x, y, np.ones(30), True, 0)) > 13
    assert found.digits < 16 - math.log10(scale)


def test_a_weight_of_zero_costs_no_digits():
    x = np.random.default_rng(0).normal(size=(50, 3))
    assert solved(x, x @ [0.1, 0, 0.3]).digits > 14
