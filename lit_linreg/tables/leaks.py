"""Splits whose scores would flatter: a group on both sides, or training on the future."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_linreg.errors import Note, listing
from lit_linreg.tables.segments import Segments
from lit_linreg.tables.split import Indices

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
