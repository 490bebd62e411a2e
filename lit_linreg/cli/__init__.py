"""The command line. Read fit.py first.

`main` looks at the first word and calls that command, which has a file of its own: fit.py,
evaluate.py (`validate` and `test`), predict.py, compare.py or check.py. The other files hold what
the commands share, such as the LightningCLI (lightning_cli.py) and the Trainer (trainer.py).

This module imports neither torch nor Lightning, so `--help` and `--version` answer at once.
"""

import gc
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.util import find_spec

from lit_linreg import __version__
from lit_linreg.cli.exits import exit_on_error, stop_on_signals
from lit_linreg.cli.help import COMMANDS, short_help
from lit_linreg.engine.files import NO_ROOM
from lit_linreg.errors import InputError

Command = Callable[[Sequence[str]], None]


def main(args: Sequence[str] | None = None) -> None:
    """Run one command, and raise `SystemExit` with the exit status if the command fails.

    Args:
        args: The words after `lit-linreg`. By default they are taken from `sys.argv`.
    """
    words = [str(word) for word in (sys.argv[1:] if args is None else args)]
    if "--version" in words:
        print(f"lit-linreg {__version__}")
    elif not words:
        print(short_help(command=""))
    elif "-h" in words or "--help" in words:
        print(short_help(command=words[0]))
    else:
        with stop_on_signals(), exit_on_error():
            command = _import_command(words[0], owns_process=args is None)
            command(words[1:])


def _import_command(name: str, owns_process: bool) -> Command:
    """Return the function that runs a command. All but `compare` take seconds to import."""
    if name not in COMMANDS:
        raise InputError(
            f"The first word must be a command ({', '.join(COMMANDS)}), not '{name}'. "
            "See lit-linreg --help."
        )
    if name == "compare":
        from lit_linreg.cli.compare import compare

        return compare

    from lit_linreg.cli import check, evaluate, fit, predict

    if owns_process and not gc.isenabled():  # `run` has paused the collector for these imports.
        gc.freeze()
        gc.enable()
    commands: dict[str, Command] = {
        "fit": fit.fit,
        "validate": evaluate.validate,
        "test": evaluate.test,
        "predict": predict.predict,
        "check": check.check,
    }
    return commands[name]


def run() -> None:
    """Run `main` as the `lit-linreg` program.

    Unlike `main`, this function changes settings of the whole interpreter, so call it only in a
    process that does nothing else.
    """
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Importing torch creates a million long-lived objects. Keeping the garbage collector away from
    # them, during the import and again at exit, saves about two seconds.
    gc.disable()
    threading.excepthook = _report_unless_disk_is_full
    if sys.platform == "win32":
        # Lightning starts the other ranks by running __main__ again, which an .exe cannot do.
        sys.modules["__main__"].__spec__ = find_spec("lit_linreg.__main__")
    try:
        main()
    finally:
        gc.freeze()


def _report_unless_disk_is_full(failure: threading.ExceptHookArgs) -> None:
    """Print the traceback of a background thread's exception, unless the disk is full.

    TensorBoard writes in a background thread and raises that thread's error again in the main
    thread, where a full disk is reported in one line.
    """
    if getattr(failure.exc_value, "errno", None) not in NO_ROOM:
        threading.__excepthook__(failure)
