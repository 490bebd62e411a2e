"""Descent under a lasso or an elastic net, which ends with exact zeros."""

import torch
from torch import Tensor

from lit_linreg.linalg.rows import zeros
from lit_linreg.solvers.gradient import Gradient, half_slope
from lit_linreg.solvers.orthant import Bowl, Orthant, choose_orthant, stop_at_zero
from lit_linreg.solvers.whitening import Coordinates, largest_row
from lit_linreg.training.sgd.descent import Descent
from lit_linreg.training.sgd.preconditioner import Preconditioner

ROUNDING = 1e-12  # of the objective, as a share of the baseline


class LassoDescent(Descent):
    """Each epoch is least squares on one orthant; see `solvers.orthant`.

    The layer holds standardised weights, so that a zero there is a zero in the data's units.
    """

    reshapes_bowl = True
    _bowls: list[Bowl]  # for each target, at the snapshot
    _orthants: list[Orthant]
    _signed_threshold: Tensor  # (k, p) on the layer's device

    def penalty(self) -> Tensor:
        weight = self._scaling(self._layer.weight)
        # Unsteered, it is the penalty as it is written, and the zeros will not be exact.
        signed = weight if self.preconditioner is not None else weight.abs()
        penalties: Tensor = self._curvature * weight.square() + 2 * self._signed_threshold * signed
        return penalties.sum(1).mean()

    def _plan_epoch(self, gradient: Gradient) -> Tensor:
        problem = self.problem
        self._bowls = self._bowls_at(gradient)
        sizes = problem.baseline.sqrt().tolist()
        self._orthants = [
            choose_orthant(bowl, problem.kept, size)
            for bowl, size in zip(self._bowls, sizes, strict=True)
        ]
        threshold = problem.threshold
        self.preconditioner = None
        if self.is_preconditioned:
            threshold = threshold * torch.stack([each.signs for each in self._orthants])
            self.preconditioner = self._whitening_of_active_terms()
        self._signed_threshold = threshold.to(self._curvature.device)
        decreases = [each.decrease for each in self._orthants]
        return zeros(len(decreases)).new_tensor(decreases) + (gradient.value_at_centre / 2).square()

    def _bowls_at(self, gradient: Gradient) -> list[Bowl]:
        problem, pulls = self.problem, -half_slope(self.problem, gradient)
        bowls = []
        for target, size in enumerate(self._sizes()):
            gram = problem.gram / size / size[:, None]
            gram.fill_diagonal_(1)  # which adds the ridge
            bowl = Bowl(
                gram=gram,
                pull=pulls[target] / size,
                threshold=problem.threshold[target] / size,
                weight=gradient.fit.weight[target] * size,
            )
            bowls.append(bowl)
        return bowls

    def _sizes(self) -> Tensor:
        """Of the terms, with the ridge, (k, p)."""
        size = (self.problem.gram.diagonal() + self.problem.curvature).sqrt()
        return size.where(self.problem.kept, 1)

    def _whitening_of_active_terms(self) -> Preconditioner:
        roots, largest = [], []
        for orthant, size in zip(self._orthants, self._sizes(), strict=True):
            roots.append(torch.block_diag(zeros(1, 1) + 1, orthant.root))
            space = Coordinates(
                centre=self.problem.centre,
                offset=self.problem.y_centre,
                gain=torch.ones_like(size)[None],
                matrix=orthant.root / size[:, None],
            )
            one_step = self.data.steps == 1
            largest.append(0.0 if one_step else largest_row(self.problem, self.data.train, space))
        return Preconditioner.of(torch.stack(roots), largest, self.data)

    @torch.no_grad()
    def _settle_epoch(self) -> None:
        if self.preconditioner is None:
            return
        reached = self._layer.weight.cpu()
        for target, (bowl, orthant) in enumerate(zip(self._bowls, self._orthants, strict=True)):
            settled = stop_at_zero(bowl, orthant.signs, reached[target])
            self._layer.weight[target] = settled.to(self._layer.weight.device)

    def _did_harm(self, gradient: Gradient) -> bool:
        rise = gradient.objective - self.gradient.objective
        return not (rise <= ROUNDING * self.problem.baseline).all()
