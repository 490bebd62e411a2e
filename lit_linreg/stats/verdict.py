"""How close training came to the analytic solution, and whether that is close enough."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lit_linreg.errors import Note, counted
from lit_linreg.linalg.rows import EPSILON
from lit_linreg.solvers.problem import Fit, Problem

CONVERGED_GAP = 1e-10
STANDARD_ERRORS = 0.01  # how far from the analytic weights a converged fit may be
ROUNDINGS = 100  # or, where that is less, this many rounding errors in each prediction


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


def allowed_excess(problem: Problem, fit: Fit, least: Tensor, epsilon: float = EPSILON) -> Tensor:
    """By how much each target's objective may exceed its `least` value, (k,).

    An excess of least / rows moves no combination of the weights by more than one classical
    standard error. Without noise that is nothing, and rounding sets the floor.
    """
    moments = problem.moments
    term_sizes = moments.x_spread.hypot(moments.x_mean - problem.centre)  # (p,)
    contributions = (fit.weight * term_sizes).square().sum(1)
    target = moments.y_variance + moments.y_mean.square()
    floor = (ROUNDINGS * epsilon) ** 2 * (contributions + target)
    floor = floor.where(target > 0, (ROUNDINGS * epsilon) ** 2)  # a target of zeros has no unit
    return floor.maximum(STANDARD_ERRORS**2 * least / moments.rows)


def judge(problem: Problem, best: Fit, training: Training) -> Verdict:
    excess = problem.excess(training.fit, best)
    least = problem.objective(best)
    too_far = excess > allowed_excess(problem, best, least, training.epsilon)
    gap = problem.gap(training.fit, best)
    converged = gap <= CONVERGED_GAP and not too_far.any()
    notes = []
    if training.own is not None:
        message = f"{training.own} was used as written, and is being compared with least squares."
        notes.append(Note("own_training", message))
    if not converged:
        shortfall = f"its gap to the analytic solution is {gap:.1e}"
        if gap <= CONVERGED_GAP:
            errors = float((excess * problem.moments.rows / least)[too_far].max().sqrt())
            shortfall = f"its gap is only {gap:.1e}, but {_distance(errors)}"
        message = (
            f"SGD has not converged after {counted(training.epochs, 'epoch')}: {shortfall}. "
            f"{training.advice()}"
        )
        notes.append(Note("not_converged", message))
    return Verdict(gap, problem.coefficient_gap(training.fit, best), converged, tuple(notes))


def _distance(standard_errors: float) -> str:
    if standard_errors > 1e6 or math.isnan(standard_errors):
        return "these rows have next to no noise, and settle the weights more closely than that"
    rounded = float(f"{standard_errors:.2g}")
    return f"its weights are up to {rounded:,g} standard errors from the analytic ones"
