"""What steers SGD between epochs: its rate, its snapshot, and when to stop."""

import math
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_linreg.engine.linalg.rows import Batch
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.stats.convergence import CONVERGED_GAP, allowed_excess, converged_gap
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.errors import DivergedError
from lit_linreg.training.options import TOLERANCE, Overrides
from lit_linreg.training.setup import FitState
from lit_linreg.training.sgd.svrg import Gradient, Snapshot, full_gradient, quadratic_excess
from lit_linreg.training.whitening import (
    Coordinates,
    Preconditioner,
    Scaling,
    coordinates,
    curvatures,
    largest_row,
    stable_rate,
)

BLOWN_UP = 1e3  # times the objective at the start
BLOWN_UP_UNSTEERED = 1e12  # an optimizer such as Adam may go far out, and come back
LARGE_BATCH = 2**16  # rows x terms
MARGIN = 0.5  # SGD stops at this share of the excess that the verdict allows


class Descent:
    """The state of one run of SGD on least squares or ridge. It never sees the analytic solution.

    Other objectives have subclasses, which replace the methods of the last section. Every rank
    must make the same calls, as most of them pass over the rows.
    """

    reshapes_bowl = False  # whether whitening has to be done anew for each epoch
    gradient: Gradient  # over all the training rows, at the snapshot
    excess: Tensor  # (k,) the objective there less its minimum, as far as the gradient tells

    def __init__(
        self, state: FitState, layer: nn.Linear, scaling: Scaling, overrides: Overrides
    ) -> None:
        self.options = state.options
        self.problem = state.problem
        self.data = state.data
        self.overrides = overrides
        self.penalised = self.problem.penalised
        self.halvings = 0
        self.steered = not overrides.optimizer  # the rate is ours to set
        self.snapshot: Snapshot | None = None
        self.preconditioner: Preconditioner | None = None
        self.progress = self._first_progress()  # what else a resumed run needs
        self.scale = self.problem.baseline.to(state.data.train.ranks.device)  # of a robust loss
        self._layer = layer
        self._scaling = scaling
        self._coordinates = state.coordinates
        self._curvature = self.problem.curvature.to(state.data.train.ranks.device)
        self._rate_set: float | None = None
        self._start: Tensor | None = None  # (k,) the objective that SGD has to beat
        self.use_batches(state.data)

    def use_batches(self, data: Dataset) -> None:
        """The same rows may come in batches of another size, after a `BatchSizeFinder`."""
        if data is not self.data:
            vars(self).pop("stable_rate", None)
        self.data = data
        moments = self.problem.moments
        batch_weight = data.batch_rows * moments.total_weight / moments.rows
        # DDP averages the ranks' gradients. Scaled so, their sums make the global batch's mean.
        self._share = data.train.ranks.size / (batch_weight * data.train.targets)

    # ---- One step

    def mean(self, losses: Tensor, batch: Batch) -> Tensor:
        """The mean of `losses` (rows, targets), by the rows' weights and over all the ranks."""
        return self._share * batch.weighted(losses).sum()

    @property
    def reduces_variance(self) -> bool:
        """The correction is that of our own loss, so it would spoil a user's."""
        return self.options.variance_reduction and self.overrides.objective is None

    def correction(self, prediction: Tensor, batch: Batch) -> Tensor:
        """SVRG's term. It is zero on average, and cancels the noise of this batch."""
        assert self.snapshot is not None
        return self.snapshot.correction(prediction, batch, self.scale, self._share)

    @property
    def takes_shortcut(self) -> bool:
        """In a large batch, the time goes to the products with its rows."""
        is_large = self.data.batch_rows * self.data.train.terms >= LARGE_BATCH
        return is_large and self.reduces_variance and self.problem.loss.name == "mse"

    def shortcut(self, batch: Batch) -> Tensor:
        """The whole of a step's loss."""
        assert self.snapshot is not None
        loss = self.snapshot.corrected_mse(batch, self._share)
        return loss + self.penalty() if self.penalised else loss

    @property
    def _is_all_ours(self) -> bool:
        """Whether the user has taken over neither the rate nor the loss."""
        return self.steered and self.overrides.objective is None

    @property
    def is_preconditioned(self) -> bool:
        return self.reshapes_bowl and self._is_all_ours and self.options.scaling == "whiten"

    # ---- The learning rate

    @cached_property
    def curvatures(self) -> tuple[float, float]:
        return curvatures(self.problem, self._coordinates)

    @cached_property
    def stable_rate(self) -> float:
        """For the mean over k targets of the whole MSE."""
        data = self.data
        factor = (1 - self.options.momentum) * data.train.targets / 2
        if self.is_preconditioned:
            return factor  # the rest is each target's own, and so in the preconditioner
        row = largest_row(self.problem, data.train, self._coordinates) if data.steps > 1 else 0
        rate = stable_rate(
            curvature=self.curvatures[1],
            row=row,
            batch=data.batch_rows,
            steps=data.steps,
            whitened=self._coordinates.matrix is not None,
        )
        return rate * factor

    def rate(self, epoch: int) -> float:
        if self.options.lr != "auto":
            return self.options.lr
        rate = self.stable_rate * 0.5**self.halvings
        if not self.is_preconditioned:
            rate *= self._gentleness()
        if self.data.steps > 1 and not self.reduces_variance:
            return rate / (1 + epoch)  # only a falling rate quietens the noise
        return rate

    def steer(self, optimizer: Optimizer, epoch: int) -> None:
        """Set the rate for this epoch, unless it is the user's, or someone else has changed it."""
        (group, *_) = optimizer.param_groups
        if self._rate_set is not None and group["lr"] != self._rate_set:
            self.steered = False
        if self.steered:
            group["lr"] = self._rate_set = self.rate(epoch)

    # ---- Between epochs

    @cached_property
    def _whitened(self) -> Coordinates:
        if self._coordinates.matrix is not None:
            return self._coordinates
        return coordinates(self.problem, "whiten")

    def take_snapshot(self, epochs: int, may_undo: bool = False) -> None:
        """Sum the gradient over all the rows. An epoch that did harm is undone, if that is ours."""
        moved = self.snapshot is None or not self.snapshot.is_current()
        if not may_undo and not self.data.train.ranks.sum(torch.tensor(int(moved))):  # on any rank
            return
        if may_undo:
            self._settle_epoch()
        # A resumed run takes up its scale as it was saved, and so goes on as an unbroken one.
        adapt = self.snapshot is not None or epochs == 0
        gradient = self._measure(self._scaling.fit_of(self._layer), adapt)
        if self._start is None:
            self._start = self._first_objective(gradient)
        if self.snapshot is not None and may_undo and self._guarded and self._did_harm(gradient):
            self.halvings += 1
            self.snapshot.restore()
            return
        limit = BLOWN_UP if self._is_all_ours else BLOWN_UP_UNSTEERED
        if not (gradient.objective <= limit * self._start).all():
            if self.snapshot is not None:
                self.snapshot.restore()  # the model is not left holding infinities
            raise DivergedError(self._divergence(gradient, epochs))
        self.gradient = gradient
        self.excess = self._plan_epoch(gradient)
        self.scale = self.progress.get("scale", self.scale).to(self.scale.device)
        self.snapshot = Snapshot(self._layer, self._scaling, self.problem.loss, gradient)

    @property
    def _guarded(self) -> bool:
        """The automatic rate assumes shuffled rows, which someone else's loader may not give."""
        automatic = self.steered and self.options.lr == "auto" and not self.options.momentum
        return automatic and self.reduces_variance

    def _divergence(self, gradient: Gradient, epochs: int) -> str:
        loss = float(gradient.objective.mean())
        outcome = f"grew to {loss:.3g}" if math.isfinite(loss) else "is no longer finite"
        opening = f"SGD diverged in epoch {epochs}: the loss {outcome}"
        stable = f"{0.95 * self.stable_rate * 0.5**self.halvings:.2g}"
        if not self.steered:
            return f"{opening}. Lower the optimizer's rate: plain SGD is stable here at {stable}."
        return (
            f"{opening} at learning rate {self.rate(epochs):.3g}. A stable rate for this data is "
            f"--model.lr {stable}. The defaults, --model.scaling whiten --model.lr auto, need no "
            "tuning."
        )

    @property
    def loss(self) -> float:
        """Over all the training rows, at the snapshot."""
        return float(self.gradient.objective.mean())

    @property
    def improved(self) -> bool:
        """Whether the weights are no worse than at the start, and so worth saving."""
        if self.overrides.objective is not None:
            return True  # we cannot tell
        return self._start is not None and bool((self.gradient.objective <= self._start).all())

    @property
    def gap(self) -> float:
        """The worst target's, as far as SGD can tell it from its own gradient."""
        return float((self.excess / self.baseline).max())

    @property
    def converged(self) -> bool:
        within = (self.excess <= self._allowed_excess()).all()
        return self.gap <= converged_gap(self.problem) and bool(within)

    @property
    def arrived(self) -> bool:
        """Whether to stop. The tolerance is relaxed as much as the verdict's gap is."""
        tolerance = self.options.tolerance
        if self.overrides.objective is not None or self.overrides.averaging:
            return False
        if tolerance == 0 or self.gap > tolerance**2 * converged_gap(self.problem) / CONVERGED_GAP:
            return False
        return tolerance > TOLERANCE or bool((self.excess <= MARGIN * self._allowed_excess()).all())

    # ---- What depends on the objective

    @property
    def baseline(self) -> Tensor:
        """What the gap is a share of, (k,)."""
        return self.problem.baseline

    def penalty(self) -> Tensor:
        weight = self._scaling(self._layer.weight)
        penalties: Tensor = (self._curvature * weight.square()).sum(1)  # (k,)
        return penalties.mean()

    def _first_progress(self) -> dict[str, Tensor]:
        return {}

    def _first_objective(self, gradient: Gradient) -> Tensor:
        return gradient.objective.maximum(self.problem.baseline)

    def _gentleness(self) -> float:
        """The share of the MSE's stable rate at which this loss is stable."""
        return 1.0

    def _settle_epoch(self) -> None:
        """Amend the weights that an epoch has reached, before they are measured."""

    def _measure(self, fit: Fit, adapt: bool) -> Gradient:
        """`adapt` allows the loss's scale to change."""
        return full_gradient(self.problem, self.data.train, fit)

    def _did_harm(self, gradient: Gradient) -> bool:
        excess = quadratic_excess(self.problem, gradient, self._whitened)
        return not (excess / self.baseline).max() <= max(self.gap, TOLERANCE**2)  # true for NaN

    def _plan_epoch(self, gradient: Gradient) -> Tensor:
        """Get ready for an epoch from here, and return the excess."""
        return quadratic_excess(self.problem, gradient, self._whitened)

    def _allowed_excess(self) -> Tensor:
        least = self.gradient.objective - self.excess
        return allowed_excess(self.problem, self.gradient.fit, least)
