"""What TensorBoard shows of a fit: the final metrics, the hyperparameters, images and text.

This module only builds the values and the protocol buffers. The callbacks write them to the log.
"""

from __future__ import annotations

import io
import math
import textwrap
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData  # type: ignore[import-untyped]
from torch.utils.tensorboard import summary

from lit_linreg.engine.stats.records import Metrics
from lit_linreg.errors import printable

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

# These curves are also logged under a second tag. TensorBoard sorts its groups by name, so the
# copies appear at the top of the page.
HEADLINES = {"train/loss": "1_progress/loss", "analytic/log10_gap": "1_progress/log10_gap"}
# The layout of the Custom Scalars page, which draws two curves in one chart.
OVERLAY = {"Loss": {"SGD and its analytic floor": ["Multiline", ["train/loss", "analytic/loss"]]}}
# The columns that the HParams page shows when it opens.
FIRST_HPARAMS = ("outcome", "data", "optimizer", "chosen_lr", "chosen_ridge")
# The HParams page takes its metric columns from a single run, so every run declares all of them.
HPARAMS_METRICS = (
    "final/log10_gap",
    "final/gap",
    "final/epochs",
    "final/train_mse",
    *(
        f"{split}/{name}"
        for split in ("val", "test", "cv")
        for name in ("mse", "rmse", "mae", "r2", "accuracy")
    ),
)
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


def hparams_summaries(hparams: dict[str, Any]) -> list[Any]:
    """Return the `Summary` protocol buffers that put one run on TensorBoard's HParams page."""
    experiment, *session = summary.hparams(hparams, dict.fromkeys(HPARAMS_METRICS, 0))
    # The page opens with five columns, and prefers those that are marked as differing between runs.
    plugin_data = experiment.value[0].metadata.plugin_data
    declaration = HParamsPluginData.FromString(plugin_data.content)
    for column in declaration.experiment.hparam_infos:
        column.differs = column.name in FIRST_HPARAMS
    plugin_data.content = declaration.SerializeToString()
    return [experiment, *session]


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
