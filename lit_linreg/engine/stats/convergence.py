"""Whether training has reached the analytic solution.

The excess is the trained weights' objective less the minimum, for each target. The gap is the
largest excess as a fraction of the objective of the best constant. A fit has converged if two
conditions hold: its gap is small, and its excess is small beside the noise in the data. The second
matters when the terms explain nearly everything, because a tiny gap can then still hide weights
that are many standard errors off.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lit_linreg.engine.linalg.rows import EPSILON
from lit_linreg.engine.solvers.losses import SquaredLoss
from lit_linreg.engine.solvers.problem import STANDARD_ERRORS, Fit, Problem, ReferenceSolution
from lit_linreg.errors import Note, counted

# The largest gap of a converged fit: for least squares and ridge, and for a lasso.
CONVERGED_GAP = SquaredLoss.converged_gap
LASSO_CONVERGED_GAP = 1e-9
# If the data has almost no noise, each prediction may be off by this many rounding errors.
ROUNDINGS = 100
# A robust loss is allowed this many times that rounding error, because its scale is not solved to
# full precision either.
ROBUST_ROUNDINGS = 10
# A quantile's excess may be this fraction of the least pinball loss, which can be far below the
# loss of the best constant.
QUANTILE_SHARE = 1e-4


class HistoryEntry(NamedTuple):
    """Where SGD stood at one moment: its gap, and the first target's first weight and its bias."""

    gap: float
    weight: float
    bias: float


@dataclass(frozen=True)
class Training:
    """The outcome of training by SGD or by a user's optimizer, as the final report needs it.

    Attributes:
        fit: The trained weights, in the data's units.
        epochs: The number of epochs that were trained.
        lr: The learning rate of the last epoch.
        history: An entry for the starting weights, and one for each epoch.
        advice: A function that returns a sentence on why training fell short. If one rank calls it,
            every rank must.
        epsilon: The machine epsilon of the type that the weights were trained in.
        own: The name of the user's own loss, optimizer or module, if training used one.
    """

    fit: Fit
    epochs: int
    lr: float
    history: list[HistoryEntry]
    advice: Callable[[], str]
    epsilon: float = EPSILON
    own: str | None = None


@dataclass(frozen=True)
class Verdict:
    """How close training came to the analytic solution. The defaults are for a run without SGD.

    `Results` describes the first three fields. The notes say if training has not converged, or if
    it used a loss or an optimizer of the user's own.
    """

    gap: float | None = None
    coefficient_gap: float | None = None
    converged: bool | None = None
    notes: tuple[Note, ...] = ()


def judge_convergence(
    problem: Problem,
    analytic: ReferenceSolution,
    training: Training,
    excess: Tensor,
    same_rows: bool = True,
) -> Verdict:
    """Decide whether training has converged, and explain it if not. Every rank must call this.

    `excess` (k,) is the objective of the trained weights less that of the analytic solution.
    `same_rows` says whether they were trained on its rows. If not, they never count as converged.
    """
    minimum = analytic.objective
    noise = minimum if analytic.scale is None else analytic.scale
    if problem.loss.is_quadratic:
        allowed = allowed_excess(problem, analytic.fit, minimum, training.epsilon)
    else:
        allowed = allowed_robust_excess(problem, analytic.fit, minimum, noise)
    gap = analytic.gap(excess)
    has_small_gap = gap <= converged_gap(problem)
    converged = same_rows and has_small_gap and bool((excess <= allowed).all())

    notes = []
    if training.own is not None:
        message = (
            f"{training.own} was used as written, and the result is compared with "
            f"{problem.loss.description}."
        )
        notes.append(Note("own_training", message))
    if not same_rows:
        message = (
            "SGD does not count as converged, because it was trained on different values from "
            f"those that the analytic solution used. After {counted(training.epochs, 'epoch')}, "
            f"the gap between the two is {gap:.1e}."
        )
        notes.append(Note("not_converged", message))
    elif not converged:
        if has_small_gap:
            squared_distances = (excess * problem.moments.rows / noise)[excess > allowed]
            distance = _describe_distance(float(squared_distances.max().sqrt()))
            shortfall = f"its gap is only {gap:.1e}, but {distance}"
        else:
            shortfall = f"its gap to the analytic solution is {gap:.1e}"
        message = (
            f"SGD has not converged after {counted(training.epochs, 'epoch')}: {shortfall}. "
            f"{training.advice()}"
        )
        notes.append(Note("not_converged", message))
    return Verdict(
        gap=gap,
        coefficient_gap=problem.coefficient_gap(training.fit, analytic.fit),
        converged=converged,
        notes=tuple(notes),
    )


def _describe_distance(standard_errors: float) -> str:
    if standard_errors > 1e6 or math.isnan(standard_errors):
        return "these rows have almost no noise, so the weights must match even more closely"
    rounded = float(f"{standard_errors:.2g}")
    return f"its weights are up to {rounded:,g} standard errors from the analytic ones"


def converged_gap(problem: Problem) -> float:
    """Return the largest gap to the analytic solution that a converged fit may have."""
    return LASSO_CONVERGED_GAP if problem.lasso.any() else problem.loss.converged_gap


def allowed_excess(problem: Problem, fit: Fit, least: Tensor, epsilon: float = EPSILON) -> Tensor:
    """Return how far (k,) a converged fit's objective may be above its minimum, `least` (k,).

    An excess of least / rows moves no combination of the weights by more than one classical
    standard error, and the allowance is what moves them by a hundredth of one. Data without noise
    would be allowed nothing, so the rounding error of `fit` at precision `epsilon` sets a floor.
    """
    moments = problem.moments
    target_mean_square = moments.y_variance + moments.y_mean.square()
    floor = _prediction_rounding(problem, fit, target_mean_square, epsilon).square()
    return floor.maximum(STANDARD_ERRORS**2 * least / moments.rows)


def allowed_robust_excess(problem: Problem, fit: Fit, least: Tensor, scale: Tensor) -> Tensor:
    """Return how far (k,) a converged Huber or quantile fit's loss may be above `least` (k,).

    Huber's allowance is a hundredth of a standard error, with `scale` (k,) as the size of the
    noise, because outliers do not inflate it. A quantile's is a small fraction of `least`. The
    rounding error of `fit` sets a floor under both.
    """
    floor = ROBUST_ROUNDINGS * robust_rounding(problem, fit)
    if problem.loss.has_scale:
        return floor.maximum(STANDARD_ERRORS**2 * scale / problem.moments.rows)
    return floor.maximum(QUANTILE_SHARE * least)


def robust_rounding(problem: Problem, fit: Fit) -> Tensor:
    """Return the error (k,) that rounding can explain in the predictions of a robust fit.

    It is based on the size of the predictions, because outliers may dominate that of the target.
    """
    return _prediction_rounding(problem, fit, fit(problem.centre).square(), EPSILON)


def _prediction_rounding(problem: Problem, fit: Fit, mean_square: Tensor, epsilon: float) -> Tensor:
    """Return the error (k,) that rounding at precision `epsilon` can explain in a prediction.

    A prediction adds each term times its weight to a value whose mean square is `mean_square` (k,).
    """
    moments = problem.moments
    term_sizes = moments.x_spread.hypot(moments.x_mean - problem.centre)  # (p,)
    squares = (fit.weight * term_sizes).square().sum(1) + mean_square
    # A target that is all zeros has no size of its own, so it is given a size of 1.
    is_all_zeros = (moments.y_variance == 0) & (moments.y_mean == 0)
    return ROUNDINGS * epsilon * squares.where(~is_all_zeros, 1).sqrt()
