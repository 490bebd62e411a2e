"""`solve`: the analytic solution for arrays, without a Trainer.

This module imports neither Lightning nor pandas, so that it starts quickly.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lit_linreg.engine.linalg.column_moments import ColumnMoments, measure_columns
from lit_linreg.engine.linalg.conversion import Values
from lit_linreg.engine.linalg.folds import DEFAULT_FOLDS, FoldMoments
from lit_linreg.engine.linalg.moments import UnusableRowsError, check_no_underflow, measure_moments
from lit_linreg.engine.solvers.build import build_problem, build_wide_problem
from lit_linreg.engine.solvers.losses import LossName
from lit_linreg.engine.solvers.objective import Objective, Standardize, Strength
from lit_linreg.engine.solvers.problem import Problem, ReferenceSolution
from lit_linreg.engine.solvers.solve import solve_reference
from lit_linreg.engine.stats.notes import problem_notes
from lit_linreg.engine.store.class_arrays import holds_classes
from lit_linreg.engine.store.matrices import Matrices
from lit_linreg.engine.terms.classes import ClassValue
from lit_linreg.engine.terms.schema import check_size, check_weight_count
from lit_linreg.errors import Note, python_errors, python_notes, warn_of


@dataclass(frozen=True)
class Solution:
    """The result of `solve`. Its tensors are float64 and on the CPU.

    Attributes:
        weight: (targets, features) The weights, shaped as in `nn.Linear`.
        bias: (targets,) The intercepts, which are zero with `bias=False`.
        ridge: (targets,) The ridge alpha that was used, or 0 without that penalty.
        aliased: The indices of the constant or collinear features, whose weight is 0.
        notes: Warnings and remarks, each with a code for programs and a message for people.
        lasso: (targets,) The lasso alpha that was used, or None without that penalty.
        duality_gap: (targets,) For a lasso, a robust loss or a wide fit, a proven bound on how far
            the objective is above its minimum, as a fraction of the best constant's objective.
        scale: (targets,) The fitted scale of Huber's loss, or None under the other losses.
        classes: If `y` holds classes, the class of each target, and otherwise None. A row's
            predicted class is the one with the highest entry in `x @ weight.T + bias`.
    """

    weight: Tensor
    bias: Tensor
    ridge: Tensor
    aliased: list[int]
    notes: list[Note]
    lasso: Tensor | None = None
    duality_gap: Tensor | None = None
    scale: Tensor | None = None
    classes: list[ClassValue] | None = None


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
    classes: bool = False,
) -> Solution:
    """Regress `y` (rows, or rows x targets) on `x` (rows x features), in float64.

    Both may be NumPy arrays, SciPy sparse matrices or tensors of any real type. The rows are summed
    on the device of `x`. A large dense `x` is never copied, and a sparse one is never made dense as
    a whole. The options are those of `LinearRegression`. Constant and collinear features are listed
    in the result's `aliased`. Anything else that makes the answer doubtful issues a `FitWarning`.

    A `y` of words holds classes, and so does any `y` with `classes=True`. Each class then has a
    target, which is 1 in its rows and 0 in the others.
    """
    with python_errors():
        has_classes = holds_classes(y, classes)
        objective = Objective(
            bias=bias,
            ridge=ridge,
            lasso=lasso,
            standardize_penalty=standardize_penalty,
            loss=loss,
            quantile=quantile,
            has_classes=has_classes,
        )
        data = Matrices.of(x, y, sample_weight, has_classes=has_classes)
        class_notes: list[Note] = []
        if has_classes:
            data, class_notes = data.with_classes_of(data.used_rows)
        solved = solve_arrays(data, objective)
    notes = [*class_notes, *solved.notes]
    warn_of(notes, stacklevel=3)
    return Solution(
        weight=solved.analytic.fit.weight,
        bias=solved.analytic.fit.bias,
        ridge=solved.problem.ridge,
        aliased=(~solved.problem.kept).nonzero().flatten().tolist(),
        notes=notes,
        lasso=solved.problem.lasso if lasso else None,
        duality_gap=solved.analytic.duality_gap,
        scale=solved.analytic.scale,
        classes=None if data.schema.classes is None else list(data.schema.classes.values),
    )


@dataclass(frozen=True)
class SolvedArrays:
    """The result of `solve_arrays`: the problem, its analytic solution, and notes about them.

    The notes name options as Python's keyword arguments, and not as command-line flags.
    """

    problem: Problem
    analytic: ReferenceSolution
    notes: list[Note]


def solve_arrays(data: Matrices, objective: Objective) -> SolvedArrays:
    """Minimise the objective on all rows of `data`. Both `solve` and `LitRegressor` call this."""
    problem = problem_of(data, objective)
    analytic = solve_reference(problem, data.rows(), counts_digits=False)
    notes = python_notes(problem_notes(problem, analytic, data.schema))
    return SolvedArrays(problem=problem, analytic=analytic, notes=notes)


def problem_of(data: Matrices, objective: Objective) -> Problem:
    """Return the problem of minimising the objective on all rows of `data`.

    An `auto` lasso is chosen by cross-validation on interleaved folds. An `auto` ridge is chosen by
    generalised cross-validation or, if the data is wide, on a random fifth of the rows. A value
    that is not finite raises an `InputError` that names it.
    """
    schema = data.schema
    check_size({"x": schema.width}, objective.allows_wide)
    check_weight_count(schema)
    rows = data.rows().held() if schema.is_wide else data.rows()
    try:
        moments = measure_columns(rows) if schema.is_wide else measure_moments(rows)
    except UnusableRowsError:
        raise data.first_bad_value() from None
    check_no_underflow(moments, rows, terms=schema.terms, targets=schema.targets)
    if isinstance(moments, ColumnMoments):
        return build_wide_problem(moments, objective, rows)
    folds = partial(FoldMoments.interleaved, rows, DEFAULT_FOLDS)
    return build_problem(moments, objective, folds=folds)
