"""Descent under a lasso or an elastic net, which ends with exact zeros.

SGD under a lasso, one orthant an epoch.

Where no weight changes its sign, the penalty is linear and the problem is least squares again. So
before an epoch we choose which weights may move, with which signs, and after it we stop at zero
those that have crossed it. Everything here is for one target, on terms scaled to size 1.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.engine.linalg.rows import zeros
from lit_linreg.training.sgd.descent import Descent
from lit_linreg.training.sgd.svrg import Gradient, half_slope
from lit_linreg.training.whitening import Coordinates, Preconditioner, largest_row

MIN_NEWCOMERS = 10
MAX_BREAKPOINTS = 16
JITTER = 1e-10  # on the diagonal, as the active terms may be collinear
GRADIENT_ROUNDING = 1e-14  # of a pull, beside the target's size and the weights'


@dataclass(frozen=True)
class Quadratic:
    """Half the objective's change for a step d: d' gram d / 2 - pull' d, and the penalty's."""

    gram: Tensor  # (p, p) with the ridge; its diagonal is 1
    pull: Tensor  # (p,) from the rows' own gradient, and the ridge
    threshold: Tensor  # (p,)
    weight: Tensor  # (p,) where the step starts

    def change(self, weights: Tensor) -> Tensor:
        """For each row of `weights` (n, p)."""
        step = weights - self.weight
        smooth = ((step @ self.gram / 2 - self.pull) * step).sum(1)
        return smooth + (weights.abs() - self.weight.abs()) @ self.threshold


@dataclass(frozen=True)
class Orthant:
    signs: Tensor  # (p,) 0 for a weight that stays at zero
    root: Tensor  # (p, p) whitens the active terms: root root' inverts their part of the gram
    decrease: float  # of the objective, at the least point on these terms and signs


def choose_orthant(bowl: Quadratic, usable: Tensor, target_size: float) -> Orthant:
    """The weights that are not zero, and the zeros that are pulled hardest past their threshold."""
    signs = bowl.weight.sign()
    step, _, _ = _newton(bowl, signs)
    pull = bowl.pull - bowl.gram @ step  # once the present weights have settled
    rounding = GRADIENT_ROUNDING * (target_size + bowl.weight.abs().sum())
    violation = (pull.abs() - bowl.threshold - rounding) * (usable & (signs == 0))
    room = max(MIN_NEWCOMERS, int(signs.count_nonzero()) // 2)
    worst = violation.topk(min(room, len(signs))).indices
    newcomers = torch.zeros_like(usable)
    newcomers[worst] = violation[worst] > 0
    while True:
        tried = torch.where(newcomers, pull.sign(), signs)
        step, lower, decrease = _newton(bowl, tried)
        backward = newcomers & (step * tried <= 0)
        if not backward.any():
            return Orthant(tried, _root(lower, tried != 0), decrease)
        if backward.equal(newcomers) and int(newcomers.sum()) > 1:
            backward[worst[0]] = False  # by itself, the worst one is sure to move forward
        newcomers &= ~backward


def _newton(bowl: Quadratic, signs: Tensor) -> tuple[Tensor, Tensor, float]:
    """The step to the least point on these signs, the Cholesky factor, and the decrease."""
    active = signs != 0
    gram = bowl.gram[active][:, active]
    gram.diagonal().add_(JITTER)
    lower = torch.linalg.cholesky(gram)
    downhill = (bowl.pull - bowl.threshold * signs)[active]
    step = torch.zeros_like(signs)
    step[active] = torch.cholesky_solve(downhill[:, None], lower)[:, 0]
    return step, lower, float(downhill @ step[active])


def _root(lower: Tensor, active: Tensor) -> Tensor:
    identity = torch.eye(len(lower), dtype=lower.dtype)
    root = zeros(len(active), len(active))
    inverse = torch.linalg.solve_triangular(lower.T, identity, upper=True)
    root[active[:, None] & active] = inverse.flatten()
    return root


def stop_at_zero(bowl: Quadratic, signs: Tensor, reached: Tensor) -> Tensor:
    """The best point on the way to `reached`, with each weight that crosses zero held there."""
    crossed = reached * signs < 0
    if not crossed.any():
        return reached
    step = reached - bowl.weight
    crossings = torch.where(crossed, -bowl.weight / step, torch.inf)  # as shares of the step
    breakpoints = crossings[crossed & (crossings > 0)].sort().values[:MAX_BREAKPOINTS]
    shares = torch.cat([breakpoints, breakpoints.new_ones(1)])[:, None]
    candidates = torch.where(crossings <= shares, 0, bowl.weight + shares * step)
    return candidates[bowl.change(candidates).argmin()]


ROUNDING = 1e-12  # of the objective, as a share of the baseline


class LassoDescent(Descent):
    """Each epoch is least squares on one orthant; see `solvers.orthant`.

    The layer holds standardised weights, so that a zero there is a zero in the data's units.
    """

    reshapes_bowl = True
    _bowls: list[Quadratic]  # for each target, at the snapshot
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

    def _bowls_at(self, gradient: Gradient) -> list[Quadratic]:
        problem, pulls = self.problem, -half_slope(self.problem, gradient)
        bowls = []
        for target, size in enumerate(self._sizes()):
            gram = problem.gram / size / size[:, None]
            gram.fill_diagonal_(1)  # which adds the ridge
            bowl = Quadratic(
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
