"""Where a Table's rows come from: files, a frame, or a pipe."""

import os
import shutil
import sys
import tempfile
import weakref
from contextlib import ExitStack
from pathlib import Path

import xxhash

from lit_linreg.engine.store.cache import room_in
from lit_linreg.engine.tables.readers import paths
from lit_linreg.engine.tables.readers.arrow import as_frame
from lit_linreg.engine.tables.readers.chunk import Layout
from lit_linreg.engine.tables.readers.paths import File, find_files, format_suffix
from lit_linreg.engine.tables.readers.source import Source
from lit_linreg.errors import InputError

STANDARD_INPUT = ("-", "/dev/stdin")
SAMPLE_BYTES = 2**16


class Origin:
    def __init__(self, table: object, target: object, scratch: Path) -> None:
        """If `target` names .npy files, they are part of the input."""
        self.table = os.fspath(table) if isinstance(table, str | os.PathLike) else as_frame(table)
        self.path = self.table if isinstance(self.table, str) else None
        self.targets: str | None = None
        if self.path is not None and str(target).lower().endswith(paths.NUMPY):
            given = Path(self.path).expanduser()
            if format_suffix(given) in (paths.NUMPY, "") or not given.is_file():
                self.targets = str(target)
        self._scratch = scratch
        self._copy: File | None = None  # of a pipe, which can be read only once

    @property
    def is_pipe(self) -> bool:
        if self.path is None:
            return False
        return self.path in STANDARD_INPUT or Path(self.path).is_fifo()

    @property
    def absolute(self) -> str:
        """Empty unless the rows can be found there again."""
        if self.path is None or self.is_pipe:
            return ""
        return str(Path(self.path).expanduser().absolute())

    def files(self) -> list[Path]:
        if self.path is None:
            return []
        if self.is_pipe:
            return [self._copied().path]
        files = find_files(self.path)
        if self.targets is not None:
            files += find_files(self.targets, "--data.target")
        return files

    def open(self, layout: Layout, with_targets: bool = True) -> Source:
        table = self._copied() if self.is_pipe else self.table
        return Source(table, layout, self.targets if with_targets else None)

    def fingerprint(self, fewest_bytes: float) -> str | None:
        """Of large files that ranks can read in shares, to tell cheaply that all have the same.

        The end of a Parquet file describes all of it, with each column's size and range.
        """
        files = self.files()
        sizes = [file.stat().st_size for file in files]
        shareable = all(format_suffix(f) in (*paths.PARQUET, paths.NUMPY) for f in files)
        if not shareable or sum(sizes) <= fewest_bytes:
            return None
        digest = xxhash.xxh3_64(repr(sizes).encode())
        try:
            for file, size in zip(files, sizes, strict=True):
                with file.open("rb") as stream:
                    for start in (0, size // 2, max(0, size - SAMPLE_BYTES)):
                        stream.seek(start)
                        digest.update(stream.read(SAMPLE_BYTES))
        except OSError:  # reading the table will say what is wrong
            return None
        return digest.hexdigest()

    def _copied(self) -> File:
        if self._copy is not None:
            return self._copy
        assert self.path is not None
        is_standard = self.path in STANDARD_INPUT
        if is_standard and sys.stdin.isatty():
            raise InputError(
                f"--data.path {self.path} reads standard input, but nothing is piped in."
            )
        with ExitStack() as stack, room_in(self._scratch):
            stream = sys.stdin.buffer
            if not is_standard:
                stream = stack.enter_context(Path(self.path).open("rb"))
            self._scratch.mkdir(parents=True, exist_ok=True)
            folder = tempfile.mkdtemp(prefix="lit-linreg-pipe-", dir=self._scratch)
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            copy = Path(folder, Path(self.path).name)
            with copy.open("wb") as file:
                shutil.copyfileobj(stream, file)
        self._copy = File(copy, alias="standard input" if is_standard else self.path)
        return self._copy
