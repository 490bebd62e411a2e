"""`Arrays`: the DataModule for NumPy arrays and tensors that are already in memory."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np

from lit_linreg.data.base import Needs, RowData
from lit_linreg.data.ranks import ranks_of
from lit_linreg.data.read_loader import Transform, check_ranks_agree, loader_shuffles, read_loader
from lit_linreg.engine.linalg.conversion import Values
from lit_linreg.engine.store.array_storage import (
    ArrayView,
    is_worth_viewing,
    store_arrays,
    view_arrays,
)
from lit_linreg.engine.store.batches import BatchSize, Query, Reiterable, array_queries
from lit_linreg.engine.store.class_arrays import holds_classes
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.engine.store.matrices import Matrices, group_codes, time_codes
from lit_linreg.engine.store.storage import Storage
from lit_linreg.engine.tables.roles import check_split_key
from lit_linreg.engine.tables.split import Order, Partition
from lit_linreg.engine.tables.split_by import partition_arrays
from lit_linreg.engine.terms.classes import Classes
from lit_linreg.engine.terms.fixed_effects import Effects
from lit_linreg.engine.terms.schema import Schema, check_size
from lit_linreg.errors import InputError, python_errors

# These arguments have a value for each row.
_OPTIONS_BY_ROW = ("sample_weight", "cluster", "split_by")


class Arrays(RowData):
    """NumPy arrays, SciPy sparse matrices or tensors of any real type.

    Large arrays may be read in place, so leave them unchanged until you have scored the model. Any
    shuffled copy, such as SGD needs, keeps features of 16 or 32 bits at their own width.

    Args:
        x: The features, shaped (rows, features). A vector is one feature.
        y: The targets, shaped (rows, targets). A vector is one target. A vector of words holds
            classes.
        sample_weight: A precision weight for each row. A row of weight zero is left out.
        cluster: A group id for each row, for clustered standard errors.
        test_fraction: The fraction of the rows that is held out to score the fit.
        val_fraction: The fraction that is held out to monitor each epoch and to choose a penalty.
        split: Which rows are held out: `random` ones, the last ones (`ordered`), whole groups
            (`group`) or the latest ones (`time`).
        seed: The random seed for the split and the shuffle.
        batch_size: The number of rows in a training step, over all devices.
        split_by: The group or the time of each row, for a split by `group` or `time`.
        folds: The number of folds for cross-validation within the training rows, or 0 for none.
        classes: Whether the values of `y` are classes even though they are numbers.
    """

    def __init__(
        self,
        x: Values,
        y: Values,
        sample_weight: Values | None = None,
        cluster: Values | None = None,
        test_fraction: float = 0.2,
        val_fraction: float = 0.0,
        split: Order = "random",
        seed: int = 0,
        batch_size: BatchSize = "auto",
        split_by: Values | None = None,
        folds: int = 0,
        classes: bool = False,
    ) -> None:
        super().__init__(
            test_fraction=test_fraction,
            val_fraction=val_fraction,
            split=split,
            seed=seed,
            batch_size=batch_size,
            folds=folds,
        )
        check_split_key(self.split, has_key=split_by is not None)
        self._data = Matrices.of(
            x, y, sample_weight, cluster, has_classes=holds_classes(y, classes)
        )
        self._split_keys = None
        if split_by is not None:
            encode = time_codes if split == "time" else group_codes
            keys = encode(split_by, "split_by")
            rows = len(self._data.x)
            if len(keys) != rows:
                raise InputError(f"x has {rows:,} rows, but split_by has {len(keys):,}.")
            self._split_keys = keys
        self._loader_checksum: int | None = None

    @classmethod
    def from_loader(
        cls, loader: Iterable[Any], transform: Transform | None = None, **options: Any
    ) -> Self:
        """Read a loader once, with no gradients, and keep its rows in memory at their own width.

        Use this when batches are costly to make, as they are for a probe on a frozen network. A
        fit on the loader itself would read it several times in every epoch. With several ranks,
        each reads the whole loader, and all must get the same rows in the same order.

        Args:
            loader: Any iterable of batches.
            transform: Turns a batch of any form into `(x, y)` or `(x, y, weight)`, and may run a
                network on any device. Without it, the batches must have that form already.
            options: Any other arguments of `Arrays`, such as `classes` and `test_fraction`.
        """
        cls._check_loader_options(loader, options)
        rows = read_loader(loader, transform)
        if rows.weight is not None:
            if options.get("sample_weight") is not None:
                raise InputError("The batches have weights already, so leave out sample_weight=.")
            options["sample_weight"] = rows.weight
        data = cls(rows.x, rows.y, **options)
        data._loader_checksum = rows.checksum
        return data

    @classmethod
    def _check_loader_options(cls, loader: Iterable[Any], options: dict[str, Any]) -> None:
        """Refuse bad options before the loader is read, which may take hours."""
        known = [name for name in inspect.signature(cls).parameters if name not in ("x", "y")]
        if unknown := sorted(options.keys() - known):
            raise InputError(
                f"from_loader has no option {unknown[0]}=. It takes {', '.join(known)}."
            )
        by_row = [name for name in _OPTIONS_BY_ROW if options.get(name) is not None]
        needs_order = [f"{name}=" for name in by_row]
        if options.get("split") == "ordered":
            needs_order.append('split="ordered"')
        if needs_order and loader_shuffles(loader):
            raise InputError(
                f"{needs_order[0]} depends on the order of the rows, but the loader shuffles them. "
                "Make the loader with shuffle=False."
            )
        one_row = np.ones(1)  # The constructor checks the other options, on any rows.
        trial: dict[str, Any] = options | dict.fromkeys(by_row, one_row)
        with python_errors():
            cls(one_row, one_row, **trial)

    def setup(self, stage: str) -> None:
        """Set up as `RowData` does, and check that a loader gave every rank the same rows."""
        super().setup(stage)
        if self._loader_checksum is not None:
            check_ranks_agree(self._loader_checksum, ranks_of(self.trainer))

    def prepare(self, needs: Needs | None = None) -> Dataset:
        """Prepare the rows as `RowData` does, but refuse too many terms before copying any.

        A new fit, which brings its `needs`, reads the arrays again if they were read in place and
        have changed since.
        """
        check_size({"x": self._data.schema.width}, (needs or self._needs).allows_wide)
        if needs is not None and any(ranks_of(self.trainer).collect(self._has_changed())):
            self._storage = None
            self._dataset = None
        return super().prepare(needs)

    def load(self, streamed: bool) -> Storage:
        """Return a view of large arrays if a few passes will do, and else shuffled rows."""
        needs_few_passes = streamed and not self._needs.many_passes and not self.split.folds
        if needs_few_passes and is_worth_viewing(self._data):
            return view_arrays(
                self._data, self._partition(), name=type(self).__name__, shuffles=False
            )
        return self._shuffled()

    def load_for(self, schema: Schema) -> Storage:
        """Return the rows to score, after checking that their columns suit the model's `schema`."""
        self._check_columns(schema)
        if schema.classes is not None and self._data.schema.classes is None:
            raise InputError("The model predicts classes, so give Arrays classes=True.")
        if schema.classes is None and self._data.schema.classes is not None:
            raise InputError("The model predicts numbers, but y holds classes.")
        if self._has_changed():
            raise InputError(
                "The arrays have changed since the fit, which did not copy them, so the original "
                "rows are lost. Give Arrays a copy of any array that you will change. To score the "
                "new values, make a new Arrays."
            )
        if self._storage is not None and self._storage.schema.classes == schema.classes:
            return self._storage
        if schema.classes is None:
            return self.load(streamed=False)
        return self._shuffled(schema.classes)

    def queries(self, schema: Schema, effects: Effects | None = None) -> Iterable[Query]:
        """Return the rows of `x` as batches to predict, in their original order."""
        self._check_columns(schema)
        return Reiterable(self._read_queries)

    def _shuffled(self, classes: Classes | None = None) -> Storage:
        """Return a shuffled copy, or a shuffled view of a loader's rows, which never change."""
        name = type(self).__name__
        if self._loader_checksum is not None and is_worth_viewing(self._data):
            return view_arrays(self._data, self._partition(), name, shuffles=True, classes=classes)
        return store_arrays(self._data, self._partition(), name, classes=classes)

    def _partition(self) -> Partition:
        used = self._data.used_rows
        keys = None if self._split_keys is None else self._split_keys[used]
        return partition_arrays(self.split, len(used), keys)

    def _has_changed(self) -> bool:
        return isinstance(self._storage, ArrayView) and self._storage.has_changed()

    def _needs_copies(self) -> bool:
        """Also copy batches that are slices of the user's arrays, as a step may write to them."""
        is_in_place = isinstance(self._storage, ArrayView) and not self._storage.shuffles
        return is_in_place or super()._needs_copies()

    def _read_queries(self) -> Iterator[Query]:
        return array_queries(self._data.x, ranks_of(self.trainer).device)

    def _check_columns(self, schema: Schema) -> None:
        features = self._data.x.shape[1]
        targets = self._data.y.shape[1]
        columns_of_y = len(schema.targets) if schema.classes is None else 1
        has_same_shape = (features, targets) == (len(schema.terms), columns_of_y)
        if not has_same_shape or schema.labels or schema.formula or schema.absorbed:
            raise InputError(
                f"The model takes {len(schema.terms)} terms and gives {len(schema.targets)} "
                f"targets, but x and y have {features} and {targets} columns of numbers. A model "
                "with labels, effects or a formula needs a Table."
            )
        if not self._data.schema.columns[0].entry_name:  # A wide array has no names to compare.
            schema.check_order(self._data.schema.terms)
