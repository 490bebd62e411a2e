"""First-order bounds on the rounding error of each least-squares coefficient.

Let G be the Gram matrix and e the residuals, and let d mark an error. Errors in the data move the
weights by G^-1 X' (dy - dX w) + G^-1 dX' e. Errors in the normal equation move them by
G^-1 (d(X'y) - dG w). Each column's error is taken to be proportional to its length, so a small
weight beside a dominant term has fewer digits than the condition number alone would suggest.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import matmul, norms
from lit_linreg.engine.linalg.rows import EPSILON
from lit_linreg.engine.solvers.problem import Problem, TriangularForm

# Storing a column in float64 may change it by this share of its length.
DATA_ERROR = 2 * EPSILON
# An error is negligible below this share of the coefficient, or of `RoundingErrors.noise`.
NEGLIGIBLE = 1e-8
# An error above this share of the coefficient's standard error calls for refinement.
STANDARD_ERROR_SHARE = 1e-3
# The user is warned if the data support fewer digits of the weights than this.
FEW_DIGITS = 8


@dataclass(frozen=True)
class RoundingErrors:
    """Bounds on the rounding errors of the bias and the kept weights, each shaped (targets, 1 + r).

    Attributes:
        from_data: The error from rounding the data to float64, which no method can avoid.
        from_solving: The error from computing the factor, which refinement removes.
        noise: The size at which a coefficient would explain a sum of squares as large as that of
            the residuals. It is about the standard error times the square root of the row count.
    """

    from_data: Tensor
    from_solving: Tensor
    noise: Tensor

    def need_refinement(self, coefficients: Tensor, rows: int) -> bool:
        """Return whether solving may have cost any weight digits that matter.

        That happens beside a dominant term, or when the data has almost no noise. `coefficients`
        is shaped (targets, 1 + r), and `rows` is the number of training rows.
        """
        allowed = NEGLIGIBLE * coefficients.abs().maximum(self.noise)
        standard_errors = self.noise / math.sqrt(rows)
        allowed = allowed.minimum(STANDARD_ERROR_SHARE * standard_errors)
        return bool((self.from_solving > allowed)[:, 1:].any())

    def digits(self, coefficients: Tensor, refined: bool, penalised: bool) -> float:
        """Return the number of reliable digits in the least accurate of the `coefficients`.

        A coefficient that is zero to within rounding has no digits to count, and is skipped.
        `refined` says whether refinement has removed the error `from_solving`, and `penalised`
        whether the fit has a ridge penalty.
        """
        error = self.from_data if refined else self.from_data + self.from_solving
        size = coefficients.abs()
        is_zero = (size <= error) & (error <= NEGLIGIBLE * self.noise)
        # A penalised fit is never refined, and its tiny weights are shrunk rather than zero.
        if not penalised:
            is_zero |= size <= self.from_data / 4
        worst = float(torch.where(is_zero, 0, error / size).max())
        return max(0.0, -math.log10(max(worst, EPSILON)))


@dataclass(frozen=True)
class Sensitivity:
    """How the bias and the kept weights respond to errors, under one strength of ridge.

    Attributes:
        gram_inverse: The matrix (1 + r, r) that turns a change in X'y into the change in them.
        by_centred_y: How far (1 + r,) an error of length 1 in the centred y can move each of them.
        lengths: The square roots (r,) of the diagonal of G, which includes the ridge.
    """

    gram_inverse: Tensor
    by_centred_y: Tensor
    lengths: Tensor

    @classmethod
    def from_factor(cls, centre: Tensor, form: TriangularForm) -> "Sensitivity":
        """Return it for the kept terms' `centre` (r,), and the `form` whose R has R'R = G."""
        upper_inverse = form.upper_inverse
        # This matrix (1 + r, r) turns a change in R w into the change in the bias and the weights.
        response = torch.cat([-centre[None] @ upper_inverse, upper_inverse])
        return cls(
            gram_inverse=matmul(response, upper_inverse.T),
            by_centred_y=norms(response.T),
            lengths=norms(form.upper),
        )

    @classmethod
    def from_inverse(cls, centre: Tensor, gram_inverse: Tensor, lengths: Tensor) -> "Sensitivity":
        """Return it for the kept terms' `centre` (r,), and the inverse (r, r) of G."""
        of_bias = -centre[None] @ gram_inverse
        variances = torch.cat([-of_bias @ centre, gram_inverse.diagonal()])
        return cls(
            gram_inverse=torch.cat([of_bias, gram_inverse]),
            by_centred_y=variances.abs().sqrt(),
            lengths=lengths,
        )


def rounding_errors(
    problem: Problem, sensitivity: Sensitivity, weight: Tensor, targets: Tensor
) -> RoundingErrors:
    """Bound the rounding errors in the solution of the normal equation under one ridge.

    Args:
        problem: The problem that the equation comes from.
        sensitivity: How its solution responds to errors.
        weight: The solution, shaped (t, r).
        targets: A mask (k,) of the t targets that were solved for.
    """
    moments = problem.moments
    kept = problem.kept
    root_weight = math.sqrt(moments.total_weight)
    # An error of length 1 in y can move each coefficient this far.
    by_y = sensitivity.by_centred_y.clone()
    by_y[0] = math.hypot(by_y[0], problem.bias / root_weight)

    misfit = problem.factor[:, kept] @ weight.T - problem.projected[:, targets]
    residual_length = (misfit.square().sum(0) + moments.residual_ss[targets]).sqrt()  # (t,)

    def summands_length(x_length: Tensor, y_length: Tensor) -> Tensor:
        """Return the combined length (t,) of y and of each term times its weight."""
        return y_length[targets].hypot(norms((weight * x_length).T))

    def sensitivity_to_x(x_length: Tensor) -> Tensor:
        """Return how far relative errors in X move each coefficient (1 + r,), per unit residual."""
        return norms((sensitivity.gram_inverse * x_length).T)

    # The data was rounded before it was centred, so its errors follow the uncentred lengths.
    raw_summands = summands_length(moments.x_length[kept], moments.y_length)
    raw_by_x = sensitivity_to_x(moments.x_length[kept])
    from_data = DATA_ERROR * (raw_summands.outer(by_y) + residual_length.outer(raw_by_x))

    y_length = root_weight * moments.y_variance.sqrt().hypot(moments.y_mean - problem.y_centre)
    summands = summands_length(sensitivity.lengths, y_length)
    by_x = sensitivity_to_x(sensitivity.lengths)
    if moments.gram_condition is None:  # The factor came from QR.
        from_solving = moments.sum_error * (summands.outer(by_y) + residual_length.outer(by_x))
    else:
        from_solving = moments.sum_error * summands.outer(by_x.maximum(by_y))
        # A Gram matrix gives the residuals only as a difference of squares, which may be all error.
        certain_squares = residual_length.square() - moments.sum_error * summands.square()
        residual_length = certain_squares.clamp(min=0).sqrt()
    noise = residual_length.outer(by_y)
    return RoundingErrors(from_data=from_data, from_solving=from_solving, noise=noise)


def term_digits(problem: Problem, condition: float) -> float:
    """Return how many digits of the weights the terms can support, whatever the target is.

    Digits are lost to collinearity, which the condition number `condition` measures, and to a term
    whose mean is large beside its standard deviation. The larger of the two losses counts.
    """
    spread = problem.moments.x_spread
    offsets = torch.where(problem.kept & (spread > 0), problem.centre / spread, 0)
    worst = float(offsets.abs().cpu().numpy().max(initial=condition))
    return max(0.0, -math.log10(EPSILON * worst))
