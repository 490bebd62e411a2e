"""An approximate whitening of a wide problem, for conjugate gradients and for SGD.

Exact whitening needs the factor of X'X. Two cheap parts stand in for it:

- A *damped diagonal* scales each term. Frequent terms, such as common words, are shrunk by their
  sum of squares. Rare ones are all left at about one scale, since scaling each to length 1 would
  spread out the many equal eigenvalues that the ridge gives them.
- Dense rows, such as a network's activations, have a few very steep directions that no scaling
  removes. A randomised *Nyström* approximation of X'X finds them (Frangella, Tropp and Udell,
  2023). On sparse rows that gains nothing.

The whitening affects only how quickly the solvers converge, and not their answer.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import probes, svd
from lit_linreg.engine.solvers.wide.problem import WideProblem

NYSTROM_RANK = 100
MAX_BASIS_ENTRIES = 2**24


@dataclass(frozen=True)
class Whitener:
    """The map v -> (v - v @ basis.T @ basis) * scale, from whitened weights to the data's units.

    Attributes:
        scale: A factor (p,) for each term. It is zero for a term that the bias accounts for.
        basis: The steep directions (r, p), or None. The longer one is, the more it is shrunk.
    """

    scale: Tensor
    basis: Tensor | None = None

    def precondition(self, gradient: Tensor) -> Tensor:
        """Return gradient @ H^-1, roughly, for a gradient (k, p)."""
        whitened = deflate(gradient * self.scale, self.basis)
        return deflate(whitened, self.basis).mul_(self.scale)


def deflate(vectors: Tensor, basis: Tensor | None) -> Tensor:
    """Return `vectors` (k, p) with their parts along the steep directions of `basis` shrunk."""
    return vectors if basis is None else vectors - vectors @ basis.T @ basis


def whitener_of(problem: WideProblem) -> Whitener:
    """Return the whitener for the problem's own ridge, on the device. Every rank must call this."""
    return Whiteners(problem).at(float(problem.ridge[0]))


class Whiteners:
    """Makes the whitener of one set of rows for any strength of ridge, on the rows' device.

    Dense rows take one pass here, so every rank must make it.
    """

    def __init__(self, problem: WideProblem) -> None:
        device = problem.rows.ranks.device
        moments = problem.moments
        # In these units the penalty is the same for every term.
        mean_square = problem.mean_square / problem.penalty.square()
        self._total_weight = moments.total_weight
        self._unit = torch.where(mean_square > 0, 1 / problem.penalty, 0).to(device)
        self._diagonal = (mean_square + typical_row(mean_square) / moments.rows).to(device)
        self._steep: tuple[Tensor, Tensor] | None = None
        if moments.is_sparse or not mean_square.any():
            return
        if moments.rows < len(mean_square):
            # Most eigenvalues of X'X are then zero, and only one scale for all keeps them together.
            self._diagonal = self._diagonal.median().expand(len(mean_square))
        self._steep = _nystrom(problem, self._unit * self._diagonal.rsqrt())

    def at(self, alpha: float) -> Whitener:
        """Return the whitener for a ridge of this strength."""
        curvature = alpha / self._total_weight
        if self._steep is None:
            return Whitener(scale=self._unit * (self._diagonal + curvature).rsqrt())
        eigenvalues, directions = self._steep
        eigenvalues = eigenvalues + curvature / self._diagonal.median()
        least = eigenvalues.min()
        lengths = (1 - (least / eigenvalues).sqrt()).sqrt()
        return Whitener(
            scale=self._unit * (self._diagonal * least).rsqrt(), basis=lengths[:, None] * directions
        )


def typical_row(mean_square: Tensor) -> float:
    """Return the mean squared length of a row, given each term's mean square (p,).

    A column in large units, such as a price, would make up nearly all of that. So no term counts
    for more than ten times the hundredth largest, or than 1, which is the most for a dummy.
    """
    largest = mean_square.topk(min(100, len(mean_square))).values
    limit = max(10 * float(largest[-1]), 1.0)
    return float(mean_square.clamp(max=limit).sum()) or 1.0


def _nystrom(problem: WideProblem, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return the largest eigenvalues (r,) of X'X / W for scaled terms, and their vectors (r, p)."""
    terms = len(scale)
    rank = max(1, min(NYSTROM_RANK, MAX_BASIS_ENTRIES // terms))
    sketch = (probes(rank, terms) / terms**0.5).to(scale.device)  # Its rows are nearly orthonormal.
    image = problem.gram_times(sketch * scale) * scale
    # The shift keeps the small matrix below positive definite when X'X has a lower rank. It also
    # outweighs any negative eigenvalue that rounding leaves when terms far from 0 are centred.
    least_eigenvalue = float(torch.linalg.eigvalsh(image @ sketch.T)[0])
    shift = 1e-12 * float(torch.linalg.matrix_norm(image)) + 4 * max(0.0, -least_eigenvalue)
    image += shift * sketch
    lower = torch.linalg.cholesky(image @ sketch.T)
    root = torch.linalg.solve_triangular(lower, image, upper=False)  # X'X / W is about root' root.
    basis, triangle = torch.linalg.qr(root.T)
    rotation, singular_values, _ = svd(triangle)
    return singular_values.square(), (basis @ rotation).T.contiguous()
