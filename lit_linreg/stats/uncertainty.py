"""Standard errors and prediction intervals of the analytic solution.

The work is done in orthonormal coordinates q = [1 / sqrt(sum(weight)), (x - centre) R^-1], where
the bread of the sandwich is the identity and bad conditioning does no further harm.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from scipy import special
from torch import Tensor

from lit_linreg.linalg.rows import Block, Rows, zeros
from lit_linreg.linalg.triangular import inverse
from lit_linreg.solvers.problem import Fit, Problem

Kind = Literal["classical", "hc1", "hc3", "cluster"]
MOST_SCORE_ENTRIES = 2**24  # more clusters than fit here take further passes


class UndefinedError(ValueError):
    """These rows define no standard errors. The message says why."""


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

    @property
    def t_freedom(self) -> int:
        return self.degrees_of_freedom if self.clusters is None else self.clusters - 1

    @property
    def weight_se(self) -> Tensor:
        errors = self.scale[:, None] * self.root[:, 1:].square().sum(2).sqrt()
        return errors.where(self.kept[1:], torch.nan)

    @property
    def bias_se(self) -> Tensor:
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

    def interval(self, block: Block, level: float) -> tuple[Tensor, Tensor]:
        """Bounds (n, k) that hold a new row's target with probability `level`."""
        noise = self.residual_sd.to(block.x.device)
        if block.weight is not None:
            noise = noise / block.weight.sqrt()[:, None]
        half = self.quantile(level) * self.mean_se(block.x).hypot(noise)
        middle = self.fit.to(block.x.device)(block.x)
        return middle - half, middle + half


def estimate_uncertainty(
    problem: Problem, rows: Rows, fit: Fit, mse: Tensor, kind: Kind, cluster_codes: int = 0
) -> Uncertainty:
    """`mse` is the fit's on `rows`. Classical errors need no pass; the others need one."""
    if problem.penalised:
        raise UndefinedError("ridge biases the weights, so intervals about them would mislead")
    count, total, kept = problem.moments.rows, problem.moments.total_weight, problem.kept
    slopes, bias = int(kept.sum()), int(problem.bias)
    freedom = count - slopes - bias
    if freedom <= 0:
        raise UndefinedError("the fit has as many parameters as rows: no degrees of freedom remain")
    upper = problem.reduced(0)[0]
    basis = zeros(1 + rows.terms, bias + slopes)  # q = [1, x - centre] @ basis
    basis[0, :bias], basis[1:][kept, bias:] = total**-0.5, inverse(upper)
    residual_sd = (mse * total / freedom).sqrt()
    effects = fit.weight[:, kept] @ upper.T  # (k, r) the weights in q's coordinates
    fitted = torch.cat([torch.tensor([problem.bias]), kept])
    if kind == "classical":
        wald = effects.square().sum(1) / residual_sd.square() / slopes
        return Uncertainty(
            kind, fit, basis[None], residual_sd, residual_sd, wald, fitted, freedom, None
        )
    clusters = None
    if kind == "cluster":
        meat, clusters = _cluster_meat(rows, fit, basis, cluster_codes)
        if clusters < 2:
            raise UndefinedError("the training rows all belong to a single cluster")
        meat *= clusters / (clusters - 1) * (count - 1) / freedom
    else:
        meat = _row_meat(rows, fit, basis, kind) * (count / freedom if kind == "hc1" else 1)
    values, vectors = torch.linalg.eigh(meat)
    root = basis @ (vectors * values.clamp(min=0).sqrt()[:, None])
    wald = _wald(effects, meat[:, bias:, bias:]) / slopes
    return Uncertainty(
        kind, fit, root, torch.ones_like(mse), residual_sd, wald, fitted, freedom, clusters
    )


def _wald(effects: Tensor, covariance: Tensor) -> Tensor:
    """NaN where the covariance is singular, as it is with fewer clusters than terms."""
    values, vectors = torch.linalg.eigh(covariance)
    statistic = ((effects[:, None] @ vectors)[:, 0].square() / values).sum(1)
    return torch.where((values > 1e-12 * values[:, -1:]).all(1), statistic, torch.nan)


def _scores(rows: Rows, fit: Fit, basis: Tensor) -> Iterator[tuple[Block, Tensor, Tensor]]:
    """Each block with its q (n, parameters) and its weighted residuals (n, k)."""
    fit, basis = fit.to(rows.ranks.device), basis.to(rows.ranks.device)
    for block in rows:
        q = (block.x - fit.centre) @ basis[1:] + basis[0]
        yield block, q, block.weighted(block.y - fit(block.x))


def _row_meat(rows: Rows, fit: Fit, basis: Tensor, kind: Kind) -> Tensor:
    meat, pinned = rows.zeros(rows.targets, basis.shape[1], basis.shape[1]), rows.zeros()
    for block, q, residual in _scores(rows, fit, basis):
        if kind == "hc3":
            slack = 1 - block.weighted(q.square().sum(1, keepdim=True))  # 1 - leverage
            pinned += (slack < 1e-10).sum()
            residual /= slack
        for target in range(rows.targets):
            score = q * residual[:, target, None]
            meat[target].addmm_(score.T, score)
    if rows.ranks.sum(pinned):
        raise UndefinedError(
            "HC3 divides by 1 - leverage, and a row has leverage 1 (a level seen once, perhaps); "
            "try --analytic.standard_errors hc1"
        )
    return rows.ranks.sum(meat)


def _cluster_meat(rows: Rows, fit: Fit, basis: Tensor, codes: int) -> tuple[Tensor, int]:
    width, clusters = basis.shape[1], 0
    meat, step = zeros(rows.targets, width, width), MOST_SCORE_ENTRIES // (rows.targets * width + 1)
    for first in range(0, codes, step):
        size = min(step, codes - first)  # slot `size` takes the clusters of other passes
        sums, members = rows.zeros(rows.targets, size + 1, width), rows.zeros(size + 1)
        for block, q, residual in _scores(rows, fit, basis):
            assert block.cluster is not None
            slot = block.cluster.long() - first
            slot = torch.where((slot >= 0) & (slot < size), slot, size)
            members.index_fill_(0, slot, 1)
            for target in range(rows.targets):
                sums[target].index_add_(0, slot, q * residual[:, target, None])
        sums = rows.ranks.sum(sums[:, :size])  # a cluster may span ranks: add first, then square
        meat += sums.mT @ sums
        clusters += int(rows.ranks.sum(members[:size]).count_nonzero())
    return meat, clusters
