"""Users' features, targets, weights and clusters, checked against one another."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_linreg.engine.linalg.arrays import (
    LARGEST,
    Matrix,
    Values,
    as_float64,
    as_matrix,
    column_names,
)
from lit_linreg.engine.linalg.rows import Batch, Ranks, Rows, block_rows
from lit_linreg.engine.terms.schema import Column, Schema
from lit_linreg.errors import InputError

_MISSING_IDS = ("None", "nan", "<NA>", "NaT")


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
            codes = torch.from_numpy(group_codes(cluster, "cluster"))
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

    def blocks(self, device: torch.device) -> Iterator[Batch]:
        """Converted a block at a time, without the rows of weight zero."""
        step = block_rows(self.x.shape[1])
        for start in range(0, len(self.x), step):
            rows = slice(start, start + step)
            extras = (None if part is None else part[rows] for part in (self.weight, self.cluster))
            block = Batch(as_float64(self.x[rows]), as_float64(self.y[rows]), *extras)
            block = block.apply(lambda part: part.to(device))
            yield block if block.weight is None else block.take(block.weight > 0)

    def rows(self) -> Rows:
        """On the device of x."""
        device = self.x.device if isinstance(self.x, Tensor) else torch.device("cpu")
        ranks = Ranks(device=torch.device("cpu") if device.type == "mps" else device)
        return Rows(lambda: self.blocks(ranks.device), self.x.shape[1], self.y.shape[1], ranks)

    def first_bad_value(self) -> InputError:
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


def group_codes(ids: Values, name: str) -> NDArray[np.int64]:
    """A code from 0 for each id, in sorted order."""
    return np.unique(_present(ids, name), return_inverse=True)[1].ravel()


def time_codes(times: Values, name: str) -> NDArray[np.int64]:
    """Likewise for times. Text is refused, since its order need not be theirs."""
    values = _present(times, name)
    if values.dtype.kind in "US" or any(isinstance(each, str) for each in values.flat[:1]):
        raise InputError(f"{name} must hold dates or numbers for a split by time, not text.")
    return np.unique(values, return_inverse=True)[1].ravel()


def _present(keys: Values, name: str) -> NDArray[Any]:
    if isinstance(keys, Tensor):
        keys = keys.detach().cpu()
        keys = keys.double() if keys.is_floating_point() else keys
    # As objects, or NumPy would spell a NaN among strings as one more id.
    values = np.array(keys, dtype=object) if isinstance(keys, list | tuple) else np.asarray(keys)
    if values.dtype == object:
        texts = ["" if isinstance(each, str) else str(each) for each in values.flat]
        gaps = np.isin(texts, _MISSING_IDS)
    else:
        gaps = (values != values).ravel()
    gaps |= np.ravel(np.ma.getmask(keys))
    if gaps.any():
        raise InputError(f"{name}[{gaps.argmax()}] is missing, but every row needs one.")
    return np.asarray(keys)
