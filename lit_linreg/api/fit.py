"""`lit_linreg.fit`, which makes the DataModule, the model and the Trainer in one call."""

import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from lit_linreg.callbacks.analytic import AnalyticSolution
from lit_linreg.data.arrays import Arrays
from lit_linreg.data.base import RowData
from lit_linreg.data.table import Table
from lit_linreg.engine.config import Flags, absolute_if_path, is_npy
from lit_linreg.engine.linalg.sparse_input import is_sparse_input
from lit_linreg.engine.locations import is_path, locate
from lit_linreg.engine.tables.readers.arrow import as_frame
from lit_linreg.engine.tables.sample_weights import holds_weights
from lit_linreg.errors import InputError, python_errors, python_notes, warn_of
from lit_linreg.model import LinearRegression
from lit_linreg.serving.keywords import check_table_types, unknown_option_error
from lit_linreg.training.checkpoint import is_plain
from lit_linreg.training.devices import choose_accelerator
from lit_linreg.training.quiet import bare_trainer, quiet

Keywords = dict[str, Any]
MAX_EPOCHS = 100
GIVEN_TABLES = ("test_path", "val_path")
SGD_OPTIONS = (
    "lr",
    "momentum",
    "scaling",
    "variance_reduction",
    "tolerance",
    "batch_size",
    "optimizer",
    "lr_scheduler",
)


def fit(
    data: Any,
    target: Any = None,
    *,
    max_epochs: int = MAX_EPOCHS,
    accelerator: str = "auto",
    devices: int | list[int] | str = 1,
    **options: Any,
) -> LinearRegression:
    """Fit a model, and return it with its `results`. Nothing is printed, and no run is saved.

    By default it solves analytically and holds out no rows; `solver="sgd"`, and `test_fraction` or
    `test_path`, change that. A doubtful result issues a `FitWarning`. A large table may be cached
    on disk.

    Args:
        data: A DataFrame, any frame with Arrow's interface, a path, or an array of features,
            which may be sparse.
        target: A column's name, several names or a formula; with an array, the targets.
        max_epochs: The most epochs that SGD may take.
        accelerator: `auto`, `cpu` or `cuda`.
        devices: How many devices to use, or a list of their indices.
        options: Any arguments of `Table` (or `Arrays`), `LinearRegression` and
            `AnalyticSolution`.
    """
    with python_errors():
        _check_order(data, target)
        data_class = (
            Table if _names_columns(target) and not _lists_classes(data, target) else Arrays
        )
        model_options: Keywords = {"solver": "analytic"} | _taken_by(LinearRegression, options)
        analytic_options = _taken_by(AnalyticSolution, options)
        data_options: Keywords = {"test_fraction": 0.0} | _taken_by(data_class, options)
        _check_options(options, data_class)
        _check_solver(options, max_epochs)
        if data_class is Table:
            data = _readable_twice(data)
            data_options |= _target_or_formula(data, target, options)
            rows: RowData = Table(data, **data_options)
        else:
            if is_path(data):
                raise InputError('With a path, name the column to predict: fit(path, "price").')
            _check_indexes(data, target, options)
            rows = Arrays(data, target, **data_options)
        model = LinearRegression(**model_options)
        solution = AnalyticSolution(**analytic_options)
        with quiet(), torch.random.fork_rng([]):
            accelerator, notes = choose_accelerator(accelerator, probe=devices == 1)
            solution.add_notes(notes)
            torch.default_generator.manual_seed(0)  # Unscaled SGD starts from random weights.
            trainer = bare_trainer(
                accelerator=accelerator,
                devices=devices,
                max_epochs=max_epochs,
                callbacks=[solution],
            )
            trainer.fit(model, rows)
    model.trainer = None  # The Trainer would keep all the rows in memory.
    results = replace(solution.results, notes=python_notes(solution.results.notes))
    model.record.results = results
    model.record.options = {
        **(_table_flags(data, data_options) if data_class is Table else {}),
        **_flags("analytic", analytic_options),
        "trainer.max_epochs": max_epochs,
    }
    warn_of(results.notes, stacklevel=2)
    return model


def _check_order(data: Any, target: Any) -> None:
    """Refuse a formula or a column's name that comes before the table, as it does in R's `lm`."""
    if not isinstance(data, str) or _exists(data):
        return
    is_frame = isinstance(target, dict) or hasattr(target, "columns")
    is_formula = "~" in data[1:]  # A leading ~ is the home folder.
    if is_frame or (is_formula and _exists(target) and not is_npy(target)):
        raise InputError(f"fit takes the table first, and then the target: fit(data, {data!r}).")


def _exists(path: Any) -> bool:
    # Unlike os.path.exists, Path.exists raises an error for a formula too long to be a file's name.
    return isinstance(path, str | os.PathLike) and os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def _names_columns(target: Any) -> bool:
    """Return whether `target` refers to columns of a table, instead of being the values of y."""
    if isinstance(target, list | tuple | pd.Index):
        return all(isinstance(name, str) for name in target)
    return target is None or isinstance(target, int) or is_path(target)


def _lists_classes(data: Any, target: Any) -> bool:
    """Return whether `target` is a list with a class for each row, and not of columns' names.

    Classes repeat, and names do not.
    """
    if not isinstance(target, list | tuple | pd.Index) or len(set(target)) == len(target):
        return False
    is_array = isinstance(data, np.ndarray | torch.Tensor | list) or is_sparse_input(data)
    return is_array or getattr(data, "shape", ())[:1] == (len(target),)


def _keywords(cls: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(cls).parameters) - {"path", "x", "y"}


def _taken_by(cls: Callable[..., Any], options: Keywords) -> Keywords:
    """Return those of the options that are arguments of `cls`."""
    return {name: value for name, value in options.items() if name in _keywords(cls)}


def _check_options(options: Keywords, data_class: Callable[..., Any]) -> None:
    known = _keywords(data_class) | _keywords(LinearRegression) | _keywords(AnalyticSolution)
    for name in sorted(options.keys() - known):
        if name in _keywords(Table):
            raise InputError(f"{name}= is for a table: give fit a frame and its target's name.")
        if name == "classes":
            raise InputError(
                "classes= is for arrays. With a table, name the target in categorical=."
            )
        raise unknown_option_error("fit", name, known)
    if data_class is Table:
        check_table_types(options)
    holds_out = any(options.get(name) for name in ("test_fraction", "val_fraction", "folds"))
    if "split" in options and not holds_out:
        example = "test_fraction=0.2" if options.get("test_path") is None else "folds=5"
        raise InputError(
            "split= has nothing to split, because fit trains on every row. To hold rows out, add "
            f"an option such as {example}."
        )


def _check_solver(options: Keywords, max_epochs: int) -> None:
    """Refuse an option of SGD when no solver is named, since the default here is analytic."""
    given = [name for name in SGD_OPTIONS if name in options]
    if max_epochs != MAX_EPOCHS:
        given.append("max_epochs")
    if given and "solver" not in options:
        raise InputError(
            f'{given[0]}= is for SGD, but fit solves analytically by default. Add solver="sgd".'
        )


def _check_indexes(x: Any, y: Any, options: Keywords) -> None:
    """Refuse pandas inputs whose indexes differ. We pair rows by position, but pandas would not."""
    parts = {
        "y": y,
        **{name: options.get(name) for name in ("sample_weight", "cluster", "split_by")},
    }
    for name, part in parts.items():
        indexed = all(isinstance(each, pd.DataFrame | pd.Series) for each in (x, part))
        if indexed and len(x) == len(part) and not x.index.equals(part.index):
            raise InputError(
                f"x and {name} have different indexes. Pair them by the index with "
                f"{name}.loc[x.index], or by position with {name}.to_numpy()."
            )


def _readable_twice(data: Any) -> Any:
    """Return `data` as a path or a frame, because an Arrow stream can be read only once."""
    if isinstance(data, np.ndarray | torch.Tensor | list) or is_sparse_input(data):
        raise InputError("An array has no named columns, so give its targets: fit(x, y).")
    return data if is_path(data) else as_frame(data)


def _target_or_formula(data: Any, target: Any, options: Keywords) -> Keywords:
    if target is None and "formula" not in options:
        raise InputError('Name what to predict: fit(data, "price"), or a formula such as "y ~ x".')
    if is_path(target) and not isinstance(target, str):
        return {"target": str(locate(target, "--data.target"))}
    if isinstance(target, str) and "~" in target and not _has_column(data, target, options):
        if "formula" in options:
            raise InputError("There are two formulas: give only one.")
        return {"formula": target}
    return {"target": target}


def _has_column(data: Any, name: str, options: Keywords) -> bool:
    unwanted = ("formula", "sample_weight", *GIVEN_TABLES)
    layout = {key: value for key, value in _taken_by(Table, options).items() if key not in unwanted}
    if isinstance(data, pd.DataFrame):
        data = data.head(1)  # One row shows the names, and is quick to convert.
    return Table(data, name, **layout).has_column(name)


def _table_flags(data: Any, options: Keywords) -> Flags:
    """Return a table's options as the flags that the command line would have stored for them."""
    options = {"path": data, **options}
    for name in options.keys() & {"path", *GIVEN_TABLES}:
        table = options[name]
        if is_path(table):
            options[name] = str(locate(table))
        else:
            del options[name]
    if holds_weights(options.get("sample_weight")):
        del options["sample_weight"]
    absolute = {name: absolute_if_path(name, value) for name, value in options.items()}
    return {"data": "Table", **_flags("data", absolute)}


def _flags(group: str, options: Keywords) -> Flags:
    """Return the options as flags named `group.option`, without any that cannot be stored."""
    values = {name: _as_plain(value) for name, value in options.items()}
    return {f"{group}.{name}": value for name, value in values.items() if is_plain(value)}


def _as_plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | pd.Index):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value
