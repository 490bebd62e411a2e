"""`Arrays`: the DataModule for NumPy arrays and tensors that are already in memory."""

from collections.abc import Iterable, Iterator

from lit_linreg.data.base import Needs, RowData
from lit_linreg.data.ranks import ranks_of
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
from lit_linreg.errors import InputError


class Arrays(RowData):
    """NumPy arrays, SciPy sparse matrices or tensors of any real type.

    The analytic solver reads large arrays in place, so leave them unchanged until you have scored
    the model. SGD keeps a shuffled copy, in which features of 16 or 32 bits keep their width.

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
        """Return a view of large arrays if they need no shuffle, and else a shuffled copy."""
        if streamed and is_worth_viewing(self._data):
            return view_arrays(
                self._data, self._partition(), name=type(self).__name__, shuffles=False
            )
        return self._store()

    def load_for(self, schema: Schema) -> Storage:
        """Return the rows to score, after checking that their columns suit the model's `schema`."""
        self._check_columns(schema)
        if schema.classes is not None and self._data.schema.classes is None:
            raise InputError("The model predicts classes, so give Arrays classes=True.")
        if schema.classes is None and self._data.schema.classes is not None:
            raise InputError("The model predicts numbers, but y holds classes.")
        if self._has_changed():
            raise InputError(
                "The arrays have changed since the fit, which read them in place, so its rows are "
                "gone. Give Arrays a copy of any array that you will change. To score the new "
                "values, make a new Arrays."
            )
        if self._storage is not None and self._storage.schema.classes == schema.classes:
            return self._storage
        return self.load(streamed=False) if schema.classes is None else self._store(schema.classes)

    def queries(self, schema: Schema, effects: Effects | None = None) -> Iterable[Query]:
        """Return the rows of `x` as batches to predict, in their original order."""
        self._check_columns(schema)
        return Reiterable(self._read_queries)

    def _store(self, classes: Classes | None = None) -> Storage:
        return store_arrays(
            self._data, self._partition(), name=type(self).__name__, classes=classes
        )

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
