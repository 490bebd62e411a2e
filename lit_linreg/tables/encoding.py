"""From surveyed chunks to encoded rows: learning the schema, and applying it."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_linreg.errors import Note, counted, listing
from lit_linreg.linalg.rows import Ranks
from lit_linreg.tables.cells.labels import UNSEEN, Codes, Labels, sorted_levels
from lit_linreg.tables.formats.part import Chunk
from lit_linreg.tables.names import fold
from lit_linreg.tables.plan import Plan
from lit_linreg.tables.split import Indices, Split
from lit_linreg.tables.survey import Survey, required, usable
from lit_linreg.terms.schema import Column, Schema, level_name

# "numbers" (n, any) and "y" (n, k) in float64, "codes" (n, label columns) in int32, "row" (n,),
# and perhaps "weight" and "cluster" (n,).
Packed = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Surveyed:
    """A table whose usable rows are known, so that any split of it can be read in a stream."""

    plan: Plan
    found: Survey
    split: Split

    def select(
        self, names: Sequence[str], span: range, doing: str, ranks: Ranks | None = None
    ) -> Iterator[tuple[Chunk, Indices, Indices]]:
        """Each chunk, the places in it of the rows of `span`, and their numbers among all used."""
        plan, found = self.plan, self.found
        deciding = [e.name for e in required(plan) if e is plan.weight or found.missing[e.name]]
        for chunk in plan.source.chunks(list(dict.fromkeys([*names, *deciding])), doing, ranks):
            chosen = np.flatnonzero(usable(plan, found, chunk))
            row = found.before[chunk.file, chunk.first] + np.arange(len(chosen))
            if len(span) < found.used:
                places = self.split.places(row, found.used)
                inside = (places >= span.start) & (places < span.stop)
                chosen, row = chosen[inside], row[inside]
            yield chunk, chosen, row

    def learn_schema(self) -> Schema:
        """Levels, their shares and means, from the training rows alone."""
        plan = self.plan
        learned = [e for e in plan.features if e.kind == "label" or plan.missing == "mean"]
        levels: dict[str, Counter[str]] = defaultdict(Counter)
        sums = {each.name: np.zeros(2) for each in learned}  # of weight * value, and of weight
        train = self.split.spans(self.found.used)["train"]
        passing = self.select(list(sums), train, "Finding levels and means") if learned else ()
        for chunk, chosen, _ in passing:
            weight = np.zeros(chunk.size)
            weight[chosen] = 1 if plan.weight is None else plan.weight.values(chunk)[chosen]
            for reading in learned:
                if reading.kind == "label":
                    levels[reading.name].update(
                        Labels.of(chunk.columns[reading.name]).totals(weight)
                    )
                else:
                    values = reading.values(chunk)
                    known = (weight > 0) & ~np.isnan(values)
                    sums[reading.name] += (weight[known] @ values[known], weight[known].sum())
        columns = []
        for each in plan.features:
            if each.kind == "label":
                weights, names = levels[each.name], sorted_levels(levels[each.name])
                shares = tuple(weights[name] / weights.total() for name in names)
                columns.append(Column(each.name, "label", levels=names, shares=shares))
            else:
                total, weight_sum = sums.get(each.name, (0, 0))
                fill = float(total / (weight_sum or 1)) if each.name in sums else None
                columns.append(Column(each.name, each.kind, fill, each.day_first))
        weight_name = None if plan.weight is None else plan.weight.name
        return Schema(
            tuple(columns), tuple(e.name for e in plan.targets), weight_name, plan.cluster
        )

    def packed(
        self, schema: Schema, doing: str, span: range, ranks: Ranks | None = None
    ) -> Iterator[Packed]:
        codes = [Codes(column.levels) for column in schema.labels]
        for chunk, chosen, row in self.select(self.plan.names, span, doing, ranks):
            if len(chosen):
                yield self.encode(schema, codes, chunk, chosen) | {"row": row}

    def encode(self, schema: Schema, codes: list[Codes], chunk: Chunk, chosen: Indices) -> Packed:
        plan = self.plan
        pairs = zip(plan.features, schema.columns, strict=True)
        numeric = [(reading, column.fill) for reading, column in pairs if column.kind != "label"]
        numeric += [(reading, None) for reading in plan.targets]
        # Filled by column, as Arrow holds them. Its pool reuses memory, which spares page faults.
        room = pa.allocate_buffer(8 * len(numeric) * len(chosen))
        numbers = np.frombuffer(room, np.float64).reshape(len(numeric), len(chosen))
        for values, (reading, fill) in zip(numbers, numeric, strict=True):
            if len(chosen) == chunk.size:
                values[:] = reading.values(chunk)
            else:
                reading.values(chunk).take(chosen, out=values, mode="clip")
            if fill is not None and self.found.missing[reading.name]:
                values[np.isnan(values)] = fill
        coded = np.empty((len(chosen), len(codes)), dtype=np.int32)
        for place, column in enumerate(schema.labels):
            coded[:, place] = codes[place].encode(Labels.of(chunk.columns[column.name]))[chosen]
        features = len(numeric) - len(plan.targets)
        packed: Packed = {
            "numbers": numbers[:features].T,
            "y": numbers[features:].T,
            "codes": coded,
        }
        if plan.weight is not None:
            packed["weight"] = plan.weight.values(chunk)[chosen]
        if plan.cluster is not None:
            labels = Labels.of(chunk.columns[plan.cluster])
            known = [self.found.clusters.get(name, UNSEEN) for name in labels.names]
            packed["cluster"] = np.array(known, dtype=np.int32)[labels.places[chosen]]
        return packed


def level_notes(schema: Schema, found: Survey) -> list[Note]:
    unseen, alike = [], []
    for column in schema.labels:
        codes, spellings = Codes(column.levels), defaultdict(list)
        new = {name: n for name, n in found.labels[column.name].items() if codes[name] == UNSEEN}
        if new:
            examples = listing(map(level_name, new), 3)
            unseen.append(f"{column.name} ({counted(sum(new.values()), 'row')}: {examples})")
        for level in column.levels:
            spellings[fold(unicodedata.normalize("NFKC", level)).rstrip(".")].append(level)
        alike += [f"{column.name} ({' / '.join(s)})" for s in spellings.values() if len(s) > 1]
    notes = []
    if alike:
        message = f"Labels that differ only in case or marks are separate levels: {listing(alike)}."
        notes.append(Note("labels_differ_in_case", message))
    if unseen:
        message = (
            "Levels unseen in the training rows are predicted at their column's average effect: "
            f"{listing(unseen)}."
        )
        notes.append(Note("unseen_levels", message))
    return notes
