"""The callback that shows the fitted line moving from epoch to epoch, in TensorBoard."""

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer

from lit_linreg.callbacks.analytic import analytic_solution
from lit_linreg.callbacks.report import tensorboard_loggers
from lit_linreg.engine.report.tensorboard import Png, image_summary
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.terms.design_matrix import terms_along

# By default, TensorBoard keeps this many images of one tag.
FRAMES = 10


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
        lines = {epoch: fit(terms)[:, 0].numpy() for epoch, fit in _thin_out(fits).items()}
        for epoch, frame in draw_frames(results, lines).items():
            summary = image_summary("by_epoch/fit", Png.of(frame))
            for logger in loggers:
                logger.experiment.file_writer.add_summary(summary, epoch)

    def _keep(self, trainer: Trainer, epoch: int) -> None:
        run = analytic_solution(trainer, self).run
        schema = run.data.schema
        if len(schema.terms) == 1 or schema.only_column is not None:
            self._fits[epoch] = run.current_fit()
            if len(self._fits) > 100 * FRAMES:  # A very long run must not fill the memory.
                self._fits = _thin_out(self._fits)


def _thin_out(fits: dict[int, Fit]) -> dict[int, Fit]:
    """Keep at most `FRAMES` epochs: the first, the last, and most of the others near the start.

    The line moves most in the first epochs.
    """
    epochs = sorted(fits)
    if len(epochs) > FRAMES:
        indices = np.arange(FRAMES) + np.geomspace(1, len(epochs) - FRAMES + 1, FRAMES).round() - 1
        epochs = [epochs[int(index)] for index in indices]
    return {epoch: fits[epoch] for epoch in epochs}
