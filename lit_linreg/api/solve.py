"""The analytic solution alone, for arrays. It needs no Trainer and does not import Lightning."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lit_linreg.engine.linalg.arrays import Values
from lit_linreg.engine.linalg.folds import DEFAULT_FOLDS, Folds
from lit_linreg.engine.linalg.moments import UnusableRowsError, measure_moments
from lit_linreg.engine.solvers.build import build_problem
from lit_linreg.engine.solvers.objective import LossName, Objective, Standardize, Strength
from lit_linreg.engine.solvers.problem import Problem
from lit_linreg.engine.solvers.solve import solve_reference
from lit_linreg.engine.stats.notes import problem_notes
from lit_linreg.engine.store.matrices import Matrices
from lit_linreg.errors import Note, python_errors, python_notes, warn_of


@dataclass(frozen=True)
class Solution:
    """Float64 tensors on the CPU, shaped as in `nn.Linear`."""

    weight: Tensor  # (targets, features)
    bias: Tensor  # (targets,); zeros without a bias
    ridge: Tensor  # (targets,) the alphas used
    aliased: list[int]  # constant or collinear features, whose weight is 0
    notes: list[Note]
    lasso: Tensor | None = None  # (targets,) the alphas used, if there is a lasso
    duality_gap: Tensor | None = None  # (targets,) where there is no closed form
    scale: Tensor | None = None  # (targets,) Huber's


@torch.no_grad()
def solve(
    x: Values,
    y: Values,
    *,
    sample_weight: Values | None = None,
    bias: bool = True,
    ridge: Strength = 0.0,
    standardize_penalty: Standardize = "auto",
    lasso: Strength = 0.0,
    loss: LossName = "mse",
    quantile: float = 0.5,
) -> Solution:
    """Regress `y` (rows, or rows x targets) on `x` (rows x features), in float64.

    Takes NumPy arrays or tensors of any real type, works on the device of `x`, and never copies a
    large one. The options are those of `LinearRegression`. Aliased features are listed in the
    result; whatever else makes the answer doubtful is also raised as a `FitWarning`.
    """
    with python_errors():
        objective = Objective(bias, ridge, lasso, standardize_penalty, loss, quantile)
        data = Matrices.of(x, y, sample_weight)
        problem = problem_of(data, objective)
    analytic = solve_reference(problem, data.rows())
    notes = python_notes(problem_notes(problem, analytic, data.schema))
    warn_of(notes, stacklevel=3)
    return Solution(
        weight=analytic.fit.weight,
        bias=analytic.fit.bias,
        ridge=problem.ridge,
        aliased=(~problem.kept).nonzero().flatten().tolist(),
        notes=notes,
        lasso=problem.lasso if lasso else None,
        duality_gap=analytic.duality_gap,
        scale=analytic.scale,
    )


def problem_of(data: Matrices, objective: Objective) -> Problem:
    try:
        moments = measure_moments(data.rows())
    except UnusableRowsError:
        raise data.first_bad_value() from None
    folds = partial(Folds.interleaved, data.rows(), DEFAULT_FOLDS)
    return build_problem(moments, objective, folds=folds)
