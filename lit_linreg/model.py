"""Linear regression as the textbook has it: a layer, a loss and an optimizer.

Those come first. The rest of the class tells the Trainer's hooks where their work is done.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, Self

import pandas as pd
import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_linreg.data.user_loader import as_batch
from lit_linreg.engine.results import Results
from lit_linreg.engine.solvers.objective import Loss, LossName, Standardize, Strength
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.stats.inference.covariance import Uncertainty
from lit_linreg.engine.store.batches import Query
from lit_linreg.engine.terms.fixed_effects import Effects, effects_left_out
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError, warn_of
from lit_linreg.serving import export, predict, run_files
from lit_linreg.serving.predict import as_features
from lit_linreg.training.checkpoint import (
    FORMAT,
    KEY,
    checked_source,
    is_plain,
    migrate,
    new_coordinates,
    pack_description,
    same_weights,
    unpack_description,
)
from lit_linreg.training.evaluation import Evaluation, evaluating
from lit_linreg.training.options import (
    TOLERANCE,
    Options,
    Rate,
    Solver,
    copy_layer_for_averaging,
    find_overrides,
)
from lit_linreg.training.record import Record
from lit_linreg.training.resume import describe, restore, resume, with_schedule
from lit_linreg.training.run import Run
from lit_linreg.training.setup import open_fit, will_absorb
from lit_linreg.training.spawn import SpawnResult
from lit_linreg.training.whitening import Coordinates, Method, Scaling


class LinearRegression(LightningModule):
    """An `nn.Linear` trained by SGD on the mean squared error. It takes its size from the data.

    Args:
        solver: `sgd`, or `analytic` to skip SGD and store the analytic weights.
        lr: The learning rate. `auto` works out a stable one from the data.
        momentum: Of SGD.
        scaling: `whiten` makes the loss equally steep in every direction, `standardize` only
            along each term, and `none` leaves the data as it is.
        variance_reduction: Cancel minibatch noise (SVRG). False is textbook SGD.
        tolerance: Stop once the scaled gradient is this small; the gap is its square. At 3e-6 or
            less, the weights must also be within a hundredth of a standard error. 0 runs every
            epoch.
        bias: Whether to fit an intercept.
        ridge: The `alpha` of scikit-learn's Ridge; the bias is not penalised. `auto` picks one for
            each target.
        standardize_penalty: Penalise standardised coefficients, so that units do not matter.
            `auto` does so with a lasso.
        lasso: glmnet's lambda, which sets some weights to exactly zero. `auto` picks one for each
            target. With `ridge`, an elastic net.
        loss: `mse`; `huber`, on which outliers pull less; or `quantile`.
        quantile: The one to fit, with that loss.
        optimizer: Makes an optimizer from the parameters, in place of SGD.
        lr_scheduler: Makes a scheduler from the optimizer. It steps once an epoch.
    """

    linear: nn.Linear
    scaling: Scaling

    def __init__(
        self,
        solver: Solver = "sgd",
        lr: Rate = "auto",
        momentum: float = 0.0,
        scaling: Method = "whiten",
        variance_reduction: bool = True,
        tolerance: float = TOLERANCE,
        bias: bool = True,
        ridge: Strength = 0.0,
        standardize_penalty: Standardize = "auto",
        lasso: Strength = 0.0,
        loss: LossName = "mse",
        quantile: float = 0.5,
        *,
        optimizer: Callable[[Iterable[Any]], Optimizer] | None = None,
        lr_scheduler: Callable[[Optimizer], Any] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(asdict(Options.of(locals())))  # checked, and as plain values
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.schema: Schema | None = None  # the columns and the terms
        self.trained_on: dict[str, Any] = {}  # what recognises the training rows
        self.record = Record()
        self.evaluation = Evaluation()
        self._run: Run | None = None
        self._from_ranks: SpawnResult[Record] = SpawnResult()

    # ---- The model

    def build(self, coordinates: Coordinates, bias: bool) -> None:
        """Make the layer, once the data has shown its size."""
        targets, terms = coordinates.gain.shape
        self.linear = nn.Linear(terms, targets, bias, dtype=torch.float64).to(self.device)
        self.scaling = Scaling(coordinates).to(self.device)

    def forward(self, x: Tensor) -> Tensor:
        """Raw features (rows, terms) in, float64 predictions (rows, targets) out.

        With `scaling="none"`, this is just `self.linear(x)`.
        """
        x = as_features(x, self.fitted_schema, self.linear) - self.scaling.centre
        weight = self.scaling(self.linear.weight)  # (targets, terms), in the data's units
        return nn.functional.linear(x, weight, self.linear.bias) + self.scaling.offset

    def loss(self, prediction: Tensor, y: Tensor) -> Tensor:
        """The squared errors, (rows, targets), whose mean is the MSE; or else a robust loss."""
        if self.hparams["loss"] == "mse":
            return (prediction - y).square()
        return self._robust_loss(y - prediction)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch = as_batch(batch)
        descent = self.run.descent
        if descent.takes_shortcut:  # the same as all that follows, but quicker for a large batch
            return descent.shortcut(batch)
        prediction = self(batch.x)
        loss = descent.mean(self.loss(prediction, batch.y), batch)
        if descent.penalised:
            loss = loss + descent.penalty()
        if descent.reduces_variance:  # skip this at first: it only cancels the batch's noise
            loss = loss + descent.correction(prediction, batch)
        return loss

    def configure_optimizers(self) -> Any:
        optimizer: Optimizer
        if self.optimizer is None:
            optimizer = torch.optim.SGD(
                self.parameters(), lr=self.run.first_rate(), momentum=self.options.momentum
            )
        else:
            optimizer = self.optimizer(self.parameters())
        if self.lr_scheduler is None:
            return optimizer
        return with_schedule(optimizer, self.lr_scheduler)

    # ---- What it knows

    @property
    def options(self) -> Options:
        return Options.of(self.hparams)

    @property
    def results(self) -> Results | None:
        """Of the last fit, if `AnalyticSolution` watched it."""
        return self.record.results

    @property
    def uncertainty(self) -> Uncertainty | None:
        return self.record.uncertainty

    @property
    def epochs(self) -> int:
        return self.record.epochs

    @property
    def scores(self) -> dict[str, Tensor]:
        """For each target, from the last validation or test."""
        return self.evaluation.scores

    @property
    def fitted_schema(self) -> Schema:
        if self.schema is None:
            raise InputError("The model has no weights yet: fit it, or load a checkpoint.")
        return self.schema

    @property
    def run(self) -> Run:
        """The fit that is under way."""
        if self._run is None:
            raise InputError("This is known only while a Trainer is fitting the model.")
        return self._run

    @property
    def _is_fitting(self) -> bool:
        return self._run is not None and self._run.is_live()

    def _robust_loss(self, residual: Tensor) -> Tensor:
        """Its scale is learned between epochs. Outside a fit, a quantile's has its exact corner."""
        if self._is_fitting:
            return self.run.descent.problem.loss.value(residual, self.run.descent.scale)
        scale = self.record.progress.get("scale", torch.ones(())).to(residual.device)
        return Loss(self.options.loss, self.options.quantile).exact(residual, scale)

    # ---- Using it

    def current_fit(self) -> Fit:
        """A copy of the weights in the data's units, on the CPU."""
        _ = self.fitted_schema
        return self.scaling.fit_of(self.linear)

    def absorbed_effects(self) -> Effects | None:
        """Of `--data.absorb`. They are added in scoring and predicting, and not by `forward`."""
        if self._is_fitting:
            return self.run.effects()
        if self.fitted_schema.absorbed and self.record.effects is None:
            raise InputError(
                "The absorbed effects are not in a state dict. Load the model from its checkpoint."
            )
        return self.record.effects

    def predict(self, data: Any, interval: float | None = None, **options: Any) -> pd.DataFrame:
        """The columns of `lit-linreg predict`, with a row for each of `data`'s, on its index.

        Args:
            data: A frame, a path or an array.
            interval: A level such as 0.95, for prediction intervals.
            options: Those of `Table`, such as `missing="mean"`; and `keep`, columns to copy.
        """
        return predict.predict_frame(self, data, interval, options)

    def to_terms(self, data: Any, **options: Any) -> pd.DataFrame:
        """The terms of a frame or a path: what `model(x)`, `to_linear` and ONNX take."""
        return predict.terms_frame(self, data, options)

    def to_linear(self) -> nn.Linear:
        """A plain float64 `nn.Linear` in the data's units, with the same predictions."""
        warn_of(effects_left_out(self.fitted_schema.absorbed), stacklevel=2)
        return export.plain_layer(self.current_fit(), bias=self.linear.bias is not None)

    def to_onnx(self, file_path: Any = None, input_sample: Any = None, **kwargs: Any) -> Any:
        """Lightning's export, by default with input `x` and output `y` for any number of rows."""
        warn_of(effects_left_out(self.fitted_schema.absorbed), stacklevel=2)
        sample, arguments = export.onnx_arguments(self.current_fit(), input_sample, kwargs)
        with evaluating(self):
            return super().to_onnx(file_path, sample, **arguments)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a run's folder, which the command line can use. A used folder is refused."""
        run_files.save_model(self, Path(folder).expanduser(), self.fitted_schema, self.record)

    # ---- Fitting

    def setup(self, stage: str) -> None:
        self._run = None
        if stage != "fit":
            return
        given = [name for name in ("optimizer", "lr_scheduler") if getattr(self, name) is not None]
        overrides = find_overrides(self, LinearRegression, self.trainer, has_optimizer=bool(given))
        overrides.check(self.options, given, absorbs=will_absorb(self.trainer))
        state = open_fit(self.trainer, self.options)
        # A model goes on from its weights, as long as they mean the same on these rows.
        same_layer = self.schema == state.data.schema and state.fits(self.linear, self.scaling)
        if not same_layer:
            self.build(state.coordinates, state.problem.bias)
            state.initialise(self.linear)
        goes_on = same_layer and self.trained_on == state.trained_on
        self.record = self.record.for_next_fit(state, goes_on)
        self.schema = state.data.schema
        self.trained_on = state.trained_on
        self._run = Run(self, state, self.record, self.linear, self.scaling, overrides)
        copy_layer_for_averaging(self.trainer, self)

    def on_fit_start(self) -> None:
        self.run.start(self.options)

    def on_train_start(self) -> None:
        self.run.stop_if_arrived()

    def on_train_epoch_start(self) -> None:
        self.run.start_epoch()

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self.run.precondition()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.run.end_step(outputs)

    def on_train_epoch_end(self) -> None:
        self.run.end_epoch()

    def on_fit_end(self) -> None:
        self.run.end()
        self._from_ranks.send(self.trainer, self.record)

    def teardown(self, stage: str) -> None:
        self._run = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle never takes the data along."""
        return {**super().__getstate__(), "_run": None}

    # ---- Scoring and predicting

    def on_validation_epoch_start(self) -> None:
        self.evaluation.start_scoring(
            self.fitted_schema,
            self.device,
            self.record.smearing,
            objective=self.options.objective,
            scale=self.record.progress.get("scale"),
        )

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        batch = as_batch(batch)
        self.evaluation.score(self(batch.x), batch)

    def on_validation_epoch_end(self) -> None:
        self.evaluation.end_scoring(self, "val")

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step

    def on_test_epoch_end(self) -> None:
        self.evaluation.end_scoring(self, "test")

    def on_predict_start(self) -> None:
        self.evaluation.start_predicting(self.fitted_schema, self.record.support, self.device)

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        x = batch[0] if isinstance(batch, tuple | list) else batch
        x = as_features(x, self.fitted_schema, self.linear)
        self.evaluation.check_rows(x, batch.levels if isinstance(batch, Query) else None)
        predicted: Tensor = self(x)
        if isinstance(batch, Query) and batch.offset is not None:
            return predicted + batch.offset
        return predicted

    def on_predict_end(self) -> None:
        self.evaluation.end_predicting(self.trainer)

    # ---- Saving and loading

    def get_extra_state(self) -> Tensor:
        return pack_description(self.schema, self.trained_on)

    def set_extra_state(self, state: Tensor) -> None:
        self.schema, self.trained_on = unpack_description(state)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """The layer takes the shape of the weights, and what was known of other weights goes."""
        own = self.state_dict()
        if not same_weights(own, state_dict) and not self._is_fitting:
            self.record = Record()
        if (coordinates := new_coordinates(own, state_dict)) is not None:
            self.build(coordinates, bias="linear.bias" in state_dict)
        self.record = self._from_ranks.receive() or self.record
        return super().load_state_dict(state_dict, strict, assign)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._is_fitting:
            self.record.effects = self.run.effects()
        hparams = checkpoint.get("hyper_parameters", {})  # a subclass's may be of any type
        checkpoint["hyper_parameters"] = {k: v for k, v in hparams.items() if is_plain(v)}
        checkpoint[KEY] = {
            "format": FORMAT,
            "model": f"{type(self).__module__}.{type(self).__qualname__}",
            "optimizer": describe(self.optimizer, "optimizer"),
            "lr_scheduler": describe(self.lr_scheduler, "lr_scheduler"),
            **self.record.to_entry(),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = migrate(checkpoint)[KEY]
        optimizer = self.optimizer or restore(entry, "optimizer")
        scheduler = self.lr_scheduler or restore(entry, "lr_scheduler")
        if self._is_fitting:
            resume(checkpoint, self.run, self.trainer, optimizer, scheduler)
        else:
            self.load_state_dict(checkpoint["state_dict"], strict=False)
            self.record = Record.from_entry(entry)
        self.optimizer = optimizer
        self.lr_scheduler = scheduler

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path | IO[bytes], map_location: Any = "cpu", **kwargs: Any
    ) -> Self:
        """Lightning's, once the file is known to be ours and to name no code. A folder will do."""
        source = checked_source(checkpoint_path)
        kwargs["weights_only"] = True
        return super().load_from_checkpoint(source, map_location, **kwargs)
