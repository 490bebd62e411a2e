"""Rewording the argument parser's long, nested errors as one line that names the flag."""

import re

from lit_linreg.errors import InputError

MAX_MESSAGE_LENGTH = 400
_TYPE_WORDS = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}
# What each flag that names a class accepts.
_CLASS_FLAGS = {
    "--data": "Boston, Synthetic or Table, or the path of a class such as own.DataModule",
    "--model": "the path of a subclass of LinearRegression, such as own.Model",
    "--optimizer": "a class in torch.optim, such as Adam",
    "--lr_scheduler": "a class in torch.optim.lr_scheduler, such as StepLR",
}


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
    return f"{_reword(str(error))} See lit-linreg --help."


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
    return f"'{found[1]}' follows no flag. Write several names as a,b, and quote spaces."


def _wrong_type(flag: str, text: str) -> str | None:
    value = re.search(r"(?:Got|Given) value: (.*)", text)
    types = re.findall(r"a <class '(\w+)'>", text)
    literals = " ".join(re.findall(r"Expected a typing.Literal\[(.*?)\]", text))
    expected = [_TYPE_WORDS[name] for name in types if name in _TYPE_WORDS]
    expected += re.findall(r"'.+?'", literals)
    if flag == "--" or value is None or not expected:
        return None
    return f"{flag} must be {' or '.join(dict.fromkeys(expected))}, not '{value[1]}'."
