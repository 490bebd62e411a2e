"""Parquet, read a piece of a row group at a time."""

from collections.abc import Callable, Iterator

import pyarrow.parquet as pq

from lit_linreg.tables.formats.files import File
from lit_linreg.tables.formats.part import Chunk, EmptyFileError, Part, chunk_rows
from lit_linreg.tables.names import Header, tidy


def parquet_part(file: File) -> Part:
    if not file.path.stat().st_size:
        raise EmptyFileError(f"{file} is empty.")
    with _opened(file) as parquet:
        fields = parquet.schema_arrow
        rows = parquet.metadata.num_rows

    def read(places: dict[str, int], mine: Callable[[], bool]) -> Iterator[Chunk]:
        stored = {name: fields.names[place] for name, place in places.items()}
        end = 0
        with _opened(file) as parquet:
            for number in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(number)
                start = end
                end += group.num_rows
                if not mine():
                    continue
                step = chunk_rows(_cells_in_a_row(group))
                for batch in parquet.iter_batches(step, [number], list(stored.values())):
                    columns = {name: batch.column(field) for name, field in stored.items()}
                    yield Chunk(str(file), start, batch.num_rows, columns)
                    start += batch.num_rows

    return Part(Header(str(file), [tidy(name) for name in fields.names]), read, fields.types, rows)


def _opened(file: File) -> pq.ParquetFile:
    return pq.ParquetFile(
        file.seekable(),
        # With no buffer a whole row group is held. Pages bypass a small one, and are copied once.
        buffer_size=2**14,
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",  # in nanoseconds, Spark's year 9999 wraps round to 1816
    )


def _cells_in_a_row(group: pq.RowGroupMetaData) -> int:
    """A list counts for all of its entries."""
    cells: int = sum(group.column(place).num_values for place in range(group.num_columns))
    return cells // max(int(group.num_rows), 1)
