"""Summing the rows' weights by label or by value, where there may be millions of distinct ones."""

from collections import Counter
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Floats, Mask
from lit_linreg.engine.tables.cells.labels import Labels

Keys: TypeAlias = pa.Array | NDArray[Any]

OTHER_LABELS = "..."
MIN_KEYS_TO_MERGE = 2**16


class Totals:
    """The sum of the rows' weights for each key. The keys are all labels, or else all numbers.

    It works like a `Counter`, but on whole arrays. The keys stay in the order in which they first
    came, and each sum is added up chunk by chunk, so its digits do not depend on when it is merged.

    Args:
        max_labels: Any labels after this many are summed together, as `OTHER_LABELS`. That bounds
            the memory, even if every row has a label of its own.
    """

    def __init__(self, max_labels: int | None = None) -> None:
        self._max_labels = max_labels
        self._keys: list[Keys] = []
        self._sums: list[Floats] = []

    @property
    def least_count(self) -> int:
        """A lower bound on the number of distinct keys, which is exact after `merge`."""
        return len(self._keys[0]) if self._keys else 0

    def add_labels(self, labels: Labels, weights: Floats | Mask) -> None:
        """Add the `weights` (rows,) of a chunk's rows. A label whose sum is zero is left out."""
        sums = np.bincount(labels.indices, weights, minlength=len(labels.dictionary))
        present = np.flatnonzero(sums)
        names = labels.dictionary.cast(pa.large_string()).take(present)
        self._add(*_sum_by_key([names], sums[present]))

    def add_numbers(self, values: NDArray[Any], weights: Floats | None = None) -> None:
        """Add some rows, given their `values` (rows,). By default each has the weight 1."""
        numbers, inverse = np.unique(values, return_inverse=True)
        self._add(numbers, np.bincount(inverse, weights))

    def merge(self) -> None:
        """Combine the sums that different chunks have for the same key."""
        if not self._keys:
            return
        keys, sums = _sum_by_key(self._keys, np.concatenate(self._sums))
        if self._max_labels is not None and len(keys) > self._max_labels:
            others = pa.repeat(pa.scalar(OTHER_LABELS, keys.type), len(keys) - self._max_labels)
            keys, sums = _sum_by_key([keys[: self._max_labels], others], sums)
        self._keys = [keys]
        self._sums = [sums]

    def numbers(self) -> NDArray[Any]:
        """Return the distinct numbers, ascending. At least one chunk must have been added."""
        self.merge()
        return np.sort(self._keys[0])

    def counter(self, dtype: type[int] | type[float] = float) -> Counter[Any]:
        """Return the sums by key, as Python numbers of this type."""
        self.merge()
        if not self._keys:
            return Counter()
        sums = self._sums[0].astype(dtype).tolist()
        return Counter(dict(zip(self._keys[0].tolist(), sums, strict=True)))

    def _add(self, keys: Keys, sums: NDArray[Any]) -> None:
        self._keys.append(keys)
        self._sums.append(sums)
        # Merging only when the list has doubled bounds both the memory and the time.
        if sum(map(len, self._keys)) > MIN_KEYS_TO_MERGE + 2 * self.least_count:
            self.merge()


def _sum_by_key(keys: list[Keys], weights: NDArray[Any]) -> tuple[Any, NDArray[Any]]:
    """Return the distinct keys of some arrays, and the sum of the `weights` of each."""
    if isinstance(keys[0], pa.Array):
        encoded = pa.concat_arrays(keys).dictionary_encode()
        codes = encoded.indices.to_numpy()
        distinct = encoded.dictionary
    else:
        codes, distinct = pd.factorize(np.concatenate(keys))
    return distinct, np.bincount(codes, weights)
