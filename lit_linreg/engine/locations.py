"""Turning what the user typed, a local path or a URL, into a path object.

`locate` returns a `pathlib.Path` for a local path, and a `UPath` for a URL of fsspec, such as
s3://bucket/key. Both have the same methods, and `str` of either can be stored and located again.
fsspec and universal-pathlib are imported only when there is a URL.

Credentials come from the environment. A URL that holds some is refused, so no path object has any,
and every path is safe to print and to store.
"""

from __future__ import annotations

import os
import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from lit_linreg.errors import InputError

if TYPE_CHECKING:
    from upath import UPath

# A local path, or a URL. `isinstance(path, Path)` tells them apart.
Location: TypeAlias = "Path | UPath"

# A protocol has two letters or more, so the drive in C://data is not one. fsspec chains them by ::.
_PROTOCOL = r"[A-Za-z][A-Za-z0-9+_-]+"
_URL = re.compile(rf"(?:{_PROTOCOL}::)*(?P<protocol>{_PROTOCOL})://")
_ONE_SLASH = re.compile(rf"(?P<protocol>{_PROTOCOL}):[/\\](?![/\\])")
_LOCAL_URL = re.compile(r"(?:file|local):(?://(?:localhost(?=/))?|(?=/))", re.IGNORECASE)
# A user's name alone is no secret, as in sftp://me@host, except over HTTP, where it may be a token.
# A password may have slashes, as AWS's keys do, but host:8080/a@b has a port and no password.
_PASSWORD = re.compile(r"(?<=://)[^/\s:@]*:(?!\d+/)\S*@|(?:(?<=http://)|(?<=https://))[^/\s]*@")
# In any other place, a question mark is a wildcard of a glob.
_QUERY = re.compile(r"(?P<url>://[^\s?]*)\?[\w.%-]+=[^\s'\"]*")
# This finds a part that is one or two dots, or an empty part just after the bucket.
_INDIRECT_KEY = re.compile(r"/\.\.?(?:/|$)|^[^/]+//")
_PACKAGES = {
    "s3": "s3fs",
    "s3a": "s3fs",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "az": "adlfs",
    "abfs": "adlfs",
    "abfss": "adlfs",
    "hf": "huggingface_hub",
    "http": "aiohttp requests",
    "https": "aiohttp requests",
}


class StoreError(OSError):
    """An object store, or the way to it, has failed. The message is one line that names the URL."""


def is_url(given: object) -> bool:
    """Return whether `given` names something that is not on a local disk, as s3://a/b does."""
    text = str(given) if is_path(given) else ""
    return bool(_URL.match(text)) and not _LOCAL_URL.match(text)


def is_path(given: object) -> bool:
    """Return whether `given` is text, a local path object or a `UPath`, and not data."""
    return isinstance(given, str | os.PathLike) or hasattr(type(given), "storage_options")


def locate(given: str | os.PathLike[str] | Location, flag: str = "") -> Location:
    """Return `given` as a `Path` if it is local, and otherwise as a `UPath`.

    A file:// URL is local. A leading ~ is not expanded. The store is not asked for the file.

    Args:
        given: A path or a URL.
        flag: The option that gave it, such as "--data.path", for the messages.

    Raises:
        InputError: The URL holds credentials or has two meanings, its protocol is unknown, or the
            package for its protocol is not installed.
    """
    text = os.fspath(given) if isinstance(given, os.PathLike) else str(given)
    if local := _LOCAL_URL.match(text):
        return Path(_without_slash_before_drive(text[local.end() :]))
    place = f"{redacted(text)} ({flag})" if flag else redacted(text)
    if url := _URL.match(text):
        _refuse_credentials(text, place)
        path = _remote_path(text, protocol=url["protocol"].lower(), place=place)
        _refuse_own_options(given, path, place)
        _refuse_indirect_key(path, place)
        return path
    _refuse_collapsed_url(text, flag)
    return Path(text)


def local_only(given: str | os.PathLike[str] | Location, flag: str) -> Path:
    """Return `given` as a `Path`. A URL is refused, because `flag` needs a local disk."""
    if is_url(given):
        raise InputError(f"{flag} must be on a local disk, but {redacted(str(given))} is a URL.")
    path = locate(given, flag)
    assert isinstance(path, Path)
    return path


def redacted(text: str) -> str:
    """Return `text` with the password and the query of each URL in it replaced by asterisks."""
    return _QUERY.sub(r"\g<url>?***", _PASSWORD.sub("***@", text))


@contextmanager
def store_errors(path: Location | str, doing: str = "read") -> Iterator[None]:
    """Turn whatever a store raises in the block into an `OSError` with a message of one line.

    The error is a `FileNotFoundError`, a `FileExistsError` or a `PermissionError` if the store
    raised one, and otherwise a `StoreError`. Each store's library has exceptions of its own, so
    they are recognised by where they were raised. Other exceptions pass through unchanged, as do
    all exceptions if `path` is local.

    Args:
        path: What the block works on.
        doing: The verb of the message "Cannot read s3://bucket/key: ...".
    """
    try:
        yield
    except Exception as error:
        if not is_url(path) or not _is_from_store(error):
            raise
        failure = f"Cannot {doing} {path}"
        reason = redacted(" ".join(str(error).split())).rstrip(".") or type(error).__name__
        if isinstance(error, FileNotFoundError):
            raise FileNotFoundError(f"{failure}: there is no such bucket or file.") from None
        if isinstance(error, FileExistsError):
            raise FileExistsError(f"{failure}: it exists already.") from None
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            raise PermissionError(
                f"{failure}: access is denied ({reason}). Check the credentials in the environment."
            ) from None
        raise StoreError(f"{failure}: the store failed ({reason}).") from None


def _remote_path(url: str, protocol: str, place: str) -> UPath:
    from fsspec.registry import get_filesystem_class
    from upath import UPath

    if re.search(rf"::{_PROTOCOL}://", url):
        raise InputError(f"{place} is a chain of URLs. Give the URL of the file or folder alone.")
    try:
        file_system = get_filesystem_class(protocol)
    except ValueError:
        raise InputError(
            f"{place} has the unknown protocol {protocol}://. Use one that fsspec knows, such as "
            "s3://, gs:// or az://."
        ) from None
    except ImportError as error:
        remedy = f"Run: pip install {_PACKAGES[protocol]}" if protocol in _PACKAGES else error
        raise InputError(f"{place} needs a package that is not installed. {remedy}") from None
    # The cloud stores remember their listings, and would miss what another process has written.
    options: dict[str, Any] = {"use_listings_cache": False} if file_system.async_impl else {}
    # A trailing slash would leave the path without a name.
    address = url.partition("://")[2].rstrip("/")
    try:
        with warnings.catch_warnings():
            # universal-pathlib warns of each protocol for which it has no class of its own.
            warnings.filterwarnings("ignore", message=".*not explicitly implemented")
            path: UPath = UPath(f"{protocol}://{address}", **options)
    except ValueError as error:
        raise InputError(f"{place} is not a valid URL: {error}.") from None
    return path


def _refuse_credentials(url: str, place: str) -> None:
    if redacted(url) != url:
        raise InputError(
            f"{place} has a password or a query, which would be printed and saved with the run. "
            "Give the plain URL, and put the credentials in the environment."
        )


def _refuse_own_options(given: object, path: UPath, place: str) -> None:
    """Refuse a `UPath` with options that its URL lacks. Without them, it may mean another store."""
    if set(getattr(given, "storage_options", ())) - set(path.storage_options):
        raise InputError(
            f"{place} has storage options, which cannot be saved with the run. Give the plain "
            "URL, and put the options in the environment."
        )


def _refuse_indirect_key(path: UPath, place: str) -> None:
    """Refuse a URL such as s3://bucket/a/../b or s3://bucket//b, whose key a store takes literally.

    The checks that protect an earlier run would find nothing there, because `resolve` removes the
    dots, and s3fs lists no key that starts with a slash.
    """
    from upath.implementations.cloud import CloudPath
    from upath.implementations.memory import MemoryPath

    if isinstance(path, CloudPath | MemoryPath) and _INDIRECT_KEY.search(path.path):
        raise InputError(
            f"{place} contains '.', '..' or an extra slash, which an object store treats as part "
            "of the name. Remove it from the URL."
        )


def _refuse_collapsed_url(text: str, flag: str) -> None:
    """Refuse s3:/bucket, which `Path` makes of s3://bucket, unless a local folder s3: exists."""
    collapsed = _ONE_SLASH.match(text)
    if collapsed is None or Path(f"{collapsed['protocol']}:").is_dir():
        return
    from fsspec.registry import available_protocols

    protocol = collapsed["protocol"]
    if protocol in available_protocols():
        raise InputError(
            f"{flag or 'The path'} starts with {protocol}:/, but a URL starts with {protocol}://. "
            "In Python, give a URL as a string, because pathlib.Path drops one of its slashes."
        )


def _without_slash_before_drive(path: str) -> str:
    """Return the path of file:///C:/data as Windows spells it."""
    return path[1:] if os.name == "nt" and re.match(r"/[A-Za-z]:", path) else path


def _is_from_store(error: Exception) -> bool:
    """Return whether the error was raised under a call of fsspec or universal-pathlib."""
    frames = traceback.walk_tb(error.__traceback__)
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames}
    return not packages.isdisjoint({"fsspec", "upath"})
