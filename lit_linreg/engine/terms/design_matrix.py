"""From stored columns to terms.

A formula's terms for one batch: each factor's columns, and then their products.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import torch
from torch import Tensor

from lit_linreg.engine.linalg.rows import Batch
from lit_linreg.engine.terms.expressions import evaluate
from lit_linreg.engine.terms.formula import Coded, Levels, Polynomial, Spline
from lit_linreg.engine.terms.schema import Schema

# Here a batch is held turned, as (columns, rows), so that each column's values lie together.
Spread = Callable[[Tensor], Tensor]  # a factor's value (rows,) to its columns


class Multiplier:
    """Whatever was learned is put on the device once, so a batch costs no transfer and no wait."""

    def __init__(self, schema: Schema, device: torch.device) -> None:
        assert schema.formula is not None
        numbers = [column for column in schema.columns if column.kind != "label"]
        self._places = {
            column.name: place
            for columns in (numbers, schema.labels)
            for place, column in enumerate(columns)
        }
        self._codes = {
            column.name: {level: code for code, level in enumerate(column.levels)}
            for column in schema.labels
        }
        parts = {_key(part): part for product in schema.formula.coded for part in product}
        self._parts = {key: (part.factor, _spread(part, device)) for key, part in parts.items()}
        self._products = [list(map(_key, product)) for product in schema.formula.coded]

    def __call__(self, packed: dict[str, Tensor]) -> Tensor:
        """(rows, terms)"""
        cells = _StoredCells(packed, self._places, self._codes)
        columns = {}
        for key, (factor, spread) in self._parts.items():
            if isinstance(factor, Levels) and factor.holds == "label":
                columns[key] = spread(cells.codes(factor.column))
            else:
                columns[key] = spread(evaluate(factor.value, cells))
        products = [reduce(_crossed, (columns[key] for key in keys)) for keys in self._products]
        return torch.cat(products).T


@dataclass(frozen=True)
class _StoredCells:
    packed: dict[str, Tensor]
    places: dict[str, int]  # of each column among the numbers, or among the codes
    level_codes: dict[str, dict[str, int]]

    @property
    def device(self) -> torch.device:
        return self.packed["numbers"].device

    def numbers(self, column: str) -> Tensor:
        return self.packed["numbers"][:, self.places[column]].contiguous()

    def codes(self, column: str) -> Tensor:
        return self.packed["codes"][:, self.places[column]]

    def among(self, column: str, levels: Sequence[str]) -> Tensor:
        codes, known = self.codes(column), self.level_codes[column]
        return reduce(torch.logical_or, (codes == known[level] for level in levels))


def _key(part: Coded) -> tuple[str, bool]:
    return part.factor.name, part.without_reference


def _crossed(left: Tensor, right: Tensor) -> Tensor:
    """Each column of one times each of the other, with the left one's changing fastest."""
    return (right[:, None] * left[None]).flatten(0, 1)


def _spread(part: Coded, device: torch.device) -> Spread:
    factor = part.factor
    constant = partial(torch.tensor, dtype=torch.float64, device=device)
    if isinstance(factor, Polynomial):
        return partial(_powers if factor.raw else _orthogonal, factor)
    if isinstance(factor, Spline):
        pieces = constant(factor.pieces).permute(1, 2, 0).contiguous()  # (4, df, knots + 1)
        return partial(_piecewise, constant(factor.knots), pieces)
    if isinstance(factor, Levels):
        ones = torch.eye(len(factor.levels), dtype=torch.float64, device=device)
        # A column for each level, and a last one for an unseen level, whose code is -1.
        table = torch.cat([ones, constant(factor.shares)[:, None]], dim=1)[part.places]
        if factor.holds == "label":
            return lambda codes: table[:, codes]
        return partial(_dummies_by_value, constant(factor.numbers), table)
    return lambda values: values[None]


def _powers(factor: Polynomial, values: Tensor) -> Tensor:
    return torch.stack([values.pow(degree) for degree in range(1, factor.degree + 1)])


def _orthogonal(factor: Polynomial, values: Tensor) -> Tensor:
    scales = factor.scales
    columns = [torch.zeros_like(values), torch.full_like(values, 1 / scales[0])]
    for k, centre in enumerate(factor.centres):
        columns.append(((values - centre) * columns[-1] - scales[k] * columns[-2]) / scales[k + 1])
    return torch.stack(columns[2:])


def _piecewise(knots: Tensor, pieces: Tensor, values: Tensor) -> Tensor:
    stretch = torch.searchsorted(knots, values.contiguous(), right=True)
    past = values - knots[(stretch - 1).clamp(min=0)]
    columns = pieces[3].index_select(1, stretch)
    for power in (2, 1, 0):  # Horner's rule
        columns = torch.addcmul(pieces[power].index_select(1, stretch), columns, past)
    return columns


def _dummies_by_value(numbers: Tensor, table: Tensor, values: Tensor) -> Tensor:
    nearest = torch.searchsorted(numbers, values.contiguous()).clamp(max=len(numbers) - 1)
    return table[:, nearest.masked_fill(numbers[nearest] != values, -1)]


class Expander:
    """Makes the terms of stored rows, a batch at a time and on the batch's device."""

    def __init__(self, schema: Schema, device: torch.device) -> None:
        self._terms = (_Dummies if schema.formula is None else Multiplier)(schema, device)
        self._keeps_column = schema.formula is not None and schema.only_column is not None

    def __call__(self, packed: dict[str, Tensor]) -> Batch:
        return Batch(
            x=self._terms(packed),
            y=packed["y"],
            weight=packed.get("weight"),
            cluster=packed.get("cluster"),
            row=packed.get("row"),
            levels=packed.get("levels"),
            column=packed["numbers"][:, 0] if self._keeps_column else None,
        )


def terms_along(schema: Schema, values: Tensor) -> Tensor:
    """(values, terms): the terms of a model of one column, where that column has these values."""
    packed = {"numbers": values[:, None], "y": values[:, None]}
    return Expander(schema, values.device)(packed).x


class _Dummies:
    """Without a formula: numbers stay as they are, and a level's code becomes dummy terms."""

    def __init__(self, schema: Schema, device: torch.device) -> None:
        self._width = len(schema.terms)
        self._labels: list[tuple[slice, Tensor]] = []
        numbers, start = [], 0
        for column in schema.columns:
            if column.kind == "label":  # a row for each level, and a last one for UNSEEN (-1)
                shares = torch.tensor([column.shares], dtype=torch.float64)
                table = torch.cat([torch.eye(len(column.levels), dtype=torch.float64), shares])
                table = table[:, int(column.reference) :].contiguous().to(device)
                self._labels.append((slice(start, start + table.shape[1]), table))
            else:
                numbers.append(start)
            start += len(column.terms)
        self._numbers = torch.tensor(numbers, dtype=torch.long, device=device)

    def __call__(self, packed: dict[str, Tensor]) -> Tensor:
        x = packed["numbers"]
        if self._labels:
            x = x.new_empty(len(x), self._width).index_copy_(1, self._numbers, x)
            for (terms, table), codes in zip(self._labels, packed["codes"].T, strict=True):
                x[:, terms] = table[codes]
        return x
