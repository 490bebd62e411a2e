"""The analytic solution alone, for arrays. It needs no Trainer and does not import Lightning."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.data.matrices import Matrices
from lit_linreg.errors import Note, warn_of
from lit_linreg.linalg.arrays import Values
from lit_linreg.linalg.moments import UnusableRowsError, measure_moments
from lit_linreg.report.spelling import python_errors, python_notes
from lit_linreg.solvers.least_squares import least_squares
from lit_linreg.solvers.problem import Problem, Ridge, build_problem, check_ridge
from lit_linreg.stats.notes import problem_notes


@dataclass(frozen=True)
class Solution:
    """Float64 tensors on the CPU, shaped as in `nn.Linear`."""

    weight: Tensor  # (targets, features)
    bias: Tensor  # (targets,); zeros without a bias
    ridge: Tensor  # (targets,) the alphas used
    aliased: list[int]  # constant or collinear features, whose weight is 0
    notes: list[Note]


@torch.no_grad()
def solve(
    x: Values,
    y: Values,
    *,
    sample_weight: Values | None = None,
    bias: bool = True,
    ridge: Ridge = 0.0,
    standardize_penalty: bool = False,
) -> Solution:
    """Least squares of `y` (rows, or rows x targets) on `x` (rows x features), in float64.

    Takes NumPy arrays or tensors of any real type, works on the device of `x`, and never copies
    it. The options are those of `LinearRegression`. Aliased features are listed in the result;
    whatever else makes the answer doubtful is also raised as a `FitWarning`.
    """
    data = Matrices.of(x, y, sample_weight)
    with python_errors():
        problem = problem_of(data, bias, ridge, standardize_penalty)
    analytic = least_squares(problem, data.rows())
    notes = python_notes(problem_notes(problem, analytic, data.schema))
    warn_of(notes, stacklevel=3)
    aliased = (~problem.kept).nonzero().flatten().tolist()
    return Solution(analytic.fit.weight, analytic.fit.bias, problem.ridge, aliased, notes)


def problem_of(data: Matrices, bias: bool, ridge: Ridge, standardize_penalty: bool) -> Problem:
    check_ridge(ridge)
    try:
        return build_problem(measure_moments(data.rows()), bias, ridge, standardize_penalty)
    except UnusableRowsError:
        raise data.first_bad_value() from None
