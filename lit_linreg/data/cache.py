"""The store on disk, for tables too large for memory."""

import errno
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock
from numpy.typing import NDArray

from lit_linreg import __version__
from lit_linreg.data.store import Allocate
from lit_linreg.errors import InputError
from lit_linreg.tables.encoding import Packed

PREFIX = "lit-linreg-rows-"  # only folders named so are ever deleted
MOST_TABLES = 3
MOST_IDLE_SECONDS = 14 * 86_400


@contextmanager
def room_in(folder: Path) -> Iterator[None]:
    """Explains a failure to write to the cache folder."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cause = "The disk is full" if full else "Cannot write"
        raise InputError(
            f"{cause} at {folder}, where a large table is cached ({error.strerror}). "
            "Free some space, or choose another folder with --data.cache_dir."
        ) from None


class Cache:
    """One folder for each input. `about.json` is written last, and vouches for the rest."""

    def __init__(self, root: Path, path: str, files: list[Path], options: object) -> None:
        self.root = root
        self.folder = (
            root / f"{PREFIX}{xxhash.xxh3_64_hexdigest(os.fsencode(Path(path).resolve()))}"
        )
        self._files = [str(file.resolve()) for file in files]
        stats = [file.stat() for file in files]
        marks = [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats]
        self._key = xxhash.xxh3_128_hexdigest(
            ascii((__version__, self._files, marks, options)).encode()
        )
        self.input_bytes = sum(each.st_size for each in stats)
        self._lock = FileLock(root / f"{PREFIX}lock")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One process builds while the others wait, and then find its work."""
        with room_in(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def load(self) -> tuple[Packed, dict[str, Any]] | None:
        """The store and what was saved about it, if they are whole and of this very input."""
        try:
            about = json.loads((self.folder / "about.json").read_bytes())
            if about["key"] != self._key:
                return None
            store = {k: np.load(self.folder / f"{k}.npy", mmap_mode="r") for k in about["arrays"]}
            os.utime(self.folder)
        except (OSError, ValueError, EOFError, KeyError):
            return None
        return store, about["table"]

    def build(self, fill: Callable[[Allocate], Packed], table: dict[str, Any]) -> Packed:
        with self.locked(), room_in(self.root):
            if (built := self.load()) is not None:
                return built[0]
            self._evict()
            self.folder.mkdir()
            try:
                store = fill(self._allocate)
                for array in store.values():
                    assert isinstance(array, np.memmap)
                    array.flush()
                about = {"key": self._key, "files": self._files, "arrays": list(store)}
                (self.folder / "about.json").write_text(json.dumps(about | {"table": table}))
            except BaseException:
                shutil.rmtree(self.folder, ignore_errors=True)
                raise
        return store

    def _allocate(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        path = self.folder / f"{name}.npy"
        array = np.lib.format.open_memmap(path, "w+", dtype, shape)
        # Claim the space now: a full disk under a mapped file kills the process without a word.
        if array.nbytes > shutil.disk_usage(self.folder).free:
            raise OSError(errno.ENOSPC, f"it needs {array.nbytes / 1e9:.2g} GB more")
        if hasattr(os, "posix_fallocate"):
            with path.open("r+b") as file:
                os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
        return array

    def _evict(self) -> None:
        """Delete this input's old store, and those half written, orphaned or long unused."""
        folders = [folder for folder in self.root.glob(f"{PREFIX}*") if folder.is_dir()]
        kept = 1
        for folder in sorted(folders, key=lambda each: -each.stat().st_mtime):
            try:
                files = json.loads((folder / "about.json").read_bytes())["files"]
                useful = folder != self.folder and all(Path(file).exists() for file in files)
            except (OSError, ValueError, KeyError):
                useful = False
            fresh = time.time() - folder.stat().st_mtime < MOST_IDLE_SECONDS
            if useful and fresh and kept < MOST_TABLES:
                kept += 1
            else:
                shutil.rmtree(folder, ignore_errors=True)
