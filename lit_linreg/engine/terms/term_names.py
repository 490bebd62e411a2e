"""The names of a wide model's terms, which are made only when they are asked for."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, overload

NAMES_AT_A_TIME = 4096


class NameRun(NamedTuple):
    """Consecutive terms: their number, and a function from a range of them to their names."""

    length: int
    names_of: Callable[[range], list[str]]


class TermNames(Sequence[str]):
    """A read-only list of names. Ten million strings would take seconds to make, and 700 MB."""

    def __init__(self, runs: Sequence[NameRun]) -> None:
        self._runs = runs
        self._starts = list(accumulate((run.length for run in runs), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> list[str]: ...

    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        position = range(len(self))[index]  # This allows a negative index, and checks the range.
        run = bisect_right(self._starts, position) - 1
        place = position - self._starts[run]
        return self._runs[run].names_of(range(place, place + 1))[0]

    def __iter__(self) -> Iterator[str]:
        for run in self._runs:
            for start in range(0, run.length, NAMES_AT_A_TIME):
                yield from run.names_of(range(run.length)[start : start + NAMES_AT_A_TIME])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | tuple | TermNames):
            return NotImplemented
        return len(self) == len(other) and all(map(str.__eq__, self, other))

    def __repr__(self) -> str:
        return f"<{len(self):,} terms: {', '.join(self[:3])}, ...>"
