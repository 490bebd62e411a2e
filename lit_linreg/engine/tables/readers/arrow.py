"""Reading the formats whose columns arrive as typed Arrow arrays.

Parquet is read in bounded memory, one chunk at a time, unless it is inside a zip. The others are
held whole in memory: users' DataFrames, Feather, JSON lines, and the files of `readstat.py`.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet as pq

from lit_linreg.engine.tables.readers.chunk import (
    Chunk,
    EmptyFileError,
    IsMyTurn,
    Reader,
    chunk_rows,
)
from lit_linreg.engine.tables.readers.header import Header, name_key, tidy
from lit_linreg.engine.tables.readers.paths import File
from lit_linreg.errors import InputError

# What messages call a table that was given as a frame.
FRAME_NAME = "the DataFrame"
LONGEST_JSON_LINE = 2**24  # bytes
_IPC_STREAM_MAGIC = b"\xff\xff\xff\xff"


class ParquetReader(Reader):
    """Reads a Parquet file. If several ranks divide the reading, they take row groups in turn."""

    def __init__(self, file: File) -> None:
        if not file.size:
            raise EmptyFileError(f"{file} is empty.")
        with _open_parquet(file) as parquet:
            schema = parquet.schema_arrow
            rows = parquet.metadata.num_rows
        header = Header(str(file), [tidy(name) for name in schema.names])
        categories = _pandas_categories(schema)
        types = [
            pa.dictionary(pa.int32(), each.type) if each.name in categories else each.type
            for each in schema
        ]
        super().__init__(header, types=types, rows=rows)
        self._file = file
        self._field_names: list[str] = schema.names

    def chunks(self, positions: Mapping[str, int], is_my_turn: IsMyTurn) -> Iterator[Chunk]:
        fields = {name: self._field_names[position] for name, position in positions.items()}
        group_end = 0
        with _open_parquet(self._file) as parquet:
            for index in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(index)
                start = group_end
                group_end += group.num_rows
                if not is_my_turn():
                    continue
                batches = parquet.iter_batches(
                    batch_size=chunk_rows(_cells_per_row(group)),
                    row_groups=[index],
                    columns=list(dict.fromkeys(fields.values())),
                )
                for batch in batches:
                    columns = {name: batch.column(field) for name, field in fields.items()}
                    yield Chunk(self.header.file, first=start, size=batch.num_rows, columns=columns)
                    start += batch.num_rows


class Codes(NamedTuple):
    """The numbers that a file stores for a column, and the column's entry in `Header.coded`."""

    numbers: pa.Array
    is_usable: bool


class ArrowReader(Reader):
    """Reads an Arrow table in memory, by slicing it into chunks.

    Args:
        file: What messages call the table.
        table: The whole table.
        on_request: Columns that are used only if the user names them.
        codes: The `Chunk.codes` of all the rows, by the position of the column.
    """

    def __init__(
        self,
        file: str,
        table: pa.Table,
        on_request: Collection[str] = (),
        codes: Mapping[int, Codes] | None = None,
    ) -> None:
        self._codes = codes or {}
        names = [tidy(name) for name in table.column_names]
        header = Header(
            file,
            names,
            on_request,
            coded={names[at]: each.is_usable for at, each in self._codes.items()},
        )
        super().__init__(header, types=table.schema.types, rows=table.num_rows)
        self._table = table
        # The entries of lists count as cells too. Their number is estimated at four bytes each.
        nested = [column for column in table.columns if pa.types.is_nested(column.type)]
        entries_per_row = sum(column.nbytes // 4 for column in nested) // max(table.num_rows, 1)
        self._chunk_rows = chunk_rows(table.num_columns + entries_per_row)

    def chunks(self, positions: Mapping[str, int], is_my_turn: IsMyTurn) -> Iterator[Chunk]:
        for start in range(0, self._table.num_rows, self._chunk_rows):
            if is_my_turn():
                piece = self._table.slice(start, self._chunk_rows)
                columns = {name: _one_array(piece.column(at)) for name, at in positions.items()}
                codes = {
                    name: self._codes[at].numbers.slice(start, self._chunk_rows)
                    for name, at in positions.items()
                    if at in self._codes
                }
                yield Chunk(
                    self.header.file, first=start, size=len(piece), columns=columns, codes=codes
                )


class ArrowFrame(Protocol):
    """A frame of polars, DuckDB, pyarrow or any other library with Arrow's stream interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


def as_frame(frame: object) -> pd.DataFrame | pa.Table:
    """Return a user's frame in a form that can be read many times, or raise if it is no frame.

    An `ArrowFrame` becomes an Arrow table. A pandas DataFrame is returned as it is, because its
    index and its columns of Python objects need the handling in `frame_reader`.
    """
    if isinstance(frame, pd.DataFrame):
        return frame
    if hasattr(frame, "__arrow_c_stream__"):
        try:
            return pa.table(frame)
        except (pa.ArrowException, TypeError) as error:
            # A single column has the stream interface too, but it has no columns.
            if hasattr(frame, "columns"):
                raise InputError(unsupported_type("The frame", error)) from None
    raise InputError(
        "A table must be a path, or a data frame of pandas, polars or Arrow, not "
        f"{type(frame).__name__}. For a lazy frame, call collect() first. For arrays, use Arrays."
    )


def frame_reader(frame: pd.DataFrame | pa.Table) -> ArrowReader:
    """Return a reader of a pandas DataFrame or an Arrow table.

    A named pandas index becomes a column, unless a column has that name already. It is used only
    if the user names it.
    """
    if not isinstance(frame, pd.DataFrame):
        return ArrowReader(FRAME_NAME, frame)
    names = [tidy(str(name)) for name in frame.columns]
    arrays = [to_arrow(frame.iloc[:, position]) for position in range(len(names))]
    taken = set(map(name_key, names))
    index_names = []
    for level, name in enumerate(frame.index.names):
        if name is not None and name_key(str(name)) not in taken:
            index_names.append(tidy(str(name)))
            arrays.append(to_arrow(frame.index.get_level_values(level).to_series()))
    table = pa.table(arrays, names=[*names, *index_names])
    return ArrowReader(FRAME_NAME, table, on_request=index_names)


def feather_reader(file: File) -> ArrowReader:
    """Load a Feather file, or an Arrow IPC stream such as Hugging Face's datasets save."""
    with file.open() as stream:
        if stream.read(4) == _IPC_STREAM_MAGIC:
            stream.seek(0)
            return ArrowReader(str(file), pa.ipc.open_stream(stream).read_all())
    return ArrowReader(str(file), pyarrow.feather.read_table(file.seekable(), memory_map=False))


def json_lines_reader(file: File) -> ArrowReader:
    """Load a file with a JSON object on each line. Nested fields become columns such as `a.b`."""
    with file.open() as stream:
        text = stream.read()
    if not text or text.isspace():
        raise EmptyFileError(f"{file} is empty.")
    options = pyarrow.json.ReadOptions(block_size=LONGEST_JSON_LINE)
    try:
        table = pyarrow.json.read_json(pa.py_buffer(text), options)
    except pa.ArrowException as error:
        raise InputError(
            f"{file} cannot be read as JSON lines, with an object on each line and one type for "
            f'each field: {error}. Convert other JSON with pandas.read_json(path).to_csv("t.csv").'
        ) from None
    while any(pa.types.is_struct(dtype) for dtype in table.schema.types):
        table = table.flatten()
    return ArrowReader(str(file), table)


def unsupported_type(table: str, error: Exception) -> str:
    """Return the message about a table with a column that Arrow cannot hold."""
    if "_pl" in str(error) or "64 bits" in str(error):
        return (
            f"{table} has a column of 128-bit integers (Int128 or UInt128 in polars), which Arrow "
            "cannot read. Cast it to Int64 or String, or leave it out."
        )
    return f"{table} uses a feature that Arrow cannot read: {error}."


def _open_parquet(file: File) -> pq.ParquetFile:
    return pq.ParquetFile(
        file.seekable(),
        # Without a buffer, Arrow holds a whole row group in memory. The buffer is small so that
        # pages bypass it and are copied only once.
        buffer_size=2**14,
        # At a URL, a request for each page would be slow, so a row group's columns come together.
        pre_buffer=file.is_remote,
        # In nanoseconds, the year 9999 in Spark's timestamps would overflow and become 1816.
        coerce_int96_timestamp_unit="us",
    )


def _pandas_categories(schema: pa.Schema) -> set[str]:
    """Return the columns that pandas saved from categories, and that Parquet reads as plain ones.

    Parquet gives back a category of text as a dictionary, but not one of numbers or dates.
    """
    try:
        described = (schema.pandas_metadata or {})["columns"]
        names = {each["field_name"] for each in described if each["pandas_type"] == "categorical"}
    except (ValueError, KeyError, TypeError):  # There is no description, or it is not pandas'.
        return set()
    plain = [each for each in schema if pa.types.is_primitive(each.type)]
    return {each.name for each in plain if each.name in names}


def _cells_per_row(group: pq.RowGroupMetaData) -> int:
    """Return the mean number of values in a row, counting every entry of a list."""
    cells: int = sum(group.column(index).num_values for index in range(group.num_columns))
    return cells // max(int(group.num_rows), 1)


def to_arrow(series: "pd.Series[Any]") -> pa.Array:
    """Convert a pandas column. Objects of mixed types and `pd.cut`'s intervals become text."""
    if isinstance(series.dtype, pd.PeriodDtype):
        series = series.dt.to_timestamp()
    if series.dtype in (np.float32, np.float64):
        values = np.ascontiguousarray(series.to_numpy())
        has_nan = np.isnan(values.min(initial=0))  # Arrow takes several times as long to find out.
        return pa.array(values, from_pandas=bool(has_nan))
    try:
        array = pa.array(series, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError):
        return _to_text(series)
    holds_extension_type = isinstance(getattr(array.type, "value_type", None), pa.BaseExtensionType)
    return _to_text(series) if holds_extension_type else array


def _to_text(series: "pd.Series[Any]") -> pa.Array:
    return pa.array(series.astype(object).map(str, na_action="ignore"), from_pandas=True)


def _one_array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
