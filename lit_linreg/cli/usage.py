"""The parser's nested complaints, as one line that names the flag."""

import re

from lit_linreg.errors import InputError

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
