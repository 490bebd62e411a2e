"""Where a table is, before it is opened: a path, a pipe, or a DataFrame in memory."""

import os
import shutil
import sys
import tempfile
import weakref
from contextlib import ExitStack
from pathlib import Path

import xxhash

from lit_linreg.engine.files import room_in
from lit_linreg.engine.tables.readers import formats
from lit_linreg.engine.tables.readers.arrow import as_frame
from lit_linreg.engine.tables.readers.formats import format_suffix
from lit_linreg.engine.tables.readers.paths import File, find_files
from lit_linreg.engine.tables.readers.reader import Layout
from lit_linreg.engine.tables.readers.source import Source
from lit_linreg.errors import InputError

STANDARD_INPUT = ("-", "/dev/stdin")
# A fingerprint hashes this many bytes from the start, the middle and the end of each file.
SAMPLE_BYTES = 2**16


class TableLocation:
    """The path, pipe or frame that the user gave as a table. `open` returns its `Source`.

    A location answers what must be known without parsing anything, such as which files a cache
    depends on. It can be opened many times, because fitting and predicting use different layouts.

    Args:
        table: A file, a folder, a glob, a pipe, or a frame of pandas, polars or Arrow.
        target: The value of --data.target. It matters here only if it names .npy files.
        scratch: The folder that receives the copy of a pipe.

    Attributes:
        table: The path as a string, or the frame as a pandas DataFrame or an Arrow table.
        path: The path as a string, or None for a frame.
        targets: The path of the .npy targets that go with .npy features, or None.
    """

    def __init__(self, table: object, target: object, scratch: Path) -> None:
        self.table = os.fspath(table) if isinstance(table, str | os.PathLike) else as_frame(table)
        self.path = self.table if isinstance(self.table, str) else None
        self.targets: str | None = None
        if self.path is not None and str(target).lower().endswith(formats.NUMPY):
            given = Path(self.path).expanduser()
            if format_suffix(given) in (formats.NUMPY, "") or not given.is_file():
                self.targets = str(target)
        self._scratch = scratch
        self._pipe_copy: File | None = None

    def open(self, layout: Layout, with_targets: bool = True) -> Source:
        """Return the table as a `Source`. With `with_targets=False`, .npy targets are left out."""
        table = self._copy_of_pipe() if self.is_pipe else self.table
        return Source(table, layout, targets=self.targets if with_targets else None)

    @property
    def is_pipe(self) -> bool:
        """Whether the table comes from standard input or from a named pipe."""
        if self.path is None:
            return False
        return self.path in STANDARD_INPUT or Path(self.path).is_fifo()

    @property
    def absolute(self) -> str:
        """The absolute path, or "" for a frame or a pipe, which a later run cannot find again."""
        if self.path is None or self.is_pipe:
            return ""
        return str(Path(self.path).expanduser().absolute())

    def files(self) -> list[Path]:
        """Return every file that the table is read from. For a pipe, that is its copy on disk."""
        if self.path is None:
            return []
        if self.is_pipe:
            return [self._copy_of_pipe().path]
        files = find_files(self.path)
        if self.targets is not None:
            files += find_files(self.targets, "--data.target")
        return files

    def fingerprint(self, fewest_bytes: float) -> str | None:
        """Return a cheap hash of the files, with which ranks check that they see the same table.

        The hash covers the sizes and three samples of each file. The last sample includes Parquet's
        footer, which describes the whole file, with the size and range of each column.

        Returns None if the ranks should not divide the reading: the files are not all Parquet or
        .npy, they have no more than `fewest_bytes` in all, or they cannot be read.
        """
        files = self.files()
        sizes = [file.stat().st_size for file in files]
        shareable = all(format_suffix(file) in (*formats.PARQUET, formats.NUMPY) for file in files)
        if not shareable or sum(sizes) <= fewest_bytes:
            return None
        digest = xxhash.xxh3_64(repr(sizes).encode())
        try:
            for file, size in zip(files, sizes, strict=True):
                with file.open("rb") as stream:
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
