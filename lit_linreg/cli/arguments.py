"""Working around the argument parser: quoting what it would misread, and rewording its errors.

LightningCLI's parser, jsonargparse, reads every value as YAML. A column named `1e3` would become a
number, `#1` a comment, and the formula `y ~ a: b` a mapping. `quote_text_values` protects such
values before they are parsed. The parser's errors are long and nested, so `short_message` turns
each into one line that names the flag.
"""

import json
import re
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

from lit_linreg.cli.saved_options import BUILT_IN_DATA
from lit_linreg.engine.files import copy_file
from lit_linreg.engine.locations import Location, is_url, locate, redacted
from lit_linreg.engine.tables.roles import NAME_LIST_OPTIONS
from lit_linreg.errors import InputError

_DATA_NAME_OPTIONS = (*NAME_LIST_OPTIONS, "columns", "na_values")
_NAME_FLAGS = ("--keep", *(f"--data.{name}" for name in _DATA_NAME_OPTIONS))
_EXPRESSION_FLAGS = ("--data.formula", "--data.where", "--data.sample_weight")
# An empty value, plain names separated by commas, a .npy file, or the next flag.
_NEEDS_NO_QUOTES = re.compile(r"|[^\W\d][\w,]*|.*\.npy|--[a-z].*", re.IGNORECASE)
_TABLE_FILE = re.compile(
    r".*\.(csv|tsv|txt|parquet|xlsx|npy|npz|dta|sav|feather|jsonl|zip|gz|zst)", re.IGNORECASE
)
_CONFIG = re.compile(r"\s*\{.*|.*\.(ya?ml|json)", re.IGNORECASE | re.DOTALL)
# Each of these flags can take a config file.
_CONFIG_FLAGS = ("--config", "-c", "--data", "--model", "--trainer", "--analytic")
# YAML reads these two separators as a comment and as null, so they are passed on by name.
_SEPARATOR_NAMES = {"#": "hash", "~": "tilde"}

MAX_MESSAGE_LENGTH = 400
_TYPE_WORDS = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}
# What each flag that names a class accepts.
_CLASS_FLAGS = {
    "--data": "Boston, Synthetic or Table, or the path of a class such as own.DataModule",
    "--model": "the path of a subclass of LinearRegression, such as own.Model",
    "--optimizer": "a class in torch.optim, such as Adam",
    "--lr_scheduler": "a class in torch.optim.lr_scheduler, such as StepLR",
}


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
        raise InputError(f"{flag} takes {expected}. For a table: --data.path {redacted(value)}")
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


@contextmanager
def local_configs(args: Sequence[str]) -> Iterator[tuple[list[str], list[Location]]]:
    """Yield the words with a local copy in place of each config file at a URL, and those URLs.

    The parser can read URLs only by a setting of the whole process, and would hide why one failed.
    """
    words: list[str] = []
    urls: list[Location] = []
    with ExitStack() as copies:
        for previous, word in pairwise(["", *args]):
            flag, _, value = word.partition("=") if word.startswith("-") else (previous, "", word)
            if flag in _CONFIG_FLAGS and is_url(value):
                url = locate(value, flag)
                copy = Path(copies.enter_context(tempfile.TemporaryDirectory()), "config.yaml")
                copy_file(url, copy)
                urls.append(url)
                word = word.removesuffix(value) + str(copy)
            words.append(word)
        yield words, urls


def short_message(error: BaseException) -> str:
    """Return a one-line message for an error that jsonargparse or Lightning raised.

    If the error was caused by an `InputError`, such as one from a constructor's own checks, that
    error's message is returned unchanged.
    """
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, InputError):
            return str(cause)
        cause = cause.__cause__ or cause.__context__
    return f"{_reword(redacted(str(error)))} See lit-linreg --help."


def _reword(text: str) -> str:
    """Recognise the common mistakes in the parser's message, or else just shorten it."""
    flag = "--" + ".".join(re.findall(r'Parser key "(.+?)"', text))
    return (
        _unknown_option(flag, text)
        or _missing_option(flag, text)
        or _unknown_class(flag, text)
        or _stray_word(text)
        or _wrong_type(flag, text)
        or " ".join(text.split())[:MAX_MESSAGE_LENGTH].rstrip(".") + "."
    )


def _unknown_option(flag: str, text: str) -> str | None:
    found = re.search(r"class_path '.*?(\w+)':\s+Option '(.+?)' is not accepted", text)
    if found is None:
        return None
    class_name, option = found.groups()
    if class_name in ("Optimizer", "LRScheduler"):  # A base class means that none was named.
        return f"Give {flag} NAME before its options."
    return f"{class_name.removeprefix('_Unnamed')} has no option {flag}.{option}."


def _missing_option(flag: str, text: str) -> str | None:
    found = re.search(r"class_path '.*?(\w+)':\s+the following .* required: (\w+)", text)
    if found is None:
        return None
    class_name, option = found.groups()
    return f"{class_name} needs {flag}.{option}."


def _unknown_class(flag: str, text: str) -> str | None:
    if flag not in _CLASS_FLAGS:
        return None
    if name := re.search("dot import path string: (.*)", text):
        return f"{flag} takes {_CLASS_FLAGS[flag]}, not '{name[1]}'."
    if reason := re.search(r"No module named .*|module .* has no attribute .*", text):
        return f"{flag} names a class that cannot be imported: {reason[0]}."
    return None


def _stray_word(text: str) -> str | None:
    found = re.search(r"[Uu]nrecognized arguments: ([^-\s].*)", text)
    if found is None:
        return None
    *earlier, last = found[1].split()
    # Several files are what the shell has made of a glob, which needs the advice about quotes.
    if _TABLE_FILE.fullmatch(last) and not any(map(_TABLE_FILE.fullmatch, earlier)):
        return (
            f"'{found[1]}' does not belong to any flag. Write --data.path {shlex.quote(found[1])} "
            "to read it as the table."
        )
    return (
        f"'{found[1]}' does not belong to any flag. Write several names as a,b, and put quotes "
        "around a value with spaces."
    )


def _wrong_type(flag: str, text: str) -> str | None:
    value = re.search(r"(?:Got|Given) value: (.*)", text)
    types = re.findall(r"a <class '(\w+)'>", text)
    literals = " ".join(re.findall(r"Expected a typing.Literal\[(.*?)\]", text))
    expected = [_TYPE_WORDS[name] for name in types if name in _TYPE_WORDS]
    expected += re.findall(r"'.+?'", literals)
    if flag == "--" or value is None or not expected:
        return None
    return f"{flag} must be {' or '.join(dict.fromkeys(expected))}, not '{value[1]}'."
