"""R's basis of natural cubic splines, written out as one polynomial for each stretch."""

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import BSpline

Floats = NDArray[np.float64]


def knot_shares(df: int) -> list[float]:
    """The quantiles that are knots: both ends, and df - 1 evenly between."""
    return [*(step * (1 / df) for step in range(df)), 1.0]


def spline_knots(quantiles: Floats) -> Floats | None:
    """Inner knots that tie with an end move inwards, as R moves them. None if they all do."""
    low, inner, high = quantiles[0], quantiles[1:-1].copy(), quantiles[-1]
    if low == high:
        return None
    for end in (low, high):
        tied = inner == end
        if tied.any():
            if tied.all():
                return None
            nearest = inner[~tied].min() if end == low else inner[~tied].max()
            inner[tied] += (nearest - end) / 8
    return np.concatenate([[low], inner, [high]])


def spline_pieces(knots: Floats) -> Floats:
    """The `pieces` of a `Spline`, (knots + 1, 4, df).

    The basis is the cubic B-splines but the first, turned by a QR decomposition so that the second
    derivative is zero at both ends.
    """
    padded = np.pad(knots, 3, mode="edge")
    b_splines = BSpline(padded, np.eye(len(padded) - 4)[:, 1:], k=3)
    bending = b_splines(knots[[0, -1]], nu=2)  # (2, df + 2)
    straight = np.linalg.qr(bending.T, mode="complete")[0][:, 2:]  # (df + 2, df)
    starts = np.append(knots[0], knots)
    taylor = [
        b_splines(starts, nu=order) / factorial for order, factorial in enumerate((1, 1, 2, 6))
    ]
    pieces: Floats = np.einsum("kib,bj->ikj", np.stack(taylor), straight)
    pieces[[0, -1], 2:] = 0  # outside the knots
    return pieces
