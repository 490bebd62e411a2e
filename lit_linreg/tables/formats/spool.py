"""Chunks that were costly to parse, kept for later passes."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import pyarrow as pa

from lit_linreg.tables.formats.part import Chunk

MEMORY_BYTES = 2**26


class Spool:
    """In memory at first, and then in a file that has no name, so that none is left behind."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = tempfile.SpooledTemporaryFile(dir=str(folder))  # noqa: SIM115  closed with us
        weakref.finalize(self, _discard, self._file)
        self._lock = threading.Lock()  # passes may read ahead, each on its own thread
        # For each chunk, where in the file its description and each of its columns start.
        self._starts: list[tuple[int, dict[str, int]]] = []

    def add(self, chunk: Chunk) -> None:
        if self._file.tell() > MEMORY_BYTES:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file.rollover()
        description = self._write(replace(chunk, columns={}))
        columns = {name: self._write(array) for name, array in chunk.columns.items()}
        self._starts.append((description, columns))
        self._file.flush()  # a full disk shows here, and not in a later pass

    def chunks(self, names: Sequence[str], mine: Callable[[], bool]) -> Iterator[Chunk]:
        for description, columns in self._starts:
            if mine():
                arrays = {name: self._read(columns[name]) for name in names}
                yield replace(self._read(description), columns=arrays)

    def _write(self, item: Chunk | pa.Array) -> int:
        start = self._file.tell()
        pickle.dump(item, self._file, protocol=5)
        return start

    def _read(self, start: int) -> pa.Array:
        with self._lock:
            self._file.seek(start)
            return pickle.load(self._file)


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # what a full disk did not take is not needed
        file.close()
