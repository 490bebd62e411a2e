"""The callback that keeps model.ckpt current, so that a stopped run can be resumed."""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lit_linreg.callbacks.analytic import our_model
from lit_linreg.engine.config import Flags
from lit_linreg.engine.files import is_file, read_bytes, remove_file, replacing
from lit_linreg.engine.locations import Location
from lit_linreg.engine.report.folder import CHECKPOINT, RESULTS, FolderLock
from lit_linreg.errors import DivergedError

# After a save we wait this many times as long as it took, so saving costs under a tenth of the run.
PAUSE = 10


class SaveModel(Checkpoint):
    """Saves the model at the start of a new fit, at the ends of epochs, and when the fit is over.

    An epoch is skipped if the last save was too recent, or the weights are worse than at the start.
    Nothing is saved on an exception: one rank cannot do that alone, and the middle of an epoch
    cannot be resumed exactly. If SGD diverges, a checkpoint of untrained weights is deleted, and a
    finished run that was resumed gets its earlier checkpoint back.

    Args:
        options: The flags that later commands take from the checkpoint.
    """

    def __init__(self, options: Flags) -> None:
        self.folder: Location | None = None
        # `RunFolder` assigns this on rank 0, which is the rank that writes.
        self.lock: FolderLock | None = None
        self._options = options
        # This is the time of the next save. It is 0 until a trained epoch has been saved.
        self._due = 0.0
        # When a finished run is resumed, we keep its checkpoint, to put back if SGD diverges.
        self._earlier: bytes | None = None

    @property
    def path(self) -> Location:
        """The checkpoint's file, in the `folder` that `RunFolder` assigns."""
        return (self.folder or Path()) / CHECKPOINT

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        our_model(pl_module).record.options = self._options
        if trainer.is_global_zero and is_file(self.path) and is_file(self.path.with_name(RESULTS)):
            self._earlier = read_bytes(self.path)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if our_model(pl_module).epochs == 0:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        due = trainer.strategy.broadcast(time.monotonic() >= self._due)
        if due and our_model(pl_module).run.descent.improved:
            start = time.monotonic()
            self._save(trainer)
            self._due = start + (1 + PAUSE) * (time.monotonic() - start)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if not isinstance(exception, DivergedError) or not trainer.is_global_zero:
            return
        if self._earlier is not None:
            with suppress(OSError), replacing(self.path) as partial:
                partial.write_bytes(self._earlier)
        elif self._due == 0 and trainer.ckpt_path is None:
            # The file has only the untrained starting weights, which nobody should use.
            with suppress(OSError):
                remove_file(self.path)

    def _save(self, trainer: Trainer) -> None:
        if self.lock is not None:
            self.lock.check()
        trainer.save_checkpoint(str(self.path), weights_only=False)
