"""Messages name options as flags. The Python entry points respell them as keywords."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from lit_linreg.errors import DivergedError, InputError, Note

# The words that can follow a flag as its value, and not as the rest of the sentence.
_CHOICES = (
    "auto|sgd|analytic|whiten|standardize|none|drop|mean|error|random|ordered|group|time|"
    "classical|hc1|hc3|cluster|mse|huber|quantile|tab|space|cpu"
)
_NAME = r"(?:data|model|analytic|trainer)\.(?P<name>\w+)"
_BARE = r"(?P<bare>interval|keep|optimizer|lr_scheduler)"
_NUMBER = r"(?P<number>-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
_TEXT = rf"(?P<text>(?:{_CHOICES}|\w+(?:,\w+)+)\b|[.,](?=[ .]|$))"  # or a list, or a decimal mark
_VALUE = rf"{_NUMBER}\b|(?P<truth>true|false)\b|{_TEXT}"
_FLAG = re.compile(rf"--(?:{_NAME}|{_BARE})(?: (?:{_VALUE}))?")


def in_python(message: str) -> str:
    """`--model.ridge auto` becomes `ridge="auto"`, and `--data.drop` becomes `drop=`."""
    return _FLAG.sub(_keyword, message).replace(" See lit-linreg --help.", "")


def _keyword(flag: re.Match[str]) -> str:
    name = flag["name"] or flag["bare"]
    if name == "path":
        return "the first argument"
    if flag["truth"]:
        return f"{name}={flag['truth'].title()}"
    if flag["text"]:
        return f'{name}="{flag["text"]}"'
    return f"{name}={flag['number'] or ''}"


def python_notes(notes: Iterable[Note]) -> list[Note]:
    return [replace(note, message=in_python(note.message)) for note in notes]


@contextmanager
def python_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, DivergedError) as error:
        error.args = (in_python(str(error)),)
        raise
