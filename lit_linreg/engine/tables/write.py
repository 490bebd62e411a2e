"""Writing a table to CSV, Parquet or .npy, a batch at a time."""

import csv
import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lit_linreg.engine.files import replacing, spreadsheet_text
from lit_linreg.engine.tables.readers import paths
from lit_linreg.engine.tables.readers.paths import format_suffix
from lit_linreg.errors import InputError

Sink = Callable[[pa.Table], None]


@contextmanager
def table_file(path: Path) -> Iterator[Sink]:
    """A file to add rows to. It takes its name only once it is whole."""
    if path.suffix.lower() in paths.PARQUET:
        writer = _parquet
    elif path.suffix.lower() == paths.NUMPY:
        writer = _npy
    elif format_suffix(path) in (".csv", ".tsv"):
        writer = _csv
    else:
        raise InputError(f"--output {path} must end in .npy, .csv, .tsv or .parquet.")
    with replacing(path) as partial, writer(partial, path.name) as sink:
        yield sink


@contextmanager
def _npy(path: Path, name: str) -> Iterator[Sink]:
    """A matrix of float64 with the table's columns, and NaN for an empty cell."""
    rows = width = 0
    with path.open("wb") as file:

        def write_header() -> None:  # NumPy pads it, so that it stays as long when the rows grow
            header = {"descr": "<f8", "fortran_order": False, "shape": (rows, width)}
            np.lib.format.write_array_header_1_0(file, header)

        def write(table: pa.Table) -> None:
            nonlocal rows, width
            if not width:
                width = table.num_columns
                write_header()
            columns = [_numbers(table, column, name) for column in table.column_names]
            file.write(np.column_stack(columns).astype("<f8").tobytes())
            rows += table.num_rows

        yield write
        file.seek(0)
        write_header()


def _numbers(table: pa.Table, column: str, name: str) -> NDArray[np.float64]:
    try:
        values: NDArray[np.float64] = table[column].cast(pa.float64()).to_numpy()
    except pa.ArrowException:
        raise InputError(
            f"--keep {column} is not a column of numbers, and {name} holds only those. "
            "Write .csv or .parquet."
        ) from None
    return values


@contextmanager
def _parquet(path: Path, name: str) -> Iterator[Sink]:
    writers: list[pq.ParquetWriter] = []  # the first rows give it its schema

    def write(table: pa.Table) -> None:
        if not writers:
            writers.append(pq.ParquetWriter(path, table.schema))
        try:
            writers[0].write_table(table.cast(writers[0].schema))
        except pa.ArrowInvalid as error:
            raise InputError(
                f"A --keep column changes type, which {name} cannot: {error}"
            ) from None

    try:
        yield write
    finally:
        for writer in writers:
            writer.close()


@contextmanager
def _csv(path: Path, name: str) -> Iterator[Sink]:
    started = False
    with _text_file(path, name) as file:
        writer = csv.writer(file, delimiter="\t" if ".tsv" in name.lower() else ",")

        def write(table: pa.Table) -> None:
            nonlocal started
            if not started:
                writer.writerow(map(spreadsheet_text, table.column_names))
                started = True
            writer.writerows(zip(*map(_cells, table.columns), strict=True))

        yield write


def _text_file(path: Path, name: str) -> AbstractContextManager[IO[str]]:
    """Compressed as the suffix of `name` says."""
    suffix = Path(name).suffix.lower()
    if suffix in (".zst", ".zstd"):
        packed = pa.output_stream(path, compression="zstd")
        return io.TextIOWrapper(packed, encoding="utf-8", newline="")
    compression = fsspec.utils.infer_compression(name)
    opened: AbstractContextManager[IO[str]] = fsspec.core.OpenFile(
        fsspec.filesystem("file"), str(path), "wt", compression, "utf-8", newline=""
    )
    return opened


def _cells(column: pa.ChunkedArray) -> list[Any]:
    cells: list[Any] = column.to_pylist()
    return [spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in cells]
