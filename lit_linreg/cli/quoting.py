"""Protecting column names and formulas from the argument parser.

LightningCLI's parser, jsonargparse, reads every value as YAML. A column named `1e3` would become a
number, `#1` a comment, and the formula `y ~ a: b` a mapping. Such values are quoted before the
parser sees them.
"""

import json
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from lit_linreg.cli.saved_options import BUILT_IN_DATA
from lit_linreg.engine.tables.roles import NAME_LIST_OPTIONS
from lit_linreg.errors import InputError

_DATA_NAME_OPTIONS = (*NAME_LIST_OPTIONS, "columns", "na_values")
_NAME_FLAGS = ("--keep", *(f"--data.{name}" for name in _DATA_NAME_OPTIONS))
_EXPRESSION_FLAGS = ("--data.formula", "--data.where")
# An empty value, plain names separated by commas, a .npy file, or the next flag.
_NEEDS_NO_QUOTES = re.compile(r"|[^\W\d][\w,]*|.*\.npy|--[a-z].*", re.IGNORECASE)
_TABLE_FILE = re.compile(
    r".*\.(csv|tsv|txt|parquet|xlsx|npy|dta|sav|feather|jsonl|zip|gz|zst)", re.IGNORECASE
)
_CONFIG = re.compile(r"\s*\{.*|.*\.(ya?ml|json)", re.IGNORECASE | re.DOTALL)
# YAML reads these two separators as a comment and as null, so they are passed on by name.
_SEPARATOR_NAMES = {"#": "hash", "~": "tilde"}


def quote_text_values(args: Sequence[str]) -> list[str]:
    """Return a command's words, with names and formulas rewritten so that they parse as text.

    Both `--flag value` and `--flag=value` are handled. A table that is given where a config file
    belongs raises `InputError`, because the parser would read the whole table as YAML.
    """
    quoted: list[str] = []
    for previous, word in pairwise(["", *args]):
        flag, equals, value = word.partition("=")
        if _is_expression(previous, word):
            quoted[-1] = _as_json_mapping(previous, word)
        elif equals and _is_expression(flag, value):
            quoted.append(_as_json_mapping(flag, value))
        elif equals and flag.startswith("--"):
            quoted.append(f"{flag}={_quote_value(flag, value)}")
        else:
            quoted.append(_quote_value(previous, word))
    return quoted


def _is_expression(flag: str, value: str) -> bool:
    is_value = value != "null" and not re.match(r"--[a-z]", value)
    return is_value and flag.replace(".init_args", "") in _EXPRESSION_FLAGS


def _as_json_mapping(flag: str, text: str) -> str:
    """Return a flag and its text as one word. The parser leaves text alone only in a mapping."""
    name = flag.rpartition(".")[2]
    return f"--data.init_args={json.dumps({name: text}, ensure_ascii=False)}"


def _quote_value(flag: str, value: str) -> str:
    flag = flag.replace(".init_args", "")
    if _is_table_given_as_config(flag, value):
        expected = "Boston, Synthetic or Table" if flag == "--data" else "a YAML file"
        raise InputError(f"{flag} takes {expected}. For a table: --data.path {value}")
    if flag in _NAME_FLAGS and not _NEEDS_NO_QUOTES.fullmatch(value):
        return json.dumps([value])  # A quoted string outside a list would be read as YAML again.
    if flag == "--data.separator":
        return _SEPARATOR_NAMES.get(value, value)
    return value


def _is_table_given_as_config(flag: str, value: str) -> bool:
    if flag == "--data" and not _CONFIG.fullmatch(value):
        is_file = value not in BUILT_IN_DATA and Path(value).exists()
        return is_file or "/" in value or bool(_TABLE_FILE.fullmatch(value))
    return flag in ("--config", "-c") and bool(_TABLE_FILE.fullmatch(value))
