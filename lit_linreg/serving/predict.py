"""Predicting with a fitted model.

`predict_query` predicts one batch. Both `trainer.predict` and `model.predict` go through it, and
the command line and `model.predict` both lay out their output with `PredictionColumns`.
"""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat, get_args

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor, nn

from lit_linreg.data.table import Table
from lit_linreg.engine.linalg.conversion import as_block, column_names
from lit_linreg.engine.linalg.products import transposed_times
from lit_linreg.engine.linalg.rows import Batch, zeros
from lit_linreg.engine.linalg.sparse import is_sparse
from lit_linreg.engine.linalg.sparse_input import as_csr, is_sparse_input
from lit_linreg.engine.solvers.losses import LOSSES
from lit_linreg.engine.stats.diagnostics.extrapolation import SupportCheck
from lit_linreg.engine.store.batches import Query, array_queries
from lit_linreg.engine.tables.cells.text import decoded
from lit_linreg.engine.terms.classes import Classes
from lit_linreg.engine.terms.schema import Schema, numbered, with_fills, without_fills
from lit_linreg.errors import InputError, Note, listing, python_errors, python_notes, warn_of
from lit_linreg.serving.keywords import check_options
from lit_linreg.serving.mean_intervals import MeanIntervals
from lit_linreg.training.record import Record

if TYPE_CHECKING:
    from lit_linreg.model import LinearRegression

IntervalFor = Literal["row", "mean"]

MAX_DENSIFIED_ENTRIES = 2**27


# ---- One batch


def predict_query(model: LinearRegression, query: Query, check: SupportCheck | None) -> Tensor:
    """Return the predictions (rows, targets) for one batch, with any absorbed effects added.

    The rows are also shown to `check`, which counts those that are unlike the training rows.
    """
    x = as_features(query.x, model.fitted_schema, model.linear)
    if check is not None:
        check.add(x.reshape(x.shape[:-1].numel(), x.shape[-1]), query.levels)
    prediction = model.add_unseen(model(x), query.unseen)
    if query.offset is None:
        return prediction
    return prediction + query.offset.to(prediction.device)


def make_support_check(model: LinearRegression) -> SupportCheck | None:
    """Return a new check for extrapolation, or None if the training rows' range is not known."""
    schema = model.fitted_schema
    if model.record.support is None:
        return None
    return SupportCheck(model.record.support, schema, model.linear.weight.device)


def as_query(batch: Any) -> Query:
    """Convert a batch from a user's loader, which is x, (x, y) or (x, y, weight), to a `Query`."""
    if isinstance(batch, Query):
        return batch
    parts = batch if isinstance(batch, tuple | list) else [batch]
    has_weight = len(parts) == 3 and isinstance(parts[2], Tensor)
    x = as_block(parts[0]) if is_sparse_input(parts[0]) else parts[0]
    return Query(x=x, weight=parts[2].double().flatten() if has_weight else None, kept={})


def as_features(x: Any, schema: Schema, layer: nn.Linear) -> Tensor:
    """Convert x to a float64 tensor of terms on the layer's device.

    The shape is checked, because broadcasting would accept a wrong one and give a wrong answer.
    """
    if is_sparse_input(x):
        x = _sparse_features(x)
    elif not isinstance(x, Tensor):
        schema.check_order(column_names(x))
        x = torch.as_tensor(np.array(x))
    if x.is_complex():
        raise InputError("The model takes real numbers, not complex ones.")
    terms = layer.in_features
    if x.ndim == 1 and terms == 1:
        x = x[:, None]
    if x.ndim == 0 or x.shape[-1] != terms:
        raise InputError(f"The model takes rows of {terms} terms, not shape {tuple(x.shape)}.")
    features: Tensor = x.to(layer.weight.device, torch.float64)
    return features


def _sparse_features(x: Any) -> Tensor:
    """Return sparse rows as a CSR tensor, or a sparse vector as a dense one."""
    if isinstance(x, Tensor) and is_sparse(x) and x.ndim == 2 and x.dtype == torch.float64:
        return x  # Training steps come this way, and must not wait for a check.
    matrix = as_csr(x, "x")
    return matrix.to_dense().flatten() if x.ndim == 1 else matrix


# ---- The table of predictions


class PredictionColumns:
    """Lays out predictions as a table, and adds intervals if they are asked for.

    The input columns to keep come first. Then each target y has `predicted_y` and, with intervals,
    `lower_y` and `upper_y`. A target that is log(y) has those columns for y itself as well, if the
    fit finished with an `AnalyticSolution`. Otherwise `notes` says why they are absent.
    The mean of y itself gets no interval, because that of log(y) does not transform into one.
    For classes, the predicted class comes first, and the targets' columns hold the classes' scores.

    Args:
        model: The fitted model.
        level: The coverage of the intervals, such as 0.95, or None for no intervals.
        interval_for: `row` for the target of a single new row, which is the default, or `mean` for
            the mean of the target over all rows with the same columns.
    """

    def __init__(
        self, model: LinearRegression, level: float | None, interval_for: IntervalFor | None = None
    ) -> None:
        schema = model.fitted_schema
        record = model.record
        _check_interval_for(interval_for, level)
        self._mean_intervals = None
        if level is not None:
            _check_interval(schema, record, level, loss=model.options.loss)
            if interval_for == "mean":
                self._mean_intervals = MeanIntervals(record.results, float(level))
        self._schema = schema
        self._uncertainty = record.uncertainty
        self._level = None if level is None else float(level)
        self._smearing = record.smearing

    @property
    def notes(self) -> list[Note]:
        """The reasons why columns are absent, or why intervals have been left empty so far."""
        notes = [] if self._mean_intervals is None else self._mean_intervals.notes
        logged = [original.name for original in self._schema.originals if original is not None]
        if logged and self._smearing is None:
            message = (
                f"There is no prediction in the units of {listing(logged)}. That needs a finished "
                "fit, with AnalyticSolution among its callbacks."
            )
            notes.append(Note("rows_not_predicted", message))
        elif logged and self._mean_intervals is not None:
            message = (
                f"There is an interval only for the mean of the logarithm of {listing(logged)}, "
                "not for the mean itself. Transformed back, it would be an interval for the "
                "geometric mean, which is lower."
            )
            notes.append(Note("rows_not_predicted", message))
        return notes

    def table(self, query: Query, prediction: Tensor) -> pa.Table:
        """Return the output rows for one batch. A value that is not finite becomes null."""
        values = {"predicted": prediction}  # Each value is (rows, targets).
        if self._mean_intervals is not None:
            values["lower"], values["upper"] = self._mean_intervals(query.x)
        elif self._level is not None and self._uncertainty is not None:
            rows = Batch(x=query.x, y=prediction, weight=query.weight)
            values["lower"], values["upper"] = self._uncertainty.interval(rows, self._level)
        columns = {name: decoded(array) for name, array in query.kept.items()}
        outputs = {}
        classes = self._schema.classes
        if classes is not None:
            outputs[f"predicted_{classes.name}"] = _predicted_classes(classes, prediction)
        for name, on_device in self._named_columns(values):
            column = on_device.cpu()
            outputs[name] = pa.array(column.numpy(), mask=(~column.isfinite()).numpy())
        for name in outputs:
            if name in query.kept:
                raise InputError(f"--keep {name} has the same name as an output column.")
        return pa.table(columns | outputs)

    def _named_columns(self, values: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        targets = zip(self._schema.targets, self._schema.originals, strict=True)
        for index, (target, original) in enumerate(targets):
            for prefix, table in values.items():
                yield f"{prefix}_{target}", table[:, index]
            if original is None or self._smearing is None:
                continue
            mean = original.undo(values["predicted"][:, index], self._smearing[index])
            yield f"predicted_{original.name}", mean
            if self._level is not None and self._mean_intervals is None:
                # The ends of a row's interval are quantiles, so they need no smearing factor.
                for end in ("lower", "upper"):
                    yield f"{end}_{original.name}", original.undo(values[end][:, index])


def _predicted_classes(classes: Classes, scores: Tensor) -> pa.Array:
    """Return the class with the highest of each row's `scores`, or null if one is not finite."""
    chosen = scores.argmax(1).cpu().numpy()
    is_unknown = ~scores.isfinite().all(1).cpu().numpy()
    return pa.array(classes.values).take(pa.array(chosen, mask=is_unknown))


def _check_interval_for(interval_for: object, level: float | None) -> None:
    if interval_for is None:
        return
    if not isinstance(interval_for, str) or interval_for not in get_args(IntervalFor):
        raise InputError(f"--interval_for takes row or mean, not {reprlib.repr(interval_for)}.")
    if level is None:
        raise InputError("--interval_for needs a level too, such as --interval 0.95.")


def _check_interval(schema: Schema, record: Record, level: float, loss: str) -> None:
    if isinstance(level, bool) or not isinstance(level, SupportsFloat) or np.ndim(level) > 0:
        raise InputError(
            f"--interval must be a level between 0 and 1, such as 0.95, not {reprlib.repr(level)}. "
            "The intervals are for single new rows, unless you add --interval_for mean."
        )
    if not 0 < level < 1:
        raise InputError(
            f"--interval must be a level between 0 and 1, such as 0.95, not {level:g}."
        )
    if schema.classes is not None:
        raise InputError(
            f"--interval is for a target of numbers, but {schema.classes.name} holds classes."
        )
    if not LOSSES[loss].is_quadratic:
        raise InputError(
            f"--interval is for least squares, not --model.loss {loss}. For a range, fit two "
            "quantiles: --model.loss quantile with --model.quantile 0.05, and with 0.95."
        )
    if schema.absorbed:
        raise InputError(
            "--interval needs the standard errors of the absorbed effects, which are not computed. "
            "With up to 5,000 levels, fit them as labels (--data.categorical)."
        )
    if record.uncertainty is None:
        raise InputError(
            "--interval needs standard errors, and this model has none: it has a penalty, no "
            "degrees of freedom or a single cluster, or its fit did not finish."
        )


# ---- From Python, with no Trainer


def predict_frame(
    model: LinearRegression,
    data: Any,
    level: float | None,
    interval_for: IntervalFor | None,
    options: dict[str, Any],
) -> pd.DataFrame:
    """Predict a frame, a path or an array, and return a DataFrame. This is `model.predict`."""
    with python_errors(), torch.no_grad():
        check_options("predict", options, own=("keep", "interval", "interval_for"))
        columns = PredictionColumns(model, level=level, interval_for=interval_for)
        queries, notes = read_queries(model, data, options)
        check = make_support_check(model)
        tables = [columns.table(query, predict_query(model, query, check)) for query in queries]
    if check is not None:
        notes += check.notes()
    warn_of(python_notes([*notes, *columns.notes, *model.record.cautions()]), stacklevel=3)
    return indexed_like(data, pa.concat_tables(tables, promote_options="permissive").to_pandas())


def terms_frame(model: LinearRegression, data: Any, options: dict[str, Any]) -> pd.DataFrame:
    """Encode a frame or a path as the model's terms, in a DataFrame. This is `model.to_terms`."""
    with python_errors():
        check_options("to_terms", options, own=("keep",))
        queries, notes = read_queries(model, data, options)
        terms = torch.cat(list(_dense_terms(queries))).cpu().numpy()
    warn_of(python_notes(notes), stacklevel=3)
    return indexed_like(data, pd.DataFrame(terms, columns=list(model.fitted_schema.terms)))


def _dense_terms(queries: Iterable[Query]) -> Iterator[Tensor]:
    """Yield each batch's terms as a dense matrix. Refuse sparse ones that would be too large."""
    entries = 0
    for query in queries:
        if not is_sparse(query.x):
            yield query.x
            continue
        entries += query.x.numel()
        if entries > MAX_DENSIFIED_ENTRIES:
            raise InputError(
                f"to_terms makes a dense table, which would take over 1 GB with "
                f"{query.x.shape[1]:,} terms. Give it fewer rows at a time, or use predict."
            )
        x = query.x.to_dense()
        if query.unseen is not None:
            x += transposed_times(query.unseen.shares, query.unseen.amounts.T).T
        yield x


def read_queries(
    model: LinearRegression, data: Any, options: dict[str, Any]
) -> tuple[Iterable[Query], list[Note]]:
    """Return the rows of `data` as batches to predict, and the notes from reading them."""
    schema = model.input_schema()
    data = dict_as_frame(data)
    if isinstance(data, pd.DataFrame) and len(data) == 0:
        return [as_query(zeros(0, len(model.fitted_schema.terms)))], []
    notes = model.fitted_hooks.notes_on_terms()
    if is_matched_by_position(data, schema):
        x = array_of_terms(model, data, options)
        if not len(x):
            return [as_query(zeros(0, x.shape[1]))], notes
        return (array_queries(x, x.device) if is_sparse(x) else [as_query(x)]), notes
    table, schema = open_table(model, data, options)
    return table.queries(schema, model.absorbed_effects()), [*notes, *table.notes]


def open_table(model: LinearRegression, data: Any, options: dict[str, Any]) -> tuple[Table, Schema]:
    """Return the `Table` of a frame or a path, and the schema by which the model reads its rows."""
    model.fitted_hooks.check_width(model.fitted_schema)
    options = dict(options)
    keep = options.pop("keep", None)
    for ignored in ("where", "sample_weight"):  # `check_options` has warned of them.
        options.pop(ignored, None)
    table = Table(data, **options)
    table.keep = keep
    schema = model.input_schema()
    if "missing" in options:
        fills_means = table.missing == "mean"
        schema = with_fills(schema, model.trained_on) if fills_means else without_fills(schema)
    return table, schema


def dict_as_frame(data: Any) -> Any:
    """Return a dict of columns as a DataFrame, and any other data as it is."""
    if not isinstance(data, dict):
        return data
    try:
        return pd.DataFrame({name: np.atleast_1d(cells) for name, cells in data.items()})
    except ValueError:
        raise InputError(
            "In a dict to predict, every column must be a flat list of the same length."
        ) from None


def is_matched_by_position(data: Any, schema: Schema) -> bool:
    """Return whether the columns of `data` are matched to the terms by position, not by name.

    That holds for an array. It also holds for a frame if the model was fitted on arrays, so that
    its terms are just numbered, and the frame has no columns of those names.
    """
    if isinstance(data, np.ndarray | Tensor | list | tuple | pd.Series) or is_sparse_input(data):
        return True
    return (
        isinstance(data, pd.DataFrame)
        and not schema.absorbed
        and schema.terms == numbered("x", schema.width)
        and not set(schema.terms) <= set(data.columns)
    )


def array_of_terms(model: LinearRegression, data: Any, options: dict[str, Any]) -> Tensor:
    """Return an array as the model's x, or refuse it if the model's columns are not its terms."""
    if options:
        raise InputError(f"{min(options)}= is for a table with named columns, not for an array.")
    schema = model.fitted_schema
    is_wide_array = schema.is_wide and schema.formula is None and not schema.labels
    names = [column.name for column in schema.columns]
    if schema.absorbed or not (is_wide_array or schema.terms == names):
        raise InputError(
            "This model makes its terms from named columns, so it needs a frame or a path. For an "
            "array of the terms themselves, call model(x)."
        )
    try:
        x = as_features(data, schema, model.linear).detach()
    except TypeError:
        raise InputError("An array to predict must hold only numbers.") from None
    except InputError:
        raise
    except ValueError:
        raise InputError("The rows of an array to predict must have the same length.") from None
    if x.ndim != 2:
        raise InputError(f"An array to predict is rows x features, not shape {tuple(x.shape)}.")
    return x


def indexed_like(data: Any, frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` on the index of `data`, if that has one."""
    return frame.set_axis(data.index) if isinstance(data, pd.DataFrame | pd.Series) else frame
