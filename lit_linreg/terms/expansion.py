"""From stored columns to terms."""

import torch
from torch import Tensor

from lit_linreg.linalg.rows import Block
from lit_linreg.terms.schema import Schema


class Expander:
    """Turns level codes into dummy terms, a batch at a time and on the batch's device."""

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

    def __call__(self, packed: dict[str, Tensor]) -> Block:
        x = packed["numbers"]
        if self._labels:
            x = x.new_empty(len(x), self._width).index_copy_(1, self._numbers, x)
            for (terms, table), codes in zip(self._labels, packed["codes"].T, strict=True):
                x[:, terms] = table[codes]
        return Block(x, packed["y"], packed.get("weight"), packed.get("cluster"), packed.get("row"))
