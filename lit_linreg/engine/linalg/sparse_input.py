"""Converting users' sparse matrices and tensors, of any format, to the one form that we compute on.

That form is a float64 CSR tensor whose rows have sorted columns and no duplicates. A SciPy matrix
that is in this form already shares its memory with the tensor. The user's matrix is never changed.
"""

import sys
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.linalg.sparse import csr, is_sparse, parts_of
from lit_linreg.errors import InputError


def is_sparse_input(values: object) -> bool:
    """Return whether `values` is a SciPy sparse matrix or array, or a tensor of a sparse layout."""
    if isinstance(values, Tensor):
        return values.layout != torch.strided
    # Importing SciPy is slow, and anyone who has a sparse matrix has imported it already.
    scipy_sparse = sys.modules.get("scipy.sparse")
    return scipy_sparse is not None and bool(scipy_sparse.issparse(values))


def as_csr(values: Any, name: str) -> Tensor:
    """Return sparse `values` as a float64 CSR tensor, on the same device if that has float64.

    A vector becomes one column, and duplicate entries are summed. Anything but a well-formed matrix
    of real numbers raises an `InputError` that refers to it as `name`.
    """
    if values.ndim not in (1, 2):
        raise InputError(f"{name} must be rows by columns, but has shape {tuple(values.shape)}.")
    is_tensor = isinstance(values, Tensor)
    if values.is_complex() if is_tensor else values.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {values.dtype}.")
    try:
        matrix = canonical(_tensor_as_scipy(values) if is_tensor else values)
    except ValueError as error:
        raise InputError(f"{name} is not a well-formed sparse matrix: {error}.") from None
    x = from_scipy(matrix)
    return x.to(values.device) if is_tensor and values.device.type != "mps" else x


def from_scipy(matrix: Any) -> Tensor:
    """Return a SciPy CSR matrix as a float64 tensor, without checking or needlessly copying it."""
    fits_int32 = max(matrix.nnz, matrix.shape[1]) < 2**31
    index_type = np.int32 if fits_int32 else np.int64
    with warnings.catch_warnings(action="ignore"):  # torch warns about read-only arrays.
        return csr(
            starts=torch.from_numpy(np.ascontiguousarray(matrix.indptr, index_type)),
            columns=torch.from_numpy(np.ascontiguousarray(matrix.indices, index_type)),
            values=torch.from_numpy(np.ascontiguousarray(matrix.data, np.float64)),
            width=matrix.shape[1],
        )


def canonical(matrix: Any) -> Any:
    """Return a SciPy matrix of any format as a checked CSR array, sorted and without duplicates."""
    import scipy.sparse

    if matrix.ndim == 1:
        matrix = matrix.tocoo().reshape((matrix.shape[0], 1))
    if matrix.format in ("csr", "csc", "bsr"):
        # SciPy trusts these formats' indices, and crashes on one that is out of range. The check is
        # made on a new object in the same memory, which has none of the user's cached flags.
        matrix = type(matrix)((matrix.data, matrix.indices, matrix.indptr), shape=matrix.shape)
        matrix.check_format(full_check=True)
    rows = scipy.sparse.csr_array(matrix)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


def _tensor_as_scipy(x: Tensor) -> Any:
    import scipy.sparse

    x = x.detach().cpu()
    if is_sparse(x):
        starts, columns, values = parts_of(x)
        parts = (values.double().numpy(), columns.numpy(), starts.numpy())
        return scipy.sparse.csr_array(parts, shape=tuple(x.shape))
    x = x.to_sparse_coo().coalesce()
    data = x.values().double().numpy()
    rows = x.indices()[0].numpy()
    if x.ndim == 1:
        return scipy.sparse.coo_array((data, (rows, np.zeros_like(rows))), shape=(len(x), 1))
    if x.dense_dim():  # Such a tensor stores some of its rows whole.
        stored = scipy.sparse.coo_array(data)
        return scipy.sparse.coo_array((stored.data, (rows[stored.row], stored.col)), shape=x.shape)
    return scipy.sparse.coo_array((data, (rows, x.indices()[1].numpy())), shape=x.shape)
