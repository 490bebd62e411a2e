"""Columns that a file does not store as columns: the entries of lists, and the names of folders.

Each kind is a `Reader` that wraps the reader of the file's format.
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
from numpy.typing import NDArray

from lit_linreg.engine.tables.readers.chunk import Chunk, IsMyTurn, Reader
from lit_linreg.engine.tables.readers.header import Header, tidy
from lit_linreg.errors import InputError

# If this fraction of a column's lists in the first chunk have one length, the column holds vectors,
# and a list of another length is an error. Otherwise the column is ragged, and is not expanded.
MIN_SAME_LENGTH = 0.75
# A matrix is transposed this many rows at a time, so that the work stays in the CPU's cache.
STRIP_ROWS = 256

_LIST_TESTS = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)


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
    are year=2024/month=1. If `root` is a zip, they are the folders that it lies in.
    """
    folder = Path(os.path.abspath(root))  # noqa: PTH100  Unlike `resolve`, this keeps links' names.
    if folder.is_file():
        folder = folder.parent
    innermost_first = list(takewhile(lambda name: "=" in name, reversed(folder.parts)))
    return PurePath(*reversed(innermost_first))


def with_list_columns(reader: Reader) -> Reader:
    """Return a reader that expands each column `e` of vectors to the columns `e[0]`, `e[1]`, ...

    Vectors are equally long lists of floats or of 8-bit integers, such as embeddings. The first
    chunk of such a column is read here, to find their length.
    """
    lengths = _vector_lengths(reader)
    return _ListColumns(reader, lengths) if lengths else reader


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

    `lengths` maps the position of each column of vectors to the length of its vectors.
    """

    def __init__(self, inner: Reader, lengths: dict[int, int]) -> None:
        assert inner.types is not None
        self._inner = inner
        self._lengths = lengths
        self._stored_at: list[_StoredAt] = []
        names = []
        types = []
        lists = {}
        for position, name in enumerate(inner.header.names):
            if position in lengths:
                entries = range(lengths[position])
                lists[name] = [f"{name}[{entry}]" for entry in entries]
                names += lists[name]
                types += [pa.float64()] * len(entries)
                self._stored_at += [_StoredAt(position, entry) for entry in entries]
            else:
                names.append(name)
                types.append(inner.types[position])
                self._stored_at.append(_StoredAt(position))
        super().__init__(
            Header(inner.header.file, names, on_request=inner.header.on_request, lists=lists),
            types=types,
            rows=inner.rows,
            separator=inner.separator,
            notes=inner.notes,
        )

    def chunks(self, positions: Mapping[str, int], is_my_turn: IsMyTurn) -> Iterator[Chunk]:
        wanted = {name: self._stored_at[position] for name, position in positions.items()}
        # Each stored column is read once, with its position as its key.
        stored = {str(position): position for position, _ in wanted.values()}
        for chunk in self._inner.chunks(stored, is_my_turn):
            matrices = {
                position: self._entries(chunk, position)
                for position in stored.values()
                if position in self._lengths
            }
            columns = {}
            for name, (position, entry) in wanted.items():
                if position in matrices:
                    columns[name] = pa.array(matrices[position][entry])
                else:
                    columns[name] = chunk.columns[str(position)]
            yield replace(chunk, columns=columns)

    def _entries(self, chunk: Chunk, position: int) -> NDArray[np.float64]:
        """Return a column of vectors as a (length, rows) matrix, with NaN for a missing vector."""
        vectors = chunk.columns[str(position)]
        length = self._lengths[position]
        found = pc.list_value_length(vectors)
        odd_row = pc.not_equal(found, length).index(True).as_py()
        if odd_row >= 0:
            name = self._inner.header.names[position]
            raise InputError(
                f"{chunk.file}, column '{name}', {chunk.describe_row(odd_row)}: the list has "
                f"{found[odd_row]} entries, where others have {length}. Correct it, or use "
                "--data.drop."
            )
        present = transposed(vectors.flatten().to_numpy(zero_copy_only=False).reshape(-1, length))
        if not vectors.null_count:
            return present
        entries = np.full((length, len(vectors)), np.nan)
        entries[:, vectors.is_valid().to_numpy(zero_copy_only=False)] = present
        return entries


def _vector_lengths(reader: Reader) -> dict[int, int]:
    """Return the vectors' length in each column of vectors, by position, from the first chunk."""
    positions = {str(at): at for at, dtype in enumerate(reader.types or []) if _is_vector(dtype)}
    if not positions:
        return {}
    first = next(reader.chunks(positions, is_my_turn=lambda: True), None)
    if first is None:
        return {}
    lengths = {}
    for key, position in positions.items():
        found = pc.list_value_length(first.columns[key]).drop_null()
        for usual in pc.mode(found).to_pylist():
            if usual["mode"] and usual["count"] >= MIN_SAME_LENGTH * len(found):
                lengths[position] = usual["mode"]
    return lengths


def _is_vector(dtype: pa.DataType) -> bool:
    """Return whether a type is a list of floats or of 8-bit integers (a quantised embedding).

    Lists of wider integers are usually tokens or ids, which make no sense as features.
    """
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
