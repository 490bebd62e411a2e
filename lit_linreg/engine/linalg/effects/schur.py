"""The effects that best explain each term and target, from the sums alone.

The column with the most levels is eliminated exactly, since its normal equations are diagonal.
Conjugate gradients solve for the others by the Schur complement, which is formed only if sparse.

A coarse solve, which carries information across weakly connected data in one step.

Where few rows link the levels, as few workers move between distant firms, the diagonal alone passes
it on by one neighbour a step. So neighbours are merged into a few groups, which are solved densely.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

from lit_linreg.engine.linalg.effects.sums import Floats, Integers, LevelSums, Sets

MAX_GROUPS = 1000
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
        if count <= MAX_GROUPS:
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


TOLERANCE = 1e-13  # of the error in the fitted effects, as a share of a column's spread
ACCEPTABLE = 1e-9  # where rounding stops the iteration short of that
PATIENCE = 20  # steps without progress, once it is acceptable
MAX_STEPS = 10_000
LEAST_PACE = 0.5  # if a step leaves more of the error than this, the data is weakly connected
MAX_FILL = 4
NULL = 1e-12  # a level that keeps less of its weight than this is explained by the largest column


class Solved(NamedTuple):
    effects: list[Floats]  # for each absorbed column, (levels, c), with a weighted mean of zero
    error: float  # the worst column's, as a share of its spread
    steps: int


def solve_effects(sums: LevelSums, sets: Sets) -> Solved:
    major = int(np.argmax([len(each) for each in sums.weights]))
    minors = [column for column in range(len(sums.weights)) if column != major]
    per_weight = _reciprocal(sums.weights[major])[:, None]
    if not minors:
        return Solved([sums.totals[major] * per_weight], error=0.0, steps=0)
    system = _Complement(sums, sets, major, minors)
    totals = np.concatenate([sums.totals[column] for column in minors])
    right = totals - system.to_minors(sums.totals[major] * per_weight)
    sizes = np.where(sums.squares > 0, sums.squares, 1)

    found = _iterate(system, system.by_diagonal, right, np.zeros_like(right), sizes, hurried=True)
    if found.error > TOLERANCE:
        coarse = coarse_solver(system.across, system.among, per_weight[:, 0], system.columns)

        def two_level(residual: Floats) -> Floats:
            return system.by_diagonal(residual) + coarse(residual)

        first_steps = found.steps
        found = _iterate(system, two_level, right, found.solution, sizes, hurried=False)
        found = found._replace(steps=first_steps + found.steps)

    solution = system.centred(found.solution)
    effects = np.split(solution, np.cumsum([len(sums.weights[each]) for each in minors])[:-1])
    effects.insert(major, (sums.totals[major] - system.to_major(solution)) * per_weight)
    return Solved(effects, found.error, found.steps)


class _Complement:
    """S = among - across' diag(1 / weight) across, on the levels of all but the major column."""

    def __init__(self, sums: LevelSums, sets: Sets, major: int, minors: list[int]) -> None:
        def normal(one: int, other: int) -> sparse.sparray:
            return (
                sparse.diags_array(sums.weights[one]) if one == other else sums.between(one, other)
            )

        blocks = [sums.between(major, each) for each in minors]
        self.across = blocks[0] if len(blocks) == 1 else sparse.hstack(blocks, format="csr")
        self.among = sparse.block_array([[normal(a, b) for b in minors] for a in minors]).tocsr()
        self.columns = np.repeat(minors, [len(sums.weights[each]) for each in minors])
        self._per_weight = _reciprocal(sums.weights[major])
        self._weights = self.among.diagonal()
        diagonal = self._weights - self.across.power(2).T @ self._per_weight
        self._per_diagonal = _reciprocal(np.where(diagonal > NULL * self._weights, diagonal, 0))
        self.to_major = _multiplier(self.across)
        self.to_minors = _multiplier(self.across.T)
        self._whole = None  # S itself, where major levels have so few partners that it is as sparse
        if np.square(np.diff(self.across.indptr), dtype=float).sum() <= MAX_FILL * self.across.nnz:
            scaled = sparse.diags_array(self._per_weight) @ self.across
            self._whole = _multiplier(self.among - self.across.T.tocsr() @ scaled)
        # A constant can move between a connected set's levels and the major column's.
        labels = [np.unique(sets[each, major][0], return_inverse=True)[1] for each in minors]
        self._sets = sparse.block_diag([_indicators(each) for each in labels], format="csr")
        self._per_set_weight = _reciprocal(self._sets.T @ self._weights)

    def __call__(self, effects: Floats) -> Floats:
        if self._whole is not None:
            return self._whole(effects)
        means = self.to_major(effects)
        means *= self._per_weight[:, None]
        product: Floats = self.among @ effects - self.to_minors(means)
        return product

    def by_diagonal(self, residual: Floats) -> Floats:
        scaled: Floats = residual * self._per_diagonal[:, None]
        return scaled

    def solvable(self, residual: Floats) -> Floats:
        """Less the rounding that no solution could remove, on which the iteration would diverge."""
        removable: Floats = residual - self._weights[:, None] * self._set_means(residual)
        return removable

    def centred(self, effects: Floats) -> Floats:
        """The one solution that averages zero in every connected set."""
        means = self._set_means(self._weights[:, None] * effects)
        return np.where(self._weights[:, None] > 0, effects - means, 0)

    def _set_means(self, totals: Floats) -> Floats:
        means: Floats = self._sets @ ((self._sets.T @ totals) * self._per_set_weight[:, None])
        return means


class _Iterate(NamedTuple):
    solution: Floats
    error: float
    steps: int


def _iterate(
    system: _Complement,
    precondition: Callable[[Floats], Floats],
    right: Floats,
    start: Floats,
    sizes: Floats,
    hurried: bool,
) -> _Iterate:
    """Conjugate gradients on all the columns at once. `hurried` gives up when they slow down."""
    solution, best = start.copy(), start.copy()
    residual = right - system(solution)
    direction = np.zeros_like(right)
    last, least = np.ones_like(sizes), np.full_like(sizes, np.inf)
    stalled = np.zeros(len(sizes), dtype=int)
    errors: list[float] = []
    for step in range(MAX_STEPS + 1):
        residual = system.solvable(residual)
        guess = precondition(residual)
        energy = np.einsum("ij,ij->j", residual, guess)  # about the squared error that is left
        better = energy < least
        best[:, better], least[better] = solution[:, better], energy[better]
        stalled = np.where(better, 0, stalled + 1)
        error = np.sqrt(least.clip(min=0) / sizes)
        active = (error > TOLERANCE) & ((error > ACCEPTABLE) | (stalled < PATIENCE))
        errors.append(float(error.max()))
        is_slow = step >= 5 and errors[-1] > LEAST_PACE**3 * errors[-4]
        if not active.any() or (hurried and is_slow):
            break
        direction = (guess + direction * (energy * _reciprocal(last))) * active
        image = system(direction)
        length = energy * _reciprocal(np.einsum("ij,ij->j", direction, image))
        solution += length * direction
        residual -= length * image
        last = energy
    return _Iterate(best, errors[-1], step)


def _multiplier(matrix: sparse.sparray) -> Callable[[Floats], Floats]:
    """`matrix @`, by torch. SciPy's takes three times as long, and uses one core."""
    rows = matrix.tocsr()
    rows.sort_indices()
    starts, columns, values = map(torch.from_numpy, (rows.indptr, rows.indices, rows.data))
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        tensor = torch.sparse_csr_tensor(starts, columns, values, size=rows.shape)
    return lambda dense: (tensor @ torch.from_numpy(dense).contiguous()).numpy()


def _indicators(labels: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(labels)), (np.arange(len(labels)), labels)))


def _reciprocal(values: Floats) -> Floats:
    """0 for what is not positive."""
    inverse: Floats = np.divide(1, values, out=np.zeros_like(values), where=values > 0)
    return inverse
