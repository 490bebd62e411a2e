"""What TensorBoard shows of a fit: the final metrics, the hyperparameters, images and text.

This module builds the values and the protocol buffers, and the callbacks write them to the log.
"""

from __future__ import annotations

import fnmatch
import io
import math
import tempfile
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader  # type: ignore[import-untyped]
from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_SCALAR, Summary, SummaryMetadata  # type: ignore[import-untyped]
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]
from torch.utils.tensorboard import summary

from lit_linreg.engine.files import list_folder, read_bytes, replacing
from lit_linreg.engine.locations import Location
from lit_linreg.engine.report.folder import EVENTS
from lit_linreg.engine.report.results_fields import headline_split
from lit_linreg.engine.stats.records import Metrics
from lit_linreg.errors import printable

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

# These curves are also logged under a second tag. TensorBoard sorts its groups by name, so the
# copies appear at the top of the page.
HEADLINES = {"train/loss": "1_progress/loss", "analytic/log10_gap": "1_progress/log10_gap"}
# The layout of the Custom Scalars page. It matches each pattern with the start of every tag.
CUSTOM_SCALARS = {
    "SGD beside the analytic solution": {
        "Loss of SGD, and the analytic minimum": ["Multiline", ["train/loss$", "analytic/loss$"]],
        "Relative gap between the two (log10)": ["Multiline", ["analytic/log10_gap$"]],
    }
}
_GAP = (
    "The gap is how far SGD's loss is above the analytic minimum, as a share of the loss of "
    "predicting a constant. It is 0 when SGD has reached the analytic solution."
)
_LOG10_GAP = f"{_GAP} This curve is its base-10 logarithm, so -6 means a gap of 0.000001."
# TensorBoard shows these beside the curves, and the Text page has them all.
DESCRIPTIONS = {
    "analytic/gap": _GAP,
    "analytic/log10_gap": _LOG10_GAP,
    "1_progress/log10_gap": _LOG10_GAP,
    "final/gap": _GAP,
    "final/log10_gap": _LOG10_GAP,
    "analytic/coefficient_gap": (
        "The coefficient gap is the largest difference between a standardised coefficient of SGD "
        "and the same coefficient of the analytic solution."
    ),
}
GAP_EXPLANATION = (
    f"{_GAP} The curves named `log10_gap` show its base-10 logarithm, so -6 means a gap of "
    f"0.000001.\n\n{DESCRIPTIONS['analytic/coefficient_gap']}"
)
# These options are a number or "auto". The HParams page hides the runs whose value has another type
# than the column, so they are always logged as text. The numbers are in `chosen_lr` and its like.
NUMBER_OR_AUTO = ("lr", "ridge", "lasso", "standardize_penalty")
# These names tell the hyperparameters that `Report` logs from those that a user logs.
OUR_HPARAMS = {"outcome", "chosen_lr", "chosen_ridge"}
SMALLEST_GAP = 1e-32  # This is about the square of float64's rounding error.
PNG_COMPRESSION = 3  # The scale goes to 9. Pillow's default is slower, and saves little space.


def final_metrics(results: Results) -> dict[str, float]:
    """Return a fit's final scores by tag, averaged over the targets, with SGD's gap and epochs.

    The scores are those of the saved model, except that cross-validation's are analytic.
    """
    saved = results.sgd or results.analytic
    metrics = {"final/train_mse": float(saved.train.mse.mean())}
    cv = None if results.cv is None else results.cv.metrics
    for split, scores in {"val": saved.val, "test": saved.test, "cv": cv}.items():
        if scores is not None:
            metrics |= _mean_scores(scores, group=split)
    if results.sgd is not None and results.gap is not None:
        metrics["final/gap"] = results.gap
        metrics["final/log10_gap"] = log10_gap(results.gap)
        metrics["final/epochs"] = results.sgd.epochs
    return metrics


def fold_metrics(results: Results) -> list[dict[str, float]]:
    """Return each cross-validation fold's scores by tag. Log them with the fold as the step."""
    folds = [] if results.cv is None else results.cv.per_fold
    return [_mean_scores(fold.metrics, group="cv_folds") for fold in folds]


def _mean_scores(scores: Metrics, group: str) -> dict[str, float]:
    return {f"{group}/{name}": float(np.mean(values)) for name, values in vars(scores).items()}


def log10_gap(gap: float) -> float:
    """Return the base-10 logarithm of SGD's gap to the analytic solution, with a floor of -32.

    Gaps span thirty orders of magnitude, so on a linear axis all but the first look like zero.
    """
    return math.log10(max(gap, SMALLEST_GAP))


def outcome(results: Results) -> str:
    """Return "converged", "not converged", or "analytic" if SGD was not run."""
    if results.converged is None:
        return "analytic"
    return "converged" if results.converged else "not converged"


def headline_score(results: Results) -> dict[str, float]:
    """Return the one score that the HParams page shows first, by a name such as "Test R2".

    The page opens on five hyperparameters, which leave no room for a metric on a laptop's screen.
    The score is therefore logged as a hyperparameter, and its capital letter sorts it first.
    """
    split = headline_split(results.rows)
    scores = vars(getattr(results.sgd or results.analytic, split))
    name = next(name for name in ("accuracy", "pinball", "r2") if name in scores)
    value = float(np.mean(scores[name]))
    title = "R2" if name == "r2" else name
    return {f"{split.capitalize()} {title}": value} if math.isfinite(value) else {}


def hparams_summaries(hparams: dict[str, Any]) -> list[Any]:
    """Return the `Summary` protocol buffers that put one run on TensorBoard's HParams page.

    They do not declare the page's columns. TensorBoard then finds the columns itself, and opens on
    those that differ between the runs.
    """
    texts = {name: str(hparams[name]) for name in NUMBER_OR_AUTO if name in hparams}
    _, start, end = summary.hparams(hparams | texts, metric_dict={})
    return [start, end]


def remove_earlier_hparams(folder: Location) -> None:
    """Delete the hyperparameters that earlier fits logged in `folder`, and keep every other byte.

    TensorBoard reads only the first hyperparameters of a run, so a resumed run would otherwise keep
    its earlier outcome. A fit logs them just before it closes its file, so no open file is changed.
    """
    for name in fnmatch.filter(list_folder(folder), EVENTS):
        log = read_bytes(folder / name)
        events = _our_hparams_events(log)
        if events:
            for event in events:
                log = log.replace(_as_record(event), b"")
            with replacing(folder / name) as temporary:
                temporary.write_bytes(log)


def _our_hparams_events(log: bytes) -> list[bytes]:
    """Return the serialised events of an event file that hold the hyperparameters of our fits."""
    if not all(name.encode() in log for name in OUR_HPARAMS):  # Reading the events is much slower.
        return []
    with tempfile.TemporaryDirectory() as folder:  # The loader reads only from a file.
        file = Path(folder, "events")
        file.write_bytes(log)
        events = RawEventFileLoader(str(file)).Load()
        return [event for event in events if _hparam_names(event) >= OUR_HPARAMS]


def _hparam_names(event: bytes) -> set[str]:
    """Return the names of the hyperparameters that an event gives values to, or declares."""
    names: set[str] = set()
    for value in Event.FromString(event).summary.value:
        plugin = value.metadata.plugin_data
        if plugin.plugin_name == "hparams":
            data = HParamsPluginData.FromString(plugin.content)
            names.update(data.session_start_info.hparams)
            names.update(column.name for column in data.experiment.hparam_infos)
    return names


def _as_record(event: bytes) -> bytes:
    """Return a serialised event as an event file stores it, with its length and its checksums."""
    record = io.BytesIO()
    RecordWriter(record).write(event)
    return record.getvalue()


def described_scalar(tag: str, value: float) -> Any:
    """Return the `Summary` protocol buffer of a scalar, with its text from `DESCRIPTIONS`."""
    metadata = SummaryMetadata(
        plugin_data=SummaryMetadata.PluginData(plugin_name="scalars"),
        summary_description=DESCRIPTIONS[tag],
        data_class=DATA_CLASS_SCALAR,
    )
    return Summary(value=[Summary.Value(tag=tag, simple_value=value, metadata=metadata)])


def as_hparam(value: Any) -> Any:
    """Return a value that the HParams page accepts: a number unchanged, and all else as text."""
    return value if isinstance(value, int | float) else printable(str(value))


def as_code_block(text: str) -> str:
    """Indent every line, so that TensorBoard's Text page does not interpret it as Markdown."""
    return textwrap.indent(text, "    ", predicate=lambda line: True)


class Png(NamedTuple):
    """A figure that has been encoded as PNG once, for both its file and TensorBoard."""

    content: bytes
    height: int
    width: int

    @classmethod
    def of(cls, rgb: NDArray[np.uint8]) -> Png:
        """Encode an image of shape (height, width, 3)."""
        file = io.BytesIO()
        Image.fromarray(rgb).save(file, "PNG", compress_level=PNG_COMPRESSION)
        return cls(content=file.getvalue(), height=rgb.shape[0], width=rgb.shape[1])


def image_summary(tag: str, png: Png) -> Any:
    """Return the `Summary` protocol buffer that shows an encoded image under `tag`.

    `SummaryWriter.add_image` takes only pixels, and encoding them a second time is slow.
    """
    image = Summary.Image(
        height=png.height, width=png.width, colorspace=3, encoded_image_string=png.content
    )
    return Summary(value=[Summary.Value(tag=tag, image=image)])
