"""Reading Parquet files in bounded memory, a part of a row group at a time."""

from collections.abc import Iterator, Mapping

import pyarrow.parquet as pq

from lit_linreg.engine.tables.readers.chunk import Chunk, chunk_rows
from lit_linreg.engine.tables.readers.header import Header, tidy
from lit_linreg.engine.tables.readers.paths import File
from lit_linreg.engine.tables.readers.reader import EmptyFileError, IsMyTurn, Reader


class ParquetReader(Reader):
    """Reads a Parquet file. Ranks that share a pass take its row groups in turn."""

    def __init__(self, file: File) -> None:
        if not file.path.stat().st_size:
            raise EmptyFileError(f"{file} is empty.")
        with _open(file) as parquet:
            schema = parquet.schema_arrow
            rows = parquet.metadata.num_rows
        header = Header(str(file), [tidy(name) for name in schema.names])
        super().__init__(header, types=schema.types, rows=rows)
        self._file = file
        self._field_names: list[str] = schema.names

    def chunks(self, positions: Mapping[str, int], is_my_turn: IsMyTurn) -> Iterator[Chunk]:
        fields = {name: self._field_names[position] for name, position in positions.items()}
        group_end = 0
        with _open(self._file) as parquet:
            for index in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(index)
                start = group_end
                group_end += group.num_rows
                if not is_my_turn():
                    continue
                batches = parquet.iter_batches(
                    batch_size=chunk_rows(_cells_per_row(group)),
                    row_groups=[index],
                    columns=list(fields.values()),
                )
                for batch in batches:
                    columns = {name: batch.column(field) for name, field in fields.items()}
                    yield Chunk(self.header.file, first=start, size=batch.num_rows, columns=columns)
                    start += batch.num_rows


def _open(file: File) -> pq.ParquetFile:
    return pq.ParquetFile(
        file.seekable(),
        # Without a buffer, Arrow holds a whole row group in memory. The buffer is small so that
        # pages bypass it and are copied only once.
        buffer_size=2**14,
        pre_buffer=False,
        # In nanoseconds, the year 9999 in Spark's timestamps would overflow and become 1816.
        coerce_int96_timestamp_unit="us",
    )


def _cells_per_row(group: pq.RowGroupMetaData) -> int:
    """Return the mean number of values in a row, counting every entry of a list."""
    cells: int = sum(group.column(index).num_values for index in range(group.num_columns))
    return cells // max(int(group.num_rows), 1)
