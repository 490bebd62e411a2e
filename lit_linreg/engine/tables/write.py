"""Writing a table, such as predictions, to a CSV, Parquet or .npy file, one batch at a time."""

import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from lit_linreg.engine.files import CsvWriter, replacing
from lit_linreg.engine.locations import Location
from lit_linreg.engine.tables.readers import paths
from lit_linreg.engine.tables.readers.paths import format_suffix
from lit_linreg.errors import InputError

# A function that appends a batch of rows to an open file.
Sink = Callable[[pa.Table], None]


@contextmanager
def table_file(path: Location) -> Iterator[Sink]:
    """Yield a function that appends batches of rows to `path`, in the format of its suffix.

    The rows go to a temporary file, which replaces `path` only if the block raises no error.
    """
    if path.suffix.lower() in paths.PARQUET:
        open_sink = _parquet_sink
    elif path.suffix.lower() == paths.NUMPY:
        open_sink = _npy_sink
    elif format_suffix(Path(path.name)) in (".csv", ".tsv"):
        open_sink = _csv_sink
    else:
        raise InputError(f"--output {path} must end in .npy, .csv, .tsv or .parquet.")
    with replacing(path) as temporary, open_sink(temporary, final_name=path.name) as sink:
        yield sink


@contextmanager
def _csv_sink(path: Path, final_name: str) -> Iterator[Sink]:
    has_header = False
    delimiter = "\t" if format_suffix(Path(final_name)) == ".tsv" else ","
    with _open_text(path, final_name) as file:
        writer = CsvWriter(file, delimiter=delimiter)

        def write(table: pa.Table) -> None:
            nonlocal has_header
            if not has_header:
                writer.write_rows([table.column_names])
                has_header = True
            writer.write_columns(column.to_pylist() for column in table.columns)

        yield write


def _open_text(path: Path, final_name: str) -> AbstractContextManager[IO[str]]:
    """Open `path` for writing UTF-8, with the compression that `final_name`'s suffix implies."""
    if Path(final_name).suffix.lower() in (".zst", ".zstd"):
        compressed = pa.output_stream(path, compression="zstd")
        return io.TextIOWrapper(compressed, encoding="utf-8", newline="")
    opened: AbstractContextManager[IO[str]] = fsspec.core.OpenFile(
        fsspec.filesystem("file"),
        str(path),
        mode="wt",
        compression=fsspec.utils.infer_compression(final_name),
        encoding="utf-8",
        newline="",
    )
    return opened


@contextmanager
def _parquet_sink(path: Path, final_name: str) -> Iterator[Sink]:
    """Write Parquet. The first batch sets the schema, and later batches are cast to it."""
    writer: pq.ParquetWriter | None = None

    def write(table: pa.Table) -> None:
        nonlocal writer
        if writer is None:
            writer = pq.ParquetWriter(path, table.schema)
        try:
            writer.write_table(table.cast(writer.schema))
        except pa.ArrowInvalid as error:
            raise InputError(
                f"A --keep column changes its type between rows, but {final_name} needs one type "
                f"for each column: {error}"
            ) from None

    try:
        yield write
    finally:
        if writer is not None:
            writer.close()


@contextmanager
def _npy_sink(path: Path, final_name: str) -> Iterator[Sink]:
    """Write the table as a (rows, columns) matrix of float64, with NaN for an empty cell."""
    rows = 0
    width = 0
    with path.open("wb") as file:

        def write_header() -> None:
            header = {"descr": "<f8", "fortran_order": False, "shape": (rows, width)}
            np.lib.format.write_array_header_1_0(file, header)

        def write(table: pa.Table) -> None:
            nonlocal rows, width
            if not width:
                width = table.num_columns
                write_header()
            columns = [_as_floats(table, column, final_name) for column in table.column_names]
            file.write(np.column_stack(columns).astype("<f8").tobytes())
            rows += table.num_rows

        yield write
        # NumPy pads the header, so the one with the final row count fits over the first one.
        file.seek(0)
        write_header()


def _as_floats(table: pa.Table, column: str, final_name: str) -> NDArray[np.float64]:
    try:
        values: NDArray[np.float64] = table[column].cast(pa.float64()).to_numpy()
    except pa.ArrowException:
        named = column if column.startswith("predicted_") else f"--keep {column}"
        raise InputError(
            f"{named} is not a column of numbers, and {final_name} can hold only numbers. Write "
            ".csv or .parquet."
        ) from None
    return values
