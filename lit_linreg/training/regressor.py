"""The Trainer's hooks around the model: setting up, the turn of each epoch, and scoring."""

import warnings
from functools import cached_property
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from lit_linreg.data.foreign import as_block, prepare_foreign
from lit_linreg.data.module import RowData, same_split
from lit_linreg.errors import InputError, Note, warn_of
from lit_linreg.solvers.least_squares import Analytic, least_squares
from lit_linreg.solvers.problem import Problem, build_problem
from lit_linreg.solvers.whitening import coordinates
from lit_linreg.stats.metrics import RegressionMetrics
from lit_linreg.terms.prepared import Prepared
from lit_linreg.training.checkpoint import KEY
from lit_linreg.training.descent import STRUCTURAL, Descent, Options
from lit_linreg.training.fitted import Fitted, stored_schema


class Job:
    """The problem that one fit works on."""

    def __init__(self, data: Prepared, options: Options) -> None:
        self.data = data
        self.problem: Problem = build_problem(
            data.moments, options.bias, options.ridge, options.standardize_penalty, data.val
        )

    @cached_property
    def analytic(self) -> Analytic:
        return least_squares(self.problem, self.data.train)


class Regressor(Fitted):
    """Everything of `LinearRegression` but its layer's forward pass, loss and optimizer."""

    job: Job  # these two exist during a fit
    descent: Descent

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.epochs = 0
        self.scores: dict[str, Tensor] = {}  # for each target, from the last validation or test
        self._passing: dict[str, Any] = {}  # in a dict, so that they are not taken for submodules

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        module = self.trainer.datamodule  # type: ignore[attr-defined]
        ours, options = isinstance(module, RowData), self.options
        data = module.prepare() if ours else prepare_foreign(self.trainer)
        self.job = job = Job(data, options)
        self.uncertainty = self.results = None
        self.trained_on = {"name": data.provenance.name, "means": data.moments.x_mean}
        self.trained_on |= module.identity(data.provenance) if ours else {}
        if options.solver == "analytic":
            self.build(data.schema, coordinates(job.problem, "none"), options.bias)
            self._assign(job.analytic.fit.weight, job.analytic.fit.bias)
            return
        self.descent = Descent(options, job.problem, data, self.trainer.world_size)
        if self.schema != data.schema or not self.scaling.holds(self.descent.frame):
            self.build(data.schema, self.descent.frame, options.bias)
            self.epochs = 0
            if options.scaling != "none":  # start by predicting the mean
                self._assign(torch.zeros(()), torch.zeros(()))

    @torch.no_grad()
    def _assign(self, weight: Tensor, bias: Tensor) -> None:
        self.linear.weight.copy_(weight)
        if self.linear.bias is not None:
            self.linear.bias.copy_(bias)

    def on_fit_start(self) -> None:
        if self.linear.weight.dtype != torch.float64:
            raise InputError("The arithmetic is float64: leave --trainer.precision at its default.")
        if self.options.solver == "analytic":
            self.trainer.fit_loop.min_epochs = self.trainer.fit_loop.epoch_loop.min_steps = None
            self.trainer.should_stop = True
        else:
            self._review()  # here, since a resumed run with no epochs left never starts training

    def on_train_start(self) -> None:
        self.trainer.should_stop |= self.descent.arrived

    def on_train_epoch_start(self) -> None:
        # Set here, because a resumed optimizer brings back the values that it was saved with.
        for group in self.trainer.optimizers[0].param_groups:
            group.update(lr=self.descent.rate(self.epochs), momentum=self.options.momentum)

    def on_train_epoch_end(self) -> None:
        rate = self.descent.rate(self.epochs)
        self.epochs += 1
        self._review()
        self.trainer.should_stop |= self.descent.arrived
        log_epoch(self, {"train/loss": self.descent.loss}, {"lr": rate})

    def _review(self) -> None:
        if not self.descent.review(self.current_fit(), self.epochs):
            self.linear.load_state_dict(self._passing["reviewed"])
        self._passing["reviewed"] = {k: v.clone() for k, v in self.linear.state_dict().items()}

    def on_fit_end(self) -> None:
        notes = self.job.data.provenance.notes if self.results is None else self.results.notes
        unjudged = self.results is None and self.options.solver == "sgd"
        if unjudged and not self.descent.converged:
            message = f"SGD has not converged. {self.descent.advice(self.epochs)}"
            notes = [*notes, Note("not_converged", message)]
        if not self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._warn(notes)

    def _warn(self, notes: list[Note]) -> None:
        if self.trainer.is_global_zero:
            warn_of(notes)

    def teardown(self, stage: str) -> None:
        """Let go of the data, so that the model is small and can be pickled."""
        for name in ("job", "descent"):
            vars(self).pop(name, None)
        self._passing = {}
        if stage != "fit":
            self._warn(getattr(self.trainer.datamodule, "notes", []))  # type: ignore[attr-defined]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        descent = getattr(self, "descent", None)
        checkpoint[KEY] |= {"epochs": self.epochs, "halvings": descent.halvings if descent else 0}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        now = self.trained_on
        super().on_load_checkpoint(checkpoint)
        self.epochs = checkpoint[KEY]["epochs"]
        if not hasattr(self, "job"):
            return
        if 0 <= (most := self.trainer.max_epochs or 0) < self.epochs:
            raise InputError(f"--trainer.max_epochs is {most}, but {self.epochs} have been run.")
        for name in STRUCTURAL:
            if (saved := checkpoint["hyper_parameters"][name]) != self.hparams[name]:
                raise InputError(f"--model.{name} cannot change on resume: the run has {saved}.")
        same_schema = stored_schema(checkpoint["state_dict"]["_extra_state"]) == self.schema
        same_rows = now.get("checksum") == self.trained_on.get("checksum")
        if not (same_schema and same_rows and same_split(now, self.trained_on)):
            raise InputError(
                f"The data has changed since the checkpoint: the rows or columns of {now['name']}, "
                "or a --data option that selects or splits them. Start a new run."
            )
        self.uncertainty, self.trained_on = None, now
        if self.options.solver == "sgd":
            self.descent.halvings = checkpoint[KEY]["halvings"]

    def on_validation_epoch_start(self) -> None:
        self._require_fit()
        self._passing["metrics"] = RegressionMetrics(self.linear.out_features).to(self.device)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        rows = as_block(batch)
        self._passing["metrics"].update(self(rows.x), rows.y, rows.weight)

    def on_validation_epoch_end(self) -> None:
        scores = self._score("val")
        if self.trainer.state.fn != "fit":
            _log_exactly(self, {"val/loss": scores["val/mse"], **scores})
        elif not self.trainer.sanity_checking:
            log_epoch(self, {"val/loss": scores["val/mse"]})

    on_test_epoch_start, test_step = on_validation_epoch_start, validation_step

    def on_test_epoch_end(self) -> None:
        _log_exactly(self, self._score("test"))

    def _score(self, split: str) -> dict[str, float]:
        with warnings.catch_warnings(action="ignore"):  # a rank may have had no rows
            scores = self._passing.pop("metrics").compute()
        self.scores = {name: value.cpu().reshape(-1) for name, value in scores.items()}
        return {f"{split}/{name}": float(value.mean()) for name, value in self.scores.items()}

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        predicted: Tensor = self(batch[0] if isinstance(batch, tuple | list) else batch)
        return predicted


def log_epoch(
    module: LightningModule, monitored: dict[str, float], others: dict[str, float] | None = None
) -> None:
    """Log by epoch. Callbacks such as EarlyStopping can watch the `monitored` values."""
    _log_exactly(module, monitored, logger=False)
    for logger in module.loggers:
        logger.log_metrics({**monitored, **(others or {})}, step=module.current_epoch)


def _log_exactly(
    module: LightningModule, values: dict[str, float], logger: bool | None = None
) -> None:
    """A Python float would round to float32. The ranks agree, so "max" changes nothing."""
    for name, value in values.items():
        exact = torch.tensor(value, dtype=torch.float64, device=module.device)
        module.log(name, exact, logger=logger, sync_dist=True, reduce_fx="max", batch_size=1)
