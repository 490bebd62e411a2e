"""Which files a path stands for: itself, or those of a folder, a glob or a zip.

A file's format goes by its suffix. One that is not listed here is taken for delimited text.
"""

import bz2
import glob
import gzip
import io
import lzma
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

import pyarrow as pa

from lit_linreg.errors import InputError, listing

PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
FEATHER = (".feather", ".arrow", ".ipc")
JSON_LINES = (".jsonl", ".ndjson", ".json")
READSTAT = {  # Stata, SPSS and SAS, with the function of pyreadstat that reads each
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
NUMPY = ".npy"

# Of these groups, the first that a folder has is its table. The later ones often lie beside one.
IN_A_FOLDER = (
    (".csv", ".tsv", *PARQUET, *WORKBOOKS),
    (*FEATHER, *READSTAT, NUMPY, ".jsonl", ".ndjson"),
    (".json",),
    (".txt", ".dat", ".data"),
)

_TO_NPY = 'Save the features and the target each with numpy.save("x.npy", {})'
_TO_PARQUET = 'Convert it with pandas.{}.to_parquet("table.parquet")'
_NOT_READ = {
    (".npz",): ("a NumPy archive", _TO_NPY.format("numpy.load(path)[name]")),
    (".pt", ".pth"): ("a PyTorch file", _TO_NPY.format("tensor.float().numpy()")),
    (".safetensors",): ("a safetensors file", _TO_NPY.format("load_file(path)[name]")),
    (".mat",): ("a MATLAB file", _TO_NPY.format("scipy.io.loadmat(path)[name]")),
    (".h5", ".hdf5", ".hdf"): ("an HDF5 file", _TO_PARQUET.format("read_hdf(path)")),
    (".pkl", ".pickle"): ("a pickle", _TO_PARQUET.format("read_pickle(path)")),
    (".orc",): ("an ORC file", _TO_PARQUET.format("read_orc(path)")),
    (".xml",): ("an XML file", _TO_PARQUET.format("read_xml(path)")),
    (".html", ".htm"): ("a web page", _TO_PARQUET.format("read_html(path)[0]")),
    (".avro",): ("an Avro file", "Convert it with polars.read_avro(path).write_parquet(...)"),
    (".rds", ".rda", ".rdata"): ("an R file", 'In R, save it with write.csv(table, "table.csv")'),
    (".sqlite", ".sqlite3", ".db", ".duckdb", ".mdb", ".accdb"): (
        "a database",
        "Export the table as CSV or Parquet",
    ),
    (".numbers", ".pdf", ".docx"): ("a document", "Export the table as CSV or Excel"),
    (".tar", ".tgz", ".7z", ".rar"): ("an archive", "Unpack it, and name the folder"),
}
# What each format is called, and how to convert it.
NOT_READ = {suffix: advice for group, advice in _NOT_READ.items() for suffix in group}


_DECOMPRESS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".lzma": lzma.open,
    ".zst": partial(pa.CompressedInputStream, compression="zstd"),
    ".zstd": partial(pa.CompressedInputStream, compression="zstd"),
}
_BOOKKEEPING = (".", "_", "~$")
# Such a table keeps deleted rows in old files. Only its log says which files count.
_TABLE_LOGS = {
    "_delta_log": "a Delta Lake",
    ".hoodie": "a Hudi",
    "metadata/*.metadata.json": "an Iceberg",
}


@dataclass(frozen=True)
class File:
    path: Path
    member: str | None = None  # its name inside the zip at `path`
    alias: str | None = None  # what messages call it, if not by its path

    def __str__(self) -> str:
        return self.alias or str(self.location)

    @property
    def location(self) -> PurePath:
        """As if a zip were a folder."""
        return self.path / (self.member or "")

    @property
    def suffix(self) -> str:
        return format_suffix(self.location)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Its bytes, decompressed."""
        with ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(self.path.open("rb"))
            if self.member is not None:
                archive = stack.enter_context(zipfile.ZipFile(stream))
                try:
                    stream = stack.enter_context(archive.open(self.member))
                except RuntimeError as error:  # a password, or a method that Python lacks
                    raise InputError(f"{self} cannot be read: {error}. Unpack the zip.") from None
            if self._compression:
                stream = stack.enter_context(_DECOMPRESS[self._compression](stream))
            yield stream

    def seekable(self) -> Path | io.BytesIO:
        """For a reader that jumps about. A file that must be unpacked is held in memory."""
        if self.member is None and not self._compression:
            return self.path
        with self.open() as stream:
            return io.BytesIO(stream.read())

    def stamp(self) -> tuple[int, ...]:
        """What changes when the file is written to, replaced or deleted."""
        try:
            status = self.path.stat()
        except OSError:
            return ()
        return (status.st_size, status.st_mtime_ns, status.st_ino)

    @property
    def _compression(self) -> str:
        last = self.location.suffix.lower()
        if self.suffix in PARQUET:  # in t.parquet.gzip, it is the pages that are packed
            return ""
        return last if last in _DECOMPRESS else ""


def format_suffix(path: PurePath) -> str:
    """The suffix that names the format: .csv for t.csv.gz."""
    if path.suffix.lower() in (*_DECOMPRESS, ".zip", ".snappy"):
        path = path.with_suffix("")
    return path.suffix.lower()


def find_files(path: str, flag: str = "--data.path") -> list[Path]:
    """Each file once, in sorted order, without hidden and bookkeeping files."""
    given = Path(path).expanduser()
    if given.is_file():
        return [given]
    files = _in_folder(given) if given.is_dir() else _matching(given)
    if not files and given.is_dir():
        raise InputError(f"The folder {path} holds no table files. Give {flag} a file or a glob.")
    if not files:
        raise InputError(f"There is no file {path} ({flag}).")
    _refuse_logged_table(files)
    first_names: dict[Path, Path] = {}
    for file in files:
        first_names.setdefault(file.resolve(), file)
    files = list(first_names.values())
    if all(file.suffix.lower() == NUMPY for file in files):
        files.sort(key=_by_number)  # the rows of shards must line up with those of their targets
    return files


def unpacked(path: Path) -> list[File]:
    """The file itself, or the tables in it if it is a zip."""
    if path.suffix.lower() != ".zip":
        return [File(path)]
    with zipfile.ZipFile(path) as archive:
        members = [each.filename for each in archive.infolist() if not each.is_dir()]
    by_path = {PurePath(name): name for name in members}
    visible = sorted(name for name in by_path if not _is_hidden(name)) or sorted(by_path)
    tables = visible if len(visible) == 1 else _tables_among(visible, f"The zip {path}")
    if not tables:
        raise InputError(f"The zip {path} holds no table files. Unpack it, and name the table.")
    return [File(path, by_path[name]) for name in tables]


def common_folder(path: str, files: list[File]) -> PurePath:
    """Folders between this one and a file, such as year=2024, are columns."""
    given = Path(path).expanduser()
    if given.is_dir() or (given.is_file() and files[0].member is not None):
        return given
    return PurePath(os.path.commonpath([file.location.parent for file in files]))


def _is_hidden(relative: PurePath) -> bool:
    return any(part.startswith(_BOOKKEEPING) for part in relative.parts)


def _in_folder(folder: Path) -> list[Path]:
    names = [file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.is_file()]
    visible: list[PurePath] = [name for name in names if not _is_hidden(name)]
    return [folder / name for name in _tables_among(visible, f"The folder {folder}")]


def _tables_among(names: list[PurePath], holder: str) -> list[PurePath]:
    for wanted in IN_A_FOLDER:
        tables = [name for name in names if format_suffix(name) in wanted]
        kinds = sorted({name.suffix.lower() for name in tables})
        if len(kinds) > 1:
            raise InputError(
                f"{holder} holds files of several kinds ({listing(kinds)}). "
                "Give --data.path a file or a glob."
            )
        if tables:
            return tables
    return []


def _matching(pattern: Path) -> list[Path]:
    typed = len(PurePath(re.split(r"[*?[]", str(pattern))[0] + "x").parent.parts)
    files = []
    for match in map(Path, sorted(glob.glob(str(pattern), recursive=True))):  # noqa: PTH207
        matched = PurePath(*match.parts[typed:])  # by wildcards: what was typed is never hidden
        if match.is_dir():
            files += [] if _is_hidden(matched) else _in_folder(match)
        elif not _is_hidden(matched.parent) and not _is_bookkeeping(match):
            files.append(match)
    return files


def _is_bookkeeping(file: Path) -> bool:
    """Spark's _SUCCESS or Excel's ~$t.xlsx, but not a table that a glob finds as _t.csv."""
    is_table = any(format_suffix(file) in each for each in IN_A_FOLDER)
    return file.name.startswith("~$") or (file.name.startswith("_") and not is_table)


def _refuse_logged_table(files: list[Path]) -> None:
    parquet = [file for file in files if format_suffix(file) in PARQUET]
    for folder in {parent for file in parquet for parent in file.absolute().parents}:
        for log, kind in _TABLE_LOGS.items():
            if any(folder.glob(log)):
                raise InputError(
                    f"{folder} is {kind} table, whose files may hold rows that were deleted. "
                    "Export its current rows to plain Parquet with the program that wrote it."
                )


def _by_number(file: Path) -> list[str]:
    """x2 comes before x10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(file))]
