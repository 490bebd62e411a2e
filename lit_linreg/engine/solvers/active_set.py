"""The lasso and the elastic net on a Gram matrix, by a block active-set method.

It minimises v'Gv - 2 c'v + 2 sum(t |v|), where G has a diagonal near 1. With the nonzero weights
and their signs held, that is a parabola, and one Newton step finds its bottom. So there is no loop
over coordinates, and collinear terms cost no more than others. The matrices are small and the
steps many, so this is NumPy, whose calls cost less than torch's.
"""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Places = NDArray[np.intp]

JITTER = 1e-13  # on the diagonal, so that dependent terms can be active together
DEPENDENT = 1e-9  # the share of a term's squares that the active ones leave of it
MIN_NEWCOMERS = 10
BREAKPOINTS = 16  # that a step tries, where weights cross zero
MAX_STEPS = 2000


class ActiveSet:
    """Each solution is the start of the next, so it is quickest along a path of thresholds."""

    def __init__(self, gram: Array, correlation: Array) -> None:
        self.weight = np.zeros(len(gram))
        self._gram, self._correlation = gram, correlation
        self._pull = correlation.copy()  # c - Gv
        self._sign = np.zeros(len(gram))
        self._inverse = _Inverse(gram)

    def solve(self, threshold: Array, tolerance: float) -> Array:
        """`tolerance` is on the optimality conditions, for weights and a target of size 1."""
        at_bottom: bool | None = False
        previous = np.inf
        for _ in range(MAX_STEPS):
            slack = tolerance * (1 + np.abs(self.weight).sum())
            if at_bottom and not self._admit(threshold, slack):
                error = np.abs(self._error(threshold)).max(initial=0)
                if error <= slack or error > previous / 2:  # or rounding allows no better
                    break
                previous = error
            elif at_bottom:
                previous = np.inf
            at_bottom = self._step(threshold)
            if at_bottom is None:
                break
        return self.weight.copy()

    def _error(self, threshold: Array) -> Array:
        """Of the active weights' optimality conditions: half the objective's downward slope."""
        active = self._inverse.active
        error: Array = self._pull[active] - threshold[active] * self._sign[active]
        return error

    def _admit(self, threshold: Array, slack: float) -> bool:
        """Make active the terms whose pull most exceeds their threshold. False if there is none."""
        excess = np.where(self._sign == 0, np.abs(self._pull) - threshold, 0)
        # Rounded, so that twin terms enter in their own order on any machine.
        worst = np.argsort(-excess.astype(np.float32), kind="stable")
        most = max(MIN_NEWCOMERS, len(self._inverse.active) // 2)
        newcomers = worst[: min(most, int((excess > slack).sum()))]
        if not len(newcomers):
            return False
        # A dependent term's excess may be only the Gram matrix's rounding error.
        admitted = self._inverse.append(newcomers, force_first=excess[newcomers[0]] > 100 * slack)
        self._sign[admitted] = np.sign(self._pull[admitted])
        return len(admitted) > 0

    def _step(self, threshold: Array) -> bool | None:
        """Whether it reached the bottom of this orthant; None if no newcomer could move."""
        had_newcomers = bool((self.weight[self._inverse.active] == 0).any())
        while True:
            active, error = self._inverse.active, self._error(threshold)
            weight, sign = self.weight[active], self._sign[active]
            step = self._inverse.times(error)
            backward = (weight == 0) & (step * sign <= 0)
            if not backward.any():
                break
            self._release(active[backward])
        crossing = (weight + step) * sign <= 0
        if crossing.any():
            self.weight[active] = self._best_stop(active, error, step, crossing)
            self._release(active[self.weight[active] == 0])
        else:
            self.weight[active] = weight + step
        self._pull = self._correlation - self._gram @ self.weight
        stuck = had_newcomers and weight.all() and np.abs(error).max(initial=0) < JITTER
        return None if stuck else not crossing.any()

    def _best_stop(
        self, active: Places, error: Array, step: Array, crossing: NDArray[np.bool_]
    ) -> Array:
        """The lowest of several points on the step, with the weights that cross held at zero."""
        weight = self.weight[active]
        reach = np.full(len(active), np.inf)  # the share of the step at which each reaches zero
        reach[crossing] = np.minimum(-weight[crossing] / step[crossing], 1)
        shares = np.append(np.sort(reach[crossing])[:BREAKPOINTS], 1)[:, None]
        stops: Array = np.where(shares >= reach, 0, weight + shares * step)
        moves = np.zeros((len(stops), len(self.weight)))
        moves[:, active] = stops - weight
        change = ((moves @ self._gram) * moves).sum(1) - 2 * moves[:, active] @ error
        best: Array = stops[change.argmin()]
        return best

    def _release(self, terms: Places) -> None:
        self._sign[terms] = 0
        for term in terms:
            self._inverse.remove(term)


class _Inverse:
    """A square M with M'M = the inverse of the active terms' Gram matrix, kept up to date."""

    def __init__(self, gram: Array) -> None:
        self.active: Places = np.zeros(0, dtype=np.intp)
        self._gram, self._room = gram, np.zeros_like(gram)

    def times(self, vector: Array) -> Array:
        root = self._room[: len(self.active), : len(self.active)]
        return (root @ vector) @ root

    def append(self, terms: Places, force_first: bool) -> Places:
        """Those of `terms` that others do not span are added, or else perhaps the first alone."""
        size = len(self.active)
        root = self._room[:size, :size]
        known = self._gram[np.ix_(terms, self.active)] @ root.T
        lower, chosen = _independent_cholesky(self._gram[np.ix_(terms, terms)] - known @ known.T)
        if not chosen and force_first:
            left = self._gram[terms[0], terms[0]] - known[0] @ known[0]
            lower, chosen = np.sqrt([[max(left, 0) + JITTER]]), [0]
        end, own = size + len(chosen), np.linalg.inv(lower)
        self._room[size:end, :size] = -own @ known[chosen] @ root
        self._room[:size, size:end] = 0
        self._room[size:end, size:end] = own
        self.active = np.append(self.active, terms[chosen])
        return terms[chosen]

    def remove(self, term: int) -> None:
        """A Householder reflection gathers its column into the last row, which is then dropped."""
        place, last = int((self.active == term).argmax()), len(self.active) - 1
        root = self._room[: last + 1, : last + 1]
        mirror = root[:, place].copy()
        mirror[last] += np.copysign(np.linalg.norm(mirror), mirror[last])
        first = int((mirror != 0).argmax())  # a newcomer's column is zero in the older rows
        mirror = mirror[first:]
        root[first:] -= np.outer(mirror, mirror @ root[first:] * (2 / (mirror @ mirror)))
        root[:, place] = root[:, last]
        self.active = np.append(self.active[:place], np.roll(self.active[place + 1 :], 1))


def _independent_cholesky(matrix: Array) -> tuple[Array, list[int]]:
    """The lower factor of the columns that do not depend on earlier ones, and their places."""
    try:
        lower: Array = np.linalg.cholesky(matrix).astype(np.float64)
        if (lower.diagonal() ** 2 > DEPENDENT).all():
            return lower, list(range(len(matrix)))
    except np.linalg.LinAlgError:
        pass
    lower, chosen = np.zeros_like(matrix), []
    for place in range(len(matrix)):
        column = matrix[place:, place] - lower[place:, :place] @ lower[place, :place]
        if column[0] > DEPENDENT:
            lower[place:, place] = column / np.sqrt(column[0])
            chosen.append(place)
    return lower[np.ix_(chosen, chosen)], chosen
