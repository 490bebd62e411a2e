"""One pass that checks every cell. Each rank takes some of the columns.

Which rows of a table can be used.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import numpy as np
import xxhash
from numpy.typing import NDArray

from lit_linreg.engine.linalg.arrays import LARGEST
from lit_linreg.engine.linalg.ranks import gathered
from lit_linreg.engine.linalg.rows import Ranks
from lit_linreg.engine.tables.cells.heuristics import Extremes, looks_like_id
from lit_linreg.engine.tables.cells.parser import ColumnParser, Floats
from lit_linreg.engine.tables.groups import ABSORB, Groups, read_groups
from lit_linreg.engine.tables.plan import Plan
from lit_linreg.engine.tables.provenance import RowMask
from lit_linreg.engine.tables.readers.chunk import CellError, Chunk, fold
from lit_linreg.engine.tables.split import Indices
from lit_linreg.engine.terms.formula import MISSING_LEVEL
from lit_linreg.engine.terms.schema import MAX_TERMS
from lit_linreg.errors import InputError, Note, listing

Mask = NDArray[np.bool_]
Rider = Callable[[Iterable[Chunk]], None]  # is given checked chunks, up to the first with a gap


@dataclass
class Checked:
    """Of one column."""

    extremes: Extremes
    missing: int = 0  # cells, in the live rows
    present: bool = False  # whether any of those rows has a value
    digest: str = ""  # of the values, whatever their spelling
    like_an_id: bool = False
    total: float = 0.0
    last: float = np.nan


def check_columns(
    plan: Plan, ranks: Ranks, rider: Rider | None
) -> tuple[dict[str, Checked], list[Chunk]]:
    """Returns each column's findings, and the table's chunks without their columns."""
    mine = plan.readings[ranks.rank :: ranks.size]
    shares = gathered(ranks, lambda: _check(plan, mine, rider))
    by_name = {name: checked for columns, _ in shares for name, checked in columns.items()}
    columns = {each.name: by_name[each.name] for each in plan.readings}
    outline = shares[0][1]
    if not plan.source.typed and sum(chunk.size for chunk in outline) > 5:
        _refuse_total_row(plan, columns, outline[-1])
    return columns, outline


def live_rows(plan: Plan, chunk: Chunk) -> Mask:
    """Rows that the filter leaves out count as absent, and so do those of weight zero."""
    live = weighty_rows(plan, chunk)
    return live if plan.where is None else live & (np.abs(plan.where.verdicts(chunk)) > 0)


def weighty_rows(plan: Plan, chunk: Chunk) -> Mask:
    """A prediction needs no weight."""
    if plan.weight is None or not plan.targets:
        return np.ones(chunk.size, dtype=bool)
    return np.asarray(plan.weight.values(chunk) != 0)


def gaps_in(reading: ColumnParser, chunk: Chunk) -> Mask:
    if reading.kind != "label":
        return np.isnan(reading.values(chunk))
    labels = reading.labels(chunk)
    return np.array([name == MISSING_LEVEL for name in labels.names])[labels.places]


def _check(
    plan: Plan, readings: Sequence[ColumnParser], rider: Rider | None
) -> tuple[dict[str, Checked], list[Chunk]]:
    columns = {each.name: Checked(Extremes(dates=each.kind == "date")) for each in readings}
    digests = {each.name: xxhash.xxh3_64() for each in readings}
    outline: list[Chunk] = []
    names = list(dict.fromkeys(each.name for each in [*readings, *plan.deciding]))

    def checked_chunks() -> Iterator[Chunk]:
        for chunk in plan.source.chunks(names, "Checking the cells") if readings else ():
            live = live_rows(plan, chunk)
            refusals = []
            for reading in readings:
                try:
                    content = _see(plan, reading, chunk, live, columns[reading.name])
                except CellError as refusal:
                    refusals.append(refusal)
                else:
                    digests[reading.name].update(content)
            if refusals:
                raise min(refusals, key=lambda each: each.row)
            if outline:  # only the last row is ever named again
                outline[-1] = replace(outline[-1], lines=None)
            outline.append(replace(chunk, columns={}))
            yield chunk

    chunks = checked_chunks()
    if rider is not None:
        rider(takewhile(lambda _: not any(each.missing for each in columns.values()), chunks))
    for _ in chunks:
        pass
    for name, digest in digests.items():
        columns[name].digest = digest.hexdigest()
    return columns, outline


def _see(
    plan: Plan, reading: ColumnParser, chunk: Chunk, live: Mask, checked: Checked
) -> memoryview:
    """Check one column of a chunk, and return the bytes that stand for it in the checksum."""
    if reading.kind == "label":
        labels = reading.labels(chunk)
        if reading in plan.targets:  # a formula's, which needs a value in every row
            checked.missing += int((gaps_in(reading, chunk) & live).sum())
        hashes = [xxhash.xxh3_64_intdigest(label.encode()) for label in labels.names]
        return np.array(hashes, dtype=np.uint64)[labels.places].data
    values = reading.values(chunk)
    if reading is plan.weight and len(negative := np.flatnonzero((values < 0) & live)):
        why = "is negative, which a weight (--data.sample_weight) cannot be."
        raise chunk.refuse(reading.name, negative[0], why)
    if not checked.present and reading.name in plan.unasked and reading.kind == "number":
        checked.like_an_id = looks_like_id(reading.name, values)
    _see_numbers(checked, chunk, reading.name, values, live)
    if not plan.source.typed:
        _see_total(checked, values, live)
    return np.ascontiguousarray(values).data


def _see_numbers(checked: Checked, chunk: Chunk, name: str, values: Floats, live: Mask) -> None:
    """Count the missing values, and refuse infinite and huge ones."""
    if not live.all():
        values = np.where(live, values, np.nan)
    least, most = float(values.min()), float(values.max())
    if not (least >= -LARGEST and most <= LARGEST):  # also where there is a NaN
        if len(huge := np.flatnonzero(np.abs(values) > LARGEST)):
            what = "infinite" if np.isinf(values[huge[0]]) else f"beyond {LARGEST:g} in size"
            why = f"is {what}. Correct the cell, or declare it missing with --data.na_values."
            raise chunk.refuse(name, huge[0], why)
        gaps = np.isnan(values)
        checked.missing += int((gaps & live).sum())
        values = values[~gaps]
        if not len(values):
            return
        least, most = float(values.min()), float(values.max())
    checked.present = True
    checked.extremes.see(values, least, most)


def _see_total(checked: Checked, values: Floats, live: Mask) -> None:
    with np.errstate(all="ignore"):
        total = float(values.sum())
        checked.total += float(np.nansum(values)) if np.isnan(total) else total
    checked.last = float(values[-1]) if live[-1] else np.nan


def _refuse_total_row(plan: Plan, columns: dict[str, Checked], last: Chunk) -> None:
    """Spreadsheets often end in a row of sums, which would outweigh all the data."""
    filled = {
        name: each
        for name, each in columns.items()
        if not np.isnan(each.last) and each.last and not (plan.weight and name == plan.weight.name)
    }
    summed = [n for n, e in filled.items() if abs(e.total - 2 * e.last) < 1e-4 * abs(e.last)]
    targets = {each.name for each in plan.targets}
    if targets & set(summed) and 2 * len(summed) > len(filled):
        raise InputError(
            f"{last.file}, {last.where(last.size - 1)} is a row of totals: it holds the sum of the "
            f"rows above in {listing(summed)}. Delete it from the file."
        )


ChunkKey = tuple[str, int]  # its file, and its first row there


@dataclass
class _Count:
    """Of some chunks."""

    stretches: dict[ChunkKey, RowMask] = field(default_factory=dict)
    weightless: int = 0  # rows of weight zero, which count as absent
    incomplete: int = 0  # rows lost to missing features alone
    excluded: int = 0  # by the filter
    undecided: int = 0  # of those, the rows for which it is neither true nor false
    labels: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def merge(self, other: "_Count") -> None:
        self.stretches |= other.stretches
        self.weightless += other.weightless
        self.incomplete += other.incomplete
        self.excluded += other.excluded
        self.undecided += other.undecided
        for name, rows in other.labels.items():
            self.labels[name].update(rows)


@dataclass(frozen=True)
class Scan:
    columns: dict[str, Checked]
    stretches: dict[ChunkKey, RowMask]  # the used rows of each chunk, in the order of the input
    before: dict[ChunkKey, int]  # how many used rows come before each chunk
    rows: int
    used: int
    weightless: int
    incomplete: int
    excluded: int
    undecided: int
    labels: dict[str, Counter[str]]  # used rows, by column and label
    groups: dict[str, Groups]  # of the clusters and the absorbed columns, by name
    absorbed: list[str]

    @property
    def checksum(self) -> str:
        """Of the values, whatever their spelling and the order of the columns."""
        listed = sorted((fold(name), each.digest) for name, each in self.columns.items())
        listed += [(fold(name), self.groups[name].digest) for name in self.absorbed]
        return xxhash.xxh3_64_hexdigest(repr(listed).encode())

    def used_rows(self, chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, Indices, Indices]]:
        """Each chunk, the places in it of the used rows, and their numbers among all of those."""
        for chunk in chunks:
            chosen = self.stretches[chunk.file, chunk.first].places()
            yield chunk, chosen, self.before[chunk.file, chunk.first] + np.arange(len(chosen))


def required(plan: Plan) -> list[ColumnParser]:
    """The columns that a row is dropped without."""
    numbers = [each for each in plan.features if each.kind != "label" and plan.missing != "mean"]
    return [*plan.targets, *filter(None, [plan.weight]), *numbers]


def survey(plan: Plan, ranks: Ranks, rider: Rider | None = None) -> Scan:
    """Every one of `ranks` must call this. They check a share of the columns, then of the rows."""
    columns, outline = check_columns(plan, ranks, rider)
    _leave_out_empty(plan, columns)
    count, *others = gathered(ranks, lambda: _count_rows(plan, columns, ranks))
    for other in others:
        count.merge(other)
    stretches, before, used = {}, {}, 0
    for chunk in outline:
        key = (chunk.file, chunk.first)
        stretches[key] = count.stretches.get(key) or RowMask(*key, chunk.size, used=chunk.size)
        before[key] = used
        used += stretches[key].used
    return Scan(
        columns=columns,
        stretches=stretches,
        before=before,
        rows=sum(chunk.size for chunk in outline),
        used=used,
        weightless=count.weightless,
        incomplete=count.incomplete,
        excluded=count.excluded,
        undecided=count.undecided,
        labels=count.labels,
        groups=_read_groups(plan, stretches),
        absorbed=[each.name for each in plan.absorbed],
    )


def _read_groups(plan: Plan, stretches: dict[ChunkKey, RowMask]) -> dict[str, Groups]:
    """Of the used rows; or to predict, of all. Each rank reads these few columns for itself."""

    def rows(name: str) -> Iterator[tuple[Chunk, Indices]]:
        for chunk in plan.source.chunks([name], "Finding the groups"):
            used = stretches[chunk.file, chunk.first]
            yield chunk, used.places() if plan.targets else np.arange(chunk.size)

    flags = dict.fromkeys(plan.absorbed, ABSORB) | dict.fromkeys(plan.clusters, "--data.cluster")
    return {each.name: read_groups(each, rows(each.name), flag) for each, flag in flags.items()}


def _leave_out_empty(plan: Plan, columns: dict[str, Checked]) -> None:
    """An empty feature of a new fit would cost it every row."""
    empty = [
        each.name
        for each in plan.features
        if each.free and columns[each.name].missing and not columns[each.name].present
    ]
    if plan.formula is not None:  # what it names stays, and the lack of rows is refused
        empty = [name for name in empty if name in plan.unasked]
        plan.formula = plan.formula.without(empty)
    if empty:
        plan.features = [each for each in plan.features if each.name not in empty]
        message = f"Left out, as they are empty: {listing(empty)}."
        plan.notes.append(Note("columns_left_out", message))
    for name in set(empty) - {each.name for each in plan.readings}:
        del columns[name]


def _count_rows(plan: Plan, columns: dict[str, Checked], ranks: Ranks) -> _Count:
    """Reads only labels, weights and the columns that have gaps: for many tables, nothing."""
    count = _Count()
    with_gaps = [each for each in required(plan) if columns[each.name].missing]
    labelled = [each for each in plan.features if each.kind == "label"]
    needed = [*with_gaps, *labelled, *plan.deciding]
    names = list(dict.fromkeys(each.name for each in needed))
    for chunk in plan.source.chunks(names, "Counting the rows", ranks) if names else ():
        kept = np.ones(chunk.size, dtype=bool)
        if plan.where is not None:
            verdicts = plan.where.verdicts(chunk)
            kept = np.abs(verdicts) > 0
            count.excluded += int((~kept).sum())
            count.undecided += int(np.isnan(verdicts).sum())
        live = kept & weighty_rows(plan, chunk)
        wanted, used = _complete_rows(plan, chunk, with_gaps, live)
        for reading in labelled:
            seen = count.labels[reading.name]
            for label, rows in reading.labels(chunk).totals(used).items():
                has_room = label in seen or len(seen) < 2 * MAX_TERMS  # even in a column of ids
                seen[label if has_room else "..."] += int(rows)
        count.stretches[chunk.file, chunk.first] = RowMask.of(chunk.file, chunk.first, used)
        count.weightless += int((kept & ~live).sum())
        count.incomplete += int((wanted & ~used).sum())
    return count


def _complete_rows(
    plan: Plan, chunk: Chunk, with_gaps: list[ColumnParser], live: Mask
) -> tuple[Mask, Mask]:
    """The rows that have their targets and weight, and of those, the ones with all features."""
    wanted = used = live
    for reading in with_gaps:  # the targets and the weight come first
        gaps = gaps_in(reading, chunk)
        if reading in plan.targets or reading is plan.weight:
            used = wanted = wanted & ~gaps
        elif plan.missing == "error" and (gaps & wanted).any():
            why = "is missing. Fill it in, or use --data.missing drop or --data.missing mean."
            raise chunk.refuse(reading.name, int((gaps & wanted).argmax()), why)
        else:
            used = used & ~gaps
    return wanted, used
