"""A run's machine-readable files: results.json, the coefficients, model.json and influence.csv.

docs/reference/files.md describes their formats, which other programs rely on.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from lit_linreg.engine.files import CsvWriter, replacing, write_text
from lit_linreg.engine.locations import Location
from lit_linreg.engine.report.coefficient_file import write_coefficients
from lit_linreg.engine.report.coefficients import lists_weights
from lit_linreg.engine.report.folder import COEFFICIENTS_CSV, COEFFICIENTS_PARQUET, RESULTS
from lit_linreg.engine.stats.records import Scored, plain
from lit_linreg.engine.terms.formula import fields_of
from lit_linreg.engine.terms.schema import Column, Schema, grouping_name

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

INFLUENCE = "influence.csv"
MODEL = "model.json"
# The format of a model.json that leaves out the weights, or has a wide formula with a cross. An
# unseen level adds nothing to such a cross, whereas earlier formats give it the shares.
WIDE_MODEL_FORMAT = 4


def write_documents(folder: Path, results: Results, schema: Schema) -> None:
    """Write results.json, model.json and the coefficients, as CSV or Parquet, into `folder`."""
    write_json(folder / RESULTS, results.to_dict())
    model = _model_document(results, schema)
    if lists_weights(results):
        with _csv_file(folder / COEFFICIENTS_CSV) as writer:
            writer.write_frame(results.to_frame())
        write_json(folder / MODEL, model)
    else:
        write_coefficients(folder / COEFFICIENTS_PARQUET, results)
        # The model may have a million levels, and only JSON without indentation is written quickly.
        write_text(folder / MODEL, json.dumps(model, ensure_ascii=False) + "\n")


def write_influence(folder: Path, results: Results) -> None:
    """Write influence.csv, with each training row's residual, leverage and Cook's distance.

    Nothing is written unless the fit kept these values for every row. With several targets, the
    rows are repeated for each target, and a further column names it.
    """
    table = results.traces.influence
    if table is None:
        return
    with _csv_file(folder / INFLUENCE) as writer:
        for target, name in enumerate(results.targets):
            columns = {
                "row": table.row,
                "residual": table.residual[:, target],
                "leverage": table.leverage,
                "cooks_distance": table.cooks_distance[:, target],
            }
            frame = pd.DataFrame(columns, copy=False)
            if len(results.targets) > 1:
                frame["target"] = name
            writer.write_frame(frame, header=target == 0)


def write_json(path: Location, value: object) -> None:
    """Write `value` atomically as JSON. It may hold dataclasses and arrays; NaN becomes null."""
    write_text(path, json.dumps(plain(value), indent=1, ensure_ascii=False) + "\n")


@contextmanager
def _csv_file(path: Path) -> Iterator[CsvWriter]:
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        yield CsvWriter(file, line_end=os.linesep)


def _model_document(results: Results, schema: Schema) -> dict[str, Any]:
    """Return the content of model.json, which lets a program predict without this package.

    Its values are plain already, because `plain` would take seconds over a million levels.
    """
    saved = results.sgd or results.analytic
    is_listed = lists_weights(results)
    columns = _listed_columns(schema) if is_listed else schema.columns
    document = {
        "format": _model_format(schema) if is_listed else WIDE_MODEL_FORMAT,
        "targets": results.targets,
        "columns": [_column_entry(column, schema) for column in columns],
        "terms": list(results.terms) if is_listed else None,
        "weight": plain(saved.weight) if is_listed else None,
        "bias": plain(saved.bias),
    }
    if not is_listed:
        document["coefficients"] = COEFFICIENTS_PARQUET
        document["solver"] = results.solver
    if schema.formula is not None:
        document["formula"] = schema.formula.text
        document["factors"] = list(map(fields_of, schema.formula.factors))
        document["products"] = schema.formula.recipes if is_listed else None
        document["originals"] = plain(_original_entries(schema, saved))
    if schema.formula is not None and not is_listed:
        document["product_columns"] = [
            {factor: indices.tolist() for factor, indices in product.items()}
            for product in schema.formula.product_indices
        ]
    if schema.classes is not None:  # The prediction is the class of the highest target.
        document["classes"] = {"name": schema.classes.name, "values": schema.classes.values}
    if schema.absorbed:  # The effects themselves are in effects.csv.
        document["absorbed"] = schema.absorbed
    if schema.pairs:
        document["pairs"] = {grouping_name(pair): pair for pair in schema.pairs}
    if schema.timeline is not None and schema.timeline.lags:
        lags = [{"name": lag.name, **asdict(lag)} for lag in schema.timeline.lags]
        document["timeline"] = asdict(schema.timeline) | {"lags": lags}
    return document


def _listed_columns(schema: Schema) -> Iterator[Column]:
    """Yield the columns with each entry of a vector as a column of its own."""
    for column in schema.columns:
        if column.entry_name:
            entries = schema.groups[column.name]
            yield from map(Column, islice(schema.terms, entries.start, entries.stop))
        else:
            yield column


def _model_format(schema: Schema) -> int:
    """Return the lowest format whose recipe would predict correctly."""
    if schema.formula is not None and schema.is_wide and schema.formula.crosses:
        return WIDE_MODEL_FORMAT
    if schema.pairs or (schema.formula is not None and schema.formula.needs_format_3):
        return 3
    if schema.timeline is not None and schema.timeline.lags:
        return 3
    has_na_values = any(notation.na_values for notation in schema.notations.values())
    return 2 if has_na_values or schema.formula is not None or schema.absorbed else 1


def _original_entries(schema: Schema, saved: Scored) -> list[dict[str, Any] | None]:
    """Say for each target how to convert a prediction of log(y) back to y, or None if no log."""
    if saved.smearing is None:
        return [None] * len(schema.targets)
    return [
        None if original is None else asdict(original) | {"smearing": smearing}
        for original, smearing in zip(schema.originals, saved.smearing, strict=True)
    ]


def _column_entry(column: Column, schema: Schema) -> dict[str, Any]:
    if column.entry_name:
        return {"name": column.name, "kind": "vector", "width": column.width}
    notation = schema.notation(column.name)
    entry: dict[str, Any] = {"name": column.name, "kind": column.kind}
    if notation.unit:
        entry["unit"] = notation.unit
    if notation.na_values:
        entry["na_values"] = notation.na_values
    if schema.formula is not None and schema.formula.may_lack(column.name):
        entry["optional"] = True
    if column.kind != "label":
        return entry | {"fill": column.fill}
    if schema.formula is not None:  # The levels are listed under the formula's "factors".
        return entry
    first_coded = 1 if column.reference else 0  # A reference level comes first, and has no term.
    return entry | {
        "reference": column.levels[0] if column.reference else None,
        "levels": column.levels[first_coded:],
        "shares": column.shares[first_coded:],
    }
