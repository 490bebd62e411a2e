"""Paths and URLs: which is which, what is refused, and how a store's failure is reported."""

import subprocess
import sys
from pathlib import Path

import pytest
from fsspec.registry import known_implementations
from upath import UPath

from lit_linreg.engine.locations import (
    StoreError,
    is_url,
    local_only,
    locate,
    redacted,
    store_errors,
)
from lit_linreg.errors import InputError
from tests.s3_server import HANG_UP


@pytest.mark.parametrize(
    "name",
    ["t.csv", "C:/t.csv", r"C:\t.csv", "C://t.csv", "12:30.csv", "data:1,2", "ab:/c", "a::b"],
)
def test_a_local_name_is_a_plain_path(name):
    assert not is_url(name)
    assert type(locate(name)) is type(Path())
    assert locate(name) == Path(name)


@pytest.mark.parametrize("url", ["file:///a/b", "file://localhost/a/b", "file:/a/b", "FILE:///a/b"])
def test_a_file_url_is_local(url):
    assert not is_url(url)
    assert locate(url) == local_only(url, "--data.cache_dir") == Path("/a/b")


@pytest.mark.parametrize("key", ["data/../run", "./run", "/run"])
def test_a_key_with_dots_or_a_leading_slash_is_refused(s3, key):
    with pytest.raises(InputError, match=r"\(--run_dir\) contains .* or an extra slash"):
        locate(f"{s3.url}/{key}", "--run_dir")
    assert not s3.server.requests


def test_a_local_path_imports_no_file_system():
    script = (
        "import sys; from lit_linreg.engine.locations import locate; locate('t.csv'); "
        "assert not {'fsspec', 'upath'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[1])


@pytest.mark.parametrize("given", ["memory://a/b", "memory://a/b/", "MEMORY://a/b"])
def test_a_url_can_be_stored_as_text(given):
    path = locate(given)
    assert (str(path), path.name) == ("memory://a/b", "b")
    assert locate(path) == locate(UPath("memory://a/b")) == path


@pytest.mark.parametrize(
    "url",
    [
        "memory://me:hunter2@a/b",
        "memory://me:hun/ter2+hunter2@a/b",
        "memory://a/b?X-Amz-Signature=hunter2&x=1",
        "https://hunter2@127.0.0.1/b",
        "nowhere://me:hunter2@a/b",
    ],
)
def test_credentials_are_refused_and_not_repeated(url):
    with pytest.raises(InputError, match=r"\(--run_dir\) has a password or a query") as caught:
        locate(url, "--run_dir")
    assert "hunter2" not in str(caught.value)
    with pytest.raises(InputError, match="cache_dir must be on a local disk") as caught:
        local_only(url, "--data.cache_dir")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "url", ["s3://a/part-?.csv", "s3://a/t=12:30/me@home", "abfs://a@b/c", "http://a:80/b@c"]
)
def test_a_url_without_credentials_is_left_whole(url):
    assert redacted(url) == url


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("nowhere://a/b", "unknown protocol nowhere://"),
        ("simplecache::memory://a/b", "chain of URLs"),
        ("zip://t.csv::memory://a/b.zip", "chain of URLs"),
        (Path("memory://a/b"), "pathlib.Path drops one of its slashes"),
        (UPath("memory://a/b", token="hunter2"), "has storage options"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        locate(given)


def test_a_local_folder_may_have_the_name_of_a_protocol():
    Path("memory:").mkdir()
    assert locate("memory:/run") == Path("memory:", "run")


def test_a_missing_package_is_named(monkeypatch):
    missing = {"class": "not_installed.FileSystem", "err": "Please install it."}
    monkeypatch.setitem(known_implementations, "gs", missing)
    with pytest.raises(InputError, match=r"gs://a/b \(--data.path\) needs .* pip install gcsfs"):
        locate("gs://a/b", "--data.path")


def test_a_listing_is_never_stale(s3):
    s3.put("a/1", b"1")
    folder = locate(f"{s3.url}/a")
    assert [file.name for file in folder.iterdir()] == ["1"]
    s3.put("a/2", b"2")
    assert [file.name for file in folder.iterdir()] == ["1", "2"]


@pytest.mark.parametrize(
    ("status", "kind", "message"),
    [
        (None, FileNotFoundError, "there is no such bucket or file"),
        (403, PermissionError, "access is denied"),
        (500, StoreError, "the store failed"),
        (HANG_UP, StoreError, "the store failed"),
    ],
)
def test_a_failure_of_the_store_is_one_line(s3, status, kind, message):
    path = locate(f"{s3.url}/t.csv")
    s3.server.fault = lambda request: status
    with pytest.raises(kind, match=f"^Cannot read {path}: {message}.*$"), store_errors(path):
        path.read_bytes()


def test_an_error_of_ours_is_not_blamed_on_the_store(memory):
    with pytest.raises(ZeroDivisionError), store_errors(locate(memory)):
        _ = 1 / 0
