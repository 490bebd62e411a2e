"""Writing a table to CSV or Parquet, a batch at a time."""

import csv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from lit_linreg.errors import InputError
from lit_linreg.report.files import replacing, spreadsheet_text
from lit_linreg.tables.formats.source import PARQUET

Sink = Callable[[pa.Table], None]


@contextmanager
def table_file(path: Path) -> Iterator[Sink]:
    """A file to add rows to. It takes its name only once it is whole."""
    parquet = path.suffix.lower() in PARQUET
    if not parquet and not {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes[-2:]}:
        raise InputError(f"--output {path} must end in .csv, .tsv or .parquet.")
    with replacing(path) as partial, (_parquet if parquet else _csv)(partial, path.name) as sink:
        yield sink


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
    compression, started = fsspec.utils.infer_compression(name), False
    local = fsspec.filesystem("file")
    with fsspec.core.OpenFile(local, str(path), "wt", compression, "utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if ".tsv" in name.lower() else ",")

        def write(table: pa.Table) -> None:
            nonlocal started
            if not started:
                writer.writerow(map(spreadsheet_text, table.column_names))
                started = True
            writer.writerows(zip(*map(_cells, table.columns), strict=True))

        yield write


def _cells(column: pa.ChunkedArray) -> list[Any]:
    cells: list[Any] = column.to_pylist()
    if column.type != pa.string():
        return cells
    return [cell and spreadsheet_text(cell) for cell in cells]
