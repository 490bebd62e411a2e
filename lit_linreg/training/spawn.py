"""Sending a value from a spawned or forked rank to the process that started it."""

import os
import pickle
import secrets
import tempfile
import weakref
from pathlib import Path
from typing import Any, Generic, TypeVar

from lightning import Trainer

T = TypeVar("T")


class SpawnResult(Generic[T]):
    """Under `ddp_spawn` and `ddp_notebook`, Lightning brings back only the state dict.

    Make one in the starting process. The ranks' copies of it share a file with an unguessable name.
    """

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir(), f"lit-linreg-{secrets.token_hex(16)}")
        self._in_rank = False
        weakref.finalize(self, _discard, self._path, os.getpid())

    def send(self, trainer: Trainer, value: T) -> None:
        """Every rank must call this. It does nothing unless they end with the Trainer's call."""
        self._in_rank = hasattr(trainer.strategy.launcher, "get_extra_results")
        if self._in_rank and trainer.local_rank == 0:
            self._path.touch(mode=0o600)
            self._path.write_bytes(pickle.dumps(value))

    def receive(self) -> T | None:
        if self._in_rank:  # the value is not for us, and may be half written
            return None
        try:
            content = self._path.read_bytes()
        except FileNotFoundError:
            return None
        self._path.unlink()
        value: T = pickle.loads(content)
        return value

    def __deepcopy__(self, memo: Any) -> "SpawnResult[T]":
        return SpawnResult()


def _discard(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked rank must leave it for the owner to read
        path.unlink(missing_ok=True)
