"""A table, whatever it is made of: one file, a folder, a glob, a zip or a frame.

Chunks that were costly to parse, kept for later passes.
"""

import lzma
import pickle
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path, PurePath
from typing import IO, Any

import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from lit_linreg.engine.linalg.rows import Ranks
from lit_linreg.engine.linalg.threads import prefetch
from lit_linreg.engine.progress import track
from lit_linreg.engine.tables.readers import arrow, paths
from lit_linreg.engine.tables.readers.arrow import parquet_part
from lit_linreg.engine.tables.readers.chunk import (
    Chunk,
    EmptyFileError,
    Header,
    Layout,
    Part,
    unnamed,
)
from lit_linreg.engine.tables.readers.csv import delimited_part
from lit_linreg.engine.tables.readers.excel import workbook_part
from lit_linreg.engine.tables.readers.npy import numpy_parts
from lit_linreg.engine.tables.readers.paths import File, common_folder, find_files, unpacked
from lit_linreg.engine.tables.readers.virtual_columns import with_folder_columns, with_lists_spread
from lit_linreg.errors import InputError, Note, listing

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


MANY_ROWS = 2**16
_DAMAGE = (
    OSError,
    EOFError,
    pa.ArrowException,
    CalamineError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)
_NEEDED = "which other files of the table have"


class Source:
    """The parts of a table, whose columns match by name. It can be read any number of times."""

    def __init__(
        self, table: str | File | pd.DataFrame | pa.Table, layout: Layout, targets: str | None
    ) -> None:
        """`targets` is the path of the .npy files that go with .npy files of features."""
        self.notes: list[Note] = []
        self._spool: Spool | None = None
        self._stamps: list[dict[File, tuple[int, ...]]] = []  # of the files of each part
        self.parts: list[Part] = []
        self.is_numpy = False  # so that columns go by their places
        if isinstance(table, str | File):
            self._open(table, layout, targets)
        else:
            self._add(with_lists_spread(arrow.frame_part(table)), stamps={})
        self.header: Header = self.parts[0].header
        self.name = self.header.file if len(self.parts) == 1 else str(table)
        self.typed = all(part.types is not None for part in self.parts)
        self.rows = sum(part.rows or 0 for part in self.parts) if self.typed else None

    def every_name(self) -> list[str]:
        """The named columns of all the parts, so that none is lost for being in a later one."""
        names = list(self.header.names)
        later = (name for part in self.parts[1:] for name in part.header.names)
        names += dict.fromkeys(name for name in later if not self.header.matches(name))
        return [name for name in names if not unnamed(name) and name not in self.header.on_request]

    def types(self, name: str) -> set[pa.DataType]:
        return {
            pa.string() if part.types is None else part.types[part.header.place(name, _NEEDED)]
            for part in self.parts
        }

    def chunks(
        self, names: Sequence[str], doing: str, ranks: Ranks | None = None
    ) -> Iterator[Chunk]:
        """One pass over these columns: all of their rows, or the share of one of `ranks`."""
        share = ranks or Ranks()
        turns = count()

        def mine() -> bool:
            return next(turns) % share.size == share.rank

        read = self._read if self._spool is None else self._spool.chunks
        rows = None if self.rows is None else self.rows // share.size
        chunks = read(names, mine)
        if (self.rows or 0) > MANY_ROWS:
            chunks = prefetch(chunks)
        return track(chunks, doing, rows, lambda chunk: chunk.size)

    def spool(self, chunks: Iterable[Chunk], folder: Path) -> None:
        """Keep these chunks, made from a pass over the files, to serve all later passes."""
        self._spool = None
        spool = Spool(folder)
        rows = 0
        for chunk in chunks:
            spool.add(chunk)
            rows += chunk.size
        self._spool = spool
        self.rows = rows

    def _open(self, table: str | File, layout: Layout, targets: str | None) -> None:
        files = [table] if isinstance(table, File) else _files(table, "--data.path")
        target_files = [] if targets is None else _files(targets, "--data.target")
        stamps = {file: file.stamp() for file in [*files, *target_files]}
        if all(file.suffix == paths.NUMPY for file in files):
            self.is_numpy = True
            paired = len(target_files) == len(files)
            for place, part in enumerate(numpy_parts(files, target_files)):
                own = [files[place], *([target_files[place]] if paired else target_files)]
                self._add(part, {file: stamps[file] for file in own})
            return
        if target_files:
            raise InputError(f"A .npy target goes with .npy features, which {table} is not.")
        root = common_folder(table, files) if isinstance(table, str) else table.location.parent
        empty = []
        for file in files:
            try:
                with _reading(file):
                    part = _part(file, root, layout)
            except EmptyFileError:
                empty.append(str(file))
                if len(empty) == len(files):
                    raise
            else:
                self._add(part, {file: stamps[file]})
        # A file of no rows says nothing of the columns, and may have lost their types.
        if any(part.rows != 0 for part in self.parts):
            kept = [place for place, part in enumerate(self.parts) if part.rows != 0]
            self.parts = [self.parts[place] for place in kept]
            self._stamps = [self._stamps[place] for place in kept]
        if empty:
            self.notes.append(Note("empty_files", f"Passed over as empty: {listing(empty, 3)}."))

    def _add(self, part: Part, stamps: dict[File, tuple[int, ...]]) -> None:
        self.parts.append(part)
        self._stamps.append(stamps)
        known = {note.code for note in self.notes}  # a thousand files must not make as many notes
        self.notes += [note for note in part.notes if note.code not in known]

    def _read(self, names: Sequence[str], mine: Callable[[], bool]) -> Iterator[Chunk]:
        for part, stamps in zip(self.parts, self._stamps, strict=True):
            places = {name: part.header.place(name, _NEEDED) for name in names}
            _refuse_changed(stamps)
            try:
                with _reading(part.header.file):
                    for chunk in part.read(places, mine):
                        _refuse_changed(stamps)
                        yield chunk
                        _refuse_changed(stamps)  # a mapped file that shrank must not be touched
            except Exception:
                _refuse_changed(stamps)  # the likelier cause
                raise
            _refuse_changed(stamps)


def _files(path: str, flag: str) -> list[File]:
    files = []
    for found in find_files(path, flag):
        with _reading(found):
            files += unpacked(found)
    return files


def _part(file: File, root: PurePath, layout: Layout) -> Part:
    if file.suffix in paths.NOT_READ:
        kind, advice = paths.NOT_READ[file.suffix]
        raise InputError(f"{file} is {kind}, which lit-linreg does not read. {advice}.")
    if file.suffix == paths.NUMPY:
        raise InputError(f"{file} cannot be read together with files of other formats.")
    if file.suffix in paths.PARQUET:
        part = parquet_part(file)
    elif file.suffix in paths.WORKBOOKS:
        part = _grid_part(workbook_part, file, layout)
    elif file.suffix in paths.FEATHER:
        part = arrow.feather_part(file)
    elif file.suffix in paths.JSON_LINES:
        part = arrow.json_lines_part(file)
    elif file.suffix in paths.READSTAT:
        part = arrow.readstat_part(file, layout)
    else:
        part = _grid_part(delimited_part, file, layout)
    folders = file.location.parent.relative_to(root)
    return with_folder_columns(with_lists_spread(part), folders)


def _grid_part(open_part: Callable[[File, Layout], Part], file: File, layout: Layout) -> Part:
    """A model's --data.skip_rows may be that of its fit, on a file with other lines on top."""
    if layout.for_model and layout.skip_rows is not None:
        for skip_rows in (layout.skip_rows, None):
            with suppress(InputError):
                part = open_part(file, replace(layout, skip_rows=skip_rows))
                if all(map(part.header.matches, part.header.listed(layout.expected))):
                    return part
    return open_part(file, layout)


def _refuse_changed(stamps: dict[File, tuple[int, ...]]) -> None:
    for file, stamp in stamps.items():
        if file.stamp() != stamp:
            raise InputError(
                f"{file} changed while it was being read. Run again once nothing writes to it."
            ) from None


@contextmanager
def _reading(file: object) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise InputError(f"{file} cannot be read: permission is denied.") from None
    except _DAMAGE as error:
        raise InputError(f"{file} cannot be read; is it damaged or cut short? {error}") from None
