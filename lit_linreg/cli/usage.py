"""The parser's nested complaints, as one line that names the flag."""

import re

from lit_linreg.errors import InputError

_TYPES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}


def brief(error: BaseException) -> str:
    """Our own error if there is one behind this, or else the parser's in short."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, InputError):
        cause = cause.__cause__ or cause.__context__
    return str(cause) if cause else f"{_reworded(str(error))} See lit-linreg --help."


def _reworded(text: str) -> str:
    flag = "--" + ".".join(re.findall(r'Parser key "(.+?)"', text))
    if unknown := re.search(r"class_path '.*?(\w+)':\s+Option '(.+?)' is not accepted", text):
        return f"{unknown[1]} has no option {flag}.{unknown[2]}."
    if flag == "--data" and (name := re.search("dot import path string: (.*)", text)):
        return f"--data takes Boston, Synthetic or Table, not '{name[1]}'."
    if stray := re.search(r"[Uu]nrecognized arguments: ([^-\s].*)", text):
        return f"'{stray[1]}' follows no flag. Write several names as a,b, and quote spaces."
    value = re.search(r"(?:Got|Given) value: (.*)", text)
    wanted = [_TYPES[name] for name in re.findall(r"a <class '(\w+)'>", text) if name in _TYPES]
    wanted += re.findall(
        r"'.+?'", " ".join(re.findall(r"Expected a typing.Literal\[(.*?)\]", text))
    )
    if flag != "--" and value and wanted:
        return f"{flag} must be {' or '.join(dict.fromkeys(wanted))}, not '{value[1]}'."
    return " ".join(text.split())[:400].rstrip(".") + "."
