"""The effects that best explain each term and target, from the sums alone.

The column with the most levels is eliminated exactly, since its normal equations are diagonal.
Conjugate gradients solve for the others by the Schur complement, which is formed only if sparse.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from lit_linreg.linalg.effects.coarse import coarse_solver
from lit_linreg.linalg.effects.counting import Sets
from lit_linreg.linalg.effects.sums import Floats, LevelSums

TOLERANCE = 1e-13  # of the error in the fitted effects, as a share of a column's spread
ACCEPTABLE = 1e-9  # where rounding stops the iteration short of that
PATIENCE = 20  # steps without progress, once it is acceptable
MOST_STEPS = 10_000
LEAST_PACE = 0.5  # if a step leaves more of the error than this, the data is weakly connected
MOST_FILL = 4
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
        if np.square(np.diff(self.across.indptr), dtype=float).sum() <= MOST_FILL * self.across.nnz:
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
    for step in range(MOST_STEPS + 1):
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
