"""Dividing the checking of a large table among the ranks."""

from collections.abc import Callable
from typing import TypeVar

from lit_linreg.engine.linalg.rows import Ranks
from lit_linreg.errors import InputError

T = TypeVar("T")


def gathered(ranks: Ranks, share: Callable[[], T]) -> list[T]:
    """The result of each rank's share. Bad input in any share is raised on every rank."""
    if ranks.size == 1:
        return [share()]
    outcome: T | InputError
    try:
        outcome = share()
    except InputError as error:
        outcome = error
    results = []
    for each in ranks.collect(outcome):
        if isinstance(each, InputError):
            raise each
        results.append(each)
    return results
