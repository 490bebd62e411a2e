"""The store on disk, for tables too large for memory.

Marking a cached store as in use. On NFS, deleting a mapped file kills whoever reads it.
"""

import errno
import json
import logging
import math
import os
import shutil
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from filelock import BaseFileLock, FileLock, Timeout
from numpy.typing import NDArray

from lit_linreg import __version__
from lit_linreg.engine.files import NO_ROOM
from lit_linreg.engine.linalg.threads import map_ahead
from lit_linreg.engine.store.shuffle import Allocate
from lit_linreg.engine.tables.encode import EncodedRows
from lit_linreg.errors import InputError

_PROCESS = uuid.uuid4().hex


def take_lease(folder: Path) -> BaseFileLock:
    """A lock that the system lifts if the process dies. Give it to `hold_while`, or `end_lease`."""
    lease = FileLock(folder / f"{_PROCESS}-{uuid.uuid4().hex}.lease", thread_local=False)
    lease.acquire()
    return lease


def hold_while(lease: BaseFileLock, user: object) -> None:
    weakref.finalize(user, end_lease, lease)


def end_lease(lease: BaseFileLock) -> None:
    with suppress(OSError):
        lease.release()
        Path(lease.lock_file).unlink()


def is_leased(folder: Path) -> bool:
    """By another process. A file stays readable for the process that deletes it."""
    for path in folder.glob("*.lease"):
        if not path.name.startswith(_PROCESS):
            try:
                with FileLock(path, blocking=False):
                    pass
            except (Timeout, OSError):
                return True
    return False


PREFIX = "lit-linreg-rows-"  # only folders named so are ever deleted
MAX_TABLES = 3
MAX_IDLE_SECONDS = 14 * 86_400
PIECE_BYTES = 2**25


@contextmanager
def room_in(folder: Path) -> Iterator[None]:
    """Explains a failure to write to the cache folder."""
    try:
        yield
    except OSError as error:
        cause = "The disk is full" if error.errno in NO_ROOM else "Cannot write"
        raise InputError(
            f"{cause} at {folder}, where a large table is cached ({error.strerror}). "
            "Free some space, or choose another folder with --data.cache_dir."
        ) from None


class Cache:
    """A folder for each store. `about.json` is written last, and vouches for the rest.

    Each build has a new folder, since Windows cannot replace a file that is still mapped.
    """

    def __init__(self, root: Path, path: str, files: list[Path], options: object) -> None:
        self.root = root
        self._prefix = f"{PREFIX}{xxhash.xxh3_64_hexdigest(os.fsencode(Path(path).resolve()))}"
        self._files = [str(file.resolve()) for file in files]
        stats = [file.stat() for file in files]
        marks = [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats]
        self._key = xxhash.xxh3_128_hexdigest(
            ascii((__version__, self._files, marks, options)).encode()
        )
        self.input_bytes = sum(each.st_size for each in stats)
        self._lock = FileLock(root / f"{PREFIX}lock")
        self._damaged: set[Path] = set()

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

    def load(self) -> tuple[EncodedRows, dict[str, Any]] | None:
        """The store and what was saved about it, if they are whole and of this very input."""
        for folder in sorted(set(self.root.glob(f"{self._prefix}*")) - self._damaged):
            with suppress(OSError, ValueError, EOFError, KeyError, TypeError):
                if _about(folder)["key"] == self._key and (found := self._open(folder)):
                    return found
        return None

    def build(self, fill: Callable[[Allocate], EncodedRows], table: dict[str, Any]) -> EncodedRows:
        with self.locked(), room_in(self.root):
            if (built := self.load()) is not None:
                return built[0]
            self._evict()
            folder = self.root / f"{self._prefix}-{uuid.uuid4().hex[:8]}"
            folder.mkdir()
            try:
                store = fill(partial(_allocate, folder))
                for array in store.values():
                    assert isinstance(array, np.memmap)
                    array.flush()
                hold_while(take_lease(folder), store["row"])
                about = {
                    "key": self._key,
                    "files": self._files,
                    "arrays": list(store),
                    "table": table,
                    "checksum": _checksum(store, table),
                }
                (folder / "about.json").write_text(json.dumps(about))
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        return store

    def _open(self, folder: Path) -> tuple[EncodedRows, dict[str, Any]] | None:
        lease = take_lease(folder)
        try:
            about = _about(folder)  # again: whoever deletes a store starts with this file
            store = {key: np.load(folder / f"{key}.npy", mmap_mode="r") for key in about["arrays"]}
            whole = _checksum(store, about["table"]) == about["checksum"]
        except (OSError, ValueError, EOFError, KeyError, SyntaxError, TokenError):
            whole = False
        if not whole:
            end_lease(lease)
            self._damaged.add(folder)
            logging.getLogger(__name__).warning("The cache %s is damaged, and is not used.", folder)
            return None
        hold_while(lease, store["row"])
        os.utime(folder)
        return store, about["table"]

    def _evict(self) -> None:
        """Delete this input's old stores, and those half written, orphaned or long unused."""
        folders = [folder for folder in self.root.glob(f"{PREFIX}*") if folder.is_dir()]
        used_at = {folder: folder.stat().st_mtime for folder in folders}
        kept = 1
        for folder in sorted(folders, key=lambda each: -used_at[each]):
            try:
                has_input = all(Path(file).exists() for file in _about(folder)["files"])
            except (OSError, ValueError, KeyError, TypeError):
                has_input = False
            is_ours = folder.name.startswith(self._prefix)
            is_fresh = time.time() - used_at[folder] < MAX_IDLE_SECONDS
            if has_input and is_fresh and not is_ours and kept < MAX_TABLES:
                kept += 1
            else:
                _delete_unless_leased(folder)


def _about(folder: Path) -> dict[str, Any]:
    about: dict[str, Any] = json.loads((folder / "about.json").read_bytes())
    return about


def _checksum(store: EncodedRows, table: dict[str, Any]) -> str:
    """Of every byte, on all cores. It also brings the pages in, which the next pass is spared."""
    shapes = [(key, array.shape, array.strides, array.dtype.str) for key, array in store.items()]
    digest = xxhash.xxh3_64(json.dumps([shapes, table]).encode())
    flat = [np.asarray(array).reshape(-1).view(np.uint8) for array in store.values()]
    pieces = (
        each[start : start + PIECE_BYTES].data
        for each in flat
        for start in range(0, len(each), PIECE_BYTES)
    )
    for _, piece in map_ahead(xxhash.xxh3_64_digest, pieces, cores=pa.cpu_count()):
        digest.update(piece)
    return digest.hexdigest()


def _allocate(
    folder: Path, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> NDArray[Any]:
    path = folder / f"{name}.npy"
    # Claim the space now: a full disk under a mapped file kills the process without a word.
    if (size := math.prod(shape) * dtype.itemsize) > shutil.disk_usage(folder).free:
        raise OSError(errno.ENOSPC, f"it needs {size / 1e9:.2g} GB more")
    array = np.lib.format.open_memmap(path, "w+", dtype, shape)
    if hasattr(os, "posix_fallocate"):
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return array


def _delete_unless_leased(folder: Path) -> None:
    if is_leased(folder):
        return
    with suppress(OSError):
        (folder / "about.json").unlink()  # so that a lease taken from now on finds no store
    if not is_leased(folder):
        shutil.rmtree(folder, ignore_errors=True)
