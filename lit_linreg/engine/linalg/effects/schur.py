"""Solving the normal equations of the fixed effects, for every term and target at once.

The absorbed column with the most levels is the *major* column, and the others are *minor*. A
level's weight is the total sample weight of its rows. With w the weights of the major levels, the
equations have this block form:

    [ diag(w)  across ] [ major effects ]   [ major totals ]
    [ across'  among  ] [ minor effects ] = [ minor totals ]

The first block is diagonal, so the major effects are eliminated exactly. That leaves the Schur
complement S = among - across' diag(1 / w) across, which preconditioned conjugate gradients solve.
All of this uses the `LevelSums` alone, and never reads the rows.

Sometimes few rows link the levels, as when few workers move between distant firms. With a diagonal
preconditioner, each step then passes information on by only one neighbour. So, as in aggregation
multigrid, `_coarse_solver` merges neighbouring levels into a few groups and solves the groups'
equations densely. That carries information across the whole graph in one step.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

from lit_linreg.engine.array_types import Floats, Integers
from lit_linreg.engine.linalg.effects.degrees_of_freedom import Sets
from lit_linreg.engine.linalg.effects.level_sums import LevelSums

# The iteration aims for this error in the effects, as a fraction of the standard deviation of each
# variable (a term or a target).
TOLERANCE = 1e-13
# Rounding can prevent that. This error is then accepted, after PATIENCE steps without progress.
ACCEPTABLE = 1e-9
PATIENCE = 20
MAX_STEPS = 10_000
# If each step leaves more than this share of the error, the levels are weakly connected.
SLOW_RATE = 0.5
# S is formed explicitly only if it has at most about this many times the entries of `across`.
MAX_FILL = 4
# If elimination leaves a minor level less than this share of its weight, the major column explains
# that level.
EXPLAINED = 1e-12

# The coarse solver merges the minor levels into at most this many groups.
MAX_GROUPS = 1000
JITTER = 0.2  # Links whose strengths differ by less than this share count as about equal.
DEPENDENT = 1e-11  # A group that keeps less than this share of its weight depends on the others.


class SolvedEffects(NamedTuple):
    """The effects that best explain each term and target.

    Attributes:
        effects: For each absorbed column, (levels, variables), with a weighted mean of zero.
        error: The largest estimated error of any variable, relative to its standard deviation.
        steps: The number of conjugate-gradient steps.
    """

    effects: list[Floats]
    error: float
    steps: int


def solve_effects(sums: LevelSums, sets: Sets) -> SolvedEffects:
    """Regress every term and target on the dummies of the absorbed columns.

    With one column, the effects are the levels' means less the overall mean. With more, conjugate
    gradients start with a diagonal (Jacobi) preconditioner, and add the costlier `_coarse_solver`
    only if that is slow or stops short of `TOLERANCE`.
    """
    major = int(np.argmax([len(each) for each in sums.weights]))
    minors = [column for column in range(len(sums.weights)) if column != major]
    inverse_weights = _reciprocal(sums.weights[major])[:, None]
    if not minors:
        return SolvedEffects([sums.totals[major] * inverse_weights], error=0.0, steps=0)
    system = _SchurComplement(sums, sets, major, minors)
    totals = np.concatenate([sums.totals[column] for column in minors])
    right_side = totals - system.to_minors(sums.totals[major] * inverse_weights)
    squares = np.where(sums.squares > 0, sums.squares, 1)

    result = _conjugate_gradients(
        system,
        precondition=system.jacobi,
        right_side=right_side,
        start=np.zeros_like(right_side),
        squares=squares,
        stop_if_slow=True,
    )
    steps = result.steps
    if result.error > TOLERANCE:
        coarse = _coarse_solver(
            across=system.across,
            among=system.among,
            inverse_weights=inverse_weights[:, 0],
            columns=system.columns,
        )
        result = _conjugate_gradients(
            system,
            precondition=lambda residual: system.jacobi(residual) + coarse(residual),
            right_side=right_side,
            start=result.solution,
            squares=squares,
            stop_if_slow=False,
        )
        steps += result.steps

    solution = system.centred(result.solution)
    effects = np.split(solution, np.cumsum([len(sums.weights[each]) for each in minors])[:-1])
    effects.insert(major, (sums.totals[major] - system.to_major(solution)) * inverse_weights)
    return SolvedEffects(effects, error=result.error, steps=steps)


class _SchurComplement:
    """The linear operator S = among - across' diag(1 / w) across, on the minor columns' levels.

    S is singular: within a connected set, a constant can move between a minor column's effects and
    the major column's. `project_onto_range` and `centred` deal with that null space.

    Attributes:
        across: The total sample weight of the rows that have both a given major level and a given
            minor level, (major levels, minor levels).
        among: The same for two minor levels, (minor levels, minor levels).
        columns: The absorbed column that each minor level belongs to, (minor levels,).
        to_major: Multiplies a dense matrix by `across`.
        to_minors: Multiplies a dense matrix by the transpose of `across`.
    """

    def __init__(self, sums: LevelSums, sets: Sets, major: int, minors: list[int]) -> None:
        def block(one: int, other: int) -> sparse.sparray:
            if one == other:
                return sparse.diags_array(sums.weights[one])
            return sums.between(one, other)

        blocks = [sums.between(major, each) for each in minors]
        self.across = blocks[0] if len(blocks) == 1 else sparse.hstack(blocks, format="csr")
        self.among = sparse.block_array([[block(a, b) for b in minors] for a in minors]).tocsr()
        self.columns = np.repeat(minors, [len(sums.weights[each]) for each in minors])
        self._inverse_major_weights = _reciprocal(sums.weights[major])
        self._weights = self.among.diagonal()
        diagonal = self._weights - self.across.power(2).T @ self._inverse_major_weights
        diagonal = np.where(diagonal > EXPLAINED * self._weights, diagonal, 0)
        self._inverse_diagonal = _reciprocal(diagonal)
        self.to_major = _sparse_product(self.across)
        self.to_minors = _sparse_product(self.across.T)

        # A major level that meets k minor levels adds up to k^2 entries to S.
        self._explicit_product = None
        if np.square(np.diff(self.across.indptr), dtype=float).sum() <= MAX_FILL * self.across.nnz:
            scaled = sparse.diags_array(self._inverse_major_weights) @ self.across
            self._explicit_product = _sparse_product(self.among - self.across.T.tocsr() @ scaled)

        labels = [np.unique(sets[each, major][0], return_inverse=True)[1] for each in minors]
        self._set_dummies = sparse.block_diag([_dummies(each) for each in labels], format="csr")
        self._inverse_set_weights = _reciprocal(self._set_dummies.T @ self._weights)

    def __call__(self, effects: Floats) -> Floats:
        """Return S @ effects, for effects shaped (minor levels, variables)."""
        if self._explicit_product is not None:
            return self._explicit_product(effects)
        means = self.to_major(effects)
        means *= self._inverse_major_weights[:, None]
        product: Floats = self.among @ effects - self.to_minors(means)
        return product

    def jacobi(self, residual: Floats) -> Floats:
        """Apply the Jacobi preconditioner: divide the residual by the diagonal of S."""
        scaled: Floats = residual * self._inverse_diagonal[:, None]
        return scaled

    def project_onto_range(self, residual: Floats) -> Floats:
        """Make the residual sum to zero in each connected set, as every product with S does.

        No solution can remove the rounding error outside that range, so it would make the
        iteration diverge.
        """
        projected: Floats = residual - self._weights[:, None] * self._set_means(residual)
        return projected

    def centred(self, effects: Floats) -> Floats:
        """Return the equivalent solution whose weighted mean is zero in every connected set."""
        means = self._set_means(self._weights[:, None] * effects)
        return np.where(self._weights[:, None] > 0, effects - means, 0)

    def _set_means(self, totals: Floats) -> Floats:
        """Return, for each level, its connected set's sum of `totals` per unit of sample weight."""
        by_set = (self._set_dummies.T @ totals) * self._inverse_set_weights[:, None]
        by_level: Floats = self._set_dummies @ by_set
        return by_level


class _IterationResult(NamedTuple):
    solution: Floats
    error: float
    steps: int


def _conjugate_gradients(
    system: _SchurComplement,
    precondition: Callable[[Floats], Floats],
    right_side: Floats,
    start: Floats,
    squares: Floats,
    stop_if_slow: bool,
) -> _IterationResult:
    """Solve S solution = right_side by preconditioned conjugate gradients, for all the variables.

    Each variable has its own step lengths, stops by itself, and keeps its best iterate. Its error
    is relative to `squares`, its sum of squares. With `stop_if_slow`, the iteration gives up once
    it converges more slowly than `SLOW_RATE`, so that the caller can use a better preconditioner.
    """
    solution = start.copy()
    best = start.copy()
    residual = right_side - system(solution)
    direction = np.zeros_like(right_side)
    last_energy = np.ones_like(squares)
    least_energy = np.full_like(squares, np.inf)
    stalled_steps = np.zeros(len(squares), dtype=int)
    errors: list[float] = []
    for step in range(MAX_STEPS + 1):
        residual = system.project_onto_range(residual)
        preconditioned = precondition(residual)
        # The product r' M^-1 r estimates the squared error that is left.
        energy = np.einsum("ij,ij->j", residual, preconditioned)
        improved = energy < least_energy
        best[:, improved] = solution[:, improved]
        least_energy[improved] = energy[improved]
        stalled_steps = np.where(improved, 0, stalled_steps + 1)
        error = np.sqrt(least_energy.clip(min=0) / squares)
        active = (error > TOLERANCE) & ((error > ACCEPTABLE) | (stalled_steps < PATIENCE))
        errors.append(float(error.max()))
        is_slow = step >= 5 and errors[-1] > SLOW_RATE**3 * errors[-4]
        if not active.any() or (stop_if_slow and is_slow):
            break
        direction = (preconditioned + direction * (energy * _reciprocal(last_energy))) * active
        product = system(direction)
        step_length = energy * _reciprocal(np.einsum("ij,ij->j", direction, product))
        solution += step_length * direction
        residual -= step_length * product
        last_energy = energy
    return _IterationResult(solution=best, error=errors[-1], steps=step)


def _sparse_product(matrix: sparse.sparray) -> Callable[[Floats], Floats]:
    """Return a function that computes `matrix @ dense`.

    It uses torch, because SciPy's product takes three times as long and runs on one core.
    """
    rows = matrix.tocsr()
    rows.sort_indices()
    starts, columns, values = map(torch.from_numpy, (rows.indptr, rows.indices, rows.data))
    with warnings.catch_warnings(action="ignore"):  # torch warns that sparse tensors are in beta.
        tensor = torch.sparse_csr_tensor(starts, columns, values, size=rows.shape)
    return lambda dense: (tensor @ torch.from_numpy(dense).contiguous()).numpy()


def _dummies(labels: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(labels)), (np.arange(len(labels)), labels)))


def _reciprocal(values: Floats) -> Floats:
    """Return 1 / values, with 0 where a value is not positive."""
    inverse: Floats = np.divide(1, values, out=np.zeros_like(values), where=values > 0)
    return inverse


def _coarse_solver(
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
    """Return how strongly two levels of a minor column are tied by major levels they both meet.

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
    A group with no links to others is dropped, so some levels may end in no group.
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
