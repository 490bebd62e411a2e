"""SGD under a lasso or an elastic net, which ends with weights that are exactly zero.

An orthant is a region in which no weight changes its sign. The lasso's penalty is linear there, so
the problem is least squares again, and SGD solves it quickly. Before each epoch we choose an
orthant: which weights may move, and with which signs. After the epoch, weights that have crossed
zero are stopped at zero.

This shares no code with the analytic lasso solver, so that their agreement is a real check. The
functions here work on one target, with the terms scaled to unit size.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import cholesky, cholesky_solve, inverse
from lit_linreg.engine.linalg.rows import zeros
from lit_linreg.training.sgd.descent import Descent
from lit_linreg.training.sgd.learning_rate import Preconditioner, largest_squared_norm
from lit_linreg.training.sgd.svrg import Gradient, half_smooth_gradient
from lit_linreg.training.whitening import Coordinates

# The number of zero weights that may start to move in an epoch is half the number of nonzero
# weights, or this many if that is more.
MIN_ENTERING = 10

# At most this many of the points where weights cross zero are tried as the end of an epoch.
MAX_BREAKPOINTS = 16

# This is added to the diagonal of the Gram matrix, because the active terms may be collinear.
JITTER = 1e-10

# These are the relative rounding errors that we allow in a gradient and in the objective.
GRADIENT_ROUNDING = 1e-14
OBJECTIVE_ROUNDING = 1e-12


class LassoDescent(Descent):
    """Controls SGD under a lasso, where each epoch solves least squares on one orthant.

    The layer holds standardised weights instead of whitened ones, so that a zero in the layer is
    a zero in the data's units. A `Preconditioner` whitens the active terms.
    """

    hessian_changes = True
    _quadratics: list["Quadratic"]  # There is one for each target, taken at the snapshot.
    _orthants: list["Orthant"]
    _lasso_factors: Tensor  # (k, p), on the training device

    def penalty(self) -> Tensor:
        weight = self._scaling(self._layer.weight)
        # On an orthant, the signs are in `_lasso_factors` and the penalty is linear. With a user's
        # optimizer there is no orthant, so we use |weight|, and the zeros will not be exact.
        magnitude = weight if self.preconditioner is not None else weight.abs()
        ridge = self._ridge_factors * weight.square()
        penalties: Tensor = ridge + 2 * self._lasso_factors * magnitude
        return penalties.sum(1).mean()

    def _prepare_epoch(self, gradient: Gradient) -> Tensor:
        problem = self.problem
        self._quadratics = self._quadratics_at(gradient)
        target_sizes = problem.baseline.sqrt().tolist()
        self._orthants = [
            choose_orthant(quadratic, usable=problem.kept, target_size=size)
            for quadratic, size in zip(self._quadratics, target_sizes, strict=True)
        ]
        factors = problem.threshold
        self.preconditioner = None
        if self.is_preconditioned:
            factors = factors * torch.stack([orthant.signs for orthant in self._orthants])
            self.preconditioner = self._whiten_active_terms()
        self._lasso_factors = factors.to(self._ridge_factors.device)
        decreases = [orthant.decrease for orthant in self._orthants]
        bias_excess = (gradient.value_at_centre / 2).square()
        return bias_excess.new_tensor(decreases) + bias_excess

    def _quadratics_at(self, gradient: Gradient) -> list["Quadratic"]:
        problem = self.problem
        negative_gradients = -half_smooth_gradient(problem, gradient)
        quadratics = []
        for target, size in enumerate(self._term_sizes()):
            gram = problem.gram / size / size[:, None]
            gram.fill_diagonal_(1)  # The sizes include the ridge, so this adds it to the diagonal.
            quadratic = Quadratic(
                gram=gram,
                negative_gradient=negative_gradients[target] / size,
                threshold=problem.threshold[target] / size,
                weight=gradient.fit.weight[target] * size,
            )
            quadratics.append(quadratic)
        return quadratics

    def _term_sizes(self) -> Tensor:
        """Return each term's size (k, p): the root of the Gram matrix's diagonal, with ridge."""
        size = (self.problem.gram.diagonal() + self.problem.curvature).sqrt()
        return size.where(self.problem.kept, 1)

    def _whiten_active_terms(self) -> Preconditioner:
        """Return a preconditioner that whitens the active terms, and holds the others at zero."""
        roots = []
        largest_rows = []
        for orthant, size in zip(self._orthants, self._term_sizes(), strict=True):
            bias_root = zeros(1, 1) + 1
            roots.append(torch.block_diag(bias_root, orthant.root))
            whitened = Coordinates(
                centre=self.problem.centre,
                offset=self.problem.y_centre,
                gain=torch.ones_like(size)[None],
                matrix=orthant.root / size[:, None],
            )
            largest_row = 0.0
            if self.data.steps != 1:
                largest_row = largest_squared_norm(self.problem, self.data.train, whitened)
            largest_rows.append(largest_row)
        return Preconditioner.of(torch.stack(roots), largest_rows, self.data)

    @torch.no_grad()
    def _adjust_weights(self) -> None:
        if self.preconditioner is None:
            return
        reached = self._layer.weight.cpu()
        for target, orthant in enumerate(self._orthants):
            weight = stop_at_zero(self._quadratics[target], orthant.signs, reached[target])
            self._layer.weight[target] = weight.to(self._layer.weight.device)

    def _did_harm(self, gradient: Gradient) -> bool:
        rise = gradient.objective - self.gradient.objective
        return not (rise <= OBJECTIVE_ROUNDING * self.problem.baseline).all()


@dataclass(frozen=True)
class Quadratic:
    """One target's lasso objective around the weights at which an epoch starts.

    A step d from `weight` changes half the objective by

        d' gram d / 2 - negative_gradient' d + threshold' (|weight + d| - |weight|)

    Attributes:
        gram: The Gram matrix (p, p) of the terms plus the ridge, scaled to a diagonal of 1.
        negative_gradient: Minus the gradient (p,) of half the MSE and ridge, summed from the rows.
        threshold: The lasso's penalty (p,) on each weight's absolute value.
        weight: The weights (p,) at the start of the epoch.
    """

    gram: Tensor
    negative_gradient: Tensor
    threshold: Tensor
    weight: Tensor

    def change(self, candidates: Tensor) -> Tensor:
        """Return the change in half the objective on moving to each row of `candidates`."""
        step = candidates - self.weight
        smooth = ((step @ self.gram / 2 - self.negative_gradient) * step).sum(1)
        return smooth + (candidates.abs() - self.weight.abs()) @ self.threshold


@dataclass(frozen=True)
class Orthant:
    """The weights that may move during an epoch, and the signs that they must keep.

    Attributes:
        signs: For each weight (p,), 1 or -1 if it is active, and 0 if it stays at zero.
        root: A matrix (p, p) such that root @ root.T inverts the Gram matrix of the active terms.
        decrease: How much lower the objective is at the minimum for these terms and signs.
    """

    signs: Tensor
    root: Tensor
    decrease: float


def choose_orthant(quadratic: Quadratic, usable: Tensor, target_size: float) -> Orthant:
    """Choose the next epoch's active weights: the nonzero ones, and the most promising zeros.

    A zero enters if its gradient exceeds its threshold, which violates the lasso's condition for a
    minimum. The worst violations enter first.

    Args:
        quadratic: The objective around the current weights.
        usable: A mask (p,) of the terms that may have a weight.
        target_size: The target's standard deviation, which sets the size of rounding errors.
    """
    signs = quadratic.weight.sign()
    # Judge the zeros by the gradient that remains once the nonzero weights are at their best.
    step, _, _ = _newton_step(quadratic, signs)
    negative_gradient = quadratic.negative_gradient - quadratic.gram @ step
    rounding = GRADIENT_ROUNDING * (target_size + quadratic.weight.abs().sum())
    violation = (negative_gradient.abs() - quadratic.threshold - rounding) * (usable & (signs == 0))
    most_entering = max(MIN_ENTERING, int(signs.count_nonzero()) // 2)
    worst = violation.topk(min(most_entering, len(signs))).indices
    entering = torch.zeros_like(usable)
    entering[worst] = violation[worst] > 0

    # Drop entering weights that would move against their sign, until none does.
    while True:
        trial_signs = torch.where(entering, negative_gradient.sign(), signs)
        step, lower, decrease = _newton_step(quadratic, trial_signs)
        wrong_way = entering & (step * trial_signs <= 0)
        if not wrong_way.any():
            root = _inverse_root(lower, active=trial_signs != 0)
            return Orthant(signs=trial_signs, root=root, decrease=decrease)
        if wrong_way.equal(entering) and int(entering.sum()) > 1:
            wrong_way[worst[0]] = False  # By itself, the worst violator always moves the right way.
        entering &= ~wrong_way


def _newton_step(quadratic: Quadratic, signs: Tensor) -> tuple[Tensor, Tensor, float]:
    """Return the step (p,) to the minimum for these signs, a Cholesky factor, and the decrease.

    The factor is that of the active terms' Gram matrix, and the decrease is in the objective.
    """
    active = signs != 0
    gram = quadratic.gram[active][:, active]
    gram.diagonal().add_(JITTER)
    lower = cholesky(gram)
    downhill = (quadratic.negative_gradient - quadratic.threshold * signs)[active]
    step = torch.zeros_like(signs)
    step[active] = cholesky_solve(lower, downhill[:, None])[:, 0]
    return step, lower, float(downhill @ step[active])


def _inverse_root(lower: Tensor, active: Tensor) -> Tensor:
    """Return the inverse of `lower.T`, padded with zeros for the inactive terms to (p, p)."""
    root = zeros(len(active), len(active))
    root[active[:, None] & active] = inverse(lower.T).flatten()
    return root


def stop_at_zero(quadratic: Quadratic, signs: Tensor, reached: Tensor) -> Tensor:
    """Return the weights to keep after an epoch, with none on the wrong side of zero.

    We follow the line from the epoch's start to the weights that it `reached`, holding each weight
    at zero once it gets there. Of the first few crossing points and the line's end, we return the
    one with the lowest objective.
    """
    crossed = reached * signs < 0
    if not crossed.any():
        return reached
    step = reached - quadratic.weight
    # Each weight crosses zero at this fraction of the step.
    crossings = torch.where(crossed, -quadratic.weight / step, torch.inf)
    breakpoints = crossings[crossed & (crossings > 0)].sort().values[:MAX_BREAKPOINTS]
    fractions = torch.cat([breakpoints, breakpoints.new_ones(1)])[:, None]
    candidates = torch.where(crossings <= fractions, 0, quadratic.weight + fractions * step)
    return candidates[quadratic.change(candidates).argmin()]
