"""Writing predictions to CSV or Parquet, a batch at a time."""

import csv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor

from lit_linreg.callbacks.analytic import regressor
from lit_linreg.data.cells.text import plain
from lit_linreg.data.files.source import PARQUET
from lit_linreg.data.prepared import Query
from lit_linreg.errors import InputError
from lit_linreg.files import replacing, spreadsheet_text
from lit_linreg.linalg.rows import Block

Sink = Callable[[pa.Table], None]


class PredictionWriter(BasePredictionWriter):
    def __init__(self, sink: Sink, level: float | None) -> None:
        super().__init__("batch")
        self.rows, self._sink, self._level = 0, sink, level

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: Tensor,
        batch_indices: Any,
        batch: Query,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        model, values = regressor(pl_module), {"predicted": prediction.cpu()}
        assert model.schema is not None
        if self._level is not None and model.uncertainty is not None:
            weight = None if batch.weight is None else batch.weight.cpu()
            rows = Block(batch.x.cpu(), values["predicted"], weight)
            values["lower"], values["upper"] = model.uncertainty.interval(rows, self._level)
        columns = {name: plain(array) for name, array in batch.kept.items()}
        for place, target in enumerate(model.schema.targets):
            for stem, table in values.items():
                if (name := f"{stem}_{target}") in columns:
                    raise InputError(f"--keep {name} clashes with the output column of that name.")
                column = table[:, place]
                columns[name] = pa.array(column.numpy(), mask=(~column.isfinite()).numpy())
        self._sink(pa.table(columns))
        self.rows += len(prediction)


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
