"""The run's folder. It is claimed only once the input has proved good, and only by rank 0."""

from contextlib import ExitStack
from pathlib import Path

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.profilers import PassThroughProfiler

from lit_linreg.callbacks.report import Report
from lit_linreg.callbacks.save_model import SaveModel
from lit_linreg.data.ranks import raise_on_all_ranks, ranks_of
from lit_linreg.engine.files import NO_ROOM, write_text
from lit_linreg.engine.report import folder
from lit_linreg.errors import InputError


class RunFolder(Callback):
    """It sends all that a fit writes to one folder, and so it must come before the writers.

    Args:
        path: The folder or, if `numbered`, the one in which to make the next `version_N`.
        resumed: The checkpoint that the fit starts from.
        config: The text of config.yaml.
    """

    def __init__(self, path: Path, numbered: bool, resumed: Path | None, config: str) -> None:
        self.path = path
        self._numbered = numbered
        self._config = config
        self._is_own = resumed is not None and resumed.resolve().parent == path.resolve()
        self._hold: ExitStack | None = None
        self._homeless: list[ModelCheckpoint] = []  # those that were given no `dirpath`

    def check(self) -> None:
        """Refuse a used folder, unless the checkpoint being resumed is its own."""
        if not self._numbered and not self._is_own:
            folder.check_unused(self.path, flag="--run_dir")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        saving = [
            each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)
        ]
        self._homeless = [each for each in saving if each.dirpath is None]
        self._house_checkpoints()  # already now, so that a resumed one finds its best files

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with raise_on_all_ranks(ranks_of(trainer)):
            if trainer.is_global_zero:
                self._claim()
        self.path = trainer.strategy.broadcast(self.path)
        self._house_checkpoints()
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Report | SaveModel) and callback.folder is None:
                callback.folder = self.path
        if isinstance(trainer.logger, DummyLogger):  # it has kept TensorBoard's place until now
            trainer.logger = TensorBoardLogger(self.path, "", "", default_hp_metric=False)
        house_profiler(trainer, self.path)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_own and trainer.is_global_zero:  # until now, it described the earlier results
            write_text(self.path / folder.CONFIG, self._config)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._let_go()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._let_go()
        if not isinstance(exception, OSError) or exception.errno not in NO_ROOM:
            return
        # TensorBoard's error has no path, and ours may have that of a temporary file.
        if exception.filename is None or ".partial" in str(exception.filename):
            exception.filename = str(self.path)

    def _claim(self) -> None:
        try:
            self.check()
            if self._numbered:
                self.path = folder.next_version(self.path)
                self._numbered = False
            self._hold = ExitStack()
            self._hold.enter_context(folder.held(self.path))
            if not self._is_own:
                self.check()  # again, now that no other run can come between
                folder.clear_leftovers(self.path)
                write_text(self.path / folder.CONFIG, self._config)
        except OSError as error:
            if error.errno in NO_ROOM:
                raise
            raise InputError(f"Cannot write the run to {self.path} (--run_dir): {error}") from None

    def _house_checkpoints(self) -> None:
        for callback in self._homeless:
            callback.dirpath = str((self.path / "checkpoints").resolve())

    def _let_go(self) -> None:
        if self._hold is not None:
            self._hold.close()


def house_profiler(trainer: Trainer, run: Path) -> None:
    """One that was given no file would report to a log, which the command line keeps quiet."""
    profiler = trainer.profiler  # type: ignore[attr-defined]
    if not isinstance(profiler, PassThroughProfiler):
        profiler.filename = profiler.filename or "profile"
        if profiler.dirpath in (None, trainer.default_root_dir):
            profiler.dirpath = run
