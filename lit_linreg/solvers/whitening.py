"""The coordinates in which SGD moves, and a learning rate that is stable in them."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lit_linreg.linalg.rows import Rows, zeros
from lit_linreg.linalg.triangular import inverse, norms, probes
from lit_linreg.solvers.problem import Problem

Method = Literal["whiten", "standardize", "none"]
SKETCH_COLUMNS = 24


@dataclass(frozen=True)
class Coordinates:
    """weight in the data's units = (parameter * gain) @ matrix.T, applied to x - centre."""

    centre: Tensor  # (p,)
    offset: Tensor  # (k,) added to the bias parameter
    gain: Tensor  # (k, p); zero for an aliased term
    matrix: Tensor | None = None  # (p, p); None stands for the identity


def coordinates(problem: Problem, method: Method) -> Coordinates:
    gain = problem.kept.double().repeat(len(problem.ridge), 1)
    if method == "none":
        return Coordinates(0 * problem.centre, 0 * problem.y_centre, gain)
    if method == "standardize":
        squares = norms(problem.factor).square() / problem.moments.total_weight + problem.curvature
        gain = torch.where(problem.kept, squares.rsqrt(), 0)
        return Coordinates(problem.centre, problem.y_centre, gain)
    least, kept = float(problem.ridge.min()), problem.kept
    matrix = zeros(len(kept), len(kept))
    whitener = inverse(problem.reduced(least)[0]) * problem.moments.total_weight**0.5
    matrix[kept[:, None] & kept] = whitener.flatten()
    if (problem.ridge > least).any():
        # Turn to the axes of the penalty, where each target's further ridge is a diagonal.
        _, values, axes = torch.linalg.svd(problem.penalty[:, None] * matrix)
        further = (problem.ridge[:, None] - least) / problem.moments.total_weight
        matrix, gain = matrix @ axes.T, (1 + further * values.square()).rsqrt()
    return Coordinates(problem.centre, problem.y_centre, gain, matrix)


def curvatures(problem: Problem, space: Coordinates) -> tuple[float, float]:
    """The least and greatest second derivative of half the objective, over all directions."""
    if space.matrix is not None:
        return 1.0, 1.0
    kept, root = problem.kept, problem.moments.total_weight**0.5
    found = []
    for target in {int(problem.ridge.argmin()), int(problem.ridge.argmax())}:
        design = problem.reduced(float(problem.ridge[target]))[0] / root
        if problem.bias:
            design = torch.cat([design, (problem.centre - space.centre)[kept][None]])
        design = design * space.gain[target, kept]
        if problem.bias:
            design = torch.nn.functional.pad(design, (0, 1))
            design[-1, -1] = 1
        found += torch.linalg.svdvals(design).square().tolist()
    return min(found, default=1.0), max(found, default=1.0)


def largest_row(problem: Problem, rows: Rows, space: Coordinates) -> float:
    """The largest weighted squared norm of a row in these coordinates.

    A full whitening of the rows would cost more than the moments, so wide rows are projected on
    a few random directions. The estimate errs upward, save for a lone outlier, and there by less
    than the rate's margin of 2.
    """
    device, gain = rows.ranks.device, space.gain.amax(0)
    matrix = None if space.matrix is None else space.matrix * gain
    if matrix is not None and rows.terms > SKETCH_COLUMNS and not problem.moments.small:
        matrix = matrix @ probes(rows.terms, SKETCH_COLUMNS) / SKETCH_COLUMNS**0.5
    centre, gain, largest = space.centre.to(device), gain.to(device), rows.zeros()
    matrix = None if matrix is None else matrix.to(device)
    for block in rows.pieces():
        centred = block.x - centre
        scaled = centred.mul_(gain) if matrix is None else centred @ matrix
        squares = scaled.square_().sum(1, keepdim=True) + problem.bias
        largest = torch.maximum(largest, block.weighted(squares).max())
    mean_weight = problem.moments.total_weight / problem.moments.rows
    found = max(rows.ranks.collect(float(largest))) / mean_weight
    # Whitened, it is the row count times a leverage, and no leverage is above 1.
    return found if matrix is None else min(found, problem.moments.rows)


def stable_rate(curvature: float, row: float, batch: float, steps: int, whitened: bool) -> float:
    """A rate for half of one target's MSE, at which no single batch can overshoot."""
    rate = 1 / (curvature + (row / batch if steps > 1 else 0))
    # Whitened, 8 / steps already removes all but e^-8 of the error in an epoch: more adds noise.
    return min(0.5, 8 / steps, rate) if whitened else rate
