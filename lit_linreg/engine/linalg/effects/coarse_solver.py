"""The coarse level of a two-level preconditioner, for fixed effects that are weakly connected.

Sometimes few rows link the levels, as when few workers move between distant firms. Conjugate
gradients with a diagonal preconditioner then pass information on by only one neighbour in each
step. So, as in aggregation multigrid, neighbouring levels are merged into a few groups, and the
groups' equations are solved densely. That carries information across the whole graph in one step.

`schur` defines the major and minor columns, and the matrices `across` and `among`.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

from lit_linreg.engine.linalg.effects.level_sums import Floats, Integers

MAX_GROUPS = 1000
JITTER = 0.2  # Links whose strengths differ by less than this share count as about equal.
DEPENDENT = 1e-11  # A group that keeps less than this share of its weight depends on the others.


def coarse_solver(
    across: sparse.csr_array, among: sparse.csr_array, inverse_weights: Floats, columns: Integers
) -> Callable[[Floats], Floats]:
    """Return a function that solves S effects = residual with one effect for each group of levels.

    S is the Schur complement among - across' diag(inverse_weights) across. `columns` says which
    absorbed column each minor level belongs to. The function takes and returns arrays shaped
    (minor levels, variables).
    """
    groups = _merge_neighbours(_links(across, inverse_weights, columns))  # (minor levels, groups)
    if not groups.shape[1]:
        return np.zeros_like
    coarse_across = across @ groups
    coarse_among = (groups.T @ among @ groups).toarray()
    eliminated = coarse_across.T @ (sparse.diags_array(inverse_weights) @ coarse_across)
    complement = coarse_among - eliminated.toarray()
    scale = 1 / np.sqrt(coarse_among.diagonal())
    # The complement is singular, so this Cholesky pivots, and stops at the dependent groups.
    upper, order, rank, _ = linalg.lapack.dpstrf(complement * np.outer(scale, scale), tol=DEPENDENT)
    factor = np.asfortranarray(upper[:rank, :rank])
    kept = (groups @ sparse.diags_array(scale)).tocsc()[:, order[:rank] - 1]

    def solve(residual: Floats) -> Floats:
        by_group = linalg.cho_solve((factor, False), kept.T @ residual, check_finite=False)
        by_level: Floats = kept @ by_group
        return by_level

    return solve if rank else np.zeros_like


def _links(
    across: sparse.csr_array, inverse_weights: Floats, columns: Integers
) -> sparse.csr_array:
    """Return how strongly the major levels that they share tie two levels of one minor column.

    The result is symmetric, (minor levels, minor levels). The levels that share a major level are
    linked in a chain, each only to the next, because all their pairs could be too many.
    """
    major = np.repeat(np.arange(across.shape[0]), np.diff(across.indptr))
    one = across.indices[:-1]
    other = across.indices[1:]
    linked = (major[:-1] == major[1:]) & (columns[one] == columns[other])
    strength = (across.data[:-1] * inverse_weights[major[1:]] * across.data[1:])[linked]
    links = sparse.csr_array((strength, (one[linked], other[linked])), shape=(len(columns),) * 2)
    return links + links.T


def _merge_neighbours(links: sparse.csr_array) -> sparse.csr_array:
    """Merge linked levels into at most `MAX_GROUPS` groups, returned as dummies (levels, groups).

    Each round merges every group with its strongest neighbour, which at least halves their number.
    """
    groups = sparse.eye_array(links.shape[0], format="csr")
    random = np.random.default_rng(0)
    while True:
        # A group with no links is dropped, because the major column already explains it.
        has_links = np.diff(links.indptr) > 0
        groups = groups[:, has_links]
        links = links[has_links][:, has_links]
        count = links.shape[0]
        if count <= MAX_GROUPS:
            return groups
        each_group = np.arange(count)
        link_owner = np.repeat(each_group, np.diff(links.indptr))
        # Without the jitter, every group in a chain of equal links would choose the same side, and
        # the whole chain would become one group.
        strengths = links.data * random.uniform(1, 1 + JITTER, links.nnz)
        strongest = links.indices[np.lexsort((strengths, link_owner))[links.indptr[1:] - 1]]
        choices = sparse.csr_array((np.ones(count), (each_group, strongest)), shape=(count, count))
        new_group = connected_components(choices, directed=False)[1]
        merging = sparse.csr_array((np.ones(count), (each_group, new_group)))
        groups = groups @ merging
        links = merging.T @ links @ merging
        links = (links - sparse.diags_array(links.diagonal())).tocsr()
        links.eliminate_zeros()
