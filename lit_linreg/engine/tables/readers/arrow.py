"""Tables in memory: users' frames, and the formats that a library reads whole.

Parquet, read a piece of a row group at a time.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Protocol

import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet as pq

from lit_linreg.engine.tables.readers import paths
from lit_linreg.engine.tables.readers.chunk import (
    Chunk,
    EmptyFileError,
    Header,
    Layout,
    Part,
    cell_text,
    chunk_rows,
    fold,
    name_list,
    tidy,
)
from lit_linreg.engine.tables.readers.paths import File
from lit_linreg.errors import InputError

FRAME = "the DataFrame"
_IPC_STREAM = b"\xff\xff\xff\xff"


class ArrowFrame(Protocol):
    """A frame of polars, DuckDB, pyarrow or any other library with Arrow's stream interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


def as_frame(frame: object) -> pd.DataFrame | pa.Table:
    """One that can be read many times. pandas stays as it is, for its index and its objects."""
    if isinstance(frame, pd.DataFrame):
        return frame
    if hasattr(frame, "__arrow_c_stream__"):
        try:
            return pa.table(frame)
        except (pa.ArrowException, TypeError):  # a single column has the interface too
            pass
    raise InputError(
        f"A table is a path, or a frame of pandas, polars or Arrow, not {type(frame).__name__}. "
        "Collect a lazy frame first; for arrays, use Arrays."
    )


def frame_part(frame: pd.DataFrame | pa.Table) -> Part:
    if not isinstance(frame, pd.DataFrame):
        return _table_part(FRAME, frame)
    names = [tidy(str(name)) for name in frame.columns]
    arrays = [_arrow(frame.iloc[:, place]) for place in range(len(names))]
    taken = set(map(fold, names))
    index = []
    for level, name in enumerate(frame.index.names):
        if name is not None and fold(str(name)) not in taken:
            index.append(tidy(str(name)))
            arrays.append(_arrow(frame.index.get_level_values(level).to_series()))
    return _table_part(FRAME, pa.table(arrays, names=[*names, *index]), on_request=index)


def feather_part(file: File) -> Part:
    with file.open() as stream:
        if stream.read(4) == _IPC_STREAM:  # as Hugging Face's datasets save
            stream.seek(0)
            return _table_part(str(file), pa.ipc.open_stream(stream).read_all())
    return _table_part(str(file), pyarrow.feather.read_table(file.seekable(), memory_map=False))


def json_lines_part(file: File) -> Part:
    """The fields of a nested object are columns such as `address.floor`."""
    with file.open() as stream:
        text = stream.read()
    if not text or text.isspace():
        raise EmptyFileError(f"{file} is empty.")
    options = pyarrow.json.ReadOptions(block_size=2**24)  # the longest line
    try:
        table = pyarrow.json.read_json(pa.py_buffer(text), options)
    except pa.ArrowException as error:
        raise InputError(
            f"{file} cannot be read as JSON lines, with an object on each line and one type for "
            f'each field: {error}. Convert other JSON with pandas.read_json(path).to_csv("t.csv").'
        ) from None
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return _table_part(str(file), table)


def readstat_part(file: File, layout: Layout) -> Part:
    """Stata, SPSS or SAS. A column of codes that all have labels is read as those labels."""
    try:
        import pyreadstat  # an extra
    except ImportError:
        raise InputError(
            f"Reading {file} takes pyreadstat: pip install 'lit-linreg[readstat]'."
        ) from None
    try:
        frame, about = getattr(pyreadstat, paths.READSTAT[file.suffix])(file.seekable())
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise InputError(f"{file} cannot be read; is it damaged or cut short? {error}") from None
    as_numbers = set(map(fold, name_list(layout.numbers, list(frame))))
    as_labels = set(map(fold, name_list(layout.labels, list(frame))))
    for name, labels in about.variable_value_labels.items():
        codes = frame[name].dropna().unique()
        all_labelled = all(code in labels for code in codes)
        if fold(name) not in as_numbers and (all_labelled or fold(name) in as_labels):
            frame[name] = frame[name].map(_labels_of(codes, labels)).astype("category")
    arrays = [_arrow(frame[name]) for name in frame]
    return _table_part(str(file), pa.table(arrays, names=list(frame)))


def _labels_of(codes: Iterable[Any], labels: dict[Any, str]) -> dict[Any, str]:
    """Two codes with one label, as two counties called Lincoln, stay two levels."""
    times = Counter(labels.values())
    named = {code: labels.get(code, cell_text(code)) for code in codes}
    return {
        code: f"{label} ({cell_text(code)})" if times[label] > 1 else label
        for code, label in named.items()
    }


def _table_part(file: str, table: pa.Table, on_request: Collection[str] = ()) -> Part:
    rows = table.num_rows
    lists = [column for column in table.columns if pa.types.is_nested(column.type)]
    entries = sum(column.nbytes // 4 for column in lists) // max(rows, 1)
    step = chunk_rows(table.num_columns + entries)

    def read(places: dict[str, int], mine: Callable[[], bool]) -> Iterator[Chunk]:
        for start in range(0, rows, step):
            if mine():
                piece = table.slice(start, step)
                columns = {name: _whole(piece.column(place)) for name, place in places.items()}
                yield Chunk(file, start, piece.num_rows, columns)

    header = Header(file, [tidy(name) for name in table.column_names], on_request)
    return Part(header, read, table.schema.types, rows)


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _arrow(series: "pd.Series[Any]") -> pa.Array:
    if isinstance(series.dtype, pd.PeriodDtype):
        series = series.dt.to_timestamp()
    try:
        array = pa.array(series, from_pandas=True)
        if isinstance(getattr(array.type, "value_type", None), pa.BaseExtensionType):
            raise TypeError  # pd.cut's intervals
    except (pa.ArrowException, TypeError, OverflowError):  # objects of mixed kinds: read as text
        array = pa.array(series.astype(object).map(str, na_action="ignore"), from_pandas=True)
    return array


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
