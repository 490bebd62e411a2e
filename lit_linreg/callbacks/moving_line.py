"""The callback that shows the fitted line moving from epoch to epoch, in TensorBoard."""

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer

from lit_linreg.callbacks.analytic import analytic_solution
from lit_linreg.callbacks.report import tensorboard_loggers
from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.report.tensorboard import Png, image_summary
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.terms.design_matrix import terms_along

# By default, TensorBoard keeps this many images of one tag.
FRAMES = 10
# Two lines look alike if they are nowhere further apart than this share of the target's range.
ALIKE = 0.005
# From this epoch on, only some epochs are kept, so that a very long run does not fill the memory.
DENSE_EPOCHS = 100


class MovingLine(Callback):
    """Draws the data and the fitted line at up to ten epochs, for a model of one column.

    The slider on TensorBoard's Images page then shows the line move. List this callback after
    `AnalyticSolution`.
    """

    def __init__(self) -> None:
        self._fits: dict[int, Fit] = {}  # The key is the number of epochs done.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fits = {}
        self._keep(trainer, trainer.current_epoch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keep(trainer, trainer.current_epoch + 1)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fits = self._fits
        self._fits = {}
        analytic = analytic_solution(trainer, self)
        results = analytic.results
        schema = analytic.run.data.schema
        loggers = tensorboard_loggers(trainer)
        if not (fits and loggers and trainer.is_global_zero) or results.traces.curve is None:
            return
        # This is imported late, because matplotlib is slow to import.
        from lit_linreg.engine.report.plots.figures import draw_frames

        along = torch.from_numpy(results.traces.curve.x)
        terms = terms_along(schema, along) if schema.is_formula_of_one_column else along[:, None]
        lines = {epoch: fit(terms)[:, 0].numpy() for epoch, fit in fits.items()}
        shown = _different_lines(lines, y=results.traces.train.y[:, 0])
        for epoch, frame in draw_frames(results, shown).items():
            summary = image_summary("by_epoch/fit", Png.of(frame))
            for logger in loggers:
                logger.experiment.file_writer.add_summary(summary, epoch)

    def _keep(self, trainer: Trainer, epoch: int) -> None:
        run = analytic_solution(trainer, self).run
        schema = run.data.schema
        if len(schema.terms) != 1 and schema.only_column is None:
            return
        # The latest epoch is always kept. The one before it goes if it is near its own predecessor.
        kept = list(self._fits)
        if len(kept) > DENSE_EPOCHS and kept[-1] - kept[-2] < kept[-1] / DENSE_EPOCHS:
            del self._fits[kept[-1]]
        self._fits[epoch] = run.current_fit()


def _different_lines(lines: dict[int, Floats], y: Floats) -> dict[int, Floats]:
    """Choose at most `FRAMES` of the epochs' `lines`, so that no two frames look alike.

    The first two epochs and the last are always shown. Each further frame is the line that is
    furthest from all those chosen so far. `y` has the targets, whose range is the picture's height.
    """
    epochs = sorted(lines)
    visible = np.clip([lines[epoch] for epoch in epochs], y.min(), y.max())  # (epochs, points)
    chosen = {0, min(1, len(epochs) - 1), len(epochs) - 1}
    while len(chosen) < FRAMES:
        distances = np.fmax.reduce(np.abs(visible[:, None] - visible[list(chosen)]), axis=2)
        to_nearest = distances.min(axis=1)
        if not to_nearest.max() > ALIKE * np.ptp(y):
            break
        chosen.add(int(to_nearest.argmax()))
    return {epochs[index]: lines[epochs[index]] for index in sorted(chosen)}
