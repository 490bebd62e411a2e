"""Filling missing numbers, or not, whatever the fit did."""

from dataclasses import replace
from typing import Any

from lit_linreg.errors import InputError
from lit_linreg.terms.schema import Schema


def with_fills(schema: Schema, trained_on: dict[str, Any]) -> Schema:
    """A missing number or date takes the mean of the training rows."""
    unfilled = [each.name for each in schema.columns if each.kind != "label" and each.fill is None]
    if not unfilled:
        return schema
    if schema.formula is None and "means" not in trained_on:
        raise InputError(
            "--data.missing mean needs the means of the training rows, which this state dict "
            "lacks. Load the model from its checkpoint."
        )
    if schema.formula is None:
        means = dict(zip(schema.terms, trained_on["means"], strict=True))
    else:
        means = schema.formula.means
    columns = [
        replace(each, fill=means[each.name]) if each.name in unfilled else each
        for each in schema.columns
    ]
    return replace(schema, columns=tuple(columns))


def without_fills(schema: Schema) -> Schema:
    return replace(schema, columns=tuple(replace(each, fill=None) for each in schema.columns))
