"""The first steps of a fit: from what the Trainer was given to a `Dataset` and a `Problem`."""

from dataclasses import replace
from typing import Any

from lightning import Trainer

from lit_linreg.data.base import Needs, RowData
from lit_linreg.data.batch_hooks import name_hooks
from lit_linreg.data.hooked_rows import hook_our_dataset, hook_users_loaders
from lit_linreg.data.ranks import ranks_of
from lit_linreg.data.user_loader import check_one_loader, dataset_from_loaders
from lit_linreg.engine.linalg.column_moments import ColumnMoments
from lit_linreg.engine.solvers.build import build_problem, build_wide_problem
from lit_linreg.engine.solvers.problem import Problem
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.training import lightning_internals
from lit_linreg.training.hooked_model import FittedHooks
from lit_linreg.training.option_checks import (
    check_data_options,
    check_fit_without_terms,
    check_problem_size,
    check_wide_fit,
)
from lit_linreg.training.options import Options


def load_dataset(trainer: Trainer, options: Options) -> Dataset:
    """Read the rows that `trainer.fit` was given, from one of our DataModules or a user's loader.

    If the user has overridden a batch hook, the rows are what it makes of them, where our passes
    can follow it. Every rank must call this.
    """
    source = lightning_internals.training_source(trainer)
    if isinstance(source, RowData):
        data = _load_our_rows(trainer, source, options)
        check_fit_without_terms(data, options)
        check_problem_size(data, options)
    else:
        data = _load_users_rows(trainer, source, options)
    check_wide_fit(data, options)
    return data


def _load_users_rows(trainer: Trainer, source: object, options: Options) -> Dataset:
    train_loader, val_loader = lightning_internals.fit_loaders(trainer)
    check_one_loader(train_loader)
    check_one_loader(val_loader)
    if name_hooks(trainer, source):
        return hook_users_loaders(trainer, source, train_loader, val_loader)
    return dataset_from_loaders(
        type(source).__name__,
        train_loader,
        val_loader,
        ranks_of(trainer),
        allows_wide=options.objective.allows_wide,
    )


def _load_our_rows(trainer: Trainer, source: RowData, options: Options) -> Dataset:
    check_data_options(trainer, options)
    needs = Needs(
        streamed=options.solver == "analytic",
        bias=options.bias,
        penalised=options.objective.penalised,
        allows_wide=options.objective.allows_wide,
        many_passes=options.objective.loss != "mse" or options.objective.lasso == "auto",
    )
    data = source.prepare(needs)
    if name_hooks(trainer, source):
        data = hook_our_dataset(trainer, source, data)
    return data


def problem_for(data: Dataset, options: Options) -> Problem:
    """Return the problem that both SGD and the analytic solver minimise on these rows.

    This sums the moments of the training rows, and chooses any penalty that is `auto`. Every rank
    must call it.
    """
    objective = replace(options.objective, bias=options.bias and data.schema.allows_bias)
    if isinstance(data.moments, ColumnMoments):
        return build_wide_problem(
            data.moments, objective, data.held_train, val=data.val, parts=data.fold_assignment
        )
    return build_problem(
        data.moments,
        objective,
        val=data.val,
        folds=data.folds_for_penalty,
        prefer_folds=data.has_folds,
        has_classes=data.schema.classes is not None,
    )


def describe_training_rows(trainer: Trainer, data: Dataset) -> dict[str, Any]:
    """Return what a model stores about its training rows, as `trained_on`.

    The means can later fill in missing values. Our own DataModules add the `Identity` that
    recognises the same rows and the same split, and any batch hooks add their description.
    """
    source = lightning_internals.training_source(trainer)
    identity = source.identity(data.provenance) if isinstance(source, RowData) else {}
    hooks = {} if data.hooked is None else FittedHooks.describe(data.hooked)
    as_read = rows_as_read(data)  # Missing values are filled in before any hook sees them.
    return {
        "name": data.provenance.name,
        **_describe_means(as_read),
        "target_means": as_read.moments.y_mean.tolist(),
        **identity,
        **hooks,
    }


def rows_as_read(data: Dataset) -> Dataset:
    """Return the rows as they were before any batch hook changed them, where those are known."""
    return data if data.hooked is None else data.hooked.original or data


def _describe_means(data: Dataset) -> dict[str, Any]:
    """Return the means of all the terms or, if they are very many, of the numeric columns alone."""
    means = data.moments.x_mean
    schema = data.schema
    if not schema.is_wide:
        return {"means": means.tolist()}
    numeric = {each.name for each in schema.columns if each.kind != "label" and not each.entry_name}
    groups = schema.groups.items()
    return {
        "column_means": {name: float(means[at.start]) for name, at in groups if name in numeric}
    }


def skip_absent_validation(trainer: Trainer) -> None:
    """Turn off validation for this fit if one of our DataModules holds out no rows for it.

    Our DataModules always define `val_dataloader`, and Lightning would warn that it is empty.
    """
    source = lightning_internals.training_source(trainer)
    if isinstance(source, RowData) and source.prepare().val is None:
        lightning_internals.skip_validation(trainer)
