"""results.json, coefficients.csv and model.json.

influence.csv: the leverage and Cook's distance of every training row.
"""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from lit_linreg.engine.files import replacing, spreadsheet_text, write_text
from lit_linreg.engine.stats.metrics import Scored
from lit_linreg.engine.stats.records import plain
from lit_linreg.engine.terms.formula import Formula
from lit_linreg.engine.terms.schema import Column, Schema

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(plain(value), indent=1, ensure_ascii=False) + "\n")


def write_documents(folder: Path, results: Results, schema: Schema) -> None:
    write_json(folder / "results.json", results.to_dict())
    frame = results.to_frame()
    frame[["target", "term"]] = frame[["target", "term"]].map(spreadsheet_text)
    write_text(folder / "coefficients.csv", frame.to_csv(index=False))
    served = results.sgd or results.analytic
    model = {
        "format": _model_format(schema),
        "targets": results.targets,
        "columns": [_column(column, schema) for column in schema.columns],
        "terms": results.terms,
        "weight": served.weight,
        "bias": served.bias,
    }
    if schema.formula is not None:
        model |= _formula(schema.formula) | {"originals": _originals(schema, served)}
    if schema.absorbed:  # their effects are in effects.csv
        model["absorbed"] = schema.absorbed
    write_json(folder / "model.json", model)


def _model_format(schema: Schema) -> int:
    """1 wherever a reader of format 1 would serve the model rightly."""
    has_na_values = any(notation.na_values for notation in schema.notations.values())
    return 2 if has_na_values or schema.formula is not None or schema.absorbed else 1


def _formula(formula: Formula) -> dict[str, Any]:
    return {
        "formula": formula.text,
        "factors": [asdict(factor) for factor in formula.factors],
        "products": formula.recipes,
    }


def _originals(schema: Schema, served: Scored) -> list[dict[str, Any] | None]:
    if served.smearing is None:
        return [None] * len(schema.targets)
    pairs = zip(schema.originals, served.smearing, strict=True)
    return [None if each is None else asdict(each) | {"smearing": factor} for each, factor in pairs]


def _column(column: Column, schema: Schema) -> dict[str, Any]:
    notation = schema.notation(column.name)
    entry: dict[str, Any] = {"name": column.name, "kind": column.kind}
    if notation.unit:
        entry["unit"] = notation.unit
    if notation.na_values:
        entry["na_values"] = notation.na_values
    if column.kind != "label":
        return entry | {"fill": column.fill}
    if schema.formula is not None:  # its factors have the levels
        return entry
    first = int(column.reference)
    return entry | {
        "reference": column.levels[0] if first else None,
        "levels": column.levels[first:],
        "shares": column.shares[first:],
    }


INFLUENCE = "influence.csv"


def write_influence(folder: Path, results: Results) -> None:
    """Only where every row was kept. Several targets follow one another, in a further column."""
    table = results.traces.influence
    if table is None:
        return
    path = folder / INFLUENCE
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        for target, name in enumerate(results.targets):
            columns = {
                "row": table.row,
                "residual": table.residual[:, target],
                "leverage": table.leverage,
                "cooks_distance": table.cooks_distance[:, target],
            }
            frame = pd.DataFrame(columns, copy=False)
            if len(results.targets) > 1:
                frame["target"] = spreadsheet_text(name)
            frame.to_csv(file, index=False, header=target == 0)
