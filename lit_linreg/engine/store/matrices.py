"""Checks a user's features, targets, weights and group ids, given as arrays or tensors.

`solve` and `LitRegressor` fit these arrays in place, and `Arrays` uses `array_storage.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_linreg.engine.array_types import Indices
from lit_linreg.engine.linalg.conversion import (
    LARGEST,
    Matrix,
    Values,
    as_float64,
    as_matrix,
    column_names,
    densified,
    float64_blocks,
)
from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.rows import Batch, Rows, block_rows
from lit_linreg.engine.linalg.sparse import is_sparse, parts_of
from lit_linreg.engine.linalg.sparse_input import is_sparse_input
from lit_linreg.engine.store.class_arrays import (
    array_class_notes,
    check_one_column,
    classes_among,
    encode_classes,
    recode,
)
from lit_linreg.engine.terms.classes import Classes
from lit_linreg.engine.terms.schema import Column, Schema, check_size
from lit_linreg.errors import InputError, Note

# How `str` spells the missing values of Python, NumPy and pandas.
_MISSING_IDS = ("None", "nan", "<NA>", "NaT")


@dataclass(frozen=True)
class Matrices:
    """A user's arrays, checked to have the same number of rows.

    A numeric array or tensor given as `x` or `y` is not copied, and keeps its dtype and device. Its
    values are not checked yet, because that would take a pass of its own. A sparse `x` becomes a
    float64 CSR tensor, and a sparse `y` is made dense.

    Attributes:
        x: The features, shaped (rows, features).
        y: The targets, shaped (rows, targets). For classes it is one column, which holds the index
            of each row's class in `schema.classes`.
        weight: The sample weights in float64 on the CPU, shaped (rows,), if any were given.
        cluster: The index of each row's cluster, from 0, shaped (rows,), if any were given.
        schema: Names the features after a DataFrame's columns, or else numbers them.
    """

    x: Matrix
    y: Matrix
    weight: Tensor | None
    cluster: Tensor | None
    schema: Schema

    @classmethod
    def of(
        cls,
        x: Values,
        y: Values,
        sample_weight: Values | None,
        cluster: Values | None = None,
        has_classes: bool = False,
        allows_wide: bool = True,
    ) -> "Matrices":
        """Check the arrays' types and shapes, the sample weights, and that no cluster is missing.

        An `x` or a `y` of one dimension is taken as one column. With `has_classes`, each distinct
        value of `y` is a class, until `with_classes_of` keeps those of the training rows. A sparse
        `x` that is too wide, given `Objective.allows_wide`, is refused before it is converted.
        """
        if is_sparse_input(x) and len(np.shape(x)) == 2:
            check_size({"x": np.shape(x)[1]}, allows_wide)
        names = column_names(x)
        x = as_matrix(x, "x")
        classes = None
        if has_classes:
            check_one_column(y)
            classes, y = encode_classes(_without_missing(y, "y"))
        y = as_matrix(y, "y")
        weight = None if sample_weight is None else _checked_weights(sample_weight)
        codes = None if cluster is None else torch.from_numpy(group_codes(cluster, "cluster"))
        for name, other in {"y": y, "sample_weight": weight, "cluster": codes}.items():
            if other is not None and len(other) != len(x):
                raise InputError(f"x has {len(x):,} rows, but {name} has {len(other):,}.")
        if not len(x) or not y.shape[1]:
            raise InputError(f"There is nothing to fit: y has shape {tuple(y.shape)}.")
        schema = Schema.numbered(x.shape[1], y.shape[1])
        if names:
            schema = Schema(tuple(map(Column, names)), schema.targets)
        if classes is not None:
            schema = schema.with_classes(classes)
        return cls(x=x, y=densified(y), weight=weight, cluster=codes, schema=schema)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Matrices":
        return self  # Nothing writes to the arrays, and torch cannot deep-copy a CSR tensor.

    @property
    def cluster_count(self) -> int:
        """The number of different clusters, or 0 if none were given."""
        return 0 if self.cluster is None else int(self.cluster.max()) + 1

    @property
    def used_rows(self) -> Indices:
        """The indices of the rows whose sample weight is not zero."""
        return np.arange(len(self.x)) if self.weight is None else self.weight.numpy().nonzero()[0]

    def with_classes_of(
        self, train: Indices, fitted: Classes | None = None
    ) -> tuple["Matrices", list[Note]]:
        """Return the arrays with only the classes of the rows `train`, and notes on the classes.

        For arrays that a model is to score, its `fitted` classes are used instead. Arrays without
        classes are returned as they are.
        """
        own = self.schema.classes
        if own is None:
            return self, []
        codes = np.asarray(self.y)
        classes = fitted or classes_among(own, codes[train])
        notes = array_class_notes(codes[self.used_rows], own, classes, for_fit=fitted is None)
        schema = self.schema.with_classes(classes)
        return replace(self, y=recode(codes, own, classes), schema=schema), notes

    def rows(self, keep_sparse: bool = False) -> Rows:
        """Return the rows of positive sample weight, on the device of `x`, or the CPU for MPS.

        Each pass converts one block at a time to float64, so the arrays are never copied whole.
        Sparse blocks are made dense unless the data is wide, or with `keep_sparse`.
        """
        device = torch.device("cpu")
        if isinstance(self.x, Tensor) and self.x.device.type != "mps":  # MPS has no float64.
            device = self.x.device
        return Rows(
            read=partial(self._blocks, device, keep_sparse),
            terms=self.x.shape[1],
            targets=len(self.schema.targets),
            ranks=Ranks(device=device),
        )

    def first_bad_value(self) -> InputError:
        """Return an error that names the first value that is not finite or is too large.

        Rows of sample weight zero are ignored. If there is no such value, the error blames
        overflow. The search takes a pass, so call this only once a quicker check has failed.
        """
        for name, matrix in {"x": self.x, "y": self.y}.items():
            for span, block in float64_blocks(matrix):
                rows, columns, values = _bad_entries(block.cpu())
                rows = rows + span.start
                counts = torch.ones(len(rows)) if self.weight is None else self.weight[rows]
                if counts.any():
                    first = int(counts.nonzero()[0])
                    return InputError(
                        f"{name}[{rows[first]}, {columns[first]}] is {values[first]}. Values must "
                        f"be finite, and at most {LARGEST:g} in absolute value. For data with "
                        "missing values, use a Table."
                    )
        return InputError(
            "The values are too large: their squares overflow float64. Use larger units."
        )

    def _blocks(self, device: torch.device, keep_sparse: bool) -> Iterator[Batch]:
        classes = self.schema.classes
        most_rows = None if classes is None else block_rows(len(classes.labels))
        for rows, x in float64_blocks(self.x, most_rows, keep_sparse):
            y = as_float64(self.y[rows])
            block = Batch(
                x=x,
                y=y if classes is None else classes.indicators(y),
                weight=None if self.weight is None else self.weight[rows],
                cluster=None if self.cluster is None else self.cluster[rows],
            )
            block = block.apply(lambda tensor: tensor.to(device))
            yield block if block.weight is None else block.take(block.weight > 0)


def group_codes(ids: Values, name: str) -> NDArray[np.int64]:
    """Return the index of each row's group among the sorted, distinct groups, shaped (rows,).

    `ids` names each row's group. A missing id is refused, in a message that calls the array `name`.
    """
    _, codes = np.unique(_without_missing(ids, name), return_inverse=True)
    return codes.ravel()


def time_codes(times: Values, name: str) -> NDArray[np.int64]:
    """Return the index of each row's time among the distinct times, from 0 for the earliest.

    A missing time is refused, in a message that calls the array `name`. So is text, whose
    alphabetical order need not be the order in time.
    """
    values = _without_missing(times, name)
    if values.dtype.kind in "US" or any(isinstance(first, str) for first in values.flat[:1]):
        raise InputError(f"{name} must hold dates or numbers for a split by time, not text.")
    _, codes = np.unique(values, return_inverse=True)
    return codes.ravel()


def _bad_entries(block: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows, columns and values of the entries that are not finite or are too large."""
    if not is_sparse(block):
        rows, columns = (~(block.abs() <= LARGEST)).nonzero().T
        return rows, columns, block[rows, columns]
    starts, columns, values = parts_of(block)
    places = (~(values.abs() <= LARGEST)).nonzero().flatten()
    rows = torch.searchsorted(starts.long(), places, right=True) - 1
    return rows, columns[places], values[places]


def _checked_weights(sample_weight: Values) -> Tensor:
    weight = as_float64(densified(as_matrix(sample_weight, "sample_weight"))).flatten().cpu()
    is_valid = (weight >= 0) & weight.isfinite()
    if not is_valid.all():
        row = int((~is_valid).nonzero()[0])
        raise InputError(
            f"sample_weight[{row}] is {float(weight[row])}; weights must be finite "
            "and not negative."
        )
    if not weight.any():
        raise InputError("Every sample_weight is zero, so there are no rows to fit.")
    return weight


def _without_missing(keys: Values, name: str) -> NDArray[Any]:
    """Return `keys` as a NumPy array, or raise `InputError` if one of them is missing."""
    if isinstance(keys, Tensor):
        keys = keys.detach().cpu()
        keys = keys.double() if keys.is_floating_point() else keys
    # A list is read as objects. Otherwise NumPy would turn a NaN among strings into the id "nan".
    values = np.array(keys, dtype=object) if isinstance(keys, list | tuple) else np.asarray(keys)
    if values.dtype == object:
        texts = ["" if isinstance(value, str) else str(value) for value in values.flat]
        is_missing = np.isin(texts, _MISSING_IDS)
    else:
        is_missing = (values != values).ravel()  # Only NaN and NaT differ from themselves.
    is_missing |= np.ravel(np.ma.getmask(keys))
    if is_missing.any():
        raise InputError(f"{name}[{is_missing.argmax()}] is missing, but every row needs one.")
    return np.asarray(keys)
