"""The two ways of keeping loaded rows: a `Store` holds them, and a `Stream` reads them again.

SGD needs a store, because batches taken in order from a sorted file make it stall or diverge. The
analytic solver and scoring only sum over the rows, so they can stream a table of any size.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from numpy.typing import NDArray

from lit_linreg.engine.linalg.conversion import as_tensor
from lit_linreg.engine.linalg.gram import ShiftedGram
from lit_linreg.engine.linalg.rows import Batch, block_rows
from lit_linreg.engine.store.batches import Batches, Collator, Reiterable, copy_to_device
from lit_linreg.engine.tables.encode import encode_spans
from lit_linreg.engine.tables.encoded_rows import EncodedRows
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.tables.scan import ScannedTable
from lit_linreg.engine.tables.split import Partition, SplitName
from lit_linreg.engine.terms.fixed_effects import Ids
from lit_linreg.engine.terms.schema import Schema


@dataclass(frozen=True, kw_only=True)
class Storage(ABC):
    """Rows that a DataModule has checked and split, and that can be served in batches.

    Attributes:
        schema: The columns, as the rows are encoded.
        provenance: Where the rows came from, and which rows of the input were left out.
        partition: Which split and which fold each row is in.
        absorbed_ids: For each absorbed column, the ids that its codes stand for.
    """

    schema: Schema
    provenance: Provenance
    partition: Partition
    absorbed_ids: Sequence[Ids] = ()

    @abstractmethod
    def batches(self, span: range, collate: Collator, size: int | None = None) -> Iterable[Batch]:
        """Return this rank's share of some rows, as batches that can be iterated many times.

        Args:
            span: The rows to serve: one of `partition.spans`, or the range of all rows.
            collate: Turns encoded rows into a `Batch`.
            size: The most rows in a batch, over all ranks. By default, batches are as large as
                is efficient for a sum. A stream ignores this.
        """


@dataclass(frozen=True, kw_only=True)
class Store(Storage):
    """Rows that were encoded once and shuffled once, held in memory or mapped from the cache.

    The training rows come first, then the validation rows, then the test rows. Every split and
    every batch is therefore a slice of `arrays`.
    """

    arrays: EncodedRows[NDArray[Any]]

    def batches(self, span: range, collate: Collator, size: int | None = None) -> Batches:
        if size is None:
            size = block_rows(collate.terms) * collate.ranks.size
        return Batches.of(self.arrays.map(as_tensor), span=span, size=size, collate=collate)


@dataclass(frozen=True, kw_only=True)
class Stream(Storage):
    """Rows that are read from their table and encoded again on every pass, in the table's order.

    Attributes:
        table: The table, whose usable rows are already known.
        activity: The label of the progress bar during a pass, such as "Scoring".
        gram: The Gram matrix of the training rows, if it was summed while the table was checked.
    """

    table: ScannedTable
    activity: str
    gram: ShiftedGram | None = None

    @classmethod
    def of(
        cls,
        table: ScannedTable,
        partition: Partition,
        schema: Schema,
        provenance: Provenance,
        activity: str,
        gram: ShiftedGram | None = None,
    ) -> "Stream":
        """Return a stream of `table`, taking the ids of the absorbed columns from the table."""
        return cls(
            schema=schema,
            provenance=provenance,
            partition=partition,
            absorbed_ids=table.absorbed_ids,
            table=table,
            activity=activity,
            gram=gram,
        )

    def batches(self, span: range, collate: Collator, size: int | None = None) -> Iterable[Batch]:
        return Reiterable(partial(self._read, [span], collate))

    def read_all_splits(self, collate: Collator) -> Iterator[tuple[SplitName, Batch]]:
        """Yield this rank's share of all rows in one pass, each block with its split's name."""
        spans = [span for span in self.partition.spans.values() if span]
        for block in self._read(spans, collate):
            assert block.row is not None
            # A block lies within one split, so its first row tells which.
            members = self.partition.members(block.row[:1].cpu().numpy())
            (name,) = (name for name, found in members.items() if len(found))
            yield name, block

    def _read(self, spans: list[range], collate: Collator) -> Iterator[Batch]:
        encoded = encode_spans(
            self.table, self.schema, self.partition, self.activity, spans, collate.ranks
        )
        chunks = (chunk.map(as_tensor) for chunk in encoded)
        # Labels become dummy terms in `collate`, so a whole chunk at once could be very large.
        step = block_rows(collate.terms)
        slices = (
            chunk.slice(start, start + step)
            for chunk in chunks
            for start in range(0, len(chunk), step)
        )
        return map(collate, copy_to_device(slices, collate.ranks.device))
