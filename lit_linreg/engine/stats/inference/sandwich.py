"""The sums of a sandwich estimator: squares of the rows' influences, by row or by cluster.

The sum of the influences' outer products is called the meat here. The influences already include
the bread, so the meat is the covariance of the parameters in orthonormal coordinates.

Each coefficient's variance is also summed directly, as a sum of squares. If it were read off the
meat, a small variance would be lost in the rounding error of a large one.

Every function that sums reads the training rows, so every rank must call it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lit_linreg.engine.linalg.offload import offload_device
from lit_linreg.engine.linalg.rows import Batch, Rows, zeros
from lit_linreg.engine.linalg.single_group import SingleGroupTerms
from lit_linreg.engine.stats.inference.estimators import (
    Estimator,
    FittedRows,
    LeastSquaresEstimator,
)

# The meat is kept only if targets x parameters^2 is at most this.
MAX_MEAT_ENTRIES = 2**25
# One pass holds at most this many targets x clusters x parameters. More take further passes.
MAX_SCORE_ENTRIES = 2**24
# A leverage this close to 1 counts as 1. The row's residual is then 0, whatever its noise.
FULL_LEVERAGE_TOLERANCE = 1e-10
# A coefficient's error is understated if rows of leverage 1 give it more than this fraction of its
# classical variance.
MAX_FULL_LEVERAGE_SHARE = 0.1


@dataclass(frozen=True)
class Sandwich:
    """The sums of a sandwich estimator, before any small-sample correction.

    Attributes:
        variances: (k, 1 + p) The variances of [bias, weight].
        meat: (k, m, m) The covariance in orthonormal coordinates, or None if it is too large.
        understated: (1 + p,) True for a coefficient that rests on a single row or cluster. The fit
            absorbs the noise of those rows, so the variance leaves it out.
        full_leverage_rows: The number of rows with leverage 1. Only `sum_squared_residuals` counts
            them.
        clusters: The number of clusters that have rows, or None for sums by row.
    """

    variances: Tensor
    meat: Tensor | None
    understated: Tensor
    full_leverage_rows: int = 0
    clusters: int | None = None


def can_hold_meat(data: FittedRows) -> bool:
    """Return whether the meat, an (m, m) matrix for each target, is small enough to keep."""
    return data.rows.targets * data.coordinates.parameters**2 <= MAX_MEAT_ENTRIES


# ---- By row


def sum_by_row(estimator: Estimator) -> Sandwich:
    """Sum White's estimator, which takes the rows to be independent but of any variance."""
    if isinstance(estimator, LeastSquaresEstimator):
        return sum_squared_residuals(estimator)
    return _sum_squared_influences(estimator)


def sum_squared_residuals(estimator: Estimator, leverage_power: float = 0) -> Sandwich:
    """Sum White's estimator for least squares, with the variances of all targets in one product.

    Each residual is first divided by (1 - leverage) ** `leverage_power`. The power is 0 for HC0
    and HC1, a half for HC2, and 1 for HC3.
    """
    data = estimator.data
    rows = data.rows
    to_coefficients = data.coordinates.to_coefficients.to(rows.ranks.device)
    variances = rows.zeros(rows.targets, 1 + rows.terms)
    meat = empty_meat(data, rows.ranks.device)
    full_leverage_variance = rows.zeros(1 + rows.terms)
    full_leverage_rows = rows.zeros()
    for block, q, residual in data:
        one_minus_leverage = 1 - _leverage(block, q)  # (n, 1)
        if leverage_power:
            residual = residual / one_minus_leverage**leverage_power
        residual = block.weighted(residual)
        # How far a weighted residual of 1 in each row moves each coefficient, squared.
        squared_effects = (q @ to_coefficients.T).square_()  # (n, 1 + p)
        variances.addmm_(residual.square().T, squared_effects)
        if meat is not None:
            for target in range(rows.targets):
                influence = q * residual[:, target, None]
                meat[target].addmm_(influence.T, influence)
        has_full_leverage = (one_minus_leverage < FULL_LEVERAGE_TOLERANCE).double()
        full_leverage_variance += block.weighted(has_full_leverage)[:, 0] @ squared_effects
        full_leverage_rows += has_full_leverage.sum()
    return Sandwich(
        variances=rows.ranks.sum(variances),
        meat=None if meat is None else rows.ranks.sum(meat),
        understated=_rests_on_single_rows(data, full_leverage_variance),
        full_leverage_rows=int(rows.ranks.sum(full_leverage_rows)),
    )


def _sum_squared_influences(estimator: Estimator) -> Sandwich:
    """Sum White's estimator for any loss. It goes a target at a time, which is slower for many."""
    data = estimator.data
    rows = data.rows
    parameters = data.coordinates.parameters
    to_coefficients = data.coordinates.to_coefficients.to(rows.ranks.device)
    variances = rows.zeros(rows.targets, 1 + rows.terms)
    meat = rows.zeros(rows.targets, parameters, parameters)
    full_leverage = FullLeverageRows(data)
    for block, q, residual in data:
        for target in range(rows.targets):
            influence = estimator.influence(block, q, residual[:, target], target)
            variances[target] += (influence @ to_coefficients.T).square_().sum(0)
            meat[target].addmm_(influence.T, influence)
        full_leverage.add(block, q)
    return Sandwich(
        variances=rows.ranks.sum(variances),
        meat=rows.ranks.sum(meat),
        understated=full_leverage.understated(),
    )


class FullLeverageRows:
    """Sums the classical variance that the rows of leverage 1 give each coefficient."""

    def __init__(self, data: FittedRows) -> None:
        self._data = data
        self._to_coefficients = data.coordinates.to_coefficients.to(data.rows.ranks.device)
        self._variance = data.rows.zeros(1 + data.rows.terms)

    def add(self, block: Batch, q: Tensor) -> None:
        """Take a block of the training rows, with its orthonormal rows q (n, m)."""
        has_full_leverage = (1 - _leverage(block, q) < FULL_LEVERAGE_TOLERANCE).double()
        weight = block.weighted(has_full_leverage)[:, 0]
        self._variance += weight @ (q @ self._to_coefficients.T).square_()

    def understated(self) -> Tensor:
        """Return the mask of `Sandwich.understated`. Every rank must call this."""
        return _rests_on_single_rows(self._data, self._variance)


def _leverage(block: Batch, q: Tensor) -> Tensor:
    return block.weighted(q.square().sum(1, keepdim=True))


def _rests_on_single_rows(data: FittedRows, full_leverage_variance: Tensor) -> Tensor:
    """Return which coefficients get much of their classical variance from rows of leverage 1."""
    limit = MAX_FULL_LEVERAGE_SHARE * data.coordinates.unit_errors.square()
    return data.rows.ranks.sum(full_leverage_variance) > limit


def empty_meat(data: FittedRows, device: torch.device) -> Tensor | None:
    """Return zeros (k, m, m) to sum the meat in, or None if it is too large to keep."""
    if not can_hold_meat(data):
        return None
    parameters = data.coordinates.parameters
    return zeros(data.rows.targets, parameters, parameters, device=device)


# ---- By cluster


def sum_by_cluster(estimator: Estimator) -> Sandwich:
    """Sum the cluster-robust estimator, which allows any correlation within a cluster.

    For one cluster column this is Liang and Zeger's estimator. For two it is that of Cameron,
    Gelbach and Miller: the two one-way sums, less the sum over the pairs of clusters, which both of
    them count. As in fixest, the number of clusters is then the smaller of the two.
    """
    data = estimator.data
    if len(data.cluster_counts) == 1:
        return _sum_one_way(estimator, data)
    first_count, second_count = data.cluster_counts

    def pair_key(cluster: Tensor) -> Tensor:
        return cluster[:, 0].long() * second_count + cluster[:, 1]

    def pair_code(cluster: Tensor) -> Tensor:
        return torch.searchsorted(pairs, pair_key(cluster))

    pairs = _distinct_keys(data.rows, pair_key)
    first = _sum_one_way(estimator, _recoded(data, lambda cluster: cluster[:, 0], first_count))
    second = _sum_one_way(estimator, _recoded(data, lambda cluster: cluster[:, 1], second_count))
    both = _sum_one_way(estimator, _recoded(data, pair_code, len(pairs)))
    meat = None
    if first.meat is not None and second.meat is not None and both.meat is not None:
        meat = first.meat + second.meat - both.meat
    return Sandwich(
        variances=first.variances + second.variances - both.variances,
        meat=meat,
        understated=first.understated | second.understated,
        clusters=min(first.clusters or 0, second.clusters or 0),
    )


def _sum_one_way(estimator: Estimator, data: FittedRows) -> Sandwich:
    """Add up the influences within each cluster of `data`, and then sum the clusters' squares."""
    rows = data.rows
    coordinates = data.coordinates
    (cluster_count,) = data.cluster_counts
    device = offload_device()  # Every rank squares the same sums, and must get the same result.
    to_coefficients = coordinates.to_coefficients.to(device)
    variances = zeros(rows.targets, 1 + rows.terms, device=device)
    meat = empty_meat(data, device)
    has_rows = rows.zeros(cluster_count)
    single_cluster_terms = SingleGroupTerms(rows)

    for targets, clusters in _plan_passes(rows.targets, cluster_count, coordinates.parameters):
        is_first_pass = targets.start == 0 and clusters.start == 0
        spare_slot = len(clusters)  # The clusters of other passes go here, and are discarded.
        sums = rows.zeros(len(targets), spare_slot + 1, coordinates.parameters)
        for block, q, residual in data:
            assert block.cluster is not None
            cluster = block.cluster.long()
            slot = cluster
            if len(clusters) < cluster_count:
                in_this_pass = (cluster >= clusters.start) & (cluster < clusters.stop)
                slot = torch.where(in_this_pass, cluster - clusters.start, spare_slot)
            for index, target in enumerate(targets):
                influence = estimator.influence(block, q, residual[:, target], target)
                sums[index].index_add_(0, slot, influence)
            if is_first_pass:
                has_rows.index_fill_(0, cluster, 1)
                single_cluster_terms.add(block.x, cluster)
        # A cluster may span several ranks, so their sums are added before anything is squared.
        sums = rows.ranks.sum_on_device(sums[:, :spare_slot]).to(device)
        for target, by_cluster in zip(targets, sums, strict=True):
            variances[target] += (by_cluster @ to_coefficients.T).square_().sum(0)
            if meat is not None:
                meat[target].addmm_(by_cluster.T, by_cluster)

    clusters_with_rows = int(rows.ranks.sum(has_rows).count_nonzero())
    only_cluster = single_cluster_terms.only_groups()  # (p,)
    in_one_cluster = only_cluster >= 0
    # If all clusters but one have a term of their own, the bias rests on the remaining cluster.
    bias_in_one_cluster = len(only_cluster[in_one_cluster].unique()) >= clusters_with_rows - 1
    return Sandwich(
        variances=variances.cpu(),
        meat=None if meat is None else meat.cpu(),
        understated=torch.cat([torch.tensor([bias_in_one_cluster]), in_one_cluster]),
        clusters=clusters_with_rows,
    )


def _plan_passes(targets: int, clusters: int, parameters: int) -> Iterator[tuple[range, range]]:
    """Yield the targets and the clusters of each pass, so that its sums fit in memory."""
    sums_per_pass = max(1, MAX_SCORE_ENTRIES // max(1, parameters))
    cluster_step = min(clusters, sums_per_pass)
    target_step = max(1, sums_per_pass // clusters)
    for target in range(0, targets, target_step):
        for cluster in range(0, clusters, cluster_step):
            yield (
                range(target, min(target + target_step, targets)),
                range(cluster, min(cluster + cluster_step, clusters)),
            )


def _recoded(data: FittedRows, code_of: Callable[[Tensor], Tensor], count: int) -> FittedRows:
    """Return the same rows with a single cluster column in place of their two.

    `code_of` maps the two columns (n, 2) to each row's new cluster number, which is below `count`.
    """

    def recode(block: Batch) -> Batch:
        if block.cluster is None:  # Only `Rows.sample` can lack the clusters.
            return block
        return block._replace(cluster=code_of(block.cluster))

    rows = data.rows.map(recode, terms=data.rows.terms)
    return replace(data, rows=rows, cluster_counts=[count])


def _distinct_keys(rows: Rows, key_of: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the sorted distinct values of `key_of(cluster)` over all ranks, on their device."""
    found = [torch.empty(0, dtype=torch.long)]
    for block in rows:
        assert block.cluster is not None
        found.append(key_of(block.cluster).cpu())
        # Dropping the duplicates from time to time keeps the memory in proportion to the keys.
        if sum(map(len, found)) > 2**20 + 2 * len(found[0]):
            found = [torch.cat(found).unique()]
    by_rank = rows.ranks.collect(torch.cat(found).unique())
    keys: Tensor = torch.cat(by_rank).unique().to(rows.ranks.device)
    return keys
