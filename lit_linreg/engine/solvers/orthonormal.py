"""Coordinates in which the columns of the training rows are orthonormal.

The robust solvers and the standard errors work in these coordinates. The Gram matrix is the
identity there, so it never has to be inverted, and bad conditioning does no further harm.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import norms
from lit_linreg.engine.linalg.rows import zeros
from lit_linreg.engine.solvers.problem import Problem


@dataclass(frozen=True)
class Orthonormal:
    """The linear map from a row x to its orthonormal coordinates q.

        q = [1 / sqrt(W), (x - centre) R^-1]

    Here W is the sum of the row weights and R is `Problem.upper`, so the weighted sum of q q' over
    the training rows is the identity. There are m coordinates: one for the bias, if the model has
    one, and one for each kept term.

    Attributes:
        centre: The problem's centre, shaped (p,).
        basis: The matrix (1 + p, m) for which q = [1, x - centre] @ basis.
        to_coefficients: The matrix (1 + p, m) that turns a change in the weights of q into the
            change in the model's [bias, weight].
    """

    centre: Tensor
    basis: Tensor
    to_coefficients: Tensor

    @classmethod
    def of(cls, problem: Problem) -> "Orthonormal":
        """Return the coordinates in which the problem's training rows are orthonormal."""
        kept = problem.kept
        biases = int(problem.bias)
        basis = zeros(1 + len(kept), biases + int(kept.sum()))
        basis[0, :biases] = problem.moments.total_weight**-0.5
        basis[1:][kept, biases:] = problem.upper_inverse
        at_origin = basis[0] - problem.centre @ basis[1:]
        return cls(problem.centre, basis, torch.cat([at_origin[None], basis[1:]]))

    @property
    def parameters(self) -> int:
        """The number m of coordinates, which is the number of fitted coefficients."""
        return self.basis.shape[1]

    @property
    def unit_errors(self) -> Tensor:
        """The classical standard errors (1 + p,) of [bias, weight] for noise of variance 1."""
        return norms(self.to_coefficients.T)

    def __call__(self, x: Tensor) -> Tensor:
        """Return the coordinates q (n, m) of the rows x (n, p)."""
        return torch.addmm(self.basis[0], x - self.centre, self.basis[1:])

    def squared_lengths(self, x: Tensor) -> Tensor:
        """Return |q|^2 (n,) for the rows x (n, p). For an unweighted row this is its leverage."""
        # The transposed product (m, n) is faster, because the rows lie along its contiguous axis.
        q = self.basis[1:].T @ (x - self.centre).T
        # The bias has a coordinate to itself, so its square can be added separately.
        return q.square_().sum(0) + self.basis[0].square().sum()

    def to(self, device: torch.device) -> "Orthonormal":
        """Return the same coordinates with their tensors on `device`."""
        return Orthonormal(*(part.to(device) for part in vars(self).values()))
