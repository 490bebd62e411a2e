"""Chunks that were costly to parse, kept for later passes."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from lit_linreg.tables.formats.part import Chunk

MEMORY_BYTES = 2**27
LINE_BYTES = 40  # of a line number in a list


class Spool:
    """The first chunks stay in memory. The rest go to a file with no name, so none is left over."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: list[Chunk] = []
        self._held_bytes = 0
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()  # passes may read ahead, each on its own thread
        # For each later chunk, where in the file its description and each of its columns start.
        self._starts: list[tuple[int, dict[str, int]]] = []

    def add(self, chunk: Chunk) -> None:
        if self._held_bytes < MEMORY_BYTES:
            self._held.append(chunk)
            self._held_bytes += sum(each.get_total_buffer_size() for each in chunk.columns.values())
            self._held_bytes += 0 if isinstance(chunk.lines, range) else LINE_BYTES * chunk.size
            return
        if self._file is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115  closed with us
            weakref.finalize(self, _discard, self._file)
        description = _write(self._file, replace(chunk, columns={}))
        columns = {name: _write(self._file, array) for name, array in chunk.columns.items()}
        self._starts.append((description, columns))
        self._file.flush()  # a full disk shows here, and not in a later pass

    def chunks(self, names: Sequence[str], mine: Callable[[], bool]) -> Iterator[Chunk]:
        for chunk in self._held:
            if mine():
                yield replace(chunk, columns={name: chunk.columns[name] for name in names})
        for description, columns in self._starts:
            if mine():
                arrays = {name: self._read(columns[name]) for name in names}
                yield replace(self._read(description), columns=arrays)

    def _read(self, start: int) -> Any:
        assert self._file is not None
        with self._lock:
            self._file.seek(start)
            return pickle.load(self._file)


def _write(file: IO[bytes], item: Chunk | pa.Array) -> int:
    start = file.tell()
    pickle.dump(item, file, protocol=5)
    return start


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # what a full disk did not take is not needed
        file.close()
