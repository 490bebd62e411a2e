"""NumPy files: columns x0, x1, ... from the features, and y0, y1, ... from the targets."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_linreg.engine.linalg.arrays import as_matrix
from lit_linreg.engine.tables.readers.chunk import Chunk, Header, Part, chunk_rows
from lit_linreg.engine.tables.readers.paths import File
from lit_linreg.engine.tables.readers.virtual_columns import by_column
from lit_linreg.engine.terms.schema import Schema, numbered
from lit_linreg.errors import InputError, counted


def numpy_parts(features: list[File], targets: list[File]) -> list[Part]:
    """Shards of features have a file of targets each, or one for all of them, or none."""
    if not targets:
        return [_part(file, None, 0) for file in features]
    if both := {file.path.resolve() for file in features} & {f.path.resolve() for f in targets}:
        raise InputError(f"{min(both)} is in both --data.path and --data.target.")
    sizes = [len(_load(file)) for file in features]
    if len(targets) == len(features):
        for file, size, target in zip(features, sizes, targets, strict=True):
            _check_rows(str(file), size, target)
        return [_part(file, target, 0) for file, target in zip(features, targets, strict=True)]
    if len(targets) > 1:
        raise InputError(
            f"--data.path has {counted(len(features), 'file')}, but --data.target has "
            f"{len(targets):,}. Give one file of targets for each, or one for all."
        )
    _check_rows("--data.path", sum(sizes), targets[0])
    starts = accumulate(sizes, initial=0)
    return [_part(file, targets[0], start) for file, start in zip(features, starts, strict=False)]


def _check_rows(features: str, rows: int, targets: File) -> None:
    if (found := len(_load(targets))) != rows:
        raise InputError(f"{features} has {rows:,} rows, but {targets} has {found:,}.")


def _part(features: File, targets: File | None, first_target: int) -> Part:
    rows, inputs = _load(features).shape
    outputs = 0 if targets is None else _load(targets).shape[1]
    Schema.numbered(inputs, outputs)  # refuses too many terms
    names = [*numbered("x", inputs), *numbered("y", outputs)]
    file = str(features) if targets is None else f"{features} with {targets}"

    def read(places: dict[str, int], mine: Callable[[], bool]) -> Iterator[Chunk]:
        matrices = [_load(features)]  # anew, so that many shards do not keep as many files open
        if targets is not None:
            matrices.append(_load(targets)[first_target : first_target + rows])
        step = chunk_rows(len(names))
        for start in range(0, rows, step):
            if mine():
                values = [row for each in matrices for row in by_column(each[start : start + step])]
                columns = {name: pa.array(values[place]) for name, place in places.items()}
                yield Chunk(file, start, len(values[0]), columns)

    return Part(Header(file, names), read, [pa.float64()] * len(names), rows)


def _load(file: File) -> NDArray[Any]:
    try:
        source = file.seekable()
        array = np.load(source, mmap_mode="r" if source is file.path else None, allow_pickle=False)
    except (ValueError, EOFError, OSError) as error:
        raise InputError(f"{file} cannot be read as a .npy array of numbers: {error}") from None
    return np.asarray(as_matrix(array, str(file)))
