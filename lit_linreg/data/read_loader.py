"""Reads a user's loader once and keeps its rows, for `Arrays.from_loader`.

`user_loader.py` is the alternative, which keeps nothing and reads the loader on every pass.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import (
    Dataset,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lit_linreg.engine.linalg.conversion import Matrix, as_array, as_matrix, as_tensor
from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.sparse import is_sparse, join_rows, parts_of
from lit_linreg.engine.linalg.sparse_input import is_sparse_input
from lit_linreg.errors import InputError

Transform = Callable[[Any], Any]

_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


@dataclass(frozen=True)
class LoaderRows:
    """All the rows of a loader, on the CPU and in the order in which it gave them.

    Attributes:
        x: The features, shaped (rows, features), in the dtype of the batches.
        y: The targets or classes, shaped (rows,) or (rows, targets).
        weight: The sample weights, shaped (rows,), if the batches have them.
        checksum: A hash of all three, by which ranks compare their rows.
    """

    x: Tensor
    y: NDArray[Any]
    weight: NDArray[Any] | None
    checksum: int


def read_loader(loader: Iterable[Any], transform: Transform | None) -> LoaderRows:
    """Read `loader` once, with no gradients, and return the rows that `transform` makes."""
    _check_arguments(loader, transform)
    collector = _Collector()
    with torch.no_grad():
        for number, batch in enumerate(loader, start=1):
            parts = batch if transform is None else transform(batch)
            try:
                _check_form(parts, is_transformed=transform is not None)
                collector.add(*parts)
            except InputError as error:
                raise InputError(f"Batch {number:,} of the loader: {error}") from None
    return collector.rows()


def loader_shuffles(loader: Iterable[Any]) -> bool:
    """Return whether `loader` is known to give its rows in a random order."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [getattr(owner, "sampler", None) for owner in (loader, batch_sampler)]
    return any(
        isinstance(sampler, _RANDOM_SAMPLERS) or getattr(sampler, "shuffle", None) is True
        for sampler in samplers
    )


def check_ranks_agree(checksum: int, ranks: Ranks) -> None:
    """Refuse a loader that has not given every rank the same rows. Every rank must call this."""
    if len(set(ranks.collect(checksum))) > 1:
        raise InputError(
            "Arrays.from_loader must give every rank the same rows in the same order, but they "
            "differ. Call seed_everything before you make any random weights or data. Use a loader "
            "with shuffle=False, no DistributedSampler and no random augmentation, and call eval() "
            "on any network, which turns dropout off. If the devices round differently, compute "
            "the features once, save them, and give them to Arrays."
        )


class _Collector:
    """Copies each batch as it arrives, because a loader may use the same memory for the next."""

    def __init__(self) -> None:
        # A bytearray grows in place, whereas joining the batches would hold every row twice.
        self._dense_x = bytearray()
        self._sparse_x: list[Tensor] = []
        self._y: list[NDArray[Any]] = []
        self._weight: list[NDArray[Any]] = []
        self._hash = xxhash.xxh3_64()
        self._form = ""
        self._dtype = torch.float64
        self._width = 0

    def add(self, x: Any, y: Any, weight: Any = None) -> None:
        features = _as_features(x)
        y = _as_column_values(y, "y", rows=len(features))
        if weight is not None:
            weight = _as_column_values(weight, "the weight", rows=len(features))
        if not len(features):
            return
        self._check_same_form(features, y, has_weight=weight is not None)
        self._add_features(features)
        self._y.append(y)
        if weight is not None:
            self._weight.append(weight)

    def rows(self) -> LoaderRows:
        if not self._y:
            raise InputError("The loader gave no rows. An iterator can be read only once.")
        if self._sparse_x:
            x = join_rows(self._sparse_x)
        else:
            x = torch.frombuffer(self._dense_x, dtype=self._dtype).view(-1, self._width)
        y = np.concatenate(self._y)
        weight = np.concatenate(self._weight) if self._weight else None
        if weight is not None and _are_row_numbers(weight):
            raise InputError(
                "The third part of a batch is used as the rows' weights, but its values look like "
                "row numbers. Return only (x, y) from the transform. If they are weights, give "
                "them as floats."
            )
        for values in [y] if weight is None else [y, weight]:
            self._hash.update((values.astype(str) if values.dtype == object else values).tobytes())
        return LoaderRows(x=x, y=y, weight=weight, checksum=self._hash.intdigest())

    def _check_same_form(self, x: Tensor, y: NDArray[Any], has_weight: bool) -> None:
        layout = "a sparse" if is_sparse(x) else "an"
        y_shape = ", ".join(["rows", *map(str, y.shape[1:])])
        form = (
            f"{layout} x of shape (rows, {x.shape[1]}) in {x.dtype}, a y of shape ({y_shape}) "
            f"and {'a' if has_weight else 'no'} weight"
        )
        if self._form and form != self._form:
            raise InputError(f"it has {form}, but the earlier batches have {self._form}.")
        self._form = form
        self._dtype = x.dtype
        self._width = x.shape[1]

    def _add_features(self, x: Tensor) -> None:
        if is_sparse(x):
            self._sparse_x.append(x.clone())
            for part in parts_of(x):
                self._hash.update(part.numpy().tobytes())
        else:
            values = as_array(x).tobytes()
            self._dense_x += values
            self._hash.update(values)


def _check_arguments(loader: object, transform: object) -> None:
    # A Dataset can be iterated too, but each sample's features would be taken for rows.
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise InputError("from_loader takes batches, not samples. Put the Dataset in a DataLoader.")
    is_iterable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
    if not is_iterable or not (transform is None or callable(transform)):
        raise InputError(
            "from_loader takes a loader of batches, and optionally a function that turns a batch "
            "into (x, y). For arrays, use Arrays(x, y)."
        )


def _check_form(parts: Any, is_transformed: bool) -> None:
    if isinstance(parts, tuple | list) and len(parts) in (2, 3):
        return
    found = f"a {type(parts).__name__}"
    if isinstance(parts, tuple | list):
        found += f" of length {len(parts)}"
    if is_transformed:
        raise InputError(f"transform must return (x, y) or (x, y, weight), not {found}.")
    raise InputError(f"it is {found}. Give from_loader a transform that turns it into (x, y).")


def _are_row_numbers(values: NDArray[Any]) -> bool:
    """Return whether `values` are many integers that all differ, as counts hardly ever do."""
    return values.dtype.kind in "iu" and len(np.unique(values)) == len(values) > 10


def _as_features(x: Any) -> Tensor:
    """Return one batch's features as a matrix on the CPU, in their own dtype."""
    if not isinstance(x, Tensor | np.ndarray) and not is_sparse_input(x):
        raise InputError(f"x must be a tensor or an array, not a {type(x).__name__}.")
    if x.ndim > 2:
        raise InputError(
            f"x must be rows by features, but has shape {tuple(x.shape)}. Pool it or use "
            "x.flatten(1) in the transform."
        )
    matrix: Matrix = as_matrix(x, "x")
    if not matrix.shape[1]:
        raise InputError("x has no features.")
    return matrix.cpu() if isinstance(matrix, Tensor) else as_tensor(matrix)


def _as_column_values(values: Any, name: str, rows: int) -> NDArray[Any]:
    """Return a copy of one batch's targets or weights, which must have `rows` rows."""
    array: NDArray[Any]
    if isinstance(values, Tensor):
        values = values.detach().cpu().to_dense()
        array = (values.float() if values.dtype == torch.bfloat16 else values).numpy().copy()
    elif isinstance(values, tuple | list):
        # A DataLoader turns the samples' lists into one tensor for each column, not for each row.
        if any(isinstance(entry, Tensor) for entry in values):
            raise InputError(f"{name} is a list of tensors. Use torch.stack in the transform.")
        array = np.array(values, dtype=object)  # NumPy would turn a NaN among words into "nan".
    elif np.ma.is_masked(values):
        raise InputError(f"{name} has masked values. Leave their rows out in the transform.")
    else:
        array = np.array(values)
    if array.shape[:1] != (rows,):
        raise InputError(f"x has {rows:,} rows, but {name} has shape {array.shape}.")
    return array
