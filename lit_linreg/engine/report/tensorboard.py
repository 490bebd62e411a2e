"""What TensorBoard's pages show of a fit as a whole.

A drawn figure as PNG, encoded once for its file and for TensorBoard.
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

from lit_linreg.errors import printable

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

COMPRESSION = 3  # of 9; the default is slower, and saves little


class Png(NamedTuple):
    content: bytes
    height: int
    width: int

    @classmethod
    def of(cls, rgb: NDArray[np.uint8]) -> Png:
        Image.fromarray(rgb).save(file := io.BytesIO(), "PNG", compress_level=COMPRESSION)
        return cls(file.getvalue(), height=rgb.shape[0], width=rgb.shape[1])


# TensorBoard sorts its groups by name, so these copies open the page.
HEADLINES = {"train/loss": "1_progress/loss", "analytic/log10_gap": "1_progress/log10_gap"}
OVERLAY = {"Loss": {"SGD and its analytic floor": ["Multiline", ["train/loss", "analytic/loss"]]}}
FIRST_HPARAMS = ("outcome", "data", "optimizer", "chosen_lr", "chosen_ridge")
SMALLEST_GAP = 1e-32  # about the square of float64's rounding error
# The HParams page takes its columns from one run, so every run declares them all.
METRICS = (
    *("final/log10_gap", "final/gap", "final/epochs", "final/train_mse"),
    *(
        f"{split}/{name}"
        for split in ("val", "test", "cv")
        for name in ("mse", "rmse", "mae", "r2")
    ),
)


def log10_gap(gap: float) -> float:
    """Gaps span thirty orders of magnitude, and on a linear axis all but the first look like 0."""
    return math.log10(max(gap, SMALLEST_GAP))


def final_metrics(results: Results) -> dict[str, float]:
    """Of the weights that are served, averaged over the targets."""
    served = results.sgd or results.analytic
    metrics = {"final/train_mse": float(served.train.mse.mean())}
    cv = None if results.cv is None else results.cv.metrics
    for split, scores in {"val": served.val, "test": served.test, "cv": cv}.items():
        if scores is not None:
            metrics |= {
                f"{split}/{name}": float(each.mean()) for name, each in vars(scores).items()
            }
    if results.sgd is not None and results.gap is not None:
        metrics["final/gap"] = results.gap
        metrics["final/log10_gap"] = log10_gap(results.gap)
        metrics["final/epochs"] = results.sgd.epochs
    return metrics


def fold_metrics(results: Results) -> list[dict[str, float]]:
    """For each fold, to be logged with its number as the step."""
    folds = [] if results.cv is None else results.cv.per_fold
    return [
        {f"cv_folds/{name}": float(each.mean()) for name, each in vars(fold.metrics).items()}
        for fold in folds
    ]


def outcome(results: Results) -> str:
    if results.converged is None:
        return "analytic"
    return "converged" if results.converged else "not converged"


def hparams_summaries(hparams: dict[str, Any]) -> list[Any]:
    """The records of one run on the HParams page."""
    experiment, *session = summary.hparams(hparams, dict.fromkeys(METRICS, 0))
    # The page opens with five columns, and takes first those that are said to differ between runs.
    stored = experiment.value[0].metadata.plugin_data
    declared = HParamsPluginData.FromString(stored.content)
    for column in declared.experiment.hparam_infos:
        column.differs = column.name in FIRST_HPARAMS
    stored.content = declared.SerializeToString()
    return [experiment, *session]


def image_summary(tag: str, png: Png) -> Any:
    """The writer's own `add_image` would take pixels, and be slow to encode them again."""
    image = Summary.Image(
        height=png.height, width=png.width, colorspace=3, encoded_image_string=png.content
    )
    return Summary(value=[Summary.Value(tag=tag, image=image)])


def as_hparam(value: Any) -> Any:
    return value if isinstance(value, int | float) else printable(str(value))


def as_code_block(text: str) -> str:
    """The Text page reads Markdown, in which an indented block is shown as it is."""
    return textwrap.indent(text, "    ", predicate=lambda line: True)
