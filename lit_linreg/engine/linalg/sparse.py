"""Sparse rows as torch's CSR tensors: making them, cutting them up and joining them.

In the CSR layout, a matrix is its nonzero `values` in the order of the rows, the `columns` of those
entries, and for each row the place where its entries `start`. Within a row, no column occurs twice.
torch cannot slice or concatenate such tensors, so that is done here, on any device.
"""

import copy
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor


def is_sparse(x: Tensor) -> bool:
    """Return whether a tensor has the CSR layout, which is the only sparse one that we keep."""
    return x.layout == torch.sparse_csr


def csr(starts: Tensor, columns: Tensor, values: Tensor, width: int) -> Tensor:
    """Return the matrix with these entries, without copying or checking them.

    `starts` (rows + 1,) begins at 0. Give `columns` as int32, with which products are quickest.
    """
    with warnings.catch_warnings(action="ignore"):  # torch warns that the layout is in beta.
        return torch.sparse_csr_tensor(
            starts.to(columns.dtype),
            columns,
            values,
            size=(len(starts) - 1, width),
            check_invariants=False,
        )


def as_sparse(x: Tensor) -> Tensor:
    """Return a dense or a sparse matrix in the CSR layout."""
    with warnings.catch_warnings(action="ignore"):  # torch warns that the layout is in beta.
        return x.to_sparse_csr()


def parts_of(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `starts`, `columns` and `values` of a sparse matrix, as views."""
    return x.crow_indices(), x.col_indices(), x.values()


def with_values(x: Tensor, values: Tensor) -> Tensor:
    """Return a sparse matrix that has the entries of `x` in the same places, with other values."""
    return csr(x.crow_indices(), x.col_indices(), values, width=x.shape[1])


def entries_of(x: Tensor) -> int:
    """Return the number of values that a dense or a sparse matrix stores."""
    return x.values().numel() if is_sparse(x) else x.numel()


def take_rows(x: Tensor, rows: slice | Tensor) -> Tensor:
    """Return the rows that a slice, a boolean mask or indices select. A slice shares its memory."""
    starts, columns, values = parts_of(x)
    if isinstance(rows, slice):
        first, stop, _ = rows.indices(len(x))
        if (first, stop) == (0, len(x)):
            return x
        starts = starts[first : max(first, stop) + 1]
        entries = slice(int(starts[0]), int(starts[-1]))
        return csr(starts - starts[0], columns[entries], values[entries], width=x.shape[1])

    rows = rows.to(values.device)
    lengths = starts.diff()[rows].long()
    new_starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    shifts = (starts[:-1][rows] - new_starts[:-1]).repeat_interleave(lengths)
    taken = shifts + torch.arange(len(shifts), device=values.device)
    return csr(new_starts, columns[taken], values[taken], width=x.shape[1])


def join_rows(matrices: Sequence[Tensor]) -> Tensor:
    """Return the sparse matrices one below another."""
    lengths = torch.cat([x.crow_indices().diff() for x in matrices])
    return csr(
        starts=torch.nn.functional.pad(lengths.cumsum(0), (1, 0)),
        columns=torch.cat([x.col_indices() for x in matrices]),
        values=torch.cat([x.values() for x in matrices]),
        width=matrices[0].shape[1],
    )


def transpose(x: Tensor) -> Tensor:
    """Return a copy of the transpose of a sparse matrix, in the CSR layout and on its device."""
    by_column = as_scipy(x.cpu()).tocsc()  # SciPy counts the entries, where torch would sort them.
    parts = (by_column.indptr, by_column.indices, by_column.data)
    starts, columns, values = (torch.from_numpy(part) for part in parts)
    return csr(starts, columns, values, width=len(x)).to(x.device)


def merge_entries(x: Tensor, other: Tensor) -> Tensor:
    """Return the sum of two sparse matrices of one shape that have no entry in the same place."""
    width = x.shape[1]
    lengths = torch.cat([x.crow_indices().diff(), other.crow_indices().diff()])
    rows = torch.arange(len(x), device=x.device).repeat(2).repeat_interleave(lengths.long())
    columns = torch.cat([x.col_indices(), other.col_indices()])
    values = torch.cat([x.values(), other.values()])
    order = (rows * width + columns).argsort()
    return csr(x.crow_indices() + other.crow_indices(), columns[order], values[order], width=width)


def as_scipy(x: Tensor, transposed: bool = False) -> Any:
    """Return a sparse matrix on the CPU, or its transpose, as a SciPy array in the same memory."""
    starts, columns, values = (part.detach().numpy() for part in parts_of(x))
    rows, width = x.shape
    # SciPy's constructor would copy a small slice of a large array, so the parts are set after it.
    matrix = copy.copy(_empty_scipy(rows, width, values.dtype, transposed))
    matrix.indptr = starts
    matrix.indices = columns
    matrix.data = values
    return matrix


@lru_cache(maxsize=8)
def _empty_scipy(rows: int, width: int, dtype: Any, transposed: bool) -> Any:
    """Return a SciPy array with no entries. Making one takes as long as a small product does."""
    import scipy.sparse  # Only sparse data needs this import, which is slow.

    if transposed:
        return scipy.sparse.csc_array((width, rows), dtype=dtype)
    return scipy.sparse.csr_array((rows, width), dtype=dtype)
