"""Giving the model the layer with which a fit starts."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lit_linreg.engine.solvers.problem import Problem, ReferenceSolution
from lit_linreg.engine.solvers.solve import solve_reference
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.training.continuation import same_coordinates, same_terms, same_training_rows
from lit_linreg.training.options import Options
from lit_linreg.training.prepare_fit import describe_training_rows, rows_as_read
from lit_linreg.training.whitening import Coordinates, make_coordinates

if TYPE_CHECKING:
    from lit_linreg.model import LinearRegression


@dataclass(frozen=True)
class PreparedLayer:
    """What `prepare_layer` has done.

    Attributes:
        coordinates: The coordinates in which the layer holds its weights.
        solution: The analytic solution, which the layer holds, or None under SGD.
        trained_on: The description of the training rows, for the model to keep.
        epochs: The number of epochs for which the weights have been trained on those rows.
    """

    coordinates: Coordinates
    solution: ReferenceSolution | None
    trained_on: dict[str, Any]
    epochs: int


def new_linear(terms: int, targets: int, bias: bool, **options: Any) -> nn.Linear:
    """Return an `nn.Linear`, without torch's warning about the empty weight of `y ~ 1`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Initializing zero-element tensors")
        return nn.Linear(terms, targets, bias, **options)


def prepare_layer(model: LinearRegression, data: Dataset, problem: Problem) -> PreparedLayer:
    """Create the model's layer and set its first weights, unless SGD can go on from the last fit.

    Under the analytic solver those weights are the solution. Every rank must call this.
    """
    options = model.options
    solution = None if options.solver == "sgd" else solve_reference(problem, data.train)
    coordinates = _choose_coordinates(problem, options)
    trained_on = describe_training_rows(model.trainer, data)
    has_same_rows = same_training_rows(model.trained_on, trained_on, rows_as_read(data).moments)
    if solution is None and _can_keep_layer(model, data, problem, coordinates, has_same_rows):
        coordinates = model.scaling.coordinates()  # The weights mean the same only in these.
        epochs = model.epochs if has_same_rows else 0
    else:
        model.build(coordinates, bias=problem.bias)
        _initialise(model.linear, solution, options)
        epochs = 0
    return PreparedLayer(
        coordinates=coordinates, solution=solution, trained_on=trained_on, epochs=epochs
    )


def _choose_coordinates(problem: Problem, options: Options) -> Coordinates:
    method = options.scaling if options.solver == "sgd" else "none"
    if method == "whiten" and problem.lasso.any():
        # A lasso needs exact zeros, and a whitened zero is not zero in the data's units.
        method = "standardize"
    return make_coordinates(problem, method)


def _can_keep_layer(
    model: LinearRegression,
    data: Dataset,
    problem: Problem,
    coordinates: Coordinates,
    has_same_rows: bool,
) -> bool:
    """Return whether SGD can go on from the current layer: same terms, bias and coordinates."""
    if model.schema is None or not same_terms(model.schema, data.schema, has_same_rows):
        return False
    same_bias = (model.linear.bias is not None) == problem.bias
    return same_bias and same_coordinates(model.scaling.coordinates(), coordinates, problem)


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
