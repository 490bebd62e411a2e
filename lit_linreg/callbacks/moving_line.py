"""The fitted line in TensorBoard, where the slider of its Images page shows it move."""

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lit_linreg.callbacks.analytic import analytic_solution
from lit_linreg.engine.report.tensorboard import Png, image_summary
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.terms.design_matrix import terms_along

FRAMES = 10  # TensorBoard keeps as many images of a tag


class MovingLine(Callback):
    """For a model of one column. List it after `AnalyticSolution`."""

    def __init__(self) -> None:
        self._fits: dict[int, Fit] = {}  # by the number of epochs done

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fits = {}
        self._keep(trainer, trainer.current_epoch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keep(trainer, trainer.current_epoch + 1)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        solution, fits, self._fits = analytic_solution(trainer, self), self._fits, {}
        results, schema = solution.results, solution.run.state.data.schema
        boards = [each for each in trainer.loggers if isinstance(each, TensorBoardLogger)]
        if not (fits and boards and trainer.is_global_zero) or results.traces.curve is None:
            return
        from lit_linreg.engine.report.plots.figures import draw_frames  # slow to import

        along = torch.from_numpy(results.traces.curve.x)
        is_derived = schema.formula is not None and schema.only_column is not None
        terms = terms_along(schema, along) if is_derived else along[:, None]
        lines = {epoch: fits[epoch](terms)[:, 0].numpy() for epoch in _spread(sorted(fits))}
        for epoch, frame in draw_frames(results, lines).items():
            summary = image_summary("by_epoch/fit", Png.of(frame))
            for logger in boards:
                logger.experiment.file_writer.add_summary(summary, epoch)

    def _keep(self, trainer: Trainer, epoch: int) -> None:
        run = analytic_solution(trainer, self).run
        schema = run.state.data.schema
        if len(schema.terms) == 1 or schema.only_column is not None:
            self._fits[epoch] = run.current_fit()
            if len(self._fits) > 100 * FRAMES:  # of an endless run
                self._fits = {each: self._fits[each] for each in _spread(sorted(self._fits))}


def _spread(epochs: list[int]) -> list[int]:
    """The first, the last, and others that lie closer at the start, where the line moves most."""
    if len(epochs) <= FRAMES:
        return epochs
    places = np.arange(FRAMES) + np.geomspace(1, len(epochs) - FRAMES + 1, FRAMES).round() - 1
    return [epochs[int(place)] for place in places]
