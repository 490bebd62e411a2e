"""Building a `Problem` from an `Objective`: which terms take part, and how strong each penalty is.

These choices are made once, here, so that SGD and the reference solver minimise the same function.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lit_linreg.engine.linalg.column_moments import ColumnMoments, measure_columns
from lit_linreg.engine.linalg.folds import FoldAssignment, FoldMoments
from lit_linreg.engine.linalg.kernel import Kernel
from lit_linreg.engine.linalg.moments import Moments, measure_moments
from lit_linreg.engine.linalg.rows import Rows
from lit_linreg.engine.solvers.lasso import search_lasso
from lit_linreg.engine.solvers.objective import Objective
from lit_linreg.engine.solvers.problem import Problem
from lit_linreg.engine.solvers.ridge_path import search_ridge
from lit_linreg.engine.solvers.wide.alpha import hold_out_last_part, search_alpha
from lit_linreg.engine.solvers.wide.problem import WideProblem
from lit_linreg.errors import InputError

# Two terms count as duplicates if their correlation is this close to 1 or -1.
DUPLICATE_TOLERANCE = 1e-12


def build_problem(
    moments: Moments,
    objective: Objective,
    val: Rows | None = None,
    folds: Callable[[], FoldMoments] | None = None,
    prefer_folds: bool = False,
    has_classes: bool = False,
) -> Problem:
    """Apply `objective` to the training rows: drop aliased terms, and choose any "auto" alpha.

    Without a penalty every aliased term is dropped. Ridge drops none, and a lasso drops only
    constants and duplicates. Every rank must call this.

    Args:
        moments: The moments of the training rows.
        objective: What to minimise.
        val: Validation rows, on which an "auto" alpha is chosen. Without them, ridge is chosen by
            generalised cross-validation and the lasso on `folds`.
        folds: A function that measures the folds. It is called only if they are needed.
        prefer_folds: Whether to choose an "auto" alpha on `folds` in every case.
        has_classes: Whether the targets are the indicators of classes. Their scores are compared
            with each other, so an "auto" ridge gives them all one alpha.
    """
    if has_classes:
        objective.check_suits_classes()
    problem = _initial_problem(moments, objective)
    if objective.lasso:
        problem = replace(problem, kept=_lasso_terms(problem))
    elif not objective.ridge:
        problem = replace(problem, kept=problem.unaliased_terms())

    preferred_folds = folds if prefer_folds else None
    if objective.ridge == "auto":
        search = partial(search_ridge, problem, one_alpha=has_classes)
        if preferred_folds is not None:
            ridge, path = search(folds=_ridge_folds(preferred_folds(), objective))
        elif val is not None:
            ridge, path = search(val=measure_moments(val))
        else:
            ridge, path = search()
        return replace(problem, ridge=ridge, path=path)
    if objective.lasso == "auto":
        held_out: Moments | FoldMoments
        if preferred_folds is None and val is not None:
            held_out = measure_moments(val)
        else:
            held_out = _lasso_folds(folds)
        lasso, path = search_lasso(problem, held_out)
        return replace(problem, lasso=lasso, path=path)
    return problem


def build_wide_problem(
    moments: ColumnMoments,
    objective: Objective,
    rows: Rows,
    val: Rows | None = None,
    parts: FoldAssignment | None = None,
) -> WideProblem:
    """Apply a ridge `objective` to wide rows, and choose any "auto" alpha. Every rank calls this.

    Args:
        moments: The moments of `rows`.
        objective: What to minimise, which `allows_wide`.
        rows: The training rows.
        val: Validation rows, on which an "auto" alpha is chosen.
        parts: A division of the training rows, on whose last part it is chosen otherwise. Without
            that either, it is chosen on a random fifth of them.
    """
    problem = WideProblem(**vars(_initial_problem(moments, objective)), rows=rows)
    if objective.ridge != "auto":
        return problem
    if val is not None:
        alpha, path = search_alpha(problem, val.held(), criterion="validation MSE")
    else:
        kept, held_out = hold_out_last_part(rows, moments.rows, parts)
        inner = build_wide_problem(measure_columns(kept), replace(objective, ridge=1.0), kept)
        alpha, path = search_alpha(inner, held_out, criterion="MSE on held-out training rows")
    return replace(problem, ridge=torch.full_like(problem.ridge, alpha), path=path)


def rebuild_problem(problem: Problem, moments: Moments) -> Problem:
    """Return a problem with the same loss and alphas on other rows, such as a fold's.

    The centre, the scaling of the penalty and the aliased terms come from the new `moments`.
    """
    objective = Objective(
        bias=problem.bias,
        ridge=float(problem.ridge.max()),
        lasso=float(problem.lasso.max()),
        standardize_penalty=problem.standardized,
    )
    rebuilt = build_problem(moments, objective)
    return replace(rebuilt, ridge=problem.ridge, lasso=problem.lasso, loss=problem.loss)


def _initial_problem(moments: Moments, objective: Objective) -> Problem:
    """Return the problem with every term kept, and with 0 for an alpha that is "auto"."""
    factor, projected = moments.factors(centred=objective.bias)
    centre = moments.x_mean
    y_centre = moments.y_mean
    if not objective.bias:
        centre = torch.zeros_like(centre)
        y_centre = torch.zeros_like(y_centre)
    spread = moments.x_spread
    penalty = torch.where((spread > 0) & objective.standardized, spread, 1)
    kernel = None
    if objective.ridge and not moments.small and 0 < len(moments.factor) < len(spread):
        kernel = Kernel(factor / penalty if objective.standardized else factor)
    return Problem(
        moments=moments,
        bias=objective.bias,
        centre=centre,
        y_centre=y_centre,
        factor=factor,
        projected=projected,
        kept=torch.ones_like(spread, dtype=torch.bool),
        ridge=torch.full_like(y_centre, 0 if objective.ridge == "auto" else objective.ridge),
        lasso=torch.full_like(y_centre, 0 if objective.lasso == "auto" else objective.lasso),
        penalty=penalty,
        loss=objective.make_loss(),
        standardized=objective.standardized,
        kernel=kernel,
    )


def _lasso_terms(problem: Problem) -> Tensor:
    """Return a mask (p,) of the terms that a lasso keeps: all but constants and duplicates.

    Duplicates are perfectly correlated terms, such as the dummies of a label with two levels. A
    lasso puts all their weight on the one that is penalised less. If they are penalised equally,
    any division is optimal, and the first takes it all. With a ridge penalty as well, the division
    is unique, so both are kept. Without a bias, a constant term is dropped only if it is zero.
    """
    size = problem.gram.diagonal().sqrt()
    kept = size > 0
    if problem.ridge.any():
        return kept
    are_duplicates = problem.gram.abs() > (1 - DUPLICATE_TOLERANCE) * size.outer(size)
    first, second = are_duplicates.triu(1).nonzero().T
    cost = problem.penalty / size
    second_is_cheaper = cost[second] < (1 - 1e-9) * cost[first]
    kept[torch.where(second_is_cheaper, first, second)] = False
    return kept


def _ridge_folds(folds: FoldMoments, objective: Objective) -> list[tuple[Problem, Moments]]:
    """Return each fold's training problem, and the moments of the rows that it is scored on."""
    return [
        (_initial_problem(training, objective), folds.moments_to_score(held_out))
        for training, (_, held_out) in zip(folds.training, folds.splits(), strict=True)
    ]


def _lasso_folds(measure: Callable[[], FoldMoments] | None) -> FoldMoments:
    folds = None if measure is None else measure()
    if folds is None or len(folds.parts) < 2:
        raise InputError(
            "--model.lasso auto cannot make folds from 1 sample. Give --model.lasso a number."
        )
    return folds
