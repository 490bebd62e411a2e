"""How a command ends: one message, and the right exit status."""

import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from lit_linreg.engine.files import NO_ROOM
from lit_linreg.errors import DivergedError, InputError, printable

GRACE_SECONDS = 5
_NO_MEMORY = re.compile(r"can't allocate memory|not enough memory|bad_alloc")
_BAD_PATH = (
    PermissionError,
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
)


class Stopped(BaseException):
    """A signal arrived. Lightning would turn SIGTERM into status 0, and Ctrl-C into 1."""


def process_rank() -> int:
    """As Lightning's launcher, torchrun or SLURM gave it, before there is a Trainer to ask."""
    names = ("RANK", "LOCAL_RANK", "SLURM_PROCID")
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


@contextmanager
def stoppable() -> Iterator[None]:
    deaf_until = 0.0

    def stop(number: int, frame: FrameType | None) -> None:
        nonlocal deaf_until
        if time.monotonic() >= deaf_until:  # a second signal must not break into the tidying up
            deaf_until = time.monotonic() + GRACE_SECONDS
            raise Stopped(128 + number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if in_main_thread else []
    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def reported() -> Iterator[None]:
    """An error that is not listed here is a fault of ours, and keeps its traceback."""
    try:
        try:
            yield
        except InputError as error:
            _leave(2, f"Error: {error}", shared=True)
        except DivergedError as error:
            _leave(1, f"Error: {error}", shared=True)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise SystemExit(1) from None
        except OSError as error:
            _leave(2 if isinstance(error, _BAD_PATH) else 1, f"Error: {_os_message(error)}")
        except (MemoryError, RuntimeError) as error:
            if (remedy := _memory_remedy(error)) is None:
                raise
            _leave(1, f"Error: {remedy}")
    except Stopped as stopped:
        _leave(stopped.args[0], "" if process_rank() else "Interrupted.")


def _os_message(error: OSError) -> str:
    if error.errno in NO_ROOM and error.filename is not None:
        return (
            f"cannot write {error.filename}: {error.strerror}. Make room, or choose another place "
            "with --run_dir or --output."
        )
    return str(error)


def _memory_remedy(error: Exception) -> str | None:
    """torch raises a plain RuntimeError when the host has too little."""
    if "CUDA out of memory" in str(error) or type(error).__name__ == "OutOfMemoryError":
        return (
            "the GPU is out of memory. Lower --data.batch_size, leave out columns with "
            "--data.drop, or use --trainer.accelerator cpu."
        )
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        return (
            "out of memory. Lower --data.memory_mb or --data.batch_size, or leave out columns "
            "with --data.drop."
        )
    return None


def _leave(status: int, message: str, shared: bool = False) -> None:
    if shared and process_rank():
        # Every rank has this error, and rank 0 tells it. A launcher ends all ranks as soon as
        # one has left, so give rank 0 the time.
        time.sleep(GRACE_SECONDS)
    elif message:
        print(printable(message), file=sys.stderr, flush=True)
    raise SystemExit(status) from None
