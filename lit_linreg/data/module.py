"""What our DataModules share: the split, the batches, and the link to the model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal

import torch
from lightning import LightningDataModule

from lit_linreg.data.batches import Batches, Feed, Query, Stream, automatic_batch_size, on_device
from lit_linreg.data.ranks import ranks_of, together
from lit_linreg.data.store import tensors
from lit_linreg.errors import InputError, Note, counted
from lit_linreg.linalg.rows import Block, Ranks, Rows, block_rows
from lit_linreg.report.progress import track
from lit_linreg.tables.encoding import Packed
from lit_linreg.tables.split import Name, Order, Split
from lit_linreg.terms.expansion import Expander
from lit_linreg.terms.prepared import Account, Members, Prepared
from lit_linreg.terms.schema import Schema

BatchSize = int | Literal["auto"]


@dataclass(frozen=True)
class Loaded:
    """Encoded rows: the store, or a way to stream a rank's share of a span of it."""

    schema: Schema
    account: Account
    rows: Packed | Callable[[range, Ranks], Iterable[Packed]]


class RowData(LightningDataModule):
    """The base of `Arrays`, `Synthetic`, `Table` and `Boston`."""

    def __init__(
        self,
        test_fraction: float,
        val_fraction: float,
        split: Order,
        seed: int,
        batch_size: BatchSize,
    ) -> None:
        super().__init__()
        if batch_size != "auto" and (isinstance(batch_size, str) or batch_size < 1):
            raise InputError(f"--data.batch_size must be 'auto' or at least 1, not {batch_size}.")
        self.split = Split(test_fraction, val_fraction, split, seed)
        self.batch_size = batch_size
        self.all_rows = False  # score every row, not the held-out ones
        self.source = ""  # the absolute path, if the rows are in files
        self.scored = ""  # in words, which rows were last scored
        self.notes: list[Note] = []  # from the last scoring or prediction
        self._loaded: Loaded | None = None
        self._prepared: Prepared | None = None
        self._wanted: object = None  # what `_prepared` was made for
        self._batches: dict[Name, Iterable[Block]] = {}

    def load(self, streamed: bool) -> Loaded:
        """Read the rows and learn their schema. `streamed` allows doing without a store."""
        raise NotImplementedError

    def load_for(self, schema: Schema) -> Loaded:
        """Read the rows to score a fitted model on them."""
        raise NotImplementedError

    def queries(self, schema: Schema) -> Iterable[Query]:
        """Every row, in the order of the input."""
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.prepare().val is None and self.trainer is not None:
            # As if we had no val_dataloader, for this fit: Lightning warns of an empty one.
            source = self.trainer.fit_loop.epoch_loop.val_loop._data_source
            source.instance = self.trainer.lightning_module

    def prepare(self) -> Prepared:
        """The rows as the attached model needs them. The result, with its moments, is kept."""
        ranks, options = ranks_of(self.trainer), getattr(self._model, "hparams", {})
        streamed = options.get("solver") == "analytic"
        bias, ridge = options.get("bias", True), bool(options.get("ridge"))
        wanted = (ranks, streamed, bias, ridge, self.batch_size)
        if self._prepared is not None and self._wanted == wanted:
            return self._prepared
        with together(ranks):
            if self._loaded is None or (callable(self._loaded.rows) and not streamed):
                self._loaded = self.load(streamed)
            account, schema = self._loaded.account, self._loaded.schema.for_model(bias, ridge)
            spans = self.split.spans(account.rows)
        if len(set(ranks.collect(account.checksum))) > 1:
            raise InputError(f"The ranks have read different data from {account.name}.")
        train, terms = len(spans["train"]), len(schema.terms)
        size = automatic_batch_size(train, terms) if self.batch_size == "auto" else self.batch_size
        self._batches = _batches(self._loaded, schema, ranks, spans, size)
        rows = {
            name: Rows(
                partial(_tracked, self._batches[name], len(span) // ranks.size),
                terms,
                len(schema.targets),
                ranks,
            )
            for name, span in spans.items()
            if span
        }
        steps, sizes = -(-train // size), {str(name): len(span) for name, span in spans.items()}
        self._prepared = Prepared(
            schema,
            account,
            rows["train"],
            rows.get("val"),
            rows.get("test"),
            sizes,
            min(size, train),
            steps,
            train / steps,
            partial(self._mixed, self._loaded, schema, ranks)
            if callable(self._loaded.rows)
            else None,
        )
        self._wanted = wanted
        return self._prepared

    def train_dataloader(self) -> Iterable[Block]:
        self.prepare()
        batches = self._batches["train"]
        if not isinstance(batches, Batches):
            return batches
        return Batches(batches.feed, batches.span, batches.size, self._epoch_seed)

    def val_dataloader(self) -> Iterable[Block]:
        if self.trainer is None or self.trainer.state.fn == "fit":
            return [] if self.prepare().val is None else self._batches["val"]
        return self._scored("val")

    def test_dataloader(self) -> Iterable[Block]:
        return self._scored("test")

    def predict_dataloader(self) -> Iterable[Query]:
        return self.queries(self._fitted_schema())

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch  # it was made there

    def identity(self, account: Account) -> dict[str, Any]:
        """What a checkpoint keeps to recognise its data."""
        return {
            "source": self.source,
            "checksum": account.checksum,
            "split": asdict(self.split),
            "rows": account.rows,
        }

    def __getstate__(self) -> dict[str, Any]:
        """Spawned ranks and copies read the rows for themselves."""
        return {**vars(self), "_loaded": None, "_prepared": None, "_batches": {}}

    @property
    def _model(self) -> object:
        return None if self.trainer is None else self.trainer.lightning_module

    def _epoch_seed(self) -> list[int]:
        return [self.split.seed, 0 if self.trainer is None else self.trainer.current_epoch]

    def _mixed(
        self, loaded: Loaded, schema: Schema, ranks: Ranks
    ) -> Iterator[tuple[Block, Members]]:
        count = loaded.account.rows
        for block in _batches(loaded, schema, ranks, {"train": range(count)}, 0)["train"]:
            assert block.row is not None
            members = self.split.members(block.row.cpu().numpy(), count)
            yield block, {n: torch.from_numpy(at).to(ranks.device) for n, at in members.items()}

    def _fitted_schema(self) -> Schema:
        """The model's own: levels and means are never learned from rows being judged."""
        return getattr(self._model, "schema", None) or self.prepare().schema

    def _scored(self, name: Name) -> Iterable[Block]:
        schema, ranks = self._fitted_schema(), ranks_of(self.trainer)
        with together(ranks):
            loaded = self.load_for(schema)
            self.notes = list(loaded.account.notes)
            span = range(loaded.account.rows)
            self.scored = f"all {counted(len(span), 'row')}"
            if not self.all_rows and self._was_trained_on(loaded.account):
                span = self.split.spans(len(span))[name]
                self.scored = counted(len(span), "held-out row")
            if not span:
                raise InputError(
                    f"No rows were held out as '{name}' (--data.{name}_fraction was 0). "
                    "Name a file to score with --data.path."
                )
        return _batches(loaded, schema, ranks, {name: span}, 0)[name]

    def _was_trained_on(self, account: Account) -> bool:
        """Other data is new to the model, so none of it needs holding out."""
        now = self.identity(account)
        then = now | getattr(self._model, "trained_on", {})
        if then["checksum"] != now["checksum"]:
            if self.source and then["source"] == self.source:
                raise InputError(
                    f"{account.name} has changed since the fit, so its held-out rows are not "
                    "known. To score all of its rows, name it with --data.path."
                )
            return False
        if not same_split(then, now):
            message = "The split is not that of the fit: training rows may be among those scored."
            self.notes.append(Note("split_changed", message))
        return True


def same_split(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Of two identities. They are parsed first, so that a field added later takes its default."""
    splits = [Split(**each["split"]) if "split" in each else None for each in (one, other)]
    return splits[0] == splits[1] and one.get("rows") == other.get("rows")


def _batches(
    loaded: Loaded, schema: Schema, ranks: Ranks, spans: dict[Name, range], train_size: int
) -> dict[Name, Iterable[Block]]:
    rows = loaded.rows
    if not callable(rows):
        feed, large = Feed(rows, schema, ranks), block_rows(len(schema.terms)) * ranks.size
        return {
            n: Batches(feed, s, train_size if n == "train" else large) for n, s in spans.items()
        }
    expand = Expander(schema, ranks.device)

    def stream(span: range) -> Iterator[Block]:
        most = block_rows(len(schema.terms))  # dummies are expanded for this many rows at most
        pieces = (
            {key: part[start : start + most] for key, part in packed.items()}
            for packed in map(tensors, rows(span, ranks))
            for start in range(0, len(packed["y"]), most)
        )
        return map(expand, on_device(pieces, ranks.device))

    return {name: Stream(partial(stream, span)) for name, span in spans.items()}


def _tracked(batches: Iterable[Block], rows: int) -> Iterable[Block]:
    if rows < 10**6 or isinstance(batches, Stream):  # a stream has a bar of its own
        return batches
    return track(batches, "Summing over the rows", rows, lambda block: len(block.x))
