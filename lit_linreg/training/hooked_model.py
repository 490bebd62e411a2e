"""Keeps a model that was fitted through a user's batch hooks from being used without them.

Such a model takes the terms that the hooks return. A checkpoint cannot hold the hooks, so the
model's `trained_on` only names them, and `model.predict` and the exports cannot run them.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from lightning import LightningModule, Trainer
from torch import Tensor, nn

from lit_linreg.data.base import RowData
from lit_linreg.data.batch_hooks import name_hooks
from lit_linreg.engine.store.batches import Query
from lit_linreg.engine.store.dataset import Hooked
from lit_linreg.engine.terms.schema import Schema, without_fills
from lit_linreg.errors import InputError, Note, listing, warn_of
from lit_linreg.training import lightning_internals


@dataclass(frozen=True)
class FittedHooks:
    """What a model remembers of the batch hooks of its fit. The defaults stand for no hooks.

    Attributes:
        name: The hooks, as `Class.method`.
        changes_terms: Whether they changed the terms of the training rows.
        changes_targets: Whether they changed the targets.
        schema: The schema, in plain values, of the batches that one of our DataModules gave them.
    """

    name: str = ""
    changes_terms: bool = False
    changes_targets: bool = False
    schema: dict[str, Any] | None = None

    @classmethod
    def of(cls, trained_on: dict[str, Any]) -> "FittedHooks":
        """Return the hooks that a model's `trained_on` describes."""
        return cls(**trained_on.get("hooks", {}))

    @staticmethod
    def describe(hooked: Hooked) -> dict[str, Any]:
        """Return the entry of `trained_on` from which `of` rebuilds these hooks."""
        hooks = FittedHooks(
            name=hooked.name,
            changes_terms=hooked.changes_terms,
            changes_targets=hooked.changes_targets,
            schema=None if hooked.original is None else hooked.original.schema.to_dict(),
        )
        return {"hooks": asdict(hooks)}

    def input_schema(self) -> Schema | None:
        """Return the schema by which to read rows for the hooks, or None if it is the model's."""
        if self.schema is None or not (self.changes_terms or self.changes_targets):
            return None
        return Schema.from_dict(self.schema)

    def without_fills(self, trained_on: dict[str, Any]) -> dict[str, Any]:
        """Return `trained_on` with an input schema that leaves missing values missing."""
        if self.schema is None:
            return trained_on
        unfilled = without_fills(Schema.from_dict(self.schema)).to_dict()
        return {**trained_on, "hooks": asdict(replace(self, schema=unfilled))}

    def check_table(self) -> None:
        """Refuse to make terms from named columns with no Trainer, if the hooks change them."""
        if self.changes_terms:
            raise InputError(
                f"The model takes the terms that {self.name} returns, and only a Trainer runs "
                "that hook. Use `trainer.predict`, or give `model.predict` an array of those terms."
            )

    def check_rows_to_predict(self, data: Any) -> None:
        """Refuse a table for `model.predict`, or warn of an array, if the hooks change terms."""
        if not isinstance(data, np.ndarray | Tensor | list | tuple):
            self.check_table()
        warn_of(self.notes_on_terms(), stacklevel=3)

    def notes_on_terms(self) -> list[Note]:
        """Return the warning for an export or a prediction that takes the terms as they are."""
        if not self.changes_terms:
            return []
        message = f"This does not run {self.name}, so give it the terms that the hook returns."
        return [Note("batch_hooks", message)]

    def check_evaluation(self, trainer: Trainer) -> list[Note]:
        """Refuse, or return a warning, if a Trainer scores or predicts without the fit's hooks.

        A user's loader may have changed its rows already, and another hook may do the same work,
        so those get only the warning.
        """
        source = lightning_internals.evaluation_source(trainer)
        current = name_hooks(trainer, source)
        matters = self.changes_terms or (self.changes_targets and not trainer.predicting)
        if not matters or current == self.name:
            return []
        cause = f"The model was fitted to the values that {self.name} returns"
        if isinstance(source, RowData) and not current:
            raise InputError(
                f"{cause}, and these rows do not go through that hook. Use the classes of the "
                "fit, for the data and for the model."
            )
        return [Note("batch_hooks", f"{cause}. These rows must have been changed in the same way.")]


def check_hooked_query(batch: Any, trainer: Trainer, schema: Schema) -> None:
    """Refuse a batch to predict if a hook has left out a field of our `Query` that is needed."""
    source = lightning_internals.evaluation_source(trainer)
    if isinstance(batch, Query) or not isinstance(source, RowData):
        return
    needs = {
        "the columns of --keep": getattr(source, "keep", None),
        "the sample weights": schema.sample_weight,
        "the absorbed effects": schema.absorbed,
    }
    lost = [name for name, is_needed in needs.items() if is_needed]
    if lost:
        raise InputError(
            f"The predictions would lack {listing(lost)}, which {name_hooks(trainer, source)} "
            "leaves out of the batch. Make it return `batch._replace(x=...)`."
        )


class WithoutHooks(LightningModule):
    """Wraps a model for export, since Lightning would hand its hooks the sample x as a batch."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        prediction: Tensor = self.model(x)
        return prediction
