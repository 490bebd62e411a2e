"""The control of one run of SGD: each step's loss, the learning rate, and when to stop."""

import math
from functools import cached_property
from typing import TypedDict

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_linreg.engine.linalg.products import centred_linear
from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.rows import Batch
from lit_linreg.engine.solvers.problem import Fit, Problem
from lit_linreg.engine.stats.convergence import CONVERGED_GAP, allowed_excess, converged_gap
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.errors import DivergedError
from lit_linreg.training.options import DEFAULT_TOLERANCE, Options
from lit_linreg.training.overrides import Overrides
from lit_linreg.training.sgd.learning_rate import (
    Preconditioner,
    curvature_range,
    largest_squared_norm,
    stable_lr,
)
from lit_linreg.training.sgd.svrg import Gradient, Snapshot, mse_gradient, quadratic_excess
from lit_linreg.training.whitening import Coordinates, Scaling, make_coordinates

# SGD has diverged once the objective is this many times its starting value. A user's optimizer,
# such as Adam, gets more room, because it may go far out and still come back.
DIVERGENCE_FACTOR = 1e3
USER_DIVERGENCE_FACTOR = 1e12

# A batch with this many entries (rows x terms) spends most of its time in matrix products.
LARGE_BATCH = 2**16

# SGD stops at this fraction of the excess that the final verdict allows, so that it passes safely.
STOPPING_MARGIN = 0.5


class DescentState(TypedDict):
    """What a `Descent` has learned during a run, and needs again to resume it.

    `halvings` counts the times that the automatic learning rate was halved. `progress` is the
    `loss_state`, under the name that checkpoints use.
    """

    halvings: int
    progress: dict[str, Tensor]


class Descent:
    """Controls one run of SGD on least squares or ridge. It never sees the analytic solution.

    Lightning runs the steps. Between epochs, `take_snapshot` sums the gradient over all the rows.
    That gradient cancels the noise of the next epoch's batches, and tells how far SGD still is from
    the minimum. Subclasses handle other objectives by replacing the methods of the last section.

    Every rank must make the same calls, because many of them pass over the rows.

    Attributes:
        gradient: The loss and its gradient over all the training rows, at the last snapshot.
        excess: How far each target's objective (k,) is above its minimum there, as estimated from
            that gradient.
        halvings: How often the automatic learning rate was halved because an epoch did harm.
        loss_state: What is adapted between epochs, by name. A robust loss's `scale` is the size of
            residual that sets where the loss turns from curved to straight.
        loss_scale: That scale (k,), on the training device. The squared loss does not use it.
        preconditioner: The transformation of this epoch's gradients, if the objective needs one.
    """

    # Whether the objective's Hessian depends on the weights, so that each epoch is whitened anew.
    hessian_changes = False
    gradient: Gradient
    excess: Tensor

    def __init__(
        self,
        data: Dataset,
        problem: Problem,
        options: Options,
        overrides: Overrides,
        layer: nn.Linear,
        scaling: Scaling,
        coordinates: Coordinates,
    ) -> None:
        device = data.train.ranks.device
        self.data = data
        self.problem = problem
        self.options = options
        self.overrides = overrides
        self.penalised = problem.penalised
        self.halvings = 0
        self.snapshot: Snapshot | None = None
        self.preconditioner: Preconditioner | None = None
        self.loss_state = self._initial_loss_state()
        self.loss_scale = problem.baseline.to(device)
        self._layer = layer
        self._scaling = scaling
        self._coordinates = coordinates
        self._ridge_factors = problem.curvature.to(device)  # (k, p)
        self._last_lr_set: float | None = None
        self._starting_objective: Tensor | None = None  # (k,)
        self.use_batches(data)

    def use_batches(self, data: Dataset) -> None:
        """Adapt to the batch size of `data`, which Lightning's `BatchSizeFinder` may change."""
        if data is not self.data:
            vars(self).pop("stable_lr", None)  # This clears the cached property.
        self.data = data
        moments = self.problem.moments
        batch_weight = data.batch_rows * moments.total_weight / moments.rows
        # DDP averages the ranks' gradients. Multiplying by the number of ranks turns that average
        # into a sum, so each step follows the mean over the whole batch however it is shared out.
        self._mean_factor = data.train.ranks.size / (batch_weight * data.train.targets)

    def state_dict(self) -> DescentState:
        """Return a copy of what a checkpoint needs in order to resume this descent."""
        return DescentState(halvings=self.halvings, progress=dict(self.loss_state))

    def load_state_dict(self, state: DescentState) -> None:
        """Continue from a state that `state_dict` returned."""
        self.halvings = state["halvings"]
        self.loss_state |= state["progress"]

    # ---- The loss of one step

    def mean(self, losses: Tensor, batch: Batch) -> Tensor:
        """Return the mean of `losses` (n, k), allowing for sample weights and for other ranks.

        The weighted sum is divided by the total sample weight of an average batch, not this one's.
        """
        return self._mean_factor * batch.weighted(losses).sum()

    @property
    def reduces_variance(self) -> bool:
        """Whether steps use SVRG. Its correction is for our own loss, and would spoil a user's."""
        return self.options.variance_reduction and self.overrides.objective is None

    def svrg_correction(self, prediction: Tensor, batch: Batch) -> Tensor:
        """Return SVRG's addition to the loss. It is zero on average, and cancels batch noise."""
        assert self.snapshot is not None
        return self.snapshot.correction(
            prediction, batch, scale=self.loss_scale, mean_factor=self._mean_factor
        )

    @property
    def has_fast_path(self) -> bool:
        """Whether `fast_step_loss` applies to this run, and its batches are large enough."""
        is_large = self.data.batch_rows * self.data.train.terms >= LARGE_BATCH
        return is_large and self.reduces_variance and self.problem.loss.is_quadratic

    def fast_step_loss(self, batch: Batch) -> Tensor:
        """Return the same loss as the model's `training_step`, with one matrix product fewer.

        `training_step` multiplies the batch by a matrix twice: once for the prediction, and once
        for SVRG's correction. Under the squared loss once is enough, as `corrected_mse` explains.
        """
        assert self.snapshot is not None
        loss = self.snapshot.corrected_mse(batch, mean_factor=self._mean_factor)
        return loss + self.penalty() if self.penalised else loss

    # ---- The learning rate

    @property
    def owns_lr(self) -> bool:
        """Whether we set the learning rate, which we do unless the user has taken it over."""
        return not self.overrides.optimizer

    @property
    def _owns_lr_and_loss(self) -> bool:
        return self.owns_lr and self.overrides.objective is None

    @property
    def is_preconditioned(self) -> bool:
        """Whether each epoch whitens its gradients with a new `Preconditioner`."""
        return self.hessian_changes and self._owns_lr_and_loss and self.options.scaling == "whiten"

    @cached_property
    def curvature_range(self) -> tuple[float, float]:
        """The least and the greatest curvature of half the objective, in the layer's weights."""
        return curvature_range(self.problem, self._coordinates)

    @cached_property
    def stable_lr(self) -> float:
        """A learning rate at which no batch overshoots under the squared loss."""
        data = self.data
        # The step's loss is the whole MSE, not half of it, and is averaged over the targets.
        factor = (1 - self.options.momentum) * data.train.targets / 2
        if self.is_preconditioned:
            return factor  # The preconditioner includes each target's own rate.
        largest_row = 0.0
        if data.steps > 1:
            rows = data.held_train if data.schema.is_wide else data.train
            largest_row = largest_squared_norm(self.problem, rows, self._coordinates)
        _, greatest_curvature = self.curvature_range
        lr = stable_lr(
            curvature=greatest_curvature,
            largest_row=largest_row,
            batch_rows=data.batch_rows,
            steps=data.steps,
            whitened=self._coordinates.matrix is not None,
        )
        return lr * factor

    def lr(self, epoch: int) -> float:
        """Return the learning rate for an epoch: the user's `--model.lr`, or the automatic one."""
        if self.options.lr != "auto":
            return self.options.lr
        lr = self.stable_lr * 0.5**self.halvings
        if not self.is_preconditioned:
            lr *= self._lr_factor()
        if self.data.steps > 1 and not self.reduces_variance:
            return lr / (1 + epoch)  # Without SVRG, only a falling rate quietens the noise.
        return lr

    def set_lr(self, optimizer: Optimizer, epoch: int, has_scheduler: bool) -> None:
        """Give the optimizer this epoch's learning rate, unless the user has taken that over.

        A scheduler takes it over, and so does any callback that changes the rate that we last set.
        """
        group = optimizer.param_groups[0]
        was_changed = self._last_lr_set is not None and group["lr"] != self._last_lr_set
        if has_scheduler or was_changed:
            self.overrides.optimizer = True
        if self.owns_lr:
            self._last_lr_set = self.lr(epoch)
            group["lr"] = self._last_lr_set

    @property
    def _has_automatic_lr(self) -> bool:
        return self.owns_lr and self.options.lr == "auto" and not self.options.momentum

    @property
    def limits_steps(self) -> bool:
        """Whether each step needs `limit_step`, because the automatic rate may not suit its rows.

        That rate is worked out from the rows of our passes. A batch hook that gives the steps other
        rows, as dropout does, can make the squared error far steeper.
        """
        hooked = self.data.hooked
        if hooked is None or self.overrides.objective != hooked.name:
            return False
        return self._has_automatic_lr and self.problem.loss.is_quadratic

    @torch.no_grad()
    def limit_step(self, batch: Batch, lr: float, ranks: Ranks) -> None:
        """Shorten the gradient g if the step along it would raise the squared error of `batch`.

        A step of length t changes that error by t^2 curvature - t |g|^2. A step that is too long is
        cut back to the minimum of this parabola. `ranks` are the Trainer's, which must all take the
        same step, even if each has all the rows.
        """
        gradients = [each.grad for each in self._layer.parameters() if each.grad is not None]
        if len(gradients) < len(list(self._layer.parameters())):  # The user has frozen a part.
            return
        weight_change = self._scaling(gradients[0])
        change = centred_linear(batch.x, self._scaling.centre, weight_change, *gradients[1:])
        curvature = float(ranks.sum(self.mean(change.square(), batch))) / ranks.size
        squared_norm = sum(float(gradient.square().sum()) for gradient in gradients)
        if lr * curvature > squared_norm:
            for gradient in gradients:
                gradient.mul_(squared_norm / (2 * curvature * lr))

    # ---- Between epochs

    def take_snapshot(self, epochs: int, after_full_epoch: bool = False) -> None:
        """Measure the gradient over all the rows, and prepare the next epoch from it.

        If a full epoch made things worse, it is undone instead, and the rate is halved. That needs
        the automatic learning rate, variance reduction and no momentum.

        Args:
            epochs: The number of epochs that have been run.
            after_full_epoch: Whether an epoch has just seen its last batch. If not, nothing is done
                unless the weights have moved since the last snapshot.

        Raises:
            DivergedError: If the objective has blown up. The layer then has its earlier weights.
        """
        if after_full_epoch:
            self._adjust_weights()
        elif not self._has_moved_on_any_rank():
            return
        # A resumed run starts with the loss's scale as it was saved, as an unbroken run would.
        is_resuming = self.snapshot is None and epochs > 0
        gradient = self._measure(self._scaling.fit_of(self._layer), adapt_scale=not is_resuming)
        if self._starting_objective is None:
            self._starting_objective = self._objective_to_beat(gradient)

        may_undo = after_full_epoch and self._undoes_harm
        if self.snapshot is not None and may_undo and self._did_harm(gradient):
            self.halvings += 1
            self.snapshot.restore()
            return

        limit = DIVERGENCE_FACTOR if self._owns_lr_and_loss else USER_DIVERGENCE_FACTOR
        if not (gradient.objective <= limit * self._starting_objective).all():
            if self.snapshot is not None:
                self.snapshot.restore()
            raise DivergedError(self._divergence_message(gradient, epochs))

        self.gradient = gradient
        self.excess = self._prepare_epoch(gradient)
        self.loss_scale = self.loss_state.get("scale", self.loss_scale).to(self.loss_scale.device)
        self.snapshot = Snapshot(
            layer=self._layer, scaling=self._scaling, loss=self.problem.loss, gradient=gradient
        )

    def _has_moved_on_any_rank(self) -> bool:
        moved = self.snapshot is None or not self.snapshot.is_current()
        return bool(self.data.train.ranks.sum(torch.tensor(int(moved))))

    @property
    def _undoes_harm(self) -> bool:
        """Whether a harmful epoch is undone, which is done only for the default way of training.

        The automatic learning rate assumes shuffled rows, and a user's loader may not shuffle.
        """
        return self._has_automatic_lr and self.reduces_variance

    @cached_property
    def _whitened(self) -> Coordinates:
        """Whitened coordinates for measuring the gap, even if SGD moves in other ones."""
        if self._coordinates.matrix is not None:
            return self._coordinates
        return make_coordinates(self.problem, "whiten")

    def _divergence_message(self, gradient: Gradient, epochs: int) -> str:
        loss = float(gradient.objective.mean())
        outcome = f"grew to {loss:.3g}" if math.isfinite(loss) else "is no longer finite"
        opening = f"SGD diverged in epoch {epochs}: the loss {outcome}"
        if self.overrides.objective is not None:
            return f"{opening}. {self._own_objective_remedy()}"
        stable = f"{0.95 * self.stable_lr * 0.5**self.halvings:.2g}"
        if not self.owns_lr:
            return (
                f"{opening}. Lower the optimizer's learning rate. Plain SGD is stable here at "
                f"{stable}."
            )
        return (
            f"{opening} at learning rate {self.lr(epochs):.3g}. A stable rate for this data is "
            f"--model.lr {stable}. The defaults, --model.scaling whiten --model.lr auto, need no "
            "tuning."
        )

    def _own_objective_remedy(self) -> str:
        """Return what to try when a user's objective diverges, whose stable rate is not known."""
        residual = float(self.problem.moments.y_variance.max().sqrt())
        overflow = (
            f"Check that {self.overrides.objective} and its gradient stay finite for residuals of "
            f"{residual:.2g} and more."
        )
        if not self.owns_lr or self._last_lr_set is None:
            return f"{overflow} If they do, lower the optimizer's learning rate."
        lower = f"{overflow} If they do, try --model.lr {self._last_lr_set / 10:.1g} or less"
        if self.options.lr != "auto":
            return f"{lower}."
        return (
            f"{lower}. The automatic learning rate, {self._last_lr_set:.2g}, is chosen for "
            f"{self.rate_is_for}."
        )

    @property
    def rate_is_for(self) -> str:
        """The loss that the automatic learning rate suits, in words."""
        loss = self.problem.loss
        return "the squared error" if loss.is_quadratic else loss.description

    # ---- How far SGD has come, as of the last snapshot

    @property
    def loss(self) -> float:
        """The objective over all the training rows, averaged over the targets."""
        return float(self.gradient.objective.mean())

    @property
    def improved(self) -> bool:
        """Whether the weights are no worse than at the start, and so are worth saving."""
        if self.overrides.objective is not None:
            return True  # We cannot evaluate a user's objective.
        if self._starting_objective is None:
            return False
        return bool((self.gradient.objective <= self._starting_objective).all())

    @property
    def gap(self) -> float:
        """SGD's estimate of its gap to the minimum: the worst target's `excess / baseline`."""
        return float((self.excess / self.baseline).max())

    @property
    def converged(self) -> bool:
        """Whether SGD's own estimates pass the test that `AnalyticSolution` applies exactly."""
        is_within_noise = bool((self.excess <= self._allowed_excess()).all())
        return self.gap <= converged_gap(self.problem) and is_within_noise

    @property
    def should_stop(self) -> bool:
        """Whether SGD has reached `--model.tolerance`.

        It never stops by itself under a user's objective, or while a callback averages the weights.
        """
        tolerance = self.options.tolerance
        if tolerance == 0 or self.overrides.objective is not None or self.overrides.averaging:
            return False
        # Where a larger gap counts as converged, as for a lasso, the limit grows in proportion.
        if self.gap > tolerance**2 * converged_gap(self.problem) / CONVERGED_GAP:
            return False
        if tolerance > DEFAULT_TOLERANCE:
            return True
        return bool((self.excess <= STOPPING_MARGIN * self._allowed_excess()).all())

    # ---- What depends on the objective

    @property
    def baseline(self) -> Tensor:
        """The objective (k,) of predicting a constant, which the gap is a fraction of."""
        return self.problem.baseline

    def penalty(self) -> Tensor:
        """Return the penalty on the layer's current weights, averaged over the targets."""
        weight = self._scaling(self._layer.weight)
        penalties: Tensor = (self._ridge_factors * weight.square()).sum(1)  # (k,)
        return penalties.mean()

    def _initial_loss_state(self) -> dict[str, Tensor]:
        return {}

    def _objective_to_beat(self, first_gradient: Gradient) -> Tensor:
        """Return the objective (k,) against which improvement and divergence are judged."""
        return first_gradient.objective.maximum(self.problem.baseline)

    def _lr_factor(self) -> float:
        """Return this loss's stable learning rate as a multiple of the squared loss's."""
        return 1.0

    def _adjust_weights(self) -> None:
        """Amend the weights that a full epoch has reached, before they are measured."""

    def _measure(self, fit: Fit, adapt_scale: bool) -> Gradient:
        """Return the full gradient at `fit`. With `adapt_scale`, a robust loss may be rescaled."""
        return mse_gradient(self.problem, self.data.train, fit)

    def _did_harm(self, gradient: Gradient) -> bool:
        """Return whether the weights of `gradient` are worse than the snapshot's, or not finite."""
        excess = quadratic_excess(self.problem, gradient, self._whitened)
        return not (excess / self.baseline).max() <= max(self.gap, DEFAULT_TOLERANCE**2)

    def _prepare_epoch(self, gradient: Gradient) -> Tensor:
        """Prepare an epoch that starts at the weights of `gradient`, and return their `excess`."""
        return quadratic_excess(self.problem, gradient, self._whitened)

    def _allowed_excess(self) -> Tensor:
        """Return the largest `excess` (k,) that is negligible beside the noise in the data."""
        minimum = self.gradient.objective - self.excess
        return allowed_excess(self.problem, self.gradient.fit, minimum)
