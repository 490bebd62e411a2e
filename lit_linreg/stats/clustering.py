"""Clustered sums for one column of groups, or for two (Cameron, Gelbach and Miller)."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lit_linreg.linalg.rows import Block, Rows
from lit_linreg.solvers.orthonormal import Orthonormal
from lit_linreg.solvers.problem import Fit
from lit_linreg.stats.sandwich import Sandwich, Score, by_cluster, least_squares_score


def clustered(
    rows: Rows,
    fit: Fit,
    coordinates: Orthonormal,
    codes: Sequence[int],
    score: Score = least_squares_score,
) -> Sandwich:
    """The rows' codes in each column are below `codes`. Every rank must call this.

    Two ways add up, less what both count: the rows that share both clusters. As in fixest, the
    number of clusters is then the smaller one.
    """
    if len(codes) == 1:
        return by_cluster(rows, fit, coordinates, codes[0], score)

    def pair_of(cluster: Tensor) -> Tensor:
        return cluster[:, 0].long() * codes[1] + cluster[:, 1]

    def summed(code_of: Callable[[Tensor], Tensor], count: int) -> Sandwich:
        def recoded(block: Block) -> Block:
            assert block.cluster is not None
            return block._replace(cluster=code_of(block.cluster))

        return by_cluster(
            replace(rows, read=lambda: map(recoded, rows)), fit, coordinates, count, score
        )

    pairs = _distinct(rows, pair_of)
    first = summed(lambda cluster: cluster[:, 0], codes[0])
    second = summed(lambda cluster: cluster[:, 1], codes[1])
    both = summed(lambda cluster: torch.searchsorted(pairs, pair_of(cluster)), len(pairs))
    meat = None
    if first.meat is not None and second.meat is not None and both.meat is not None:
        meat = first.meat + second.meat - both.meat
    return Sandwich(
        variances=first.variances + second.variances - both.variances,
        meat=meat,
        unseen=first.unseen | second.unseen,
        clusters=min(first.clusters or 0, second.clusters or 0),
    )


def _distinct(rows: Rows, key_of: Callable[[Tensor], Tensor]) -> Tensor:
    """The keys of all ranks' clusters, sorted, on the rows' device."""
    found = [torch.empty(0, dtype=torch.long)]
    for block in rows:
        assert block.cluster is not None
        found.append(key_of(block.cluster).cpu())
        if sum(map(len, found)) > 2**20 + 2 * len(found[0]):
            found = [torch.cat(found).unique()]
    every = rows.ranks.collect(torch.cat(found).unique())
    keys: Tensor = torch.cat(every).unique().to(rows.ranks.device)
    return keys
