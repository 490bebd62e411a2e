"""Writing predictions to a file, a batch at a time."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor

from lit_linreg.engine.store.batches import Query
from lit_linreg.engine.tables.write import Sink
from lit_linreg.serving.predict import PredictionColumns


class PredictionWriter(BasePredictionWriter):
    def __init__(self, sink: Sink, columns: PredictionColumns) -> None:
        super().__init__("batch")
        self.rows = 0
        self._sink = sink
        self._columns = columns

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: Tensor,
        batch_indices: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        self._sink(self._columns.table(_as_query(batch, len(prediction)), prediction))
        self.rows += len(prediction)


def _as_query(batch: Any, rows: int) -> Query:
    """Somebody else's loader gives x, (x, y) or (x, y, weight)."""
    if isinstance(batch, Query):
        return batch
    x, *others = batch if isinstance(batch, tuple | list) else [batch]
    weight = others[1].double().flatten() if len(others) == 2 else None
    return Query(x.double().reshape(rows, -1), weight, kept={})
