"""Summing the training rows in the pass that checks them, which spares a large table one pass."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from lit_linreg.linalg.arrays import as_tensor
from lit_linreg.linalg.gram import Gram, shifted_gram
from lit_linreg.linalg.rows import Block, Rows
from lit_linreg.tables.encoding import stacked_values
from lit_linreg.tables.formats.part import Chunk
from lit_linreg.tables.plan import Plan
from lit_linreg.tables.split import Split


class EarlySums:
    """A guess that every row will be used. Only then is the split known before the survey."""

    def __init__(self, plan: Plan, split: Split) -> None:
        self._plan = plan
        self._split = split
        self.gram: Gram | None = None  # once the guess has proved right

    @property
    def possible(self) -> bool:
        """Whether the terms are the columns as they are, with nothing to learn or leave out."""
        plan = self._plan
        learns = plan.formula is not None or any(each.kind == "label" for each in plan.features)
        return not (learns or plan.absorbed or plan.deciding) and not self._split.is_keyed

    def take(self, chunks: Iterable[Chunk]) -> None:
        """`chunks` end early where a value is missing."""
        sizes: list[int] = []
        rows = Rows(
            read=partial(self._blocks, chunks, sizes),
            terms=len(self._plan.features),
            targets=len(self._plan.targets),
        )
        gram = shifted_gram(rows)
        if sum(sizes) == self._plan.source.rows:
            self.gram = gram

    def _blocks(self, chunks: Iterable[Chunk], sizes: list[int]) -> Iterator[Block]:
        plan, before = self._plan, 0
        for chunk in chunks:
            row = before + np.arange(chunk.size)
            train = self._split.members(row, plan.source.rows or 0)["train"]
            values = as_tensor(stacked_values([*plan.features, *plan.targets], chunk, train)).T
            yield Block(x=values[:, : len(plan.features)], y=values[:, len(plan.features) :])
            before += chunk.size
            sizes.append(chunk.size)
