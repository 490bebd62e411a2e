"""Marking a cached store as in use. On NFS, deleting a mapped file kills whoever reads it."""

import uuid
import weakref
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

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
