"""Listing the files at a URL, and reading them in ranges of bytes.

A request to an object store takes far longer than a call to a local disk. So a listing brings the
size and the version of every file with it, and nothing here asks about the files one by one.

Whatever goes wrong in the store is raised as a `RemoteReadError` that names the URL.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePath, PurePosixPath
from typing import TYPE_CHECKING, Any

from lit_linreg.engine.locations import store_errors
from lit_linreg.errors import InputError

if TYPE_CHECKING:
    from upath import UPath

# A stream fetches at least this much at once. The amount doubles while it is read in order.
MIN_READ_AHEAD = 2**18
MAX_READ_AHEAD = 2**23

# What the file systems call a file's hash or its time of writing, with the more reliable first.
_VERSION_FIELDS = (
    *("ETag", "etag", "blob_id", "sha"),
    *("LastModified", "Last-Modified", "last_modified", "mtime", "modify", "created"),
)
_WILDCARD = re.compile(r"[*?[]")

# The files in a folder and below it, by their paths relative to the folder.
Listing = dict[PurePath, "RemoteFile"]


class RemoteReadError(InputError):
    """The store did not deliver a file or a listing, so nothing is known of what a file holds."""


@dataclass(frozen=True)
class RemoteFile:
    """A file at a URL, as the store described it when it was found.

    Attributes:
        path: The URL.
        size: The number of bytes.
        version: The ETag, or else the time of writing. It is "" if the store tells neither.
    """

    path: UPath
    size: int
    version: str

    def read(self, start: int, stop: int) -> bytes:
        """Return the bytes from `start` up to `stop`, which take one request."""
        if start >= stop:
            return b""
        with _reading(self.path):
            content: bytes = self.path.fs.cat_file(self.path.path, start=start, end=stop)
        if len(content) == stop - start:
            return content
        if len(content) == self.size:  # A simple web server ignores the range.
            return content[start:stop]
        raise changed_error(self.path)


class RemoteStream(io.RawIOBase):
    """A binary stream of a `RemoteFile`. It holds only the range that it fetched last."""

    def __init__(self, file: RemoteFile) -> None:
        self._file = file
        self._position = 0
        self._block = b""
        self._block_start = 0
        self._read_ahead = MIN_READ_AHEAD

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}
        if origins[whence] + offset < 0:
            raise OSError("The position is before the start of the file.")
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        """Return the next `size` bytes, which are fewer only at the end of the file."""
        remaining = max(0, self._file.size - self._position)
        wanted = remaining if size is None or size < 0 else min(size, remaining)
        content = self._read_from_block(wanted)
        if len(content) < wanted:
            self._fetch(wanted - len(content))
            content += self._read_from_block(wanted - len(content))
        return content

    def _read_from_block(self, most: int) -> bytes:
        offset = self._position - self._block_start
        content = self._block[offset : offset + most] if offset >= 0 else b""
        self._position += len(content)
        return content

    def _fetch(self, fewest: int) -> None:
        """Replace the block by one that holds the next `fewest` bytes, and usually more."""
        is_in_order = self._block and self._position == self._block_start + len(self._block)
        doubled = min(2 * self._read_ahead, MAX_READ_AHEAD)
        self._read_ahead = doubled if is_in_order else MIN_READ_AHEAD
        # Parquet and zip are read backwards from their ends, so a small file is fetched whole.
        start = 0 if self._file.size <= MIN_READ_AHEAD else self._position
        stop = min(self._file.size, self._position + max(fewest, self._read_ahead))
        self._block = self._file.read(start, stop)
        self._block_start = start


def file_at(path: UPath) -> RemoteFile | None:
    """Return the file at `path`, or None if there is a folder or nothing."""
    path.fs.invalidate_cache()
    with _reading(path), suppress(FileNotFoundError):
        details = path.fs.info(path.path)
        return _described(path, details) if details["type"] == "file" else None
    return None


def files_below(folder: UPath) -> Listing:
    """Return every file in `folder` and in its subfolders. A missing folder has none."""
    # The cloud stores list by prefix. The others walk, and by default skip folders that fail.
    options = {} if folder.fs.async_impl else {"on_error": "raise"}
    with _reading(folder):
        try:
            entries = folder.fs.find(folder.path, detail=True, **options).values()
        except FileNotFoundError:
            if _has_entries(folder):
                raise
            return {}
    return _files_among(_by_relative_name(folder, list(entries)), folder)


def split_glob(pattern: UPath) -> tuple[UPath, Sequence[str]]:
    """Return the deepest folder of a glob that has no wildcard, and the parts that follow it."""
    folder = pattern
    parts: list[str] = []
    while _WILDCARD.search(folder.path) and folder.name:
        parts.insert(0, folder.name)
        folder = folder.parent
    return folder, parts


def glob(folder: UPath, pattern: Sequence[str]) -> tuple[list[PurePath], Listing]:
    """Return the files and folders in `folder` that match a glob, and a listing that covers them.

    The matches are relative to `folder`. They are those of Python's `glob`, sorted as text.
    fsspec's own glob is not used, because it passes over a folder that it fails to list.
    """
    files = _listing_for(folder, pattern)
    names = {*files, *(parent for name in files for parent in name.parents)}
    matches = [name for name in names if _matches(name.parts, pattern)]
    return sorted(matches, key=lambda name: "/".join(name.parts)), files


def holds(folder: UPath, pattern: str) -> bool:
    """Return whether `folder` has a subfolder of this name, or a match of a glob such as a/*.json.

    The answer is False if access is denied, as it often is above the folder of a user's data.
    """
    name, _, inner = pattern.partition("/")
    subfolder = folder / name
    with _reading(folder), suppress(FileNotFoundError, PermissionError):
        if folder.fs.info(subfolder.path)["type"] != "directory":
            return False
        entries = folder.fs.ls(subfolder.path, detail=False) if inner else []
        return not inner or any(PurePosixPath(entry).match(inner) for entry in entries)
    return False


def changed_error(file: object) -> InputError:
    """Return the error about a file, local or not, that was written to during the reading."""
    return InputError(
        f"{file} changed while it was being read. Run again once nothing writes to it."
    )


def _listing_for(folder: UPath, pattern: Sequence[str]) -> Listing:
    """List what a glob may match. For one such as *.csv, the subfolders need not be listed."""
    if len(pattern) > 1:
        return files_below(folder)
    with _reading(folder):
        try:
            entries = _by_relative_name(folder, folder.fs.ls(folder.path, detail=True))
        except FileNotFoundError:
            return {}
    subfolders = [name for name, details in entries.items() if details["type"] == "directory"]
    if any(_matches(name.parts, pattern) for name in subfolders):
        return files_below(folder)
    return _files_among(entries, folder)


def _has_entries(folder: UPath) -> bool:
    with suppress(FileNotFoundError):
        return bool(folder.fs.ls(folder.path, detail=False))
    return False


def _by_relative_name(
    folder: UPath, entries: list[dict[str, Any]]
) -> dict[PurePath, dict[str, Any]]:
    root = PurePosixPath("/", folder.path)
    named = {PurePosixPath("/", details["name"]): details for details in entries}
    return {name.relative_to(root): named[name] for name in named if root in name.parents}


def _files_among(entries: dict[PurePath, dict[str, Any]], folder: UPath) -> Listing:
    # Some programs mark a folder with an empty object, whose name may end in a slash.
    folders = {parent for name in entries for parent in name.parents}
    return {
        name: _described(folder.with_segments(details["name"]), details)
        for name, details in entries.items()
        if details["type"] == "file"
        and (details["size"] != 0 or not (details["name"].endswith("/") or name in folders))
    }


def _described(path: UPath, details: dict[str, Any]) -> RemoteFile:
    if details["size"] is None:
        raise InputError(
            f"{path} cannot be read in parts, because its size is unknown. Download it."
        )
    versions = (str(details[field]) for field in _VERSION_FIELDS if details.get(field))
    return RemoteFile(path=path, size=int(details["size"]), version=next(versions, ""))


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Return whether a path matches a glob. As in a shell, no wildcard matches a leading dot."""
    if not pattern:
        return not parts
    if pattern[0] == "**" and _matches(parts, pattern[1:]):
        return True
    if not parts or (parts[0].startswith(".") and not pattern[0].startswith(".")):
        return False
    rest = pattern if pattern[0] == "**" else pattern[1:]
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], rest)


@contextmanager
def _reading(path: UPath) -> Iterator[None]:
    # An OSError would be taken for a damaged file by the libraries that read the stream.
    try:
        with store_errors(path):
            yield
    except OSError as error:
        raise RemoteReadError(str(error)) from None
