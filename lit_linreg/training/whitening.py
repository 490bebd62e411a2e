"""Whitening: the change of coordinates that lets SGD converge with no tuning.

When terms differ in scale or are correlated, the loss is a narrow valley. A learning rate that is
safe across the valley then crawls along it. In whitened coordinates the terms are uncorrelated and
have variance 1, so the loss is equally steep in every direction.

We transform the weights instead of the rows, which gives the same predictions for far less work.
In the shapes of tensors, p counts terms and k targets.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from lit_linreg.engine.linalg.decompositions import matmul, norms, svd
from lit_linreg.engine.linalg.rows import zeros
from lit_linreg.engine.solvers.problem import Fit, Problem
from lit_linreg.engine.solvers.wide.problem import WideProblem
from lit_linreg.engine.solvers.wide.whitener import Whitener, deflate, whitener_of

ScalingMethod = Literal["whiten", "standardize", "none"]


@dataclass(frozen=True)
class Coordinates:
    """The change of coordinates between the layer's parameters and the data's units.

        weight in the data's units = (deflate(layer.weight, basis) * gain) @ matrix.T
        prediction = (x - centre) @ weight.T + layer.bias + offset

    Attributes:
        centre: The point (p,) that is subtracted from each row.
        offset: The value (k,) that is added to each prediction.
        gain: A factor (k, p) for each of the layer's weights. It is zero for an aliased term.
        matrix: The whitening matrix (p, p). None stands for the identity, and saves its product.
        basis: In a wide fit, which has no such matrix, the `Whitener.basis` (r, p), or None.
    """

    centre: Tensor
    offset: Tensor
    gain: Tensor
    matrix: Tensor | None = None
    basis: Tensor | None = None


def make_coordinates(problem: Problem, method: ScalingMethod) -> Coordinates:
    """Return coordinates that whiten the problem's terms, standardise them, or leave them as is."""
    kept = problem.kept
    total_weight = problem.moments.total_weight
    gain = kept.double().repeat(len(problem.ridge), 1)
    if method == "none":
        return Coordinates(centre=0 * problem.centre, offset=0 * problem.y_centre, gain=gain)
    if isinstance(problem, WideProblem):
        return _wide_coordinates(problem, method)
    if method == "standardize":
        mean_squares = norms(problem.factor).square() / total_weight + problem.curvature
        gain = torch.where(kept, mean_squares.rsqrt(), 0)
        return Coordinates(centre=problem.centre, offset=problem.y_centre, gain=gain)

    # If X'X plus the ridge is R'R, then the inverse of R whitens the objective.
    least_ridge = float(problem.ridge.min())
    upper_inverse = problem.reduced(least_ridge).upper_inverse
    matrix = zeros(len(kept), len(kept))
    matrix[kept[:, None] & kept] = (upper_inverse * total_weight**0.5).flatten()
    if (problem.ridge > least_ridge).any():
        # The targets differ in their ridge, but must share one matrix. Along the principal axes of
        # the penalty, each target's extra ridge is diagonal, so its gain can make up for it.
        _, singular_values, axes = svd(problem.penalty[:, None] * matrix)
        extra_ridge = (problem.ridge[:, None] - least_ridge) / total_weight
        matrix = matmul(matrix, axes.T)
        gain = (1 + extra_ridge * singular_values.square()).rsqrt()
    return Coordinates(centre=problem.centre, offset=problem.y_centre, gain=gain, matrix=matrix)


def _wide_coordinates(problem: WideProblem, method: ScalingMethod) -> Coordinates:
    """Return coordinates that standardise wide terms, or whiten them as far as is affordable."""
    if method == "standardize":
        whitener = Whitener(scale=(problem.mean_square + problem.term_curvature.cpu()).rsqrt())
    else:
        whitener = whitener_of(problem)
    return Coordinates(
        centre=problem.centre,
        offset=problem.y_centre,
        gain=whitener.scale.cpu().repeat(len(problem.ridge), 1),
        basis=None if whitener.basis is None else whitener.basis.cpu(),
    )


class Scaling(nn.Module):
    """A module that converts the layer's weight to the data's units.

    It holds the fields of `Coordinates` as buffers, so that they are saved with the model and move
    with it between devices.
    """

    centre: Tensor  # (p,)
    offset: Tensor  # (k,)
    gain: Tensor  # (k, p)
    matrix: Tensor | None  # (p, p)
    basis: Tensor | None  # (r, p)

    def __init__(self, coordinates: Coordinates) -> None:
        super().__init__()
        for name, value in vars(coordinates).items():
            self.register_buffer(name, None if value is None else value.clone())

    def forward(self, weight: Tensor) -> Tensor:
        """Convert the layer's weight (k, p) to the data's units."""
        weight = deflate(weight, self.basis) * self.gain
        return weight if self.matrix is None else weight @ self.matrix.T

    def layer_gradient(self, gradient: Tensor) -> Tensor:
        """Convert a gradient (k, p) from the data's units to the layer's, by the chain rule."""
        if self.matrix is not None:
            gradient = gradient @ self.matrix
        return deflate(gradient * self.gain, self.basis)

    @torch.no_grad()
    def fit_of(self, layer: nn.Linear) -> Fit:
        """Return a copy of the layer's weight and bias in the data's units, on the CPU."""
        value_at_centre = self.offset.clone()
        if layer.bias is not None:
            value_at_centre += layer.bias
        return Fit.about(
            centre=self.centre.cpu(),
            value_at_centre=value_at_centre.cpu(),
            weight=self(layer.weight).cpu(),
        )

    def coordinates(self) -> Coordinates:
        """Return the coordinates that this module holds, on the CPU."""
        return Coordinates(**{name: buffer.cpu() for name, buffer in self.named_buffers()})
