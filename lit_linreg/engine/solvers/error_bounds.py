"""How wrong rounding can have made each coefficient, to first order.

With G the Gram matrix and r the residuals, errors in the data move the weights by
G^-1 X' (dy - dX w) + G^-1 dX' r, and errors in the normal equations by G^-1 (d(X'y) - dG w). Each
column's error is taken in proportion to its length, so a small weight beside a dominant term
has fewer digits than the condition number alone would say.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import inverse, norms
from lit_linreg.engine.linalg.rows import EPSILON
from lit_linreg.engine.solvers.problem import Problem

DATA_ERROR = 2 * EPSILON  # as a share of a column's length
NEGLIGIBLE = 1e-8  # of a weight, or of the weight whose term would move y as much as the noise does
STANDARD_ERROR_SHARE = 1e-3


@dataclass(frozen=True)
class RoundingErrors:
    """Each is (targets, 1 + r): for the bias, and for the weights of the kept terms."""

    from_data: Tensor  # from rounding the data to float64, which no method avoids
    from_solving: Tensor  # from the factor, which refinement removes
    noise: Tensor  # the coefficient that would explain as much as the residuals hold

    def need_refinement(self, coefficients: Tensor, rows: int) -> bool:
        """Whether solving may have lost digits that matter: beside a dominant term, or no noise."""
        allowed = NEGLIGIBLE * coefficients.abs().maximum(self.noise)
        standard_errors = self.noise / math.sqrt(rows)
        allowed = allowed.minimum(STANDARD_ERROR_SHARE * standard_errors)
        return bool((self.from_solving > allowed)[:, 1:].any())

    def digits(self, coefficients: Tensor, refined: bool, penalised: bool) -> float:
        """Of the worst coefficient. One that is zero within rounding has no digits to count."""
        error = self.from_data if refined else self.from_data + self.from_solving
        size = coefficients.abs()
        zero = (size <= error) & (error <= NEGLIGIBLE * self.noise)
        if not penalised:  # a penalty makes weights small that are not zero, and is not refined
            zero |= size <= self.from_data / 4
        worst = float(torch.where(zero, 0, error / size).max())
        return max(0.0, -math.log10(max(worst, EPSILON)))


def rounding_errors(
    problem: Problem, upper: Tensor, weight: Tensor, targets: Tensor
) -> RoundingErrors:
    """For the `targets` (a mask) that `upper` was solved for. `weight` is (targets, r)."""
    moments, kept = problem.moments, problem.kept
    root = math.sqrt(moments.total_weight)
    upper_inverse = inverse(upper)
    rows = torch.cat([-problem.centre[kept][None] @ upper_inverse, upper_inverse])  # (1 + r, r)
    by_y = norms(rows.T)  # how far an error of length 1 in y can move each coefficient
    by_y[0] = math.hypot(by_y[0], problem.bias / root)
    gram_inverse = rows @ upper_inverse.T

    misfit = problem.factor[:, kept] @ weight.T - problem.projected[:, targets]
    residual = (misfit.square().sum(0) + moments.residual_ss[targets]).sqrt()  # (targets,)

    def sensitivities(x_length: Tensor, y_length: Tensor) -> tuple[Tensor, Tensor]:
        """The length of y and of its parts (targets,), and the reach of X' errors (1 + r,)."""
        parts = y_length[targets].hypot(norms((weight * x_length).T))
        return parts, norms((gram_inverse * x_length).T)

    raw_parts, raw_by_x = sensitivities(moments.x_length[kept], moments.y_length)
    from_data = DATA_ERROR * (raw_parts.outer(by_y) + residual.outer(raw_by_x))

    y_length = root * moments.y_variance.sqrt().hypot(moments.y_mean - problem.y_centre)
    parts, by_x = sensitivities(norms(upper), y_length)
    if moments.gram_condition is None:
        from_solving = moments.sum_error * (parts.outer(by_y) + residual.outer(by_x))
    else:
        from_solving = moments.sum_error * parts.outer(by_x.maximum(by_y))
        # The Gram matrix has the residuals only as a difference of squares, which may be all error.
        residual = (residual.square() - moments.sum_error * parts.square()).clamp(min=0).sqrt()
    return RoundingErrors(from_data, from_solving, residual.outer(by_y))
