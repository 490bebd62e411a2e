"""Columns that a file does not store as columns: the entries of lists, folders' names and lags.

Each of the first two kinds is a `Reader` that wraps the reader of the file's format. A lag may come
from any file of the table, so it is a `HeldColumn`, which the `Source` adds to its chunks.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from lit_linreg.engine.tables.readers.chunk import (
    Chunk,
    ChunkKey,
    IsMyTurn,
    Layout,
    Reader,
    chunk_rows,
)
from lit_linreg.engine.tables.readers.header import Header, WideVector, name_key, name_list, tidy
from lit_linreg.engine.tables.readers.spark import is_spark_vector, spark_lengths, spark_matrix
from lit_linreg.engine.terms.schema import MAX_TERMS
from lit_linreg.errors import InputError

# If this fraction of a column's lists in the first chunk have one length, the column holds vectors,
# and a list of another length is an error. Otherwise the column is ragged, and is not expanded.
MIN_SAME_LENGTH = 0.75
# A matrix is transposed this many rows at a time, so that the work stays in the CPU's cache.
STRIP_ROWS = 256

_LIST_TESTS = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)


class HeldColumn(NamedTuple):
    """A column that is held in memory for all the rows of a table.

    Attributes:
        cells: The cells of all the rows.
        codes: Their `Chunk.codes`, if they have any.
        starts: The number of the table's rows that precede each chunk.
    """

    cells: pa.Array
    codes: pa.Array | None
    starts: Mapping[ChunkKey, int]


def with_held_columns(chunk: Chunk, held: Mapping[str, HeldColumn]) -> Chunk:
    """Return the chunk with its rows of each of these columns added."""
    columns = dict(chunk.columns)
    codes = dict(chunk.codes)
    for name, column in held.items():
        start = column.starts[chunk.file, chunk.first]
        columns[name] = column.cells.slice(start, chunk.size)
        if column.codes is not None:
            codes[name] = column.codes.slice(start, chunk.size)
    return replace(chunk, columns=columns, codes=codes)


def with_folder_columns(reader: Reader, folders: PurePath) -> Reader:
    """Return a reader with a constant column for each folder named like `year=2024`, as in Hive.

    `folders` is the path from the table's root to the file. A column of the file takes precedence
    over a folder with the same name.
    """
    pairs = [folder.split("=", 1) for folder in folders.parts if "=" in folder]
    values = {
        tidy(key): unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "")
        for key, value in pairs
        if not reader.header.matches(key)
    }
    return _FolderColumns(reader, values) if values else reader


def enclosing_partitions(root: PurePath) -> PurePath:
    """Return the folders named like `year=2024` that end the path of a table's root folder.

    There are some if the table is one partition of a larger one. For sales/year=2024/month=1 they
    are year=2024/month=1.
    """
    folder = Path(os.path.abspath(root))  # noqa: PTH100  Unlike `resolve`, this keeps links' names.
    innermost_first = list(takewhile(lambda name: "=" in name, reversed(folder.parts)))
    return PurePath(*reversed(innermost_first))


def with_list_columns(reader: Reader, layout: Layout) -> Reader:
    """Return a reader that expands each column `e` of vectors to the columns `e[0]`, `e[1]`, ...

    Vectors are equally long lists of floats or of 8-bit integers, such as embeddings, or the
    vectors of Spark MLlib. The first chunk of such a column is read here, to find their length.
    Vectors of more than `MAX_TERMS` entries stay one column, unless they are lists and an option
    names some of their entries.
    """
    vectors = _find_vectors(reader)
    if not vectors:
        return reader
    named = [*name_list(layout.expected), *layout.named]
    indexed = {name_key(name.rpartition("[")[0]) for name in named if "[" in name}
    whole = {
        position
        for position, vector in vectors.items()
        if vector.width > MAX_TERMS
        and (vector.is_sparse or name_key(reader.header.names[position]) not in indexed)
    }
    return _ListColumns(reader, vectors, whole)


class _FolderColumns(Reader):
    """The columns of `inner`, followed by a constant text column for each of `values`."""

    def __init__(self, inner: Reader, values: dict[str, str]) -> None:
        own = inner.header
        super().__init__(
            Header(
                own.file,
                [*own.names, *values],
                on_request=own.on_request,
                lists=own.lists,
                coded=own.coded,
                vectors=own.vectors,
            ),
            types=None if inner.types is None else [*inner.types, *[pa.string()] * len(values)],
            rows=inner.rows,
            separator=inner.separator,
            notes=inner.notes,
        )
        self._inner = inner
        self._constants = dict(enumerate(values.values(), start=len(own.names)))  # by position

    def chunks(self, positions: Mapping[str, int], is_my_turn: IsMyTurn) -> Iterator[Chunk]:
        constants = self._constants
        stored = {name: at for name, at in positions.items() if at not in constants}
        added = {name: constants[at] for name, at in positions.items() if at in constants}
        for chunk in self._inner.chunks(stored, is_my_turn):
            repeated = {name: pa.repeat(value, chunk.size) for name, value in added.items()}
            yield replace(chunk, columns=chunk.columns | repeated)


class _StoredAt(NamedTuple):
    """The position of a column in the file, and for a list, the index of one entry in it."""

    position: int
    entry: int = 0


class _ListColumns(Reader):
    """The columns of `inner`, with each column of vectors replaced by one column for each entry.

    `vectors` describes each column of vectors, by its position. Those at the positions `whole` are
    not replaced, and come as `Chunk.vectors`.
    """

    def __init__(self, inner: Reader, vectors: dict[int, WideVector], whole: set[int]) -> None:
        assert inner.types is not None
        self._inner = inner
        self._vectors = vectors
        self._whole = whole
        self._stored_at: list[_StoredAt] = []
        names = []
        types = []
        lists = {}
        for position, name in enumerate(inner.header.names):
            if position in vectors and position not in whole:
                entries = range(vectors[position].width)
                lists[name] = [f"{name}[{entry}]" for entry in entries]
                names += lists[name]
                types += [_entry_type(inner.types[position])] * len(entries)
                self._stored_at += [_StoredAt(position, entry) for entry in entries]
            else:
                names.append(name)
                stored = inner.types[position]
                types.append(_entry_type(stored) if position in whole else stored)
                self._stored_at.append(_StoredAt(position))
        header = Header(
            inner.header.file,
            names,
            on_request=inner.header.on_request,
            lists=lists,
            vectors={inner.header.names[position]: vectors[position] for position in whole},
        )
        super().__init__(
            header, types=types, rows=inner.rows, separator=inner.separator, notes=inner.notes
        )

    def chunks(self, positions: Mapping[str, int], is_my_turn: IsMyTurn) -> Iterator[Chunk]:
        wanted = {name: self._stored_at[position] for name, position in positions.items()}
        # Each stored column is read once, with its position as its key.
        stored = {str(position): position for position, _ in wanted.values()}
        expanded = self._vectors.keys() - self._whole
        for chunk in self._short_enough(self._inner.chunks(stored, is_my_turn)):
            entries = {at: self._entries(chunk, at) for at in stored.values() if at in expanded}
            columns = {}
            vectors = {}
            for name, (position, entry) in wanted.items():
                if position in self._whole:
                    vectors[name] = self._matrix(chunk, position)
                elif position in entries:
                    columns[name] = pa.array(entries[position][entry])
                else:
                    columns[name] = chunk.columns[str(position)]
            yield replace(chunk, columns=columns, vectors=vectors)

    def _short_enough(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Cut up the chunks if sparse vectors are to be expanded, which may take far more room."""
        expanded = [each for at, each in self._vectors.items() if at not in self._whole]
        if not any(each.is_sparse for each in expanded):
            yield from chunks
            return
        step = chunk_rows(len(self.header.names))
        for chunk in chunks:
            for start in range(0, chunk.size, step):
                yield replace(
                    chunk,
                    first=chunk.first + start,
                    size=min(step, chunk.size - start),
                    columns={key: cells.slice(start, step) for key, cells in chunk.columns.items()},
                )

    def _entries(self, chunk: Chunk, position: int) -> NDArray[np.float64]:
        """Return a column of vectors as a (length, rows) matrix, with NaN for a missing vector."""
        matrix = self._matrix(chunk, position, dtype=None)
        if isinstance(matrix, np.ndarray):
            return transposed(matrix)
        entries: NDArray[np.float64] = matrix.T.toarray(order="C")
        entries[:, chunk.columns[str(position)].is_null().to_numpy(zero_copy_only=False)] = np.nan
        return entries

    def _matrix(self, chunk: Chunk, position: int, dtype: DTypeLike | None = np.float64) -> Any:
        """Return a column of vectors as a (rows, length) matrix, which is sparse for Spark's.

        Lists are converted to `dtype`, unless that is None.
        """
        vectors = chunk.columns[str(position)]
        length = self._vectors[position].width

        def place(row: int) -> str:
            name = self._inner.header.names[position]
            return f"{chunk.file}, column '{name}', {chunk.describe_row(row)}"

        found = _lengths(vectors)
        odd_row = pc.not_equal(found, length).index(True).as_py()
        if odd_row >= 0:
            raise InputError(
                f"{place(odd_row)}: the list has {found[odd_row]} entries, where others have "
                f"{length}. Correct it, or use --data.drop."
            )
        if is_spark_vector(vectors.type):
            return spark_matrix(vectors, length, place)
        present = vectors.flatten().to_numpy(zero_copy_only=False).reshape(-1, length)
        if not vectors.null_count:
            return np.asarray(present, dtype=dtype)
        matrix = np.full((len(vectors), length), np.nan)
        matrix[vectors.is_valid().to_numpy(zero_copy_only=False)] = present
        return matrix


def _find_vectors(reader: Reader) -> dict[int, WideVector]:
    """Describe each column of vectors, by position, from the first chunk."""
    positions = {str(at): at for at, dtype in enumerate(reader.types or []) if _is_vector(dtype)}
    if not positions:
        return {}
    first = next(reader.chunks(positions, is_my_turn=lambda: True), None)
    if first is None:
        return {}
    vectors = {}
    for key, position in positions.items():
        cells = first.columns[key]
        is_sparse = is_spark_vector(cells.type)
        stored = len((cells.field("values") if is_sparse else cells).flatten())
        found = _lengths(cells).drop_null()
        for usual in pc.mode(found).to_pylist():
            if usual["mode"] > 0 and usual["count"] >= MIN_SAME_LENGTH * len(found):
                vectors[position] = WideVector(
                    width=usual["mode"],
                    entry_name=reader.header.names[position] + "[{}]",
                    is_sparse=is_sparse,
                    entries=stored / len(found),
                )
    return vectors


def _entry_type(dtype: pa.DataType) -> pa.DataType:
    """Return the type of a list's floats, or else float64. Chunks hold float64 in any case."""
    has_floats = not is_spark_vector(dtype) and pa.types.is_floating(dtype.value_type)
    return dtype.value_type if has_floats else pa.float64()


def _lengths(vectors: pa.Array) -> pa.Array:
    if is_spark_vector(vectors.type):
        return spark_lengths(vectors)
    return pc.list_value_length(vectors)


def _is_vector(dtype: pa.DataType) -> bool:
    """Return whether a type is Spark's vector, or a list of floats or of 8-bit integers.

    The last is a quantised embedding. Lists of wider integers are usually tokens or ids, which make
    no sense as features.
    """
    if is_spark_vector(dtype):
        return True
    if not any(test(dtype) for test in _LIST_TESTS):
        return False
    entry = dtype.value_type
    return bool(pa.types.is_floating(entry)) or entry in (pa.int8(), pa.uint8())


def transposed(matrix: NDArray[Any]) -> NDArray[np.float64]:
    """Return a contiguous float64 copy of a (rows, columns) matrix, shaped (columns, rows)."""
    columns = np.empty(matrix.shape[::-1])
    for start in range(0, len(matrix), STRIP_ROWS):
        columns[:, start : start + STRIP_ROWS] = matrix[start : start + STRIP_ROWS].T
    return columns
