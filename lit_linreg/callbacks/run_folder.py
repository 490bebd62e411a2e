"""The callback that gives a run of the command line its folder."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.profilers import PassThroughProfiler

from lit_linreg.callbacks.report import Report
from lit_linreg.callbacks.save_model import SaveModel
from lit_linreg.data.ranks import ranks_of
from lit_linreg.engine.files import NO_ROOM, write_text
from lit_linreg.engine.linalg.ranks import raise_on_all_ranks
from lit_linreg.engine.report import folder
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
        make_logger: Makes the Trainer's logger from the folder, once that exists. With None, the
            Trainer keeps the logger that it has.
    """

    def __init__(
        self,
        path: Path,
        numbered: bool,
        resumed: Path | None,
        config: str,
        make_logger: Callable[[Path], Logger] | None = None,
    ) -> None:
        self.path = path
        self._numbered = numbered
        self._config = config
        self._make_logger = make_logger
        self._resumes_in_place = resumed is not None and resumed.resolve().parent == path.resolve()
        self._lock: ExitStack | None = None
        self._checkpoints_without_dirpath: list[ModelCheckpoint] = []

    def check(self) -> None:
        """Refuse a folder that holds another run or other files. A resumed run may keep its own.

        A `numbered` folder is always new, so it needs no check.
        """
        if not self._numbered and not self._resumes_in_place:
            folder.check_unused(self.path, flag="--run_dir")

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
        self._direct_checkpoints()
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Report | SaveModel) and callback.folder is None:
                callback.folder = self.path
        if self._make_logger is not None:
            trainer.logger = self._make_logger(self.path)
        direct_profiler(trainer, self.path)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A resumed run keeps its old config.yaml for as long as it keeps its old results.
        if self._resumes_in_place and trainer.is_global_zero:
            write_text(self.path / folder.CONFIG, self._config)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Lightning calls this hook only after a fit that has succeeded.
        if trainer.is_global_zero:
            folder.finish_run(self.path)
        self._unlock()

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
            self._lock = ExitStack()
            self._lock.enter_context(folder.locked(self.path))
            if not self._resumes_in_place:
                folder.start_run(self.path, config=self._config, flag="--run_dir")
        except OSError as error:
            if error.errno in NO_ROOM:
                raise
            raise InputError(f"Cannot write the run to {self.path} (--run_dir): {error}") from None

    def _direct_checkpoints(self) -> None:
        for callback in self._checkpoints_without_dirpath:
            callback.dirpath = str((self.path / "checkpoints").resolve())

    def _unlock(self) -> None:
        if self._lock is not None:
            self._lock.close()


def direct_profiler(trainer: Trainer, run_folder: Path) -> None:
    """Make the Trainer's profiler, if it has one, write its report into the run's folder.

    A profiler with no file of its own would report to Python's logging, which the command line
    silences.
    """
    profiler = trainer.profiler  # type: ignore[attr-defined]
    if not isinstance(profiler, PassThroughProfiler):
        profiler.filename = profiler.filename or "profile"
        if profiler.dirpath in (None, trainer.default_root_dir):
            profiler.dirpath = run_folder
