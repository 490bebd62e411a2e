"""From surveyed chunks to encoded rows: learning the schema, and applying it.

Summing the training rows in the pass that checks them, which spares a large table one pass.
"""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_linreg.engine.linalg.arrays import as_tensor
from lit_linreg.engine.linalg.gram import Gram, shifted_gram
from lit_linreg.engine.linalg.ranks import gathered
from lit_linreg.engine.linalg.rows import Batch, Ranks, Rows
from lit_linreg.engine.tables.cells.labels import Codes, merged_spellings, sorted_levels
from lit_linreg.engine.tables.cells.parser import ColumnParser, Floats
from lit_linreg.engine.tables.expressions import ChunkCells
from lit_linreg.engine.tables.plan import Plan
from lit_linreg.engine.tables.readers.chunk import Chunk, fold
from lit_linreg.engine.tables.scan import Scan
from lit_linreg.engine.tables.split import Indices, Segments, Split
from lit_linreg.engine.terms.fixed_effects import UNSEEN, Ids, unseen_levels
from lit_linreg.engine.terms.formula import MISSING_LEVEL, level_name
from lit_linreg.engine.terms.schema import Column, Schema
from lit_linreg.errors import Note, counted, listing

# "numbers" (n, any) and "y" (n, k) in float64, "codes" (n, label columns) in int32, "row" (n,),
# and perhaps "weight" (n,), "cluster" (n,) or (n, 2), and "levels" (n, absorbed columns).
EncodedRows = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class ScannedTable:
    """A table whose usable rows are known, so that any split of it can be read in a stream."""

    plan: Plan
    found: Scan
    segments: Segments

    @property
    def absorbed_ids(self) -> list[Ids]:
        return [self.found.groups[each.name].ids for each in self.plan.absorbed]

    def select(
        self, names: Sequence[str], span: range, doing: str, ranks: Ranks | None = None
    ) -> Iterator[tuple[Chunk, Indices, Indices]]:
        """Each chunk, the places in it of the rows of `span`, and their numbers among all used."""
        chunks = self.plan.source.chunks(names, doing, ranks)
        for chunk, chosen, row in self.found.used_rows(chunks):
            (inside,) = self.segments.within(row, [span])
            yield chunk, chosen[inside], row[inside]

    def learn_schema(self, ranks: Ranks) -> Schema:
        """Levels, their shares and means, from the training rows alone, which `ranks` share.

        A formula is still a draft.
        """
        plan = self.plan
        shares = gathered(ranks, lambda: self._training_sums(ranks))
        columns = []
        for each in plan.features:
            sums = Counter[str]()
            for share in shares:
                sums.update(share[each.name])
            if each.kind == "label":
                weights = merged_spellings(sums)
                levels = sorted_levels(weights)
                fractions = tuple(weights[level] / weights.total() for level in levels)
                columns.append(Column(each.name, "label", levels=levels, shares=fractions))
            else:
                fill = sums["values"] / (sums["weights"] or 1) if plan.missing == "mean" else None
                columns.append(Column(each.name, each.kind, fill, each.day_first))
        targets = plan.targets if plan.formula is None else plan.formula.targets
        others = [] if plan.formula is None else list(plan.targets)
        others += [] if plan.where is None else plan.where.readings
        return Schema(
            columns=tuple(columns),
            targets=tuple(each.name for each in targets),
            sample_weight=None if plan.weight is None else plan.weight.name,
            cluster=",".join(each.name for each in plan.clusters) or None,
            notations={each.name: each.notation for each in [*plan.absorbed, *plan.readings]},
            absorbed=tuple(each.name for each in plan.absorbed),
            formula=plan.formula,
            where=None if plan.where is None else plan.where.text,
            other_columns=tuple(Column(e.name, e.kind, day_first=e.day_first) for e in others),
        )

    def _training_sums(self, ranks: Ranks) -> dict[str, Counter[str]]:
        """By feature: the weight of each label, or the weighted "values" and their "weights"."""
        plan = self.plan
        sums: dict[str, Counter[str]] = defaultdict(Counter)
        learned = [each for each in plan.features if each.kind == "label" or plan.missing == "mean"]
        if not learned:
            return sums
        names = [each.name for each in [*learned, plan.weight] if each]
        train = self.segments.spans["train"]
        for chunk, chosen, _ in self.select(names, train, "Finding levels and means", ranks):
            weight = np.zeros(chunk.size)
            weight[chosen] = 1 if plan.weight is None else plan.weight.values(chunk)[chosen]
            for reading in learned:
                if reading.kind == "label":
                    found = reading.labels(chunk).totals(weight)
                else:
                    values = reading.values(chunk)
                    known = (weight > 0) & ~np.isnan(values)
                    total = float(weight[known] @ values[known])
                    found = {"values": total, "weights": float(weight[known].sum())}
                sums[reading.name].update(found)
        return sums

    def packed(
        self, schema: Schema, doing: str, spans: Sequence[range], ranks: Ranks | None = None
    ) -> Iterator[EncodedRows]:
        """From each chunk, its rows of each of `spans` in turn, if it has any."""
        codes = [Codes(column.levels) for column in schema.labels]
        chunks = self.plan.source.chunks(self.plan.names, doing, ranks)
        for chunk, chosen, row in self.found.used_rows(chunks):
            groups = self.segments.within(row, spans)
            if not len(order := np.concatenate(groups)):
                continue
            packed = self.encode(schema, codes, chunk, chosen[order]) | {"row": row[order]}
            for start, end in pairwise(accumulate(map(len, groups), initial=0)):
                if end > start:
                    yield {key: part[start:end] for key, part in packed.items()}

    def encode(
        self, schema: Schema, codes: list[Codes], chunk: Chunk, chosen: Indices
    ) -> EncodedRows:
        plan = self.plan
        pairs = zip(plan.features, schema.columns, strict=True)
        numeric = [(reading, column.fill) for reading, column in pairs if column.kind != "label"]
        features = len(numeric)
        if schema.formula is None:
            numeric += [(reading, None) for reading in plan.targets]
        numbers = stacked_values([reading for reading, _ in numeric], chunk, chosen)
        for values, (reading, fill) in zip(numbers, numeric, strict=True):
            if fill is not None and self.found.columns[reading.name].missing:
                values[np.isnan(values)] = fill
        coded = np.empty((len(chosen), len(codes)), dtype=np.int32)
        labelled = [reading for reading in plan.features if reading.kind == "label"]
        for place, reading in enumerate(labelled):
            coded[:, place] = codes[place].encode(reading.labels(chunk))[chosen]
        packed: EncodedRows = {
            "numbers": numbers[:features].T,
            "y": numbers[features:].T,
            "codes": coded,
        }
        if schema.formula is not None and plan.targets:
            cells = ChunkCells(plan.targets, chunk, chosen)
            packed["y"] = np.stack([cells.value(each.value) for each in schema.formula.targets]).T
        if plan.weight is not None:
            packed["weight"] = plan.weight.values(chunk)[chosen]
        groups = {name: each.encode(chunk, chosen) for name, each in self.found.groups.items()}
        if plan.absorbed:
            packed["levels"] = np.column_stack([groups[each.name] for each in plan.absorbed])
        if ways := [groups[each.name] for each in plan.clusters]:
            packed["cluster"] = ways[0] if len(ways) == 1 else np.column_stack(ways)
        return packed


def stacked_values(readings: Sequence[ColumnParser], chunk: Chunk, chosen: Indices) -> Floats:
    """Shaped (columns, chosen rows), as Arrow holds them."""
    # Its pool reuses memory, which spares page faults.
    room = pa.allocate_buffer(8 * len(readings) * len(chosen))
    stacked = np.frombuffer(room, np.float64).reshape(len(readings), len(chosen))
    as_they_are = np.array_equal(chosen, np.arange(chunk.size))
    for values, reading in zip(stacked, readings, strict=True):
        if as_they_are:
            values[:] = reading.values(chunk)
        else:
            reading.values(chunk).take(chosen, out=values, mode="clip")
    return stacked


def level_notes(schema: Schema, found: Scan, made: dict[str, dict[str, int]]) -> list[Note]:
    """`made` has the rows of each unseen level of the labels that a formula makes of numbers."""
    unseen, alike, sparse = dict(made), [], []
    for column in schema.labels:
        codes, spellings = Codes(column.levels), defaultdict(list)
        if schema.formula is None or column.name in schema.formula.levels:
            rows = found.labels[column.name]
            unseen[column.name] = {name: n for name, n in rows.items() if codes[name] == UNSEEN}
        for level in column.levels:
            key = fold(unicodedata.normalize("NFKC", level)).rstrip(".")
            spellings[key.zfill(32) if key.isdigit() else key].append(level)
        alike += [f"{column.name} ({' / '.join(s)})" for s in spellings.values() if len(s) > 1]
        if _written_once(found.labels[column.name]):
            sparse.append(column.name)
    notes = []
    if sparse:
        message = (
            f"In {listing(sparse)}, each label occurs once and most cells are empty. If a label "
            "holds for the rows below it, as in merged cells, fill it down."
        )
        notes.append(Note("merged_cells", message))
    if alike:
        message = (
            "Labels that differ only in case, marks or leading zeros are separate levels: "
            f"{listing(alike)}."
        )
        notes.append(Note("labels_differ_in_case", message))
    shown = [
        f"{name} ({counted(sum(rows.values()), 'row')}: {listing(map(level_name, rows), 3)})"
        for name, rows in unseen.items()
        if rows
    ]
    return [*notes, *unseen_levels(shown)]


def _written_once(rows: Counter[str]) -> bool:
    named = [count for label, count in rows.items() if label != MISSING_LEVEL]
    return 1 < len(named) == sum(named) <= rows[MISSING_LEVEL]


class EarlySums:
    """A guess that every row will be used. Only then is the split known before the survey."""

    def __init__(self, plan: Plan, split: Split) -> None:
        self._plan = plan
        self._split = split
        self.gram: Gram | None = None  # once the guess has proved right

    @property
    def possible(self) -> bool:
        """Whether the terms are the columns as they are, with nothing to learn or leave out."""
        plan = self._plan
        learns = plan.formula is not None or any(each.kind == "label" for each in plan.features)
        return not (learns or plan.absorbed or plan.deciding) and not self._split.is_keyed

    def take(self, chunks: Iterable[Chunk]) -> None:
        """`chunks` end early where a value is missing."""
        sizes: list[int] = []
        rows = Rows(
            read=partial(self._blocks, chunks, sizes),
            terms=len(self._plan.features),
            targets=len(self._plan.targets),
        )
        gram = shifted_gram(rows)
        if sum(sizes) == self._plan.source.rows:
            self.gram = gram

    def _blocks(self, chunks: Iterable[Chunk], sizes: list[int]) -> Iterator[Batch]:
        plan, before = self._plan, 0
        for chunk in chunks:
            row = before + np.arange(chunk.size)
            train = self._split.members(row, plan.source.rows or 0)["train"]
            values = as_tensor(stacked_values([*plan.features, *plan.targets], chunk, train)).T
            yield Batch(x=values[:, : len(plan.features)], y=values[:, len(plan.features) :])
            before += chunk.size
            sizes.append(chunk.size)
