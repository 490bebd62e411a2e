"""How close training came to the analytic solution."""

from collections.abc import Callable
from dataclasses import dataclass

from lit_linreg.errors import Note, counted
from lit_linreg.solvers.problem import Fit, Problem

CONVERGED_GAP = 1e-10


@dataclass(frozen=True)
class Training:
    """What an optimizer has made of a problem."""

    fit: Fit
    epochs: int
    lr: float
    history: list[list[float]]  # gap, first weight and bias: at the start, then by epoch
    advice: Callable[[], str]  # why it fell short. Every rank must ask for it


@dataclass(frozen=True)
class Verdict:
    """The defaults stand for a run without training."""

    gap: float | None = None
    coefficient_gap: float | None = None
    converged: bool | None = None
    notes: tuple[Note, ...] = ()


def judge(problem: Problem, best: Fit, training: Training) -> Verdict:
    gap = problem.gap(training.fit, best)
    coefficient_gap = problem.coefficient_gap(training.fit, best)
    if gap <= CONVERGED_GAP:
        return Verdict(gap, coefficient_gap, converged=True)
    message = (
        f"SGD has not converged after {counted(training.epochs, 'epoch')}: its gap to the "
        f"analytic solution is {gap:.1e}. {training.advice()}"
    )
    return Verdict(gap, coefficient_gap, converged=False, notes=(Note("not_converged", message),))
