"""A table's segments, from the column of --data.split_by, and the notes on them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_linreg.errors import InputError, Note
from lit_linreg.tables.cells.reading import Floats, Reading
from lit_linreg.tables.formats.part import Chunk
from lit_linreg.tables.groups import Groups, read_groups
from lit_linreg.tables.keyed_splits import by_group, by_time
from lit_linreg.tables.leaks import backwards_notes, cluster_notes
from lit_linreg.tables.plan import Plan
from lit_linreg.tables.segments import Segments
from lit_linreg.tables.split import Indices, Split
from lit_linreg.tables.survey import Survey


def table_segments(plan: Plan, found: Survey, split: Split, scratch: Path) -> Segments:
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


def split_notes(plan: Plan, found: Survey, segments: Segments) -> list[Note]:
    notes = []
    # An absorbed group has to be on both sides, to be scored with its own effect.
    if plan.clusters and plan.clusters[0] not in plan.absorbed:
        clusters = found.groups[plan.clusters[0].name]
        notes += cluster_notes(segments, len(clusters.ids), _codes(plan, found, clusters))
    if dates := [each for each in plan.features if each.kind == "date"]:
        notes += backwards_notes(segments, _dates(plan, found, dates))
    return notes


def _used(
    plan: Plan, found: Survey, names: Sequence[str]
) -> Iterator[tuple[Chunk, Indices, Indices]]:
    return found.used_rows(plan.source.chunks(names, "Splitting"))


def _times(plan: Plan, found: Survey, key: Reading) -> Iterator[Floats]:
    for chunk, chosen, _ in _used(plan, found, [key.name]):
        times = key.values(chunk)[chosen]
        if len(gaps := np.flatnonzero(~np.isfinite(times))):
            why = "is no time, but every row needs one (--data.split_by)."
            raise chunk.refuse(key.name, chosen[gaps[0]], why)
        yield times


def _codes(plan: Plan, found: Survey, groups: Groups) -> Iterator[tuple[Indices, NDArray[Any]]]:
    for chunk, chosen, row in _used(plan, found, [groups.reading.name]):
        yield row, groups.encode(chunk, chosen)


def _dates(
    plan: Plan, found: Survey, dates: list[Reading]
) -> Iterator[tuple[Indices, dict[str, Floats]]]:
    for chunk, chosen, row in _used(plan, found, [each.name for each in dates]):
        yield row, {each.name: each.values(chunk)[chosen] for each in dates}
