"""An opened table: its files, the reader of each, and passes over their rows."""

import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.threads import prefetch
from lit_linreg.engine.progress import track
from lit_linreg.engine.tables.readers import arrow, formats
from lit_linreg.engine.tables.readers.chunk import Chunk
from lit_linreg.engine.tables.readers.csv import CsvReader
from lit_linreg.engine.tables.readers.excel import ExcelReader
from lit_linreg.engine.tables.readers.header import Header, is_unnamed
from lit_linreg.engine.tables.readers.npy import npy_readers
from lit_linreg.engine.tables.readers.parquet import ParquetReader
from lit_linreg.engine.tables.readers.paths import File, Stamp, common_folder, find_files, tables_in
from lit_linreg.engine.tables.readers.reader import EmptyFileError, IsMyTurn, Layout, Reader
from lit_linreg.engine.tables.readers.spool import Spool
from lit_linreg.engine.tables.readers.virtual_columns import with_folder_columns, with_list_columns
from lit_linreg.errors import InputError, Note, listing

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


class Source:
    """A table that can be read any number of times, whatever files or frame it is made of.

    The columns of several files are matched by name, and their rows follow one another.

    Args:
        table: The path of a file, a folder, a glob or a zip; one `File`; or a frame.
        layout: What the user has said about the files, such as their separator.
        targets: The path of the .npy targets that go with .npy features.

    Attributes:
        readers: One reader for each file, or a single one for a frame.
        header: The header of the first file.
        name: What messages call the table.
        typed: Whether every file declares its columns' types, as Parquet does and CSV does not.
        rows: The number of rows. If the table is not typed, it is None until `spool` has run.
        is_numpy: Whether the files are .npy arrays, whose columns are known only by position.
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
        self._spool: Spool | None = None
        if isinstance(table, str | File):
            self._open_files(table, layout, targets)
        else:
            self._add(with_list_columns(arrow.frame_reader(table)), stamps={})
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
        chunks = read(names, is_my_turn)
        if (self.rows or 0) > PREFETCH_ROWS:
            chunks = prefetch(chunks)
        own_rows = None if self.rows is None else self.rows // ranks.size
        return track(chunks, doing, rows=own_rows, size=lambda chunk: chunk.size)

    def spool(self, chunks: Iterable[Chunk], folder: Path) -> None:
        """Store `chunks` and serve all later passes from them, so that text is parsed only once.

        An earlier spool is dropped first, so a generator that makes `chunks` from this source reads
        the files themselves. What does not fit in memory goes to a temporary file in `folder`.
        """
        self._spool = None
        spool = Spool(folder, memory_bytes=MEMORY_BYTES)
        rows = 0
        for chunk in chunks:
            spool.add(chunk)
            rows += chunk.size
        self._spool = spool
        self.rows = rows

    def default_columns(self) -> list[str]:
        """Return the columns that can be features without the user naming them.

        These are the columns of all the files, so that one is not lost because only a later file
        has it. Unnamed columns and a DataFrame's index are left out.
        """
        names = list(self.header.names)
        later = (name for reader in self.readers[1:] for name in reader.header.names)
        names += dict.fromkeys(name for name in later if not self.header.matches(name))
        return [
            name for name in names if not is_unnamed(name) and name not in self.header.on_request
        ]

    def types(self, name: str) -> set[pa.DataType]:
        """Return the Arrow types that the files give a column. Untyped files count as strings."""
        types = set()
        for reader in self.readers:
            if reader.types is None:
                types.add(pa.string())
            else:
                types.add(reader.types[reader.header.position(name, _IN_OTHER_FILES)])
        return types

    def _open_files(self, table: str | File, layout: Layout, targets: str | None) -> None:
        files = [table] if isinstance(table, File) else _files_at(table, "--data.path")
        target_files = [] if targets is None else _files_at(targets, "--data.target")
        # The stamps are taken before anything is read, so that no change can slip in between.
        stamps = {file: file.stamp() for file in [*files, *target_files]}
        if all(file.suffix == formats.NUMPY for file in files):
            self.is_numpy = True
            for npy_reader in npy_readers(files, target_files):
                self._add(npy_reader, {file: stamps[file] for file in npy_reader.files})
            return
        if target_files:
            raise InputError(f"A .npy target goes with .npy features, which {table} is not.")

        root = common_folder(table, files) if isinstance(table, str) else table.full_path.parent
        empty = []
        for file in files:
            try:
                with _explaining_errors(file):
                    reader = with_list_columns(open_reader(file, layout))
                    reader = with_folder_columns(reader, file.full_path.parent.relative_to(root))
            except EmptyFileError:
                empty.append(str(file))
                if len(empty) == len(files):
                    raise
            else:
                self._add(reader, {file: stamps[file]})
        # A file with no rows may have lost its columns' types, so it is kept only as a last resort.
        self.readers = [reader for reader in self.readers if reader.rows != 0] or self.readers
        if empty:
            self.notes.append(Note("empty_files", f"Passed over as empty: {listing(empty, 3)}."))

    def _add(self, reader: Reader, stamps: dict[File, Stamp]) -> None:
        self.readers.append(reader)
        self._stamps[reader] = stamps
        # Only the first note of each kind is kept, or a thousand files would make a thousand notes.
        known = {note.code for note in self.notes}
        self.notes += [note for note in reader.notes if note.code not in known]

    def _read_files(self, names: Sequence[str], is_my_turn: IsMyTurn) -> Iterator[Chunk]:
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

    Files of .npy arrays are opened by `npy_readers` instead, because they come in pairs.
    """
    if file.suffix in formats.UNSUPPORTED:
        kind, advice = formats.UNSUPPORTED[file.suffix]
        raise InputError(f"{file} is {kind}, which lit-linreg does not read. {advice}.")
    if file.suffix == formats.NUMPY:
        raise InputError(f"{file} cannot be read together with files of other formats.")
    if file.suffix in formats.PARQUET:
        return ParquetReader(file)
    if file.suffix in formats.FEATHER:
        return arrow.feather_reader(file)
    if file.suffix in formats.JSON_LINES:
        return arrow.json_lines_reader(file)
    if file.suffix in formats.READSTAT:
        return arrow.readstat_reader(file, layout)
    if file.suffix in formats.WORKBOOKS:
        return _open_grid(ExcelReader, file, layout)
    return _open_grid(CsvReader, file, layout)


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


def _files_at(path: str, flag: str) -> list[File]:
    """Return the files that `path` stands for, with each zip replaced by the tables in it."""
    files = []
    for found in find_files(path, flag):
        with _explaining_errors(found):
            files += tables_in(found)
    return files


def _check_unchanged(stamps: dict[File, Stamp]) -> None:
    for file, stamp in stamps.items():
        if file.stamp() != stamp:
            raise InputError(
                f"{file} changed while it was being read. Run again once nothing writes to it."
            ) from None


@contextmanager
def _explaining_errors(file: File | Path | str) -> Iterator[None]:
    """Turn a failure to read `file` into an `InputError` that names the file."""
    try:
        yield
    except PermissionError:
        raise InputError(f"{file} cannot be read: permission is denied.") from None
    except _DAMAGE_ERRORS as error:
        raise InputError(f"{file} cannot be read; is it damaged or cut short? {error}") from None
