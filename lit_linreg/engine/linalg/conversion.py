"""Users' arrays, of any numeric type, as float64 tensors."""

import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from lit_linreg.errors import InputError

Values = ArrayLike | Tensor
Matrix = NDArray[Any] | Tensor
LARGEST = 1e150  # squares must stay finite


def as_matrix(values: Values, name: str) -> Matrix:
    """A 2-D view, with no copy and in the type it came in. A vector becomes one column."""
    matrix: Matrix
    if isinstance(values, Tensor):
        matrix, numeric = values.detach(), not values.is_complex() and not values.is_sparse
    else:
        if isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(np.float64), np.nan)
        try:
            matrix = np.asarray(values)
            matrix = matrix.astype(np.float64) if matrix.dtype == object else matrix
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must hold numbers ({error}); use Table for labels.") from None
        numeric = matrix.dtype.kind in "biuf"
    if not numeric:
        raise InputError(f"{name} must hold dense real numbers, not {matrix.dtype}; see Table.")
    if matrix.ndim not in (1, 2):
        raise InputError(f"{name} must be rows by columns, but has shape {tuple(matrix.shape)}.")
    return matrix[:, None] if matrix.ndim == 1 else matrix


def column_names(values: object) -> list[str]:
    """A DataFrame's, if they tell its columns apart."""
    names = list(getattr(values, "columns", ()))
    named = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return names if named else []


def as_float64(matrix: Matrix) -> Tensor:
    if isinstance(matrix, Tensor):
        on_apple_gpu = matrix.device.type == "mps"  # which has no float64
        return (matrix.cpu() if on_apple_gpu else matrix).double()
    return as_tensor(np.asarray(matrix, dtype=np.float64))


def as_tensor(array: NDArray[Any]) -> Tensor:
    """A view where torch can make one."""
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    with warnings.catch_warnings(action="ignore"):  # about read-only arrays, which we only read
        return torch.from_numpy(array)
