"""One pass that checks every cell. Each rank takes some of the columns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
import xxhash
from numpy.typing import NDArray

from lit_linreg.errors import InputError, listing
from lit_linreg.linalg.arrays import LARGEST
from lit_linreg.linalg.rows import Ranks
from lit_linreg.tables.cells.reading import Floats, Reading
from lit_linreg.tables.cells.suspects import Extremes
from lit_linreg.tables.formats.part import CellError, Chunk
from lit_linreg.tables.identifiers import looks_like_id
from lit_linreg.tables.plan import Plan
from lit_linreg.tables.sharing import gathered
from lit_linreg.terms.factors import MISSING_LEVEL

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


def gaps_in(reading: Reading, chunk: Chunk) -> Mask:
    if reading.kind != "label":
        return np.isnan(reading.values(chunk))
    labels = reading.labels(chunk)
    return np.array([name == MISSING_LEVEL for name in labels.names])[labels.places]


def _check(
    plan: Plan, readings: Sequence[Reading], rider: Rider | None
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


def _see(plan: Plan, reading: Reading, chunk: Chunk, live: Mask, checked: Checked) -> memoryview:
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
