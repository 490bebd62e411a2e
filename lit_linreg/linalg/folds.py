"""Folds for cross-validation, as the moments of disjoint parts of the training rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from lit_linreg.linalg.moments import Moments, UnusableRowsError, measure_moments
from lit_linreg.linalg.rows import Block, Rows

DEFAULT_FOLDS = 5  # for choosing an alpha, where none are asked for


@dataclass(frozen=True)
class Folds:
    parts: list[Moments]
    forward: bool = False  # each fold trains only on earlier parts, as for a time series
    training: list[Moments] = field(default_factory=list)  # of each of `splits`, if measured
    whole: Moments | None = None  # of all the parts together, if Gram matrices were good enough

    @classmethod
    def interleaved(cls, rows: Rows, count: int) -> "Folds":
        """Row i is in part i mod `count`. Each part takes a pass; an empty one is left out."""
        parts = []
        for part in range(count):
            try:
                parts.append(
                    measure_moments(replace(rows, read=partial(_every, rows, count, part)))
                )
            except UnusableRowsError:
                continue
        return cls(parts)

    def splits(self) -> list[tuple[list[int], int]]:
        """For each fold, the parts that it trains on and the part that it is scored on."""
        places = range(len(self.parts))
        if self.forward:
            return [(list(range(held)), held) for held in places[1:]]
        return [([place for place in places if place != held], held) for held in places]


def _every(rows: Rows, count: int, part: int) -> Iterator[Block]:
    seen = 0
    for block in rows:
        if block.row is None:
            yield block.take(slice((part - seen) % count, None, count))
        else:
            yield block.take(block.row % count == part)
        seen += len(block.x)
