"""Iterative refinement: the last digits of a least-squares solution."""

import torch
from torch import Tensor

from lit_linreg.linalg.compensated import Pair, add, power_of_two, product, two_sum
from lit_linreg.linalg.rows import Rows, zeros
from lit_linreg.linalg.triangular import back_solve, forward_solve
from lit_linreg.solvers.problem import Fit, Problem

MOST_STEPS = 4


def refine(problem: Problem, rows: Rows, upper: Tensor, fit: Fit, amplification: float) -> Fit:
    """Correct `fit` by R'R step = X' residual, with the right side summed to 28 digits.

    Each step is one pass. It leaves `amplification` * epsilon of the error, so a step that is
    this much smaller than every coefficient is the last one needed.
    """
    moments, kept = problem.moments, problem.kept
    size = moments.x_spread.hypot(moments.x_mean - problem.centre)
    scale = power_of_two(torch.cat([size.new_ones(1), size]))[:, None]  # (1 + p, 1)
    start = torch.cat([fit.value_at_centre[None], fit.weight.T])  # (1 + p, k)
    solution = (start, torch.zeros_like(start))
    for _ in range(MOST_STEPS):
        gradient = _gradient(rows, problem.centre, scale, solution)
        step = torch.zeros_like(start)
        step[0] = problem.bias * gradient[0] / moments.total_weight
        step[1:][kept] = back_solve(upper, forward_solve(upper, gradient[1:][kept]))
        solution = add(solution, (step, torch.zeros_like(step)))
        if (10 * amplification * step.abs() <= solution[0].abs()).all():
            break
    origin = torch.cat([size.new_ones(1), -problem.centre])[None]  # x = 0, as a row of the design
    bias = _predict((origin / scale.T, 0 * origin), (solution[0] * scale, solution[1] * scale))
    return Fit(solution[0][1:].T.contiguous(), bias[0][0], problem.centre, solution[0][0])


def _predict(design: Pair, solution: Pair) -> Pair:
    high, low = product(design[0], solution[0])
    return two_sum(high, low + design[0] @ solution[1] + design[1] @ solution[0])


def _gradient(rows: Rows, centre: Tensor, scale: Tensor, solution: Pair) -> Tensor:
    """[1, x - centre]' (weight * residual), shaped (1 + p, k)."""
    device = rows.ranks.device
    shift, units = torch.cat([zeros(1), -centre]).to(device), scale.T.to(device)
    negated = ((-solution[0] * scale).to(device), (-solution[1] * scale).to(device))
    total = (torch.zeros_like(negated[0]), torch.zeros_like(negated[0]))
    for block in rows.pieces():
        high, low = two_sum(torch.nn.functional.pad(block.x, (1, 0), value=1), shift)
        design = (high.div_(units), low.div_(units))
        residual = add(_predict(design, negated), (block.y, torch.zeros_like(block.y)))
        weighted = (block.weighted(residual[0]), block.weighted(residual[1]))
        total = add(total, _predict((design[0].T, design[1].T), weighted))
    # The ranks' parts cancel one another, so a plain all-reduce would lose the low digits.
    merged = (torch.zeros_like(solution[0]), torch.zeros_like(solution[0]))
    for part in rows.ranks.collect((total[0].cpu(), total[1].cpu())):
        merged = add(merged, part)
    return merged[0] * scale
