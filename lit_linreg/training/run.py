"""One fit of the model, followed through the Trainer's hooks."""

from __future__ import annotations

import time
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from lit_linreg.data.base import RowData
from lit_linreg.data.ranks import ranks_of
from lit_linreg.data.user_loader import as_batch
from lit_linreg.engine.linalg.offload import offloading
from lit_linreg.engine.linalg.rows import Batch
from lit_linreg.engine.solvers.losses import HuberLoss, Loss, QuantileLoss, SquaredLoss
from lit_linreg.engine.solvers.problem import Fit, Problem
from lit_linreg.engine.solvers.wide.problem import WideProblem
from lit_linreg.engine.stats.convergence import HistoryEntry, Training
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.engine.terms.fixed_effects import Effects
from lit_linreg.errors import InputError, Note, warn_of
from lit_linreg.training import lightning_internals
from lit_linreg.training.epoch_log import log_epoch
from lit_linreg.training.layer import PreparedLayer
from lit_linreg.training.options import Options
from lit_linreg.training.overrides import Overrides
from lit_linreg.training.prepare_fit import load_dataset, skip_absent_validation
from lit_linreg.training.record import Record
from lit_linreg.training.saving import complete_checkpoints
from lit_linreg.training.sgd.advice import advice
from lit_linreg.training.sgd.descent import Descent
from lit_linreg.training.sgd.lasso import LassoDescent
from lit_linreg.training.sgd.robust import HuberDescent, QuantileDescent
from lit_linreg.training.sgd.wide import WideDescent

if TYPE_CHECKING:
    from lit_linreg.model import LinearRegression

# The class that controls SGD under each loss. A lasso and a wide fit have their own.
DESCENTS: dict[type[Loss], type[Descent]] = {
    SquaredLoss: Descent,
    HuberLoss: HuberDescent,
    QuantileLoss: QuantileDescent,
}


def _descent_class(problem: Problem) -> type[Descent]:
    if isinstance(problem, WideProblem):
        return WideDescent
    return LassoDescent if problem.lasso.any() else DESCENTS[type(problem.loss)]


class Run:
    """One call of `trainer.fit` on a `LinearRegression`, whose hooks each call a method here.

    A run deals with the Trainer: it counts epochs, logs, and asks it to stop. The mathematics of
    SGD is in its `descent`. What must outlive the fit goes into the model's `record`. Every rank
    must make the same calls.

    Attributes:
        problem: The objective on the training rows.
        options: The model's options as they were when the fit was set up.
        descent: The control of SGD.
        solution: The analytic solution if `solver="analytic"`, where it becomes the layer's
            weights. It is None under SGD, which must never see it.
        record: The `Record` for the model, which this run keeps up to date.
        trained_on: The description of the training rows for the model to keep.
    """

    def __init__(
        self,
        model: LinearRegression,
        data: Dataset,
        problem: Problem,
        layer: PreparedLayer,
        overrides: Overrides,
    ) -> None:
        self._model = model
        self._trainer = model.trainer
        self.problem = problem
        self.options = model.options
        self.uses_sgd = self.options.solver == "sgd"
        self.solution = layer.solution

        self.trained_on = layer.trained_on
        self.record = Record.for_new_fit(data, problem, epochs=layer.epochs, uses_sgd=self.uses_sgd)
        if self.solution is not None and self.solution.scale is not None:
            self.record.loss_scale = self.solution.scale

        self.descent = _descent_class(problem)(
            data=data,
            problem=problem,
            options=self.options,
            overrides=overrides,
            layer=model.linear,
            scaling=model.scaling,
            coordinates=layer.coordinates,
        )
        self._yield_to_hooks()
        # Lightning's Tuner calls the hooks of its trial steps before the fit has started.
        self._started = False
        # This is set only while an epoch is under way.
        self._epoch_start_time: float | None = None
        self._epoch_steps = 0
        self._batch_to_limit: Batch | None = None
        self._rows_per_second = 0.0
        self._users_min_epochs = self._trainer.min_epochs
        self._users_min_steps = self._trainer.min_steps

    # ---- The hooks, in the order in which Lightning calls them

    def resume(self, saved: Record, has_optimizer: bool) -> None:
        """Continue from the record that a checkpoint has saved.

        `has_optimizer` says whether the run has an optimizer or a scheduler of the user's.
        """
        self.record.epochs = saved.epochs
        self.record.lr = saved.lr
        self.record.descent_state["halvings"] = saved.descent_state["halvings"]
        self.descent.load_state_dict(saved.descent_state)
        if has_optimizer:
            self.descent.overrides.optimizer = True

    def initial_lr(self) -> float:
        """Return the learning rate with which to create our optimizer."""
        with offloading(self.data.train.ranks):
            return self.descent.lr(epoch=0) if self.uses_sgd else 0.0

    def start(self, options: Options) -> None:
        """Begin the fit, with the model's current `options`, which a Tuner may have changed.

        With the analytic solver, this asks the Trainer to stop before the first epoch.
        """
        if self._model.linear.weight.dtype != torch.float64:
            raise InputError(
                "The model always computes in float64. Leave --trainer.precision at its default."
            )
        self._started = True
        skip_absent_validation(self._trainer)
        if not self.uses_sgd:
            # The layer already has the analytic weights, so no epoch is needed.
            self._set_minimum_training(epochs=None, steps=None)
            self._trainer.should_stop = True
            return
        self.descent.options = options
        source = lightning_internals.training_source(self._trainer)
        if isinstance(source, RowData) and source.prepare().batch_size != self.data.batch_size:
            self.descent.use_batches(load_dataset(self._trainer, options))  # A Tuner changed it.
        # This cannot wait for the first epoch, because a resumed run may have no epochs left.
        self._take_snapshot()

    def stop_if_converged(self) -> None:
        """Ask the Trainer to stop if SGD has reached its tolerance."""
        if self._started and self.descent.should_stop:
            self._trainer.should_stop = True

    def start_epoch(self) -> None:
        """Set the epoch's learning rate."""
        if not self._started:
            # With a snapshot, the Tuner's trial steps get a loss with little noise.
            if self.descent.snapshot is None:
                self.descent.take_snapshot(epochs=0)
            return
        self._yield_to_hooks()
        optimizer = self._trainer.optimizers[0]
        has_scheduler = bool(self._trainer.lr_scheduler_configs)
        self.descent.set_lr(optimizer, epoch=self.record.epochs, has_scheduler=has_scheduler)
        self.record.lr = float(optimizer.param_groups[0]["lr"])
        self._start_clock()

    def start_step(self, batch: Any) -> None:
        """Keep the step's batch, if `adjust_gradient` will need it."""
        self._batch_to_limit = as_batch(batch) if self.descent.limits_steps else None

    def adjust_gradient(self, optimizer: Optimizer) -> None:
        """Whiten or shorten the gradient before the optimizer's step, if the fit needs that."""
        if self.descent.preconditioner is not None and self.descent.owns_lr:
            self.descent.preconditioner.apply(self._model.linear)
        if self._batch_to_limit is not None:
            lr = optimizer.param_groups[0]["lr"]
            self.descent.limit_step(self._batch_to_limit, lr=lr, ranks=ranks_of(self._trainer))

    def end_step(self, outputs: Any) -> None:
        """Log the step if that is due, and close the epoch after its last batch."""
        if not self._started:
            return
        if self._epoch_start_time is None:  # The run was resumed in the middle of an epoch.
            self._start_clock()
        self._epoch_steps += 1
        if self._steps_between_logs:
            self._log_step(outputs)
        if self._trainer.is_last_batch:
            # Closing the epoch may change the weights. Doing so here, and not in `end_epoch`, lets
            # validation and every callback see the weights that will be kept.
            self._close_epoch(is_full=True)

    def end_epoch(self) -> None:
        """Log the epoch, and ask the Trainer to stop if SGD has reached its tolerance."""
        if not self._started or self.record.lr is None:
            return
        if self._epoch_start_time is not None:  # The epoch was stopped before its last batch.
            self._close_epoch(is_full=False)
        self.stop_if_converged()
        log_epoch(
            self._model,
            monitored={"train/loss": self.descent.loss},
            others={
                "lr": self.record.lr,
                "train/gradient_norm": self.descent.gap**0.5,
                "train/rows_per_second": self._rows_per_second,
            },
        )

    def end(self) -> None:
        """Complete the record and any checkpoints, and warn of the fit's serious notes."""
        self._set_minimum_training(epochs=self._users_min_epochs, steps=self._users_min_steps)
        results = self.record.results
        notes = self._notes_without_results() if results is None else results.notes
        self.record.effects = self.effects()
        complete_checkpoints(self._trainer, self.record, uses_sgd=self.uses_sgd)
        if self._trainer.is_global_zero and not self._trainer.fast_dev_run:  # type: ignore[attr-defined]
            warn_of(notes)

    # ---- What the model and the callbacks ask

    @property
    def data(self) -> Dataset:
        """The rows that are being fitted."""
        return self.descent.data

    def is_live(self) -> bool:
        """Return whether the fit is still going on. No hook tells the model of an exception."""
        state = self._trainer.state
        return state.fn == "fit" and not state.stopped

    def current_fit(self) -> Fit:
        """Return a copy of the layer's weights in the data's units."""
        return self._model.current_fit()

    def effects(self) -> Effects | None:
        """Return the absorbed effects that go with the current weights, if the fit has any."""
        return self.data.effects(self.current_fit().weight)

    def training(self, history: list[HistoryEntry]) -> Training | None:
        """Return the outcome of SGD for `AnalyticSolution` to judge, or None if SGD was skipped."""
        if not self.uses_sgd:
            return None
        self._take_snapshot()  # An averaging callback changes the weights after the last epoch.
        return Training(
            fit=self.current_fit(),
            epochs=self.record.epochs,
            lr=self._last_lr(),
            history=history,
            advice=self._advice,
            own=self._describe_overrides(),
        )

    # ---- Helpers

    def _yield_to_hooks(self) -> None:
        """Count the objective as the user's if batch hooks give the steps other rows than ours."""
        overrides = self.descent.overrides
        if self.data.hooked is not None and self.data.mismatch_with_steps() is not None:
            overrides.objective = overrides.objective or self.data.hooked.name

    def _notes_without_results(self) -> list[Note]:
        """Return the notes of a fit with no `AnalyticSolution`. SGD goes by its own gradient."""
        notes = list(self.data.provenance.notes)
        if self.uses_sgd:
            self._take_snapshot()
        mismatch = self.data.mismatch_with_steps()
        if mismatch is not None:
            notes.append(mismatch)
        elif self.uses_sgd and not self.descent.converged:
            notes.append(Note("not_converged", f"SGD has not converged. {self._advice()}"))
        return notes

    def _take_snapshot(self, after_full_epoch: bool = False) -> None:
        """Call `Descent.take_snapshot`, and copy SGD's state and convergence into the record."""
        with offloading(self.data.train.ranks):
            self.descent.take_snapshot(self.record.epochs, after_full_epoch=after_full_epoch)
        self.record.descent_state = self.descent.state_dict()
        is_our_objective = self.descent.overrides.objective is None
        self.record.unconverged = is_our_objective and not self.descent.converged

    def _last_lr(self) -> float:
        """Return the last epoch's learning rate or, if none was run, the rate it would have."""
        if self.record.lr is not None:
            return self.record.lr
        if self.descent.owns_lr:
            return self.descent.lr(epoch=max(0, self.record.epochs - 1))
        return float(self._trainer.optimizers[0].param_groups[0]["lr"])

    def _advice(self) -> str:
        return advice(self.descent, self._trainer, last_lr=self._last_lr())

    def _describe_overrides(self) -> str | None:
        """Return the user's own loss or optimizer in words, or None if both are ours."""
        if self.descent.overrides.objective is not None:
            return self.descent.overrides.objective
        if self.descent.owns_lr:
            return None
        return f"Your own optimizer ({type(self._trainer.optimizers[0]).__name__})"

    def _set_minimum_training(self, epochs: int | None, steps: int | None) -> None:
        self._trainer.fit_loop.min_epochs = epochs
        self._trainer.fit_loop.epoch_loop.min_steps = steps

    def _start_clock(self) -> None:
        self._epoch_start_time = time.perf_counter()
        self._epoch_steps = 0

    def _close_epoch(self, is_full: bool) -> None:
        assert self._epoch_start_time is not None
        self.record.epochs += 1
        self._yield_to_hooks()
        self._take_snapshot(after_full_epoch=is_full)
        rows = self._epoch_steps * self.data.batch_rows
        self._rows_per_second = rows / (time.perf_counter() - self._epoch_start_time)
        self._epoch_start_time = None

    @cached_property
    def _steps_between_logs(self) -> int:
        """How often a step's loss is logged, or 0 for never. Each log waits for the device."""
        return self._trainer.log_every_n_steps if self._trainer.loggers else 0  # type: ignore[attr-defined]

    def _log_step(self, outputs: Any) -> None:
        trainer = self._trainer
        ranks = self.data.train.ranks
        is_due = trainer.global_step % self._steps_between_logs == 0
        has_stepped = self._epoch_steps % trainer.accumulate_grad_batches == 0
        if not (is_due and has_stepped and isinstance(outputs, dict) and "loss" in outputs):
            return
        # Lightning has divided the loss by the number of batches that it accumulates.
        loss = float(ranks.sum(outputs["loss"])) / ranks.size * trainer.accumulate_grad_batches
        for logger in trainer.loggers:
            logger.log_metrics({"train/loss_by_step": loss}, step=trainer.global_step)
