"""Finding the files that a path stands for: one file, or those of a folder, a glob or a zip.

A file's format is known by its suffix. One that is not listed here is read as delimited text.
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
NUMPY = ".npy"
SCIPY = ".npz"
ARRAYS = (NUMPY, SCIPY)
# The formats of Stata, SPSS and SAS, each with the function of pyreadstat that reads it.
READSTAT = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}

# A folder's table is made of the files of the first of these groups that the folder has. Files of
# the later groups, such as a README.txt, often lie beside a table without being part of it.
FOLDER_PRIORITY = (
    (".csv", ".tsv", *PARQUET, *WORKBOOKS),
    (*FEATHER, *READSTAT, NUMPY, ".jsonl", ".ndjson"),
    (".json",),
    (".txt", ".dat", ".data"),
    (SCIPY,),
)

# For each suffix of compression, the function that wraps a binary stream to decompress it.
DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".lzma": lzma.open,
    ".zst": partial(pa.CompressedInputStream, compression="zstd"),
    ".zstd": partial(pa.CompressedInputStream, compression="zstd"),
}

_TO_NPY = 'Save the features and the target each with numpy.save("x.npy", {})'
_TO_PARQUET = 'Convert it with pandas.{}.to_parquet("table.parquet")'
_UNSUPPORTED_GROUPS = {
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
# For each suffix that is recognised but not read: what its format is called, and how to convert it.
UNSUPPORTED = {suffix: advice for group, advice in _UNSUPPORTED_GROUPS.items() for suffix in group}

# A file's size, modification time and inode. It is empty if the file cannot be found.
Stamp = tuple[int, ...]

# The names of hidden files, of Spark's markers such as _SUCCESS, and of Excel's lock files.
_HIDDEN_PREFIXES = (".", "_", "~$")
# These table formats keep deleted rows in old Parquet files. Only the log says which files count.
_TRANSACTION_LOGS = {
    "_delta_log": "a Delta Lake",
    ".hoodie": "a Hudi",
    "metadata/*.metadata.json": "an Iceberg",
}


@dataclass(frozen=True)
class File:
    """A file to read, which may be compressed or may be a member of a zip.

    Attributes:
        path: The file on disk.
        member: The name of the member to read, if `path` is a zip.
        alias: What messages call the file instead of its path, such as "standard input".
    """

    path: Path
    member: str | None = None
    alias: str | None = None

    def __str__(self) -> str:
        return self.alias or str(self.full_path)

    @property
    def full_path(self) -> PurePath:
        """The path, with a zip treated as a folder: data.zip/2024/sales.csv."""
        return self.path / (self.member or "")

    @property
    def suffix(self) -> str:
        """The suffix that names the file's format, such as ".csv" for t.csv.gz."""
        return format_suffix(self.full_path)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file as a stream of decompressed bytes."""
        with ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(self.path.open("rb"))
            if self.member is not None:
                archive = stack.enter_context(zipfile.ZipFile(stream))
                try:
                    stream = stack.enter_context(archive.open(self.member))
                except RuntimeError as error:
                    # The member has a password, or a compression method that Python lacks.
                    raise InputError(f"{self} cannot be read: {error}. Unpack the zip.") from None
            if self._compression:
                stream = stack.enter_context(DECOMPRESSORS[self._compression](stream))
            yield stream

    def seekable(self) -> Path | io.BytesIO:
        """Return the file in a form that allows random access.

        A plain file is returned as its path. A compressed or zipped one is unpacked into memory.
        """
        if self.member is None and not self._compression:
            return self.path
        with self.open() as stream:
            return io.BytesIO(stream.read())

    def stamp(self) -> Stamp:
        """Return a value that changes when the file is written to, replaced or deleted."""
        try:
            status = self.path.stat()
        except OSError:
            return ()
        return (status.st_size, status.st_mtime_ns, status.st_ino)

    @property
    def _compression(self) -> str:
        """The suffix of the compression around the whole file, or "" if there is none."""
        if self.suffix in PARQUET:
            # In t.parquet.gzip, only the pages inside are compressed, and Arrow handles those.
            return ""
        last = self.full_path.suffix.lower()
        return last if last in DECOMPRESSORS else ""


def find_files(path: str, flag: str = "--data.path") -> list[Path]:
    """Return the files that a file name, a folder or a glob stands for, sorted and each once.

    In a folder or a glob, hidden files and markers such as _SUCCESS are skipped. Raises an
    `InputError` that names `flag` if nothing is found. A Delta Lake, Hudi or Iceberg table found in
    a folder or by a glob is refused too.
    """
    given = Path(path).expanduser()
    if given.is_file():
        return [given]
    files = _files_in_folder(given) if given.is_dir() else _files_matching(given)
    if not files and given.is_dir():
        raise InputError(f"The folder {path} holds no table files. Give {flag} a file or a glob.")
    if not files:
        raise InputError(f"There is no file {path} ({flag}).")
    _refuse_transactional_table(files)
    # Links may lead to the same file by several names. The first name is kept.
    by_real_path: dict[Path, Path] = {}
    for file in files:
        by_real_path.setdefault(file.resolve(), file)
    files = list(by_real_path.values())
    if all(file.suffix.lower() in ARRAYS for file in files):
        # The rows of shards must be in the same order as the rows of their targets.
        files.sort(key=_natural_sort_key)
    return files


def tables_in(path: Path) -> list[File]:
    """Return the table files inside `path` if it is a zip, and otherwise `path` itself."""
    if path.suffix.lower() != ".zip":
        return [File(path)]
    with zipfile.ZipFile(path) as archive:
        members = [info.filename for info in archive.infolist() if not info.is_dir()]
    by_path = {PurePath(name): name for name in members}
    visible = sorted(name for name in by_path if not _is_hidden(name)) or sorted(by_path)
    tables = visible if len(visible) == 1 else _tables_among(visible, f"The zip {path}")
    if not tables:
        raise InputError(f"The zip {path} holds no table files. Unpack it, and name the table.")
    return [File(path, member=by_path[name]) for name in tables]


def common_folder(path: str, files: list[File]) -> PurePath:
    """Return the root folder of a table. Folders below it, such as year=2024, become columns.

    The root is `path` if that is a folder or a zip, and otherwise the files' deepest common folder.
    """
    given = Path(path).expanduser()
    if given.is_dir() or (given.is_file() and files[0].member is not None):
        return given
    return PurePath(os.path.commonpath([file.full_path.parent for file in files]))


def format_suffix(path: PurePath) -> str:
    """Return the lower-case suffix that names a file's format, such as ".csv" for t.csv.gz."""
    return _uncompressed_name(path).suffix.lower()


def _uncompressed_name(path: PurePath) -> PurePath:
    is_compressed = path.suffix.lower() in (*DECOMPRESSORS, ".zip", ".snappy")
    return path.with_suffix("") if is_compressed else path


def _files_in_folder(folder: Path) -> list[Path]:
    names = [file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.is_file()]
    visible: list[PurePath] = [name for name in names if not _is_hidden(name)]
    return [folder / name for name in _tables_among(visible, f"The folder {folder}")]


def _files_matching(pattern: Path) -> list[Path]:
    # Folders that the user typed out never count as hidden, so only the rest of a match is tested.
    # The "x" completes the name that the first wildcard cuts short, so that `parent` drops it.
    before_wildcards = re.split(r"[*?[]", str(pattern))[0]
    typed_depth = len(PurePath(before_wildcards + "x").parent.parts)
    files = []
    for match in map(Path, sorted(glob.glob(str(pattern), recursive=True))):  # noqa: PTH207
        matched = PurePath(*match.parts[typed_depth:])
        if match.is_dir():
            files += [] if _is_hidden(matched) else _files_in_folder(match)
        elif not _is_hidden(matched.parent) and not _is_bookkeeping(match):
            files.append(match)
    return files


def _tables_among(names: list[PurePath], container: str) -> list[PurePath]:
    """Return the files that make up the table of a folder or a zip, by `FOLDER_PRIORITY`.

    The files may differ in their compression. If their formats differ, or one seems to be a copy of
    another, this raises an `InputError` that calls the folder or zip `container`.
    """
    for suffixes in FOLDER_PRIORITY:
        tables = [name for name in names if format_suffix(name) in suffixes]
        kinds = sorted({format_suffix(name) for name in tables})
        if len(kinds) > 1:
            raise InputError(
                f"{container} holds files of several kinds ({listing(kinds)}). "
                "Give --data.path a file or a glob."
            )
        if tables:
            _refuse_compressed_copies(tables, container)
            return tables
    return []


def _refuse_compressed_copies(tables: list[PurePath], container: str) -> None:
    """Refuse t.csv beside t.csv.gz, because reading both would probably count each row twice."""
    seen: dict[PurePath, PurePath] = {}
    for name in tables:
        earlier = seen.setdefault(_uncompressed_name(name), name)
        if earlier != name:
            raise InputError(
                f"{container} holds both {earlier} and {name}, which may have the same rows. "
                "Give --data.path a file or a glob."
            )


def _is_hidden(relative: PurePath) -> bool:
    return any(part.startswith(_HIDDEN_PREFIXES) for part in relative.parts)


def _is_bookkeeping(file: Path) -> bool:
    """Return whether a glob's match is a file such as _SUCCESS or ~$t.xlsx. _t.csv is a table."""
    is_table = any(format_suffix(file) in suffixes for suffixes in FOLDER_PRIORITY)
    return file.name.startswith("~$") or (file.name.startswith("_") and not is_table)


def _refuse_transactional_table(files: list[Path]) -> None:
    parquet = [file for file in files if format_suffix(file) in PARQUET]
    for folder in {parent for file in parquet for parent in file.absolute().parents}:
        for log, kind in _TRANSACTION_LOGS.items():
            if any(folder.glob(log)):
                raise InputError(
                    f"{folder} is {kind} table, whose files may hold rows that were deleted. "
                    "Export its current rows to plain Parquet with the program that wrote it."
                )


def _natural_sort_key(file: Path) -> list[str]:
    """Return a key that sorts the numbers in a path by value, so that x2 comes before x10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(file))]
