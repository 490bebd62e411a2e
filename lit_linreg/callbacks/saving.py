"""Keeping model.ckpt current, so that a run can be resumed from wherever it was stopped."""

import time
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lit_linreg.callbacks.analytic import regressor
from lit_linreg.errors import DivergedError
from lit_linreg.training.checkpoint import KEY

PAUSE = 10  # times as long as the last save took, so that saving is at most a tenth of the run


class SaveModel(Checkpoint):
    """Saves at the start, at the ends of epochs, and when the fit is over.

    Nothing is saved on an exception: one rank cannot do that alone, and the middle of an epoch
    cannot be resumed exactly.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        """`options` are the flags that later commands take from the checkpoint."""
        self.path = Path("model.ckpt")
        self._options, self._due, self._finished = options, 0.0, False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not regressor(pl_module).epochs:
            self._save(trainer)
            self._due = 0

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        due = trainer.strategy.broadcast(time.monotonic() >= self._due)
        if due and regressor(pl_module).descent.improved:
            self._save(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finished = True
        self._save(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        untrained = self._due == 0 and trainer.ckpt_path is None
        if isinstance(exception, DivergedError) and untrained and trainer.is_global_zero:
            self.path.unlink(missing_ok=True)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        results = regressor(pl_module).results
        short = not self._finished or (results is not None and results.converged is False)
        checkpoint.setdefault(KEY, {}).update(options=self._options, unconverged=short)

    def _save(self, trainer: Trainer) -> None:
        start = time.monotonic()
        trainer.save_checkpoint(self.path, weights_only=False)
        self._due = start + (1 + PAUSE) * (time.monotonic() - start)
