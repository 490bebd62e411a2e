"""Reading .npy arrays as a table with the features x0, x1, ... and the targets y0, y1, ...

A single feature is called x, and a single target y.
"""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_linreg.engine.linalg.conversion import as_matrix
from lit_linreg.engine.tables.readers.chunk import Chunk, IsMyTurn, Reader, chunk_rows
from lit_linreg.engine.tables.readers.header import Header
from lit_linreg.engine.tables.readers.paths import File
from lit_linreg.engine.tables.readers.virtual_columns import transposed
from lit_linreg.engine.terms.schema import Schema, numbered
from lit_linreg.errors import InputError, counted


class NpyReader(Reader):
    """Reads one .npy file of features side by side with the matching rows of a file of targets.

    Args:
        features: An array of shape (rows, features).
        targets: An array with a column for each target, or None if only features are read.
        first_target: The row of `targets` that belongs to the first row of `features`.

    Attributes:
        files: The one or two files that are read.
    """

    def __init__(self, features: File, targets: File | None = None, first_target: int = 0) -> None:
        rows, inputs = _load(features).shape
        outputs = 0 if targets is None else _load(targets).shape[1]
        Schema.numbered(inputs, outputs)  # This raises if there are too many terms.
        names = [*numbered("x", inputs), *numbered("y", outputs)]
        file = str(features) if targets is None else f"{features} with {targets}"
        super().__init__(Header(file, names), types=[pa.float64()] * len(names), rows=rows)
        self.files = [features] if targets is None else [features, targets]
        self._features = features
        self._targets = targets
        self._target_rows = slice(first_target, first_target + rows)

    def chunks(self, positions: Mapping[str, int], is_my_turn: IsMyTurn) -> Iterator[Chunk]:
        assert self.rows is not None
        # The files are mapped again on each pass, so that many shards do not all stay open.
        matrices = [_load(self._features)]
        if self._targets is not None:
            matrices.append(_load(self._targets)[self._target_rows])
        step = chunk_rows(len(self.header.names))
        for start in range(0, self.rows, step):
            if is_my_turn():
                values = [
                    column
                    for matrix in matrices
                    for column in transposed(matrix[start : start + step])
                ]
                columns = {name: pa.array(values[at]) for name, at in positions.items()}
                yield Chunk(self.header.file, first=start, size=len(values[0]), columns=columns)


def npy_readers(features: list[File], targets: list[File]) -> list[NpyReader]:
    """Return a reader for each file of features, after checking that the targets' rows match.

    There may be one file of targets for each file of features, one for all of them, or none.
    """
    if not targets:
        return [NpyReader(file) for file in features]
    feature_paths = {file.path.resolve() for file in features}
    target_paths = {file.path.resolve() for file in targets}
    if in_both := feature_paths & target_paths:
        raise InputError(f"{min(in_both)} is in both --data.path and --data.target.")
    sizes = [len(_load(file)) for file in features]
    if len(targets) == len(features):
        for file, size, target in zip(features, sizes, targets, strict=True):
            _check_same_rows(str(file), size, target)
        return [NpyReader(file, target) for file, target in zip(features, targets, strict=True)]
    if len(targets) > 1:
        raise InputError(
            f"--data.path has {counted(len(features), 'file')}, but --data.target has "
            f"{len(targets):,}. Give one file of targets for each, or one for all."
        )
    _check_same_rows("--data.path", sum(sizes), targets[0])
    starts = accumulate(sizes[:-1], initial=0)
    return [
        NpyReader(file, targets[0], first_target=start)
        for file, start in zip(features, starts, strict=True)
    ]


def _check_same_rows(features: str, rows: int, targets: File) -> None:
    target_rows = len(_load(targets))
    if target_rows != rows:
        raise InputError(f"{features} has {rows:,} rows, but {targets} has {target_rows:,}.")


def _load(file: File) -> NDArray[Any]:
    """Return a file's array as a (rows, columns) matrix, memory-mapped unless it is compressed."""
    try:
        source = file.seekable()
        array = np.load(source, mmap_mode="r" if source is file.path else None, allow_pickle=False)
    except (ValueError, EOFError, OSError) as error:
        raise InputError(f"{file} cannot be read as a .npy array of numbers: {error}") from None
    return np.asarray(as_matrix(array, str(file)))
