"""Decides whether a table's rows are streamed, stored in memory or stored in the cache."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial

from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.store.array_storage import MAX_SMALL_ENTRIES
from lit_linreg.engine.store.cache import Cache
from lit_linreg.engine.store.narrow_floats import feature_dtype, narrowed
from lit_linreg.engine.store.sparse_store import fill_sparse_store, stored_rows
from lit_linreg.engine.store.storage import (
    Allocate,
    NamedArrays,
    Storage,
    Store,
    Stream,
    allocate_in_memory,
    fill_store,
)
from lit_linreg.engine.store.waiting import all_cores, finishing_together
from lit_linreg.engine.tables.encode import EarlySums, encode_spans, sample_training_rows
from lit_linreg.engine.tables.plan import Plan
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.tables.scan import ScannedTable
from lit_linreg.engine.tables.split import Partition, Split, restore_partition
from lit_linreg.engine.terms.ids import GroupIds, unpack_ids
from lit_linreg.engine.terms.schema import MAX_TERMS, Schema

FLOAT_BYTES = 8


@dataclass(frozen=True, kw_only=True)
class StoragePolicy:
    """Chooses how to keep a table's rows for one fit.

    A table is streamed if the model allows that, its cells are quick to read again, and it is
    large or has absorbed columns. So is a table that several ranks have checked. A frame of plain
    numbers is streamed from the user's own memory, unless it is so small that a copy takes no time.
    Any other table is shuffled into a store, which is in the cache if the table is large, and
    otherwise in memory.

    Attributes:
        split: How to divide the rows into training, validation and test rows.
        streamed: Whether a stream will do, because the model needs no shuffled batches.
        ranks: The processes that share the fit.
        scan_ranks: The processes that share the checking of the table: either all the ranks, or
            this process alone.
        memory_bytes: A table that has a `cache` is large if its encoded rows take more than this.
        cache: Where a large table's store is kept. It is None for a DataFrame, and when several
            ranks share the checking.
    """

    split: Split
    streamed: bool
    ranks: Ranks
    scan_ranks: Ranks
    memory_bytes: float
    cache: Cache | None

    def load(self, read_table: Callable[[], Storage]) -> Storage:
        """Return the table's store from the cache if it is there, or else call `read_table`."""
        if self.cache is None:
            return read_table()
        with finishing_together(self.ranks):
            return self._from_cache(self.cache) or self._read_in_turn(self.cache, read_table)

    def _read_in_turn(self, cache: Cache, read_table: Callable[[], Storage]) -> Storage:
        streams_alone = self.streamed and self.ranks.size == 1
        if streams_alone or cache.input_bytes <= self.memory_bytes:
            return read_table()
        # The first rank on a machine reads the table. The others wait, and then find its store.
        with cache.locked(), all_cores() if self.ranks.size > 1 else nullcontext():
            return self._from_cache(cache) or read_table()

    def early_sums(self, plan: Plan) -> EarlySums | None:
        """Return an accumulator that sums the training rows during the scan, or None.

        It saves one pass, and is made only for a table that a single CPU process will stream.
        """
        rows = plan.source.rows or 0
        sums = EarlySums(plan, self.split, takes_sample=self._is_frame_of_numbers(plan, rows))
        on_one_cpu = self.ranks.size == 1 and self.ranks.device.type == "cpu"
        is_useful = on_one_cpu and sums.possible and self._streams(plan, rows)
        return sums if is_useful else None

    def keep(
        self,
        table: ScannedTable,
        partition: Partition,
        schema: Schema,
        provenance: Provenance,
        early_sums: EarlySums | None,
    ) -> Storage:
        """Return a stream of the scanned table, or encode its rows and return them in a store."""
        plan = table.plan
        if self.scan_ranks.size > 1 or self._streams(plan, partition.rows):
            gram = None if early_sums is None else early_sums.gram
            sample = None
            if gram is None and self._is_frame_of_numbers(plan, partition.rows):
                rows = table.read(plan.names, "Sampling the rows")
                sample = sample_training_rows(plan, partition, rows)
            return Stream.of(
                table=table,
                partition=partition,
                schema=schema,
                provenance=provenance,
                activity="Summing over the rows",
                gram=gram,
                sample=sample,
            )

        fill = partial(_fill_store, table, schema, partition)
        if self.cache is not None and self._is_large(plan, partition.rows):
            arrays = _build_in_cache(
                self.cache,
                fill,
                absorbed_ids=table.absorbed_ids,
                partition=partition,
                schema=schema,
                provenance=provenance,
            )
        else:
            arrays = fill(allocate_in_memory)
        return Store(
            schema=schema,
            provenance=provenance,
            partition=partition,
            absorbed_ids=table.absorbed_ids,
            arrays=stored_rows(arrays, schema),
        )

    def _streams(self, plan: Plan, rows: int) -> bool:
        """Return whether the table is better streamed than stored, if it has `rows` used rows."""
        # Absorbing is quicker in the file's order, where a level's rows tend to lie together.
        prefers_stream = (
            self._is_large(plan, rows) or self._is_frame_of_numbers(plan, rows) or plan.absorbed
        )
        return bool(prefers_stream) and self._may_stream(plan)

    def _is_frame_of_numbers(self, plan: Plan, rows: int) -> bool:
        """Return whether the table is a frame of many rows, whose cells need only be copied.

        Labels, clusters, text and a formula would have to be worked out again on every pass. With
        very many columns, the algebra takes far longer than a store does. Folds are summed most
        accurately from shuffled rows.
        """
        is_frame = self.cache is None and self.scan_ranks.size == 1
        if not is_frame or self.split.folds or plan.absorbed:
            return False
        has_labels = any(parser.kind == "label" for parser in [*plan.features, *plan.targets])
        is_plain = plan.formula is None and not (has_labels or plan.clusters or plan.parses_text)
        columns = len(plan.features)
        is_tall = columns <= min(MAX_TERMS, rows // 2) and not plan.vectors
        return is_plain and is_tall and rows * columns > MAX_SMALL_ENTRIES

    def _may_stream(self, plan: Plan) -> bool:
        # A few passes over plain numbers cost less than shuffling them into a store.
        is_plain = plan.source.typed or (not plan.parses_text and self.ranks.size == 1)
        # Sparse vectors are slow to decode, and a wide fit makes hundreds of passes.
        return self.streamed and is_plain and plan.sparse_entries is None

    def _is_large(self, plan: Plan, rows: int) -> bool:
        """Return whether the table has a cache, and `rows` encoded rows exceed `memory_bytes`."""
        columns = len(plan.names) + 1  # The store also holds each row's number.
        entries = sum(vector.entries for vector in plan.vectors)
        return (
            self.cache is not None and FLOAT_BYTES * rows * (columns + entries) > self.memory_bytes
        )

    def _from_cache(self, cache: Cache) -> Store | None:
        """Return the store that `_build_in_cache` saved for this table, if there is one."""
        entry = cache.load()
        if entry is None:
            return None
        arrays = entry.arrays
        schema = Schema.from_dict(entry.metadata["schema"])
        provenance = Provenance.from_dict(entry.metadata["provenance"])
        partition = restore_partition(self.split, provenance.rows, arrays)
        for name in partition.to_arrays():
            del arrays[name]
        packed_ids = [arrays.pop(f"ids_{column}") for column in range(len(schema.absorbed))]
        return Store(
            schema=schema,
            provenance=provenance,
            partition=partition,
            absorbed_ids=[unpack_ids(packed) for packed in packed_ids],
            arrays=stored_rows(arrays, schema),
        )


def _fill_store(
    table: ScannedTable, schema: Schema, partition: Partition, allocate: Allocate
) -> NamedArrays:
    """Encode the table's rows, and shuffle them into arrays that `allocate` makes."""
    read = partial(encode_spans, table, schema, partition, "Encoding", [range(partition.rows)])
    if table.plan.sparse_entries is None:
        dtype = feature_dtype(table, schema)
        return fill_store((narrowed(chunk, dtype) for chunk in read()), partition, allocate)
    return fill_sparse_store(read, partition, allocate)


def _build_in_cache(
    cache: Cache,
    fill_rows: Callable[[Allocate], NamedArrays],
    absorbed_ids: list[GroupIds],
    partition: Partition,
    schema: Schema,
    provenance: Provenance,
) -> NamedArrays:
    """Shuffle the rows into the cache, and return the store's arrays, mapped from there.

    The schema, the provenance, the split and the absorbed ids are saved too, so that a later run
    need not open the table at all.
    """
    extras = {f"ids_{column}": ids.packed for column, ids in enumerate(absorbed_ids)}
    extras |= partition.to_arrays()

    def fill(allocate: Allocate) -> NamedArrays:
        arrays = fill_rows(allocate)
        for name, extra in extras.items():  # These are copied as they are, not shuffled.
            arrays[name] = allocate(name, extra.shape, extra.dtype)
            arrays[name][:] = extra
        return arrays

    metadata = {"schema": schema.to_dict(), "provenance": asdict(provenance)}
    arrays = cache.build(fill, metadata)
    return {name: array for name, array in arrays.items() if name not in extras}
