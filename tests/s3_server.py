"""An S3 server for tests: moto's, on a thread of the test's process, listening on 127.0.0.1.

The `s3` fixture gives a test an empty bucket, and an environment with made-up keys that leads this
process and its children to that server and nowhere else. The server records each request, and a
test can make it fail chosen ones.
"""

import itertools
import logging
import os
import socket
import threading
from dataclasses import dataclass
from http import HTTPStatus

import pytest

_ERROR_CODES = {403: "AccessDenied", 500: "InternalError", 503: "ServiceUnavailable"}
# A fault of this kind closes the connection without an answer, as a store that has gone would.
HANG_UP = 0
_bucket_numbers = itertools.count()


@dataclass
class Request:
    """A request that the server got. `key` is "" for one about the bucket, such as a listing."""

    method: str
    key: str
    query: str
    bytes_sent: int = 0


class Server:
    """moto's S3 application, with a record of its requests and a way to make them fail.

    Attributes:
        endpoint: The server's address.
        requests: Every request since the test began.
        fault: A function of a `Request`. It returns None to have it served, or else the way in
            which it fails: 403, 500, 503 or `HANG_UP`.
    """

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.requests = []
        self.fault = lambda request: None
        self._moto = create_backend_app("s3")
        self._http = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._http.port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()

    def _serve(self, environ, start_response):
        key = environ["PATH_INFO"].lstrip("/").partition("/")[2]
        request = Request(environ["REQUEST_METHOD"], key, environ["QUERY_STRING"])
        self.requests.append(request)
        status = self.fault(request)
        if status is None:
            body = b"".join(self._moto(environ, start_response))
            request.bytes_sent = len(body)
            return [body]
        if status == HANG_UP:
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionAbortedError
        phrase = HTTPStatus(status).phrase
        start_response(f"{status} {phrase}", [("Content-Type", "application/xml")])
        error = f"<Error><Code>{_ERROR_CODES[status]}</Code><Message>{phrase}</Message></Error>"
        return [] if request.method == "HEAD" else [error.encode()]


class Bucket:
    """A test's bucket. Its methods go straight to moto's memory, so they make no requests.

    Attributes:
        url: The bucket's URL, with no trailing slash.
        server: The `Server`.
    """

    def __init__(self, server):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        self.server = server
        self._name = f"bucket-{next(_bucket_numbers)}"
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._backend.create_bucket(self._name, "us-east-1")
        self.url = f"s3://{self._name}"

    def put(self, key, content):
        """Store the bytes `content` under `key`, and return their URL."""
        self._backend.put_object(self._name, key, content)
        return f"{self.url}/{key}"

    def upload(self, path):
        """Store a local file or folder under its relative path, and return its URL."""
        files = [path] if path.is_file() else filter(os.path.isfile, path.rglob("*"))
        for file in files:
            self.put(file.as_posix(), file.read_bytes())
        return f"{self.url}/{path.as_posix()}"

    def get(self, key):
        """Return the bytes that are stored under `key`."""
        return self._backend.get_object(self._name, key).value

    def delete(self, key):
        self._backend.delete_object(self._name, key)

    def keys(self):
        """Return the sorted keys of all objects."""
        return sorted(self._backend.get_bucket(self._name).keys)


@pytest.fixture(scope="session")
def s3_server():
    """Start the server when a test first needs it."""
    server = Server()
    yield server
    server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch, tmp_path):
    """Return an empty `Bucket`, and point this process and its children at its server."""
    from s3fs import S3FileSystem

    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    environment = {
        "AWS_ENDPOINT_URL": s3_server.endpoint,
        "AWS_ACCESS_KEY_ID": "made-up-key",
        "AWS_SECRET_ACCESS_KEY": "made-up-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "no-aws-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "no-aws-credentials"),
        # botocore would otherwise wait for many seconds between its attempts at a failed request.
        "AWS_MAX_ATTEMPTS": "1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(S3FileSystem, "retries", 1)
    s3_server.requests.clear()
    yield Bucket(s3_server)
    s3_server.fault = lambda request: None


@pytest.fixture
def memory():
    """Return the URL of an empty folder in fsspec's file system in this process's memory."""
    from fsspec.implementations.memory import MemoryFileSystem

    yield "memory://bucket"
    MemoryFileSystem.store.clear()
    MemoryFileSystem.pseudo_dirs[:] = [""]
