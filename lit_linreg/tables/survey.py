"""One pass that checks every cell, and finds which rows can be used."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import xxhash
from numpy.typing import NDArray

from lit_linreg.errors import InputError, Note, counted, listing
from lit_linreg.linalg.arrays import LARGEST
from lit_linreg.tables.cells.labels import Labels
from lit_linreg.tables.cells.reading import Reading
from lit_linreg.tables.formats.part import Chunk
from lit_linreg.tables.names import fold
from lit_linreg.tables.plan import Plan
from lit_linreg.terms.schema import MISSING_LEVEL, MOST_TERMS

Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]


@dataclass
class Survey:
    rows: int = 0
    used: int = 0
    weightless: int = 0  # rows of weight zero, which count as absent
    incomplete: int = 0  # rows lost to missing features alone
    missing: Counter[str] = field(default_factory=Counter)  # cells, by column
    labels: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    clusters: dict[str, int] = field(default_factory=dict)
    before: dict[tuple[str, int], int] = field(default_factory=dict)  # used rows before a chunk
    checksum: str = ""  # of the values, whatever their spelling


def required(plan: Plan) -> list[Reading]:
    """The columns that a row is dropped without."""
    numbers = [each for each in plan.features if each.kind != "label" and plan.missing != "mean"]
    return [*plan.targets, *filter(None, [plan.weight]), *numbers]


def usable(plan: Plan, found: Survey, chunk: Chunk) -> Mask:
    """Which rows of a chunk the survey counted as used."""
    keep = np.ones(chunk.size, dtype=bool)
    for reading in required(plan):
        if reading is plan.weight:
            keep &= reading.values(chunk) > 0
        elif found.missing[reading.name]:
            keep &= ~np.isnan(reading.values(chunk))
    return keep


def survey(plan: Plan) -> Survey:
    found, totals = Survey(), _Totals()
    digests = defaultdict[str, xxhash.xxh3_64](xxhash.xxh3_64)
    numbers = [each for each in (*plan.targets, *plan.features) if each.kind != "label"]
    for chunk in plan.source.chunks(plan.names, "Checking the rows"):
        live = wanted = np.ones(chunk.size, dtype=bool)
        if plan.weight is not None:
            weight = plan.weight.values(chunk)
            if len(negative := np.flatnonzero(weight < 0)):
                why = "is negative, which a weight (--data.sample_weight) cannot be."
                raise chunk.refuse(plan.weight.name, negative[0], why)
            live = (weight != 0) | (not plan.targets)  # a prediction needs no weight
            wanted = live & ~_gaps(found, chunk, plan.weight.name, weight, live)
            digests[plan.weight.name].update(weight.data)
        keep = wanted
        for reading in numbers:  # the targets come first
            values = reading.values(chunk)
            digests[reading.name].update(np.ascontiguousarray(values).data)
            totals.see(plan, chunk, reading.name, values)
            gaps = _gaps(found, chunk, reading.name, values, live)
            if gaps is np.False_:
                continue
            if reading in plan.targets:
                keep = wanted = wanted & ~gaps
            elif plan.missing == "error" and (gaps & wanted).any():
                why = "is missing. Fill it in, or use --data.missing drop or --data.missing mean."
                raise chunk.refuse(reading.name, int((gaps & wanted).argmax()), why)
            elif plan.missing != "mean":
                keep = keep & ~gaps
        for name in (each.name for each in plan.features if each.kind == "label"):
            labels = Labels.of(chunk.columns[name])
            hashes = [xxhash.xxh3_64_intdigest(label.encode()) for label in labels.names]
            digests[name].update(np.array(hashes, dtype=np.uint64)[labels.places].data)
            seen = found.labels[name]
            for label, rows in labels.totals(keep).items():  # bounded, even for a column of ids
                seen[label if len(seen) < 2 * MOST_TERMS or label in seen else "..."] += int(rows)
        if plan.cluster is not None:
            _see_clusters(found, chunk, plan.cluster, keep)
        found.before[chunk.file, chunk.first] = found.used
        found.rows += chunk.size
        found.used += int(keep.sum())
        found.weightless += int((~live).sum())
        found.incomplete += int((wanted & ~keep).sum())
    totals.refuse_total_row(plan, found.rows)
    listed = sorted((fold(name), digest.hexdigest()) for name, digest in digests.items())
    found.checksum = xxhash.xxh3_64_hexdigest(repr(listed).encode())
    return found


def _gaps(found: Survey, chunk: Chunk, name: str, values: Floats, live: Mask) -> Mask | np.bool_:
    """Where values are missing. Infinite and huge ones are refused."""
    if values.min(initial=0) >= -LARGEST and values.max(initial=0) <= LARGEST:  # false with NaN
        return np.False_
    if len(huge := np.flatnonzero((np.abs(values) > LARGEST) & live)):
        what = "infinite" if np.isinf(values[huge[0]]) else f"beyond {LARGEST:g} in size"
        why = f"is {what}. Correct the cell, or empty it to have it counted as missing."
        raise chunk.refuse(name, huge[0], why)
    gaps = np.isnan(values) & live
    found.missing[name] += int(gaps.sum())
    return gaps


def _see_clusters(found: Survey, chunk: Chunk, name: str, keep: Mask) -> None:
    labels = Labels.of(chunk.columns[name])
    absent = np.array([label == MISSING_LEVEL for label in labels.names])[labels.places] & keep
    if absent.any():
        why = "is missing, but every row needs a group id (--data.cluster)."
        raise chunk.refuse(name, int(absent.argmax()), why)
    for label in labels.totals(keep):
        found.clusters.setdefault(label, len(found.clusters))


class _Totals:
    """Spreadsheets often end in a row of sums, which would outweigh all the data."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.last: dict[str, float] = {}
        self.where = ""

    def see(self, plan: Plan, chunk: Chunk, name: str, values: Floats) -> None:
        if not plan.source.typed:
            with np.errstate(all="ignore"):
                self.sums[name] += float(np.nansum(values))
            self.last[name] = float(values[-1])
            self.where = f"{chunk.file}, {chunk.where(chunk.size - 1)}"

    def refuse_total_row(self, plan: Plan, rows: int) -> None:
        filled = {name: last for name, last in self.last.items() if not np.isnan(last) and last}
        summed = [
            n for n, last in filled.items() if abs(self.sums[n] - 2 * last) < 1e-4 * abs(last)
        ]
        targets = {each.name for each in plan.targets}
        if rows > 5 and targets & set(summed) and 2 * len(summed) > len(filled):
            raise InputError(
                f"{self.where} is a row of totals: it holds the sum of the rows above in "
                f"{listing(summed)}. Delete it from the file."
            )


def row_notes(plan: Plan, found: Survey) -> list[Note]:
    """Count what was dropped or filled, and refuse a table with too little left."""
    name, notes = plan.source.name, []
    needed = {each.name for each in required(plan)}
    counts = [(column, cells) for column, cells in found.missing.most_common() if cells]
    lost = listing(f"{column} ({cells:,})" for column, cells in counts if column in needed)
    filled = listing(f"{column} ({cells:,})" for column, cells in counts if column not in needed)
    dropped = found.rows - found.used - found.weightless
    if any(each.free for each in plan.features) and found.incomplete > found.used:
        raise InputError(
            f"{name}: {dropped:,} of {found.rows:,} rows would be dropped for missing values, in "
            f"{lost}. Fill them in with --data.missing mean, or leave columns out with --data.drop."
        )
    if plan.targets and not found.used:
        why = f": values are missing in {lost}" if lost else ""
        why = ": every weight is zero" if found.weightless == found.rows > 0 else why
        raise InputError(f"{name} has no usable data rows{why}.")
    if dropped and plan.targets:
        message = f"Dropped {counted(dropped, 'row')} with missing values: {lost}."
        notes.append(Note("rows_dropped", message))
    elif dropped:
        message = f"No prediction for {counted(dropped, 'row')} with missing values: {lost}."
        notes.append(Note("rows_not_predicted", message))
    if filled:
        notes.append(Note("values_filled", f"Filled with the training mean: {filled}."))
    if found.weightless:
        notes.append(
            Note("zero_weights", f"Left out {counted(found.weightless, 'row')} of weight 0.")
        )
    return notes
