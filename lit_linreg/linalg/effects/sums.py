"""One pass that sums the rows of each level, and the weight of each pair of levels."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from lit_linreg.linalg.confinement import Confinement
from lit_linreg.linalg.rows import Block, Rows, zeros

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
    by_row, by_cluster = Confinement(rows), [Confinement(rows) for _ in clusters]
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

    def add(self, block: Block) -> None:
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
