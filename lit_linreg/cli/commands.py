"""Running one of the four commands of the LightningCLI."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lightning.fabric.utilities.exceptions import MisconfigurationException

from lit_linreg.cli import evaluate, fit
from lit_linreg.cli.arguments import brief
from lit_linreg.cli.exits import process_rank
from lit_linreg.cli.launch import launched
from lit_linreg.cli.parser import Cli
from lit_linreg.errors import InputError
from lit_linreg.training.quiet import quiet


def run_command(command: str, words: Sequence[str]) -> None:
    if command == "predict" and launched() and process_rank():
        return  # rank 0 predicts every row
    with quiet(), _own_modules_found():
        cli = Cli(command, words)
        try:
            if command == "fit":
                fit.fit(cli)
            elif command == "predict":
                evaluate.predict(cli)
            else:
                evaluate.score(cli)
        except MisconfigurationException as error:
            raise InputError(brief(error)) from None
        except ValueError as error:
            if "`val_check_interval`" not in str(error):  # which only the data can show to be bad
                raise
            raise InputError(brief(error)) from None


@contextmanager
def _own_modules_found() -> Iterator[None]:
    """`--model own.Model` finds own.py in the working folder. Coming last, it shadows nothing."""
    folder = str(Path.cwd())
    sys.path.append(folder)
    try:
        yield
    finally:
        sys.path.reverse()
        sys.path.remove(folder)
        sys.path.reverse()
