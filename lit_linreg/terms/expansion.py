"""From stored columns to terms."""

import torch
from torch import Tensor

from lit_linreg.linalg.rows import Block
from lit_linreg.terms.products import Multiplier
from lit_linreg.terms.schema import Schema


class Expander:
    """Makes the terms of stored rows, a batch at a time and on the batch's device."""

    def __init__(self, schema: Schema, device: torch.device) -> None:
        self._terms = (_Dummies if schema.formula is None else Multiplier)(schema, device)
        self._keeps_column = schema.formula is not None and schema.only_column is not None

    def __call__(self, packed: dict[str, Tensor]) -> Block:
        return Block(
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
