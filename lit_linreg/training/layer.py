"""Giving the model the layer with which a fit starts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from lit_linreg.engine.solvers.problem import Problem, ReferenceSolution
from lit_linreg.engine.solvers.solve import solve_reference
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.training.options import Options
from lit_linreg.training.whitening import Coordinates, make_coordinates

if TYPE_CHECKING:
    from lit_linreg.model import LinearRegression


@dataclass(frozen=True)
class PreparedLayer:
    """What `prepare_layer` has done.

    Attributes:
        coordinates: The coordinates in which the layer holds its weights.
        solution: The analytic solution, which the layer holds, or None under SGD.
        is_new: Whether the layer was created. Otherwise it has the weights of an earlier fit.
    """

    coordinates: Coordinates
    solution: ReferenceSolution | None
    is_new: bool


def prepare_layer(model: LinearRegression, data: Dataset, problem: Problem) -> PreparedLayer:
    """Create the model's layer and set its first weights, unless SGD can go on from the last fit.

    Under the analytic solver those weights are the solution. Every rank must call this.
    """
    options = model.options
    solution = None if options.solver == "sgd" else solve_reference(problem, data.train)
    coordinates = _choose_coordinates(problem, options)
    is_new = solution is not None or not _can_keep_layer(model, data, problem, coordinates)
    if is_new:
        model.build(coordinates, bias=problem.bias)
        _initialise(model.linear, solution, options)
    return PreparedLayer(coordinates=coordinates, solution=solution, is_new=is_new)


def _choose_coordinates(problem: Problem, options: Options) -> Coordinates:
    method = options.scaling if options.solver == "sgd" else "none"
    if method == "whiten" and problem.lasso.any():
        # A lasso needs exact zeros, and a whitened zero is not zero in the data's units.
        method = "standardize"
    return make_coordinates(problem, method)


def _can_keep_layer(
    model: LinearRegression, data: Dataset, problem: Problem, coordinates: Coordinates
) -> bool:
    """Return whether SGD can go on from the current layer: same terms, bias and coordinates."""
    if model.schema != data.schema:
        return False
    same_bias = (model.linear.bias is not None) == problem.bias
    return same_bias and model.scaling.holds(coordinates)


@torch.no_grad()
def _initialise(layer: nn.Linear, solution: ReferenceSolution | None, options: Options) -> None:
    """Set the starting weights. Unscaled SGD keeps `nn.Linear`'s random ones, as is usual."""
    if solution is not None:
        layer.weight.copy_(solution.fit.weight)
        if layer.bias is not None:
            layer.bias.copy_(solution.fit.bias)
    elif options.scaling != "none":
        # In centred coordinates, all zeros predict the mean of the target.
        for parameter in layer.parameters():
            parameter.zero_()
