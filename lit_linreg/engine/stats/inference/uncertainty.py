"""Standard errors and prediction intervals of the analytic solution, as a checkpoint keeps them."""

from dataclasses import dataclass

import torch
from scipy import special
from torch import Tensor

from lit_linreg.engine.linalg.rows import Batch
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.stats.inference.kinds import KindName


@dataclass(frozen=True)
class Uncertainty:
    """All that prediction intervals need from a least-squares fit, without its training rows.

    For target t, the covariance of [value_at_centre, weight] is scale[t]^2 root[t] root[t]'.
    Checkpoints store the fields by name.

    Attributes:
        kind: The kind of standard error.
        fit: The analytic fit, on which the intervals are centred.
        root: (k, 1 + p, m) A square root of each target's covariance. Its first dimension is 1
            where all targets share it, as they do with classical errors.
        scale: (k,) The factor that multiplies each target's root.
        residual_sd: (k,) The standard deviation of the noise in a row of weight 1.
        f_statistic: (k,) Wald's F for the hypothesis that every weight is zero.
        kept: (1 + p,) False for an aliased term, and for a bias that is absent or absorbed.
        degrees_of_freedom: The training rows less the parameters.
        clusters: The number of clusters, or None if the errors are not clustered.
        errors: (k, 1 + p) The standard errors of [bias, weight]. A checkpoint of format 1 lacks
            them, and they are then computed from `root`.
    """

    kind: KindName
    fit: Fit
    root: Tensor
    scale: Tensor
    residual_sd: Tensor
    f_statistic: Tensor
    kept: Tensor
    degrees_of_freedom: int
    clusters: int | None
    errors: Tensor | None = None

    @property
    def t_freedom(self) -> int:
        """The degrees of freedom of the t distribution that the intervals use."""
        return self.degrees_of_freedom if self.clusters is None else self.clusters - 1

    @property
    def weight_se(self) -> Tensor:
        """The standard errors of the weights, (k, p). An aliased term has NaN."""
        if self.errors is not None:
            return self.errors[:, 1:]
        errors = self.scale[:, None] * self.root[:, 1:].square().sum(2).sqrt()
        return errors.where(self.kept[1:], torch.nan)

    @property
    def bias_se(self) -> Tensor:
        """The standard error of each target's bias, (k,), or NaN if no bias was estimated."""
        if self.errors is not None:
            return self.errors[:, 0]
        origin = torch.zeros_like(self.fit.centre)[None]
        return self.mean_se(origin)[0].where(self.kept[0], torch.nan)

    def mean_se(self, x: Tensor) -> Tensor:
        """Return the standard error (n, k) of the fitted value at each row of terms `x` (n, p)."""
        centred = x.to(self.root.device) - self.fit.centre
        # One target at a time, because a single product would hold k copies of the batch.
        lengths = [torch.addmm(root[0], centred, root[1:]).norm(dim=1) for root in self.root]
        return (self.scale * torch.stack(lengths, dim=1)).to(x.device)

    def quantile(self, level: float) -> float:
        """Return the critical value of t for a two-sided interval at a level such as 0.95."""
        return float(special.stdtrit(self.t_freedom, (1 + level) / 2))

    def interval(self, block: Batch, level: float) -> tuple[Tensor, Tensor]:
        """Return the lower and upper bounds (n, k) of each row's prediction interval.

        A new row's target lies between them with probability `level`, if its noise is normal and
        has the variance residual_sd^2 divided by the row's weight.
        """
        noise_sd = self.residual_sd.to(block.x.device)
        if block.weight is not None:
            noise_sd = noise_sd / block.weight.sqrt()[:, None]
        half_width = self.quantile(level) * self.mean_se(block.x).hypot(noise_sd)
        predicted = self.fit.to(block.x.device)(block.x)
        return predicted - half_width, predicted + half_width
