"""The compare command. It needs no Trainer, so it has a plain parser and starts at once."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from lit_linreg.api.compare import Comparison
from lit_linreg.engine.report.compare.runs import gather_runs
from lit_linreg.engine.report.markup import Paragraph, text_lines
from lit_linreg.errors import InputError, printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"compare: {message}. See lit-linreg compare --help.")


def compare_runs(words: Sequence[str]) -> None:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--output")
    parser.add_argument("--figure")
    options = parser.parse_intermixed_args(words)
    comparison = Comparison(gather_runs(options.runs))
    if options.output is None:
        print(comparison)
    else:
        comparison.save(options.output)
        for line in text_lines([Paragraph(f"Warning: {each}") for each in comparison.warnings]):
            print(line)
        print(f"Wrote {printable(options.output)}.")
    if options.figure is not None:
        comparison.save_figure(options.figure)
        print(f"Wrote {printable(options.figure)}.")
