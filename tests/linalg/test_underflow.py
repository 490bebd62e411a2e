"""Columns whose squares underflow are refused on every route, and are never taken for constants."""

import numpy as np
import pandas as pd
import pytest

from lit_linreg import InputError, fit, solve
from lit_linreg.sklearn import LitRegressor
from tests.support import close

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=200)
Y = 2 * X + X**2 + RANDOM.normal(size=200)
FRAME = pd.DataFrame({"x": X, "y": Y, "g": np.arange(200) % 5})


@pytest.mark.parametrize("column", ["x", "y"])
@pytest.mark.parametrize("unit", [1e-155, 1e-170, 1e-300])
def test_a_tiny_term_or_target_is_refused(column, unit):
    tiny = FRAME.assign(**{column: FRAME[column] * unit})
    message = f"The values of {column}0? are too small"
    for formula, options in [("y ~ x", {"solver": "sgd"}), ("y ~ x | g", {"folds": 0})]:
        with pytest.raises(InputError, match=message):
            fit(tiny, formula, **options)
    for route in (solve, LitRegressor().fit):
        with pytest.raises(InputError, match=message):
            route(tiny[["x"]].to_numpy(), tiny.y.to_numpy())


def test_many_tiny_values_that_cancel_are_refused():
    signs = np.tile([1.0, -1.0], 2**17)
    with pytest.raises(InputError, match="too small"):
        solve(signs[:, None] * 2.0**-600, signs)


def test_tiny_sample_weights_count():
    with pytest.raises(InputError, match="or any sample weights"):
        solve(X * 1e-20, Y, sample_weight=np.full(200, 1e-300))


def test_the_powers_that_underflow_are_named():
    with pytest.raises(InputError, match=r"of poly\(x,3,raw\)\[2\], poly\(x,3,raw\)\[3\] are"):
        fit(FRAME.assign(x=X * 1e-105), "y ~ poly(x, 3, raw=TRUE)")


def test_small_columns_and_zeros_are_fitted():
    solution = solve(np.column_stack([X * 1e-145, np.zeros(200)]), Y * 1e-145)
    close(solution.weight[0], [np.polyfit(X, Y, 1)[0], 0])
    assert solution.aliased == [1]
