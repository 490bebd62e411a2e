"""Which rows of a table can be used."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import xxhash

from lit_linreg.errors import Note, listing
from lit_linreg.linalg.rows import Ranks
from lit_linreg.tables.cells.reading import Reading
from lit_linreg.tables.checking import Checked, Mask, Rider, check_columns, gaps_in, weighty_rows
from lit_linreg.tables.formats.part import Chunk
from lit_linreg.tables.groups import ABSORB, Groups, read_groups
from lit_linreg.tables.names import fold
from lit_linreg.tables.plan import Plan
from lit_linreg.tables.sharing import gathered
from lit_linreg.tables.split import Indices
from lit_linreg.terms.provenance import Stretch
from lit_linreg.terms.schema import MOST_TERMS

ChunkKey = tuple[str, int]  # its file, and its first row there


@dataclass
class _Count:
    """Of some chunks."""

    stretches: dict[ChunkKey, Stretch] = field(default_factory=dict)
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
class Survey:
    columns: dict[str, Checked]
    stretches: dict[ChunkKey, Stretch]  # the used rows of each chunk, in the order of the input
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


def required(plan: Plan) -> list[Reading]:
    """The columns that a row is dropped without."""
    numbers = [each for each in plan.features if each.kind != "label" and plan.missing != "mean"]
    return [*plan.targets, *filter(None, [plan.weight]), *numbers]


def survey(plan: Plan, ranks: Ranks, rider: Rider | None = None) -> Survey:
    """Every one of `ranks` must call this. They check a share of the columns, then of the rows."""
    columns, outline = check_columns(plan, ranks, rider)
    _leave_out_empty(plan, columns)
    count, *others = gathered(ranks, lambda: _count_rows(plan, columns, ranks))
    for other in others:
        count.merge(other)
    stretches, before, used = {}, {}, 0
    for chunk in outline:
        key = (chunk.file, chunk.first)
        stretches[key] = count.stretches.get(key) or Stretch(*key, chunk.size, used=chunk.size)
        before[key] = used
        used += stretches[key].used
    return Survey(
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


def _read_groups(plan: Plan, stretches: dict[ChunkKey, Stretch]) -> dict[str, Groups]:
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
                has_room = label in seen or len(seen) < 2 * MOST_TERMS  # even in a column of ids
                seen[label if has_room else "..."] += int(rows)
        count.stretches[chunk.file, chunk.first] = Stretch.of(chunk.file, chunk.first, used)
        count.weightless += int((kept & ~live).sum())
        count.incomplete += int((wanted & ~used).sum())
    return count


def _complete_rows(
    plan: Plan, chunk: Chunk, with_gaps: list[Reading], live: Mask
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
