"""How close training came to the analytic solution, and whether that is close enough."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lit_linreg.engine.linalg.rows import EPSILON
from lit_linreg.engine.solvers.problem import Fit, Problem, ReferenceSolution
from lit_linreg.errors import Note, counted

CONVERGED_GAP = 1e-10  # for least squares and ridge
STANDARD_ERRORS = 0.01  # how far from the analytic weights a converged fit may be
ROUNDINGS = 100  # or, where that is less, this many rounding errors in each prediction
ROBUST_ROUNDINGS = 10  # times as many: a robust loss's scale stops short of rounding too
QUANTILE_SHARE = 1e-4  # of the least pinball loss, which may be far below the baseline


@dataclass(frozen=True)
class Training:
    """What an optimizer has made of a problem."""

    fit: Fit
    epochs: int
    lr: float
    history: list[list[float]]  # gap, first weight and bias: at the start, then by epoch
    advice: Callable[[], str]  # why it fell short. Every rank must ask for it
    epsilon: float = EPSILON  # of the arithmetic that it was trained in
    own: str | None = None  # the user's own loss or optimizer, in words


@dataclass(frozen=True)
class Verdict:
    """The defaults stand for a run without training."""

    gap: float | None = None
    coefficient_gap: float | None = None
    converged: bool | None = None
    notes: tuple[Note, ...] = ()


def converged_gap(problem: Problem) -> float:
    """The largest gap of a fit that has converged."""
    if problem.loss.name == "quantile":
        return 1e-6
    if problem.loss.name == "huber" or problem.lasso.any():
        return 1e-9
    return CONVERGED_GAP


def allowed_excess(problem: Problem, fit: Fit, least: Tensor, epsilon: float = EPSILON) -> Tensor:
    """By how much each target's squared loss may exceed its `least` value, (k,).

    An excess of least / rows moves no combination of the weights by more than one classical
    standard error. Without noise that is nothing, and rounding sets the floor.
    """
    moments = problem.moments
    target = moments.y_variance + moments.y_mean.square()
    floor = _rounding(problem, fit, target, epsilon).square()
    return floor.maximum(STANDARD_ERRORS**2 * least / problem.moments.rows)


def allowed_robust_excess(problem: Problem, fit: Fit, least: Tensor, scale: Tensor) -> Tensor:
    """The same for the other losses. Huber's `scale` is the noise, whatever the outliers."""
    floor = ROBUST_ROUNDINGS * robust_rounding(problem, fit)
    if problem.loss.name == "huber":
        return floor.maximum(STANDARD_ERRORS**2 * scale / problem.moments.rows)
    return floor.maximum(QUANTILE_SHARE * least)


def robust_rounding(problem: Problem, fit: Fit) -> Tensor:
    """By the size of the predictions: that of the target may be all its outliers'."""
    return _rounding(problem, fit, fit(problem.centre).square(), EPSILON)


def _rounding(problem: Problem, fit: Fit, mean_square: Tensor, epsilon: float) -> Tensor:
    """The error (k,) that rounding explains, in a sum of the terms and a value of this size."""
    moments = problem.moments
    term_sizes = moments.x_spread.hypot(moments.x_mean - problem.centre)  # (p,)
    squares = (fit.weight * term_sizes).square().sum(1) + mean_square
    is_zeros = (moments.y_variance == 0) & (moments.y_mean == 0)  # which have no unit
    return ROUNDINGS * epsilon * squares.where(~is_zeros, 1).sqrt()


def objective_name(problem: Problem) -> str:
    names = {"mse": "least squares", "huber": "Huber regression", "quantile": "quantile regression"}
    return names[problem.loss.name]


def judge(
    problem: Problem, analytic: ReferenceSolution, training: Training, excess: Tensor
) -> Verdict:
    """`excess` (k,) is the objective of the trained weights less the least."""
    least = analytic.objective
    if problem.loss.name == "mse":
        allowed = allowed_excess(problem, analytic.fit, least, training.epsilon)
    else:
        scale = least if analytic.scale is None else analytic.scale
        allowed = allowed_robust_excess(problem, analytic.fit, least, scale)
    gap = float((excess / analytic.baseline).max())
    has_small_gap = gap <= converged_gap(problem)
    converged = has_small_gap and bool((excess <= allowed).all())
    notes = []
    if training.own is not None:
        name = objective_name(problem)
        message = f"{training.own} was used as written, and is being compared with {name}."
        notes.append(Note("own_training", message))
    if not converged:
        shortfall = f"its gap to the analytic solution is {gap:.1e}"
        if has_small_gap:
            noise = least if analytic.scale is None else analytic.scale
            errors = (excess * problem.moments.rows / noise)[excess > allowed].max().sqrt()
            shortfall = f"its gap is only {gap:.1e}, but {_distance(float(errors))}"
        message = (
            f"SGD has not converged after {counted(training.epochs, 'epoch')}: {shortfall}. "
            f"{training.advice()}"
        )
        notes.append(Note("not_converged", message))
    coefficient_gap = problem.coefficient_gap(training.fit, analytic.fit)
    return Verdict(gap, coefficient_gap, converged, tuple(notes))


def _distance(standard_errors: float) -> str:
    if standard_errors > 1e6 or math.isnan(standard_errors):
        return "these rows have next to no noise, and settle the weights more closely than that"
    rounded = float(f"{standard_errors:.2g}")
    return f"its weights are up to {rounded:,g} standard errors from the analytic ones"
