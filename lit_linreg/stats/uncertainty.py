"""Standard errors and prediction intervals of the analytic solution, as a checkpoint keeps them."""

from dataclasses import dataclass

import torch
from scipy import special
from torch import Tensor

from lit_linreg.linalg.rows import Block
from lit_linreg.solvers.problem import Fit
from lit_linreg.stats.covariance import Covariance, Kind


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

    def interval(self, block: Block, level: float) -> tuple[Tensor, Tensor]:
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
