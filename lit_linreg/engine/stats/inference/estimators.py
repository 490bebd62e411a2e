"""Least squares, Huber and quantile regression as M-estimators: each row's influence on the fit.

A row's influence on the parameters is the inverse Hessian of the loss (the sandwich's "bread")
times the row's gradient. A sandwich covariance is a sum of products of these influences, so each
loss needs only one class here to get standard errors of any sandwich.

Everything is in orthonormal coordinates, where a row of terms x becomes a row q and the Hessian of
least squares is the identity.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from scipy import special
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import condition_number, norms
from lit_linreg.engine.linalg.rows import EPSILON, Batch, Rows
from lit_linreg.engine.solvers.least_squares import MAX_UNREFINED_CONDITION
from lit_linreg.engine.solvers.losses import HUBER_THRESHOLD, HuberLoss, Loss, QuantileLoss
from lit_linreg.engine.solvers.problem import Fit, Orthonormal, Problem, ReferenceSolution
from lit_linreg.engine.solvers.robust.passes import newton_solve, spaced_sample
from lit_linreg.engine.solvers.robust.solve import negligible_residual

# The rounding error of a residual, relative to the size of the target and of the terms' parts in
# it. This also covers data that was saved with 15 significant digits.
RESIDUAL_ROUNDING = 16 * EPSILON
# The error of a robust fit's residuals, relative to Huber's scale or to a quantile's bandwidth.
ROBUST_ROUNDING = 1e6 * EPSILON
# The standard deviation of the quantile's Gaussian kernel, as a fraction of the bandwidth.
KERNEL_WIDTH = 0.7
# The interquartile range of the standard normal distribution.
NORMAL_IQR = 1.35
# A quantile has standard errors only if at least this many rows are expected on each side of it.
MIN_ROWS_IN_TAIL = 5


class UndefinedError(ValueError):
    """The fit has no standard errors. The message gives the reason, as a clause for a note."""


@dataclass(frozen=True)
class FittedRows:
    """The training rows, together with the analytic fit that gives their residuals.

    Attributes:
        rows: This rank's share of the training rows.
        fit: The analytic fit.
        coordinates: The coordinates in which the training rows are orthonormal.
        cluster_counts: The number of clusters in each cluster column, counting any that have no
            training rows. There may be no such column, or one, or two.
        lags: Over how many periods the noise may be correlated, for Newey-West errors.
    """

    rows: Rows
    fit: Fit
    coordinates: Orthonormal
    cluster_counts: Sequence[int]
    lags: int | None = None

    def __iter__(self) -> Iterator[tuple[Batch, Tensor, Tensor]]:
        """Yield each block of rows with its orthonormal rows q (n, m) and its residuals (n, k)."""
        fit = self.fit.to(self.rows.ranks.device)
        coordinates = self.coordinates.to(self.rows.ranks.device)
        for block in self.rows:
            yield block, coordinates(block.x), block.y - fit(block.x)


class Estimator(ABC):
    """What standard errors need to know about the loss that a fit has minimised.

    Attributes:
        data: The training rows and the fit.
        residual_sd: (k,) The standard deviation of the noise in a row of weight 1. It is 0 where
            the residuals are only rounding error.
    """

    data: FittedRows
    residual_sd: Tensor

    @abstractmethod
    def influence(self, block: Batch, q: Tensor, residual: Tensor, target: int) -> Tensor:
        """Return each row's influence (n, m) on the parameters, from one target's residual (n,)."""

    @abstractmethod
    def rounding_floor(self) -> Tensor:
        """Return the noise level (k,) below which a sandwich's error is only rounding error."""


class LeastSquaresEstimator(Estimator):
    """Weighted least squares, where a row's influence is q times its weighted residual.

    Args:
        problem: The problem that was solved.
        data: The training rows and the fit.
        degrees_of_freedom: The rows less the parameters, counting any absorbed effects.
        mse: (k,) The fit's mean squared error on the training rows. If it is not given, a pass
            over the rows computes it.
    """

    def __init__(
        self, problem: Problem, data: FittedRows, degrees_of_freedom: int, mse: Tensor | None
    ) -> None:
        self.data = data
        self._problem = problem
        self._rounding = residual_rounding(problem, data.fit)
        total_weight = problem.moments.total_weight
        if mse is None:
            mse = _sum_of_squared_residuals(data.rows, data.fit) / total_weight
        residual_norm = (mse * total_weight).sqrt()
        self.residual_sd = torch.where(
            residual_norm > self._rounding, residual_norm / degrees_of_freedom**0.5, 0
        )

    def influence(self, block: Batch, q: Tensor, residual: Tensor, target: int) -> Tensor:
        return q * block.weighted(residual[:, None])

    def rounding_floor(self) -> Tensor:
        # Rounding in the coordinates lets every row's residual leak into every coefficient.
        leak = EPSILON * condition_number(self._problem.upper) * self.residual_sd
        return self._rounding + leak


def _sum_of_squared_residuals(rows: Rows, fit: Fit) -> Tensor:
    fit = fit.to(rows.ranks.device)
    by_block = [block.weighted((block.y - fit(block.x)).square()).sum(0) for block in rows]
    return rows.ranks.sum(torch.stack(by_block).sum(0))


def residual_rounding(problem: Problem, fit: Fit) -> Tensor:
    """Return the norm (k,) that each target's residuals may have from rounding alone."""
    moments = problem.moments
    size = moments.y_length.hypot(norms((fit.weight * moments.x_length).T))
    if moments.gram_condition is None:
        return RESIDUAL_ROUNDING * size
    # A Cholesky solution may not have been refined, and then its own error is in the residuals.
    condition = min(moments.gram_condition, MAX_UNREFINED_CONDITION)
    centred_size = norms((fit.weight * norms(problem.factor)).T)
    return RESIDUAL_ROUNDING * (size + condition * centred_size)


class RobustEstimator(Estimator):
    """The part that Huber and quantile regression share: a Hessian that is summed from the rows.

    Making one takes a pass over the rows, so every rank must do it. It raises `UndefinedError` if
    so many rows lie exactly on the fit that `width` is negligible.

    Args:
        problem: The problem that was solved.
        data: The training rows and the fit.
        analytic: The solution, which says how small a residual counts as zero.
        width: (k,) The size of the residuals that the Hessian depends on: Huber's scale, or the
            width of a quantile's kernel.
        spread: (k,) A robust estimate of the residuals' standard deviation.
        extra_parameters: How many parameters are fitted besides the coefficients.
    """

    def __init__(
        self,
        problem: Problem,
        data: FittedRows,
        analytic: ReferenceSolution,
        width: Tensor,
        spread: Tensor,
        extra_parameters: int,
    ) -> None:
        if (width <= negligible_residual(analytic)).any():
            raise UndefinedError("too many rows are fitted exactly")
        root_mean_weight = math.sqrt(problem.moments.total_weight / problem.moments.rows)
        self.data = data
        self.residual_sd = spread.maximum(width) * root_mean_weight
        self._floor = ROBUST_ROUNDING * width * root_mean_weight
        self._width = width.to(data.rows.ranks.device)
        self._breads = self._inverse_hessians(data.coordinates.parameters + extra_parameters)

    def influence(self, block: Batch, q: Tensor, residual: Tensor, target: int) -> Tensor:
        return block.weighted(self._gradient(q, residual, target)) @ self._breads[target]

    def rounding_floor(self) -> Tensor:
        return self._floor

    @abstractmethod
    def _gradient(self, q: Tensor, residual: Tensor, target: int) -> Tensor:
        """Return each row's negative gradient, with the extra parameters in the last columns."""

    @abstractmethod
    def _hessian_parts(self, q: Tensor, residual: Tensor, target: int) -> tuple[Tensor, Tensor]:
        """Return a vector v and a curvature c for each row, whose own Hessian is then c v v'."""

    def _inverse_hessians(self, size: int) -> list[Tensor]:
        """Return the coefficients' m columns of each target's inverse Hessian, (size, m).

        `size` is the number of coefficients and extra parameters together.
        """
        rows = self.data.rows
        hessians = rows.zeros(rows.targets, size, size)
        for block, q, residual in self.data:
            for target in range(rows.targets):
                vectors, curvature = self._hessian_parts(q, residual[:, target], target)
                hessians[target] += block.weighted(vectors * curvature[:, None]).T @ vectors
        identity = torch.eye(size, dtype=torch.float64)[:, : self.data.coordinates.parameters]
        return [
            newton_solve(hessian, identity).to(rows.ranks.device)
            for hessian in rows.ranks.sum(hessians)
        ]


class HuberEstimator(RobustEstimator):
    """Huber regression. Its scale counts as a parameter, which allows for asymmetric noise."""

    def __init__(self, problem: Problem, data: FittedRows, analytic: ReferenceSolution) -> None:
        scale = analytic.scale
        assert scale is not None
        # The scale's column is multiplied by this, so that its entries are as large as those of q.
        self._q_unit = problem.moments.total_weight**-0.5
        super().__init__(problem, data, analytic, width=scale, spread=scale, extra_parameters=1)

    def _gradient(self, q: Tensor, residual: Tensor, target: int) -> Tensor:
        psi = (residual / self._width[target]).clamp(-HUBER_THRESHOLD, HUBER_THRESHOLD)
        return torch.column_stack([q * psi[:, None], self._q_unit * (psi.square() - 1) / 2])

    def _hessian_parts(self, q: Tensor, residual: Tensor, target: int) -> tuple[Tensor, Tensor]:
        scale = self._width[target]
        standardized = residual / scale
        is_inlier = standardized.abs() <= HUBER_THRESHOLD
        vectors = torch.column_stack([q, self._q_unit * standardized * is_inlier])
        return vectors, is_inlier / scale


class QuantileEstimator(RobustEstimator):
    """Quantile regression, whose Hessian is weighted by the density of the residuals at zero.

    The density is Powell's kernel estimate with Hall and Sheather's bandwidth. Choosing the
    bandwidth takes one more pass over the rows.
    """

    def __init__(self, problem: Problem, data: FittedRows, analytic: ReferenceSolution) -> None:
        assert isinstance(problem.loss, QuantileLoss)
        device = data.rows.ranks.device
        negligible = negligible_residual(analytic)
        widths, spread = _kernel_widths(data, problem.loss.quantile, problem.moments.rows)
        self._quantile = problem.loss.quantile
        self._negligible = negligible.to(device)
        self._width_by_side = widths.maximum(negligible).to(device)
        super().__init__(
            problem, data, analytic, width=widths.mean(0), spread=spread, extra_parameters=0
        )

    def _gradient(self, q: Tensor, residual: Tensor, target: int) -> Tensor:
        psi = self._quantile - (residual < 0).double()
        # A row that the fit passes through is on neither side, and gets psi's standard deviation.
        psi_sd = math.sqrt(self._quantile * (1 - self._quantile))
        psi = psi.where(residual.abs() > self._negligible[target], psi_sd)
        return q * psi[:, None]

    def _hessian_parts(self, q: Tensor, residual: Tensor, target: int) -> tuple[Tensor, Tensor]:
        width_below, width_above = self._width_by_side[:, target]
        z = residual / torch.where(residual < 0, width_below, width_above)
        density = (-z.square() / 2).exp() / (self._width[target] * math.sqrt(2 * math.pi))
        # The fit is drawn to the rows that it passes through, so those rows would overstate the
        # density. They count half.
        return q, torch.where(residual.abs() > self._negligible[target], density, density / 2)


def _kernel_widths(data: FittedRows, quantile: float, row_count: int) -> tuple[Tensor, Tensor]:
    """Return the kernel's widths below and above zero (2, k), and the residuals' robust sd (k,).

    The two widths differ so that each side holds as many rows as the other. A symmetric kernel at
    a high quantile would reach into the dense middle of the residuals. This raises `UndefinedError`
    if too few rows are expected beyond the quantile.
    """
    tail = min(quantile, 1 - quantile)
    if row_count * tail < MIN_ROWS_IN_TAIL:
        raise UndefinedError(
            f"fewer than {MIN_ROWS_IN_TAIL} rows are expected beyond this quantile"
        )
    z = float(special.ndtri(quantile))
    normal_density = math.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    hall_sheather = (1.96**2 * 1.5 * normal_density**2 / (2 * z**2 + 1) / row_count) ** (1 / 3)
    # The fit passes through one row for each parameter, so the band is widened by that many rows.
    bandwidth = min(hall_sheather + data.coordinates.parameters / row_count / 2, 0.9 * tail)

    fit = data.fit.to(data.rows.ranks.device)
    residuals = spaced_sample(data.rows, row_count, lambda x, y: y - fit(x))
    levels = residuals.new_tensor([quantile - bandwidth, quantile + bandwidth, 0.25, 0.75])
    below, above, lower_quartile, upper_quartile = residuals.quantile(levels, dim=0)
    widths = KERNEL_WIDTH * torch.stack([-below, above]).clamp(min=0)
    return widths, (upper_quartile - lower_quartile) / NORMAL_IQR


# The estimator of each loss other than the squared one.
ROBUST_ESTIMATORS: dict[
    type[Loss], Callable[[Problem, FittedRows, ReferenceSolution], Estimator]
] = {HuberLoss: HuberEstimator, QuantileLoss: QuantileEstimator}
