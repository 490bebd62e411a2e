"""The columns of a table of predictions."""

import pyarrow as pa
from torch import Tensor

from lit_linreg.data.batches import Query
from lit_linreg.errors import InputError
from lit_linreg.linalg.rows import Block
from lit_linreg.tables.cells.text import plain
from lit_linreg.terms.schema import Schema
from lit_linreg.training.record import Record


class PredictionColumns:
    """The columns that were kept, then for each target its prediction and perhaps its interval."""

    def __init__(self, schema: Schema, record: Record, level: float | None) -> None:
        if level is not None and not 0 < level < 1:
            raise InputError(f"--interval is a level between 0 and 1, such as 0.95, not {level:g}.")
        if level is not None and record.uncertainty is None:
            raise InputError(
                "--interval needs standard errors, and this model has none: it uses ridge, has no "
                "degrees of freedom or a single cluster, or its fit did not finish."
            )
        self._schema = schema
        self._uncertainty = record.uncertainty
        self._level = level

    def table(self, query: Query, prediction: Tensor) -> pa.Table:
        values = {"predicted": prediction}  # each (rows, targets)
        if self._level is not None and self._uncertainty is not None:
            rows = Block(query.x, prediction, query.weight)
            values["lower"], values["upper"] = self._uncertainty.interval(rows, self._level)
        columns = {name: plain(array) for name, array in query.kept.items()}
        for place, target in enumerate(self._schema.targets):
            for stem, table in values.items():
                name = f"{stem}_{target}"
                if name in columns:
                    raise InputError(f"--keep {name} clashes with the output column of that name.")
                column = table[:, place].cpu()
                columns[name] = pa.array(column.numpy(), mask=(~column.isfinite()).numpy())
        return pa.table(columns)
