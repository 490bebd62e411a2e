"""The rows and the problem of one fit."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from lightning import Trainer
from torch import nn

from lit_linreg.data.base import Needs, RowData
from lit_linreg.data.ranks import ranks_of
from lit_linreg.data.user_loader import prepare_foreign
from lit_linreg.engine.solvers.build import build_problem
from lit_linreg.engine.solvers.problem import ReferenceSolution
from lit_linreg.engine.solvers.solve import solve_reference
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.errors import InputError
from lit_linreg.training import lightning_internals
from lit_linreg.training.options import Options
from lit_linreg.training.whitening import Coordinates, Scaling, coordinates

MAX_ENTRIES = 2**27  # of SGD's preconditioners, over all the targets: a gigabyte


class FitState:
    """What SGD and the analytic solution share. Every rank must make one."""

    def __init__(self, data: Dataset, options: Options, identity: dict[str, Any]) -> None:
        self.data = data
        self.options = options
        self.problem = build_problem(
            data.moments,
            replace(options.objective, bias=options.bias and data.schema.allows_bias),
            val=data.val,
            folds=data.folds,
            prefer_folds=data.has_folds,
        )
        # What recognises these rows later, and the means that can fill a missing value.
        self.trained_on = {
            "name": data.provenance.name,
            "means": data.moments.x_mean.tolist(),
            "target_means": data.moments.y_mean.tolist(),
            **identity,
        }

    @cached_property
    def analytic(self) -> ReferenceSolution:
        return solve_reference(self.problem, self.data.train)

    @cached_property
    def coordinates(self) -> Coordinates:
        """In which the layer holds its weights."""
        method = self.options.scaling if self.options.solver == "sgd" else "none"
        if method == "whiten" and self.problem.lasso.any():
            method = "standardize"  # a whitened weight of zero would be no zero in the data's units
        return coordinates(self.problem, method)

    def fits(self, layer: nn.Linear, scaling: Scaling) -> bool:
        """Whether training can go on from this layer's weights."""
        same_bias = (layer.bias is not None) == self.problem.bias
        return self.options.solver == "sgd" and same_bias and scaling.holds(self.coordinates)

    @torch.no_grad()
    def initialise(self, layer: nn.Linear) -> None:
        """Unscaled, SGD starts from `nn.Linear`'s random weights, as in the textbook."""
        if self.options.solver == "analytic":
            layer.weight.copy_(self.analytic.fit.weight)
            if layer.bias is not None:
                layer.bias.copy_(self.analytic.fit.bias)
        elif self.options.scaling != "none":
            for parameter in layer.parameters():
                parameter.zero_()  # which predicts the mean


def open_fit(trainer: Trainer, options: Options) -> FitState:
    """Read the rows that the Trainer was given, and pose the problem on them."""
    source = lightning_internals.training_source(trainer)
    if not isinstance(source, RowData):
        train, val = lightning_internals.fit_loaders(trainer)
        data = prepare_foreign(type(source).__name__, train, val, ranks_of(trainer))
        return FitState(data, options, identity={})
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        raise InputError(
            "--trainer.overfit_batches cannot be honoured, as our batches are shuffled and the "
            "answer is that of every row. Fit fewer rows, or use --trainer.limit_train_batches."
        )
    if source.absorbs and options.loss != "mse":
        raise InputError(f"--data.absorb goes only with --model.loss mse, not {options.loss}.")
    if source.absorbs and not options.bias:
        raise InputError("Absorbed effects hold a constant, so --model.bias false cannot be met.")
    needs = Needs(
        streamed=options.solver == "analytic",
        bias=options.bias,
        penalised=options.objective.penalised,
    )
    data = source.prepare(needs)
    _check_size(data, options)
    return FitState(data, options, identity=source.identity(data.provenance))


def skip_absent_validation(trainer: Trainer) -> None:
    """Our DataModules always have a `val_dataloader`, but not always rows for it."""
    source = lightning_internals.training_source(trainer)
    if isinstance(source, RowData) and source.prepare().val is None:
        lightning_internals.skip_validation(trainer)


def _check_size(data: Dataset, options: Options) -> None:
    """These objectives are whitened anew for each epoch, and so for each target."""
    targets, terms = data.train.targets, data.train.terms
    reshapes = options.solver == "sgd" and (options.lasso or options.loss != "mse")
    if reshapes and targets > 1 and targets * terms**2 > MAX_ENTRIES:
        raise InputError(
            f"Under a lasso or a robust loss, SGD keeps a matrix of {terms:,} x {terms:,} for each "
            f"of the {targets:,} targets, which is too much. Use --model.solver analytic."
        )


def will_absorb(trainer: Trainer) -> bool:
    """Known before any row is read."""
    source = lightning_internals.training_source(trainer)
    return isinstance(source, RowData) and source.absorbs
