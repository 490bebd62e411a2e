"""The callback that writes the output of `lit-linreg predict`."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor

from lit_linreg.engine.linalg.sparse import is_sparse
from lit_linreg.engine.tables.write import Sink
from lit_linreg.serving.predict import PredictionColumns, as_query


class PredictionWriter(BasePredictionWriter):
    """Sends each batch of predictions to `sink` as it is made, and counts the `rows` written."""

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
        query = as_query(batch)
        x = query.x
        if not is_sparse(x):  # A user's loader may give another dtype, or one feature as a vector.
            x = x.double().reshape(len(prediction), x.shape[1:].numel())
        self._sink(self._columns.table(query._replace(x=x), prediction))
        self.rows += len(prediction)
