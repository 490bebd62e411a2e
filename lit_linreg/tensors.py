"""Users' arrays, of any numeric type, as checked float64 blocks."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from lit_linreg.errors import InputError
from lit_linreg.linalg.rows import Block, Ranks, Rows, block_rows
from lit_linreg.schema import Column, Schema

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
        return matrix.double()
    return as_tensor(np.asarray(matrix, dtype=np.float64))


def as_tensor(array: NDArray[Any]) -> Tensor:
    """A view where torch can make one."""
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    with warnings.catch_warnings(action="ignore"):  # about read-only arrays, which we only read
        return torch.from_numpy(array)


@dataclass(frozen=True)
class Matrices:
    """Features, targets and perhaps weights and clusters, whose shapes agree."""

    x: Matrix
    y: Matrix
    weight: Tensor | None
    cluster: Tensor | None
    schema: Schema

    @classmethod
    def of(
        cls, x: Values, y: Values, sample_weight: Values | None, cluster: Values | None = None
    ) -> "Matrices":
        names = column_names(x)
        x, y, weight, codes = as_matrix(x, "x"), as_matrix(y, "y"), None, None
        if sample_weight is not None:
            weight = as_float64(as_matrix(sample_weight, "sample_weight")).flatten().cpu()
            if len(bad := (~((weight >= 0) & weight.isfinite())).nonzero()):
                place = int(bad[0])
                raise InputError(
                    f"sample_weight[{place}] is {float(weight[place])}; weights must be finite "
                    "and not negative."
                )
            if not weight.any():
                raise InputError("Every sample_weight is zero, so there are no rows to fit.")
        if cluster is not None:
            ids = np.asarray(cluster.cpu() if isinstance(cluster, Tensor) else cluster)
            codes = torch.from_numpy(np.unique(ids, return_inverse=True)[1].ravel())
        for name, other in {"y": y, "sample_weight": weight, "cluster": codes}.items():
            if other is not None and len(other) != len(x):
                raise InputError(f"x has {len(x):,} rows, but {name} has {len(other):,}.")
        if not len(x) or not y.shape[1]:
            raise InputError(f"There is nothing to fit: y has shape {tuple(y.shape)}.")
        schema = Schema.numbered(x.shape[1], y.shape[1])
        if names:
            schema = Schema(tuple(map(Column, names)), schema.targets)
        return cls(x, y, weight, codes, schema)

    @property
    def cluster_codes(self) -> int:
        return 0 if self.cluster is None else int(self.cluster.max()) + 1

    def blocks(self, device: torch.device) -> Iterator[Block]:
        """Converted a block at a time, without the rows of weight zero."""
        step = block_rows(self.x.shape[1])
        for start in range(0, len(self.x), step):
            rows = slice(start, start + step)
            extras = (None if part is None else part[rows] for part in (self.weight, self.cluster))
            block = Block(as_float64(self.x[rows]), as_float64(self.y[rows]), *extras)
            block = block.apply(lambda part: part.to(device))
            yield block if block.weight is None else block.take(block.weight > 0)

    def rows(self) -> Rows:
        """On the device of x."""
        device = self.x.device if isinstance(self.x, Tensor) else torch.device("cpu")
        ranks = Ranks(device=torch.device("cpu") if device.type == "mps" else device)
        return Rows(lambda: self.blocks(ranks.device), self.x.shape[1], self.y.shape[1], ranks)

    def blame(self) -> InputError:
        """Name the first unusable value. Only called once a sum has shown that there is one."""
        for name, matrix in {"x": self.x, "y": self.y}.items():
            step = block_rows(matrix.shape[1])
            for start in range(0, len(matrix), step):
                values = as_float64(matrix[start : start + step]).cpu()
                bad = ~(values.abs() <= LARGEST)
                if self.weight is not None:
                    bad &= self.weight[start : start + step, None] > 0
                if bad.any():
                    row, column = bad.nonzero()[0].tolist()
                    return InputError(
                        f"{name}[{start + row}, {column}] is {float(values[row, column])}. Values "
                        f"must be finite and within {LARGEST:g}; Table handles missing ones."
                    )
        return InputError("The squares of the values overflow float64; use larger units.")
