"""A chunk of a table, as expressions read it."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_linreg.linalg.arrays import as_tensor
from lit_linreg.tables.cells.reading import Floats, Reading
from lit_linreg.tables.formats.part import Chunk
from lit_linreg.terms.expressions import Expression, evaluate
from lit_linreg.terms.labels import meaning


class ChunkCells:
    """The `chosen` rows, or else all. A column is parsed when it is first asked for."""

    device = torch.device("cpu")

    def __init__(
        self,
        readings: Iterable[Reading],
        chunk: Chunk,
        chosen: NDArray[np.int64] | None = None,
        fills: Mapping[str, float] | None = None,
    ) -> None:
        self.chunk = chunk
        self.chosen = np.arange(chunk.size) if chosen is None else chosen
        self._takes_all = chosen is None or np.array_equal(chosen, np.arange(chunk.size))
        self._readings = {each.name: each for each in readings}
        self._fills = fills or {}
        self._parsed: dict[str, Tensor] = {}

    def value(self, expression: Expression) -> Floats:
        return evaluate(expression, self).expand(len(self.chosen)).numpy()

    def numbers(self, column: str) -> Tensor:
        if column not in self._parsed:
            values = self._readings[column].values(self.chunk)
            if not self._takes_all:
                values = values[self.chosen]
            if column in self._fills:
                values = np.where(np.isnan(values), self._fills[column], values)
            self._parsed[column] = as_tensor(values)
        return self._parsed[column]

    def among(self, column: str, levels: Sequence[str]) -> Tensor:
        labels = self._readings[column].labels(self.chunk)
        wanted = set(map(meaning, levels))
        matches = np.array([meaning(name) in wanted for name in labels.names])
        return torch.from_numpy(matches[labels.places[self.chosen]])
