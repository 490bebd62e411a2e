"""One pass that sums the rows of each level, and the weight of each pair of levels.

The degrees of freedom that absorbed effects use, counted as fixest counts them.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from lit_linreg.engine.linalg.rows import Batch, Rows, zeros
from lit_linreg.engine.linalg.single_group import SingleGroupTerms

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
WAITING_PAIRS = 2**22  # before repeated ones are merged


@dataclass(frozen=True)
class Membership:
    """Of one absorbed column, for each level. A level of one row has that row's own codes here."""

    rows: Integers  # (levels,)
    code_sums: Integers  # (absorbed columns + ways of clustering, levels)
    nested: bool  # whether, for some way of clustering, every level lies in one cluster


@dataclass(frozen=True)
class LevelSums:
    """Over all ranks. The values are the terms and then the targets, less their means."""

    mean: Floats  # (c,)
    squares: Floats  # (c,) weighted
    weights: list[Floats]  # for each absorbed column, (levels,)
    totals: list[Floats]  # likewise, (levels, c): the weighted sums of the values
    pairs: dict[tuple[int, int], sparse.csr_array]  # for each two columns, the earlier one first
    members: list[Membership]
    cluster_rows: list[Integers]  # for each way of clustering, (clusters,)
    in_one_row: Tensor  # (terms,) whether each is zero outside a single row
    in_one_cluster: Tensor  # likewise, for any way of clustering

    def between(self, one: int, other: int) -> sparse.csr_array:
        """The weight of the rows of each level of `one` and each level of `other`."""
        return self.pairs[one, other] if one < other else self.pairs[other, one].T.tocsr()


def sum_levels(rows: Rows, levels: list[int], clusters: list[int]) -> LevelSums:
    """The rows' codes are below these counts. Every rank must call this."""
    ranks, width = rows.ranks, rows.terms + rows.targets
    # Here a row of a matrix is a term, a target or, last, the weight. Scattering is far quicker so.
    totals = [rows.zeros(width + 1, count) for count in levels]
    squares = rows.zeros(width)
    origin: Tensor | None = None  # a row to measure from, so that offsets cost no digits
    codes = _CodeSums(levels, clusters)
    by_row, by_cluster = SingleGroupTerms(rows), [SingleGroupTerms(rows) for _ in clusters]
    for block in rows.pieces():
        assert block.levels is not None
        assert block.row is not None
        values = torch.cat([block.x.T, block.y.T, block.y.new_ones(1, len(block.y))])
        origin = values[:-1, 0].clone() if origin is None else origin
        values[:-1] -= origin[:, None]
        weighted = values if block.weight is None else values * block.weight
        for total, own in zip(totals, block.levels.T, strict=True):
            total.scatter_add_(1, own.long().expand_as(weighted), weighted)
        squares += values.mul_(weighted).sum(1)[:-1]
        codes.add(block)
        by_row.add(block.x, block.row)
        if block.cluster is not None:
            for way, own in zip(by_cluster, block.cluster.reshape(len(block.x), -1).T, strict=True):
                way.add(block.x, own)

    origin = zeros(width) if origin is None else origin.cpu()
    totals = [total.cpu() for total in totals]
    own = totals[0].sum(1)
    whole = ranks.sum(torch.cat([own[:-1] + own[-1] * origin, own[-1:]]))
    mean = whole[:-1] / whole[-1]
    shift = origin - mean
    squares = ranks.sum(squares.cpu() + shift * (2 * own[:-1] + own[-1] * shift))
    for place, total in enumerate(totals):
        total[:-1].addr_(shift, total[-1].clone())
        totals[place] = ranks.sum(total)
    pairs, members, cluster_rows = codes.merged(rows)
    in_one_row = by_row.only_groups() >= 0
    in_one_cluster = in_one_row.clone()
    for way in by_cluster:
        in_one_cluster |= way.only_groups() >= 0
    return LevelSums(
        mean=mean.numpy(),
        squares=squares.clamp(min=0).numpy(),
        weights=[total[-1].numpy().copy() for total in totals],
        totals=[total[:-1].T.numpy() for total in totals],
        pairs=pairs,
        members=members,
        cluster_rows=cluster_rows,
        in_one_row=in_one_row,
        in_one_cluster=in_one_cluster,
    )


class _CodeSums:
    """What follows from the codes and the weights alone. It is sparse, so it stays on the CPU."""

    def __init__(self, levels: list[int], clusters: list[int]) -> None:
        ways = len(clusters)
        self._rows = [np.zeros(count, np.int64) for count in [*levels, *clusters]]
        self._sums = [np.zeros((len(levels) + ways, count), np.int64) for count in levels]
        self._highest = [np.zeros((ways, count), np.int64) for count in levels]  # cluster codes
        self._pairs = {
            (one, other): sparse.csr_array((levels[one], levels[other]))
            for one, other in combinations(range(len(levels)), 2)
        }
        self._waiting: list[tuple[Tensor, Tensor | None]] = []  # rows' levels and weights

    def add(self, block: Batch) -> None:
        assert block.levels is not None
        parts = [part for part in (block.levels, block.cluster) if part is not None]
        codes = torch.cat([part.reshape(len(part), -1).T for part in parts]).long().cpu().numpy()
        for rows, own in zip(self._rows, codes, strict=True):
            np.add.at(rows, own, 1)
        for sums, highest, own in zip(self._sums, self._highest, codes, strict=False):
            for total, other in zip(sums, codes, strict=True):
                np.add.at(total, own, other)
            for most, cluster in zip(highest, codes[len(self._sums) :], strict=True):
                np.maximum.at(most, own, cluster)
        if self._pairs:
            self._waiting.append((block.levels, block.weight))
            if sum(len(levels) for levels, _ in self._waiting) > WAITING_PAIRS:
                self._add_waiting()

    def merged(
        self, rows: Rows
    ) -> tuple[dict[tuple[int, int], sparse.csr_array], list[Membership], list[Integers]]:
        def summed(part: Integers) -> Integers:
            return rows.ranks.sum(torch.from_numpy(part)).numpy()

        self._add_waiting()
        pairs = {}
        for key, own in self._pairs.items():
            first, *others = rows.ranks.collect(own)
            pairs[key] = sum(others, start=first)
        counts, columns = list(map(summed, self._rows)), len(self._sums)
        members = []
        for count, own_sums, own_highest in zip(counts, self._sums, self._highest, strict=False):
            sums, highest = summed(own_sums), np.max(rows.ranks.collect(own_highest), axis=0)
            # Codes that average their own highest are all the same.
            nested = bool((sums[columns:] == count * highest).all(axis=1).any())
            members.append(Membership(count, sums, nested))
        return pairs, members, counts[columns:]

    def _add_waiting(self) -> None:
        if not self._waiting:
            return
        levels, weights = zip(*self._waiting, strict=True)
        self._waiting = []
        codes = np.concatenate([each.cpu().numpy().T for each in levels], axis=1, dtype=np.int32)
        if weights[0] is None:
            weight = np.ones(codes.shape[1])
        else:
            weight = np.concatenate([each.cpu().numpy() for each in weights])
        for (one, other), known in self._pairs.items():
            new = sparse.csr_array((weight, (codes[one], codes[other])), shape=known.shape)
            self._pairs[one, other] = known + new if known.nnz else new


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
