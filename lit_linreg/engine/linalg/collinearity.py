"""Finding aliased terms, which are linear combinations of earlier terms up to rounding error.

The test works on a factor of the Gram matrix (see `Moments`), whose columns have the same lengths
and angles as the data's, so it reads no rows.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import back_solve, inverse, norms, qr_r
from lit_linreg.engine.linalg.offload import offloaded
from lit_linreg.engine.linalg.rows import zeros

# The relative error allowed for in the data. It covers numbers saved with 15 digits, as
# spreadsheets save them.
ROUNDING = 1e-13
# A column is independent without further tests if earlier ones leave at least this fraction of
# its length unexplained.
CLEARLY_INDEPENDENT = 1e-3
# In a new row, an aliased term may differ from the combination of terms that it equalled in
# training by this fraction of its standard deviation.
HARMLESS = 1e-6
# For speed, this many columns are orthogonalised against the earlier ones in one matrix product.
PANEL_COLUMNS = 64


@offloaded
def independent_terms(factor: Tensor, magnitude: Tensor, factor_error: float) -> Tensor:
    """Return a mask (p,) of the columns of `factor` that are not combinations of earlier ones.

    The method is Gram-Schmidt from left to right, so of two collinear columns the later one is
    dropped. A column is dropped if its remainder is no larger than the rounding error of the
    combination that explains it. No threshold depends on a column's unit.

    Args:
        factor: A factor of the Gram matrix, with p columns.
        magnitude: The columns' lengths (p,) before centring. The error from rounding the data is
            proportional to them.
        factor_error: The relative error in a column from computing the factor.
    """
    height, width = factor.shape
    # Throughout, factor[:, kept] = basis @ upper, and the columns of the basis are orthonormal.
    basis = factor.new_zeros(height, height)
    upper = factor.new_zeros(height, height)
    kept: list[int] = []
    lengths = norms(factor)
    errors = _column_errors(factor, magnitude, factor_error)
    for first in range(0, width, PANEL_COLUMNS):
        old_rank = len(kept)
        on_old, panel = _project_out(basis[:, :old_rank], factor[:, first : first + PANEL_COLUMNS])
        for place in range(panel.shape[1]):
            term = first + place
            rank = len(kept)
            if rank == height or lengths[term] == 0:
                continue
            on_new, remainder = _project_out(basis[:, old_rank:rank], panel[:, place])
            coordinates = torch.cat([on_old[:, place], on_new])
            if norms(remainder) < CLEARLY_INDEPENDENT * lengths[term]:
                _, remainder = _project_out(basis[:, :rank], remainder)
                combination = back_solve(upper[:rank, :rank], coordinates[:, None])[:, 0]
                if norms(remainder) <= errors[term] + combination.abs() @ errors[kept]:
                    continue
            upper[:rank, rank] = coordinates
            upper[rank, rank] = norms(remainder)
            basis[:, rank] = remainder / upper[rank, rank]
            kept.append(term)
    mask = torch.zeros(width, dtype=torch.bool)
    mask[kept] = True
    return mask


@dataclass(frozen=True)
class Dependencies:
    """Each aliased column as a linear combination of the kept columns.

    Attributes:
        aliased: The indices (a,) of the a aliased columns.
        recipes: The coefficients (p, a) of the combinations, so that
            factor[:, aliased] = factor @ recipes. The row of an aliased column is zero.
        involved: A mask (p, a) of the coefficients that contribute more than rounding error.
        error: The distance (a,) that rounding may leave between a column and its combination.
    """

    aliased: Tensor
    recipes: Tensor
    involved: Tensor
    error: Tensor


def find_dependencies(
    factor: Tensor, kept: Tensor, magnitude: Tensor, factor_error: float
) -> Dependencies:
    """Regress each aliased column of `factor` on the columns in the mask `kept` (p,).

    `magnitude` and `factor_error` describe the rounding errors, as for `independent_terms`.
    """
    aliased = (~kept).nonzero()[:, 0]
    rank = int(kept.sum())
    recipes = zeros(len(kept), len(aliased))
    # This is the length of each kept column's residual on the other kept columns.
    unexplained = zeros(len(kept))
    if rank and factor[:, aliased].any():
        both = qr_r(torch.cat([factor[:, kept], factor[:, aliased]], dim=1))
        upper = both[:rank, :rank]
        recipes[kept] = back_solve(upper, both[:rank, rank:])
        unexplained[kept] = 1 / norms(inverse(upper).T)
    errors = _column_errors(factor, magnitude, factor_error)
    error = errors[aliased] + errors @ recipes.abs()
    involved = recipes.abs() * unexplained[:, None] > error
    return Dependencies(aliased=aliased, recipes=recipes, involved=involved, error=error)


def _column_errors(factor: Tensor, magnitude: Tensor, factor_error: float) -> Tensor:
    """Return the length (p,) of the rounding error that each column may hold."""
    return ROUNDING * magnitude + factor_error * norms(factor)


def _project_out(basis: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return the coordinates of `columns` on an orthonormal basis, and their remainder.

    The projection is done twice, which keeps the remainder orthogonal in spite of rounding.
    """
    first = basis.T @ columns
    remainder = columns - basis @ first
    second = basis.T @ remainder
    return first + second, remainder - basis @ second
