"""`Results` in a checkpoint, as tensors and plain values.

The records are stored by the names of their fields, and rebuilt by the fields' annotations, so a
checkpoint names no class. The same reader takes the contents of a results.json.

Two things are left out. The schema, and with it the names of the terms, is in the state dict
already. The rows that the figures draw are the user's data, and do not belong in a model.
"""

import math
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.results import Results
from lit_linreg.engine.solvers.problem import Orthonormal
from lit_linreg.engine.stats.plot_data import Traces
from lit_linreg.engine.stats.records import Metrics, metrics_record
from lit_linreg.engine.terms.schema import Schema

# An array of at most this many numbers is stored as a list, which is quicker to save and to load.
SMALL = 100

T = TypeVar("T")

_field_types: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def pack_results(results: Results) -> dict[str, Any]:
    """Return the results for our entry in a checkpoint."""
    traces = results.traces
    packer = _Packer()
    stored = {
        member.name: packer.pack(getattr(results, member.name))
        for member in fields(results)
        if member.name not in ("schema", "terms", "traces")
    }
    stored["traces"] = {
        "gaps": packer.pack(traces.gaps),
        "x_mean": packer.pack(traces.x_mean),
        "x_spread": packer.pack(traces.x_spread),
        "is_weighted": traces.is_weighted,
    }
    return stored


def unpack_results(stored: dict[str, Any], schema: Schema) -> Results:
    """Rebuild the results that `pack_results` stored for a model with this schema."""
    traces = Traces.without_rows(schema, **_unpack_fields(Traces, stored["traces"]))
    others = {name: value for name, value in stored.items() if name != "traces"}
    return unpack_record(Results, others, schema=schema, terms=schema.terms, traces=traces)


def unpack_record(kind: type[T], stored: dict[str, Any], **known: Any) -> T:
    """Rebuild a dataclass from its stored fields, and from the `known` ones, which come first.

    A field that is not stored gets its default, and a stored field that it lacks is ignored.
    """
    others = {name: value for name, value in stored.items() if name not in known}
    return kind(**_unpack_fields(kind, others), **known)


class _Packer:
    """Converts records to tensors and plain values, so that a large array is stored only once."""

    def __init__(self) -> None:
        self._large: list[Tensor] = []

    def pack(self, value: Any) -> Any:
        """Return a value with its dataclasses as dicts, and its arrays as tensors or lists."""
        if isinstance(value, Orthonormal):  # Its third field is large, and follows from these.
            return {"centre": self.pack(value.centre), "basis": self.pack(value.basis)}
        if is_dataclass(value):
            return {each.name: self.pack(getattr(value, each.name)) for each in fields(value)}
        if isinstance(value, dict):
            return {key: self.pack(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.pack(item) for item in value]
        if isinstance(value, np.ndarray):
            is_small = 0 < value.size <= SMALL
            return value.tolist() if is_small else self.pack(torch.from_numpy(value))
        if isinstance(value, Tensor):
            if value.untyped_storage().nbytes() > value.nbytes:
                value = value.clone()  # torch would save all of the tensor that it is a view of.
            return self._shared(value) if value.numel() > SMALL else value
        return value.item() if isinstance(value, np.generic) else value

    def _shared(self, tensor: Tensor) -> Tensor:
        """Return the first tensor that had the same values, which torch then saves once."""
        if not tensor.any():  # The baseline's weights may be millions of zeros.
            return tensor.new_zeros(()).expand(tensor.shape)
        for earlier in self._large:
            if earlier.dtype == tensor.dtype and earlier.equal(tensor):
                return earlier
        self._large.append(tensor)
        return tensor


def _unpack_fields(kind: type, stored: dict[str, Any]) -> dict[str, Any]:
    types = _field_types(kind)
    return {name: _unpack(types[name], value) for name, value in stored.items() if name in types}


def _unpack(annotation: Any, value: Any) -> Any:
    """Convert a stored value to the type that a field's annotation names."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if value is None:
        return math.nan if annotation is float else None  # JSON writes NaN as null.
    if origin in (Union, UnionType):
        (kind,) = set(arguments) - {NoneType}
        return _unpack(kind, value)
    if annotation is Tensor:
        return value.cpu().contiguous()
    if annotation == Floats:
        if isinstance(value, Tensor):
            return value.cpu().contiguous().numpy()
        return np.array(value, dtype=np.float64)
    if origin is list:
        return [_unpack(arguments[0], item) for item in value]
    if origin is dict:
        return {key: _unpack(arguments[1], item) for key, item in value.items()}
    if isinstance(annotation, type) and is_dataclass(annotation):
        return _unpack_dataclass(annotation, value)
    return value


def _unpack_dataclass(kind: type, stored: dict[str, Any]) -> Any:
    if kind is Orthonormal:
        return Orthonormal.with_basis(**_unpack_fields(kind, stored))
    if kind is Metrics:  # Its subclass is known by the names of the scores.
        return metrics_record({name: _unpack(Floats, each) for name, each in stored.items()})
    if issubclass(kind, Metrics) and "metrics" not in stored:
        # In results.json, the scores of folds stand among their other fields.
        own_fields = _field_types(kind).keys() - _field_types(Metrics).keys()
        scores = {name: each for name, each in stored.items() if name not in own_fields}
        stored = {**stored, "metrics": scores}
    return unpack_record(kind, stored)
