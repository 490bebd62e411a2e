"""A masked or sparse input is held to the same rules as a plain one."""

import numpy as np
import pytest

from lit_linreg import InputError
from lit_linreg.engine.linalg.conversion import as_matrix


@pytest.mark.parametrize("dtype", [complex, str, "datetime64[D]"])
def test_a_masked_array_must_hold_real_numbers(dtype):
    with pytest.raises(InputError, match="x must hold dense real numbers"):
        as_matrix(np.ma.array(np.arange(3).astype(dtype), mask=[0, 1, 0]), "x")


@pytest.mark.parametrize("values", [[1, 2, 3], np.array([1, "hidden", 3.0], dtype=object)])
def test_a_masked_entry_is_missing(values):
    matrix = as_matrix(np.ma.array(values, mask=[0, 1, 0]), "x")
    np.testing.assert_array_equal(matrix, [[1], [np.nan], [3]])
