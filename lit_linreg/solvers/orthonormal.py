"""Coordinates in which the training rows are orthonormal.

A row becomes q = [1 / sqrt(sum(weight)), (x - centre) R^-1]. There the inverse of the Gram matrix
is the identity, and bad conditioning does no further harm. Shapes use m parameters: the bias, if
there is one, and the kept terms.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.linalg.rows import zeros
from lit_linreg.linalg.triangular import norms
from lit_linreg.solvers.problem import Problem


@dataclass(frozen=True)
class Orthonormal:
    centre: Tensor  # (p,)
    basis: Tensor  # (1 + p, m): q = [1, x - centre] @ basis
    to_coefficients: Tensor  # (1 + p, m): from a change in q's weights to one in [bias, weight]

    @classmethod
    def of(cls, problem: Problem) -> "Orthonormal":
        kept, bias = problem.kept, int(problem.bias)
        basis = zeros(1 + len(kept), bias + int(kept.sum()))
        basis[0, :bias] = problem.moments.total_weight**-0.5
        basis[1:][kept, bias:] = problem.upper_inverse
        at_origin = basis[0] - problem.centre @ basis[1:]
        return cls(problem.centre, basis, torch.cat([at_origin[None], basis[1:]]))

    @property
    def parameters(self) -> int:
        return self.basis.shape[1]

    @property
    def unit_errors(self) -> Tensor:
        """The classical standard errors of [bias, weight] if the noise had variance 1."""
        return norms(self.to_coefficients.T)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addmm(self.basis[0], x - self.centre, self.basis[1:])

    def squared_lengths(self, x: Tensor) -> Tensor:
        """|q|^2 of each row. It is quicker with the rows along the fast axis."""
        q = self.basis[1:].T @ (x - self.centre).T  # the bias has a coordinate to itself
        return q.square_().sum(0) + self.basis[0].square().sum()

    def to(self, device: torch.device) -> "Orthonormal":
        return Orthonormal(*(part.to(device) for part in vars(self).values()))
