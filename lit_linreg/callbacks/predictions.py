"""Writing predictions to CSV or Parquet, a batch at a time."""

from typing import Any

import pyarrow as pa
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor

from lit_linreg.callbacks.analytic import regressor
from lit_linreg.data.batches import Query
from lit_linreg.errors import InputError
from lit_linreg.linalg.rows import Block
from lit_linreg.tables.cells.text import plain
from lit_linreg.tables.writing import Sink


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
