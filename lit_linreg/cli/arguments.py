"""The values that the parser would misread: names that look like YAML, and tables as configs."""

import json
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from lit_linreg.cli.defaults import OUR_DATA
from lit_linreg.errors import InputError

_DATA_NAMES = (
    "target",
    "features",
    "drop",
    "categorical",
    "columns",
    "na_values",
    "absorb",
    "cluster",
)
_NAME_FLAGS = ("--keep", *(f"--data.{name}" for name in _DATA_NAMES))
_SENTENCE_FLAGS = ("--data.formula", "--data.where")
_NEEDS_NO_QUOTES = re.compile(r"|[^\W\d][\w,]*|.*\.npy|--[a-z].*", re.IGNORECASE)
_TABLE = re.compile(r".*\.(csv|tsv|txt|parquet|xlsx|npy|dta|sav|feather|jsonl|zip|gz|zst)", re.I)
_CONFIG = re.compile(r"\s*\{.*|.*\.(ya?ml|json)", re.IGNORECASE | re.DOTALL)
_SEPARATORS = {"#": "hash", "~": "tilde"}


def with_names_quoted(words: Sequence[str]) -> list[str]:
    """The parser reads values as YAML, where `1e3`, `#1` and `a: b` are not text."""
    quoted: list[str] = []
    for previous, word in pairwise(["", *words]):
        flag, equals, value = word.partition("=")
        if _takes_sentence(previous, word):
            quoted[-1] = _as_mapping(previous, word)
        elif equals and _takes_sentence(flag, value):
            quoted.append(_as_mapping(flag, value))
        elif equals and flag.startswith("--"):
            quoted.append(f"{flag}={_quoted(flag, value)}")
        else:
            quoted.append(_quoted(previous, word))
    return quoted


def _takes_sentence(flag: str, value: str) -> bool:
    is_value = value != "null" and not re.match(r"--[a-z]", value)
    return is_value and flag.replace(".init_args", "") in _SENTENCE_FLAGS


def _as_mapping(flag: str, text: str) -> str:
    """Only inside a mapping does the parser leave text as it is."""
    name = flag.rpartition(".")[2]
    return f"--data.init_args={json.dumps({name: text}, ensure_ascii=False)}"


def _quoted(flag: str, value: str) -> str:
    flag = flag.replace(".init_args", "")
    if _is_table_as_config(flag, value):  # the parser would read all of it as YAML
        takes = "Boston, Synthetic or Table" if flag == "--data" else "a YAML file"
        raise InputError(f"{flag} takes {takes}. For a table: --data.path {value}")
    if flag in _NAME_FLAGS and not _NEEDS_NO_QUOTES.fullmatch(value):
        return json.dumps([value])  # a string by itself would be read as YAML again
    if flag == "--data.separator":
        return _SEPARATORS.get(value, value)
    return value


def _is_table_as_config(flag: str, value: str) -> bool:
    if flag == "--data" and not _CONFIG.fullmatch(value):
        is_file = value not in OUR_DATA and Path(value).exists()
        return is_file or "/" in value or bool(_TABLE.fullmatch(value))
    return flag in ("--config", "-c") and bool(_TABLE.fullmatch(value))
