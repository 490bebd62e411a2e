"""What our DataModules share: the split, the batches, and the link to the model."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from lightning import LightningDataModule

from lit_linreg.data.ranks import raise_on_all_ranks, ranks_of
from lit_linreg.engine.linalg.rows import Batch
from lit_linreg.engine.store.batches import Batches, Query, Stream
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.engine.store.prepare import BatchSize, Loaded, expansion, make_batches, prepare_rows
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.tables.roles import Missing
from lit_linreg.engine.tables.split import Name, Order, Split
from lit_linreg.engine.terms.fixed_effects import Effects
from lit_linreg.engine.terms.schema import Schema, with_fills
from lit_linreg.errors import InputError, Note, counted


@dataclass(frozen=True)
class Needs:
    """What a model asks of its training rows."""

    streamed: bool = False  # passes will do, with no shuffled batches
    bias: bool = True  # these two settle which levels have a term
    penalised: bool = False


@runtime_checkable
class FittedModel(Protocol):
    """Our own model, as the data sees it."""

    schema: Schema | None
    trained_on: dict[str, Any]

    def absorbed_effects(self) -> Effects | None: ...


class RowData(LightningDataModule):
    """The base of `Arrays`, `Synthetic`, `Table` and `Boston`.

    `LinearRegression` gets its batches as `Batch`s. Any other module gets `(x, y)`, or
    `(x, y, weight)`, in its own dtype.
    """

    missing: Missing = "drop"
    absorbs = False  # whether columns are to be absorbed, as is known before any row is read

    def __init__(
        self,
        test_fraction: float,
        val_fraction: float,
        split: Order,
        seed: int,
        batch_size: BatchSize,
        folds: int = 0,
    ) -> None:
        super().__init__()
        if batch_size != "auto" and (isinstance(batch_size, str) or batch_size < 1):
            raise InputError(f"--data.batch_size must be 'auto' or at least 1, not {batch_size}.")
        self.split = Split(test_fraction, val_fraction, split, seed, folds)
        self.batch_size = batch_size
        self.all_rows = False  # score every row, not the held-out ones
        self.source = ""  # the absolute path, if the rows are in files
        self.scored = ""  # in words, which rows were last scored
        self.notes: list[Note] = []  # from the last scoring or prediction
        self._loaded: Loaded | None = None
        self._prepared: Dataset | None = None
        self._needs = Needs()
        self._prepared_for: object = None
        self._their_dtype: torch.dtype | None = None  # of a module that is not ours
        self._batches: dict[Name, Iterable[Batch]] = {}

    def load(self, streamed: bool) -> Loaded:
        """Read the rows and learn their schema. `streamed` allows doing without a store."""
        raise NotImplementedError

    def load_for(self, schema: Schema) -> Loaded:
        """Read the rows to score a fitted model on them."""
        raise NotImplementedError

    def queries(self, schema: Schema, effects: Effects | None = None) -> Iterable[Query]:
        """Every row, in the order of the input."""
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        self._their_dtype = None
        if self.trainer is not None and self._model is None:
            if self.absorbs:
                raise InputError("--data.absorb is for LinearRegression, which keeps the effects.")
            parameters = self.trainer.lightning_module.parameters()
            self._their_dtype = next((each.dtype for each in parameters), torch.float64)
            self._needs = Needs()

    def prepare(self, needs: Needs | None = None) -> Dataset:
        """The rows as a model needs them; by default, as last asked. The result is kept."""
        needs = self._needs = needs or self._needs
        ranks = ranks_of(self.trainer)
        wanted = (ranks, needs, self.batch_size)
        if self._prepared is not None and self._prepared_for == wanted:
            return self._prepared
        with raise_on_all_ranks(ranks):
            if self._loaded is None or (callable(self._loaded.rows) and not needs.streamed):
                self._loaded = self.load(needs.streamed)
            schema = self._loaded.schema.for_model(bias=needs.bias, ridge=needs.penalised)
        self._prepared, self._batches = prepare_rows(self._loaded, schema, ranks, self.batch_size)
        self._prepared_for = wanted
        return self._prepared

    def train_dataloader(self) -> Iterable[Batch]:
        self.prepare()
        batches = self._batches["train"]
        if not isinstance(batches, Batches):
            return batches
        return Batches(batches.feed, batches.span, batches.size, self._epoch_seed)

    def val_dataloader(self) -> Iterable[Batch]:
        if self.trainer is not None and self.trainer.state.fn != "fit":
            return self._scored("val")
        if self.prepare().val is not None:
            return self._batches["val"]
        # Our model skips validation, but a Tuner asks before it does, and warns of a length of 0.
        return [] if self._model is None else Stream(list)

    def test_dataloader(self) -> Iterable[Batch]:
        return self._scored("test")

    def predict_dataloader(self) -> Iterable[Query]:
        return self.queries(self._fitted_schema(), self._fitted_effects())

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        """A batch is made on its device, so all that is left is to give it the right form."""
        dtype = self._their_dtype
        if dtype is None:
            return batch
        if isinstance(batch, Query):
            return batch.x.to(dtype)
        parts = [batch.x, batch.y] if batch.weight is None else [batch.x, batch.y, batch.weight]
        return tuple(part.to(dtype) for part in parts)

    def identity(self, provenance: Provenance) -> dict[str, Any]:
        """What a checkpoint keeps to recognise its data."""
        return {
            "source": self.source,
            "checksum": provenance.checksum,
            "recipe": provenance.recipe,
            "split": asdict(self.split),
            "rows": provenance.rows,
            "held_out": provenance.held_out,
        }

    def __getstate__(self) -> dict[str, Any]:
        """Spawned ranks and copies read the rows for themselves."""
        return {**vars(self), "_loaded": None, "_prepared": None, "_batches": {}}

    @property
    def _model(self) -> FittedModel | None:
        module = None if self.trainer is None else self.trainer.lightning_module
        return module if isinstance(module, FittedModel) else None

    def _epoch_seed(self) -> list[int]:
        return [self.split.seed, 0 if self.trainer is None else self.trainer.current_epoch]

    def _fitted_schema(self) -> Schema:
        """The model's own: levels and means are never learned from rows being judged."""
        model = self._model
        if model is None or model.schema is None:
            return self.prepare().schema
        if self.missing == "mean":
            return with_fills(model.schema, model.trained_on)
        return model.schema

    def _fitted_effects(self) -> Effects | None:
        return None if self._model is None else self._model.absorbed_effects()

    def _scored(self, name: Name) -> Iterable[Batch]:
        schema, ranks = self._fitted_schema(), ranks_of(self.trainer)
        with raise_on_all_ranks(ranks):
            loaded = self.load_for(schema)
            self.notes = list(loaded.provenance.notes)
            span = range(loaded.provenance.rows)
            self.scored = f"all {counted(len(span), 'row')}"
            if not self.all_rows and self._was_trained_on(loaded.provenance):
                span = loaded.segments.spans[name]
                self.scored = counted(len(span), "held-out row")
            if not span:
                raise InputError(
                    f"No rows were held out as '{name}' (--data.{name}_fraction was 0). "
                    "Name a file to score with --data.path."
                )
        offsets = None
        if (effects := self._fitted_effects()) is not None:
            offsets = effects.offsets(loaded.ids, ranks.device)
            self.notes += offsets.notes
        expand = expansion(schema, ranks, then=offsets)
        return make_batches(loaded, expand, len(schema.terms), ranks, {name: span}, None)[name]

    def _was_trained_on(self, provenance: Provenance) -> bool:
        """Other data is new to the model, so none of it needs holding out."""
        now = self.identity(provenance)
        then = now if self._model is None else self._model.trained_on
        if not same_rows(then, now):
            if self.source and then.get("source") == self.source:
                raise InputError(
                    f"{provenance.name} has changed since the fit, so its held-out rows are not "
                    "known. To score all of its rows, name it with --data.path."
                )
            return False
        if not same_split(then, now):
            message = "The split is not that of the fit: training rows may be among those scored."
            self.notes.append(Note("split_changed", message))
        return True


def same_rows(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Of two identities. Computed rows go by their recipe, which older checkpoints lack."""
    key = "recipe" if one.get("recipe") and other.get("recipe") else "checksum"
    return one.get(key) == other.get(key)


def same_split(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Of two identities. They are parsed first, so that a field added later takes its default."""
    splits = [Split(**each["split"]) if "split" in each else None for each in (one, other)]
    same_keys = one.get("held_out", "") == other.get("held_out", "")
    return splits[0] == splits[1] and one.get("rows") == other.get("rows") and same_keys
