"""Splits by group and by time, from a key for each row that can be read in a stream.

A table's segments, from the column of --data.split_by, and the notes on them.

Splits whose scores would flatter: a group on both sides, or training on the future.
"""

import heapq
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_linreg.engine.linalg.folds import DEFAULT_FOLDS
from lit_linreg.engine.tables.cells.parser import ColumnParser, Floats
from lit_linreg.engine.tables.groups import Groups, read_groups
from lit_linreg.engine.tables.plan import Plan
from lit_linreg.engine.tables.readers.chunk import Chunk
from lit_linreg.engine.tables.scan import Scan
from lit_linreg.engine.tables.split import (
    STEP,
    TEST,
    TRAIN,
    VAL,
    Indices,
    Name,
    Segments,
    Split,
    shuffled,
)
from lit_linreg.errors import InputError, Note, counted, listing

Keys = Callable[[], Iterable[NDArray[Any]]]  # a pass over the used rows, in their order
MAX_TIMES_IN_MEMORY = 2**24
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
    if scratch is None or rows <= MAX_TIMES_IN_MEMORY:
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


BACKWARDS = -0.7  # the correlation of the dates with the order of the rows


def cluster_notes(
    segments: Segments, clusters: int, pieces: Iterable[tuple[Indices, NDArray[Any]]]
) -> list[Note]:
    """`pieces` has rows with their clusters' codes. It is read only until one is found cut."""
    split = segments.split
    if split.order != "random" or not split.holds_out or clusters in (0, segments.rows):
        return []
    sides = np.full(clusters, -1)
    for row, codes in pieces:
        side = np.zeros_like(row)
        for place, (name, chosen) in enumerate(segments.members(row).items()):
            side[chosen] = place
            if name == "train" and split.folds:
                side[chosen] = len(segments.spans) + segments.part_of(row[chosen])
        new = sides[codes] < 0
        sides[codes[new]] = side[new]
        if (sides[codes] != side).any():
            message = (
                "The random split puts rows of one cluster on both sides, so the scores may "
                "flatter. To score on new clusters, use --data.split group with --data.split_by."
            )
            return [Note("cluster_on_both_sides", message)]
    return []


def backwards_notes(
    segments: Segments, pieces: Iterable[tuple[Indices, Mapping[str, NDArray[np.float64]]]]
) -> list[Note]:
    """`pieces` has rows with their dates, by column. A sample of them is enough."""
    if segments.split.order != "ordered" or not segments.split.holds_out:
        return []
    stride = max(1, segments.rows // 10_000)
    samples: dict[str, list[NDArray[np.float64]]] = {}
    for row, columns in pieces:
        for name, dates in columns.items():
            chosen = (row % stride == 0) & ~np.isnan(dates)
            samples.setdefault(name, []).append(np.stack([row[chosen], dates[chosen]]))
    backwards = [name for name, each in samples.items() if _falls(*np.concatenate(each, axis=1))]
    if not backwards:
        return []
    message = (
        f"The dates in {listing(backwards)} run backwards, so the ordered split trains on the "
        f"future. Use --data.split time --data.split_by {backwards[0]}."
    )
    return [Note("dates_run_backwards", message)]


def _falls(row: NDArray[np.float64], dates: NDArray[np.float64]) -> bool:
    if len(row) < 5 or dates.min() == dates.max():
        return False
    ranks = np.searchsorted(np.sort(dates), dates)  # so that one far date does not decide
    return bool(np.corrcoef(row, ranks)[0, 1] < BACKWARDS)


def table_segments(plan: Plan, found: Scan, split: Split, scratch: Path) -> Segments:
    """Each rank reads the one column for itself, and they all come to the same segments."""
    key = plan.split_by
    if key is None:
        return Segments(split, found.used)
    if split.order == "time" and key.kind == "label":
        raise InputError(
            f"{plan.source.name}, column '{key.name}' holds labels, but --data.split time needs "
            "dates or numbers in --data.split_by."
        )
    if split.order == "time":
        return by_time(split, found.used, lambda: _times(plan, found, key), scratch)
    rows = ((chunk, chosen) for chunk, chosen, _ in _used(plan, found, [key.name]))
    groups = read_groups(key, rows, "--data.split_by")
    plan.notes += groups.notes
    return by_group(
        split,
        found.used,
        groups=len(groups.ids),
        codes=lambda: (codes for _, codes in _codes(plan, found, groups)),
    )


def split_notes(plan: Plan, found: Scan, segments: Segments) -> list[Note]:
    notes = []
    # An absorbed group has to be on both sides, to be scored with its own effect.
    if plan.clusters and plan.clusters[0] not in plan.absorbed:
        clusters = found.groups[plan.clusters[0].name]
        notes += cluster_notes(segments, len(clusters.ids), _codes(plan, found, clusters))
    if dates := [each for each in plan.features if each.kind == "date"]:
        notes += backwards_notes(segments, _dates(plan, found, dates))
    return notes


def _used(
    plan: Plan, found: Scan, names: Sequence[str]
) -> Iterator[tuple[Chunk, Indices, Indices]]:
    return found.used_rows(plan.source.chunks(names, "Splitting"))


def _times(plan: Plan, found: Scan, key: ColumnParser) -> Iterator[Floats]:
    for chunk, chosen, _ in _used(plan, found, [key.name]):
        times = key.values(chunk)[chosen]
        if len(gaps := np.flatnonzero(~np.isfinite(times))):
            why = "is no time, but every row needs one (--data.split_by)."
            raise chunk.refuse(key.name, chosen[gaps[0]], why)
        yield times


def _codes(plan: Plan, found: Scan, groups: Groups) -> Iterator[tuple[Indices, NDArray[Any]]]:
    for chunk, chosen, row in _used(plan, found, [groups.reading.name]):
        yield row, groups.encode(chunk, chosen)


def _dates(
    plan: Plan, found: Scan, dates: list[ColumnParser]
) -> Iterator[tuple[Indices, dict[str, Floats]]]:
    for chunk, chosen, row in _used(plan, found, [each.name for each in dates]):
        yield row, {each.name: each.values(chunk)[chosen] for each in dates}
