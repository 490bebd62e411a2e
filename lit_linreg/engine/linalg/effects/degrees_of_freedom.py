"""Counting the degrees of freedom that absorbed effects use, as R's fixest does.

Two absorbed columns form a bipartite graph, in which each row is an edge between its two levels.
The graph's connected components are called *connected sets*. Within a set, a constant can be added
to one column's effects and subtracted from the other's, so each set makes one effect redundant.

A *singleton* is a row that is alone in one of its levels. That level's effect fits it exactly, so
it says nothing about the slopes or the noise, and standard errors leave it out.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from lit_linreg.engine.array_types import Integers
from lit_linreg.engine.linalg.effects.level_sums import LevelSums

# For absorbed columns (i, j): the connected set of each level of i, and of each level of j.
Sets = dict[tuple[int, int], tuple[Integers, Integers]]


@dataclass(frozen=True)
class Counts:
    """The counts that standard errors and notes need about the absorbed effects.

    Attributes:
        levels: The number of levels that each absorbed column has in the training rows.
        parameters: The number of independent effects, including the bias.
        singletons: The number of singleton rows, including those that removing others leaves alone.
        unnested: The number of parameters that clustered errors count. It leaves out singletons,
            and columns that are nested within clusters.
        clusters: The number of clusters with rows other than singletons, or None with no clusters.
            With two-way clustering it is the smaller of the two numbers.
        sets: The most connected sets that any two columns form. A pair is skipped if one of its
            columns is nested in the other.
    """

    levels: list[int]
    parameters: int
    singletons: int
    unnested: int
    clusters: int | None
    sets: int


def connected_sets(sums: LevelSums) -> Sets:
    """Label each level with its connected set, for every pair of absorbed columns in each order."""
    sets = {}
    for (one, other), pairs in sums.pairs.items():
        # The graph's nodes are the levels of `one`, followed by the levels of `other`.
        height = pairs.shape[0]
        nodes = sum(pairs.shape)
        row_starts = np.pad(pairs.indptr, (0, nodes - height), mode="edge")
        edges = (pairs.data, pairs.indices + height, row_starts)
        graph = sparse.csr_array(edges, shape=(nodes, nodes))
        labels = connected_components(graph, directed=False)[1].astype(np.int64)
        sets[one, other] = (labels[:height], labels[height:])
        sets[other, one] = (labels[height:], labels[:height])
    return sets


def count_effects(sums: LevelSums, sets: Sets) -> Counts:
    """Count the levels, independent effects, singletons, clusters and connected sets."""
    rows = [each.rows for each in sums.members]
    kept_rows, kept_cluster_rows = _without_singletons(sums)
    unnested = [column for column, each in enumerate(sums.members) if not each.nested]
    levels = [int(np.count_nonzero(each)) for each in rows]
    set_counts = {pair: _count_sets(sets[pair], rows[pair[0]]) for pair in sums.pairs}
    # If a pair has as many sets as one column has levels, the other column is nested in that one.
    crossed_set_counts = [
        count
        for (one, other), count in set_counts.items()
        if count < min(levels[one], levels[other])
    ]
    return Counts(
        levels=levels,
        parameters=_rank(dict(enumerate(rows)), sets),
        singletons=int(rows[0].sum() - kept_rows[0].sum()),
        unnested=max(1, _rank({column: kept_rows[column] for column in unnested}, sets)),
        clusters=min((int(np.count_nonzero(each)) for each in kept_cluster_rows), default=None),
        sets=max(crossed_set_counts, default=1),
    )


def _rank(rows: dict[int, Integers], sets: Sets) -> int:
    """Return the matrix rank of the dummies of some absorbed columns.

    `rows` maps the position of each of those columns to the number of rows in each of its levels.

    Each column adds its levels, minus the most connected sets that it forms with a larger column.
    That is exact for two columns. With more it can overcount, which makes standard errors a little
    too large.
    """
    largest_first = sorted(rows, key=lambda column: -np.count_nonzero(rows[column]))
    rank = 0
    for position, column in enumerate(largest_first):
        larger = largest_first[:position]
        redundant = (_count_sets(sets[column, other], rows[column]) for other in larger)
        rank += int(np.count_nonzero(rows[column])) - max(redundant, default=0)
    return rank


def _count_sets(labels: tuple[Integers, Integers], rows: Integers) -> int:
    """Count the connected sets of a pair of columns, given the pair's entry in `Sets`.

    `rows` is the number of rows in each level of the first column. Empty levels are ignored.
    """
    return len(np.unique(labels[0][rows > 0]))


def _without_singletons(sums: LevelSums) -> tuple[list[Integers], list[Integers]]:
    """Return the number of rows in each level and in each cluster once singletons are removed.

    Removing a singleton can leave another row alone in its level, so this repeats until none is
    left. A singleton's other levels are read from `Membership.code_sums`.
    """
    columns = len(sums.members)
    rows = [each.rows.copy() for each in sums.members]
    cluster_rows = [each.copy() for each in sums.cluster_rows]
    code_sums = [each.code_sums.copy() for each in sums.members]
    candidates = [np.flatnonzero(each == 1) for each in rows]
    while any(map(len, candidates)):
        for column in range(columns):
            levels = np.unique(candidates[column])
            alone = levels[rows[column][levels] == 1]
            codes = code_sums[column][:, alone]  # (absorbed + cluster columns, singletons)
            for counts, own in zip([*rows, *cluster_rows], codes, strict=True):
                np.subtract.at(counts, own, 1)
            for other in range(columns):
                np.subtract.at(code_sums[other].T, codes[other], codes.T)
                candidates[other] = np.append(candidates[other], codes[other])
            candidates[column] = candidates[column][:0]
    return rows, cluster_rows
