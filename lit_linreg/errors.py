"""What we tell users: errors that stop a run, and notes that do not."""

from collections.abc import Iterable
from dataclasses import dataclass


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


def listing(items: Iterable[str], most: int = 8) -> str:
    """`a, b and 40 more`: wide tables must not flood a message."""
    names = list(items)
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
