"""The LightningModule: an `nn.Linear`, the mean squared error, and SGD.

The textbook model is two lines, with `torch.optim.SGD` as its optimizer:

    prediction = self.linear(x)
    loss = (prediction - y).square().mean()

On real data that needs a tuned learning rate, and it never quite settles. So three things are added
by default, and each can be turned off:

- Whitening (`training/whitening.py`) makes the loss equally steep in every direction.
- Variance reduction (`training/sgd/svrg.py`) cancels the noise of the minibatches.
- `Descent` (`training/sgd/descent.py`) works out the learning rate, and decides when to stop.

Start with the first section of the class. The later sections use a fitted model, and pass
Lightning's other hooks on to `training/`.

A *term* is one input of the layer: a numeric column, or one level of a column of labels.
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

from lit_linreg.data.batch_hooks import eval_mode
from lit_linreg.data.user_loader import as_batch
from lit_linreg.engine.linalg.offload import offloading
from lit_linreg.engine.linalg.products import centred_linear
from lit_linreg.engine.linalg.rows import Unseen
from lit_linreg.engine.locations import locate
from lit_linreg.engine.results import Results
from lit_linreg.engine.solvers.losses import LossName
from lit_linreg.engine.solvers.objective import Standardize, Strength
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.stats.inference.infer import Uncertainty
from lit_linreg.engine.terms.fixed_effects import Effects, effects_left_out
from lit_linreg.engine.terms.schema import Schema, without_fills
from lit_linreg.errors import InputError, warn_of
from lit_linreg.serving import export, predict, questions, run_files
from lit_linreg.serving.predict import IntervalFor, as_features
from lit_linreg.serving.weights import FittedWeights
from lit_linreg.training import saving
from lit_linreg.training.checkpoint import checked_source, pack_extra_state, unpack_extra_state
from lit_linreg.training.earlier_results import earlier_results
from lit_linreg.training.evaluation import Evaluation
from lit_linreg.training.hooked_model import FittedHooks, WithoutHooks
from lit_linreg.training.layer import new_linear, prepare_layer
from lit_linreg.training.option_checks import check_overrides
from lit_linreg.training.options import DEFAULT_TOLERANCE, LearningRate, Options, Solver
from lit_linreg.training.overrides import find_overrides, set_up_averaging_again
from lit_linreg.training.prepare_fit import load_dataset, problem_for
from lit_linreg.training.record import Record
from lit_linreg.training.run import Run
from lit_linreg.training.spawn import SpawnResult
from lit_linreg.training.user_optimizer import with_scheduler
from lit_linreg.training.whitening import Coordinates, Scaling, ScalingMethod


class LinearRegression(LightningModule, FittedWeights):
    """An `nn.Linear` trained by SGD on the mean squared error. It takes its size from the data.

    After a fit, `model.weight` (targets, terms) and `model.bias` (targets,) are the coefficients in
    the data's units: 2 and 1 for y = 2x + 1. `model.bias` is None if no intercept was fitted.
    Both come from the base class `FittedWeights`.

    Args:
        solver: `sgd`, or `analytic` to skip SGD and store the analytic weights.
        lr: The learning rate. `auto` works out a stable one from the data.
        momentum: SGD's momentum factor, as in `torch.optim.SGD`.
        scaling: `whiten` makes the loss equally steep in every direction, `standardize` only
            along each term, and `none` leaves the data as it is.
        variance_reduction: Whether to cancel minibatch noise by stochastic variance-reduced
            gradients (SVRG). False is textbook SGD.
        tolerance: SGD stops once its scaled gradient is this small. Its training R2 is then within
            about tolerance^2 of the best. At 3e-6 or less, the weights must also be within a
            hundredth of a standard error. 0 runs every epoch.
        bias: Whether to fit an intercept.
        ridge: The `alpha` of scikit-learn's Ridge; the bias is not penalised. `auto` picks one for
            each target.
        standardize_penalty: Whether to penalise standardised coefficients, so that units do not
            matter. `auto` does so with a lasso.
        lasso: glmnet's lambda, which sets some weights to exactly zero. `auto` picks one for each
            target. Together with `ridge`, it gives an elastic net.
        loss: `mse`; `huber`, which gives outliers less influence; or `quantile`.
        quantile: The quantile of the target that the `quantile` loss predicts.
        optimizer: A callable that makes an optimizer from the parameters, in place of SGD.
        lr_scheduler: A callable that makes a scheduler from the optimizer. It steps once an epoch.
    """

    linear: nn.Linear
    """The layer that SGD trains. By default it holds whitened weights, which are not in the data's
    units. Read `model.weight` and `model.bias` for those, or call `to_linear()`."""

    scaling: Scaling
    """The fixed conversion from the layer's weights to the data's units. The constructor's
    argument `scaling` chooses the method by which it is made."""

    def __init__(
        self,
        solver: Solver = "sgd",
        lr: LearningRate = "auto",
        momentum: float = 0.0,
        scaling: ScalingMethod = "whiten",
        variance_reduction: bool = True,
        tolerance: float = DEFAULT_TOLERANCE,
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
        options = Options.of(locals())  # This checks the arguments.
        self.save_hyperparameters(asdict(options))
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        # A fit or a checkpoint fills in these three: how columns become terms, a description of the
        # training rows, and what else is known about the weights.
        self.schema: Schema | None = None
        self.trained_on: dict[str, Any] = {}
        self.record = Record()
        self.evaluation = Evaluation()
        self._run: Run | None = None
        self._spawn_result: SpawnResult[Record] = SpawnResult()

    # ---- The model: a layer, a loss, a step and an optimizer

    def build(self, coordinates: Coordinates, bias: bool) -> None:
        """Create the layer. This waits for `setup`, because the data decides the layer's size."""
        targets, terms = coordinates.gain.shape
        self.linear = new_linear(terms, targets, bias, dtype=torch.float64).to(self.device)
        self.scaling = Scaling(coordinates).to(self.device)

    def forward(self, x: Tensor) -> Tensor:
        """Return the predictions (rows, targets) for x (rows, terms), both in the data's units.

        With `scaling="none"`, this is just `self.linear(x)`, except that constant and collinear
        terms are left out. By default the layer works on centred and whitened terms, which is what
        lets SGD converge with no tuning. Whitening x would cost a matrix product for every row, so
        the equivalent change is made to the weights. x may be sparse.
        """
        x = as_features(x, self.fitted_schema, self.linear)
        _check_float64(self.linear)
        weight = self.scaling(self.linear.weight)  # (targets, terms), in the data's units
        return (
            centred_linear(x, self.scaling.centre, weight, self.linear.bias) + self.scaling.offset
        )

    def loss(self, prediction: Tensor, y: Tensor) -> Tensor:
        """Return each row's loss, (rows, targets). By default it is the squared error."""
        if self.hparams["loss"] == "mse":
            return (prediction - y).square()
        return self._robust_loss(y - prediction)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Return the batch's mean loss. Lightning then differentiates it and takes an SGD step."""
        batch = as_batch(batch)
        descent = self.run.descent
        if descent.has_fast_path:  # A large batch gets the loss below by a quicker formula.
            return descent.fast_step_loss(batch)
        prediction = self(batch.x)
        loss = descent.mean(self.loss(prediction, batch.y), batch)
        if descent.penalised:  # There is a ridge or a lasso.
            loss = loss + descent.penalty()
        if descent.reduces_variance:  # This cancels the batch's noise, and is zero on average.
            loss = loss + descent.svrg_correction(prediction, batch)
        return loss

    def configure_optimizers(self) -> Any:
        """Return SGD with a learning rate that suits the data, or the user's own optimizer."""
        optimizer: Optimizer
        if self.optimizer is None:
            optimizer = torch.optim.SGD(
                self.parameters(), lr=self.run.initial_lr(), momentum=self.options.momentum
            )
        else:
            optimizer = self.optimizer(self.parameters())
        if self.lr_scheduler is None:
            return optimizer
        return with_scheduler(optimizer, self.lr_scheduler)

    def setup(self, stage: str) -> None:
        """Before a fit, read the rows, pose the problem on them, and create the layer."""
        self._run = None
        if stage != "fit":
            return
        overrides = find_overrides(self, base=LinearRegression)
        check_overrides(self, self.options, overrides)
        data = load_dataset(self.trainer, self.options)
        with offloading(data.train.ranks):  # Large matrices are factored on the GPU, if any.
            problem = problem_for(data, self.options)
            layer = prepare_layer(self, data, problem)  # This calls `build`.
            self._run = Run(self, data, problem, layer, overrides)
        self.schema = data.schema
        self.trained_on = self._run.trained_on
        self.record = self._run.record
        set_up_averaging_again(self)

    # ---- Using a fitted model

    def predict(
        self,
        data: Any,
        interval: float | None = None,
        interval_for: IntervalFor | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Return predictions for `data`, on its index, with the columns of `lit-linreg predict`.

        Args:
            data: A frame, a path or an array.
            interval: A level such as 0.95, to add intervals.
            interval_for: `row`, the default, for a single new row's target, or `mean` for its mean.
            options: Options of `Table`, such as `missing="mean"`. `keep` names columns of `data` to
                copy into the result. Those that only shape a fit, such as `where`, get a warning.
        """
        return predict.predict_frame(
            self, data, level=interval, interval_for=interval_for, options=options
        )

    def residuals(self, data: Any, **options: Any) -> pd.Series | pd.DataFrame:
        """Return the target less its prediction, for a frame, a path or a pair (x, y)."""
        return questions.residuals(self, data, options)

    def marginal_effects(self, data: Any, **options: Any) -> pd.DataFrame:
        """Return each column's slope, or its levels' contrasts, as a mean over `data`'s rows."""
        return questions.marginal_effects(self, data, options)

    def summary(self) -> str:
        """Return what `print(model.results)` shows."""
        return questions.fitted_results(self, "summary").summary()

    def _repr_html_(self) -> str | None:
        """Return the summary as HTML, which a notebook shows in place of a fitted model."""
        return None if self.results is None else self.results._repr_html_()

    def to_terms(self, data: Any, **options: Any) -> pd.DataFrame:
        """Convert a frame or a file to the terms that `model(x)`, `to_linear()` and ONNX take."""
        return predict.terms_frame(self, data, options=options)

    def add_unseen(self, prediction: Tensor, unseen: Unseen | None) -> Tensor:
        """Add the average effect of the levels that a batch's sparse x leaves out, if any."""
        if unseen is None:
            return prediction
        return prediction + unseen.effects(self.scaling(self.linear.weight))

    def to_linear(self) -> nn.Linear:
        """Return a plain float64 `nn.Linear` in the data's units, which predicts as `forward` does.

        It lacks any absorbed effects and batch hooks, and a warning says so.
        """
        self._warn_of_what_exports_lack()
        return export.plain_layer(self.current_fit(), bias=self.linear.bias is not None)

    def to_onnx(self, file_path: Any = None, input_sample: Any = None, **kwargs: Any) -> Any:
        """Export to ONNX, by default with an input `x` and an output `y` of any number of rows."""
        self._warn_of_what_exports_lack()
        sample, arguments = export.onnx_arguments(self.current_fit(), input_sample, kwargs)
        with eval_mode(self), export.onnx_file(file_path, arguments) as file:
            if self.fitted_hooks.name:
                return WithoutHooks(self).eval().to_onnx(file, sample, **arguments)
            return super().to_onnx(file, sample, **arguments)

    def _warn_of_what_exports_lack(self) -> None:
        effects = effects_left_out(self.fitted_schema.absorbed)
        warn_of([*effects, *self.fitted_hooks.notes_on_terms()], stacklevel=3)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a run's folder for the command line, at a path or a URL.

        A folder with other content is refused. With `overwrite`, an earlier run in it is replaced
        once this one is whole.
        """
        run_files.save_model(self, locate(folder).expanduser(), overwrite=overwrite)

    def current_fit(self) -> Fit:
        """Return a copy of the weight and the bias in the data's units, on the CPU."""
        _ = self.fitted_schema  # This raises an error if the model has no weights.
        return self.scaling.fit_of(self.linear)

    def absorbed_effects(self) -> Effects | None:
        """Return the fixed effects of the columns in `--data.absorb`, or None if there are none.

        Scoring and `predict` add them. `forward` cannot, because it sees only the terms.
        """
        if self._is_fitting:
            return self.run.effects()
        if self.fitted_schema.absorbed and self.record.effects is None:
            raise InputError(
                "The absorbed effects are not in a state dict. Load the model from its checkpoint."
            )
        return self.record.effects

    @property
    def results(self) -> Results | None:
        """The results of the last fit, if `AnalyticSolution` was among its callbacks."""
        return self.record.results

    @property
    def uncertainty(self) -> Uncertainty | None:
        """What prediction intervals are computed from, if the fit had standard errors."""
        return self.record.uncertainty

    @property
    def epochs(self) -> int:
        """The number of epochs that the current weights have been trained for."""
        return self.record.epochs

    @property
    def scores(self) -> dict[str, Tensor]:
        """The metrics of the last validation or test, by name, with a value for each target."""
        return self.evaluation.scores

    @property
    def options(self) -> Options:
        """The hyperparameters, as a typed and checked record."""
        return Options.of(self.hparams)

    @property
    def fitted_schema(self) -> Schema:
        """The model's `schema`. Asking for it before the model has weights raises an error."""
        if self.schema is None:
            raise InputError("The model has no weights yet: fit it, or load a checkpoint.")
        return self.schema

    @property
    def fitted_hooks(self) -> FittedHooks:
        """What is known about the user's batch hooks in the last fit, if it had any."""
        return FittedHooks.of(self.trained_on)

    def input_schema(self) -> Schema:
        """Return the schema by which rows are read: `schema`, unless batch hooks change them."""
        return self.fitted_hooks.input_schema() or self.fitted_schema

    def forget_fills(self) -> None:
        """Leave missing values missing from now on, even if the fit filled them in."""
        self.schema = without_fills(self.fitted_schema)
        self.trained_on = self.fitted_hooks.without_fills(self.trained_on)

    # ---- The other hooks of a fit, which `Run` handles

    @property
    def run(self) -> Run:
        """The fit that is under way."""
        if self._run is None:
            raise InputError("This value is available only while a Trainer is fitting the model.")
        return self._run

    @property
    def _is_fitting(self) -> bool:
        """Whether a Trainer is fitting the model at this moment."""
        return self._run is not None and self._run.is_live()

    def on_fit_start(self) -> None:
        self.run.start(self.options)

    def on_train_start(self) -> None:
        self.run.stop_if_converged()

    def on_train_epoch_start(self) -> None:
        self.run.start_epoch()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.run.start_step(batch)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self.run.adjust_gradient(optimizer)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.run.end_step(outputs)

    def on_train_epoch_end(self) -> None:
        self.run.end_epoch()

    def on_fit_end(self) -> None:
        self.run.end()
        self._spawn_result.send(self.trainer, self.record)

    def teardown(self, stage: str) -> None:
        self._run = None

    def _robust_loss(self, residual: Tensor) -> Tensor:
        """Return Huber's loss or the pinball loss, whose corner is smoothed only during a fit."""
        if self._is_fitting:
            return self.run.problem.loss.value(residual, self.run.descent.loss_scale)
        scale = self.record.loss_scale
        if scale is None:
            scale = torch.ones(())
        return self.options.objective.make_loss().exact(residual, scale.to(residual.device))

    # ---- The hooks of validation, testing and prediction

    def on_validation_epoch_start(self) -> None:
        self.evaluation.start_scoring(self)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        batch = as_batch(batch)
        self.evaluation.score(self.add_unseen(self(batch.x), batch.unseen), batch)

    def on_validation_epoch_end(self) -> None:
        self.evaluation.end_scoring(self, split="val")

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step

    def on_test_epoch_end(self) -> None:
        self.evaluation.end_scoring(self, split="test")

    def on_predict_start(self) -> None:
        self.evaluation.start_predicting(self, predict.make_support_check(self))

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        self.evaluation.check_query(self, batch)
        query = predict.as_query(batch)
        return predict.predict_query(self, query, check=self.evaluation.support_check)

    def on_predict_end(self) -> None:
        self.evaluation.end_predicting(self)

    # ---- The hooks of saving and loading

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saving.add_to_checkpoint(self, checkpoint, is_fitting=self._is_fitting)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saving.restore_from_checkpoint(self, checkpoint, is_fitting=self._is_fitting)

    def get_extra_state(self) -> Tensor:
        return pack_extra_state(self.schema, self.trained_on)

    def set_extra_state(self, state: Tensor) -> None:
        self.schema, self.trained_on = unpack_extra_state(state)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """Load weights as torch does, after giving the layer their shape."""
        saving.prepare_for_state_dict(self, state_dict, is_fitting=self._is_fitting)
        # After `ddp_spawn`, Lightning returns the weights this way, and we fetch their record.
        self.record = self._spawn_result.receive() or self.record
        return super().load_state_dict(state_dict, strict, assign)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path | IO[bytes], map_location: Any = "cpu", **kwargs: Any
    ) -> Self:
        """Load a model from a checkpoint or a run's folder, without running any code from it."""
        source = checked_source(checkpoint_path)
        kwargs["weights_only"] = True
        model = super().load_from_checkpoint(source, map_location, **kwargs)
        model.record.results = model.results or earlier_results(model, checkpoint_path)
        return model

    def __getstate__(self) -> dict[str, Any]:
        # A copy or a pickle leaves out the run, which holds all the training rows.
        return {**super().__getstate__(), "_run": None}


def _check_float64(layer: nn.Linear) -> None:
    """Refuse a model after `model.float()`, which can leave whitened weights no correct digit."""
    if layer.weight.dtype != torch.float64:
        raise InputError(
            f"The model works in float64, but has been converted to {layer.weight.dtype}. Fit or "
            "load it again, and convert its plain layer instead: `model.to_linear().float()`."
        )
