"""The degrees of freedom that absorbed effects use, counted as fixest counts them."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from lit_linreg.linalg.effects.sums import Integers, LevelSums

Sets = dict[tuple[int, int], tuple[Integers, Integers]]


@dataclass(frozen=True)
class Counts:
    """A singleton is a row that has an effect to itself. It is fitted exactly and tells nothing."""

    levels: list[int]  # of each column, in the training rows
    parameters: int  # independent effects, the bias among them
    singletons: int
    unnested: int  # the parameters that clustered errors count, in the rows other than singletons
    clusters: int | None  # that have such rows; of two ways, the fewer
    sets: int  # that no row connects; the most of any two columns, unless one is nested


def connected_sets(sums: LevelSums) -> Sets:
    """For each two columns, the number of each one's levels' set. Rows join levels into sets."""
    found = {}
    for (one, other), pairs in sums.pairs.items():
        height, size = pairs.shape[0], sum(pairs.shape)
        ends = np.pad(pairs.indptr, (0, size - height), mode="edge")
        graph = sparse.csr_array((pairs.data, pairs.indices + height, ends), shape=(size, size))
        labels = connected_components(graph, directed=False)[1].astype(np.int64)
        found[one, other] = (labels[:height], labels[height:])
        found[other, one] = (labels[height:], labels[:height])
    return found


def count_effects(sums: LevelSums, sets: Sets) -> Counts:
    rows = [each.rows for each in sums.members]
    others, cluster_rows = _without_singletons(sums)
    unnested = [column for column, each in enumerate(sums.members) if not each.nested]
    levels = [int(np.count_nonzero(each)) for each in rows]
    counted = {pair: _count_sets(sets[pair], rows[pair[0]]) for pair in sums.pairs}
    apart = [
        count for (one, other), count in counted.items() if count < min(levels[one], levels[other])
    ]
    return Counts(
        levels=levels,
        parameters=_rank(dict(enumerate(rows)), sets),
        singletons=int(rows[0].sum() - others[0].sum()),
        unnested=max(1, _rank({column: others[column] for column in unnested}, sets)),
        clusters=min((int(np.count_nonzero(each)) for each in cluster_rows), default=None),
        sets=max(apart, default=1),
    )


def _rank(rows: dict[int, Integers], sets: Sets) -> int:
    """Each set that a column forms with a larger one makes one of its effects redundant.

    That is exact for two columns. Further ones may have more, which makes errors a little large.
    """
    order = sorted(rows, key=lambda column: -np.count_nonzero(rows[column]))
    rank = 0
    for place, column in enumerate(order):
        shared = (_count_sets(sets[column, other], rows[column]) for other in order[:place])
        rank += int(np.count_nonzero(rows[column])) - max(shared, default=0)
    return rank


def _count_sets(labels: tuple[Integers, Integers], rows: Integers) -> int:
    return len(np.unique(labels[0][rows > 0]))


def _without_singletons(sums: LevelSums) -> tuple[list[Integers], list[Integers]]:
    """The rows of each level and of each cluster. Taking out one singleton can make another."""
    columns = len(sums.members)
    rows = [each.copy() for each in [*(each.rows for each in sums.members), *sums.cluster_rows]]
    code_sums = [each.code_sums.copy() for each in sums.members]
    suspects = [np.flatnonzero(each == 1) for each in rows[:columns]]
    while any(map(len, suspects)):
        for column in range(columns):
            alone = np.unique(suspects[column])
            codes = code_sums[column][:, alone[rows[column][alone] == 1]]  # (all codes, rows)
            for counts, own in zip(rows, codes, strict=True):
                np.subtract.at(counts, own, 1)
            for other in range(columns):
                np.subtract.at(code_sums[other].T, codes[other], codes.T)
                suspects[other] = np.append(suspects[other], codes[other])
            suspects[column] = suspects[column][:0]
    return rows[:columns], rows[columns:]
