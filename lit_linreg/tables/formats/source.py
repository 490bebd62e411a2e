"""A table, whatever it is made of: one file, a folder, a glob or a DataFrame."""

import glob
import lzma
import os
import pickle
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from lit_linreg.errors import InputError, listing
from lit_linreg.linalg.rows import Ranks
from lit_linreg.report.progress import track
from lit_linreg.tables.formats.columnar import frame_part, numpy_part, parquet_part
from lit_linreg.tables.formats.delimited import delimited_part
from lit_linreg.tables.formats.part import Chunk, Layout, Part
from lit_linreg.tables.formats.workbook import workbook_part
from lit_linreg.tables.names import Header, unnamed

PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
SPOOL_BYTES = 2**26
_DAMAGE = (OSError, EOFError, pa.ArrowException, CalamineError, zipfile.BadZipFile)
_DAMAGE_IN_STREAM = (zlib.error, lzma.LZMAError)


def find_files(path: str) -> list[Path]:
    """In sorted order, without the hidden and bookkeeping files of a folder."""
    given = Path(path).expanduser()
    if given.is_file():
        return [given]
    if not given.is_dir():
        matches = glob.glob(str(given), recursive=True)  # noqa: PTH207  the pattern may be absolute
        if not matches:
            raise InputError(f"There is no file {path} (--data.path).")
        return [file for match in sorted(matches) for file in find_files(match)]
    files = [
        file
        for file in sorted(given.rglob("*"))
        if {*PARQUET, *WORKBOOKS, ".csv", ".tsv"} & {suffix.lower() for suffix in file.suffixes}
        and not any(part.startswith((".", "_", "~$")) for part in file.relative_to(given).parts)
        and file.is_file()
    ]
    kinds = sorted({file.suffix.lower() for file in files})
    if len(kinds) != 1:
        found = f"files of several kinds ({listing(kinds)})" if kinds else "no table files"
        raise InputError(f"The folder {path} holds {found}. Give --data.path a file or a glob.")
    return files


@contextmanager
def _reading(file: object) -> Iterator[None]:
    try:
        yield
    except _DAMAGE + _DAMAGE_IN_STREAM as error:
        raise InputError(f"{file} cannot be read; is it damaged or cut short? {error}") from None


def _open(file: Path, root: Path, layout: Layout, targets: Path | None) -> Part:
    suffix = file.suffix.lower()
    with _reading(file):
        if suffix == ".npy":
            return numpy_part(file, targets)
        if suffix in PARQUET:
            return parquet_part(file, root)
        return (workbook_part if suffix in WORKBOOKS else delimited_part)(file, layout)


class Source:
    """The parts of a table, whose columns match by name. It can be read any number of times."""

    def __init__(self, table: str | pd.DataFrame, layout: Layout, targets: Path | None) -> None:
        """`targets` is the second file of a pair of .npy files."""
        self._spool: IO[bytes] | None = None
        if isinstance(table, pd.DataFrame):
            self.parts = [frame_part(table)]
        else:
            files = find_files(table)
            if targets is not None and len(files) > 1:
                raise InputError("A .npy target goes with a single .npy file of features.")
            given = Path(table).expanduser()
            root = given if given.is_dir() else Path(os.path.commonpath([f.parent for f in files]))
            self.parts = [_open(file, root, layout, targets) for file in files]
        self.header: Header = self.parts[0].header
        self.name = self.header.file if len(self.parts) == 1 else str(table)
        self.typed = all(part.types is not None for part in self.parts)
        self.rows = sum(part.rows or 0 for part in self.parts) if self.typed else None

    def every_name(self) -> list[str]:
        """The named columns of all the parts, so that none is lost for being in a later one."""
        names = list(self.header.names)
        for part in self.parts[1:]:
            names += [n for n in part.header.names if not self.header.matches(n) and n not in names]
        return [name for name in names if not unnamed(name)]

    def types(self, name: str) -> set[pa.DataType]:
        return {
            pa.string() if part.types is None else part.types[part.header.place(name, _NEEDED)]
            for part in self.parts
        }

    def spool(self, names: Sequence[str], folder: Path) -> None:
        """Parse text once, and keep the cells for later passes in a file that has no name."""
        if self.typed:
            return
        spool = tempfile.SpooledTemporaryFile(dir=str(folder))  # noqa: SIM115  closed with us
        weakref.finalize(self, spool.close)
        for chunk in self.chunks(names, "Reading"):
            if spool.tell() > SPOOL_BYTES:
                folder.mkdir(parents=True, exist_ok=True)
                spool.rollover()
            pickle.dump(chunk, spool)
        pickle.dump(None, spool)
        self._spool = spool

    def chunks(
        self, names: Sequence[str], doing: str, ranks: Ranks | None = None
    ) -> Iterator[Chunk]:
        """One pass over these columns: all of their rows, or the share of one of `ranks`."""
        share = ranks or Ranks()
        rows = None if self.rows is None else self.rows // share.size
        return track(self._chunks(names, share), doing, rows, lambda chunk: chunk.size)

    def _chunks(self, names: Sequence[str], ranks: Ranks) -> Iterator[Chunk]:
        turns = count()

        def mine() -> bool:
            return next(turns) % ranks.size == ranks.rank

        if self._spool is not None:
            place = 0
            while self._spool.seek(place) >= 0 and (chunk := pickle.load(self._spool)):
                place = self._spool.tell()
                if mine():
                    yield replace(chunk, columns={name: chunk.columns[name] for name in names})
            return
        for part in self.parts:
            places = {name: part.header.place(name, _NEEDED) for name in names}
            with _reading(part.header.file):
                yield from part.read(places, mine)


_NEEDED = "which other files of the table have"
