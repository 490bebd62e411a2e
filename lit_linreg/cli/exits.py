"""How a command that fails ends: with one line on stderr, and an exit status that says why.

The status is 2 for bad input, 1 for a run that failed, and 128 plus the signal's number for a run
that was interrupted.
"""

import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from lit_linreg.engine.files import NO_ROOM
from lit_linreg.errors import DivergedError, InputError, printable

FAILED = 1
BAD_INPUT = 2
GRACE_SECONDS = 5
_OUT_OF_MEMORY = re.compile(r"can't allocate memory|not enough memory|bad_alloc")
# This follows any advice to use backticks, which a shell takes for a command in double quotes.
_SHELL_QUOTES = (
    "In a shell, also put the whole formula or condition in single quotes, as in "
    "'y ~ `sale price`', because a name in backticks is lost inside double quotes."
)
_BAD_PATH_ERRORS = (
    PermissionError,
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
)


class Stopped(BaseException):
    """Raised when SIGINT or SIGTERM arrives. Its argument is the exit status.

    Lightning's own handling would exit with status 0 on SIGTERM, and with status 1 on Ctrl-C.
    """


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn an expected error or a signal into a one-line message and `SystemExit`.

    Any other exception is a bug in this package or in the user's code, and keeps its traceback.
    """
    try:
        try:
            yield
        except InputError as error:
            _exit_reporting_once(BAD_INPUT, error, is_on_all_ranks=error.is_on_all_ranks)
        except DivergedError as error:
            _exit_reporting_once(FAILED, error, is_on_all_ranks=True)
        except BrokenPipeError:
            # Python flushes stdout at exit, which would raise the same error again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise SystemExit(FAILED) from None
        except OSError as error:
            status = BAD_INPUT if isinstance(error, _BAD_PATH_ERRORS) else FAILED
            _exit(status, f"Error: {_os_error_message(error)}")
        except (MemoryError, RuntimeError) as error:
            message = _out_of_memory_message(error)
            if message is None:
                raise
            _exit(FAILED, f"Error: {message}")
    except Stopped as stopped:  # A signal can also arrive while an error is being reported.
        _exit(stopped.args[0], "Interrupted." if process_rank() == 0 else "")


@contextmanager
def stop_on_signals() -> Iterator[None]:
    """Raise `Stopped` on SIGINT or SIGTERM, and restore the previous handlers afterwards.

    Further signals are ignored for `GRACE_SECONDS`, so that they cannot interrupt the clean-up.
    Outside the main thread this does nothing, because Python allows no handlers to be set there.
    """
    ignore_until = 0.0

    def stop(number: int, frame: FrameType | None) -> None:
        nonlocal ignore_until
        if time.monotonic() >= ignore_until:
            ignore_until = time.monotonic() + GRACE_SECONDS
            raise Stopped(128 + number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if in_main_thread else []
    previous_handlers = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def process_rank() -> int:
    """Return this process's rank from the environment, for use where there is no Trainer to ask.

    torchrun, Lightning's launcher and SLURM each set a variable. Without one, the rank is 0.
    """
    for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"):
        if name in os.environ:
            return int(os.environ[name])
    return 0


def _os_error_message(error: OSError) -> str:
    if error.errno in NO_ROOM and error.filename is not None:
        return (
            f"cannot write {error.filename}: {error.strerror}. Free some space, or choose another "
            "place with --run_dir or --output."
        )
    return str(error)


def _out_of_memory_message(error: Exception) -> str | None:
    """Return advice if the error means that memory ran out, and None otherwise.

    The error's text is searched, because torch raises a plain `RuntimeError` for host memory.
    """
    if "CUDA out of memory" in str(error) or type(error).__name__ == "OutOfMemoryError":
        return (
            "the GPU is out of memory. Lower --data.batch_size, leave out columns with "
            "--data.drop, or use --trainer.accelerator cpu."
        )
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return (
            "out of memory. Lower --data.memory_mb or --data.batch_size, or leave out columns "
            "with --data.drop."
        )
    return None


def _exit_reporting_once(status: int, error: Exception, is_on_all_ranks: bool) -> NoReturn:
    """Exit with an error that rank 0 prints, unless it may be this rank's alone."""
    rank = process_rank()
    message = f"Error: {error}"
    if "backticks" in message:
        message += f" {_SHELL_QUOTES}"
    if rank == 0:
        _exit(status, message)
    # A launcher kills all ranks as soon as one has exited, so give rank 0 time to print. If this
    # rank is still alive after that, rank 0 may know nothing of the error.
    time.sleep(GRACE_SECONDS)
    _exit(status, "" if is_on_all_ranks else f"{message} (on rank {rank})")


def _exit(status: int, message: str) -> NoReturn:
    if message:
        print(printable(message), file=sys.stderr, flush=True)
    raise SystemExit(status) from None
