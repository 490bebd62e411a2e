"""Lets `python -m lit_linreg` stand for the `lit-linreg` command."""

from lit_linreg.cli import run

run()
