"""One pass over the rows that collects all that the fixed effects depend on.

With D the dummies of the absorbed columns, W the sample weights and V the terms and targets, the
effects solve the normal equations D'WD effects = D'WV. The diagonal of D'WD is the total sample
weight of each level's rows, the rest of it is that of the rows that have both of two levels, and
D'WV is each level's weighted totals. These sums grow with the levels and their distinct pairs, and
not with the rows.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from lit_linreg.engine.array_types import Floats, Integers
from lit_linreg.engine.linalg.rows import Batch, Rows, zeros
from lit_linreg.engine.linalg.single_group import SingleGroupTerms

PENDING_ROWS = 2**22  # This many rows' pairs of levels are held before repeated pairs are merged.


@dataclass(frozen=True)
class Membership:
    """How the levels of one absorbed column relate to the other columns' levels and the clusters.

    Attributes:
        rows: The number of rows of each level, (levels,).
        code_sums: For each level, the sums of its rows' level codes and cluster codes, shaped
            (absorbed + cluster columns, levels). For a level of one row these are that row's
            codes, so singletons can be removed without another pass.
        nested: Whether some cluster column has each level entirely within one cluster.
    """

    rows: Integers
    code_sums: Integers
    nested: bool


@dataclass(frozen=True)
class LevelSums:
    """The sums over the training rows of all ranks. "Variables" are the terms and then the targets.

    Attributes:
        mean: The weighted mean of each variable, (variables,).
        squares: The weighted sum of squares of each centred variable, (variables,).
        weights: For each absorbed column, the total sample weight of each level's rows, (levels,).
        totals: For each absorbed column, the weighted sums of the centred variables in each level,
            (levels, variables).
        pairs: For absorbed columns i < j, their cross-tabulation, as `between` returns it.
        members: For each absorbed column, its `Membership`.
        cluster_rows: For each cluster column, the number of rows in each cluster, (clusters,).
        in_one_row: Whether each term is zero outside a single row, (terms,).
        in_one_cluster: Whether each term is zero outside a single row or cluster, (terms,).
    """

    mean: Floats
    squares: Floats
    weights: list[Floats]
    totals: list[Floats]
    pairs: dict[tuple[int, int], sparse.csr_array]
    members: list[Membership]
    cluster_rows: list[Integers]
    in_one_row: Tensor
    in_one_cluster: Tensor

    def between(self, one: int, other: int) -> sparse.csr_array:
        """Cross-tabulate the absorbed columns at the positions `one` and `other`.

        The result is (levels of `one`, levels of `other`). Each entry is the total sample weight of
        the rows that have both levels, which is their number if the rows are not weighted.
        """
        return self.pairs[one, other] if one < other else self.pairs[other, one].T.tocsr()


def sum_levels(rows: Rows, levels: list[int], clusters: list[int]) -> LevelSums:
    """Sum the rows by level in one pass. Every rank must call this.

    `levels` is the number of levels in each absorbed column, and `clusters` the number of clusters
    in each cluster column.
    """
    ranks = rows.ranks
    width = rows.terms + rows.targets
    # These matrices have a row for each variable and a last row for the weight, because scattering
    # is much faster in that layout.
    totals = [rows.zeros(width + 1, count) for count in levels]
    squares = rows.zeros(width)
    # Values are measured from this rank's first row, so that a large mean costs no digits.
    origin: Tensor | None = None
    code_sums = _CodeSums(levels, clusters)
    by_row = SingleGroupTerms(rows)
    by_cluster = [SingleGroupTerms(rows) for _ in clusters]
    for block in rows.pieces():
        assert block.levels is not None
        assert block.row is not None
        values = torch.cat([block.x.T, block.y.T, block.y.new_ones(1, len(block.y))])
        if origin is None:
            origin = values[:-1, 0].clone()
        values[:-1] -= origin[:, None]
        weighted = values if block.weight is None else values * block.weight
        for total, codes in zip(totals, block.levels.T, strict=True):
            total.scatter_add_(1, codes.long().expand_as(weighted), weighted)
        squares += values.mul_(weighted).sum(1)[:-1]
        code_sums.add(block)
        by_row.add(block.x, block.row)
        if block.cluster is not None:
            cluster_codes = block.cluster.reshape(len(block.x), -1).T
            for tracker, codes in zip(by_cluster, cluster_codes, strict=True):
                tracker.add(block.x, codes)

    # Each rank moves its sums from its own origin to the common mean, and then the ranks add them.
    origin = zeros(width) if origin is None else origin.cpu()
    totals = [total.cpu() for total in totals]
    local = totals[0].sum(1)
    overall = ranks.sum(torch.cat([local[:-1] + local[-1] * origin, local[-1:]]))
    mean = overall[:-1] / overall[-1]
    shift = origin - mean
    squares = ranks.sum(squares.cpu() + shift * (2 * local[:-1] + local[-1] * shift))
    for column, total in enumerate(totals):
        total[:-1].addr_(shift, total[-1].clone())
        totals[column] = ranks.sum(total)
    pairs, members, cluster_rows = code_sums.over_all_ranks(rows)
    in_one_row = by_row.only_groups() >= 0
    in_one_cluster = in_one_row.clone()
    for tracker in by_cluster:
        in_one_cluster |= tracker.only_groups() >= 0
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
    """Collects, on the CPU, the sums that need only rows' levels, clusters and sample weights."""

    def __init__(self, levels: list[int], clusters: list[int]) -> None:
        self._absorbed = len(levels)
        coded_columns = len(levels) + len(clusters)
        self._rows = [np.zeros(count, np.int64) for count in [*levels, *clusters]]
        self._sums = [np.zeros((coded_columns, count), np.int64) for count in levels]
        self._highest_cluster = [np.zeros((len(clusters), count), np.int64) for count in levels]
        self._pairs = {
            (one, other): sparse.csr_array((levels[one], levels[other]))
            for one, other in combinations(range(len(levels)), 2)
        }
        self._pending: list[tuple[Tensor, Tensor | None]] = []  # each block's levels and weights

    def add(self, block: Batch) -> None:
        assert block.levels is not None
        parts = [part for part in (block.levels, block.cluster) if part is not None]
        # The shape is (absorbed + cluster columns, rows).
        codes = torch.cat([part.reshape(len(part), -1).T for part in parts]).long().cpu().numpy()
        for rows, own in zip(self._rows, codes, strict=True):
            np.add.at(rows, own, 1)
        for column, own in enumerate(codes[: self._absorbed]):
            for total, other in zip(self._sums[column], codes, strict=True):
                np.add.at(total, own, other)
            cluster_codes = codes[self._absorbed :]
            for highest, cluster in zip(self._highest_cluster[column], cluster_codes, strict=True):
                np.maximum.at(highest, own, cluster)
        if self._pairs:
            self._pending.append((block.levels, block.weight))
            if sum(len(levels) for levels, _ in self._pending) > PENDING_ROWS:
                self._add_pending()

    def over_all_ranks(
        self, rows: Rows
    ) -> tuple[dict[tuple[int, int], sparse.csr_array], list[Membership], list[Integers]]:
        """Return `pairs`, `members` and `cluster_rows` of `LevelSums`. Every rank must call it."""

        def summed(part: Integers) -> Integers:
            return rows.ranks.sum(torch.from_numpy(part)).numpy()

        self._add_pending()
        pairs = {}
        for key, own in self._pairs.items():
            first, *others = rows.ranks.collect(own)
            pairs[key] = sum(others, start=first)
        counts = list(map(summed, self._rows))
        members = []
        for column, count in enumerate(counts[: self._absorbed]):
            sums = summed(self._sums[column])
            highest = np.max(rows.ranks.collect(self._highest_cluster[column]), axis=0)
            # A level lies in one cluster exactly if its rows' mean cluster code is their highest.
            nested = bool((sums[self._absorbed :] == count * highest).all(axis=1).any())
            members.append(Membership(rows=count, code_sums=sums, nested=nested))
        return pairs, members, counts[self._absorbed :]

    def _add_pending(self) -> None:
        if not self._pending:
            return
        levels, weights = zip(*self._pending, strict=True)
        self._pending = []
        codes = np.concatenate([each.cpu().numpy().T for each in levels], axis=1, dtype=np.int32)
        if weights[0] is None:
            weight = np.ones(codes.shape[1])
        else:
            weight = np.concatenate([each.cpu().numpy() for each in weights])
        for (one, other), known in self._pairs.items():
            new = sparse.csr_array((weight, (codes[one], codes[other])), shape=known.shape)
            self._pairs[one, other] = known + new if known.nnz else new
