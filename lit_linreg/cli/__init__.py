"""The command line. Help and the version answer before anything slow is imported."""

import gc
import sys
from collections.abc import Sequence

from lit_linreg import __version__
from lit_linreg.cli.exits import reported, stoppable
from lit_linreg.cli.help import COMMANDS, short_help
from lit_linreg.errors import InputError


def main(args: Sequence[str] | None = None) -> None:
    """Run one command. Unless it succeeds, this raises SystemExit with the exit status."""
    words = [str(word) for word in (sys.argv[1:] if args is None else args)]
    if "--version" in words:
        print(f"lit-linreg {__version__}")
    elif not words or {"-h", "--help"} & set(words):
        print(short_help(words[0] if words else ""))
    else:
        with stoppable(), reported():
            if words[0] not in COMMANDS:
                raise InputError(
                    f"The first word must be a command ({', '.join(COMMANDS)}), not '{words[0]}'. "
                    "See lit-linreg --help."
                )
            from lit_linreg.cli.commands import run_command

            if not gc.isenabled() and args is None:  # see run()
                gc.freeze()
                gc.enable()
            run_command(words[0], words[1:])


def run() -> None:
    """The program. It owns the process, so it may tune the interpreter."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Importing torch makes a million lasting objects. Not searching them for garbage, then or at
    # exit, saves about two seconds.
    gc.disable()
    try:
        main()
    finally:
        gc.freeze()
