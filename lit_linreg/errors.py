"""What users are told: errors that stop a run, and notes that do not.

Messages name options as command-line flags, such as `--data.drop`. The Python entry points rewrite
those as keyword arguments, with `in_python`.
"""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace


class InputError(ValueError):
    """The data, a checkpoint or an option cannot be used. The message says what to change."""

    was_shared = False  # This is set once the ranks of a fit have told each other of the error.

    @property
    def is_on_all_ranks(self) -> bool:
        """Whether every rank is known to be raising this error, or the one that it rewords."""
        earlier = self.__context__
        return self.was_shared or (isinstance(earlier, InputError) and earlier.is_on_all_ranks)


class DivergedError(RuntimeError):
    """SGD diverged. The message says how to change the learning rate."""


class FitWarning(UserWarning):
    """There is a result, but it needs care: for example, SGD did not converge."""


@dataclass(frozen=True)
class Note:
    """Something that the user should know about a result.

    Attributes:
        code: A stable name for the kind of note, such as "not_converged", for programs to match.
        message: The explanation for people.
    """

    code: str
    message: str

    @property
    def serious(self) -> bool:
        """Whether the note is a warning that the result may be wrong, and not only information."""
        return self.code in _SERIOUS_CODES


_SERIOUS_CODES = frozenset(
    {
        "absorbed_numbers",
        "batch_hooks",
        "batches_limited",
        "beyond_training",
        "calendar_in_utc",
        "effects_left_out",
        "effects_not_converged",
        "few_digits",
        "few_successive_periods",
        "gpu_unusable",
        "margin_missing",
        "mixed_date_orders",
        "more_terms_than_rows",
        "no_marginal_effect",
        "no_weights",
        "not_certified",
        "not_converged",
        "not_instrumented",
        "other_currency",
        "other_unit",
        "random_walk",
        "rare_classes",
        "ridge_at_edge",
        "rows_not_predicted",
        "slow_rank",
        "split_changed",
        "splits_overlap",
        "splits_pooled",
        "subtotal_rows",
        "suspect_code",
        "target_named_missing",
        "target_not_classes",
        "time_looks_like_dates",
        "trading_days_gap",
        "unseen_classes",
        "unseen_levels",
        "unsuitable_lags",
        "weak_instruments",
        "where_ignored",
        "withheld",
    }
)


def warn_of(notes: Iterable[Note], stacklevel: int = 1) -> None:
    """Issue a `FitWarning` for each serious note. A `stacklevel` of 1 points at the caller."""
    for note in notes:
        if note.serious:
            warnings.warn(note.message, FitWarning, stacklevel=stacklevel + 1)


def listing(items: Iterable[str], most: int = 8) -> str:
    """Join names for a message, showing at most `most` of them: "a, b and 40 more"."""
    names = list(items)
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def alternatives(choices: Iterable[str]) -> str:
    """Join the values that an option allows for a message: "a, b or c"."""
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, in the plural if needed: "1 row" or "1,200 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Return `text` with unprintable characters escaped, so that it cannot control a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def in_python(message: str) -> str:
    """Return `message` with its command-line flags rewritten as Python keyword arguments.

    `--model.ridge auto` becomes `ridge="auto"`, and `--data.drop` becomes `drop=`. Flags that
    `_FLAG` does not match, such as `--config`, stay. The advice to see `--help` is removed.
    """
    return _FLAG.sub(_as_keyword, message).replace(" See lit-linreg --help.", "")


def python_notes(notes: Iterable[Note]) -> list[Note]:
    """Return the notes with the flags in their messages rewritten as Python keyword arguments."""
    return [replace(note, message=in_python(note.message)) for note in notes]


@contextmanager
def python_errors() -> Iterator[None]:
    """Rewrite flags as keyword arguments in any `InputError` or `DivergedError` from the block."""
    try:
        yield
    except (InputError, DivergedError) as error:
        error.args = (in_python(str(error)),)
        raise


# A word after a flag is taken for its value only if it is listed here. Any other word is the rest
# of the sentence.
_CHOICES = (
    "auto|sgd|analytic|whiten|standardize|none|drop|mean|error|random|ordered|group|time|"
    "classical|hc0|hc1|hc2|hc3|cluster|hac|mse|huber|quantile|tab|space|cpu"
)
_NAME = r"(?:data|model|analytic|trainer)\.(?P<name>\w+)"
_BARE = r"(?P<bare>interval_for|interval|keep|drop|stars|optimizer|lr_scheduler)"
_NUMBER = r"(?P<number>-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
# A text value is one of the choices, or a list such as a,b,c. A value in quotes stays as it is.
_TEXT = rf"(?P<text>(?:{_CHOICES}|\w+(?:,\w+)+)\b)"
_VALUE = rf"{_NUMBER}\b|(?P<truth>true|false)\b|{_TEXT}"
_FLAG = re.compile(rf"--(?:{_NAME}|{_BARE})(?: (?:{_VALUE}|(?=[\"'])))?")


def _as_keyword(flag: re.Match[str]) -> str:
    name = flag["name"] or flag["bare"]
    if name == "path":
        return "the first argument"
    if flag["truth"]:
        return f"{name}={flag['truth'].title()}"
    if flag["text"]:
        return f'{name}="{flag["text"]}"'
    return f"{name}={flag['number'] or ''}"
