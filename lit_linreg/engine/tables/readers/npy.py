"""Reading files of arrays as a table with the features x0, x1, ... and the targets y0, y1, ...

The features are a dense .npy array or a sparse .npz matrix, and the targets are a .npy array. A
single feature is called x, and a single target y. More than `MAX_TERMS` features are one column x
of wide vectors.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_linreg.engine.linalg.conversion import NARROW_DTYPES, as_matrix
from lit_linreg.engine.tables.readers.chunk import Chunk, IsMyTurn, Reader, chunk_rows
from lit_linreg.engine.tables.readers.header import Header, WideVector
from lit_linreg.engine.tables.readers.npz import NpzMatrix, read_npy_header
from lit_linreg.engine.tables.readers.paths import SCIPY, File
from lit_linreg.engine.tables.readers.remote import RemoteFile
from lit_linreg.engine.tables.readers.virtual_columns import transposed
from lit_linreg.engine.terms.schema import MAX_TERMS, Schema, numbered
from lit_linreg.errors import InputError, counted

# An array that is stored by columns takes a request for each column, so this much is read at once.
BY_COLUMNS_BYTES = 2**26


class NpyReader(Reader):
    """Reads one file of features side by side with the matching rows of a file of targets.

    Args:
        features: An array of shape (rows, features).
        targets: An array with a column for each target, or None if only features are read.
        first_target: The row of `targets` that belongs to the first row of `features`.

    Attributes:
        files: The one or two files that are read.
    """

    def __init__(self, features: File, targets: File | None = None, first_target: int = 0) -> None:
        self._features = _open(features)
        rows, inputs = self._features.shape
        y = np.empty((rows, 0)) if targets is None else _load(targets, allows_text=True)
        outputs = y.shape[1]
        Schema.numbered(inputs, outputs)  # This raises if there are too many terms.
        self._cells_per_row = inputs + outputs
        vectors = {}
        if inputs > MAX_TERMS:
            entries = self._features.entries / max(rows, 1)
            vectors["x"] = WideVector(inputs, "x{}", features.suffix == SCIPY, entries)
            self._cells_per_row = int(entries) + outputs
        names = [*(vectors or numbered("x", inputs)), *numbered("y", outputs)]
        file = str(features) if targets is None else f"{features} with {targets}"
        target_type = pa.string() if _is_text(y) else pa.float64()
        types = [self._feature_type()] * (len(names) - outputs) + [target_type] * outputs
        super().__init__(Header(file, names, vectors=vectors), types=types, rows=rows)
        self.files = [features] if targets is None else [features, targets]
        self._targets = targets
        self._first_target = first_target

    def _feature_type(self) -> pa.DataType:
        """Return the file's type if that is a narrow float. The chunks hold float64 in any case."""
        if isinstance(self._features, _NpyMatrix) and self._features.dtype in NARROW_DTYPES:
            return pa.from_numpy_dtype(self._features.dtype)
        return pa.float64()

    def chunks(self, positions: Mapping[str, int], is_my_turn: IsMyTurn) -> Iterator[Chunk]:
        # The files are opened again on each pass, so that many shards do not all stay open.
        targets = None if self._targets is None else _load(self._targets, allows_text=True)
        for start, x in self._features.blocks(chunk_rows(self._cells_per_row), is_my_turn):
            is_dense = isinstance(x, np.ndarray)
            # `values` has the cells of each column of the header.
            if self.header.vectors:
                values = [np.asarray(x, dtype=np.float64) if is_dense else x]
            else:
                values = list(transposed(x if is_dense else x.toarray()))
            if targets is not None:
                first = self._first_target + start
                y = targets[first : first + x.shape[0]]
                values += list(y.astype(object).T if _is_text(y) else transposed(y))
            cells = {name: values[at] for name, at in positions.items()}
            yield Chunk(
                self.header.file,
                first=start,
                size=x.shape[0],
                columns={name: pa.array(each) for name, each in cells.items() if each.ndim == 1},
                vectors={name: each for name, each in cells.items() if each.ndim == 2},
            )


class _NpyMatrix:
    """A dense array in a file, with the attributes and the methods of an `NpzMatrix`."""

    def __init__(self, file: File) -> None:
        self._file = file
        matrix = _load(file)
        rows, width = matrix.shape
        self.dtype = matrix.dtype
        self.shape = (rows, width)
        self.entries = rows * width

    def blocks(self, step: int, is_my_turn: IsMyTurn) -> Iterator[tuple[int, Any]]:
        matrix = _load(self._file)
        for start in range(0, len(matrix), step):
            if is_my_turn():
                yield start, matrix[start : start + step]


class _RemoteArray:
    """A .npy array at a URL, which stands in for a memory map: a slice fetches those rows.

    Args:
        file: The file.
        offset: Where the values start in the file.
        like: A matrix with the array's shape and type.
        by_columns: Whether the values are stored one column after another, as in Fortran.
    """

    def __init__(self, file: RemoteFile, offset: int, like: NDArray[Any], by_columns: bool) -> None:
        self.shape = like.shape
        self.dtype = like.dtype
        self._file = file
        self._offset = offset
        self._by_columns = by_columns
        self._row_bytes = like.shape[1] * like.dtype.itemsize
        self._held = like[:0]
        self._held_start = 0

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(len(self))
        width = self.shape[1]
        if not self._by_columns:
            return self._values(start * width, stop * width).reshape(stop - start, width)
        if start < self._held_start or stop > self._held_start + len(self._held):
            end = min(len(self), max(stop, start + BY_COLUMNS_BYTES // self._row_bytes))
            self._held = self._from_columns(start, end)
            self._held_start = start
        return self._held[start - self._held_start : stop - self._held_start]

    def _from_columns(self, start: int, stop: int) -> NDArray[Any]:
        rows, width = self.shape
        if stop - start == rows:
            return self._values(0, rows * width).reshape(width, rows).T
        columns = [self._values(top + start, top + stop) for top in range(0, rows * width, rows)]
        return np.stack(columns).T

    def _values(self, start: int, stop: int) -> NDArray[Any]:
        size = self.dtype.itemsize
        content = self._file.read(self._offset + start * size, self._offset + stop * size)
        return np.frombuffer(content, self.dtype)


def npy_readers(features: list[File], targets: list[File]) -> list[NpyReader]:
    """Return a reader for each file of features, after checking that the targets' rows match.

    There may be one file of targets for each file of features, one for all of them, or none.
    """
    if not targets:
        return [NpyReader(file) for file in features]
    feature_paths = {str(file.path.resolve()) for file in features}
    target_paths = {str(file.path.resolve()) for file in targets}
    if in_both := feature_paths & target_paths:
        raise InputError(f"{min(in_both)} is in both --data.path and --data.target.")
    sizes = [_open(file).shape[0] for file in features]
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
    target_rows = len(_load(targets, allows_text=True))
    if target_rows != rows:
        raise InputError(f"{features} has {rows:,} rows, but {targets} has {target_rows:,}.")


def _open(file: File) -> NpzMatrix | _NpyMatrix:
    return NpzMatrix(file) if file.suffix == SCIPY else _NpyMatrix(file)


def _is_text(array: NDArray[Any] | _RemoteArray) -> bool:
    return array.dtype.kind == "U"


def _load(file: File, allows_text: bool = False) -> NDArray[Any] | _RemoteArray:
    """Return a file's array as a (rows, columns) matrix. Only a compressed one is read now.

    It must hold numbers, or with `allows_text` it may be one column of text, such as classes.
    """
    try:
        if isinstance(file.stored, RemoteFile) and not file.is_packed:
            return _remote_array(file, file.stored, allows_text)
        source = file.seekable()
        array = np.load(source, mmap_mode="r" if source is file.path else None, allow_pickle=False)
    except InputError:
        raise
    except (ValueError, EOFError, OSError) as error:
        what = "numbers or text (save classes with astype(str))" if allows_text else "numbers"
        raise InputError(f"{file} cannot be read as a .npy array of {what}: {error}") from None
    return _as_rows(array, file, allows_text)


def _remote_array(file: File, stored: RemoteFile, allows_text: bool) -> _RemoteArray:
    with file.open() as stream:
        shape, by_columns, dtype = read_npy_header(stream)
        offset = stream.tell()
    if dtype.hasobject:
        raise ValueError("it holds Python objects")
    if offset + math.prod(shape) * dtype.itemsize > stored.size:
        raise ValueError("the file is incomplete")
    # Broadcasting gives an array of the same shape and type to check, which takes no memory.
    like = _as_rows(np.broadcast_to(np.zeros((), dtype), shape), file, allows_text)
    return _RemoteArray(stored, offset=offset, like=like, by_columns=by_columns)


def _as_rows(array: NDArray[Any], file: File, allows_text: bool) -> NDArray[Any]:
    if allows_text and _is_text(array) and array.ndim and array.shape[1:] in ((), (1,)):
        return np.asarray(array).reshape(-1, 1)
    return np.asarray(as_matrix(array, str(file)))
