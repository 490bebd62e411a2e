"""Splits by group and by time, from a key for each row that can be read in a stream."""

import heapq
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_linreg.errors import InputError, counted
from lit_linreg.linalg.folds import DEFAULT_FOLDS
from lit_linreg.tables.segments import STEP, TEST, TRAIN, VAL, Segments
from lit_linreg.tables.split import Name, Split, shuffled

Keys = Callable[[], Iterable[NDArray[Any]]]  # a pass over the used rows, in their order
Floats = NDArray[np.float64]
MOST_TIMES_IN_MEMORY = 2**24
_HELD_OUT: tuple[tuple[int, Name], ...] = ((TEST, "test"), (VAL, "val"))


def by_group(split: Split, rows: int, groups: int, codes: Keys) -> Segments:
    """Whole groups are held out in a seeded order, until they have their share of the rows.

    `codes` number the groups from 0, in sorted order.
    """
    sizes = np.zeros(groups, dtype=np.int64)
    for piece in codes():
        np.add.at(sizes, piece, 1)
    spans = split.spans(rows)
    wanted = {code: len(spans[name]) for code, name in _HELD_OUT if spans[name]}
    if groups <= len(wanted):
        raise InputError(
            f"--data.split_by has {counted(groups, 'group')}, too few to hold some out and train "
            "on others."
        )
    segments = np.full(groups, TRAIN, dtype=_code_type(split))
    waiting = shuffled(np.arange(groups), groups, split.seed)
    for turn, (code, count) in enumerate(wanted.items(), start=1):
        enough = 1 + int(np.searchsorted(sizes[waiting].cumsum(), count))
        taken = min(enough, len(waiting) - 1 - (len(wanted) - turn))
        segments[waiting[:taken]] = code
        waiting = waiting[taken:]
    training = np.sort(waiting)
    if split.folds > len(training):
        raise InputError(
            f"--data.folds {split.folds} needs as many groups among the training rows, and "
            f"--data.split_by has {len(training):,} there."
        )
    parts = split.folds or min(DEFAULT_FOLDS, len(training))
    segments[training] = TRAIN + _balanced(sizes[training], parts)
    return Segments(split, rows, _joined((segments[piece] for piece in codes()), split, rows))


def by_time(split: Split, rows: int, times: Keys, scratch: Path | None = None) -> Segments:
    """The latest rows are held out, and the training rows are cut as by TimeSeriesSplit.

    Where a cut falls among equal times, they all go to its later side.
    """
    spans = split.spans(rows)
    with _sorted(times, rows, scratch) as ordered:
        starts: dict[int, float] = {}  # the first time of each segment, from the latest back
        end = rows
        for code, name in _HELD_OUT:
            if spans[name]:
                end = _cut(ordered, min(spans[name].start, end - 1), name)
                starts[code] = float(ordered[end])
        folds = _fold_starts(ordered[:end], split.folds)
    starts |= {TRAIN + part: time for part, time in reversed(list(enumerate(folds, start=1)))}
    edges = np.array(list(starts.values())[::-1])
    codes = np.array([TRAIN, *reversed(starts)])
    pieces = (codes[np.searchsorted(edges, piece, side="right")] for piece in times())
    return Segments(split, rows, _joined(pieces, split, rows))


def _cut(ordered: Floats, place: int, name: str) -> int:
    """Before the tie at `place` or, if that would leave nothing to train on, after it."""
    cut = int(np.searchsorted(ordered, ordered[place]))
    if cut == 0 and name == "test":
        cut = int(np.searchsorted(ordered, ordered[place], side="right"))
    if not 0 < cut < len(ordered):
        raise InputError(
            f"--data.split_by has too few different times to hold out --data.{name}_fraction of "
            "the rows and train on earlier ones."
        )
    return cut


def _fold_starts(ordered: Floats, asked: int) -> list[float]:
    """The first time of each part but the earliest. Unasked, there are as many as fit."""
    folds = asked or DEFAULT_FOLDS
    size = len(ordered) // (folds + 1)
    cuts = [len(ordered) - size * later for later in range(folds, 0, -1) if size]
    starts = sorted({float(ordered[cut]) for cut in cuts} - {float(ordered[0])})
    if len(starts) < asked:
        raise InputError(
            f"--data.split_by has too few different times, or too many rows at one time, for "
            f"--data.folds {asked}. Ask for fewer."
        )
    return starts


@contextmanager
def _sorted(times: Keys, rows: int, scratch: Path | None) -> Iterator[Floats]:
    """Many times are sorted in a mapped file, which the system can page out."""
    if scratch is None or rows <= MOST_TIMES_IN_MEMORY:
        yield np.sort(np.concatenate(list(times())))
        return
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=scratch) as file:
        for piece in times():
            file.write(piece.tobytes())
        file.flush()
        ordered = np.memmap(file, np.float64, "r+")
        ordered.sort()
        yield ordered


def _balanced(sizes: NDArray[np.int64], parts: int) -> NDArray[np.int64]:
    """As GroupKFold does: from the largest group down, each joins the lightest part."""
    chosen = np.empty_like(sizes)
    lightest = [(0, part) for part in range(parts)]
    order = np.argsort(sizes, kind="stable")[::-1]
    for start in range(0, len(order), STEP):
        groups = order[start : start + STEP]
        joined = []
        for size in sizes[groups].tolist():
            weight, part = lightest[0]
            heapq.heapreplace(lightest, (weight + size, part))
            joined.append(part)
        chosen[groups] = joined
    return chosen


def _code_type(split: Split) -> np.dtype[Any]:
    return np.min_scalar_type(TRAIN + max(split.folds, DEFAULT_FOLDS))


def _joined(pieces: Iterable[NDArray[Any]], split: Split, rows: int) -> NDArray[Any]:
    keyed = np.empty(rows, _code_type(split))
    end = 0
    for piece in pieces:
        keyed[end : end + len(piece)] = piece
        end += len(piece)
    return keyed
