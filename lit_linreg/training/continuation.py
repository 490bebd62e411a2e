"""Recognising that a second `trainer.fit` continues the first, in spite of rounding.

The same rows do not always give the same last digits. A GPU adds the sums of absorbed effects and
of sparse rows in a different order each time, and another CPU or number of ranks rounds in its own
way. So nothing that was computed from the rows is compared exactly here.
"""

from typing import Any

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import probes
from lit_linreg.engine.linalg.moments import Moments
from lit_linreg.engine.solvers.problem import Problem
from lit_linreg.engine.store.dataset import same_rows, same_split
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.training.hooked_model import FittedHooks
from lit_linreg.training.whitening import Coordinates, Scaling

# Two means are the same if they differ by less than the sum of these shares of the column's
# standard deviation and of its root mean square.
SHARE_OF_SPREAD = 1e-8
SHARE_OF_SIZE = 1e-13
# Two whitenings are the same if SGD's steps in them differ by less than this share. Rounding moves
# a whitening by epsilon times the condition number, which may be 1e12.
SHARE_OF_STEP = 1e-3


def same_terms(old: Schema, new: Schema, has_same_rows: bool) -> bool:
    """Return whether two schemas make the same terms.

    Numbers that were learned from the same rows, such as a spline's knots, can differ only by
    rounding, so with `has_same_rows` they are skipped.
    """
    return old == new or (has_same_rows and old.unlearned() == new.unlearned())


def same_training_rows(old: dict[str, Any], new: dict[str, Any], moments: Moments) -> bool:
    """Return whether two values of `trained_on` describe the same rows.

    `moments` are those that the means in `new` come from. A user's loader has no checksum, so only
    the means tell its rows from others.
    """
    same_source = all(old.get(key) == new.get(key) for key in ("name", "source"))
    same_hooks = FittedHooks.of(old).name == FittedHooks.of(new).name
    if not (same_source and same_hooks and same_rows(old, new) and same_split(old, new)):
        return False
    x_rounding, y_rounding = _rounding_of_means(moments)
    return all(
        _are_within(torch.tensor(old.get(key, []), dtype=torch.float64), means, rounding)
        for key, means, rounding in [
            ("means", moments.x_mean, x_rounding),
            ("target_means", moments.y_mean, y_rounding),
        ]
        if key in new  # A wide fit does not list the means of its terms.
    )


def same_coordinates(old: Coordinates, new: Coordinates, problem: Problem) -> bool:
    """Return whether SGD would move in `old` as it would in `new`, which was made for `problem`.

    The matrices are compared by their effect and not entry by entry, because rounding alone can
    flip or rotate the axes that an SVD gives them.
    """
    if _layout(old) != _layout(new):
        return False
    x_rounding, y_rounding = _rounding_of_means(problem.moments)
    if not (
        _are_within(old.centre, new.centre, x_rounding)
        and _are_within(old.offset, new.offset, y_rounding)
        and _are_within(old.gain, new.gain, SHARE_OF_STEP * new.gain)
    ):
        return False
    step = _trial_step(new, problem)
    difference = _trial_step(old, problem) - step
    return bool((difference.norm(dim=1) <= SHARE_OF_STEP * step.norm(dim=1)).all())


def _trial_step(coordinates: Coordinates, problem: Problem) -> Tensor:
    """Return SGD's step for a fixed random residual, as the change that it makes in that residual.

    The residual has an entry for each row of the factor, and one for each term's ridge penalty.
    Measured so, every direction counts alike, however badly the terms are conditioned.
    """
    factor = problem.factor
    ridge_root = (problem.moments.total_weight * problem.curvature).sqrt()  # (k, p)
    sizes = list(factor.shape)
    of_rows, of_ridge = probes(len(ridge_root), sum(sizes)).split(sizes, dim=1)
    scaling = Scaling(coordinates)
    step = scaling(scaling.layer_gradient(of_rows @ factor + of_ridge * ridge_root))  # (k, p)
    return torch.cat([step @ factor.T, step * ridge_root], dim=1)


def _rounding_of_means(moments: Moments) -> tuple[Tensor, Tensor]:
    """Return how far rounding may move the means of the terms (p,) and of the targets (k,)."""
    share_of_length = SHARE_OF_SIZE / moments.total_weight**0.5
    return (
        SHARE_OF_SPREAD * moments.x_spread + share_of_length * moments.x_length,
        SHARE_OF_SPREAD * moments.y_variance.sqrt() + share_of_length * moments.y_length,
    )


def _layout(coordinates: Coordinates) -> dict[str, tuple[torch.Size, torch.dtype]]:
    parts = vars(coordinates).items()
    return {name: (part.shape, part.dtype) for name, part in parts if part is not None}


def _are_within(one: Tensor, other: Tensor, allowed: Tensor) -> bool:
    return one.shape == other.shape and bool(((one - other).abs() <= allowed).all())
