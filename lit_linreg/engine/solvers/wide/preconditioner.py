"""Choosing the preconditioner of conjugate gradients: the kernel, or else the whitener.

For few dense rows, the kernel XX' gives the inverse of the Hessian itself, but for rounding. With
it one step reaches the minimum, and a second one is iterative refinement. The gradient and the
certificate still come from the rows. Any other problem gets the approximate `Whitener`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lit_linreg.engine.linalg.kernel import Kernel, gather_columns
from lit_linreg.engine.solvers.wide.problem import WideProblem
from lit_linreg.engine.solvers.wide.whitener import Whiteners

# With more rows, forming the kernel takes longer than the passes that it saves.
MAX_KERNEL_ROWS = 5000
# Every rank holds a copy of all the rows, which takes 1 GB at this size.
MAX_KERNEL_ENTRIES = 2**27


@dataclass(frozen=True)
class WidePreconditioner:
    """What conjugate gradients use in place of the inverse of the Hessian H.

    Attributes:
        method: The name of the solver that results.
        apply: A function from a gradient (k, p) to gradient @ H^-1, exactly or roughly.
    """

    method: str
    apply: Callable[[Tensor], Tensor]


class WidePreconditioners:
    """Makes the best preconditioner of one set of rows for any strength of ridge, on their device.

    It may read the rows, so every rank must make it and call it alike.
    """

    def __init__(self, problem: WideProblem) -> None:
        self._problem = problem
        self._kernel = _kernel_of(problem) if _suits_kernel(problem) else None

    def at(self, alpha: float) -> WidePreconditioner:
        """Return the preconditioner for a ridge of this strength."""
        ridge = None if self._kernel is None else self._kernel.with_ridge(alpha)
        if ridge is None:
            whitener = self._whiteners.at(alpha)
            return WidePreconditioner(method="conjugate_gradients", apply=whitener.precondition)
        scale = self._problem.moments.total_weight**0.5 * _term_scale(self._problem)
        return WidePreconditioner(
            method="kernel", apply=lambda gradient: ridge.solve(gradient * scale).mul_(scale)
        )

    @cached_property
    def _whiteners(self) -> Whiteners:
        return Whiteners(self._problem)


def _suits_kernel(problem: WideProblem) -> bool:
    moments = problem.moments
    most_rows = min(MAX_KERNEL_ROWS, MAX_KERNEL_ENTRIES // problem.rows.terms)
    return not moments.is_sparse and moments.rows <= most_rows


def _kernel_of(problem: WideProblem) -> Kernel:
    """Return the kernel of the weighted and centred rows of all ranks, in one pass."""
    rows = problem.rows
    blocks = [block if block.weight is None else block.take(block.weight > 0) for block in rows]
    columns, weight = gather_columns(blocks, rows)
    x = columns[:, : rows.terms].sub_(problem.centre.to(rows.ranks.device))
    return Kernel(x.mul_(_term_scale(problem)).mul_(weight.sqrt()[:, None]))


def _term_scale(problem: WideProblem) -> Tensor:
    """Return the factors (p,) that give every term the same penalty, or 0 for a constant term."""
    scale = torch.where(problem.mean_square > 0, 1 / problem.penalty, 0)
    return scale.to(problem.rows.ranks.device)
