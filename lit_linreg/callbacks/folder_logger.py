"""The TensorBoard logger of the command line, which writes into the run's folder."""

import shutil
import tempfile
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from lit_linreg.engine.files import copy_file, files_under
from lit_linreg.engine.locations import Location
from lit_linreg.engine.report.tensorboard import DESCRIPTIONS, described_scalar

# An object cannot be appended to, so each upload sends the whole log.
SECONDS_BETWEEN_UPLOADS = 30


class FolderLogger(TensorBoardLogger):
    """The default logger, which writes TensorBoard's event file directly into `folder`.

    It gives the curves of the gap a description, which TensorBoard shows beside them.

    If `folder` is a URL, the log is kept in a local temporary folder and uploaded from the main
    thread. TensorBoard's own thread would write the object again for each event, and would report
    a failed write with a traceback.
    """

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._next_upload = 0.0
        # This holds the size and the time of modification of each file, as it was last uploaded.
        self._uploaded: dict[str, tuple[int, int]] = {}
        if isinstance(folder, Path):
            local = folder
        else:
            local = Path(tempfile.mkdtemp(prefix="lit-linreg-"))
            weakref.finalize(self, shutil.rmtree, local, ignore_errors=True)
        # A signal can interrupt the call that wakes TensorBoard's writer thread. The process then
        # cannot exit until that thread's next flush, which by default is up to two minutes away.
        super().__init__(save_dir=local, name="", version="", default_hp_metric=False, flush_secs=1)

    @property
    def log_dir(self) -> str:
        """The local folder as it was named. Lightning would expand a `$NAME` in it."""
        return self.save_dir

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        described = {tag: value for tag, value in metrics.items() if tag in DESCRIPTIONS}
        super().log_metrics({tag: metrics[tag] for tag in metrics if tag not in described}, step)
        for tag, value in described.items():
            scalar = described_scalar(tag, float(value))
            self.experiment.file_writer.add_summary(scalar, step)
        if not isinstance(self.folder, Path) and time.monotonic() >= self._next_upload:
            self.experiment.flush()
            self._upload()

    @rank_zero_only
    def finalize(self, status: str) -> None:
        super().finalize(status)
        if status == "success":
            self._upload()
        else:
            with suppress(OSError):  # The error that ended the run is the one to report.
                self._upload()

    def _upload(self) -> None:
        """Copy the files that have changed to `folder`, if that is a URL."""
        if isinstance(self.folder, Path):
            return
        local = Path(self.log_dir)
        for name in files_under(local):
            status = (local / name).stat()
            state = (status.st_size, status.st_mtime_ns)
            if self._uploaded.get(name) != state:
                copy_file(local / name, self.folder / name)
                self._uploaded[name] = state
        self._next_upload = time.monotonic() + SECONDS_BETWEEN_UPLOADS
