"""A coarse solve, which carries information across weakly connected data in one step.

Where few rows link the levels, as few workers move between distant firms, the diagonal alone passes
it on by one neighbour a step. So neighbours are merged into a few groups, which are solved densely.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

from lit_linreg.linalg.effects.sums import Floats, Integers

MOST_GROUPS = 1000
JITTER = 0.2  # links this close in strength count as equal
DEPENDENT = 1e-11  # a group that keeps less of its weight than this is explained by the others


def coarse_solver(
    across: sparse.csr_array, among: sparse.csr_array, per_weight: Floats, columns: Integers
) -> Callable[[Floats], Floats]:
    """For the Schur complement among - across' diag(per_weight) across.

    `columns` says which absorbed column each of its levels belongs to.
    """
    groups = _merge_neighbours(_links(across, per_weight, columns))  # (levels, groups)
    if not groups.shape[1]:
        return np.zeros_like
    grouped = across @ groups
    whole = (groups.T @ among @ groups).toarray()
    complement = whole - (grouped.T @ (sparse.diags_array(per_weight) @ grouped)).toarray()
    scale = 1 / np.sqrt(whole.diagonal())
    # Cholesky with pivoting, since the complement is singular: it stops at the dependent groups.
    upper, order, rank, _ = linalg.lapack.dpstrf(complement * np.outer(scale, scale), tol=DEPENDENT)
    factor = np.asfortranarray(upper[:rank, :rank])
    kept = (groups @ sparse.diags_array(scale)).tocsc()[:, order[:rank] - 1]

    def solve(residual: Floats) -> Floats:
        spread: Floats = kept @ linalg.cho_solve(
            (factor, False), kept.T @ residual, check_finite=False
        )
        return spread

    return solve if rank else np.zeros_like


def _links(across: sparse.csr_array, per_weight: Floats, columns: Integers) -> sparse.csr_array:
    """How strongly two levels of a column are tied by the major levels that they share.

    Of the levels that share one, each is linked only to the next. All pairs could be too many.
    """
    owner = np.repeat(np.arange(across.shape[0]), np.diff(across.indptr))
    one, other = across.indices[:-1], across.indices[1:]
    linked = (owner[:-1] == owner[1:]) & (columns[one] == columns[other])
    strength = (across.data[:-1] * per_weight[owner[1:]] * across.data[1:])[linked]
    links = sparse.csr_array((strength, (one[linked], other[linked])), shape=(len(columns),) * 2)
    return links + links.T


def _merge_neighbours(links: sparse.csr_array) -> sparse.csr_array:
    """Each round merges every group with its strongest neighbour, which at least halves them."""
    groups = sparse.eye_array(links.shape[0], format="csr")
    random = np.random.default_rng(0)
    while True:
        has_links = np.diff(links.indptr) > 0  # one without is explained by the major column
        groups, links = groups[:, has_links], links[has_links][:, has_links]
        count = links.shape[0]
        if count <= MOST_GROUPS:
            return groups
        own = np.arange(count)
        owner = np.repeat(own, np.diff(links.indptr))
        # On an even chain, all would else choose the same side and end as a single group.
        strengths = links.data * random.uniform(1, 1 + JITTER, links.nnz)
        strongest = links.indices[np.lexsort((strengths, owner))[links.indptr[1:] - 1]]
        choices = sparse.csr_array((np.ones(count), (own, strongest)), shape=(count, count))
        merging = sparse.csr_array(
            (np.ones(count), (own, connected_components(choices, directed=False)[1]))
        )
        groups = groups @ merging
        links = merging.T @ links @ merging
        links = (links - sparse.diags_array(links.diagonal())).tocsr()
        links.eliminate_zeros()
