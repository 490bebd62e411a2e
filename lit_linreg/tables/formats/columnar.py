"""Formats whose columns have types: Parquet, NumPy files and DataFrames."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lit_linreg.errors import InputError
from lit_linreg.linalg.arrays import as_matrix
from lit_linreg.tables.formats.part import CHUNK_CELLS, Chunk, Part
from lit_linreg.tables.names import Header, tidy
from lit_linreg.terms.schema import Schema, numbered


def parquet_part(path: Path, root: Path) -> Part:
    """Folders such as `year=2024` between `root` and the file are columns, as Hive has them."""
    with pq.ParquetFile(path) as file:
        fields, rows = file.schema_arrow, file.metadata.num_rows
    folders = [part.split("=", 1) for part in path.parent.relative_to(root).parts if "=" in part]
    constants = {key: unquote(value) for key, value in folders if key not in fields.names}
    names = [*fields.names, *constants]

    def read(places: dict[str, int], mine: Callable[[], bool]) -> Iterator[Chunk]:
        stored = [names[place] for place in places.values() if place < len(fields)]
        first = 0
        # With no buffer a whole row group is held. Pages bypass a small one, and are copied once.
        with pq.ParquetFile(path, buffer_size=2**14, pre_buffer=False) as file:
            for group in range(file.num_row_groups):
                start, first = first, first + file.metadata.row_group(group).num_rows
                if not mine():
                    continue
                for batch in file.iter_batches(_chunk_rows(len(names)), [group], stored):
                    columns = {name: column(batch, names[place]) for name, place in places.items()}
                    yield Chunk(str(path), start, batch.num_rows, columns)
                    start += batch.num_rows

    def column(batch: pa.RecordBatch, name: str) -> pa.Array:
        if name in constants:
            value = constants[name].replace("__HIVE_DEFAULT_PARTITION__", "")
            return pa.repeat(value, batch.num_rows)
        return batch.column(name)

    types = [*fields.types, *[pa.string()] * len(constants)]
    return Part(Header(str(path), [tidy(name) for name in names]), read, types, rows)


def numpy_part(features: Path, targets: Path | None) -> Part:
    """Columns x0, x1, ... from one file and y0, y1, ... from another."""
    matrices = {"x": _load(features)} | ({} if targets is None else {"y": _load(targets)})
    rows, widths = len(matrices["x"]), [matrix.shape[1] for matrix in matrices.values()]
    if len(matrices.get("y", matrices["x"])) != rows:
        raise InputError(f"{features} has {rows:,} rows, but {targets} has {len(matrices['y']):,}.")
    Schema.numbered(widths[0], widths[-1])  # refuses too many terms
    names = [name for stem, matrix in matrices.items() for name in numbered(stem, matrix.shape[1])]
    file = str(features) if targets is None else f"{features} with {targets}"

    def read(places: dict[str, int], mine: Callable[[], bool]) -> Iterator[Chunk]:
        step = _chunk_rows(len(names))
        for start in range(0, rows, step):
            if mine():
                parts = [matrix[start : start + step].T for matrix in matrices.values()]
                values = [row for part in parts for row in part.astype(np.float64, order="C")]
                columns = {name: pa.array(values[place]) for name, place in places.items()}
                yield Chunk(file, start, len(values[0]), columns)

    return Part(Header(file, names), read, [pa.float64()] * len(names), rows)


def frame_part(frame: pd.DataFrame) -> Part:
    arrays = [_arrow(frame.iloc[:, place]) for place in range(frame.shape[1])]

    def read(places: dict[str, int], mine: Callable[[], bool]) -> Iterator[Chunk]:
        step = _chunk_rows(len(arrays))
        for start in range(0, len(frame), step):
            if mine():
                columns = {name: arrays[at].slice(start, step) for name, at in places.items()}
                yield Chunk("the DataFrame", start, min(step, len(frame) - start), columns)

    header = Header("the DataFrame", [tidy(str(name)) for name in frame.columns])
    return Part(header, read, [array.type for array in arrays], len(frame))


def _chunk_rows(width: int) -> int:
    return min(2**18, max(1024, CHUNK_CELLS // max(width, 1)))


def _load(path: Path) -> NDArray[Any]:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError, OSError) as error:
        raise InputError(f"{path} cannot be read as a .npy array of numbers: {error}") from None
    return np.asarray(as_matrix(array, str(path)))


def _arrow(series: "pd.Series[Any]") -> pa.Array:
    if isinstance(series.dtype, pd.PeriodDtype):
        series = series.dt.to_timestamp()
    try:
        array = pa.array(series, from_pandas=True)
        if isinstance(getattr(array.type, "value_type", None), pa.BaseExtensionType):
            raise TypeError  # pd.cut's intervals
    except (pa.ArrowException, TypeError, OverflowError):  # objects of mixed kinds: read as text
        array = pa.array(series.astype(object).map(str, na_action="ignore"), from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
