"""`solve`: the analytic solution for arrays, without a Trainer.

This module imports neither Lightning nor pandas, so that it starts quickly.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lit_linreg.engine.linalg.column_moments import ColumnMoments, measure_columns
from lit_linreg.engine.linalg.conversion import Values
from lit_linreg.engine.linalg.folds import DEFAULT_FOLDS, FoldMoments
from lit_linreg.engine.linalg.moments import (
    UnusableRowsError,
    check_no_underflow,
    is_small,
    measure_moments,
)
from lit_linreg.engine.linalg.offload import offloading
from lit_linreg.engine.linalg.sparse import entries_of, is_sparse
from lit_linreg.engine.linalg.threads import one_torch_thread
from lit_linreg.engine.solvers.build import build_problem, build_wide_problem
from lit_linreg.engine.solvers.losses import LossName
from lit_linreg.engine.solvers.objective import Objective, Standardize, Strength
from lit_linreg.engine.solvers.problem import Problem, ReferenceSolution
from lit_linreg.engine.solvers.solve import solve_reference
from lit_linreg.engine.solvers.wide.conjugate_gradients import solve_wide
from lit_linreg.engine.solvers.wide.problem import WideProblem
from lit_linreg.engine.stats.notes import problem_notes
from lit_linreg.engine.store.class_arrays import holds_classes
from lit_linreg.engine.store.matrices import Matrices
from lit_linreg.engine.terms.classes import ClassValue
from lit_linreg.engine.terms.schema import check_size, check_weight_count
from lit_linreg.errors import Note, python_errors, python_notes, warn_of

# A thousand passes over one sparse entry take about as long as this many of the rows x terms^2
# multiplications that the moments need.
COST_OF_AN_ENTRY = 100_000
VERY_SPARSE_GAP = 1e-23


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
        duality_gap: (targets,) If the solver iterates, as for a lasso, a proven bound on how far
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
        objective = Objective(
            bias=bias,
            ridge=ridge,
            lasso=lasso,
            standardize_penalty=standardize_penalty,
            loss=loss,
            quantile=quantile,
        )
        has_classes = holds_classes(y, classes)
        data = Matrices.of(
            x, y, sample_weight, has_classes=has_classes, allows_wide=objective.allows_wide
        )
        class_notes: list[Note] = []
        if has_classes:
            data, class_notes = data.with_classes_of(data.used_rows)
        solved = _solve_very_sparse(data, objective)
        if solved is None:
            solved = solve_arrays(data, objective, only_weights=True)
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


def solve_arrays(data: Matrices, objective: Objective, only_weights: bool = False) -> SolvedArrays:
    """Minimise the objective on all rows of `data`. Both `solve` and `LitRegressor` call this.

    With `only_weights`, no standard errors will follow, so the problem's factor may have fewer
    digits wherever iterative refinement restores those of the weights.
    """
    is_ordinary = objective.loss == "mse" and not objective.penalised and data.weight is None
    rows = data.rows()
    is_quick = only_weights and is_ordinary and is_small(len(data.x), rows.terms + rows.targets)
    with offloading(rows.ranks), one_torch_thread() if is_quick else nullcontext():
        problem = problem_of(data, objective, will_refine=is_quick)
        analytic = solve_reference(problem, rows, counts_digits=False)
        notes = python_notes(problem_notes(problem, analytic, data.schema))
    return SolvedArrays(problem=problem, analytic=analytic, notes=notes)


def _solve_very_sparse(data: Matrices, objective: Objective) -> SolvedArrays | None:
    """Solve ridge on very sparse rows as if they were wide, which is far quicker.

    The result is None if that does not apply, or cannot prove the weights to ten digits. A
    `Solution` has nothing else that needs the moments.
    """
    has_given_ridge = objective.allows_wide and objective.ridge != "auto"
    if data.schema.is_wide or not has_given_ridge or not isinstance(data.x, Tensor):
        return None
    rows, terms = data.x.shape
    if not is_sparse(data.x) or COST_OF_AN_ENTRY * entries_of(data.x) > rows * terms**2:
        return None
    problem = problem_of(data, objective, as_wide=True)
    assert isinstance(problem, WideProblem)
    analytic = solve_wide(problem, aimed_gap=VERY_SPARSE_GAP)
    assert analytic.duality_gap is not None
    # The excess is at least the ridge's curvature times the squared error of the weights.
    squared_error = analytic.duality_gap * analytic.baseline / problem.term_curvature.min().cpu()
    if not (squared_error.sqrt() <= 1e-10 * analytic.fit.weight.norm(dim=1)).all():
        return None
    notes = python_notes(problem_notes(problem, analytic, data.schema))
    return SolvedArrays(problem=problem, analytic=analytic, notes=notes)


def problem_of(
    data: Matrices, objective: Objective, as_wide: bool = False, will_refine: bool = False
) -> Problem:
    """Return the problem of minimising the objective on all rows of `data`.

    An `auto` lasso is chosen by cross-validation on interleaved folds. An `auto` ridge is chosen by
    generalised cross-validation or, if the data is wide, on a random fifth of the rows. A value
    that is not finite raises an `InputError` that names it. With `as_wide`, the problem is a
    `WideProblem` however few terms it has. `will_refine` is as for `measure_moments`.
    """
    schema = data.schema
    check_size({"x": schema.width}, objective.allows_wide)
    check_weight_count(schema)
    is_wide = schema.is_wide or as_wide
    rows = data.rows(keep_sparse=True).held() if is_wide else data.rows()
    try:
        moments = (
            measure_columns(rows) if is_wide else measure_moments(rows, will_refine=will_refine)
        )
    except UnusableRowsError:
        raise data.first_bad_value() from None
    check_no_underflow(moments, rows, terms=schema.terms, targets=schema.targets)
    if isinstance(moments, ColumnMoments):
        return build_wide_problem(moments, objective, rows)
    folds = partial(FoldMoments.interleaved, rows, DEFAULT_FOLDS)
    return build_problem(moments, objective, folds=folds, has_classes=schema.classes is not None)
