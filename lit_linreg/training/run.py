"""One fit of the model, from the Trainer's point of view: what happens at each of its hooks."""

import time
from functools import cached_property
from typing import Any

import torch
from lightning import LightningModule
from torch import nn

from lit_linreg.data.base import RowData
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.stats.convergence import Training
from lit_linreg.engine.terms.fixed_effects import Effects
from lit_linreg.errors import InputError, Note, warn_of
from lit_linreg.training import lightning_internals
from lit_linreg.training.evaluation import log_epoch
from lit_linreg.training.options import Options, Overrides
from lit_linreg.training.record import Record, complete_checkpoints
from lit_linreg.training.setup import FitState, skip_absent_validation
from lit_linreg.training.sgd.advice import advice
from lit_linreg.training.sgd.descent import Descent
from lit_linreg.training.sgd.lasso import LassoDescent
from lit_linreg.training.sgd.robust import HuberDescent, QuantileDescent
from lit_linreg.training.whitening import Scaling


class Run:
    """It keeps the model's `Record` up to date. Every rank must make the same calls."""

    def __init__(
        self,
        module: LightningModule,
        state: FitState,
        record: Record,
        layer: nn.Linear,
        scaling: Scaling,
        overrides: Overrides,
    ) -> None:
        self.state = state
        self.record = record
        self.trains = state.options.solver == "sgd"
        self.descent = _descent_class(state)(state, layer, scaling, overrides)
        self._module = module
        self._trainer = module.trainer
        self._layer = layer
        self._scaling = scaling
        self._started = False  # a Tuner runs its trial steps before the fit starts
        self._epoch_start: float | None = None  # of the epoch that has not been reviewed yet
        self._epoch_steps = 0
        self._rows_per_second = 0.0
        if not self.trains and state.analytic.scale is not None:
            record.progress = {"scale": state.analytic.scale}
        self._least_training = (self._trainer.min_epochs, self._trainer.min_steps)

    def is_live(self) -> bool:
        """An exception ends a fit with no hook to tell the model."""
        state = self._trainer.state
        return state.fn == "fit" and not state.stopped

    def first_rate(self) -> float:
        return self.descent.rate(epoch=0) if self.trains else 0.0

    def resume(self, saved: Record, has_optimizer: bool) -> None:
        self.record.epochs = saved.epochs
        self.record.lr = saved.lr
        self.record.halvings = self.descent.halvings = saved.halvings
        self.descent.progress |= saved.progress
        self.descent.steered &= not has_optimizer

    def start(self, options: Options) -> None:
        """A Tuner's callback may have changed the rate in `options`, or the batch size."""
        if self._layer.weight.dtype != torch.float64:
            raise InputError("The arithmetic is float64: leave --trainer.precision at its default.")
        self._started = True
        skip_absent_validation(self._trainer)
        if not self.trains:
            self._require_training(epochs=None, steps=None)
            self._trainer.should_stop = True
            return
        self.descent.options = options
        if isinstance(source := lightning_internals.training_source(self._trainer), RowData):
            self.state.data = source.prepare()
            self.descent.use_batches(self.state.data)
        self.review()  # here, since a resumed run with no epochs left never starts training

    def stop_if_arrived(self) -> None:
        if self._started and self.descent.arrived:
            self._trainer.should_stop = True

    def start_epoch(self) -> None:
        if not self._started:
            if self.descent.snapshot is None:  # with it, the Tuner sees a loss with little noise
                self.descent.take_snapshot(epochs=0)
            return
        optimizer = self._trainer.optimizers[0]
        if self._trainer.lr_scheduler_configs:
            self.descent.steered = False
        self.descent.steer(optimizer, self.record.epochs)
        self.record.lr = float(optimizer.param_groups[0]["lr"])
        self._start_clock()

    def precondition(self) -> None:
        if self.descent.preconditioner is not None and self.descent.steered:
            self.descent.preconditioner.apply(self._layer)

    def end_step(self, outputs: Any) -> None:
        if not self._started:
            return
        if self._epoch_start is None:  # resumed in the middle of an epoch
            self._start_clock()
        self._epoch_steps += 1
        if self._steps_between_logs:
            self._log_step(outputs)
        if self._trainer.is_last_batch:
            # Now, so that validation and every callback see the weights that will be kept.
            self._close_epoch(may_undo=True)

    def end_epoch(self) -> None:
        if not self._started or self.record.lr is None:
            return
        if self._epoch_start is not None:  # it was cut short
            self._close_epoch(may_undo=False)
        self.stop_if_arrived()
        log_epoch(
            self._module,
            monitored={"train/loss": self.descent.loss},
            others={
                "lr": self.record.lr,
                "train/gradient_norm": self.descent.gap**0.5,
                "train/rows_per_second": self._rows_per_second,
            },
        )

    def review(self, may_undo: bool = False) -> None:
        """Bring what is known of the weights up to date, if they have moved."""
        self.descent.take_snapshot(self.record.epochs, may_undo)
        self.record.halvings = self.descent.halvings
        self.record.progress = dict(self.descent.progress)
        is_our_loss = self.descent.overrides.objective is None
        self.record.unconverged = is_our_loss and not self.descent.converged

    @property
    def last_rate(self) -> float:
        if self.record.lr is not None:
            return self.record.lr
        if self.descent.steered:
            return self.descent.rate(max(0, self.record.epochs - 1))
        return float(self._trainer.optimizers[0].param_groups[0]["lr"])

    def advice(self) -> str:
        return advice(self.descent, self._trainer, self.last_rate)

    def current_fit(self) -> Fit:
        return self._scaling.fit_of(self._layer)

    def effects(self) -> Effects | None:
        """The absorbed effects that go with the present weights."""
        return self.state.data.effects(self.current_fit().weight)

    def training(self, history: list[list[float]]) -> Training | None:
        """What there is to judge at the end: nothing, for the analytic solver."""
        if not self.trains:
            return None
        self.review()  # an averaging callback changes the weights after the last epoch
        return Training(
            fit=self.current_fit(),
            epochs=self.record.epochs,
            lr=self.last_rate,
            history=history,
            advice=self.advice,
            own=self._own_part(),
        )

    def _own_part(self) -> str | None:
        if self.descent.overrides.objective is not None:
            return self.descent.overrides.objective
        if self.descent.steered:
            return None
        return f"Your own optimizer ({type(self._trainer.optimizers[0]).__name__})"

    def end(self) -> None:
        self._require_training(*self._least_training)
        results = self.record.results
        notes = self.state.data.provenance.notes if results is None else results.notes
        if self.trains and results is None:  # with no AnalyticSolution, SGD judges itself
            self.review()
            if not self.descent.converged:
                notes = [*notes, Note("not_converged", f"SGD has not converged. {self.advice()}")]
        self.record.effects = self.effects()
        complete_checkpoints(self._trainer, self.record, trained=self.trains)
        if self._trainer.is_global_zero and not self._trainer.fast_dev_run:  # type: ignore[attr-defined]
            warn_of(notes)

    def _require_training(self, epochs: int | None, steps: int | None) -> None:
        self._trainer.fit_loop.min_epochs = epochs
        self._trainer.fit_loop.epoch_loop.min_steps = steps

    def _start_clock(self) -> None:
        self._epoch_start = time.perf_counter()
        self._epoch_steps = 0

    def _close_epoch(self, may_undo: bool) -> None:
        assert self._epoch_start is not None
        self.record.epochs += 1
        self.review(may_undo)
        rows = self._epoch_steps * self.state.data.batch_rows
        self._rows_per_second = rows / (time.perf_counter() - self._epoch_start)
        self._epoch_start = None

    @cached_property
    def _steps_between_logs(self) -> int:
        """Each of these logs makes the host wait for the device. 0 is never."""
        return self._trainer.log_every_n_steps if self._trainer.loggers else 0  # type: ignore[attr-defined]

    def _log_step(self, outputs: Any) -> None:
        trainer, ranks = self._trainer, self.state.data.train.ranks
        due = trainer.global_step % self._steps_between_logs == 0
        has_stepped = self._epoch_steps % trainer.accumulate_grad_batches == 0
        if not (due and has_stepped and isinstance(outputs, dict) and "loss" in outputs):
            return
        loss = float(ranks.sum(outputs["loss"])) / ranks.size * trainer.accumulate_grad_batches
        for logger in trainer.loggers:
            logger.log_metrics({"train/loss_by_step": loss}, step=trainer.global_step)


def _descent_class(state: FitState) -> type[Descent]:
    if state.problem.loss.name == "huber":
        return HuberDescent
    if state.problem.loss.name == "quantile":
        return QuantileDescent
    if state.problem.lasso.any():
        return LassoDescent
    return Descent
