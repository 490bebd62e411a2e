"""Sandwich standard errors for Huber and quantile fits.

A row's influence on the parameters is the inverse Hessian times its gradient. For Huber the scale
is among the parameters, so that lopsided noise is allowed for. A quantile's Hessian is the density
of the residuals at zero, by Powell's kernel estimate with Hall and Sheather's bandwidth.
"""

import math
from collections.abc import Sequence

import torch
from scipy import special
from torch import Tensor

from lit_linreg.engine.linalg.rows import EPSILON, Batch, Rows
from lit_linreg.engine.solvers.objective import HUBER_THRESHOLD
from lit_linreg.engine.solvers.problem import Orthonormal, Problem, ReferenceSolution
from lit_linreg.engine.solvers.robust.passes import newton_solve, spaced_sample
from lit_linreg.engine.solvers.robust.solve import negligible_residual
from lit_linreg.engine.stats.inference import sandwich
from lit_linreg.engine.stats.inference.covariance import (
    Covariance,
    Kind,
    UndefinedError,
    cluster_correction,
    degrees_of_freedom,
)
from lit_linreg.engine.stats.inference.sandwich import clustered

KERNEL_WIDTH = 0.7  # its standard deviation, as a share of the bandwidth
NORMAL_QUARTILES = 1.35  # are this many standard deviations apart
MIN_BEYOND = 5  # rows on the far side of a quantile


def robust_covariance(
    problem: Problem,
    rows: Rows,
    analytic: ReferenceSolution,
    kind: Kind,
    clusters: Sequence[int] = (),
) -> Covariance:
    """By cluster if that is the `kind`, and else by row. Every rank must call this."""
    coordinates, count = Orthonormal.of(problem), problem.moments.rows
    freedom = degrees_of_freedom(count, coordinates.parameters)
    if rows.targets * coordinates.parameters**2 > sandwich.MAX_MEAT_ENTRIES:
        raise UndefinedError("there are too many targets and terms to hold their Hessians")
    influence = _Influence(problem, rows, analytic, coordinates)
    if kind == "cluster":
        sums = clustered(rows, analytic.fit, coordinates, clusters, influence.of)
        correction = cluster_correction(sums.clusters, count, freedom)
    else:
        sums = sandwich.by_any_score(rows, analytic.fit, coordinates, influence.of)
        correction = count / freedom
    fitted = torch.cat([torch.tensor([problem.bias]), problem.kept])
    errors = (correction * sums.variances).sqrt()
    root_weight = math.sqrt(problem.moments.total_weight / count)  # of an average row
    floor = 1e6 * EPSILON * influence.width * root_weight
    usable = fitted & (errors > floor.outer(coordinates.unit_errors))
    return Covariance(
        kind="cluster" if kind == "cluster" else "hc1",
        fit=analytic.fit,
        coordinates=coordinates,
        fitted=fitted,
        degrees_of_freedom=freedom,
        residual_sd=influence.spread.maximum(influence.width) * root_weight,
        errors=errors.where(usable, torch.nan),
        unseen=sums.unseen & fitted,
        floor=floor,
        meat=None if sums.meat is None else correction * sums.meat,
        clusters=sums.clusters,
        two_way=kind == "cluster" and len(clusters) == 2,
    )


class _Influence:
    """Makes two passes to start with: for the bandwidth, and for the Hessians."""

    def __init__(
        self, problem: Problem, rows: Rows, analytic: ReferenceSolution, coordinates: Orthonormal
    ) -> None:
        self._loss, device = problem.loss, rows.ranks.device
        zero = negligible_residual(analytic)
        if analytic.scale is None:
            sides, self.spread = _bandwidths(problem, rows, analytic, coordinates.parameters)
            self.width, self._sides = sides.mean(0), sides.maximum(zero).to(device)
        else:
            self.width = self.spread = analytic.scale
        if (self.width <= zero).any():
            raise UndefinedError("too many rows lie exactly on the fit")
        self._width, self._zero = self.width.to(device), zero.to(device)
        self._unit = problem.moments.total_weight**-0.5  # of q, which the scale's column shares
        size = coordinates.parameters + (self._loss.name == "huber")
        hessians = rows.zeros(rows.targets, size, size)
        for block, q, residual in sandwich.residuals(rows, analytic.fit, coordinates):
            for target in range(rows.targets):
                terms, curvature = self._curvature(q, residual[:, target], target)
                hessians[target] += block.weighted(terms * curvature[:, None]).T @ terms
        identity = torch.eye(size, dtype=torch.float64)[:, : coordinates.parameters]
        self._breads = [
            newton_solve(each, identity).to(device) for each in rows.ranks.sum(hessians)
        ]

    def of(self, block: Batch, q: Tensor, residual: Tensor, target: int) -> Tensor:
        """Each row's influence on the orthonormal parameters, (n, m)."""
        if self._loss.name == "huber":
            psi = (residual / self._width[target]).clamp(-HUBER_THRESHOLD, HUBER_THRESHOLD)
            gradient = torch.column_stack([q * psi[:, None], self._unit * (psi.square() - 1) / 2])
        else:
            quantile = self._loss.quantile
            psi = quantile - (residual < 0).double()
            # The rows that the fit passes through are on neither side.
            psi = psi.where(
                residual.abs() > self._zero[target], math.sqrt(quantile * (1 - quantile))
            )
            gradient = q * psi[:, None]
        return block.weighted(gradient) @ self._breads[target]

    def _curvature(self, q: Tensor, residual: Tensor, target: int) -> tuple[Tensor, Tensor]:
        width = self._width[target]
        if self._loss.name == "huber":
            z = residual / width
            inlier = z.abs() <= HUBER_THRESHOLD
            return torch.column_stack([q, self._unit * z * inlier]), inlier / width
        below, above = self._sides[:, target]
        z = residual / torch.where(residual < 0, below, above)
        density = (-z.square() / 2).exp() / (width * math.sqrt(2 * math.pi))
        # The fit is drawn to the rows that it passes through, so those overstate the density.
        return q, torch.where(residual.abs() > self._zero[target], density, density / 2)


def _bandwidths(
    problem: Problem, rows: Rows, analytic: ReferenceSolution, parameters: int
) -> tuple[Tensor, Tensor]:
    """The kernel's width on either side (2, k), and the residuals' robust spread (k,).

    Each side holds as many rows as the other. A symmetric kernel at a high quantile would reach
    into the dense middle.
    """
    quantile, count = problem.loss.quantile, problem.moments.rows
    tail = min(quantile, 1 - quantile)
    if count * tail < MIN_BEYOND:
        raise UndefinedError(f"fewer than {MIN_BEYOND} rows are expected beyond this quantile")
    z = float(special.ndtri(quantile))
    density = math.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    half = (1.96**2 * 1.5 * density**2 / (2 * z**2 + 1) / count) ** (1 / 3)
    half = min(half + parameters / count / 2, 0.9 * tail)  # the fit passes through so many rows
    fit = analytic.fit.to(rows.ranks.device)
    sample = spaced_sample(rows, count, lambda x, y: y - fit(x))
    levels = sample.new_tensor([quantile - half, quantile + half, 0.25, 0.75])
    below, above, lower_quartile, upper_quartile = sample.quantile(levels, dim=0)
    sides = KERNEL_WIDTH * torch.stack([-below, above]).clamp(min=0)
    return sides, (upper_quartile - lower_quartile) / NORMAL_QUARTILES
