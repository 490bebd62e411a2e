"""A block active-set method for the lasso and the elastic net, working on a Gram matrix.

The active terms are those with a nonzero weight. While that set and the signs of its weights stay
fixed, the objective is a quadratic, and one Newton step reaches its minimum. The method alternates
such steps with adding and removing terms. It has no loop over coordinates, so collinear terms do
not slow it down as they slow coordinate descent.

The matrices are small and the steps are many, so this uses NumPy, whose calls cost less than
torch's.
"""

from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Floats, Indices

# This is added to the diagonal for a dependent term, so that it can be active with the others.
JITTER = 1e-13
# A term is dependent if the active terms explain all but this fraction of its sum of squares.
DEPENDENT = 1e-9
# This many terms may become active at once, or half as many as are active if that is more.
MIN_ENTERING = 10
# A step tries stopping at up to this many of the points at which a weight crosses zero.
BREAKPOINTS = 16
MAX_STEPS = 2000


class _Step(Enum):
    """How a Newton step ended."""

    AT_MINIMUM = auto()  # It reached the minimum for the current active terms and signs.
    CUT_SHORT = auto()  # A weight would have changed its sign on the way.
    STUCK = auto()  # None of the terms that had just entered could move away from zero.


class ActiveSet:
    """Minimises v'Gv - 2 c'v + 2 sum(threshold * |v|) over the weights v (p,).

    Each call of `solve` starts from the previous solution, so a path of similar thresholds is fast.

    Args:
        gram: The matrix G, shaped (p, p), with a diagonal near 1.
        correlation: The vector c, shaped (p,).
    """

    def __init__(self, gram: Floats, correlation: Floats) -> None:
        self.weight = np.zeros(len(gram))
        self._gram = gram
        self._correlation = correlation
        self._residual_correlation = correlation.copy()  # c - Gv
        self._sign = np.zeros(len(gram))  # It is zero for a term that is not active.
        self._inverse = _ActiveInverse(gram)

    def solve(self, threshold: Floats, tolerance: float) -> Floats:
        """Return the best weights (p,) for the given thresholds (p,).

        `tolerance` is the error allowed in the optimality conditions, for weights and a target of
        size 1. The method also stops when rounding prevents progress, or after `MAX_STEPS`.
        """
        outcome = _Step.CUT_SHORT
        previous_error = np.inf
        for _ in range(MAX_STEPS):
            slack = tolerance * (1 + np.abs(self.weight).sum())
            if outcome is _Step.AT_MINIMUM:
                if self._admit_terms(threshold, slack):
                    previous_error = np.inf
                else:
                    error = np.abs(self._optimality_error(threshold)).max(initial=0)
                    has_stalled = error > previous_error / 2
                    if error <= slack or has_stalled:
                        break
                    previous_error = error
            outcome = self._newton_step(threshold)
            if outcome is _Step.STUCK:
                break
        return self.weight.copy()

    def _optimality_error(self, threshold: Floats) -> Floats:
        """Return minus half the gradient in the active weights, which is zero at the minimum."""
        active = self._inverse.active
        error: Floats = self._residual_correlation[active] - threshold[active] * self._sign[active]
        return error

    def _admit_terms(self, threshold: Floats, slack: float) -> bool:
        """Activate the terms whose correlation with the residual most exceeds their threshold.

        Return whether any term was activated.
        """
        excess = np.where(self._sign == 0, np.abs(self._residual_correlation) - threshold, 0)
        # Rounding to float32 makes duplicate terms tie, so they enter in order on any machine.
        by_excess = np.argsort(-excess.astype(np.float32), kind="stable")
        most = max(MIN_ENTERING, len(self._inverse.active) // 2)
        entering = by_excess[: min(most, int((excess > slack).sum()))]
        if not len(entering):
            return False
        # A dependent term's excess may be only rounding error, so only a large one forces it in.
        admitted = self._inverse.append(entering, force_first=excess[entering[0]] > 100 * slack)
        self._sign[admitted] = np.sign(self._residual_correlation[admitted])
        return len(admitted) > 0

    def _newton_step(self, threshold: Floats) -> _Step:
        """Move the active weights towards their minimum, without letting any change its sign."""
        had_new_terms = bool((self.weight[self._inverse.active] == 0).any())
        # A new term that the step would move against its sign is removed, and the step redone.
        while True:
            active = self._inverse.active
            error = self._optimality_error(threshold)
            weight = self.weight[active]
            sign = self._sign[active]
            step = self._inverse.times(error)
            wrong_way = (weight == 0) & (step * sign <= 0)
            if not wrong_way.any():
                break
            self._deactivate(active[wrong_way])

        crossing = (weight + step) * sign <= 0
        if crossing.any():
            self.weight[active] = self._best_stop(active, error, step, crossing)
            self._deactivate(active[self.weight[active] == 0])
        else:
            self.weight[active] = weight + step
        self._residual_correlation = self._correlation - self._gram @ self.weight

        if had_new_terms and weight.all() and np.abs(error).max(initial=0) < JITTER:
            return _Step.STUCK
        return _Step.CUT_SHORT if crossing.any() else _Step.AT_MINIMUM

    def _best_stop(
        self, active: Indices, error: Floats, step: Floats, crossing: NDArray[np.bool_]
    ) -> Floats:
        """Return the active weights at the best of several points along the step.

        The points are those at which a weight reaches zero, and the end. A weight that has reached
        zero stays there. `error` is the result of `_optimality_error`, and `crossing` marks the
        weights that the whole step would take to zero or past it.
        """
        weight = self.weight[active]
        share_at_zero = np.full(len(active), np.inf)
        share_at_zero[crossing] = np.minimum(-weight[crossing] / step[crossing], 1)
        shares = np.append(np.sort(share_at_zero[crossing])[:BREAKPOINTS], 1)[:, None]
        stops: Floats = np.where(shares >= share_at_zero, 0, weight + shares * step)
        moves = np.zeros((len(stops), len(self.weight)))
        moves[:, active] = stops - weight
        objective_change = ((moves @ self._gram) * moves).sum(1) - 2 * moves[:, active] @ error
        best: Floats = stops[objective_change.argmin()]
        return best

    def _deactivate(self, terms: Indices) -> None:
        self._sign[terms] = 0
        for term in terms:
            self._inverse.remove(term)


class _ActiveInverse:
    """The inverse of the active terms' Gram matrix, updated as terms are added and removed.

    It is held as a square root M, with M'M equal to the inverse. The columns of M follow `active`.
    """

    def __init__(self, gram: Floats) -> None:
        self.active: Indices = np.zeros(0, dtype=np.intp)
        self._gram = gram
        self._buffer = np.zeros_like(gram)  # M is its top left corner.

    def times(self, vector: Floats) -> Floats:
        """Return the inverse times `vector`."""
        root = self._buffer[: len(self.active), : len(self.active)]
        return (root @ vector) @ root

    def append(self, terms: Indices, force_first: bool) -> Indices:
        """Add those of `terms` that are independent of the others, and return them.

        If none is independent and `force_first` is set, the first term is added all the same.
        """
        size = len(self.active)
        root = self._buffer[:size, :size]
        explained = self._gram[np.ix_(terms, self.active)] @ root.T
        schur_complement = self._gram[np.ix_(terms, terms)] - explained @ explained.T
        lower, chosen = _independent_cholesky(schur_complement)
        if not chosen and force_first:
            unexplained = self._gram[terms[0], terms[0]] - explained[0] @ explained[0]
            lower = np.sqrt([[max(unexplained, 0) + JITTER]])
            chosen = [0]
        end = size + len(chosen)
        corner = np.linalg.inv(lower)
        self._buffer[size:end, :size] = -corner @ explained[chosen] @ root
        self._buffer[:size, size:end] = 0
        self._buffer[size:end, size:end] = corner
        self.active = np.append(self.active, terms[chosen])
        return terms[chosen]

    def remove(self, term: int) -> None:
        """Remove one active term, and move the last term into its place.

        A Householder reflection gathers the term's column of M into the last row, which is dropped.
        """
        place = int((self.active == term).argmax())
        last = len(self.active) - 1
        root = self._buffer[: last + 1, : last + 1]
        reflector = root[:, place].copy()
        reflector[last] += np.copysign(np.linalg.norm(reflector), reflector[last])
        # A recently added term's column is zero in the older rows, so those can be skipped.
        first = int((reflector != 0).argmax())
        reflector = reflector[first:]
        projection = reflector @ root[first:] * (2 / (reflector @ reflector))
        root[first:] -= np.outer(reflector, projection)
        root[:, place] = root[:, last]
        self.active = np.append(self.active[:place], np.roll(self.active[place + 1 :], 1))


def _independent_cholesky(matrix: Floats) -> tuple[Floats, list[int]]:
    """Return the lower Cholesky factor and indices of the columns independent of earlier ones."""
    try:
        lower: Floats = np.linalg.cholesky(matrix).astype(np.float64)
        if (lower.diagonal() ** 2 > DEPENDENT).all():
            return lower, list(range(len(matrix)))
    except np.linalg.LinAlgError:
        pass
    lower = np.zeros_like(matrix)
    chosen = []
    for place in range(len(matrix)):
        column = matrix[place:, place] - lower[place:, :place] @ lower[place, :place]
        if column[0] > DEPENDENT:
            lower[place:, place] = column / np.sqrt(column[0])
            chosen.append(place)
    return lower[np.ix_(chosen, chosen)], chosen
