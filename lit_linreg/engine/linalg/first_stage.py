"""The first stage of two-stage least squares (2SLS), which is solved from the moments.

The rows have the terms [W, E, Z]: the controls, the instrumented terms and the instruments. The
first stage regresses E on [W, Z]. The second stage is then ordinary least squares of y on
[W, fitted E], which both solvers minimise as they would any other fit.

The fitted terms are linear in [W, Z], so the moments of both stages follow from those of
[W, E, Z, y], and neither takes a pass over the rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lit_linreg.engine.linalg.collinearity import independent_terms
from lit_linreg.engine.linalg.decompositions import back_solve, condition_number, norms, qr, qr_r
from lit_linreg.engine.linalg.moments import MAX_GRAM_LOSS, Moments
from lit_linreg.engine.linalg.rows import Batch, zeros


@dataclass(frozen=True)
class FirstStage:
    """The regression of the instrumented terms on the controls and the instruments.

    Attributes:
        moments: The moments of the training rows, whose j terms are [W, E, Z].
        bias: Whether both stages have an intercept.
        controls: The indices of W, which come first.
        instrumented: The indices of the e terms of E, which come next.
        instruments: The indices of Z, which come last.
    """

    moments: Moments
    bias: bool
    controls: range
    instrumented: range
    instruments: range

    @property
    def terms(self) -> int:
        """The number p of the model's terms, [W, E]."""
        return self.instrumented.stop

    @cached_property
    def regressors(self) -> list[int]:
        """The indices of the controls and the instruments that are not aliased."""
        return self.independent([*self.controls, *self.instruments])

    @property
    def used_instruments(self) -> list[int]:
        """The indices of the instruments that are not aliased."""
        return [index for index in self.regressors if index in self.instruments]

    def independent(self, terms: list[int]) -> list[int]:
        """Return those of these terms that are not linear combinations of the ones before them."""
        is_independent = independent_terms(
            self._factor[:, terms],
            magnitude=self.moments.x_length[terms],
            factor_error=self.moments.factor_error,
        )
        return [term for term, keep in zip(terms, is_independent.tolist(), strict=True) if keep]

    def unidentified(self) -> list[int]:
        """Return the indices of the instrumented terms whose fitted values are aliased."""
        fitted = self._factor[:, self.regressors] @ self.weight[self.regressors]
        is_independent = independent_terms(
            torch.cat([self._factor[:, self.controls], fitted], dim=1),
            magnitude=self.moments.x_length[: self.terms],
            factor_error=self.moments.factor_error,
        )
        return [term for term in self.instrumented if not is_independent[term]]

    @cached_property
    def weight(self) -> Tensor:
        """The first stage's slopes (j, e). They are zero for E itself and for aliased terms."""
        basis, upper = self._decomposition
        weight = zeros(self.instruments.stop, len(self.instrumented))
        weight[self.regressors] = back_solve(upper, basis.T @ self._factor[:, self.instrumented])
        return weight

    @property
    def centre(self) -> Tensor:
        """The point (j,) that the first stage passes through: the means, or zero with no bias."""
        return self.moments.x_mean * self.bias

    def explained_by_instruments(self) -> Tensor:
        """Return the part of E that the m instruments explain beyond the controls, shaped (m, e).

        It is in orthonormal coordinates, so its columns have the lengths and angles of that part.
        """
        basis, _ = self._decomposition
        return basis[:, -len(self.used_instruments) :].T @ self._factor[:, self.instrumented]

    def explained_residual_squares(self, weight: Tensor) -> Tensor:
        """Return how much (k,) of the squared residuals of the model [W, Z] can explain.

        `weight` (k, p) has the model's slopes, and the residuals are those of the actual terms.
        """
        basis, _ = self._decomposition
        factor, projected = self.moments.factors(centred=self.bias)
        residuals = projected - factor[:, : self.terms] @ weight.T
        return (basis.T @ residuals).square().sum(0)

    def actual_moments(self) -> Moments:
        """Return the moments of the targets and the actual terms, [W, E]."""
        return self._with_terms(self._identity[:, : self.terms], self.moments.x_mean[: self.terms])

    def second_stage_moments(self) -> Moments:
        """Return the moments of the targets and the second stage's terms, [W, fitted E]."""
        recipes = torch.cat([self._identity[:, self.controls], self.weight], dim=1)
        mean = self.centre[: self.terms] + (self.moments.x_mean - self.centre) @ recipes
        return self._with_terms(recipes, mean)

    def regression_moments(self, combinations: Tensor) -> Moments:
        """Return the moments whose terms are the `regressors`, and whose targets are made of E.

        The targets are E @ `combinations`, which is shaped (e, any).
        """
        moments = self.moments
        target_lengths = moments.x_length[self.instrumented] @ combinations.abs()
        regression = replace(
            moments,
            x_mean=moments.x_mean[self.regressors],
            y_mean=moments.x_mean[self.instrumented] @ combinations,
            factor=moments.factor[:, self.regressors],
            projected=moments.factor[:, self.instrumented] @ combinations,
            residual_ss=zeros(combinations.shape[1]),
            raw_lengths=torch.cat([moments.x_length[self.regressors], target_lengths]),
        )
        return _triangular(regression)

    def _with_terms(self, recipes: Tensor, mean: Tensor) -> Moments:
        """Return the moments of the p terms with this `mean` that vary as x @ `recipes` (j, p)."""
        moments = self.moments
        combined = replace(
            moments,
            x_mean=mean,
            factor=moments.factor @ recipes,
            raw_lengths=torch.cat([moments.x_length[: self.terms], moments.y_length]),
        )
        return _triangular(combined)

    @property
    def _identity(self) -> Tensor:
        return torch.eye(self.instruments.stop, dtype=torch.float64)

    @cached_property
    def _factor(self) -> Tensor:
        factor, _ = self.moments.factors(centred=self.bias)
        return factor

    @cached_property
    def _decomposition(self) -> tuple[Tensor, Tensor]:
        basis, upper = qr(self._factor[:, self.regressors])
        return basis, upper


class StageRows:
    """Turns a block with the terms [W, E, Z] into a block of one stage, on the same device."""

    def __init__(self, stage: FirstStage, device: torch.device) -> None:
        self._instrumented = slice(stage.instrumented.start, stage.instrumented.stop)
        self._regressors = torch.tensor(stage.regressors, device=device)
        self._centre = stage.centre.to(device)
        self._weight = stage.weight.to(device)

    def actual(self, block: Batch) -> Batch:
        """Return the block with the model's own terms, [W, E], which are the ones to score."""
        return block._replace(x=block.x[:, : self._instrumented.stop])

    def first(self, block: Batch, combinations: Tensor) -> Batch:
        """Return the block whose moments are `FirstStage.regression_moments`."""
        return block._replace(
            x=block.x.index_select(1, self._regressors),
            y=block.x[:, self._instrumented] @ combinations,
            offset=None,
        )

    def second(self, block: Batch) -> Batch:
        """Return the block with the second stage's terms, [W, fitted E]."""
        fitted = torch.addmm(self._centre[self._instrumented], block.x - self._centre, self._weight)
        return block._replace(x=torch.cat([block.x[:, : self._instrumented.start], fitted], dim=1))

    def with_actual_residuals(self, block: Batch, weight: Tensor) -> Batch:
        """Return the second stage's block, with y shifted so that its residuals are the model's.

        The standard errors of 2SLS pair the fitted terms with the residuals of the actual ones. For
        the model's slopes `weight` (k, p), these rows give any estimator of least squares both.
        """
        second = self.second(block)
        unexplained = block.x[:, self._instrumented] - second.x[:, self._instrumented]
        return second._replace(y=block.y - unexplained @ weight[:, self._instrumented].T)


def _triangular(moments: Moments) -> Moments:
    """Return the same moments with a triangular factor, and with its own condition number.

    Moments that came from Cholesky count as QR's if their new terms are badly conditioned. The
    solver then looks for aliased terms, and refines its solution from the rows. So do moments that
    have become small, because the quick refinement of small Cholesky moments ignores row weights.
    """
    terms = len(moments.x_mean)
    upper = qr_r(torch.cat([moments.factor, moments.projected], dim=1))
    factor = upper[:, :terms]
    varying = factor[:, norms(factor) > 0]
    condition = None
    is_from_cholesky = moments.gram_condition is not None and not moments.small
    if is_from_cholesky and 0 < varying.shape[1] <= len(varying):
        condition = condition_number(qr_r(varying))
        if not condition**2 * moments.cancellation <= MAX_GRAM_LOSS:  # This form also catches NaN.
            condition = None
    return replace(moments, factor=factor, projected=upper[:, terms:], gram_condition=condition)
