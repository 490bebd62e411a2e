"""The coordinates in which SGD moves, and a learning rate that is stable in them.

The fixed change of coordinates around the layer.

Whitening that changes from epoch to epoch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from lit_linreg.engine.linalg.decompositions import inverse, norms, probes
from lit_linreg.engine.linalg.rows import Rows, zeros
from lit_linreg.engine.solvers.problem import Fit, Problem
from lit_linreg.engine.store.dataset import Dataset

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


class Scaling(nn.Module):
    """Takes the layer's weight to the data's units: far cheaper than scaling every row."""

    centre: Tensor  # (p,) taken from x
    offset: Tensor  # (k,) added to the prediction
    gain: Tensor  # (k, p)
    matrix: Tensor | None  # (p, p)

    def __init__(self, coordinates: Coordinates) -> None:
        super().__init__()
        for name, value in vars(coordinates).items():
            self.register_buffer(name, None if value is None else value.clone())

    def forward(self, weight: Tensor) -> Tensor:
        weight = weight * self.gain
        return weight if self.matrix is None else weight @ self.matrix.T

    def pull_back(self, gradient: Tensor) -> Tensor:
        """A gradient (k, p) by the weight in the data's units, as one by the layer's weight."""
        if self.matrix is not None:
            gradient = gradient @ self.matrix
        return gradient * self.gain

    @torch.no_grad()
    def fit_of(self, layer: nn.Linear) -> Fit:
        """A copy of the layer's weights in the data's units, on the CPU."""
        value_at_centre = self.offset.clone()
        if layer.bias is not None:
            value_at_centre += layer.bias
        return Fit.about(self.centre.cpu(), value_at_centre.cpu(), self(layer.weight).cpu())

    def holds(self, coordinates: Coordinates) -> bool:
        buffers = dict(self.named_buffers())
        given = {name: value for name, value in vars(coordinates).items() if value is not None}
        if buffers.keys() != given.keys():
            return False
        return all(value.equal(buffers[name].cpu()) for name, value in given.items())


@dataclass(frozen=True)
class Preconditioner:
    """Multiplies each target's gradient by root root', so that SGD steps as if it were whitened.

    The MSE's bowl never changes, so `Scaling` whitens it once. That of another objective does.
    """

    roots: Tensor  # (k, 1 + p, 1 + p) for the bias, then the weights

    @classmethod
    def of(cls, roots: Tensor, largest_rows: Sequence[float], data: Dataset) -> "Preconditioner":
        """With each target's stable rate folded in: no batch overshoots, even with that row."""
        if data.steps == 1:
            return cls(roots.to(data.train.ranks.device))
        rates = [min(8 / data.steps, 1 / (1 + row / data.batch_rows)) for row in largest_rows]
        scaled = roots * roots.new_tensor(rates).sqrt()[:, None, None]
        return cls(scaled.to(data.train.ranks.device))

    def apply(self, layer: nn.Linear) -> None:
        weight, bias = layer.weight.grad, None if layer.bias is None else layer.bias.grad
        assert weight is not None
        first = weight.new_zeros(len(weight)) if bias is None else bias
        gradient = torch.column_stack([first, weight])[:, None]  # (k, 1, 1 + p)
        step = (gradient @ self.roots @ self.roots.mT)[:, 0]
        weight.copy_(step[:, 1:])
        if bias is not None:
            bias.copy_(step[:, 0])
