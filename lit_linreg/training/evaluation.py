"""What the model adds up while a Trainer validates, tests or predicts with it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from lightning import Trainer
from torch import Tensor

from lit_linreg.data.base import RowData
from lit_linreg.data.ranks import ranks_of
from lit_linreg.engine.linalg.rows import Batch
from lit_linreg.engine.stats.diagnostics.extrapolation import SupportCheck
from lit_linreg.engine.stats.scorer import OriginalUnits, Scorer
from lit_linreg.engine.terms.fixed_effects import effects_left_out
from lit_linreg.errors import InputError, Note, warn_of
from lit_linreg.training import lightning_internals
from lit_linreg.training.epoch_log import log_epoch, log_float64
from lit_linreg.training.hooked_model import lost_field_notes

if TYPE_CHECKING:
    from lit_linreg.model import LinearRegression


class Evaluation:
    """The scores and notes of the model's last validation, test or prediction.

    This is deliberately not an `nn.Module`, so that its running sums are neither saved with the
    model nor copied between ranks by DDP.

    Attributes:
        scores: Each metric by name, with a value for each target, or one for the `accuracy`.
        original_scores: The same for y itself where a target is log(y), and NaN for other targets.
            It is empty if no target is a logarithm.
        notes: The warnings about the rows that were last scored or predicted.
        support_check: During `trainer.predict`, it counts the rows unlike any in training.
    """

    def __init__(self) -> None:
        self.scores: dict[str, Tensor] = {}
        self.original_scores: dict[str, Tensor] = {}
        self.notes: list[Note] = []
        self.support_check: SupportCheck | None = None
        self._hook_notes: list[Note] = []
        self._awaits_first_query = False
        self._scorer: Scorer | None = None
        self._original_scorer: Scorer | None = None

    def start_scoring(self, model: LinearRegression) -> None:
        """Start the sums for one pass over validation or test rows."""
        schema = model.fitted_schema
        trainer = model.trainer
        if trainer.state.fn != "fit":
            _check_one_loader(trainer)
            self._hook_notes = model.fitted_hooks.check_evaluation(trainer, schema)
        targets = len(schema.targets)
        ranks = ranks_of(trainer)
        loss = model.options.objective.make_loss()
        scale = model.record.loss_scale if loss.has_scale else None
        self._scorer = Scorer(
            targets, ranks, loss=loss, scale=scale, has_classes=schema.classes is not None
        )
        self._original_scorer = None
        if model.record.smearing is not None:
            smearing = torch.tensor(model.record.smearing, dtype=torch.float64)
            units = OriginalUnits(schema, smearing)
            self._original_scorer = Scorer(targets, ranks, original_units=units)

    def score(self, prediction: Tensor, batch: Batch) -> None:
        """Add one batch and its predictions to the sums."""
        assert self._scorer is not None
        self._scorer.add(prediction, batch)
        if self._original_scorer is not None:
            self._original_scorer.add(prediction, batch)

    def end_scoring(self, model: LinearRegression, split: str) -> None:
        """Compute the scores over all ranks, and log their means over the targets.

        `split` is "val" or "test". During a fit only `val/loss` is logged, which is the mean of the
        loss that `--model.loss` names. Outside a fit, this also warns of any doubtful rows.
        """
        assert self._scorer is not None
        self.scores = self._scorer.compute()
        self.original_scores = {}
        if self._original_scorer is not None:
            self.original_scores = self._original_scorer.compute()
        self._scorer = None
        self._original_scorer = None

        means = {f"{split}/{name}": float(value.mean()) for name, value in self.scores.items()}
        monitored = {}
        if split == "val":
            candidates = (*model.options.objective.make_loss().metric_names, "mse")
            loss_name = next(name for name in candidates if name in self.scores)
            monitored["val/loss"] = means[f"val/{loss_name}"]
        if model.trainer.state.fn != "fit":
            log_float64(model, monitored | means)
            self._warn(model, further_notes=[])
        elif not model.trainer.sanity_checking:
            log_epoch(model, monitored)

    def start_predicting(self, model: LinearRegression, support_check: SupportCheck | None) -> None:
        """Check that the rows to predict suit the model, and start counting the doubtful ones."""
        self._hook_notes = model.fitted_hooks.check_evaluation(model.trainer, model.fitted_schema)
        self.support_check = support_check
        self._awaits_first_query = True

    def check_query(self, model: LinearRegression, batch: Any) -> None:
        """Note what a hook has left out of the first batch that a Trainer predicts."""
        if self._awaits_first_query:
            self._hook_notes += lost_field_notes(batch, model.trainer, model.fitted_schema)
            self._awaits_first_query = False

    def end_predicting(self, model: LinearRegression) -> None:
        """Warn of whatever was doubtful about the rows that were predicted."""
        notes = [] if self.support_check is None else self.support_check.notes()
        self.support_check = None
        self._awaits_first_query = False
        self._warn(model, further_notes=notes)

    def _warn(self, model: LinearRegression, further_notes: list[Note]) -> None:
        source = lightning_internals.evaluation_source(model.trainer)
        if isinstance(source, RowData):
            self.notes = [*source.notes, *further_notes]
        else:
            # A user's loader has no columns from which to look up absorbed effects.
            self.notes = [*effects_left_out(model.fitted_schema.absorbed), *further_notes]
        self.notes += self._hook_notes
        if model.trainer.is_global_zero:
            warn_of(self.notes)


def _check_one_loader(trainer: Trainer) -> None:
    """Refuse several loaders, because the model keeps one set of `scores`."""
    batches = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
    if len(batches) > 1:
        call = "trainer.test" if trainer.testing else "trainer.validate"
        raise InputError(
            f"The model scores one loader at a time, not {len(batches)}. Call `{call}` on each."
        )
