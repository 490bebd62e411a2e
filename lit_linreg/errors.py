"""What we tell users: errors that stop a run, and notes that do not.

Messages name options as flags. The Python entry points respell them as keywords.
"""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace


class InputError(ValueError):
    """The data, a checkpoint or an option cannot be used. The message says what to change."""


class DivergedError(RuntimeError):
    """SGD blew up. The message names a stable learning rate."""


class FitWarning(UserWarning):
    """A result exists, but needs care: SGD fell short, rows were dropped, and the like."""


@dataclass(frozen=True)
class Note:
    """Something to know about a result. Programs match on `code`; `message` is for people."""

    code: str
    message: str

    @property
    def serious(self) -> bool:
        """Whether it is a warning. The others only say how the data was read."""
        return self.code in _SERIOUS


_SERIOUS = frozenset(
    {"not_converged", "more_terms_than_rows", "few_digits", "ridge_at_edge"}
    | {"unseen_levels", "rows_not_predicted", "split_changed", "no_weights"}
    | {"beyond_training", "other_currency", "other_unit", "suspect_code"}
    | {"gpu_unusable", "batches_limited", "effects_not_converged", "slow_rank", "not_certified"}
    | {"calendar_in_utc", "margin_missing", "effects_left_out"}
)


def warn_of(notes: Iterable[Note], stacklevel: int = 1) -> None:
    """Raise the serious ones as warnings. `stacklevel` counts from the caller."""
    for note in notes:
        if note.serious:
            warnings.warn(note.message, FitWarning, stacklevel=stacklevel + 1)


def listing(items: Iterable[str], most: int = 8) -> str:
    """`a, b and 40 more`: wide tables must not flood a message."""
    names = list(items)
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Control characters spelled out, so that a label cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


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
