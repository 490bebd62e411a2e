"""The values that the parser would misread: names that look like YAML, and tables as configs.

The parser's nested complaints, as one line that names the flag.
"""

import json
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from lit_linreg.cli.saved_options import OUR_DATA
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


_TYPES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}
_CLASSES = {
    "--data": "Boston, Synthetic or Table, or the path of a class such as own.DataModule",
    "--model": "the path of a subclass of LinearRegression, such as own.Model",
    "--optimizer": "a class in torch.optim, such as Adam",
    "--lr_scheduler": "a class in torch.optim.lr_scheduler, such as StepLR",
}


def brief(error: BaseException) -> str:
    """Our own error if there is one behind this, or else the parser's in short."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, InputError):
        cause = cause.__cause__ or cause.__context__
    return str(cause) if cause else f"{_reworded(str(error))} See lit-linreg --help."


def _reworded(text: str) -> str:
    flag = "--" + ".".join(re.findall(r'Parser key "(.+?)"', text))
    if unknown := re.search(r"class_path '.*?(\w+)':\s+Option '(.+?)' is not accepted", text):
        if unknown[1] in ("Optimizer", "LRScheduler"):  # the base class, as none was named
            return f"Give {flag} NAME before its options."
        return f"{unknown[1].removeprefix('_Unnamed')} has no option {flag}.{unknown[2]}."
    if needed := re.search(r"class_path '.*?(\w+)':\s+the following .* required: (\w+)", text):
        return f"{needed[1]} needs {flag}.{needed[2]}."
    if flag in _CLASSES and (name := re.search("dot import path string: (.*)", text)):
        return f"{flag} takes {_CLASSES[flag]}, not '{name[1]}'."
    if flag in _CLASSES and (
        missing := re.search(r"No module named .*|module .* has no attribute .*", text)
    ):
        return f"{flag} names a class that cannot be imported: {missing[0]}."
    if stray := re.search(r"[Uu]nrecognized arguments: ([^-\s].*)", text):
        return f"'{stray[1]}' follows no flag. Write several names as a,b, and quote spaces."
    value = re.search(r"(?:Got|Given) value: (.*)", text)
    wanted = [_TYPES[name] for name in re.findall(r"a <class '(\w+)'>", text) if name in _TYPES]
    choices = " ".join(re.findall(r"Expected a typing.Literal\[(.*?)\]", text))
    wanted += re.findall(r"'.+?'", choices)
    if flag != "--" and value and wanted:
        return f"{flag} must be {' or '.join(dict.fromkeys(wanted))}, not '{value[1]}'."
    return " ".join(text.split())[:400].rstrip(".") + "."
