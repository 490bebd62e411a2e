"""The columns of a table of predictions."""

from collections.abc import Iterator

import pyarrow as pa
from torch import Tensor

from lit_linreg.data.batches import Query
from lit_linreg.errors import InputError, Note, listing
from lit_linreg.linalg.rows import Block
from lit_linreg.tables.cells.text import plain
from lit_linreg.terms.schema import Schema
from lit_linreg.training.record import Record


class PredictionColumns:
    """The columns that were kept, then for each target its prediction and perhaps its interval.

    A target that is log(y) has these for y as well.
    """

    def __init__(self, schema: Schema, record: Record, level: float | None, loss: str) -> None:
        if level is not None and not 0 < level < 1:
            raise InputError(f"--interval is a level between 0 and 1, such as 0.95, not {level:g}.")
        if level is not None and loss != "mse":
            raise InputError(
                f"--interval is for least squares, not --model.loss {loss}. For a range, fit two "
                "quantiles: --model.loss quantile with --model.quantile 0.05, and with 0.95."
            )
        if level is not None and schema.absorbed:
            raise InputError(
                "--interval needs the errors of the absorbed effects, which are not computed. With "
                "up to 5,000 levels, fit them as labels (--data.categorical)."
            )
        if level is not None and record.uncertainty is None:
            raise InputError(
                "--interval needs standard errors, and this model has none: it has a penalty, no "
                "degrees of freedom or a single cluster, or its fit did not finish."
            )
        self._schema = schema
        self._uncertainty = record.uncertainty
        self._level = level
        self._smearing = record.smearing
        self.notes: list[Note] = []
        logged = [each.name for each in schema.originals if each is not None]
        if logged and record.smearing is None:
            message = (
                f"No prediction in the units of {listing(logged)}: that takes a fit that has "
                "finished, with AnalyticSolution among its callbacks."
            )
            self.notes.append(Note("rows_not_predicted", message))

    def table(self, query: Query, prediction: Tensor) -> pa.Table:
        values = {"predicted": prediction}  # each (rows, targets)
        if self._level is not None and self._uncertainty is not None:
            rows = Block(query.x, prediction, query.weight)
            values["lower"], values["upper"] = self._uncertainty.interval(rows, self._level)
        columns = {name: plain(array) for name, array in query.kept.items()}
        for name, on_device in self._named(values):
            if name in query.kept:
                raise InputError(f"--keep {name} clashes with the output column of that name.")
            column = on_device.cpu()
            columns[name] = pa.array(column.numpy(), mask=(~column.isfinite()).numpy())
        return pa.table(columns)

    def _named(self, values: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        schema = self._schema
        for place, (target, original) in enumerate(
            zip(schema.targets, schema.originals, strict=True)
        ):
            for stem, table in values.items():
                yield f"{stem}_{target}", table[:, place]
            if original is None or self._smearing is None:
                continue
            for stem, table in values.items():
                # The ends of an interval are quantiles, which are just transformed back.
                smearing = self._smearing[place] if stem == "predicted" else 1.0
                yield f"{stem}_{original.name}", original.undo(table[:, place], smearing)
