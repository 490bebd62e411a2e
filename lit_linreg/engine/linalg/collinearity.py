"""Which terms repeat earlier ones. This is the only place where collinearity is decided."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import back_solve, inverse, norms, qr_r
from lit_linreg.engine.linalg.rows import zeros

ROUNDING = 1e-13  # above the error of numbers saved with 15 digits, as spreadsheets save them
SUSPECT = 1e-3  # a column that keeps more of its length than this stands by itself
HARMLESS = 1e-6  # a new row may miss a relation by this share of the aliased term's spread
PANEL = 64


def independent_terms(factor: Tensor, magnitude: Tensor, factor_error: float) -> Tensor:
    """A mask (p,) of the columns of `factor` that earlier columns do not explain.

    Gram-Schmidt from left to right, so the later column loses. What is left of a column is
    compared with the error of the sum that explains it. That comes from rounding the data, in
    proportion to `magnitude`, the columns' lengths before centring, and from computing the factor.
    No threshold depends on a column's unit.
    """
    height, width = factor.shape
    basis, upper = zeros(height, height), zeros(height, height)  # factor[:, kept] = basis @ upper
    kept: list[int] = []
    lengths = norms(factor)
    noise = _noise(factor, magnitude, factor_error)
    for first in range(0, width, PANEL):
        old = len(kept)  # whole panels are taken off the old basis at once, for speed
        on_old, panel = _project_out(basis[:, :old], factor[:, first : first + PANEL])
        for place in range(panel.shape[1]):
            term, rank = first + place, len(kept)
            if rank == height or lengths[term] == 0:
                continue
            on_new, left = _project_out(basis[:, old:rank], panel[:, place])
            parts = torch.cat([on_old[:, place], on_new])
            if norms(left) < SUSPECT * lengths[term]:
                left = _project_out(basis[:, :rank], left)[1]
                recipe = back_solve(upper[:rank, :rank], parts[:, None])[:, 0]
                if norms(left) <= noise[term] + recipe.abs() @ noise[kept]:
                    continue
            upper[:rank, rank], upper[rank, rank] = parts, norms(left)
            basis[:, rank] = left / upper[rank, rank]
            kept.append(term)
    mask = torch.zeros(width, dtype=torch.bool)
    mask[kept] = True
    return mask


@dataclass(frozen=True)
class Dependencies:
    """How a aliased columns are made of the kept ones: factor[:, aliased] = factor @ recipes."""

    aliased: Tensor  # (a,) their places
    recipes: Tensor  # (p, a); the row of an aliased column is zero
    involved: Tensor  # (p, a) true where a recipe needs that column for more than rounding error
    error: Tensor  # (a,) the length that rounding may leave between a column and its recipe


def find_dependencies(
    factor: Tensor, kept: Tensor, magnitude: Tensor, factor_error: float
) -> Dependencies:
    """Regress each aliased column on the kept ones. The arguments are `independent_terms`' own."""
    aliased, rank = (~kept).nonzero()[:, 0], int(kept.sum())
    recipes = zeros(len(kept), len(aliased))
    own_length = zeros(len(kept))  # what the other kept columns leave of each
    if rank and factor[:, aliased].any():
        both = qr_r(torch.cat([factor[:, kept], factor[:, aliased]], dim=1))
        upper = both[:rank, :rank]
        recipes[kept] = back_solve(upper, both[:rank, rank:])
        own_length[kept] = 1 / norms(inverse(upper).T)
    noise = _noise(factor, magnitude, factor_error)
    error = noise[aliased] + noise @ recipes.abs()
    return Dependencies(aliased, recipes, recipes.abs() * own_length[:, None] > error, error)


def _noise(factor: Tensor, magnitude: Tensor, factor_error: float) -> Tensor:
    """The length of each column's error."""
    return ROUNDING * magnitude + factor_error * norms(factor)


def _project_out(basis: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Coordinates on an orthonormal basis and the remainder. Twice over keeps it orthogonal."""
    first = basis.T @ columns
    left = columns - basis @ first
    second = basis.T @ left
    return first + second, left - basis @ second
