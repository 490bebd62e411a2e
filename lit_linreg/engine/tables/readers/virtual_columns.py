"""Columns that a file does not hold as such: the entries of lists, and the names of folders."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_linreg.engine.tables.readers.chunk import Chunk, Header, Part, tidy
from lit_linreg.errors import InputError

AGREEING = 0.75  # of the lists; the rest are then faults, and not a sign of ragged data
_LISTS = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)


def by_column(matrix: NDArray[Any]) -> NDArray[np.float64]:
    """(rows, columns) as (columns, rows) in float64, in strips that stay in the cache."""
    columns = np.empty(matrix.shape[::-1])
    for start in range(0, len(matrix), 256):
        columns[:, start : start + 256] = matrix[start : start + 256].T
    return columns


def with_folder_columns(part: Part, folders: PurePath) -> Part:
    """A folder such as `year=2024` gives its files a column, as Hive has it."""
    own = part.header.names
    pairs = [folder.split("=", 1) for folder in folders.parts if "=" in folder]
    values = {
        tidy(key): unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "")
        for key, value in pairs
        if not part.header.matches(key)
    }
    if not values:
        return part
    constants = list(values.values())

    def read(places: dict[str, int], mine: Callable[[], bool]) -> Iterator[Chunk]:
        stored = {name: place for name, place in places.items() if place < len(own)}
        added = {name: constants[at - len(own)] for name, at in places.items() if at >= len(own)}
        for chunk in part.read(stored, mine):
            repeated = {name: pa.repeat(value, chunk.size) for name, value in added.items()}
            yield replace(chunk, columns=chunk.columns | repeated)

    header = Header(part.header.file, [*own, *values], part.header.on_request, part.header.lists)
    types = None if part.types is None else [*part.types, *[pa.string()] * len(values)]
    return replace(part, header=header, read=read, types=types)


def with_lists_spread(part: Part) -> Part:
    """A column `e` of lists of equal length, such as embeddings, becomes `e[0]`, `e[1]`, ..."""
    lengths = _list_lengths(part)
    if not lengths:
        return part
    assert part.types is not None
    own = part.header.names
    names, types, lists = [], [], {}
    origins: list[tuple[int, int | None]] = []  # of each column: its place, and its entry there
    for place, name in enumerate(own):
        if place in lengths:
            lists[name] = [f"{name}[{entry}]" for entry in range(lengths[place])]
            names += lists[name]
            types += [pa.float64()] * lengths[place]
            origins += [(place, entry) for entry in range(lengths[place])]
        else:
            names.append(name)
            types.append(part.types[place])
            origins.append((place, None))

    def read(places: dict[str, int], mine: Callable[[], bool]) -> Iterator[Chunk]:
        wanted = {name: origins[place] for name, place in places.items()}
        stored = {str(place): place for place, _ in wanted.values()}
        for chunk in part.read(stored, mine):
            entries = {
                place: _entries(chunk, chunk.columns[key], own[place], lengths[place])
                for key, place in stored.items()
                if place in lengths
            }
            columns = {
                name: chunk.columns[str(at)] if entry is None else pa.array(entries[at][entry])
                for name, (at, entry) in wanted.items()
            }
            yield replace(chunk, columns=columns)

    header = Header(part.header.file, names, part.header.on_request, lists)
    return replace(part, header=header, read=read, types=types)


def _is_vector(kind: pa.DataType) -> bool:
    """Lists of wider integers are tokens or ids, and not quantised embeddings."""
    if not any(test(kind) for test in _LISTS):
        return False
    return bool(pa.types.is_floating(kind.value_type)) or kind.value_type in (pa.int8(), pa.uint8())


def _list_lengths(part: Part) -> dict[int, int]:
    """By place, of the columns of vectors whose first rows mostly agree on a length."""
    places = {str(at): at for at, kind in enumerate(part.types or []) if _is_vector(kind)}
    first = next(part.read(places, lambda: True), None) if places else None
    if first is None:
        return {}
    lengths = {}
    for key, place in places.items():
        found = pc.list_value_length(first.columns[key]).drop_null()
        for usual in pc.mode(found).to_pylist():
            if usual["mode"] and usual["count"] >= AGREEING * len(found):
                lengths[place] = usual["mode"]
    return lengths


def _entries(chunk: Chunk, lists: pa.Array, name: str, length: int) -> NDArray[np.float64]:
    """Shaped (length, rows), with NaN for a missing list."""
    lengths = pc.list_value_length(lists)
    if (row := pc.not_equal(lengths, length).index(True).as_py()) >= 0:
        raise InputError(
            f"{chunk.file}, column '{name}', {chunk.where(row)}: the list has {lengths[row]} "
            f"entries, where others have {length}. Correct it, or use --data.drop."
        )
    present = by_column(lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, length))
    if not lists.null_count:
        return present
    entries = np.full((length, len(lists)), np.nan)
    entries[:, lists.is_valid().to_numpy(zero_copy_only=False)] = present
    return entries
