"""The columns of a table of predictions.

Predicting from Python, with no Trainer: a frame, a path or an array in, and a DataFrame out.

What the model's `forward` takes.
"""

from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor, nn

from lit_linreg.data.table import Table
from lit_linreg.engine.linalg.arrays import column_names
from lit_linreg.engine.linalg.rows import Batch, zeros
from lit_linreg.engine.stats.diagnostics.extrapolation import SupportCheck
from lit_linreg.engine.store.batches import Query
from lit_linreg.engine.tables.cells.labels import plain
from lit_linreg.engine.terms.fixed_effects import Effects
from lit_linreg.engine.terms.schema import Schema, numbered, with_fills, without_fills
from lit_linreg.errors import InputError, Note, listing, python_errors, python_notes, warn_of
from lit_linreg.training.record import Record


class PredictionColumns:
    """The columns that were kept, then for each target its prediction and perhaps its interval.

    A target that is log(y) has these for y as well.
    """

    def __init__(self, schema: Schema, record: Record, level: float | None, loss: str) -> None:
        if level is not None and not 0 < level < 1:
            raise InputError(f"--interval is a level between 0 and 1, such as 0.95, not {level:g}.")
        if level is not None and loss != "mse":
            raise InputError(
                f"--interval is for least squares, not --model.loss {loss}. For a range, fit two "
                "quantiles: --model.loss quantile with --model.quantile 0.05, and with 0.95."
            )
        if level is not None and schema.absorbed:
            raise InputError(
                "--interval needs the errors of the absorbed effects, which are not computed. With "
                "up to 5,000 levels, fit them as labels (--data.categorical)."
            )
        if level is not None and record.uncertainty is None:
            raise InputError(
                "--interval needs standard errors, and this model has none: it has a penalty, no "
                "degrees of freedom or a single cluster, or its fit did not finish."
            )
        self._schema = schema
        self._uncertainty = record.uncertainty
        self._level = level
        self._smearing = record.smearing
        self.notes: list[Note] = []
        logged = [each.name for each in schema.originals if each is not None]
        if logged and record.smearing is None:
            message = (
                f"No prediction in the units of {listing(logged)}: that takes a fit that has "
                "finished, with AnalyticSolution among its callbacks."
            )
            self.notes.append(Note("rows_not_predicted", message))

    def table(self, query: Query, prediction: Tensor) -> pa.Table:
        values = {"predicted": prediction}  # each (rows, targets)
        if self._level is not None and self._uncertainty is not None:
            rows = Batch(query.x, prediction, query.weight)
            values["lower"], values["upper"] = self._uncertainty.interval(rows, self._level)
        columns = {name: plain(array) for name, array in query.kept.items()}
        for name, on_device in self._named(values):
            if name in query.kept:
                raise InputError(f"--keep {name} clashes with the output column of that name.")
            column = on_device.cpu()
            columns[name] = pa.array(column.numpy(), mask=(~column.isfinite()).numpy())
        return pa.table(columns)

    def _named(self, values: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        schema = self._schema
        for place, (target, original) in enumerate(
            zip(schema.targets, schema.originals, strict=True)
        ):
            for stem, table in values.items():
                yield f"{stem}_{target}", table[:, place]
            if original is None or self._smearing is None:
                continue
            for stem, table in values.items():
                # The ends of an interval are quantiles, which are just transformed back.
                smearing = self._smearing[place] if stem == "predicted" else 1.0
                yield f"{stem}_{original.name}", original.undo(table[:, place], smearing)


def as_features(x: Any, schema: Schema, layer: nn.Linear) -> Tensor:
    """Rows of terms in float64, on the layer's device.

    They are checked, because broadcasting would accept a wrong shape and give a wrong answer.
    """
    if not isinstance(x, Tensor):
        schema.check_order(column_names(x))
        x = torch.as_tensor(np.array(x))
    terms = layer.in_features
    if x.ndim == 1 and terms == 1:
        x = x[:, None]
    if x.ndim == 0 or x.shape[-1] != terms:
        raise InputError(f"The model takes rows of {terms} terms, not shape {tuple(x.shape)}.")
    features: Tensor = x.to(layer.weight.device, torch.float64)
    return features


class Model(Protocol):
    linear: nn.Linear
    record: Record
    trained_on: dict[str, Any]

    @property
    def hparams(self) -> MutableMapping[str, Any]: ...

    @property
    def fitted_schema(self) -> Schema: ...

    def absorbed_effects(self) -> Effects | None: ...

    def __call__(self, x: Tensor) -> Tensor: ...


def predict_frame(
    model: Model, data: Any, level: float | None, options: dict[str, Any]
) -> pd.DataFrame:
    with python_errors(), torch.no_grad():
        schema, record, device = model.fitted_schema, model.record, model.linear.weight.device
        columns = PredictionColumns(schema, record, level, model.hparams.get("loss", "mse"))
        queries, notes = _queries(model, data, options)
        support = record.support
        check = None if support is None else SupportCheck(support, schema, device)
        tables = []
        for query in queries:
            x = query.x.to(device)
            if check is not None:
                check.add(x, query.levels)
            predicted = model(x) if query.offset is None else model(x) + query.offset.to(device)
            tables.append(columns.table(query, predicted))
    if check is not None:
        notes += check.notes()
    warn_of(python_notes([*notes, *columns.notes, *record.cautions()]), stacklevel=3)
    return _indexed_like(data, pa.concat_tables(tables, promote_options="permissive").to_pandas())


def terms_frame(model: Model, data: Any, options: dict[str, Any]) -> pd.DataFrame:
    with python_errors():
        queries, notes = _queries(model, data, options)
        terms = torch.cat([query.x for query in queries]).cpu().numpy()
    warn_of(python_notes(notes), stacklevel=3)
    return _indexed_like(data, pd.DataFrame(terms, columns=model.fitted_schema.terms))


def _queries(
    model: Model, data: Any, options: dict[str, Any]
) -> tuple[Iterable[Query], list[Note]]:
    schema = model.fitted_schema
    if isinstance(data, dict):  # of columns
        data = pd.DataFrame({name: np.atleast_1d(column) for name, column in data.items()})
    if isinstance(data, pd.DataFrame) and len(data) == 0:
        return [Query(zeros(0, len(schema.terms)), weight=None, kept={})], []
    if _goes_by_position(data, schema):
        if options:
            raise InputError(
                f"{min(options)}= is for a table with named columns, not for an array."
            )
        return [Query(_array_of_terms(data, model), weight=None, kept={})], []
    options = dict(options)
    keep = options.pop("keep", None)
    table = Table(data, **options)
    table.keep = keep
    if "missing" in options:
        filled = table.missing == "mean"
        schema = with_fills(schema, model.trained_on) if filled else without_fills(schema)
    return table.queries(schema, model.absorbed_effects()), list(table.notes)


def _goes_by_position(data: Any, schema: Schema) -> bool:
    """An array does; and so does a frame whose names a model of arrays cannot know."""
    if isinstance(data, np.ndarray | Tensor | list | tuple | pd.Series):
        return True
    unnamed = schema.terms == numbered("x", len(schema.terms))
    return (
        unnamed
        and not schema.absorbed
        and isinstance(data, pd.DataFrame)
        and not set(schema.terms) <= set(data.columns)
    )


def _array_of_terms(data: Any, model: Model) -> Tensor:
    schema = model.fitted_schema
    if schema.absorbed or schema.terms != [column.name for column in schema.columns]:
        raise InputError(
            "This model makes its terms from named columns, so it needs a frame or a path. For an "
            "array of the terms themselves, call model(x)."
        )
    try:
        x = as_features(data, schema, model.linear).detach()
    except TypeError:
        raise InputError("An array to predict must hold only numbers.") from None
    if x.ndim != 2:
        raise InputError(f"An array to predict is rows x features, not shape {tuple(x.shape)}.")
    return x


def _indexed_like(data: Any, frame: pd.DataFrame) -> pd.DataFrame:
    return frame.set_axis(data.index) if isinstance(data, pd.DataFrame | pd.Series) else frame
