"""Warns when a model that was fitted through a user's batch hooks is used without them.

Such a model takes the terms that the hooks return. A checkpoint cannot hold the hooks, so the
model's `trained_on` only names them, and `model.predict` and the exports cannot run them.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any

from lightning import LightningModule, Trainer
from torch import Tensor, nn

from lit_linreg.data.base import RowData
from lit_linreg.data.batch_hooks import name_hooks
from lit_linreg.engine.store.batches import Query
from lit_linreg.engine.store.dataset import Hooked
from lit_linreg.engine.terms.schema import Schema, without_fills
from lit_linreg.errors import InputError, Note, counted, listing
from lit_linreg.training import lightning_internals


@dataclass(frozen=True)
class FittedHooks:
    """What a model remembers of the batch hooks of its fit. The defaults stand for no hooks.

    Attributes:
        name: The hooks, as `Class.method`.
        changes_terms: Whether they changed the terms of the training rows, or may have.
        changes_targets: The same for the targets.
        schema: The schema, in plain values, of the batches that one of our DataModules gave them.
            It is None if the model's own schema describes those batches, or for a user's loader.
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

    def check_width(self, fitted: Schema) -> None:
        """Refuse to read rows without the hooks if the `fitted` model has more or fewer terms."""
        read = self.input_schema()
        if read is not None and len(read.terms) != len(fitted.terms):
            raise InputError(
                f"The model takes the {counted(len(fitted.terms), 'term')} that {self.name} "
                "returns, and these rows do not go through that hook. Use a Trainer with the same "
                "classes as the fit, or give `model.predict` an array of those terms."
            )

    def notes_on_terms(self) -> list[Note]:
        """Return the warning for an export or a prediction that takes the terms as they are."""
        return [self._warning()] if self.changes_terms else []

    def check_evaluation(self, trainer: Trainer, fitted: Schema) -> list[Note]:
        """Return a warning if a Trainer scores or predicts without the fit's hooks.

        It is only a warning, because the rows may have been changed already.
        """
        source = lightning_internals.evaluation_source(trainer)
        current = name_hooks(trainer, source)
        matters = self.changes_terms or (self.changes_targets and not trainer.predicting)
        if not matters or current == self.name:
            return []
        if isinstance(source, RowData) and not current:
            self.check_width(fitted)
        return [self._warning()]

    def _warning(self) -> Note:
        return Note(
            "batch_hooks",
            f"The result may be wrong: the model was fitted with the hook {self.name}, which does "
            "not run here. If the model relies on that hook, change the rows in the same way "
            "first, or use a Trainer with the same classes as the fit.",
        )


def lost_field_notes(batch: Any, trainer: Trainer, schema: Schema) -> list[Note]:
    """Return a warning if a hook has left a field that is needed out of a `Query` to predict."""
    source = lightning_internals.evaluation_source(trainer)
    if isinstance(batch, Query) or not isinstance(source, RowData):
        return []
    needs = {
        "the columns of --keep": getattr(source, "keep", None),
        "the sample weights for their intervals": schema.sample_weight,
        "the absorbed effects": schema.absorbed,
    }
    lost = [name for name, is_needed in needs.items() if is_needed]
    if not lost:
        return []
    message = (
        f"The predictions lack {listing(lost)}, which {name_hooks(trainer, source)} leaves out of "
        "the batch. Make it return `batch._replace(x=...)`."
    )
    return [Note("batch_hooks", message)]


class WithoutHooks(LightningModule):
    """Wraps a model for export, since Lightning would hand its hooks the sample x as a batch."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        prediction: Tensor = self.model(x)
        return prediction
