"""`RowData`: the Lightning hooks that all of our DataModules share.

A Trainer asks a DataModule for batches, and these are the steps of `trainer.fit(model, data)`:

1. Lightning calls `data.setup("fit")`, and then `model.setup("fit")`.
2. The model calls `data.prepare(needs)`. This reads the rows, splits them into training,
   validation and test rows, and shuffles them.
3. Lightning iterates over `data.train_dataloader()` in every epoch, and passes each batch to the
   model's `training_step`.

A subclass only says where the rows come from, in `load`, `load_for` and `queries`. One that has
separate tables of held-out rows lists them in `given`, and also implements `load_given` and
`load_given_for`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar, runtime_checkable

import torch
from lightning import LightningDataModule

from lit_linreg.data.batch_hooks import Copies, is_users_hook, name_hooks
from lit_linreg.data.ranks import ranks_of
from lit_linreg.engine.linalg.ranks import Ranks, raise_on_all_ranks
from lit_linreg.engine.linalg.rows import Batch
from lit_linreg.engine.store.batches import (
    Batches,
    BatchSize,
    Collator,
    Query,
    Reiterable,
    changed_batches,
)
from lit_linreg.engine.store.dataset import Dataset, Identity, identity_of, same_rows, same_split
from lit_linreg.engine.store.given_rows import add_given_rows
from lit_linreg.engine.store.instruments import use_instruments
from lit_linreg.engine.store.prepare import prepare_dataset
from lit_linreg.engine.store.storage import Storage
from lit_linreg.engine.tables.groups import match_effects
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.tables.roles import Missing
from lit_linreg.engine.tables.split import Order, Split, SplitName
from lit_linreg.engine.terms.fixed_effects import Effects
from lit_linreg.engine.terms.schema import Schema, with_fills
from lit_linreg.errors import InputError, Note, counted

T = TypeVar("T")


def _raising_when_read(hook: Callable[[Any], Iterable[T]]) -> Callable[[Any], Iterable[T]]:
    """Put off a dataloader hook's `InputError` until the Trainer that asked reads the loader.

    Lightning patches `DataLoader` while it calls such a hook. After an exception it leaves the
    patch in place, which breaks some later loaders of the same process.
    """

    @wraps(hook)
    def load(data: "RowData") -> Iterable[T]:
        try:
            return hook(data)
        except InputError as error:
            if data.trainer is None or data.trainer.state.status != "running":
                raise
            return _FailedLoader(error)

    return load


@dataclass(frozen=True)
class _FailedLoader:
    error: InputError

    def __iter__(self) -> NoReturn:
        raise self.error


class RowData(LightningDataModule):
    """The base class of `Synthetic`, `Boston`, `Arrays` and `Table`.

    `LinearRegression` gets each batch as a `Batch` of float64 tensors, with `batch.x` shaped
    (rows, terms) and `batch.y` shaped (rows, targets). Any other module gets the usual tuple
    `(x, y)`, or `(x, y, weight)`, in its own dtype.

    Attributes:
        split: How the rows are divided into training, validation and test rows.
        batch_size: The number of rows in a training step, over all devices, or "auto".
        missing: What to do with a row that lacks a number.
        day_first: Whether labels that are dates put the day first, if the user has said so.
        absorbs: Whether any column is to be absorbed as fixed effects. Like `has_time` and
            `has_instruments`, this is known before any row is read.
        has_time: Whether the rows are placed in time, by `--data.time`.
        has_instruments: Whether a formula names instruments.
        source: The absolute path of the input, or empty if the rows are not in files.
        given: The same as `source`, for each held-out split that has a table of its own.
        all_rows: Whether `validate` and `test` score every row, and not only the held-out rows.
        scored: Which rows were scored last, in words, such as "102 held-out rows".
        notes: The notes from the last scoring or prediction.
    """

    missing: Missing = "drop"
    day_first: bool | None = None
    absorbs = False
    has_time = False
    has_instruments = False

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
        self.split = Split(
            test_fraction=test_fraction,
            val_fraction=val_fraction,
            order=split,
            seed=seed,
            folds=folds,
        )
        self.batch_size = batch_size
        self.source = ""
        self.given: dict[SplitName, str] = {}
        self.all_rows = False
        self.scored = ""
        self.notes: list[Note] = []
        self._needs = Needs()
        self._storage: Storage | None = None
        self._given_storage: dict[SplitName, Storage] = {}
        self._dataset: Dataset | None = None
        self._prepared_for: _Request | None = None
        self._user_dtype: torch.dtype | None = None

    # Lightning's hooks

    def setup(self, stage: str) -> None:
        """Find out which kind of module the batches are for. No rows are read yet.

        Most DataModules read their data here. Ours wait for `prepare`, because the best way to
        read depends on the model, and Lightning sets the model up after the data. SGD needs
        shuffled batches, for example, while the analytic solver can stream a table of any size.
        """
        self._user_dtype = None
        if self.trainer is None or self._model is not None:
            return
        # The module is a user's own. It gets plain shuffled batches in the dtype of its parameters.
        if self.absorbs:
            raise InputError(
                "--data.absorb works only with LinearRegression, which stores the effects."
            )
        if self.has_instruments:
            raise InputError("A formula with instruments works only with LinearRegression.")
        parameters = self.trainer.lightning_module.parameters()
        self._user_dtype = next((parameter.dtype for parameter in parameters), torch.float64)
        self._needs = Needs()

    @_raising_when_read
    def train_dataloader(self) -> Iterable[Batch]:
        """Return the training batches, which come in a new random order in every epoch.

        The result takes the place of a DataLoader. The rows were shuffled once, when they were
        loaded, so each batch is just a slice of the stored rows. A batch keeps the same rows in
        every epoch, and only the order of the batches changes.
        """
        batches = self.prepare().loaders["train"]
        if isinstance(batches, Batches):  # Only the analytic solver, with no steps, has a stream.
            batches = batches.shuffled(self._epoch_seed)
        return self._safe_from_hooks(batches)

    @_raising_when_read
    def val_dataloader(self) -> Iterable[Batch]:
        """Return the validation batches, of which there are none unless rows are held out for it.

        Under `trainer.validate`, the rows are chosen in the same way as by `test_dataloader`.
        """
        if self.trainer is not None and self.trainer.state.fn != "fit":
            return self._batches_to_score("val")
        dataset = self.prepare()
        if dataset.val is not None:
            return self._safe_from_hooks(dataset.loaders["val"])
        # Our model turns validation off, but a Tuner asks for this loader before that, and warns
        # if its length is 0. So our model gets an empty loader that has no length.
        return [] if self._model is None else Reiterable(list)

    @_raising_when_read
    def test_dataloader(self) -> Iterable[Batch]:
        """Return the batches that `trainer.test` scores.

        If the model was fitted on this data, they hold the test rows that the fit held out, unless
        `all_rows` is set. Any other data is new to the model, so all of its rows are scored. If
        the test rows have a table of their own, only that table is read.
        """
        return self._batches_to_score("test")

    @_raising_when_read
    def predict_dataloader(self) -> Iterable[Query]:
        """Return every row, in the order of the input, as batches for `trainer.predict`."""
        return self._safe_from_hooks(self.queries(self._fitted_schema(), self._fitted_effects()))

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        """Return the batch in the form that the module expects. It is on its device already.

        Lightning calls this hook in place of the module's, so it calls a module's own one in turn.
        """
        batch = self._in_modules_form(batch)
        module = None if self.trainer is None else self.trainer.lightning_module
        if module is not None and is_users_hook(module, "transfer_batch_to_device"):
            return module.transfer_batch_to_device(batch, device, dataloader_idx)
        return batch

    def _in_modules_form(self, batch: Any) -> Any:
        dtype = self._user_dtype
        if dtype is None:
            return batch
        if isinstance(batch, Query):
            return batch.x.to(dtype)
        if isinstance(batch, Batch):
            batch = [batch.x, batch.y] if batch.weight is None else batch[:3]
        elif not isinstance(batch, tuple | list):  # A hook has made another form of it.
            return batch
        return tuple(tensor.to(dtype) for tensor in batch)

    def _safe_from_hooks(self, batches: Iterable[T]) -> Iterable[T]:
        """Return copies of the batches if a user's hook will see them, and may write to them."""
        return Copies(batches) if self._needs_copies() else batches

    def _needs_copies(self) -> bool:
        return self.trainer is not None and bool(name_hooks(self.trainer, self))

    # Reading the rows

    def prepare(self, needs: "Needs | None" = None) -> Dataset:
        """Read, split and shuffle the rows, and return them as a `Dataset`.

        The result is kept until the needs, the batch size or the Trainer's devices change. Without
        `needs`, those of the last call apply. Every rank must call this.
        """
        if needs is not None:
            self._needs = needs
        needs = self._needs
        ranks = ranks_of(self.trainer)
        request = _Request(ranks=ranks, needs=needs, batch_size=self.batch_size)
        if self._dataset is not None and self._prepared_for == request:
            return self._dataset
        with raise_on_all_ranks(ranks):
            if self._storage is None or not (needs.streamed or self._storage.is_shuffled):
                self._storage = self.load(needs.streamed)
                self._given_storage = {}  # They were encoded by the schema of the earlier rows.
            schema = needs.applied_to(self._storage.schema)
        self._load_given_splits(schema.without_instruments(), ranks)
        dataset = use_instruments(prepare_dataset(self._storage, schema, ranks, self.batch_size))
        self._dataset = add_given_rows(dataset, self._given_storage, self.day_first)
        self._prepared_for = request
        return self._dataset

    def _load_given_splits(self, schema: Schema, ranks: Ranks) -> None:
        """Read each given table that is not yet loaded in a form that suits the model."""
        for split in self.given:
            # Test rows are read once, but SGD reads the validation rows in every epoch.
            streamed = self._needs.streamed or split == "test"
            with raise_on_all_ranks(ranks):
                loaded = self._given_storage.get(split)
                if loaded is None or not (streamed or loaded.is_shuffled):
                    self._given_storage[split] = self.load_given(split, schema, streamed)

    def load(self, streamed: bool) -> Storage:
        """Read the rows for a fit, and learn their schema. A subclass must implement this.

        The result must be shuffled, as a `Store` is, unless `streamed` is true.
        """
        raise NotImplementedError

    def load_for(self, schema: Schema) -> Storage:
        """Read the rows to score, by a fitted model's `schema`. A subclass must implement this."""
        raise NotImplementedError

    def load_given(self, split: SplitName, schema: Schema, streamed: bool) -> Storage:
        """Read the table of a split in `given` for a fit, by the training rows' `schema`."""
        raise NotImplementedError

    def load_given_for(self, split: SplitName, schema: Schema) -> Storage:
        """Read the table of a split in `given` to score it, by a fitted model's `schema`."""
        raise NotImplementedError

    def queries(self, schema: Schema, effects: Effects | None = None) -> Iterable[Query]:
        """Return every row as batches to predict, in order. A subclass must implement this.

        `schema` and `effects` are those of the fitted model.
        """
        raise NotImplementedError

    def _epoch_seed(self) -> list[int]:
        epoch = 0 if self.trainer is None else self.trainer.current_epoch
        return [self.split.seed, epoch]

    # Scoring a fitted model

    def identity(self, provenance: Provenance) -> Identity:
        """Return what a checkpoint keeps in order to recognise this data and its split later."""
        identity = identity_of(self.source, self.split, provenance)
        if provenance.given:
            identity["given"] = {
                split: {"source": self.given[split], "checksum": table.checksum}
                for split, table in provenance.given.items()
            }
        return identity

    def _batches_to_score(self, split: SplitName) -> Iterable[Batch]:
        schema = self._fitted_schema()
        ranks = ranks_of(self.trainer)
        terms = schema.width
        is_given = split in self.given and not self.all_rows
        if not is_given and not self.all_rows:
            schema = self._schema_to_find_held_out_rows(schema)
        with raise_on_all_ranks(ranks):
            storage = self.load_given_for(split, schema) if is_given else self.load_for(schema)
            self.notes = list(storage.provenance.notes)
            choose = self._choose_given_rows if is_given else self._choose_rows_to_score
            span = choose(storage, split)
        effects = self._fitted_effects()
        offsets = None
        if effects is not None:
            offsets = match_effects(effects, storage.absorbed_ids, self.day_first, ranks.device)
            self.notes += offsets.notes
        collate = Collator(
            schema, ranks, subtract_effects=offsets, sparse_entries=storage.sparse_entries
        )
        batches = storage.batches(span, collate)
        if schema.width > terms:
            batches = changed_batches(batches, lambda batch: batch._replace(x=batch.x[:, :terms]))
        return self._safe_from_hooks(batches)

    def _schema_to_find_held_out_rows(self, schema: Schema) -> Schema:
        """Return the model's schema, with any instruments of its fit if this data has them.

        The fit dropped the rows that lack an instrument, so its split depends on the instruments.
        """
        fitted = schema.with_instruments
        if fitted is None:
            return schema
        names = (column.name for column in fitted.columns if column not in schema.columns)
        return fitted if self.has_instruments or any(map(self.has_column, names)) else schema

    def has_column(self, name: str) -> bool:
        """Return whether the data has a column with this name. Only a table can have one."""
        return False

    def _choose_given_rows(self, storage: Storage, split: SplitName) -> range:
        """Return the positions of all the rows of a given table, and describe them in `scored`.

        It raises `InputError` if the fit had the same files, and they have changed since.
        """
        provenance = storage.provenance
        trained_on = {} if self._model is None else self._model.trained_on
        fitted = trained_on.get("given", {}).get(split, {})
        if fitted.get("checksum") == provenance.checksum:
            self.scored = counted(provenance.rows, "held-out row")
        elif self.given[split] and fitted.get("source") == self.given[split]:
            raise InputError(
                f"{provenance.name} (--data.{split}_path) has changed since the fit. To score its "
                "rows as they are, name it with --data.path."
            )
        else:
            self.scored = f"all {counted(provenance.rows, 'row')}"
        return range(provenance.rows)

    def _choose_rows_to_score(self, storage: Storage, split: SplitName) -> range:
        """Return the positions in `storage` of the rows to score, and describe them in `scored`.

        They are the held-out rows of `split` if the model was fitted on this data and `all_rows` is
        not set. Otherwise they are all the rows.
        """
        if not self.all_rows and self._model_was_fitted_on(storage.provenance):
            span = storage.partition.spans[split]
            self.scored = counted(len(span), "held-out row")
        else:
            span = range(storage.provenance.rows)
            self.scored = f"all {counted(len(span), 'row')}"
        if not span:
            raise InputError(
                f"No rows were held out as '{split}' (--data.{split}_fraction was 0). "
                "Name a file to score with --data.path."
            )
        return span

    def _model_was_fitted_on(self, provenance: Provenance) -> bool:
        """Return whether these are the rows of the fit, and add a note if their split differs.

        It raises `InputError` if the fit's file has changed since. A user's own module keeps no
        record of its data, and is assumed to have been fitted on ours.
        """
        current = self.identity(provenance)
        fitted = current if self._model is None else self._model.trained_on
        if not same_rows(fitted, current):
            if self.source and fitted.get("source") == self.source:
                raise InputError(
                    f"{provenance.name} has changed since the fit, so its held-out rows are not "
                    "known. To score all of its rows, name it with --data.path."
                )
            return False
        if not same_split(fitted, current):
            message = (
                "The scored rows may include training rows, because the split differs from the one "
                "that the fit used."
            )
            self.notes.append(Note("split_changed", message))
        return True

    @property
    def _model(self) -> "FittedModel | None":
        """The `LinearRegression` that the Trainer is running with this DataModule.

        It is None if there is no Trainer yet, or if the Trainer runs a user's own LightningModule.
        """
        module = None if self.trainer is None else self.trainer.lightning_module
        return module if isinstance(module, FittedModel) else None

    def _fitted_schema(self) -> Schema:
        """Return the model's schema, so that no level or mean is learned from the rows to score.

        Without a fitted `LinearRegression`, the schema is learned from our own training rows.
        """
        model = self._model
        if model is None or model.schema is None:
            return self.prepare().schema
        if self.missing == "mean":
            return with_fills(model.input_schema(), model.trained_on)
        return model.input_schema()

    def _fitted_effects(self) -> Effects | None:
        return None if self._model is None else self._model.absorbed_effects()

    def __getstate__(self) -> dict[str, Any]:
        """Leave the loaded rows out of a pickle. A spawned rank or a copy loads them for itself."""
        return {**vars(self), "_storage": None, "_given_storage": {}, "_dataset": None}


@dataclass(frozen=True)
class Needs:
    """What a model tells a DataModule about itself, so that the rows are read to suit it.

    Attributes:
        streamed: Whether the model only passes over the rows in order, as the analytic solver does.
            Otherwise it needs shuffled batches.
        bias: Whether the model has a bias. Without one, the first column of labels gets a term
            for every level.
        penalised: Whether the model has a ridge or lasso penalty. With one, every column of labels
            gets a term for every level.
        allows_wide: Whether the model can have more terms than a dense solve takes.
        many_passes: Whether the analytic solver reads the rows again and again, or fold by fold.
            A copy of arrays is then quicker than taking the rows from them each time.
    """

    streamed: bool = False
    bias: bool = True
    penalised: bool = False
    allows_wide: bool = False
    many_passes: bool = False

    def applied_to(self, schema: Schema) -> Schema:
        """Return the schema whose terms suit the model. Raise InputError if they are too many."""
        return schema.for_model(bias=self.bias, ridge=self.penalised, allows_wide=self.allows_wide)


class _Request(NamedTuple):
    """Everything that a prepared `Dataset` depends on, apart from the rows."""

    ranks: Ranks
    needs: Needs
    batch_size: BatchSize


@runtime_checkable
class FittedModel(Protocol):
    """The attributes of `LinearRegression` that the DataModules use.

    This protocol stands in for that class, which cannot be imported here because it imports us.
    """

    schema: Schema | None
    trained_on: Identity

    def input_schema(self) -> Schema:
        """Return the schema by which rows are read for the model."""

    def absorbed_effects(self) -> Effects | None:
        """Return the fixed effects that the model has learned, if it absorbs any column."""
