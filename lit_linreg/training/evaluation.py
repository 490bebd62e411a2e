"""The model's state while a Trainer scores it or predicts with it.

Logging by epoch, in float64.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn

from lit_linreg.data.base import RowData
from lit_linreg.engine.linalg.rows import Batch, zeros
from lit_linreg.engine.report.tensorboard import HEADLINES
from lit_linreg.engine.solvers.objective import Loss, Objective
from lit_linreg.engine.stats.diagnostics.extrapolation import Support, SupportCheck
from lit_linreg.engine.stats.metrics import RegressionMetrics, RobustMetrics
from lit_linreg.engine.terms.fixed_effects import effects_left_out
from lit_linreg.engine.terms.formula import in_own_units
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import Note, warn_of
from lit_linreg.training import lightning_internals


def log_epoch(
    module: LightningModule, monitored: dict[str, float], others: dict[str, float] | None = None
) -> None:
    """Callbacks such as EarlyStopping can watch the `monitored` values."""
    log_exactly(module, monitored, logger=False)
    values = {**monitored, **(others or {})}
    headlines = {HEADLINES[name]: value for name, value in values.items() if name in HEADLINES}
    for logger in module.loggers:
        shown = values | headlines if isinstance(logger, TensorBoardLogger) else values
        logger.log_metrics(shown, step=module.current_epoch)


def log_exactly(
    module: LightningModule, values: dict[str, float], logger: bool | None = None
) -> None:
    """A Python float would round to float32. The ranks agree, so "max" changes nothing."""
    for name, value in values.items():
        exact = torch.tensor(value, dtype=torch.float64, device=module.device)
        module.log(name, exact, logger=logger, sync_dist=True, reduce_fx="max", batch_size=1)


class Evaluation:
    """Not a module, so that its sums are neither saved nor sent between the ranks."""

    def __init__(self) -> None:
        self.scores: dict[str, Tensor] = {}  # for each target, from the last validation or test
        self.original_scores: dict[str, Tensor] = {}  # likewise for the y of each log(y), else NaN
        self.notes: list[Note] = []  # on the rows last scored or predicted
        self._metrics: RegressionMetrics | None = None
        self._in_own_units: _OwnUnits | None = None
        self._check: SupportCheck | None = None
        self._absorbed: tuple[str, ...] = ()

    def start_scoring(
        self,
        schema: Schema,
        device: torch.device,
        smearing: list[float] | None = None,
        objective: Objective | None = None,
        scale: Tensor | None = None,
    ) -> None:
        """`scale` is Huber's."""
        self._absorbed = schema.absorbed
        self._metrics = RegressionMetrics(len(schema.targets))
        if objective is not None and objective.loss == "quantile":
            loss = Loss(objective.loss, objective.quantile)
            self._metrics = RobustMetrics(loss, zeros(len(schema.targets)))
        elif objective is not None and objective.loss == "huber" and scale is not None:
            self._metrics = RobustMetrics(Loss(objective.loss), scale)
        self._metrics.to(device)
        self._in_own_units = None if smearing is None else _OwnUnits(schema, smearing, device)

    def score(self, prediction: Tensor, batch: Batch) -> None:
        assert self._metrics is not None
        if batch.offset is not None:  # absorbed effects
            prediction, batch = prediction + batch.offset, batch._replace(y=batch.y + batch.offset)
        self._metrics.update(prediction, batch.y, batch.weight)
        if self._in_own_units is not None:
            self._in_own_units.add(prediction, batch)

    def end_scoring(self, module: LightningModule, split: str) -> None:
        assert self._metrics is not None
        self.scores = _computed(self._metrics)
        own_units = self._in_own_units
        self.original_scores = {} if own_units is None else _computed(own_units.metrics)
        self._metrics = self._in_own_units = None
        means = {f"{split}/{name}": float(value.mean()) for name, value in self.scores.items()}
        own_loss = next(name for name in ("pinball", "huber", "mse") if name in self.scores)
        loss = {"val/loss": means[f"val/{own_loss}"]} if split == "val" else {}
        if module.trainer.state.fn != "fit":
            log_exactly(module, loss | means)
            self._warn(module.trainer, [])
        elif not module.trainer.sanity_checking:
            log_epoch(module, loss)

    def start_predicting(
        self, schema: Schema, support: Support | None, device: torch.device
    ) -> None:
        self._absorbed = schema.absorbed
        self._check = None if support is None else SupportCheck(support, schema, device)

    def check_rows(self, x: Tensor, levels: Tensor | None) -> None:
        if self._check is not None:
            self._check.add(x.reshape(-1, x.shape[-1]), levels)

    def end_predicting(self, trainer: Trainer) -> None:
        notes = [] if self._check is None else self._check.notes()
        self._check = None
        self._warn(trainer, notes)

    def _warn(self, trainer: Trainer, notes: list[Note]) -> None:
        source = lightning_internals.evaluation_source(trainer)
        own = source.notes if isinstance(source, RowData) else effects_left_out(self._absorbed)
        self.notes = [*own, *notes]
        if trainer.is_global_zero:
            warn_of(self.notes)


class _OwnUnits:
    """The scores of y, for each target that is log(y)."""

    def __init__(self, schema: Schema, smearing: list[float], device: torch.device) -> None:
        self.metrics = RegressionMetrics(len(schema.targets)).to(device)
        self._originals = schema.originals
        self._smearing = torch.tensor(smearing, dtype=torch.float64, device=device)

    def add(self, prediction: Tensor, batch: Batch) -> None:
        predicted = in_own_units(self._originals, prediction, self._smearing)
        self.metrics.update(predicted, in_own_units(self._originals, batch.y), batch.weight)


def _computed(metrics: RegressionMetrics) -> dict[str, Tensor]:
    with warnings.catch_warnings(action="ignore"):  # a rank may have had no rows
        return {name: value.cpu().reshape(-1) for name, value in metrics.compute().items()}


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """In eval mode, and afterwards with each part in the mode that it had."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training
