"""`lit-linreg compare`: show finished runs side by side.

The command needs no Trainer, so it uses argparse, imports no torch, and starts at once.
"""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from lit_linreg.api.compare import Comparison
from lit_linreg.engine.report.finished_runs import gather_runs
from lit_linreg.engine.report.markup import text_lines
from lit_linreg.errors import InputError, printable


def compare(args: Sequence[str]) -> None:
    """Print the table of runs or write it to `--output`, and draw `--figure` if it is given."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--output")
    parser.add_argument("--figure")
    parser.add_argument("--keep", action="append")
    parser.add_argument("--drop", action="append")
    parser.add_argument("--stars", action="store_true")
    options = parser.parse_intermixed_args(args)

    comparison = Comparison(
        gather_runs(options.runs), keep=options.keep, drop=options.drop, stars=options.stars
    )
    if options.output is None:
        print(comparison)
    else:
        comparison.save(options.output)
        for line in text_lines(comparison.caveats()):
            print(line)
        print(f"Wrote {printable(options.output)}.")
    if options.figure is not None:
        comparison.save_figure(options.figure)
        print(f"Wrote {printable(options.figure)}.")


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises `InputError` instead of printing its usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"compare: {message}. See lit-linreg compare --help.")
