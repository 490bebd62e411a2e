"""Making the partition of a table or of arrays, by group or by time if `split_by` is given.

The keys are read in pieces and more than once, so a table's column of keys need not fit in memory.
"""

import heapq
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.linalg.folds import DEFAULT_FOLDS
from lit_linreg.engine.tables.cells.column_parser import ColumnParser
from lit_linreg.engine.tables.groups import read_groups
from lit_linreg.engine.tables.roles import Role
from lit_linreg.engine.tables.scan import ScannedTable
from lit_linreg.engine.tables.split import (
    BLOCK_LENGTH,
    TEST,
    TRAIN,
    VAL,
    KeyedPartition,
    Partition,
    PositionalPartition,
    Split,
    SplitName,
    shuffled,
)
from lit_linreg.errors import InputError, counted

# Each call starts a new pass, which yields the keys of the used rows in order, piece by piece.
ReadKeys = Callable[[], Iterable[NDArray[Any]]]

MAX_TIMES_IN_MEMORY = 2**24
_HELD_OUT: dict[SplitName, int] = {"test": TEST, "val": VAL}


def partition_table(table: ScannedTable, split: Split, scratch: Path) -> Partition:
    """Split the used rows of a table, by its column of groups or times if the plan has one.

    Each rank reads that column for itself, and all arrive at the same partition. A very long column
    of times is sorted in a file in the folder `scratch`.
    """
    times = table.plan.parsers[Role.SPLIT_TIME]
    groups = table.plan.parsers[Role.SPLIT_GROUP]
    if times:
        return _partition_table_by_time(table, split, times[0], scratch)
    if groups:
        return _partition_table_by_group(table, split, groups[0])
    return PositionalPartition(split, table.used)


def partition_arrays(split: Split, rows: int, keys: NDArray[Any] | None) -> Partition:
    """Split rows that are in memory. `keys` has each row's group or time, if the split needs it."""
    if keys is None:
        return PositionalPartition(split, rows)
    distinct, codes = np.unique(keys, return_inverse=True)
    if split.order == "time":
        return partition_by_time(split, rows, read_times=lambda: [codes.astype(np.float64)])
    return partition_by_group(split, rows, groups=len(distinct), read_codes=lambda: [codes])


def partition_by_group(split: Split, rows: int, groups: int, read_codes: ReadKeys) -> Partition:
    """Hold out whole groups, in a seeded random order, until each split has its share of the rows.

    A split gets fewer rows if it would otherwise leave another split without a group. The training
    groups are then dealt into cross-validation parts as by scikit-learn's GroupKFold. `read_codes`
    gives each row's group, as a number below `groups` that follows the sorted order of the ids.
    """
    sizes = np.zeros(groups, dtype=np.int64)
    for piece in read_codes():
        np.add.at(sizes, piece, 1)
    spans = split.spans(rows)
    wanted_rows = {code: len(spans[name]) for name, code in _HELD_OUT.items() if spans[name]}
    if groups <= len(wanted_rows):
        raise InputError(
            f"--data.split_by has only {counted(groups, 'group')}. That is too few to hold some "
            "groups out and train on the others."
        )

    code_of_group = np.full(groups, TRAIN, dtype=_code_dtype(split))
    remaining = shuffled(np.arange(groups), groups, split.seed)
    for turn, (code, wanted) in enumerate(wanted_rows.items()):
        enough = 1 + int(np.searchsorted(sizes[remaining].cumsum(), wanted))
        reserved = len(wanted_rows) - turn  # Training and each later split need a group too.
        taken = min(enough, len(remaining) - reserved)
        code_of_group[remaining[:taken]] = code
        remaining = remaining[taken:]

    training = np.sort(remaining)
    if split.folds > len(training):
        raise InputError(
            f"--data.folds {split.folds} needs at least one group for each fold, but "
            f"--data.split_by has only {len(training):,} among the training rows."
        )
    parts = split.folds or min(DEFAULT_FOLDS, len(training))
    code_of_group[training] = TRAIN + _balanced_parts(sizes[training], parts)
    return _from_pieces(split, rows, (code_of_group[piece] for piece in read_codes()))


def partition_by_time(
    split: Split, rows: int, read_times: ReadKeys, scratch: Path | None = None
) -> Partition:
    """Hold out the latest rows, and cut the training rows as scikit-learn's TimeSeriesSplit does.

    Rows with equal times are never separated: where a cut falls among them, they all go to its
    later side. If the test rows would then leave nothing to train on, they go to the earlier side.
    Without a `scratch` folder, the times are sorted in memory however many they are.
    """
    spans = split.spans(rows)
    first_times: dict[int, float] = {}  # By code, from the latest rows back to the earliest.
    with _sorted_times(read_times, rows, scratch) as times:
        end = rows
        for name, code in _HELD_OUT.items():
            if spans[name]:
                end = _cut_between_times(times, min(spans[name].start, end - 1), name)
                first_times[code] = float(times[end])
        part_starts = _part_starts(times[:end], split.folds)
    for part in range(len(part_starts), 0, -1):
        first_times[TRAIN + part] = part_starts[part - 1]

    edges = np.array(list(reversed(first_times.values())))
    codes = np.array([TRAIN, *reversed(first_times)])
    pieces = (codes[np.searchsorted(edges, piece, side="right")] for piece in read_times())
    return _from_pieces(split, rows, pieces)


def _partition_table_by_group(table: ScannedTable, split: Split, key: ColumnParser) -> Partition:
    rows = ((chunk, positions) for chunk, positions, _ in table.read([key.name], "Splitting"))
    groups = read_groups(key, rows, Role.SPLIT_GROUP)

    def read_codes() -> Iterator[NDArray[np.int32]]:
        for chunk, positions, _ in table.read([key.name], "Splitting"):
            yield groups.encode(chunk, positions)

    partition = partition_by_group(split, table.used, len(groups.ids), read_codes)
    return replace(partition, notes=groups.notes)


def _partition_table_by_time(
    table: ScannedTable, split: Split, key: ColumnParser, scratch: Path
) -> Partition:
    if key.kind == "label":
        raise InputError(
            f"{table.plan.source.name}, column '{key.name}' holds labels, but --data.split time "
            "needs dates or numbers in --data.split_by."
        )

    def read_times() -> Iterator[Floats]:
        for chunk, positions, _ in table.read([key.name], "Splitting"):
            times = key.values(chunk)[positions]
            undated = np.flatnonzero(~np.isfinite(times))
            if len(undated):
                why = "is not a date or a number, but every row needs a time (--data.split_by)."
                raise chunk.cell_error(key.name, positions[undated[0]], why)
            yield times

    return partition_by_time(split, table.used, read_times, scratch)


def _balanced_parts(sizes: NDArray[np.int64], parts: int) -> NDArray[np.int64]:
    """Return the cross-validation part of each group, given the number of rows in each group.

    From the largest group down, each joins the part that has the fewest rows so far.
    """
    part_of_group = np.empty_like(sizes)
    heap = [(0, part) for part in range(parts)]  # (rows so far, part)
    largest_first = np.argsort(sizes, kind="stable")[::-1]
    for start in range(0, len(largest_first), BLOCK_LENGTH):
        groups = largest_first[start : start + BLOCK_LENGTH]
        joined = []
        for size in sizes[groups].tolist():
            part_rows, part = heap[0]
            heapq.heapreplace(heap, (part_rows + size, part))
            joined.append(part)
        part_of_group[groups] = joined
    return part_of_group


def _cut_between_times(times: Floats, index: int, name: SplitName) -> int:
    """Return the index in the sorted `times` at which the held-out split `name` begins.

    The cut moves back from `index` to the first row with the same time. If that would leave nothing
    to train on, the cut for the test rows moves forward past that time instead.
    """
    cut = int(np.searchsorted(times, times[index]))
    if cut == 0 and name == "test":
        cut = int(np.searchsorted(times, times[index], side="right"))
    if not 0 < cut < len(times):
        raise InputError(
            f"--data.split_by has too few different times to hold out --data.{name}_fraction of "
            "the rows and train on earlier ones."
        )
    return cut


def _part_starts(times: Floats, asked_folds: int) -> list[float]:
    """Return the first time of each cross-validation part but the earliest.

    `times` are those of the training rows, sorted. The cuts are those of scikit-learn's
    TimeSeriesSplit, and several may fall on one time. They are then moved apart to give the folds
    that were asked for. If `asked_folds` is 0, they are merged, so there may be fewer folds than
    `DEFAULT_FOLDS`.
    """
    folds = asked_folds or DEFAULT_FOLDS
    size = len(times) // (folds + 1)
    cuts = [len(times) - size * later for later in range(folds, 0, -1)] if size else []
    starts = [float(times[cut]) for cut in cuts]
    if not asked_folds:
        return sorted(set(starts) - {float(times[0])})

    earliest = _first_distinct(times, folds + 1)
    if len(earliest) <= folds:
        most_folds = len(earliest) - 1
        remedy = f"Use --data.folds {most_folds}." if most_folds >= 2 else "Leave out the folds."
        raise InputError(
            f"--data.folds {folds} needs {folds + 1:,} different times among the training rows, "
            "because the earliest is used only for training, but --data.split_by has only "
            f"{len(earliest):,}. {remedy}"
        )
    return _moved_apart(starts, times)


def _first_distinct(times: Floats, count: int) -> list[float]:
    """Return the first `count` distinct values of the sorted `times`, or all if there are fewer."""
    distinct: list[float] = []
    index = 0
    while index < len(times) and len(distinct) < count:
        distinct.append(float(times[index]))
        index = int(np.searchsorted(times, times[index], side="right"))
    return distinct


def _moved_apart(starts: list[float], times: Floats) -> list[float]:
    """Return the parts' first times, moved as far as it takes to give each part a time of its own.

    A start first moves to a later time, until it is past the start before it. It then moves back if
    too few times are left for the parts after it. The sorted `times` must have enough of them.
    """
    moved = []
    previous = float(times[0])
    for start in starts:
        next_index = min(int(np.searchsorted(times, previous, side="right")), len(times) - 1)
        previous = max(start, float(times[next_index]))
        moved.append(previous)
    for part in reversed(range(len(moved) - 1)):
        time_before = float(times[np.searchsorted(times, moved[part + 1]) - 1])
        moved[part] = min(moved[part], time_before)
    return moved


@contextmanager
def _sorted_times(read_times: ReadKeys, rows: int, scratch: Path | None) -> Iterator[Floats]:
    """Sort the times: in memory, or if they are many, in a mapped file that can be paged out."""
    if scratch is None or rows <= MAX_TIMES_IN_MEMORY:
        yield np.sort(np.concatenate(list(read_times())))
        return
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=scratch) as file:
        for piece in read_times():
            file.write(piece.tobytes())
        file.flush()
        times = np.memmap(file, np.float64, "r+")
        times.sort()
        yield times


def _code_dtype(split: Split) -> np.dtype[Any]:
    """Return the smallest integer type that holds every code of a `KeyedPartition`."""
    return np.min_scalar_type(TRAIN + max(split.folds, DEFAULT_FOLDS))


def _from_pieces(split: Split, rows: int, pieces: Iterable[NDArray[Any]]) -> KeyedPartition:
    """Return the partition whose codes are the concatenation of `pieces`."""
    codes = np.empty(rows, _code_dtype(split))
    end = 0
    for piece in pieces:
        codes[end : end + len(piece)] = piece
        end += len(piece)
    return KeyedPartition(split, rows, codes=codes)
