"""The covariance of the analytic coefficients, for any loss and any kind of standard error.

Two independent choices make an estimate. The loss gives an `Estimator`, which knows each row's
influence on the coefficients. The kind, an entry of `KINDS`, says how the influences are summed
and corrected for a small sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import eigvalsh
from lit_linreg.engine.linalg.effects.demean import Absorption
from lit_linreg.engine.linalg.rows import Rows
from lit_linreg.engine.solvers.problem import Fit, Orthonormal, Problem, ReferenceSolution
from lit_linreg.engine.stats.inference.estimators import (
    ROBUST_ESTIMATORS,
    Estimator,
    FittedRows,
    LeastSquaresEstimator,
    UndefinedError,
)
from lit_linreg.engine.stats.inference.kinds import KINDS, KindName, SampleSize, SandwichKind
from lit_linreg.engine.stats.inference.sandwich import can_hold_meat

# A variance counts as zero if it is smaller than this fraction of the largest one.
SINGULAR = 1e-12
# An understated error is invalid if it is smaller than this fraction of the classical error.
MIN_SHARE_OF_CLASSICAL = 0.1


@dataclass(frozen=True)
class Covariance:
    """The estimated covariance of a fit's coefficients, [bias, weight], for each target.

    Attributes:
        kind: The kind of standard error that was computed.
        fit: The analytic fit.
        coordinates: The coordinates in which the training rows are orthonormal.
        estimated: (1 + p,) False for an aliased term, and for a bias that is absent or absorbed.
        degrees_of_freedom: The training rows less the parameters.
        residual_sd: (k,) The standard deviation of the noise in a row of weight 1. It is 0 where
            the residuals are only rounding error.
        errors: (k, 1 + p) The standard errors. They are NaN for a coefficient that was not
            estimated, and where a sandwich's variance is negative or only rounding error. They are
            0 for a target that is fitted exactly.
        understated: (1 + p,) True for a coefficient that rests on a single row or cluster, whose
            noise a sandwich leaves out.
        rounding_floor: (k,) A sandwich's error is only rounding error if it is below this multiple
            of `coordinates.unit_errors`. It is 0 for classical errors.
        meat: (k, m, m) A sandwich's covariance in orthonormal coordinates. It is None if it is too
            large to hold, and for classical errors, where it is residual_sd^2 times the identity.
        clusters: The number of clusters, or None if the errors are not clustered.
        two_way: Whether the errors are clustered by two columns.
        lags: The lags of Newey-West errors, or None for the other kinds.
    """

    kind: KindName
    fit: Fit
    coordinates: Orthonormal
    estimated: Tensor
    degrees_of_freedom: int
    residual_sd: Tensor
    errors: Tensor
    understated: Tensor
    rounding_floor: Tensor
    meat: Tensor | None = None
    clusters: int | None = None
    two_way: bool = False
    lags: int | None = None

    @property
    def coefficients(self) -> Tensor:
        """The analytic fit as [bias, weight], shaped (k, 1 + p)."""
        return torch.column_stack([self.fit.bias, self.fit.weight])

    @property
    def is_sandwich(self) -> bool:
        """Whether the errors come from a sandwich estimator, and not from the classical formula."""
        return isinstance(KINDS[self.kind], SandwichKind)

    @property
    def t_freedom(self) -> int:
        """The degrees of freedom of t, and of the denominator of F."""
        return self.degrees_of_freedom if self.clusters is None else self.clusters - 1

    @property
    def is_exact_fit(self) -> Tensor:
        """A mask (k,) of the targets whose residuals are only rounding error."""
        return self.residual_sd == 0

    @property
    def negligible_variance(self) -> Tensor:
        """The variance (k,) along a unit direction of the meat that is only rounding error."""
        assert self.meat is not None
        largest = self.meat.diagonal(dim1=1, dim2=2).amax(1)
        return (SINGULAR * largest).maximum(self.rounding_floor.square())

    @property
    def invalid(self) -> Tensor:
        """A mask (1 + p,) of the coefficients whose errors are too small to base a test on.

        It holds all the `understated` coefficients if any of their errors is NaN or under a tenth
        of the classical one, and otherwise none.
        """
        classical = self.residual_sd.outer(self.coordinates.unit_errors)
        vanishing = ~(self.errors >= MIN_SHARE_OF_CLASSICAL * classical)
        return self.understated & (vanishing & self.understated).any()

    @cached_property
    def is_indefinite(self) -> bool:
        """Whether some combination of the coefficients has a negative variance.

        That can happen only with two-way clustering, whose estimate is a difference of sums.
        """
        if not self.two_way or self.meat is None:
            return False
        # An absorbed bias has the first coordinate but no standard error, so it is skipped.
        first = self.coordinates.parameters - int(self.estimated.sum())
        variances = eigvalsh(self.meat[~self.is_exact_fit, first:, first:])
        return bool((variances < -SINGULAR * variances[:, -1:].abs()).any())

    def matrix(self, target: int) -> Tensor:
        """Return one target's covariance of [bias, weight]. A sandwich needs its `meat` for it."""
        to_coefficients = self.coordinates.to_coefficients
        if self.is_sandwich:
            assert self.meat is not None
            matrix = to_coefficients @ self.meat[target] @ to_coefficients.T
        else:
            matrix = self.residual_sd[target].square() * (to_coefficients @ to_coefficients.T)
        # The errors were summed from the rows, and keep more digits than the meat does.
        return ((matrix + matrix.T) / 2).diagonal_scatter(self.errors[target].square())


def covariance(
    problem: Problem,
    rows: Rows,
    analytic: ReferenceSolution,
    kind: KindName,
    *,
    mse: Tensor | None = None,
    cluster_counts: Sequence[int] = (),
    absorption: Absorption | None = None,
    lags: int | None = None,
) -> Covariance:
    """Estimate the covariance of the analytic coefficients. Every rank must call this.

    Args:
        problem: The problem that was solved.
        rows: The training rows. Least squares with classical errors skips them if `mse` is given.
        analytic: The solution of the problem.
        kind: The kind of standard error. Huber and quantile fits get `hc1` in place of a kind that
            needs least squares.
        mse: (k,) A least-squares fit's mean squared error on `rows`, if it is known already.
        cluster_counts: The number of clusters in each cluster column, counting any that have no
            training rows.
        absorption: The fixed effects that were taken out of `rows`. The bias is then only their
            average, and has no standard error.
        lags: The number of lags, for a kind that needs time.

    Raises:
        UndefinedError: If the fit has no standard errors, as with a penalty or a single cluster.
    """
    _refuse_penalty(problem)
    estimated = torch.cat([torch.tensor([problem.bias and absorption is None]), problem.kept])
    absorbed = 0 if absorption is None else absorption.counts.parameters
    degrees_of_freedom = problem.moments.rows - int(estimated.sum()) - absorbed
    if degrees_of_freedom <= 0:
        raise UndefinedError(
            "the fit has as many parameters as rows, so no degrees of freedom remain"
        )

    coordinates = Orthonormal.of(problem)
    data = FittedRows(rows, analytic.fit, coordinates, cluster_counts, lags)
    estimator: Estimator
    if problem.loss.is_quadratic:
        estimator = LeastSquaresEstimator(problem, data, degrees_of_freedom, mse)
    else:
        if not can_hold_meat(data):
            raise UndefinedError(
                "there are too many targets and terms to keep their Hessians in memory"
            )
        estimator = ROBUST_ESTIMATORS[type(problem.loss)](problem, data, analytic)
        if KINDS[kind].needs_least_squares:
            kind = "hc1"

    # Start from the classical formula, whose errors a sandwich then replaces.
    classical = Covariance(
        kind=kind,
        fit=analytic.fit,
        coordinates=coordinates,
        estimated=estimated,
        degrees_of_freedom=degrees_of_freedom,
        residual_sd=estimator.residual_sd,
        errors=estimator.residual_sd.outer(coordinates.unit_errors).where(estimated, torch.nan),
        understated=torch.zeros_like(estimated),
        rounding_floor=torch.zeros_like(estimator.residual_sd),
    )
    method = KINDS[kind]
    if not isinstance(method, SandwichKind):
        return classical
    return _with_sandwich(classical, method, estimator, problem.moments.rows, absorption)


def _refuse_penalty(problem: Problem) -> None:
    if problem.lasso.any():
        raise UndefinedError(
            "the lasso shrinks the weights and chooses its terms from these same rows, so "
            "intervals would be misleading"
        )
    if problem.penalised:
        raise UndefinedError("ridge biases the weights, so intervals would be misleading")


def _with_sandwich(
    classical: Covariance,
    kind: SandwichKind,
    estimator: Estimator,
    row_count: int,
    absorption: Absorption | None,
) -> Covariance:
    """Return `classical` with its errors replaced by those of a sandwich estimator."""
    sums = kind.sum_meat(estimator)
    if kind.needs_leverage and sums.full_leverage_rows:
        raise UndefinedError(
            f"{kind.title} divides by 1 - leverage, and a row has leverage 1 (perhaps it is the "
            "only row of its level). Try --analytic.standard_errors hc1"
        )

    size = SampleSize(row_count, classical.degrees_of_freedom, sums.clusters)
    understated = sums.understated.clone()
    if absorption is not None:
        size = _size_with_effects(size, kind, absorption, int(classical.estimated.sum()))
        # Demeaning leaves no term zero anywhere, so these masks were found before it.
        if kind.needs_clusters:
            understated[1:] |= absorption.in_one_cluster
        else:
            understated[1:] |= absorption.in_one_row
    correction = kind.correction(size)

    floor = estimator.rounding_floor()
    errors = (correction * sums.variances).sqrt()
    errors = errors.where(errors > floor.outer(classical.coordinates.unit_errors), torch.nan)
    errors = torch.where(classical.is_exact_fit[:, None], 0, errors)
    return replace(
        classical,
        errors=errors.where(classical.estimated, torch.nan),
        understated=understated & classical.estimated,
        rounding_floor=floor,
        meat=None if sums.meat is None else sums.meat.mul_(correction),
        clusters=size.clusters,
        two_way=kind.needs_clusters and len(estimator.data.cluster_counts) == 2,
        lags=estimator.data.lags,
    )


def _size_with_effects(
    size: SampleSize, kind: SandwichKind, absorption: Absorption, coefficients: int
) -> SampleSize:
    """Return the sample size as fixest counts it when there are absorbed effects.

    A row that has an effect to itself does not count. For clustered errors, effects that are
    nested in the clusters cost no degrees of freedom.
    """
    counts = absorption.counts
    rows = size.rows - counts.singletons
    if not kind.needs_clusters:
        return replace(size, rows=rows)
    return SampleSize(
        rows=rows,
        degrees_of_freedom=rows - coefficients - counts.unnested,
        clusters=counts.clusters,
    )
