"""The covariance of the analytic coefficients, and Wald tests from it.

Standard errors and prediction intervals of the analytic solution, as a checkpoint keeps them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from scipy import special
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import condition_number, forward_solve, norms
from lit_linreg.engine.linalg.effects.demean import Absorption
from lit_linreg.engine.linalg.rows import EPSILON, Batch, Rows
from lit_linreg.engine.solvers.least_squares import MAX_UNREFINED_CONDITION
from lit_linreg.engine.solvers.problem import Fit, Orthonormal, Problem
from lit_linreg.engine.stats.inference import sandwich
from lit_linreg.engine.stats.inference.sandwich import clustered
from lit_linreg.errors import counted

Kind = Literal["classical", "hc1", "hc3", "cluster"]
RESIDUAL_ROUNDING = 16 * EPSILON  # of the size of y and its parts; it covers 15 saved digits
SINGULAR = 1e-12  # of the meat's largest entry
VANISHING = 0.1  # of the classical error


class UndefinedError(ValueError):
    """These rows define no standard errors. The message says why."""


class Wald(NamedTuple):
    f: Tensor  # (k,) NaN where there is no test
    obstacle: str = ""  # why there is none, unless it is that the fit is exact


@dataclass(frozen=True)
class Covariance:
    kind: Kind
    fit: Fit
    coordinates: Orthonormal
    fitted: Tensor  # (1 + p,) false for an absent bias and an aliased term
    degrees_of_freedom: int  # rows less parameters
    residual_sd: Tensor  # (k,) of a row of weight 1; 0 where the residuals are rounding error
    errors: Tensor  # (k, 1 + p) of [bias, weight]; NaN where not fitted, or only rounding error
    unseen: Tensor  # (1 + p,) true where a robust error leaves out the noise that matters to it
    floor: Tensor  # (k,) a robust error below this many `unit_errors` is rounding error
    meat: Tensor | None = None  # (k, m, m); None for classical errors, and where it is too large
    clusters: int | None = None
    two_way: bool = False

    @property
    def t_freedom(self) -> int:
        return self.degrees_of_freedom if self.clusters is None else self.clusters - 1

    @property
    def exact(self) -> Tensor:
        """Which targets are fitted with no residual, (k,)."""
        return self.residual_sd == 0

    @property
    def invalid(self) -> Tensor:
        """`unseen`, if the noise that those errors leave out is nearly all of some of them."""
        classical = self.residual_sd.outer(self.coordinates.unit_errors)
        vanishing = ~(self.errors >= VANISHING * classical)
        return self.unseen & (vanishing & self.unseen).any()

    @property
    def is_indefinite(self) -> bool:
        """Whether some combination has a negative variance, as a two-way difference allows."""
        if not self.two_way or self.meat is None:
            return False
        first = self.coordinates.parameters - int(self.fitted.sum())  # 1 if a bias has no error
        variances = torch.linalg.eigvalsh(self.meat[~self.exact, first:, first:])
        return bool((variances < -SINGULAR * variances[:, -1:].abs()).any())

    @property
    def coefficients(self) -> Tensor:
        return torch.column_stack([self.fit.bias, self.fit.weight])

    def wald(self, contrasts: Tensor, values: Tensor | float = 0.0) -> Wald:
        """F for contrasts @ [bias, weight] = values, whose rows (df, 1 + p) are independent."""
        axes, upper = torch.linalg.qr((contrasts @ self.coordinates.to_coefficients).T)
        misses = self.coefficients @ contrasts.T - values  # (k, df)
        return self.wald_along(axes, forward_solve(upper, misses.T).T, contrasts.any(0))

    def wald_along(self, axes: Tensor, misses: Tensor, involved: Tensor) -> Wald:
        """The same for `misses` (k, df) along orthonormal `axes` (m, df) of the coordinates."""
        df = axes.shape[1]
        absent = torch.full_like(self.residual_sd, torch.nan)
        if self.kind == "classical":
            f = misses.square().sum(1) / self.residual_sd.square() / df
            return Wald(torch.where(self.exact, absent, f))
        if self.meat is None:
            return Wald(absent, "there are too many targets and terms to hold their covariances")
        if self.clusters is not None and df >= self.clusters:
            clusters = counted(self.clusters, "cluster")
            return Wald(absent, f"{clusters} are too few to test {df:,} things at once")
        if (self.invalid & involved).any():
            return Wald(absent, "it takes in terms that have no valid standard error")
        variances, vectors = torch.linalg.eigh(axes.T @ self.meat @ axes)
        f = ((misses[:, None] @ vectors)[:, 0].square() / variances).sum(1) / df
        largest = self.meat.diagonal(dim1=1, dim2=2).amax(1)
        singular = variances[:, 0] <= (SINGULAR * largest).maximum(self.floor.square())
        obstacle = "the covariance is singular" if (singular & ~self.exact).any() else ""
        return Wald(torch.where(singular | self.exact, absent, f), obstacle)


def estimate_covariance(
    problem: Problem,
    rows: Rows,
    fit: Fit,
    mse: Tensor,
    kind: Kind,
    clusters: Sequence[int] = (),
    effects: Absorption | None = None,
) -> Covariance:
    """`mse` is the fit's on `rows`. Classical errors need no pass; the others need one.

    `clusters` has the number of codes of each way of clustering. Beside absorbed `effects`, the
    bias is only their average, and has no error.
    """
    if problem.penalised:
        if problem.lasso.any():
            raise UndefinedError(
                "the lasso shrinks the weights and chooses its terms on these very rows, so "
                "intervals about them would mislead"
            )
        raise UndefinedError("ridge biases the weights, so intervals about them would mislead")
    moments = problem.moments
    fitted = torch.cat([torch.tensor([problem.bias and effects is None]), problem.kept])
    absorbed = 0 if effects is None else effects.counts.parameters
    freedom = degrees_of_freedom(moments.rows, parameters=int(fitted.sum()) + absorbed)
    coordinates = Orthonormal.of(problem)
    residual, rounding = (mse * moments.total_weight).sqrt(), _residual_rounding(problem, fit)
    residual_sd = torch.where(residual > rounding, residual / freedom**0.5, 0)
    classical = Covariance(
        kind="classical",
        fit=fit,
        coordinates=coordinates,
        fitted=fitted,
        degrees_of_freedom=freedom,
        residual_sd=residual_sd,
        errors=residual_sd.outer(coordinates.unit_errors).where(fitted, torch.nan),
        unseen=torch.zeros_like(fitted),
        floor=rounding,
    )
    if kind == "classical":
        return classical
    return _robust(problem, rows, classical, kind, clusters, effects)


def _robust(
    problem: Problem,
    rows: Rows,
    classical: Covariance,
    kind: Kind,
    clusters: Sequence[int],
    effects: Absorption | None,
) -> Covariance:
    count, freedom = problem.moments.rows, classical.degrees_of_freedom
    count -= 0 if effects is None else effects.counts.singletons
    fit, coordinates = classical.fit, classical.coordinates
    if kind == "cluster":
        sums = clustered(rows, fit, coordinates, clusters)
        if effects is not None:  # as in fixest: effects nested in the clusters cost no freedom
            freedom = count - int(classical.fitted.sum()) - effects.counts.unnested
            sums = replace(sums, clusters=effects.counts.clusters)
        correction = cluster_correction(sums.clusters, count, freedom)
    else:
        sums = sandwich.by_row(rows, fit, coordinates, jackknife=kind == "hc3")
        if kind == "hc3" and sums.pinned_rows:
            raise UndefinedError(
                "HC3 divides by 1 - leverage, and a row has leverage 1 (a level seen once, "
                "perhaps); try --analytic.standard_errors hc1"
            )
        correction = count / freedom if kind == "hc1" else 1
    unseen = sums.unseen.clone()
    if effects is not None:
        unseen[1:] |= effects.in_one_cluster if kind == "cluster" else effects.in_one_row
    # The coordinates' own rounding lets every row's residual leak into every coefficient.
    leak = EPSILON * condition_number(problem.upper) * classical.residual_sd
    floor = classical.floor + leak
    errors = (correction * sums.variances).sqrt()
    errors = errors.where(errors > floor.outer(coordinates.unit_errors), torch.nan)
    errors = torch.where(classical.exact[:, None], 0, errors).where(classical.fitted, torch.nan)
    return replace(
        classical,
        kind=kind,
        errors=errors,
        unseen=unseen & classical.fitted,
        floor=floor,
        meat=None if sums.meat is None else sums.meat.mul_(correction),
        clusters=sums.clusters,
        two_way=kind == "cluster" and len(clusters) == 2,
    )


def degrees_of_freedom(rows: int, parameters: int) -> int:
    if rows <= parameters:
        raise UndefinedError("the fit has as many parameters as rows: no degrees of freedom remain")
    return rows - parameters


def cluster_correction(clusters: int | None, rows: int, freedom: int) -> float:
    """The small-sample factor of Stata, statsmodels and fixest."""
    if clusters is None or clusters < 2:
        raise UndefinedError("the training rows all belong to a single cluster")
    return clusters / (clusters - 1) * (rows - 1) / freedom


def _residual_rounding(problem: Problem, fit: Fit) -> Tensor:
    """The length that rounding alone may give each target's residuals, (k,)."""
    moments = problem.moments
    parts = moments.y_length.hypot(norms((fit.weight * moments.x_length).T))
    if moments.gram_condition is None:
        return RESIDUAL_ROUNDING * parts
    # A Cholesky solution may not have been refined, and then its own error is in the residuals.
    condition = min(moments.gram_condition, MAX_UNREFINED_CONDITION)
    centred_parts = norms((fit.weight * norms(problem.factor)).T)
    return RESIDUAL_ROUNDING * (parts + condition * centred_parts)


@dataclass(frozen=True)
class Uncertainty:
    """The covariance of [value_at_centre, weight] for target t is scale[t]^2 root[t] root[t]'."""

    kind: Kind
    fit: Fit
    root: Tensor  # (k, 1 + p, parameters), or (1, ...) where all targets share it
    scale: Tensor  # (k,)
    residual_sd: Tensor  # (k,) of a row of weight 1
    f_statistic: Tensor  # (k,) Wald's, that every weight is zero
    kept: Tensor  # (1 + p,) false for an absent bias and an aliased term
    degrees_of_freedom: int  # rows less parameters
    clusters: int | None
    errors: Tensor | None = None  # (k, 1 + p) of [bias, weight]; format 1 has only `root`

    @classmethod
    def of(cls, covariance: Covariance, f_statistic: Tensor) -> "Uncertainty":
        """Where robust covariances were too large to hold, `root` is the classical one."""
        basis, meat = covariance.coordinates.basis, covariance.meat
        root, scale = basis[None], covariance.residual_sd
        if meat is not None:
            root = torch.stack([basis @ _square_root(each) for each in meat])
            scale = (~covariance.exact).double()
        return cls(
            kind=covariance.kind,
            fit=covariance.fit,
            root=root,
            scale=scale,
            residual_sd=covariance.residual_sd,
            f_statistic=f_statistic,
            kept=covariance.fitted,
            degrees_of_freedom=covariance.degrees_of_freedom,
            clusters=covariance.clusters,
            errors=covariance.errors,
        )

    @property
    def t_freedom(self) -> int:
        return self.degrees_of_freedom if self.clusters is None else self.clusters - 1

    @property
    def weight_se(self) -> Tensor:
        if self.errors is not None:
            return self.errors[:, 1:]
        errors = self.scale[:, None] * self.root[:, 1:].square().sum(2).sqrt()
        return errors.where(self.kept[1:], torch.nan)

    @property
    def bias_se(self) -> Tensor:
        if self.errors is not None:
            return self.errors[:, 0]
        origin = torch.zeros_like(self.fit.centre)[None]
        return self.mean_se(origin)[0].where(self.kept[0], torch.nan)

    def mean_se(self, x: Tensor) -> Tensor:
        """The standard error of the fitted value at each row, (n, k)."""
        centred = x.to(self.root.device) - self.fit.centre
        # A target at a time: all at once would hold k copies of the batch.
        lengths = [torch.addmm(root[0], centred, root[1:]).norm(dim=1) for root in self.root]
        return (self.scale * torch.stack(lengths, dim=1)).to(x.device)

    def quantile(self, level: float) -> float:
        return float(special.stdtrit(self.t_freedom, (1 + level) / 2))

    def interval(self, block: Batch, level: float) -> tuple[Tensor, Tensor]:
        """Bounds (n, k) that hold a new row's target with probability `level`."""
        noise = self.residual_sd.to(block.x.device)
        if block.weight is not None:
            noise = noise / block.weight.sqrt()[:, None]
        half = self.quantile(level) * self.mean_se(block.x).hypot(noise)
        middle = self.fit.to(block.x.device)(block.x)
        return middle - half, middle + half


def _square_root(meat: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(meat)
    root: Tensor = vectors * values.clamp(min=0).sqrt()
    return root
