"""Converting users' arrays, DataFrames and tensors of any numeric type to float64 tensors."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from lit_linreg.engine.linalg.rows import MAX_DENSE_TERMS, block_rows, sparse_block_rows
from lit_linreg.engine.linalg.sparse import entries_of, is_sparse, take_rows
from lit_linreg.engine.linalg.sparse_input import as_csr, from_scipy, is_sparse_input
from lit_linreg.errors import InputError

Values = ArrayLike | Tensor
Matrix = NDArray[Any] | Tensor

LARGEST = 1e150  # No value may be larger in size than this, so that its square stays finite.

# NumPy has no bfloat16, so an array keeps its bits under this dtype, which `as_tensor` knows.
BFLOAT16 = np.dtype([("bfloat16", np.int16)])
# Features of these types are stored and moved as they are, and are widened on their device.
NARROW_DTYPES = (np.dtype(np.float16), BFLOAT16, np.dtype(np.float32))


def as_matrix(values: Values, name: str) -> Matrix:
    """Return `values` as a 2-D array or tensor, keeping its dtype and avoiding a copy if possible.

    A vector becomes one column. Masked arrays and arrays of objects are converted to float64, and
    masked entries become NaN. Sparse values become a float64 CSR tensor. Values that are then not
    real numbers in one or two dimensions raise an `InputError` that refers to them as `name`.
    """
    if is_sparse_input(values):
        return as_csr(values, name)
    matrix: Matrix
    if isinstance(values, Tensor):
        matrix = values.detach()
        is_numeric = not values.is_complex()
    else:
        try:
            if isinstance(values, np.ma.MaskedArray):
                values = _fill_masked(values)
            matrix = np.asarray(values)
            if matrix.dtype == object:
                matrix = matrix.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{name} must hold numbers ({error}). For categorical columns, use Table."
            ) from None
        is_numeric = matrix.dtype.kind in "biuf"
    if not is_numeric:
        raise InputError(
            f"{name} must hold dense real numbers, not {matrix.dtype}. For other columns, use "
            "Table."
        )
    if matrix.ndim not in (1, 2):
        raise InputError(f"{name} must be rows by columns, but has shape {tuple(matrix.shape)}.")
    return matrix[:, None] if matrix.ndim == 1 else matrix


def densified(matrix: Matrix) -> Matrix:
    """Return a sparse matrix with its zeros filled in, and a dense one as it is."""
    return matrix.to_dense() if isinstance(matrix, Tensor) and is_sparse(matrix) else matrix


def as_block(x: Values) -> Tensor:
    """Return one batch's features in float64. Sparse ones stay sparse only if they are wide."""
    matrix = as_matrix(x, "x")
    return as_float64(matrix if matrix.shape[1] > MAX_DENSE_TERMS else densified(matrix))


def float64_blocks(
    matrix: Matrix,
    most_rows: int | None = None,
    keep_sparse: bool = False,
    device: torch.device | None = None,
) -> Iterator[tuple[slice, Tensor]]:
    """Yield the matrix in float64 blocks of an efficient size, each with the slice of its rows.

    The blocks of a sparse matrix stay sparse only if it is wide, or with `keep_sparse`. `most_rows`
    limits a block's rows, and `device` is as for `as_float64`.
    """
    rows, width = matrix.shape
    if not isinstance(matrix, Tensor) or not is_sparse(matrix):
        for span in _slices(rows, block_rows(width), most_rows):
            yield span, as_float64(matrix[span], device)
    elif width <= MAX_DENSE_TERMS and not keep_sparse:
        for span in _slices(rows, block_rows(width), most_rows):
            yield span, take_rows(matrix, span).to_dense().to(device)
    else:
        for span in _slices(rows, sparse_block_rows(entries_of(matrix) / max(rows, 1)), most_rows):
            yield span, take_rows(matrix, span).to(device)


def _slices(rows: int, step: int, most_rows: int | None) -> Iterator[slice]:
    step = min(step, most_rows or step)
    return (slice(start, start + step) for start in range(0, rows, step))


def _fill_masked(values: np.ma.MaskedArray[Any, Any]) -> NDArray[Any]:
    """Return the array with NaN for masked entries, or as it is if its type is not a real one."""
    data = np.asarray(values)
    if data.dtype.kind not in "biufO":
        return data
    return np.where(np.ma.getmaskarray(values), np.nan, data).astype(np.float64)


def column_names(values: object) -> list[str]:
    """Return a DataFrame's column names if they are distinct strings, or else an empty list."""
    names = list(getattr(values, "columns", ()))
    are_usable = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return names if are_usable else []


def as_float64(matrix: Matrix, device: torch.device | None = None) -> Tensor:
    """Return `matrix` as a float64 tensor on `device`. Narrow floats are widened once there.

    By default a tensor stays on its device, unless that is Apple's GPU, which has no float64.
    """
    if not isinstance(matrix, Tensor):
        is_narrow = matrix.dtype in NARROW_DTYPES
        matrix = as_tensor(np.asarray(matrix, dtype=None if is_narrow else np.float64))
    if matrix.device.type == "mps":
        matrix = matrix.cpu()
    # One call of `to` with both a device and a dtype would convert before it copies.
    return (matrix if device is None else matrix.to(device)).double()


def as_array(matrix: Matrix) -> NDArray[Any]:
    """Return a dense matrix as a NumPy array of its own width, sharing its memory on the CPU."""
    if not isinstance(matrix, Tensor):
        return matrix
    if matrix.dtype == torch.bfloat16:
        return matrix.cpu().view(torch.int16).numpy().view(BFLOAT16)
    return matrix.cpu().numpy()


def as_tensor(array: NDArray[Any]) -> Tensor:
    """Return a tensor that shares the array's memory, or a copy if torch rejects its strides.

    The array may also be one of SciPy's CSR arrays, which is how a store keeps sparse rows.
    """
    if not isinstance(array, np.ndarray):
        return from_scipy(array)
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    if array.dtype == BFLOAT16:
        return as_tensor(array.view(np.int16)).view(torch.bfloat16)
    # torch warns about read-only arrays, but nothing writes to this tensor.
    with warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array)
