"""SGD under a lasso, one orthant an epoch.

Where no weight changes its sign, the penalty is linear and the problem is least squares again. So
before an epoch we choose which weights may move, with which signs, and after it we stop at zero
those that have crossed it. Everything here is for one target, on terms scaled to size 1.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.linalg.rows import zeros

FEWEST_NEWCOMERS = 10
MOST_BREAKPOINTS = 16
JITTER = 1e-10  # on the diagonal, as the active terms may be collinear
ROUNDING = 1e-14  # of a pull, beside the target's size and the weights'


@dataclass(frozen=True)
class Bowl:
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


def choose_orthant(bowl: Bowl, usable: Tensor, target_size: float) -> Orthant:
    """The weights that are not zero, and the zeros that are pulled hardest past their threshold."""
    signs = bowl.weight.sign()
    step, _, _ = _newton(bowl, signs)
    pull = bowl.pull - bowl.gram @ step  # once the present weights have settled
    rounding = ROUNDING * (target_size + bowl.weight.abs().sum())
    violation = (pull.abs() - bowl.threshold - rounding) * (usable & (signs == 0))
    room = max(FEWEST_NEWCOMERS, int(signs.count_nonzero()) // 2)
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


def _newton(bowl: Bowl, signs: Tensor) -> tuple[Tensor, Tensor, float]:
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


def stop_at_zero(bowl: Bowl, signs: Tensor, reached: Tensor) -> Tensor:
    """The best point on the way to `reached`, with each weight that crosses zero held there."""
    crossed = reached * signs < 0
    if not crossed.any():
        return reached
    step = reached - bowl.weight
    crossings = torch.where(crossed, -bowl.weight / step, torch.inf)  # as shares of the step
    breakpoints = crossings[crossed & (crossings > 0)].sort().values[:MOST_BREAKPOINTS]
    shares = torch.cat([breakpoints, breakpoints.new_ones(1)])[:, None]
    candidates = torch.where(crossings <= shares, 0, bowl.weight + shares * step)
    return candidates[bowl.change(candidates).argmin()]
