"""The callback that gives a run of the command line its folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.profilers import PassThroughProfiler

from lit_linreg.callbacks.folder_logger import FolderLogger
from lit_linreg.callbacks.report import Report
from lit_linreg.callbacks.save_model import SaveModel
from lit_linreg.data.ranks import ranks_of
from lit_linreg.engine.files import NO_ROOM, is_file, shell_word, write_text
from lit_linreg.engine.linalg.ranks import raise_on_all_ranks
from lit_linreg.engine.locations import Location
from lit_linreg.engine.report import folder
from lit_linreg.engine.report.swap import roll_back
from lit_linreg.errors import InputError


class RunFolder(Callback):
    """Creates and locks the run's folder, and directs everything that the fit writes into it.

    Rank 0 creates the folder only after the data has been read, so that bad input leaves nothing
    behind. List this callback before those that write files.

    Args:
        path: The run's folder or, if `numbered`, the folder in which to create it.
        numbered: Whether to create the next `version_N` inside `path`.
        resumed: The checkpoint that the fit resumes from, if any.
        config: The text of config.yaml.
        overwrite: Whether to replace a run that is in the folder, once this one has succeeded.
        inputs: The files of the data, which `overwrite` must not delete.
        adds_logger: Whether to give the Trainer a `FolderLogger`, once the folder exists.
    """

    def __init__(
        self,
        path: Location,
        numbered: bool,
        resumed: Location | None,
        config: str,
        overwrite: bool = False,
        inputs: Sequence[Location] = (),
        adds_logger: bool = False,
    ) -> None:
        self.path = path
        self._numbered = numbered
        self._config = config
        self._overwrite = overwrite
        self._inputs = inputs
        self._adds_logger = adds_logger
        resumed_folder = None if resumed is None else resumed.resolve().parent
        replacement = path / folder.REPLACEMENT
        resumes_replacement = overwrite and resumed_folder == replacement.resolve()
        self._resumes_in_place = resumes_replacement or resumed_folder == path.resolve()
        # The fit writes here. While it is overwriting another run, this is a subfolder of `path`.
        self._written = replacement if resumes_replacement else path
        self._lock: folder.FolderLock | None = None
        self._checkpoints_without_dirpath: list[ModelCheckpoint] = []

    def check(self) -> None:
        """Refuse a folder that holds another run or other files. A resumed run may keep its own.

        A `numbered` folder is always new, so it needs no check.
        """
        if not self._numbered and not self._resumes_in_place:
            folder.check_unused(self.path, flag="--run_dir", overwrite=self._overwrite)
        if not self._overwrite:
            return
        if stopped := self.stopped_replacement():
            raise InputError(f"--ckpt_path names the earlier of two runs. {stopped}")
        for file in self._inputs:
            if folder.is_replaced(file, self.path):
                raise InputError(f"--overwrite would delete the data, {file}. Copy it elsewhere.")

    def stopped_replacement(self) -> str:
        """Return advice if this fit resumes a run that another had begun to overwrite, or else "".

        The user may well have meant to resume that other run.
        """
        replacement = self.path / folder.REPLACEMENT
        resumes_earlier = self._resumes_in_place and self._written == self.path
        if not resumes_earlier or not is_file(replacement / folder.CHECKPOINT):
            return ""
        return (
            f"A later run was stopped while it was overwriting {self.path}. Resume it with "
            f"--ckpt_path {shell_word(replacement)} and --overwrite, or delete that subfolder."
        )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._checkpoints_without_dirpath = [
            callback
            for callback in trainer.checkpoint_callbacks
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None
        ]
        # A resumed ModelCheckpoint looks for its best files before the fit starts.
        self._direct_checkpoints()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with raise_on_all_ranks(ranks_of(trainer)):
            if trainer.is_global_zero:
                self._create_and_lock()
        self.path = trainer.strategy.broadcast(self.path)
        self._written = trainer.strategy.broadcast(self._written)
        self._direct_checkpoints()
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Report | SaveModel) and callback.folder is None:
                callback.folder = self._written
            if isinstance(callback, SaveModel):
                callback.lock = self._lock
        if self._adds_logger:
            trainer.logger = FolderLogger(self._written)
        # A profiler reports after `teardown`, when the run is in its final place.
        direct_profiler(trainer, self.path)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._lock is None:  # Only rank 0 holds the lock, and writes.
            return
        self._lock.check()
        # A resumed run keeps its old config.yaml for as long as it keeps its old results.
        if self._resumes_in_place:
            write_text(self._written / folder.CONFIG, self._config)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Lightning calls this hook only after a fit that has succeeded. The other ranks wait here
        # for rank 0, or their next command could read the run that this one is about to replace.
        with raise_on_all_ranks(ranks_of(trainer)):
            if self._lock is not None:
                self._lock.check()
                self._finish(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._unlock()
        if not isinstance(exception, OSError) or exception.errno not in NO_ROOM:
            return
        # The message about a full disk should name the run's folder. TensorBoard's error names no
        # path, and ours may name a temporary file.
        if exception.filename is None or ".partial" in str(exception.filename):
            exception.filename = str(self.path)

    def _create_and_lock(self) -> None:
        try:
            self.check()
            if self._numbered:
                self.path = folder.next_version(self.path)
                self._numbered = False
            self._lock = folder.FolderLock(self.path)
            if self._resumes_in_place:
                roll_back(self.path)
            else:
                self._written = folder.start_run(
                    self.path, config=self._config, flag="--run_dir", overwrite=self._overwrite
                )
        except OSError as error:
            if error.errno in NO_ROOM or not isinstance(self.path, Path):
                raise
            raise InputError(f"Cannot write the run to {self.path} (--run_dir): {error}") from None

    def _finish(self, trainer: Trainer) -> None:
        if isinstance(trainer.logger, FolderLogger):
            trainer.logger.finalize("success")  # The log must be whole before the run is finished.
            trainer.logger.folder = self.path
        folder.finish_run(self.path, self._written)
        self._unlock()

    def _direct_checkpoints(self) -> None:
        for callback in self._checkpoints_without_dirpath:
            callback.dirpath = str((self._written / folder.CHECKPOINTS).resolve())

    def _unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None


def direct_profiler(trainer: Trainer, run_folder: Location) -> None:
    """Make the Trainer's profiler, if it has one, write its report into the run's folder.

    A profiler with no file of its own would report to Python's logging, which the command line
    silences.
    """
    profiler = trainer.profiler  # type: ignore[attr-defined]
    if not isinstance(profiler, PassThroughProfiler):
        profiler.filename = profiler.filename or "profile"
        if profiler.dirpath in (None, trainer.default_root_dir):
            profiler.dirpath = str(run_folder)
