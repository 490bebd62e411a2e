"""The run's folder. It is claimed only once the input has proved good, and only by rank 0."""

import re
from itertools import count
from pathlib import Path

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lit_linreg.callbacks.reporting import Report
from lit_linreg.callbacks.saving import SaveModel
from lit_linreg.data.ranks import raise_on_all_ranks, ranks_of
from lit_linreg.errors import InputError
from lit_linreg.report.files import write_text

FINAL_FILES = ("results.json", "model.json", "coefficients.csv")


class RunFolder(Callback):
    def __init__(
        self,
        wanted: str | None,
        data: str,
        resumed: str | None,
        config: str,
        tensorboard: bool,
        writers: tuple[Report, SaveModel],
    ) -> None:
        """`data` is the data's path or class, and `config` the text of config.yaml."""
        self.path = Path(wanted or "runs").expanduser()
        name = re.sub(r"[^\w.-]+", "_", Path(data).name.split(".")[0]).strip("_")
        self._series = None if wanted else self.path / (name or "table")
        self._resumed, self._config = resumed, config
        self._tensorboard, self._writers = tensorboard, writers

    def check(self) -> None:
        """Refuse a used folder, unless the checkpoint being resumed is its own."""
        if self._series is not None or not self.path.exists():
            return
        own = (
            self._resumed is not None
            and Path(self._resumed).resolve().parent == self.path.resolve()
        )
        if not own and (not self.path.is_dir() or any(self.path.iterdir())):
            raise InputError(
                f"--run_dir {self.path} is already used. Choose another, or resume that run with "
                f"--ckpt_path {self.path / 'model.ckpt'}."
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with raise_on_all_ranks(ranks_of(trainer)):
            if trainer.is_global_zero:
                try:
                    self._claim()
                except OSError as error:
                    raise InputError(
                        f"Cannot write the run to {self.path} (--run_dir): {error}"
                    ) from None
        report, saver = self._writers
        report.folder, saver.path = self.path, self.path / "model.ckpt"
        if self._tensorboard:
            trainer.loggers = [TensorBoardLogger(self.path, "", "", default_hp_metric=False)]

    def _claim(self) -> None:
        self.check()
        if self._series is not None:
            taken = [
                int(m[1])
                for p in self._series.glob("*")
                if (m := re.fullmatch(r"version_(\d+)", p.name))
            ]
            for version in count(max(taken, default=-1) + 1):
                self.path = self._series / f"version_{version}"
                try:
                    self.path.mkdir(parents=True)
                    break
                except FileExistsError:  # another run was quicker
                    if not self.path.is_dir():
                        raise
        for name in FINAL_FILES:  # a resumed run outdates them
            (self.path / name).unlink(missing_ok=True)
        write_text(self.path / "config.yaml", self._config)
