"""Which method least squares chooses, and how many passes over the rows it takes."""

import numpy as np
import pytest

from lit_linreg.engine.linalg.moments import measure_moments
from lit_linreg.engine.linalg.rows import Rows
from lit_linreg.engine.solvers.build import build_problem
from lit_linreg.engine.solvers.least_squares import least_squares
from lit_linreg.engine.solvers.objective import Objective
from lit_linreg.engine.store.matrices import Matrices
from tests.support import close


@pytest.mark.parametrize(
    ("rows", "apart", "noise", "method", "most_passes"),
    [
        (80_000, 1.0, 1, "cholesky", 1),
        (80_000, 1.0, 0, "cholesky+refinement", 2),
        (80_000, 2.0**-7, 0, "cholesky+refinement", 3),
        (80_000, 2.0**-20, 0, "qr+refinement", 6),
        (100, 1.0, 0, "qr+refinement", 4),
    ],
)
def test_the_method_follows_size_and_conditioning(rows, apart, noise, method, most_passes):
    x = np.random.default_rng(0).integers(-999, 999, (rows, 3)).astype(float)
    x[:, 2] = x[:, 1] + apart * x[:, 2]
    x[1::2] = x[::2]  # so that the noise cancels exactly
    y = x @ [1, 2, 3] + 4 + noise * (-1) ** np.arange(rows)
    data = Matrices.of(x, y, None).rows()
    passes = []
    counted = Rows(lambda: passes.append(1) or data.read(), 3, 1)
    found = least_squares(build_problem(measure_moments(counted), Objective()), counted)
    assert found.method == method
    assert len(passes) <= most_passes
    close(found.fit.weight, [[1, 2, 3]], 1e-13)
