"""The form in which rows are stored and streamed: a few arrays of numbers and integer codes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from numpy.typing import NDArray
from torch import Tensor

Array = TypeVar("Array", NDArray[Any], Tensor)
OtherArray = TypeVar("OtherArray", NDArray[Any], Tensor)


@dataclass(frozen=True, kw_only=True)
class EncodedRows(Generic[Array]):
    """Rows whose cells have been turned into numbers, as NumPy arrays or as tensors.

    Labels stay integer codes until a batch is made, because dummy variables would take far more
    room. A field is None if the data has no such column. The fields' names are also the names of
    the files in the cache.

    Attributes:
        numbers: The features that are numbers or dates, as float64 (rows, such features).
        y: The targets, as float64 (rows, targets).
        codes: The level of each feature that is a label, as int32 (rows, such features).
        weight: The sample weights, as float64 (rows,).
        levels: The level of each absorbed column, as int32 (rows, absorbed columns).
        cluster: The cluster codes, shaped (rows,), or (rows, 2) for two-way clustering.
        row: The number of each row among the used rows of the input, as int64 (rows,). Rows that
            are only to be predicted have none.
    """

    numbers: Array
    y: Array
    codes: Array | None = None
    weight: Array | None = None
    levels: Array | None = None
    cluster: Array | None = None
    row: Array | None = None

    def __len__(self) -> int:
        return len(self.y)

    def arrays(self) -> dict[str, Array]:
        """Return the fields that are present, by name. `EncodedRows(**arrays)` is the inverse."""
        return {name: array for name, array in vars(self).items() if array is not None}

    def map(self, function: Callable[[Array], OtherArray]) -> "EncodedRows[OtherArray]":
        """Apply `function` to each array, for example to convert it or to move it to a device."""
        return EncodedRows(**{name: function(array) for name, array in self.arrays().items()})

    def slice(self, start: int, stop: int) -> "EncodedRows[Array]":
        """Return the rows from `start` up to `stop`, as views."""
        return EncodedRows(**{name: array[start:stop] for name, array in self.arrays().items()})
