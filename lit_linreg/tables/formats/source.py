"""A table, whatever it is made of: one file, a folder, a glob, a zip or a frame."""

import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path, PurePath

import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from lit_linreg.errors import InputError, Note, listing
from lit_linreg.linalg.ahead import read_ahead
from lit_linreg.linalg.rows import Ranks
from lit_linreg.report.progress import track
from lit_linreg.tables.formats import frames, suffixes
from lit_linreg.tables.formats.delimited import delimited_part
from lit_linreg.tables.formats.files import File, common_folder, find_files, unpacked
from lit_linreg.tables.formats.npy import numpy_parts
from lit_linreg.tables.formats.parquet import parquet_part
from lit_linreg.tables.formats.part import Chunk, EmptyFileError, Layout, Part
from lit_linreg.tables.formats.spool import Spool
from lit_linreg.tables.formats.spreading import with_folder_columns, with_lists_spread
from lit_linreg.tables.formats.workbook import workbook_part
from lit_linreg.tables.names import Header, unnamed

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
            self._add(with_lists_spread(frames.frame_part(table)), stamps={})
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
            chunks = read_ahead(chunks)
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
        if all(file.suffix == suffixes.NUMPY for file in files):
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
    if file.suffix in suffixes.NOT_READ:
        kind, advice = suffixes.NOT_READ[file.suffix]
        raise InputError(f"{file} is {kind}, which lit-linreg does not read. {advice}.")
    if file.suffix == suffixes.NUMPY:
        raise InputError(f"{file} cannot be read together with files of other formats.")
    if file.suffix in suffixes.PARQUET:
        part = parquet_part(file)
    elif file.suffix in suffixes.WORKBOOKS:
        part = _grid_part(workbook_part, file, layout)
    elif file.suffix in suffixes.FEATHER:
        part = frames.feather_part(file)
    elif file.suffix in suffixes.JSON_LINES:
        part = frames.json_lines_part(file)
    elif file.suffix in suffixes.READSTAT:
        part = frames.readstat_part(file, layout)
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
