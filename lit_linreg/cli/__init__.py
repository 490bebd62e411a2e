"""The command line. Help and the version answer before anything slow is imported."""

import gc
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

from lit_linreg import __version__
from lit_linreg.cli.exits import reported, stoppable
from lit_linreg.cli.help import COMMANDS, short_help
from lit_linreg.engine.files import NO_ROOM
from lit_linreg.errors import InputError


def main(args: Sequence[str] | None = None) -> None:
    """Run one command. Unless it succeeds, this raises SystemExit with the exit status."""
    words = [str(word) for word in (sys.argv[1:] if args is None else args)]
    if "--version" in words:
        print(f"lit-linreg {__version__}")
    elif not words:
        print(short_help(""))
    elif {"-h", "--help"} & set(words):
        print(short_help(words[0]))
    else:
        with stoppable(), reported():
            _command(words[0], owns_process=args is None)(words[1:])


def _command(name: str, owns_process: bool) -> Callable[[Sequence[str]], None]:
    """Each imports only what it needs."""
    if name not in COMMANDS:
        raise InputError(
            f"The first word must be a command ({', '.join(COMMANDS)}), not '{name}'. "
            "See lit-linreg --help."
        )
    if name == "compare":
        from lit_linreg.cli.compare import compare_runs

        return compare_runs
    from lit_linreg.cli.check import check
    from lit_linreg.cli.commands import run_command

    if owns_process and not gc.isenabled():  # see run()
        gc.freeze()
        gc.enable()
    return check if name == "check" else partial(run_command, name)


def run() -> None:
    """The program. It owns the process, so it may tune the interpreter."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Importing torch makes a million lasting objects. Not searching them for garbage, then or at
    # exit, saves about two seconds.
    gc.disable()
    threading.excepthook = _unless_disk_is_full
    if sys.platform == "win32":
        # Lightning starts the other ranks by running __main__ again, which an .exe cannot do.
        sys.modules["__main__"].__spec__ = find_spec("lit_linreg.__main__")
    try:
        main()
    finally:
        gc.freeze()


def _unless_disk_is_full(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard writes in a thread, and raises the same error again in ours, which tells it."""
    if getattr(failure.exc_value, "errno", None) not in NO_ROOM:
        threading.__excepthook__(failure)
