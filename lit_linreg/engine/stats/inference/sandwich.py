"""The passes that robust standard errors need: sums of squared scores, by row or by cluster.

Each coefficient's variance is summed directly, as squares. Read off the meat, a small variance
would be lost in the rounding of a large one.

Clustered sums for one column of groups, or for two (Cameron, Gelbach and Miller).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lit_linreg.engine.linalg.rows import Batch, Rows, zeros
from lit_linreg.engine.linalg.single_group import SingleGroupTerms
from lit_linreg.engine.solvers.problem import Fit, Orthonormal

# Each row's influence on the parameters (n, m), from a block, its q, a residual and its target.
Score = Callable[[Batch, Tensor, Tensor, int], Tensor]

MAX_MEAT_ENTRIES = 2**25  # targets x parameters^2
MAX_SCORE_ENTRIES = 2**24  # more clusters and targets than fit here take further passes
PINNED = 1e-10  # a row whose leverage is this close to 1 has a residual of 0, whatever its noise
MAX_UNSEEN_SHARE = 0.1  # of a coefficient's classical variance, that may come from pinned rows


@dataclass(frozen=True)
class Sandwich:
    """The sums, before any small-sample correction."""

    variances: Tensor  # (k, 1 + p) of [bias, weight]
    meat: Tensor | None  # (k, m, m) in orthonormal coordinates; None where it is too large to hold
    unseen: Tensor  # (1 + p,) true where the fit absorbs the very noise that the variance needs
    pinned_rows: int = 0
    clusters: int | None = None


def by_row(rows: Rows, fit: Fit, coordinates: Orthonormal, jackknife: bool) -> Sandwich:
    """White's estimator; with `jackknife`, each residual is divided by 1 - leverage, as in HC3."""
    to_coefficients = coordinates.to_coefficients.to(rows.ranks.device)
    variances, meat = rows.zeros(rows.targets, 1 + rows.terms), _blank_meat(rows, coordinates)
    meat = None if meat is None else meat.to(rows.ranks.device)
    unseen, pinned_rows = rows.zeros(1 + rows.terms), rows.zeros()
    for block, q, residual in residuals(rows, fit, coordinates):
        slack = 1 - block.weighted(q.square().sum(1, keepdim=True))  # 1 - leverage, (n, 1)
        pinned = (slack < PINNED).double()
        residual = block.weighted(residual / slack if jackknife else residual)
        pulls = (q @ to_coefficients.T).square_()  # of each row on each coefficient, (n, 1 + p)
        variances.addmm_(residual.square().T, pulls)
        unseen += block.weighted(pinned)[:, 0] @ pulls
        pinned_rows += pinned.sum()
        if meat is not None:
            for target in range(rows.targets):
                score = q * residual[:, target, None]
                meat[target].addmm_(score.T, score)
    return Sandwich(
        variances=rows.ranks.sum(variances),
        meat=None if meat is None else rows.ranks.sum(meat),
        unseen=rows.ranks.sum(unseen) > MAX_UNSEEN_SHARE * coordinates.unit_errors.square(),
        pinned_rows=int(rows.ranks.sum(pinned_rows)),
    )


def by_any_score(rows: Rows, fit: Fit, coordinates: Orthonormal, score: Score) -> Sandwich:
    """`by_row` for another loss than the squared one. It is slower with many targets."""
    to_coefficients = coordinates.to_coefficients.to(rows.ranks.device)
    variances, unseen = rows.zeros(rows.targets, 1 + rows.terms), rows.zeros(1 + rows.terms)
    meat = rows.zeros(rows.targets, coordinates.parameters, coordinates.parameters)
    for block, q, residual in residuals(rows, fit, coordinates):
        pinned = 1 - block.weighted(q.square().sum(1, keepdim=True)) < PINNED
        unseen += block.weighted(pinned.double())[:, 0] @ (q @ to_coefficients.T).square_()
        for target in range(rows.targets):
            scores = score(block, q, residual[:, target], target)
            variances[target] += (scores @ to_coefficients.T).square_().sum(0)
            meat[target].addmm_(scores.T, scores)
    return Sandwich(
        variances=rows.ranks.sum(variances),
        meat=rows.ranks.sum(meat),
        unseen=rows.ranks.sum(unseen) > MAX_UNSEEN_SHARE * coordinates.unit_errors.square(),
    )


def least_squares_score(block: Batch, q: Tensor, residual: Tensor, target: int) -> Tensor:
    return q * block.weighted(residual[:, None])


def by_cluster(
    rows: Rows, fit: Fit, coordinates: Orthonormal, codes: int, score: Score = least_squares_score
) -> Sandwich:
    """Liang and Zeger's estimator. The rows' cluster codes are below `codes`."""
    variances, meat = zeros(rows.targets, 1 + rows.terms), _blank_meat(rows, coordinates)
    present, confinement = rows.zeros(codes), SingleGroupTerms(rows)
    for targets, clusters in _cluster_passes(rows, coordinates, codes):
        spare = len(clusters)  # this slot takes the clusters of other passes
        sums = rows.zeros(len(targets), spare + 1, coordinates.parameters)
        for block, q, residual in residuals(rows, fit, coordinates):
            assert block.cluster is not None
            slot = cluster = block.cluster.long()
            if spare < codes:
                inside = (cluster >= clusters.start) & (cluster < clusters.stop)
                slot = torch.where(inside, cluster - clusters.start, spare)
            for place, target in enumerate(targets):
                sums[place].index_add_(0, slot, score(block, q, residual[:, target], target))
            if targets.start == clusters.start == 0:
                present.index_fill_(0, cluster, 1)
                confinement.add(block.x, cluster)
        sums = rows.ranks.sum(sums[:, :spare])  # a cluster may span ranks: add first, then square
        for target, scores in zip(targets, sums, strict=True):
            variances[target] += (scores @ coordinates.to_coefficients.T).square_().sum(0)
            if meat is not None:
                meat[target].addmm_(scores.T, scores)
    count, only = int(rows.ranks.sum(present).count_nonzero()), confinement.only_groups()
    # With a term for every other cluster, the bias is the last one's own.
    bias_is_confined = len(only[only >= 0].unique()) >= count - 1
    unseen = torch.cat([torch.tensor([bias_is_confined]), only >= 0])
    return Sandwich(variances, meat, unseen, clusters=count)


def _cluster_passes(
    rows: Rows, coordinates: Orthonormal, codes: int
) -> Iterator[tuple[range, range]]:
    """The targets and the clusters of each pass."""
    room = max(1, MAX_SCORE_ENTRIES // max(1, coordinates.parameters))
    cluster_step, target_step = min(codes, room), max(1, room // codes)
    for target in range(0, rows.targets, target_step):
        for cluster in range(0, codes, cluster_step):
            yield (
                range(target, min(target + target_step, rows.targets)),
                range(cluster, min(cluster + cluster_step, codes)),
            )


def _blank_meat(rows: Rows, coordinates: Orthonormal) -> Tensor | None:
    width = coordinates.parameters
    fits = rows.targets * width**2 <= MAX_MEAT_ENTRIES
    return zeros(rows.targets, width, width) if fits else None


def residuals(
    rows: Rows, fit: Fit, coordinates: Orthonormal
) -> Iterator[tuple[Batch, Tensor, Tensor]]:
    """Each block with its q (n, m) and its residuals (n, k)."""
    fit, coordinates = fit.to(rows.ranks.device), coordinates.to(rows.ranks.device)
    for block in rows:
        yield block, coordinates(block.x), block.y - fit(block.x)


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
        def recoded(block: Batch) -> Batch:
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
