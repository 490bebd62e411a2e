from fractions import Fraction
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from lit_linreg import InputError, fit
from lit_linreg.engine.terms import bases
from lit_linreg.engine.terms.bases import Quadrature, Quantiles, knot_probabilities
from tests.support import close

RANDOM = np.random.default_rng(0)
SAMPLES = {
    "normal": RANDOM.normal(size=5001),
    "sorted and skewed": np.sort(RANDOM.lognormal(0, 2, 5000)),
    "far from zero": 1.7e9 + RANDOM.uniform(size=5000),
    "ties": RANDOM.integers(-5, 9, 5000) * -1.0,
    "half zeros": np.maximum(RANDOM.normal(size=5000), 0),
    "every size": RANDOM.normal(size=5000) * 10.0 ** RANDOM.integers(-100, 100, 5000),
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("bins", [64, 2**17])
def test_quantiles_are_exact_in_any_memory(name, bins, monkeypatch):
    monkeypatch.setattr(bases, "MAX_BINS", bins)
    found = Quantiles(knot_probabilities(7))
    passes = 0
    done = False
    while not done:
        for piece in np.array_split(SAMPLES[name], 37):
            found.update(piece)
        done = found.end_pass()
        passes += 1
    close(found.values, np.quantile(SAMPLES[name], knot_probabilities(7)), 1e-13)
    assert passes <= (1 if bins > 5001 else 8)


def exact_recurrence(values, degree):
    """Return the centres and scales by Stieltjes' procedure, computed exactly in fractions."""
    x = np.array([Fraction(value) for value in values])
    older = 0 * x
    newer = 0 * x + 1
    centres = []
    squares = [Fraction(1)]
    for _ in range(degree + 1):
        squares.append((newer * newer).sum())
        centres.append((x * newer * newer).sum() / squares[-1])
        following = (x - centres[-1]) * newer - squares[-1] / squares[-2] * older
        older = newer
        newer = following
    scales = [float(b / a) ** 0.5 for a, b in pairwise(squares)]
    return np.array(centres[:-1], dtype=float), scales


@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "every size"])
def test_streamed_polynomials_are_those_of_exact_arithmetic(name):
    values = SAMPLES[name][::50]
    rule = Quadrature(degree=6)
    for piece in np.array_split(values, 23):
        rule.update(piece)
    for found, exact in zip(rule.recurrence(), exact_recurrence(values, 6), strict=True):
        close(found, exact, 1e-12, 1e-12)


def test_too_few_different_values_are_counted():
    rule = Quadrature(degree=3)
    for _ in range(5):
        rule.update(np.array([0.1, 0.7, 0.1, 1e6]))
    assert rule.distinct == 3


X = RANDOM.uniform(1, 3, 60)
Y = np.sin(3 * X) + RANDOM.normal(0, 0.1, 60)


def fitted_values(x, formula):
    frame = pd.DataFrame({"x": x, "y": Y})
    return fit(frame, formula).predict(frame).predicted_y


@pytest.mark.parametrize("unit", [1e-300, 1e-170, 1e-160, 1e149])
def test_a_polynomial_is_the_same_in_any_unit(unit):
    cubic = np.polynomial.Polynomial.fit(X, Y, deg=3)
    close(fitted_values(X * unit, "y ~ poly(x, 3)"), cubic(X), 0, 1e-12)


@pytest.mark.parametrize("small", [1e-20, 1e-170])
def test_values_that_vanish_beside_the_largest_count_as_one(small):
    with pytest.raises(InputError, match="Lower the degree"):
        fitted_values(np.append(X[1:] * small, 1), "y ~ poly(x, 3)")


@pytest.mark.parametrize("unit", [1e-170, 1e-105, 1e110])
def test_a_spline_beyond_float64_is_refused_with_a_remedy_that_works(unit):
    with pytest.raises(InputError, match=r"ns\(x,4\) has knots .* brings them near 1"):
        fitted_values(X * unit, "y ~ ns(x, 4)")
    rescaled = fitted_values(X * unit, f"y ~ ns(x * {1 / unit}, 4)")
    close(rescaled, fitted_values(X, "y ~ ns(x, 4)"), 0, 1e-12)


@pytest.mark.parametrize("unit", [1e-100, 4e99])
def test_a_spline_keeps_its_digits_up_to_the_limits(unit):
    close(fitted_values(X * unit, "y ~ ns(x, 4)"), fitted_values(X, "y ~ ns(x, 4)"), 0, 1e-12)
