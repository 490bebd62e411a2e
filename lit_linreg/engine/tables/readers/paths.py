"""Finding the files that a path stands for: one file, or those of a folder, a glob or a zip.

A file's format is known by its suffix. One that is not listed here is read as delimited text.
The same rules choose the files on a local disk and at a URL, which `remote.py` lists and reads.
"""

from __future__ import annotations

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
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, TYPE_CHECKING, Any, cast

import pyarrow as pa

from lit_linreg.engine.locations import Location, locate
from lit_linreg.engine.tables.readers import remote
from lit_linreg.engine.tables.readers.remote import Listing, RemoteFile, RemoteStream
from lit_linreg.errors import InputError, listing

if TYPE_CHECKING:
    from upath import UPath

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

# A file's size, modification time and inode, or at a URL its size and version. It is empty if the
# file cannot be found.
Stamp = tuple[int | str, ...]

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
        stored: The file on a local disk or at a URL.
        member: The name of the member to read, if `stored` is a zip.
        alias: What messages call the file instead of its path, such as "standard input".
    """

    stored: Path | RemoteFile
    member: str | None = None
    alias: str | None = None

    def __str__(self) -> str:
        if isinstance(self.stored, Path):
            return self.alias or str(self.full_path)
        return str(self.path) if self.member is None else f"{self.path}/{self.member}"

    @property
    def path(self) -> Location:
        """The local path or the URL of the file, or of the zip that holds it."""
        return self.stored if isinstance(self.stored, Path) else self.stored.path

    @property
    def is_remote(self) -> bool:
        """Whether the file is at a URL."""
        return isinstance(self.stored, RemoteFile)

    @property
    def size(self) -> int:
        """The number of bytes that are stored at `path`."""
        return self.stored.stat().st_size if isinstance(self.stored, Path) else self.stored.size

    @property
    def full_path(self) -> PurePath:
        """The path without a protocol, and with a zip as a folder: data.zip/2024/sales.csv."""
        return _without_protocol(self.path) / (self.member or "")

    @property
    def suffix(self) -> str:
        """The suffix that names the file's format, such as ".csv" for t.csv.gz."""
        return format_suffix(self.full_path)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file as a stream of decompressed bytes."""
        with ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(self.open_stored())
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

    def open_stored(self) -> IO[bytes]:
        """Open the bytes at `path` as they are stored, without unpacking them."""
        if isinstance(self.stored, Path):
            return self.stored.open("rb")
        return cast(IO[bytes], RemoteStream(self.stored))

    @property
    def is_packed(self) -> bool:
        """Whether the file is compressed as a whole, or is a member of a zip."""
        return self.member is not None or bool(self._compression)

    def seekable(self) -> Path | IO[bytes]:
        """Return the file in a form that allows random access.

        A plain file is returned as its path, or as a stream if it is at a URL. A compressed or
        zipped one is unpacked into memory.
        """
        if self.is_packed:
            return self.in_memory()
        return self.stored if isinstance(self.stored, Path) else self.open_stored()

    def in_memory(self) -> io.BytesIO:
        """Return all of the file's decompressed bytes."""
        with self.open() as stream:
            return io.BytesIO(stream.read())

    def stamp(self) -> Stamp:
        """Return a value that changes when the file is written to, replaced or deleted.

        For a file at a URL this makes no request, and gives the stamp from when the file was found.
        `remote_stamps` gives the current ones.
        """
        if isinstance(self.stored, RemoteFile):
            return (self.stored.size, self.stored.version)
        try:
            status = self.stored.stat()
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


def find_files(path: str) -> list[Location]:
    """Return the paths of the files that `stored_files` finds."""
    return [file.path for file in stored_files(path)]


def stored_files(path: str, flag: str = "--data.path") -> list[File]:
    """Return the files that a file name, a folder or a glob stands for, sorted and each once.

    In a folder or a glob, hidden files and markers such as _SUCCESS are skipped. Raises an
    `InputError` that names `flag` if nothing is found. A Delta Lake, Hudi or Iceberg table found in
    a folder or by a glob is refused too.
    """
    given = locate(path, flag).expanduser()
    files = _local_files(given, path, flag) if isinstance(given, Path) else _url_files(given, flag)
    if not files:
        raise InputError(f"There is no file {path} ({flag}).")
    if all(file.path.suffix.lower() in ARRAYS for file in files):
        # The rows of shards must be in the same order as the rows of their targets.
        files.sort(key=_natural_sort_key)
    return files


def remote_stamps(url: UPath) -> dict[str, Stamp]:
    """List a URL again, and return the current stamp of each file there, by the file's URL."""
    file = remote.file_at(url)
    files = [] if file is None else [file]
    if file is None or not file.size:
        files += _list_url(url)[1].values()
    return {str(file.path): File(file).stamp() for file in files}


def tables_in(file: File) -> list[File]:
    """Return the table files inside `file` if it is a zip, and otherwise `file` itself."""
    if file.path.suffix.lower() != ".zip":
        return [file]
    with file.open_stored() as stream, zipfile.ZipFile(stream) as archive:
        members = [info.filename for info in archive.infolist() if not info.is_dir()]
    by_path = {PurePath(name): name for name in members}
    visible = sorted(name for name in by_path if not _is_hidden(name)) or sorted(by_path)
    tables = visible if len(visible) == 1 else _tables_among(visible, f"The zip {file}")
    if not tables:
        raise InputError(f"The zip {file} holds no table files. Unpack it, and name the table.")
    return [replace(file, member=by_path[name]) for name in tables]


def common_folder(path: str, files: list[File]) -> PurePath:
    """Return the root folder of a table. Folders below it, such as year=2024, become columns.

    The root is `path` if that is a folder or a zip, and otherwise the files' deepest common folder.
    """
    given = _without_protocol(locate(path).expanduser())
    if files[0].full_path.parent.is_relative_to(given):
        return given
    return PurePath(os.path.commonpath([file.full_path.parent for file in files]))


def format_suffix(path: PurePath | Location) -> str:
    """Return the lower-case suffix that names a file's format, such as ".csv" for t.csv.gz."""
    return _uncompressed_name(PurePath(path.name)).suffix.lower()


def _without_protocol(path: Location) -> PurePath:
    return path if isinstance(path, Path) else PurePosixPath("/", path.path)


def _local_files(given: Path, path: str, flag: str) -> list[File]:
    if given.is_file():
        return [File(given)]
    files = _files_in_folder(given) if given.is_dir() else _files_matching(given)
    if not files and given.is_dir():
        raise _no_tables_error(path, flag)
    _refuse_transactional_table(files)
    # Links may lead to the same file by several names. The first name is kept.
    by_real_path: dict[Path, Path] = {}
    for file in files:
        by_real_path.setdefault(file.resolve(), file)
    return [File(file) for file in by_real_path.values()]


def _url_files(url: UPath, flag: str) -> list[File]:
    """Do the work of `_local_files` for a URL, from one listing."""
    single = remote.file_at(url)
    # An empty object may only mark a folder of the same name.
    if single is not None and (single.size or not remote.files_below(url)):
        return [File(single)]
    root, files, matches = _list_url(url)
    names: list[PurePath] = []
    for match, inside in _contents(matches, files).items():
        if match not in files:
            container = f"The folder {root.joinpath(*match.parts)}"
            tables = [] if _is_hidden(match) else _visible_tables(inside, container)
            names += [match / name for name in tables]
        elif not _is_hidden(match.parent) and not _is_bookkeeping(match):
            names.append(match)
    if files and not names and root == url:
        raise _no_tables_error(str(url), flag)
    if any(format_suffix(name) in PARQUET for name in names):
        _refuse_remote_transactional_table(root, files, names)
    return [File(files[name]) for name in dict.fromkeys(names)]


def _list_url(url: UPath) -> tuple[UPath, Listing, list[PurePath]]:
    """List the files at a URL, which may be a folder or a glob.

    A folder whose name only looks like a glob is listed as a folder.

    Returns:
        The folder that was listed, which for a glob is the deepest one without a wildcard; the
        files that were found below it; and the files and folders that the URL matches. The last
        two are relative to the first, so a URL that is a folder matches only ".".
    """
    files = remote.files_below(url)
    folder, pattern = remote.split_glob(url)
    if files or not pattern:
        return url, files, [PurePosixPath()]
    matches, files = remote.glob(folder, pattern)
    return folder, files, matches


def _contents(folders: list[PurePath], files: Listing) -> dict[PurePath, list[PurePath]]:
    """Return the files in and below each of `folders`, relative to it."""
    contents: dict[PurePath, list[PurePath]] = {folder: [] for folder in folders}
    for file in files:
        for folder in contents.keys() & file.parents:
            contents[folder].append(file.relative_to(folder))
    return contents


def _no_tables_error(folder: str, flag: str) -> InputError:
    return InputError(f"The folder {folder} holds no table files. Give {flag} a file or a glob.")


def _uncompressed_name(path: PurePath) -> PurePath:
    is_compressed = path.suffix.lower() in (*DECOMPRESSORS, ".zip", ".snappy")
    return path.with_suffix("") if is_compressed else path


def _files_in_folder(folder: Path) -> list[Path]:
    names: list[PurePath] = [
        file.relative_to(folder) for file in folder.rglob("*") if file.is_file()
    ]
    return [folder / name for name in _visible_tables(names, f"The folder {folder}")]


def _visible_tables(names: list[PurePath], container: str) -> list[PurePath]:
    return _tables_among(sorted(name for name in names if not _is_hidden(name)), container)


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


def _is_bookkeeping(file: PurePath) -> bool:
    """Return whether a glob's match is a file such as _SUCCESS or ~$t.xlsx. _t.csv is a table."""
    is_table = any(format_suffix(file) in suffixes for suffixes in FOLDER_PRIORITY)
    return file.name.startswith("~$") or (file.name.startswith("_") and not is_table)


def _refuse_transactional_table(files: list[Path]) -> None:
    parquet = [file for file in files if format_suffix(file) in PARQUET]
    for folder in {parent for file in parquet for parent in file.absolute().parents}:
        for log, kind in _TRANSACTION_LOGS.items():
            if any(folder.glob(log)):
                raise _transactional_error(folder, kind)


def _refuse_remote_transactional_table(root: UPath, files: Listing, names: list[PurePath]) -> None:
    """Look for a log in the listing of `root`, and ask the store only about the folders above."""
    folders = {parent for name in names for parent in name.parents}
    listed = {*files, *(parent for name in files for parent in name.parents)}
    for log, kind in _TRANSACTION_LOGS.items():
        owners = {name.parents[log.count("/")] for name in listed if name.match(log)}
        if inside := owners & folders:
            raise _transactional_error(root.joinpath(*min(inside).parts), kind)
        for folder in (root, *root.parents):
            if remote.holds(folder, log):
                raise _transactional_error(folder, kind)


def _transactional_error(folder: Location, kind: str) -> InputError:
    return InputError(
        f"{folder} is {kind} table, whose files may hold rows that were deleted. "
        "Export its current rows to plain Parquet with the program that wrote it."
    )


def _natural_sort_key(file: File) -> list[str]:
    """Return a key that sorts the numbers in a path by value, so that x2 comes before x10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(file))]
