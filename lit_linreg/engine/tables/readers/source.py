"""Opening a table, and making passes over its rows.

A `TableLocation` is the path, pipe or frame that the user gave. Opening it gives a `Source`, which
chooses a reader for each file (`open_reader`) and yields their rows as chunks. A `Spool` keeps the
chunks of text files and sheets, so that they are parsed only once.
"""

from __future__ import annotations

import lzma
import os
import pickle
import shutil
import sys
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path, PurePath
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import xxhash
from python_calamine import CalamineError

from lit_linreg.engine.files import room_in
from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.threads import prefetch
from lit_linreg.engine.locations import Location, is_path, is_url, locate
from lit_linreg.engine.progress import track
from lit_linreg.engine.tables.readers import arrow, paths, readstat
from lit_linreg.engine.tables.readers.chunk import Chunk, EmptyFileError, IsMyTurn, Layout, Reader
from lit_linreg.engine.tables.readers.csv import CsvReader
from lit_linreg.engine.tables.readers.excel import ExcelReader
from lit_linreg.engine.tables.readers.header import Header, WideVector, is_unnamed
from lit_linreg.engine.tables.readers.npy import npy_readers
from lit_linreg.engine.tables.readers.paths import (
    File,
    Stamp,
    common_folder,
    format_suffix,
    remote_stamps,
    stored_files,
    tables_in,
)
from lit_linreg.engine.tables.readers.remote import changed_error
from lit_linreg.engine.tables.readers.virtual_columns import (
    HeldColumn,
    enclosing_partitions,
    with_folder_columns,
    with_held_columns,
    with_list_columns,
)
from lit_linreg.errors import InputError, Note, listing

STANDARD_INPUT = ("-", "/dev/stdin")
# A fingerprint hashes this many bytes from the start, the middle and the end of each file.
SAMPLE_BYTES = 2**16

# A table that is known to have more rows than this is read ahead on another thread.
PREFETCH_ROWS = 2**16
# This many bytes of spooled chunks stay in memory. The rest go to disk.
MEMORY_BYTES = 2**27

# What the libraries raise for a damaged or truncated file.
_DAMAGE_ERRORS = (
    OSError,
    EOFError,
    pa.ArrowException,
    CalamineError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)
# Why a column is needed, for the error about a file that lacks it.
_IN_OTHER_FILES = "which other files of the table have"

# The memory that one line number takes in a Python list.
LINE_NUMBER_BYTES = 40


class TableLocation:
    """The path, pipe or frame that the user gave as a table. `open` returns its `Source`.

    A location answers what must be known without parsing anything, such as which files a cache
    depends on. It can be opened many times, because fitting and predicting use different layouts.

    Args:
        table: A file, a folder, a glob, a URL, a pipe, or a frame of pandas, polars or Arrow.
        target: The value of --data.target. It matters here only if it names .npy files.
        scratch: The folder that receives the copy of a pipe.

    Attributes:
        table: The path as a string, or the frame as a pandas DataFrame or an Arrow table.
        path: The path as a string, or None for a frame.
        targets: The path of the .npy targets that go with .npy features, or None.
    """

    def __init__(self, table: object, target: object, scratch: Path) -> None:
        self.table = _as_text(table, "--data.path") if is_path(table) else arrow.as_frame(table)
        self.path = self.table if isinstance(self.table, str) else None
        self.targets: str | None = None
        if self.path is not None and str(target).lower().endswith(paths.NUMPY):
            given = locate(self.path).expanduser()
            is_local_file = isinstance(given, Path) and given.is_file()
            if format_suffix(given) in (*paths.ARRAYS, "") or not is_local_file:
                self.targets = _as_text(target, "--data.target")
        elif is_url(target):
            locate(str(target), "--data.target")  # This refuses a URL that has credentials.
        if all(str(each).lower().endswith(paths.SCIPY) for each in (self.path, target)):
            raise InputError(
                '--data.target must be dense. Save it with numpy.save("y.npy", y.toarray()).'
            )
        self._scratch = scratch
        self._pipe_copy: File | None = None

    def open(self, layout: Layout, with_targets: bool = True) -> Source:
        """Return the table as a `Source`. With `with_targets=False`, .npy targets are left out."""
        table = self._copy_of_pipe() if self.is_pipe else self.table
        return Source(table, layout, targets=self.targets if with_targets else None)

    @property
    def is_pipe(self) -> bool:
        """Whether the table comes from standard input or from a named pipe."""
        if self.path is None or is_url(self.path):
            return False
        return self.path in STANDARD_INPUT or Path(self.path).is_fifo()

    @property
    def absolute(self) -> str:
        """The absolute path or the URL, or "" for a frame or a pipe, which no later run finds."""
        if self.path is None or self.is_pipe:
            return ""
        return str(locate(self.path).expanduser().absolute())

    def files(self) -> list[Location]:
        """Return the paths of the `stored_files`."""
        return [file.path for file in self.stored_files()]

    def stored_files(self) -> list[File]:
        """Return every file that the table is read from. A frame has none.

        A pipe is read to its end on the first call, and its copy on disk is returned.
        """
        if self.path is None:
            return []
        if self.is_pipe:
            return [self._copy_of_pipe()]
        files = stored_files(self.path)
        if self.targets is not None:
            files += stored_files(self.targets, "--data.target")
        return files

    def fingerprint(self, fewest_bytes: float) -> str | None:
        """Return a cheap hash of the files, with which ranks check that they see the same table.

        The hash covers the sizes and three samples of each file. The last sample includes Parquet's
        footer, which describes the whole file, with the size and range of each column. A file at a
        URL is known by its version instead, which takes no request.

        Returns None if the ranks should not divide the reading: the files are not all Parquet or
        .npy, they have no more than `fewest_bytes` in all, or they cannot be read.
        """
        files = self.stored_files()
        sizes = [file.size for file in files]
        shareable = all(file.suffix in (*paths.PARQUET, paths.NUMPY) for file in files)
        if not shareable or sum(sizes) <= fewest_bytes:
            return None
        digest = xxhash.xxh3_64(repr(sizes).encode())
        try:
            for file, size in zip(files, sizes, strict=True):
                if file.is_remote:
                    digest.update(ascii((str(file), file.stamp())).encode())
                    continue
                with file.open_stored() as stream:
                    for start in (0, size // 2, max(0, size - SAMPLE_BYTES)):
                        stream.seek(start)
                        digest.update(stream.read(SAMPLE_BYTES))
        except OSError:  # Opening the table will report the problem.
            return None
        return digest.hexdigest()

    def _copy_of_pipe(self) -> File:
        """Return a temporary file with the pipe's content, because a pipe can be read only once."""
        if self._pipe_copy is not None:
            return self._pipe_copy
        assert self.path is not None
        is_stdin = self.path in STANDARD_INPUT
        if is_stdin and sys.stdin.isatty():
            raise InputError(
                f"--data.path {self.path} reads standard input, but nothing is piped in."
            )
        with ExitStack() as stack, room_in(self._scratch):
            stream = sys.stdin.buffer
            if not is_stdin:
                stream = stack.enter_context(Path(self.path).open("rb"))
            self._scratch.mkdir(parents=True, exist_ok=True)
            folder = tempfile.mkdtemp(prefix="lit-linreg-pipe-", dir=self._scratch)
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            copy = Path(folder, Path(self.path).name)
            with copy.open("wb") as file:
                shutil.copyfileobj(stream, file)
        self._pipe_copy = File(copy, alias="standard input" if is_stdin else self.path)
        return self._pipe_copy


class Source:
    """A table that can be read any number of times, whatever files or frame it is made of.

    The columns of several files are matched by name, and their rows follow one another.

    Args:
        table: The path of a file, a folder, a glob or a zip; one `File`; or a frame.
        layout: What the user has said about the files, such as their separator.
        targets: The path of the .npy targets that go with .npy features.

    Attributes:
        readers: One reader for each file, except for empty files, or a single one for a frame.
        header: The header of the first file.
        name: What messages call the table.
        typed: Whether every file declares its columns' types, as Parquet does and CSV does not.
        rows: The number of rows. If the table is not typed, it is None until `spool` has run.
        is_numpy: Whether the files are .npy or .npz, whose columns are known only by position.
        notes: What the user should know about how the files were read.
    """

    def __init__(
        self,
        table: str | File | pd.DataFrame | pa.Table,
        layout: Layout,
        targets: str | None = None,
    ) -> None:
        self.readers: list[Reader] = []
        self.notes: list[Note] = []
        self.is_numpy = False
        self._stamps: dict[Reader, dict[File, Stamp]] = {}
        self._paths = [locate(each) for each in (table, targets) if isinstance(each, str)]
        self._spool: Spool | None = None
        self._held: dict[str, HeldColumn] = {}
        if isinstance(table, str | File):
            self._open_files(table, layout, targets)
        else:
            self._add(with_list_columns(arrow.frame_reader(table), layout), stamps={})
        self.header: Header = self.readers[0].header
        self.name = self.header.file if len(self.readers) == 1 else str(table)
        self.typed = all(reader.types is not None for reader in self.readers)
        self.rows = sum(reader.rows or 0 for reader in self.readers) if self.typed else None

    def chunks(
        self, names: Sequence[str], doing: str, ranks: Ranks | None = None
    ) -> Iterator[Chunk]:
        """Make one pass over the table, and yield chunks that hold the columns `names`.

        Args:
            names: The columns to read. The chunks use these spellings as their keys.
            doing: The text of the progress bar.
            ranks: If given, the ranks take the pieces of the table in turn, and only this rank's
                pieces are yielded. A table that is not typed must have been spooled for that.
        """
        ranks = ranks or Ranks()
        turns = count()

        def is_my_turn() -> bool:
            return next(turns) % ranks.size == ranks.rank

        read = self._read_files if self._spool is None else self._spool.chunks
        held = {name: self._held[name] for name in names if name in self._held}
        chunks = read([name for name in names if name not in held], is_my_turn)
        if held:
            chunks = (with_held_columns(chunk, held) for chunk in chunks)
        if (self.rows or 0) > PREFETCH_ROWS:
            chunks = prefetch(chunks)
        own_rows = None if self.rows is None else self.rows // ranks.size
        return track(chunks, doing, rows=own_rows, size=lambda chunk: chunk.size)

    def spool(self, chunks: Iterable[Chunk], folder: Path) -> None:
        """Store `chunks` and serve all later passes from them, so that text is parsed only once.

        An earlier spool is dropped first, so a generator that makes `chunks` from this source reads
        the files themselves. This also sets `rows`.

        What does not fit in memory goes to a temporary file in `folder`.
        """
        self._spool = None
        spool = Spool(folder, memory_bytes=MEMORY_BYTES)
        rows = 0
        for chunk in chunks:
            spool.add(chunk)
            rows += chunk.size
        self._spool = spool
        self.rows = rows

    def add_alias(self, alias: str, column: str) -> None:
        """Let a column be read under a second name too, which no column of the table may have."""
        for header in (reader.header for reader in self.readers):
            if alias not in header.aliases and header.matches(alias):
                raise InputError(
                    f"{header.file} has a column '{alias}', and a function of {column} needs that "
                    "name. Rename the column."
                )
            header.aliases[alias] = column

    def hold(self, name: str, column: HeldColumn) -> None:
        """Serve the column `name` from memory in all later passes, in place of the files' cells."""
        self._held[name] = column

    def default_columns(self) -> list[str]:
        """Return the columns that can be features without the user naming them.

        A column counts if any of the files has it, so that one is not lost because the first file
        lacks it. Unnamed columns and a DataFrame's index are left out.
        """
        names = list(self.header.names)
        later = (name for reader in self.readers[1:] for name in reader.header.names)
        names += dict.fromkeys(name for name in later if not self.header.matches(name))
        return [
            name for name in names if not is_unnamed(name) and name not in self.header.on_request
        ]

    def types(self, name: str) -> set[pa.DataType]:
        """Return the Arrow types that the files give a column. CSV and Excel count as strings."""
        types = set()
        for reader in self.readers:
            if reader.types is None:
                types.add(pa.string())
            else:
                types.add(reader.types[reader.header.position(name, _IN_OTHER_FILES)])
        return types

    def vector(self, name: str) -> WideVector | None:
        """Return how a column of wide vectors is stored, or None for any other column."""
        if not any(reader.header.vectors for reader in self.readers):
            return None
        headers = [reader.header for reader in self.readers]
        found = [each.vectors.get(each.spelling(name, _IN_OTHER_FILES)) for each in headers]
        forms = [None if each is None else (each.width, each.is_sparse) for each in found]
        for header, form in zip(headers, forms, strict=True):
            if form != forms[0]:
                raise InputError(
                    f"The vectors in '{name}' must have one length, and be all dense or all "
                    f"sparse, but {header.file} differs from {self.header.file}."
                )
        return max(filter(None, found), key=lambda each: each.entries, default=None)

    def has_codes(self, name: str) -> bool:
        """Return whether any file stores numbers for a column that it shows as labels or months."""
        return bool(self._codes_are_usable(name))

    def has_usable_codes(self, name: str) -> bool:
        """Return whether a column has such numbers, and arithmetic may use them in every file."""
        return self._codes_are_usable(name) == {True}

    def _codes_are_usable(self, name: str) -> set[bool]:
        headers = [reader.header for reader in self.readers if reader.header.coded]
        entries = (header.coded.get(header.spelling(name, _IN_OTHER_FILES)) for header in headers)
        return {is_usable for is_usable in entries if is_usable is not None}

    @property
    def separator(self) -> str | None:
        """The separator that the table's text files share, or None if they have no common one."""
        separators = {reader.separator for reader in self.readers}
        return separators.pop() if len(separators) == 1 else None

    def _open_files(self, table: str | File, layout: Layout, targets: str | None) -> None:
        files = [table] if isinstance(table, File) else _files_at(table, "--data.path")
        target_files = [] if targets is None else _files_at(targets, "--data.target")
        # The stamps are taken before anything is read, so that no change can slip in between.
        stamps = {file: file.stamp() for file in [*files, *target_files]}
        if all(file.suffix in paths.ARRAYS for file in files):
            self.is_numpy = True
            for npy_reader in npy_readers(files, target_files):
                self._add(npy_reader, {file: stamps[file] for file in npy_reader.files})
            return
        if target_files:
            raise InputError(
                f"A .npy target needs features in .npy or .npz files, but {table} is not such a "
                "file. If it is a folder that also has other files, give a glob such as "
                "'folder/*.npz'."
            )

        root = common_folder(table, files) if isinstance(table, str) else table.full_path.parent
        # A model of a whole partitioned table needs the partition's column to predict one part.
        above = enclosing_partitions(_outside_zip(root, files[0])) if layout.for_model else Path()
        empty = []
        for file in files:
            try:
                with _explaining_errors(file):
                    reader = with_list_columns(open_reader(file, layout), layout)
                    folders = above / file.full_path.parent.relative_to(root)
                    reader = with_folder_columns(reader, folders)
            except EmptyFileError:
                empty.append(str(file))
                if len(empty) == len(files):
                    raise
            else:
                self._add(reader, {file: stamps[file]})
        # A file with no rows may have lost its columns' types, so it is kept only as a last resort.
        self.readers = [reader for reader in self.readers if reader.rows != 0] or self.readers
        if empty:
            message = f"These files are empty, and were skipped: {listing(empty, 3)}."
            self.notes.append(Note("empty_files", message))

    def _add(self, reader: Reader, stamps: dict[File, Stamp]) -> None:
        self.readers.append(reader)
        self._stamps[reader] = stamps
        # Only the first note of each kind is kept, or a thousand files would make a thousand notes.
        known = {note.code for note in self.notes}
        self.notes += [note for note in reader.notes if note.code not in known]

    def _read_files(self, names: Sequence[str], is_my_turn: IsMyTurn) -> Iterator[Chunk]:
        try:
            yield from self._read_each_file(names, is_my_turn)
        except Exception:
            # If a file has changed, that is the likelier cause, and is reported instead.
            self._check_urls_unchanged()
            raise
        self._check_urls_unchanged()

    def _check_urls_unchanged(self) -> None:
        """Compare the files at URLs with one new listing, which costs far less than asking each."""
        current: dict[str, Stamp] = {}
        for path in self._paths:
            if not isinstance(path, Path):
                current |= remote_stamps(path)
        for stamps in self._stamps.values():
            for file, stamp in stamps.items():
                if file.is_remote and current.get(str(file.path)) != stamp:
                    raise changed_error(file) from None

    def _read_each_file(self, names: Sequence[str], is_my_turn: IsMyTurn) -> Iterator[Chunk]:
        for reader in self.readers:
            positions = {name: reader.header.position(name, _IN_OTHER_FILES) for name in names}
            stamps = self._stamps[reader]
            _check_unchanged(stamps)
            try:
                with _explaining_errors(reader.header.file):
                    for chunk in reader.chunks(positions, is_my_turn):
                        _check_unchanged(stamps)
                        yield chunk
                        # Reading on in a memory-mapped file that has shrunk would crash Python.
                        _check_unchanged(stamps)
            except Exception:
                # If the file has changed, that is the likelier cause, and is reported instead.
                _check_unchanged(stamps)
                raise
            _check_unchanged(stamps)


def open_reader(file: File, layout: Layout) -> Reader:
    """Return the reader for a file's format, which its suffix decides. The default is CSV.

    Files of arrays are opened by `npy_readers` instead, because they come in pairs.
    """
    if file.suffix in paths.UNSUPPORTED:
        kind, advice = paths.UNSUPPORTED[file.suffix]
        raise InputError(f"{file} is {kind}, which lit-linreg does not read. {advice}.")
    if file.suffix in paths.ARRAYS:
        raise InputError(f"{file} cannot be read together with files of other formats.")
    if file.suffix in paths.PARQUET:
        return arrow.ParquetReader(file)
    if file.suffix in paths.FEATHER:
        return arrow.feather_reader(file)
    if file.suffix in paths.JSON_LINES:
        return arrow.json_lines_reader(file)
    if file.suffix in paths.READSTAT:
        return readstat.readstat_reader(file, layout)
    if file.suffix in paths.WORKBOOKS:
        return _open_grid(ExcelReader, file, layout)
    return _open_grid(CsvReader, file, layout)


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
            without_columns=_append_pickle(self._file, replace(chunk, columns={})),
            columns={
                name: _append_pickle(self._file, array) for name, array in chunk.columns.items()
            },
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


@dataclass(frozen=True)
class _Offsets:
    """Where the pickles of one chunk start in the file. Each column can be read by itself."""

    without_columns: int
    columns: dict[str, int]


def _open_grid(make_reader: Callable[[File, Layout], Reader], file: File, layout: Layout) -> Reader:
    """Open a CSV file or a sheet, where other lines may stand above the header.

    A fitted model brings the --data.skip_rows of its training file, which may not suit this file.
    If skipping those rows does not reveal the model's columns, the header is searched for instead.
    """
    if layout.for_model and layout.skip_rows is not None:
        for skip_rows in (layout.skip_rows, None):
            with suppress(InputError):
                reader = make_reader(file, replace(layout, skip_rows=skip_rows))
                if all(map(reader.header.matches, reader.header.expand(layout.expected))):
                    return reader
    return make_reader(file, layout)


def _as_text(path: Any, flag: str) -> str:
    """Return a path as it was typed, or a URL in its usual spelling once it has been checked."""
    located = locate(path, flag)
    text = os.fspath(path) if isinstance(path, os.PathLike) else str(path)
    return text if located == Path(text) else str(located)


def _outside_zip(root: PurePath, first: File) -> PurePath:
    """Return the folder that holds a table's `root` if that is a zip, and otherwise `root`."""
    is_zip = first.member is not None and root / first.member == first.full_path
    return root.parent if is_zip else root


def _files_at(path: str, flag: str) -> list[File]:
    """Return the files that `path` stands for, with each zip replaced by the tables in it."""
    files = []
    for found in stored_files(path, flag):
        with _explaining_errors(found):
            files += tables_in(found)
    return files


def _check_unchanged(stamps: dict[File, Stamp]) -> None:
    for file, stamp in stamps.items():
        if file.stamp() != stamp:
            raise changed_error(file) from None


@contextmanager
def _explaining_errors(file: File | Path | str) -> Iterator[None]:
    """Turn a failure to read `file` into an `InputError` that names the file."""
    try:
        yield
    except PermissionError:
        raise InputError(f"{file} cannot be read: permission is denied.") from None
    except pa.ArrowNotImplementedError as error:
        raise InputError(arrow.unsupported_type(str(file), error)) from None
    except _DAMAGE_ERRORS as error:
        raise InputError(f"{file} cannot be read; is it damaged or incomplete? {error}") from None


def _size_in_bytes(chunk: Chunk) -> int:
    columns: int = sum(array.get_total_buffer_size() for array in chunk.columns.values())
    line_numbers = 0 if isinstance(chunk.lines, range) else LINE_NUMBER_BYTES * chunk.size
    return columns + line_numbers


def _append_pickle(file: IO[bytes], item: Chunk | pa.Array) -> int:
    """Pickle `item` to the file, and return the offset at which it starts."""
    offset = file.tell()
    pickle.dump(item, file, protocol=5)
    return offset


def _discard(file: IO[bytes]) -> None:
    # Closing flushes, which fails on a full disk. The unwritten bytes are no longer needed.
    with suppress(OSError):
        file.close()
