"""Keeping model.ckpt current, so that a run can be resumed from wherever it was stopped."""

import time
from contextlib import suppress
from pathlib import Path

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lit_linreg.callbacks.analytic import our_model
from lit_linreg.engine.config import Flags
from lit_linreg.engine.files import replacing
from lit_linreg.engine.report.folder import CHECKPOINT
from lit_linreg.errors import DivergedError

PAUSE = 10  # times as long as the last save took, so that saving is at most a tenth of the run


class SaveModel(Checkpoint):
    """Saves at the start, at the ends of epochs, and when the fit is over.

    Nothing is saved on an exception: one rank cannot do that alone, and the middle of an epoch
    cannot be resumed exactly.

    Args:
        options: The flags that later commands take from the checkpoint.
    """

    def __init__(self, options: Flags) -> None:
        self.folder: Path | None = None
        self._options = options
        self._due = 0.0  # when the next save is; 0 until a trained epoch has been saved
        self._earlier: bytes | None = None  # the checkpoint that the folder's results belong to

    @property
    def path(self) -> Path:
        return (self.folder or Path()) / CHECKPOINT

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        our_model(pl_module).record.options = self._options
        finished = self.path.is_file() and self.path.with_name("results.json").is_file()
        if finished and trainer.is_global_zero:
            self._earlier = self.path.read_bytes()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if our_model(pl_module).epochs == 0:
            trainer.save_checkpoint(self.path, weights_only=False)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        due = trainer.strategy.broadcast(time.monotonic() >= self._due)
        if due and our_model(pl_module).run.descent.improved:
            start = time.monotonic()
            trainer.save_checkpoint(self.path, weights_only=False)
            self._due = start + (1 + PAUSE) * (time.monotonic() - start)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if not isinstance(exception, DivergedError) or not trainer.is_global_zero:
            return
        if self._earlier is not None:
            with suppress(OSError), replacing(self.path) as partial:
                partial.write_bytes(self._earlier)
        elif self._due == 0 and trainer.ckpt_path is None:  # it has only the starting weights
            self.path.unlink(missing_ok=True)
