"""What is known about a model's weights, besides their values.

Making whole the files of Lightning's `ModelCheckpoint`, which saves before the fit has ended.
"""

from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor

from lit_linreg.engine.results import Results
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.stats.diagnostics.extrapolation import Support
from lit_linreg.engine.stats.inference.covariance import Uncertainty
from lit_linreg.engine.terms.fixed_effects import Effects
from lit_linreg.errors import Note
from lit_linreg.training.checkpoint import KEY, read_checkpoint, write_checkpoint
from lit_linreg.training.setup import FitState


@dataclass
class Record:
    """It is our entry in a checkpoint, less the results."""

    epochs: int = 0
    lr: float | None = None  # in the last of them
    halvings: int = 0  # of the automatic rate, for epochs that did harm
    unconverged: bool = False
    progress: dict[str, Tensor] = field(default_factory=dict)  # a robust loss's scale and its pace
    support: Support | None = None  # where the training rows lie
    effects: Effects | None = None  # of absorbed columns
    options: dict[str, Any] = field(default_factory=dict)  # the run's, by flag
    uncertainty: Uncertainty | None = None  # these three come from AnalyticSolution
    smearing: list[float] | None = None  # Duan's factor of each target that is a logarithm
    results: Results | None = None

    def for_next_fit(self, state: FitState, goes_on: bool) -> "Record":
        """`goes_on` is whether the fit takes up the same weights on the same rows."""
        if (absorption := state.data.absorption) is None:
            support = Support.of(state.problem)
        else:
            support = Support.beside_effects(state.problem, absorption)
        return Record(
            epochs=self.epochs if goes_on else 0,
            unconverged=state.options.solver == "sgd",
            support=support,
        )

    def conclude(self, results: Results, uncertainty: Uncertainty | None) -> None:
        self.results = results
        self.uncertainty = uncertainty
        smearing = (results.sgd or results.analytic).smearing
        self.smearing = None if smearing is None else smearing.tolist()

    def cautions(self) -> list[Note]:
        """What whoever uses the weights should know."""
        if not self.unconverged:
            return []
        message = "These weights are from a run of SGD that was stopped or has not converged."
        return [Note("not_converged", message)]

    def to_entry(self) -> dict[str, Any]:
        return {
            "epochs": self.epochs,
            "lr": self.lr,
            "halvings": self.halvings,
            "unconverged": self.unconverged,
            "progress": self.progress,
            "support": None if self.support is None else asdict(self.support),
            "options": self.options,
            "uncertainty": None if self.uncertainty is None else asdict(self.uncertainty),
            "effects": None if self.effects is None else self.effects.to_entry(),
            "smearing": self.smearing,
        }

    @classmethod
    def from_entry(cls, entry: dict[str, Any]) -> "Record":
        record = cls(
            epochs=entry["epochs"],
            lr=entry.get("lr"),
            halvings=entry["halvings"],
            unconverged=entry.get("unconverged", False),
            progress=entry.get("progress", {}),
            options=entry.get("options", {}),
            smearing=entry.get("smearing"),
        )
        if (effects := entry.get("effects")) is not None:
            record.effects = Effects.from_entry(effects)
        if (support := entry.get("support")) is not None:
            record.support = Support.from_entry(support)
        if (uncertainty := entry["uncertainty"]) is not None:
            record.uncertainty = Uncertainty(**{**uncertainty, "fit": Fit(**uncertainty["fit"])})
        return record


def complete_checkpoints(trainer: Trainer, record: Record, trained: bool) -> None:
    """`trained` is false for the analytic solver. Every rank must call this."""
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        return
    for callback in trainer.checkpoint_callbacks:
        if not isinstance(callback, ModelCheckpoint):
            continue
        if not trained:
            _save_once(trainer, callback)
        elif trainer.is_global_zero and record.uncertainty is not None:
            _add_uncertainty(callback, record)


def _save_once(trainer: Trainer, callback: ModelCheckpoint) -> None:
    """With no epochs, the callback has never been asked to save."""
    if callback.save_top_k != 0:
        names = (callback.format_checkpoint_name({}, ver=number or None) for number in count())
        unused = next(name for name in names if not callback.file_exists(name, trainer))
        callback.best_model_path = unused
        trainer.save_checkpoint(unused, weights_only=callback.save_weights_only)
    if callback.save_last:
        last = callback.format_checkpoint_name({}, filename=callback.CHECKPOINT_NAME_LAST)
        callback.last_model_path = last
        trainer.save_checkpoint(last, weights_only=callback.save_weights_only)


def _add_uncertainty(callback: ModelCheckpoint, record: Record) -> None:
    """It is that of the analytic solution, and so holds for the checkpoint of any epoch."""
    names = {*callback.best_k_models, callback.best_model_path, callback.last_model_path}
    for path in {Path(name).resolve() for name in names}:
        if path.is_file():
            checkpoint = read_checkpoint(path)
            checkpoint[KEY]["uncertainty"] = record.to_entry()["uncertainty"]
            write_checkpoint(checkpoint, path)
