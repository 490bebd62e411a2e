"""Predicting from Python, with no Trainer: a frame, a path or an array in, and a DataFrame out."""

from collections.abc import Iterable, MutableMapping
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor, nn

from lit_linreg.data.batches import Query
from lit_linreg.data.fills import with_fills, without_fills
from lit_linreg.data.table import Table
from lit_linreg.errors import InputError, Note, warn_of
from lit_linreg.linalg.rows import zeros
from lit_linreg.report.spelling import python_errors, python_notes
from lit_linreg.serving.columns import PredictionColumns
from lit_linreg.serving.features import as_features
from lit_linreg.stats.support import SupportCheck
from lit_linreg.terms.effects import Effects
from lit_linreg.terms.schema import Schema, numbered
from lit_linreg.training.record import Record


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
