"""Summing the Gram matrix of the training rows while they are checked, to save a pass.

This is only an optimisation, for a large table that the analytic solver streams.
"""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from lit_linreg.engine.linalg.conversion import as_tensor
from lit_linreg.engine.linalg.gram import ShiftedGram, shifted_gram
from lit_linreg.engine.linalg.rows import Batch, Rows
from lit_linreg.engine.tables.encode import stack_columns
from lit_linreg.engine.tables.plan import Plan
from lit_linreg.engine.tables.readers.chunk import Chunk
from lit_linreg.engine.tables.split import PositionalPartition, Split


class EarlySums:
    """Sums the Gram matrix of the training rows during the scan, guessing that all rows are used.

    The split depends on the number of used rows, which is known only after the scan. If a row turns
    out to be unusable, the guess was wrong and the sums are discarded.

    Attributes:
        gram: The Gram matrix, or None unless the guess has proved right.
    """

    def __init__(self, plan: Plan, split: Split) -> None:
        self._plan = plan
        self._split = split
        self._rows_seen = 0
        self.gram: ShiftedGram | None = None

    @property
    def possible(self) -> bool:
        """Whether the terms are the columns as they are, and the split needs only the row count."""
        plan = self._plan
        has_labels = any(parser.kind == "label" for parser in plan.features)
        terms_are_columns = plan.formula is None and not has_labels and not plan.absorbed
        return terms_are_columns and not plan.selectors and not self._split.is_keyed

    def take(self, chunks: Iterable[Chunk]) -> None:
        """Sum the chunks that `scan_table` passes on. They end early if a value is missing."""
        self._rows_seen = 0
        rows = Rows(
            read=partial(self._training_batches, chunks),
            terms=len(self._plan.features),
            targets=len(self._plan.targets),
        )
        gram = shifted_gram(rows)
        if self._rows_seen == self._plan.source.rows:
            self.gram = gram

    def _training_batches(self, chunks: Iterable[Chunk]) -> Iterator[Batch]:
        plan = self._plan
        partition = PositionalPartition(self._split, plan.source.rows or 0)
        terms = len(plan.features)
        for chunk in chunks:
            train = partition.members(self._rows_seen + np.arange(chunk.size))["train"]
            values = as_tensor(stack_columns([*plan.features, *plan.targets], chunk, train)).T
            yield Batch(x=values[:, :terms], y=values[:, terms:])
            self._rows_seen += chunk.size
