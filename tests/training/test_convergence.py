"""To have converged is to have the right coefficients, as judged by exact arithmetic."""

import warnings
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_linreg import AnalyticSolution, Arrays, FitWarning, LinearRegression, Synthetic
from lit_linreg.engine.stats.convergence import ROUNDINGS
from tests.support import close, fitted, notes, trainer

EPSILON = np.finfo(float).eps


def exact(values):
    return np.vectorize(Fraction, otypes=[object])(np.asarray(values, dtype=float))


def excess_and_least(x, y, fit):
    """Of the MSE, in fractions: the minimum comes from the normal equations, by elimination."""
    table = exact(np.column_stack([np.ones(len(x)), x, y]))
    products = table.T @ table
    for pivot in range(len(products) - 1):
        products = products - np.outer(products[:, pivot], products[pivot]) / products[pivot, pivot]
    centred = table[:, 1:-1] - exact(fit.centre)
    errors = centred @ exact(fit.weight[0]) + exact(fit.value_at_centre)[0] - table[:, -1]
    return float((errors @ errors - products[-1, -1]) / len(x)), float(products[-1, -1] / len(x))


def is_right(x, y, model):
    fit = model.current_fit()
    excess, least = excess_and_least(x, y, fit)
    squares = ((x.std(0) * fit.weight[0].numpy()) ** 2).sum() + (y**2).mean()
    return excess <= 1.01 * max(1e-4 * least / len(x), (ROUNDINGS * EPSILON) ** 2 * squares)


def hard(name):
    random = np.random.default_rng(0)
    x = random.normal(size=(2000, 3))
    noise = random.normal(size=2000)
    match name:
        case "a dominant term":
            x[:, 0] *= 1e7
        case "a more dominant term":
            x[:, 0] *= 1e11
        case "a huge row":
            x[7, 0] = 999_999_999
        case "heavy tails":
            x = random.standard_cauchy(x.shape) ** 3
        case "no noise":
            noise *= 0
        case "no noise, and an offset":
            x = x + 1e6
            noise = 0 * noise
        case "no noise, and correlated":
            x = x[:, :1] + 1e-5 * x
            noise = 0 * noise
    return x, x @ [1, 2, 3] + noise


@pytest.mark.parametrize(
    "name",
    [
        *("a dominant term", "a more dominant term", "a huge row", "heavy tails"),
        *("no noise", "no noise, and an offset", "no noise, and correlated"),
    ],
)
def test_sgd_arrives_with_no_flags(name):
    x, y = hard(name)
    model = fitted(Arrays(x, y, test_fraction=0, batch_size=125))
    assert model.results.converged
    assert model.results.sgd.epochs < 60
    assert is_right(x, y, model)


def test_the_lessons_line_is_found_to_rounding():
    results = fitted(Synthetic()).results
    assert results.converged
    close([results.sgd.weight[0, 0], results.sgd.bias[0]], [2, 1], 1e-12)


@pytest.mark.parametrize("judged", [True, False])
def test_a_small_gap_is_not_enough(judged):
    x, y = hard("a dominant term")
    model = LinearRegression(tolerance=5e-6)
    callbacks = [AnalyticSolution()][: int(judged)]
    with pytest.warns(FitWarning, match="stopped when it met --model.tolerance 5e-06"):
        trainer(*callbacks).fit(model, Arrays(x, y, test_fraction=0))
    if judged:
        excess, least = excess_and_least(x, y, model.current_fit())
        distance = f"{(excess / least * len(x)) ** 0.5:.2g}"
        assert model.results.gap < 1e-10
        assert f"{float(distance):,g} standard errors" in notes(model.results)["not_converged"]


def test_each_target_must_arrive():
    x, y = hard("a dominant term")
    model = fitted(Arrays(x, np.column_stack([x[:, 1] ** 3, y]), test_fraction=0, batch_size=125))
    analytic = model.results.analytic
    assert (abs(model.results.sgd.weight - analytic.weight) < 0.01 * analytic.weight_se).all()


@pytest.mark.slow
@given(
    scales=st.lists(st.integers(-9, 12), min_size=1, max_size=3),
    offset=st.sampled_from([0, 1e3, 1e8]),
    target_offset=st.sampled_from([0, 1e6, 1e13]),
    tails=st.sampled_from([0.5, 1, 30]),
    noise=st.sampled_from([0, 1e-9, 1, 1e3]),
    epochs=st.sampled_from([12, 100]),
    seed=st.integers(0, 99),
)
def test_the_weights_are_right_or_the_run_warns(
    scales, offset, target_offset, tails, noise, epochs, seed
):
    random = np.random.default_rng(seed)
    x = (random.standard_t(tails, (150, len(scales))) + offset) * 10.0 ** np.array(scales)
    y = x.sum(1) + target_offset + noise * random.standard_t(tails, 150)
    model = LinearRegression()
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer(AnalyticSolution(), max_epochs=epochs).fit(model, Arrays(x, y, test_fraction=0))
    warned = any("not converged" in str(each.message) for each in caught)
    assert warned != model.results.converged
    assert warned or is_right(x, y, model)
