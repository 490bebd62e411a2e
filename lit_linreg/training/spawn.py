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
    """Carries one value from a spawned rank back to the process that called `trainer.fit`.

    Under `ddp_spawn` and `ddp_notebook`, Lightning brings back only the state dict. Create this
    object in the starting process. Its copies in the ranks then share a temporary file with it,
    whose name cannot be guessed.
    """

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir(), f"lit-linreg-{secrets.token_hex(16)}")
        self._in_rank = False
        weakref.finalize(self, _discard, self._path, os.getpid())

    def send(self, trainer: Trainer, value: T) -> None:
        """Leave `value` for the starting process, if the ranks were spawned or forked.

        Every rank must call this. With any other launcher it does nothing.
        """
        self._in_rank = hasattr(trainer.strategy.launcher, "get_extra_results")
        if self._in_rank and trainer.local_rank == 0:
            self._path.touch(mode=0o600)
            self._path.write_bytes(pickle.dumps(value))

    def receive(self) -> T | None:
        """Return the value that a rank has sent since the last call, or None."""
        if self._in_rank:  # The value is not meant for a rank, and may be half written.
            return None
        try:
            content = self._path.read_bytes()
        except FileNotFoundError:
            return None
        self._path.unlink()
        value: T = pickle.loads(content)
        return value

    def __deepcopy__(self, memo: Any) -> "SpawnResult[T]":
        # A copy of a model must not receive what was sent to the original.
        return SpawnResult()


def _discard(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked rank must leave the file for its owner to read.
        path.unlink(missing_ok=True)
