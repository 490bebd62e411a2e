"""Keeping parsed chunks for later passes, in memory or in a temporary file."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from lit_linreg.engine.tables.readers.chunk import Chunk
from lit_linreg.engine.tables.readers.reader import IsMyTurn

# The memory that one line number takes in a Python list.
LINE_NUMBER_BYTES = 40


@dataclass(frozen=True)
class _Offsets:
    """Where the pickles of one chunk start in the file. Each column can be read by itself."""

    without_columns: int
    columns: dict[str, int]


class Spool:
    """A sequence of chunks that is written once and can then be read many times.

    The first `memory_bytes` of chunks stay in memory. The rest are pickled to a temporary file in
    `folder`. That file has no name, so nothing is left behind even if the process is killed.
    """

    def __init__(self, folder: Path, memory_bytes: int) -> None:
        self._folder = folder
        self._free_bytes = memory_bytes
        self._in_memory: list[Chunk] = []
        self._on_disk: list[_Offsets] = []
        self._file: IO[bytes] | None = None
        # Several passes may be reading ahead at once, each on its own thread.
        self._lock = threading.Lock()

    def add(self, chunk: Chunk) -> None:
        """Append a chunk. Every chunk must be added before the first one is read."""
        if self._free_bytes > 0:
            self._in_memory.append(chunk)
            self._free_bytes -= _size_in_bytes(chunk)
            return
        if self._file is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, _discard, self._file)
        offsets = _Offsets(
            without_columns=_append(self._file, replace(chunk, columns={})),
            columns={name: _append(self._file, array) for name, array in chunk.columns.items()},
        )
        self._on_disk.append(offsets)
        # Flushing makes a full disk fail here, and not in a later pass.
        self._file.flush()

    def chunks(self, names: Sequence[str], is_my_turn: IsMyTurn) -> Iterator[Chunk]:
        """Yield this rank's chunks in their original order, with only the columns `names`."""
        for chunk in self._in_memory:
            if is_my_turn():
                yield replace(chunk, columns={name: chunk.columns[name] for name in names})
        for offsets in self._on_disk:
            if is_my_turn():
                columns = {name: self._load(offsets.columns[name]) for name in names}
                yield replace(self._load(offsets.without_columns), columns=columns)

    def _load(self, offset: int) -> Any:
        assert self._file is not None
        with self._lock:
            self._file.seek(offset)
            return pickle.load(self._file)


def _size_in_bytes(chunk: Chunk) -> int:
    columns: int = sum(array.get_total_buffer_size() for array in chunk.columns.values())
    line_numbers = 0 if isinstance(chunk.lines, range) else LINE_NUMBER_BYTES * chunk.size
    return columns + line_numbers


def _append(file: IO[bytes], item: Chunk | pa.Array) -> int:
    """Pickle `item` to the file, and return the offset at which it starts."""
    offset = file.tell()
    pickle.dump(item, file, protocol=5)
    return offset


def _discard(file: IO[bytes]) -> None:
    # Closing flushes, which fails on a full disk. The unwritten bytes are no longer needed.
    with suppress(OSError):
        file.close()
