"""From the moments and an objective to a problem: which terms take part, and each alpha."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from lit_linreg.engine.linalg.folds import Folds
from lit_linreg.engine.linalg.moments import Moments, measure_moments
from lit_linreg.engine.linalg.rows import Rows
from lit_linreg.engine.solvers.lasso import search_lasso
from lit_linreg.engine.solvers.objective import Objective
from lit_linreg.engine.solvers.problem import Problem, independent
from lit_linreg.engine.solvers.ridge import search_ridge
from lit_linreg.errors import InputError

TWINS = 1e-12  # two terms whose correlation is this close to 1 or -1 are one term


def build_problem(
    moments: Moments,
    objective: Objective,
    val: Rows | None = None,
    folds: Callable[[], Folds] | None = None,
    prefer_folds: bool = False,
) -> Problem:
    """An `auto` alpha is chosen by `folds` if they are preferred, and else on `val`.

    With neither, ridge goes by generalised cross-validation, and the lasso by the `folds`.
    """
    problem = _with_fixed_alphas(moments, objective)
    if objective.lasso:
        problem = replace(problem, kept=_lasso_terms(problem))
    elif not objective.ridge:
        problem = replace(problem, kept=independent(moments, problem.factor, problem.bias))
    if objective.ridge == "auto" and prefer_folds and folds is not None:
        found = folds()
        judges = [
            (_with_fixed_alphas(training, objective), found.parts[held])
            for training, (_, held) in zip(found.training, found.splits(), strict=True)
        ]
        ridge, path = search_ridge(problem, folds=judges)
        return replace(problem, ridge=ridge, path=path)
    if objective.ridge == "auto":
        ridge, path = search_ridge(problem, None if val is None else measure_moments(val))
        return replace(problem, ridge=ridge, path=path)
    if objective.lasso == "auto":
        if val is not None and not (prefer_folds and folds):
            judge: Moments | Folds = measure_moments(val)
        elif folds is None or len((judge := folds()).parts) < 2:
            raise InputError("--model.lasso auto cannot make folds of 1 sample. Give a number.")
        lasso, path = search_lasso(problem, judge, objective.standardized)
        return replace(problem, lasso=lasso, path=path)
    return problem


def rebuild_problem(problem: Problem, moments: Moments) -> Problem:
    """The same objective and alphas on other rows, which have their own means and scales."""
    objective = Objective(
        bias=problem.bias,
        ridge=float(problem.ridge.max()),
        lasso=float(problem.lasso.max()),
        standardize_penalty=problem.standardized,
    )
    return replace(
        build_problem(moments, objective),
        ridge=problem.ridge,
        lasso=problem.lasso,
        loss=problem.loss,
    )


posed_again = rebuild_problem  # SHIM: use rebuild_problem


def _with_fixed_alphas(moments: Moments, objective: Objective) -> Problem:
    """With every term kept, and 0 for an alpha that is yet to be chosen."""
    factor, projected, spread = moments.factor, moments.projected, moments.x_spread
    centre, y_centre = moments.x_mean, moments.y_mean
    if not objective.bias:  # X'X = centred X'X + sum(weight) * mean mean'
        root = moments.total_weight**0.5
        factor = torch.cat([root * centre[None], factor])
        projected = torch.cat([root * y_centre[None], projected])
        centre, y_centre = torch.zeros_like(centre), torch.zeros_like(y_centre)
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
        penalty=torch.where((spread > 0) & objective.standardized, spread, 1),
        loss=objective.make_loss(),
        standardized=objective.standardized,
    )


def _lasso_terms(problem: Problem) -> Tensor:
    """All but constants and twins, such as the two levels of a label.

    A lasso puts all the weight on the twin that costs less. At equal costs any split would do,
    and the first takes it all. A ridge beside the lasso settles the split, so both then stay.
    """
    size = problem.gram.diagonal().sqrt()
    if problem.ridge.any():
        return size > 0
    first, second = (problem.gram.abs() > (1 - TWINS) * size.outer(size)).triu(1).nonzero().T
    cost = problem.penalty / size
    kept = size > 0
    kept[torch.where(cost[second] < (1 - 1e-9) * cost[first], first, second)] = False
    return kept
