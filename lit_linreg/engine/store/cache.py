"""Keeps the store of a table that is too large for memory on disk, for this run and later ones.

Each store is a folder with one `.npy` file for each array, and a manifest named `about.json`. The
manifest is written last and deleted first, so a folder without it is not a store.

A process holds a lease, which is a locked file in the folder, for as long as it maps a store. No
other process deletes a leased store, because on NFS that would kill the process that reads it.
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
from dataclasses import dataclass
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
from lit_linreg.engine.files import room_in
from lit_linreg.engine.linalg.threads import map_ahead
from lit_linreg.engine.locations import is_url, locate
from lit_linreg.engine.store.storage import Allocate, NamedArrays
from lit_linreg.engine.tables.readers.paths import File, Stamp

PREFIX = "lit-linreg-rows-"  # Only folders whose names start like this are ever deleted.
MANIFEST = "about.json"
MAX_TABLES = 3
MAX_IDLE_SECONDS = 14 * 86_400
CHECKSUM_BLOCK_BYTES = 2**25

# This starts the names of our own leases, to tell them from those of other processes.
_PROCESS_ID = uuid.uuid4().hex


@dataclass(frozen=True)
class CacheEntry:
    """A store that was found in the cache: its memory-mapped arrays, and the metadata saved too."""

    arrays: NamedArrays
    metadata: dict[str, Any]


class Cache:
    """Finds or builds the cached store of one table.

    A store is reused only if the files' sizes and times, the options and the package's version
    are all unchanged. For a file at a URL, its ETag takes the place of the time.

    Args:
        root: The cache folder on a local disk, which all tables share.
        path: The table's path as the user gave it. A new store replaces the others of this path.
        files: Every file that the table is read from.
        options: Whatever else decides the content of the store. Its `repr` is hashed.
    """

    def __init__(self, root: Path, path: str, files: list[File], options: object) -> None:
        self.root = root
        resolved = os.fsencode(str(locate(path).resolve()))
        self._prefix = f"{PREFIX}{xxhash.xxh3_64_hexdigest(resolved)}"
        self._files = [str(file.path.resolve()) for file in files]
        stamps = [_lasting_stamp(file) for file in files]
        description = ascii((__version__, self._files, stamps, options))
        self._key = xxhash.xxh3_128_hexdigest(description.encode())
        self.input_bytes = sum(file.size for file in files)
        self._lock = FileLock(root / f"{PREFIX}lock")
        self._damaged: set[Path] = set()

    def load(self) -> CacheEntry | None:
        """Return the table's store, or None if the cache has none that is current and undamaged.

        Every byte of the store is read, to verify its checksum. It stays leased while it is mapped.
        """
        for folder in sorted(set(self.root.glob(f"{self._prefix}*")) - self._damaged):
            with suppress(OSError, ValueError, EOFError, KeyError, TypeError):
                if _read_manifest(folder)["key"] != self._key:
                    continue
                entry = self._open(folder)
                if entry is not None:
                    return entry
        return None

    def build(
        self, fill: Callable[[Allocate], NamedArrays], metadata: dict[str, Any]
    ) -> NamedArrays:
        """Write the table's store, unless another process just has, and return its arrays.

        To make room, this first deletes outdated stores, including those of other tables.

        Args:
            fill: Makes the arrays with the function that it is given, fills them and returns them.
            metadata: Plain values to save as JSON, which `load` returns with the arrays.
        """
        with self.locked(), room_in(self.root):
            entry = self.load()
            if entry is not None:
                return entry.arrays
            self._evict()
            # Each build has a new folder, because Windows cannot replace a file that is mapped.
            folder = self.root / f"{self._prefix}-{uuid.uuid4().hex[:8]}"
            folder.mkdir()
            try:
                arrays = fill(partial(_allocate_on_disk, folder))
                for array in arrays.values():
                    assert isinstance(array, np.memmap)
                    array.flush()
                _keep_lease_while_mapped(_take_lease(folder), arrays)
                manifest = {
                    "key": self._key,
                    "files": self._files,
                    "arrays": list(arrays),
                    "table": metadata,
                    "checksum": _checksum(arrays, metadata),
                }
                (folder / MANIFEST).write_text(json.dumps(manifest))
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        return arrays

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the cache folder's lock, so that one process builds a store while others wait."""
        with room_in(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def _open(self, folder: Path) -> CacheEntry | None:
        """Lease and map the store in `folder`. If it is damaged, warn and return None."""
        lease = _take_lease(folder)
        try:
            # Read the manifest again, in case the store was being deleted as we took the lease.
            manifest = _read_manifest(folder)
            names = manifest["arrays"]
            arrays = {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in names}
            is_intact = _checksum(arrays, manifest["table"]) == manifest["checksum"]
        except (OSError, ValueError, EOFError, KeyError, SyntaxError, TokenError):
            is_intact = False
        if not is_intact:
            _end_lease(lease)
            self._damaged.add(folder)
            logging.getLogger(__name__).warning("The cache %s is damaged, and is not used.", folder)
            return None
        _keep_lease_while_mapped(lease, arrays)
        os.utime(folder)  # `_evict` takes this as the time of the last use.
        return CacheEntry(arrays=arrays, metadata=manifest["table"])

    def _evict(self) -> None:
        """Make room for a new store by deleting others, unless another process leases them.

        This deletes the table's own earlier stores, half-written stores, those whose input files
        are gone, those long unused, and the least recently used ones beyond `MAX_TABLES`.
        """
        folders = [folder for folder in self.root.glob(f"{PREFIX}*") if folder.is_dir()]
        last_used = {folder: folder.stat().st_mtime for folder in folders}
        kept = 1  # The store that is about to be built counts too.
        for folder in sorted(folders, key=last_used.__getitem__, reverse=True):
            is_replaced = folder.name.startswith(self._prefix)
            is_recent = time.time() - last_used[folder] < MAX_IDLE_SECONDS
            if _has_input_files(folder) and is_recent and not is_replaced and kept < MAX_TABLES:
                kept += 1
            else:
                _delete_unless_leased(folder)


def _lasting_stamp(file: File) -> Stamp:
    """Return a stamp that a later run gets too, on any machine, unless the file has changed."""
    if isinstance(file.stored, Path):
        status = file.stored.stat()
        return (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    # Without a version, nothing shows that the file is unchanged, so no other run may match.
    return (file.stored.size, file.stored.version or uuid.uuid4().hex)


def _read_manifest(folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
    return manifest


def _has_input_files(folder: Path) -> bool:
    """Return whether `folder` has a readable manifest, and its local input files still exist."""
    try:
        return all(is_url(file) or Path(file).exists() for file in _read_manifest(folder)["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _checksum(arrays: NamedArrays, metadata: dict[str, Any]) -> str:
    """Return a checksum of the metadata and of every byte of the arrays, computed on all cores.

    Hashing also reads the files into the page cache, which makes the next pass quicker.
    """
    layout = [(name, array.shape, array.strides, array.dtype.str) for name, array in arrays.items()]
    digest = xxhash.xxh3_64(json.dumps([layout, metadata]).encode())
    contents = [np.asarray(array).reshape(-1).view(np.uint8) for array in arrays.values()]
    blocks = (
        content[start : start + CHECKSUM_BLOCK_BYTES].data
        for content in contents
        for start in range(0, len(content), CHECKSUM_BLOCK_BYTES)
    )
    for _, block_digest in map_ahead(xxhash.xxh3_64_digest, blocks, cores=pa.cpu_count()):
        digest.update(block_digest)
    return digest.hexdigest()


def _allocate_on_disk(
    folder: Path, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> NDArray[Any]:
    """Return an empty array that is mapped from a new file, and reserve the file's space.

    Without that, a disk that filled up later would kill the process with no message.
    """
    path = folder / f"{name}.npy"
    size = math.prod(shape) * dtype.itemsize
    if size > shutil.disk_usage(folder).free:
        raise OSError(errno.ENOSPC, f"it needs {size / 1e9:.2g} GB more")
    array = np.lib.format.open_memmap(path, "w+", dtype, shape)
    if hasattr(os, "posix_fallocate"):
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return array


def _delete_unless_leased(folder: Path) -> None:
    if _is_leased_by_another(folder):
        return
    # A process that takes a lease after the manifest is gone finds no store. One that took a lease
    # just before is caught by the second check.
    with suppress(OSError):
        (folder / MANIFEST).unlink()
    if not _is_leased_by_another(folder):
        shutil.rmtree(folder, ignore_errors=True)


def _take_lease(folder: Path) -> BaseFileLock:
    """Mark a store as in use. The operating system releases the lock if this process dies."""
    lease = FileLock(folder / f"{_PROCESS_ID}-{uuid.uuid4().hex}.lease", thread_local=False)
    lease.acquire()
    return lease


def _keep_lease_while_mapped(lease: BaseFileLock, arrays: NamedArrays) -> None:
    """End the lease when the store's row numbers, which every store has, are garbage-collected."""
    weakref.finalize(arrays["row"], _end_lease, lease)


def _end_lease(lease: BaseFileLock) -> None:
    with suppress(OSError):
        lease.release()
        Path(lease.lock_file).unlink()


def _is_leased_by_another(folder: Path) -> bool:
    """Return whether another process uses the store in `folder`.

    Our own leases do not count, because a file stays readable for the process that deletes it.
    """
    for path in folder.glob("*.lease"):
        if not path.name.startswith(_PROCESS_ID):
            try:
                with FileLock(path, blocking=False):
                    pass
            except (Timeout, OSError):
                return True
    return False
