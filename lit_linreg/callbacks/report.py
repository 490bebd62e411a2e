"""The callback that writes a fit's results to files, and sends its final values to the loggers."""

from __future__ import annotations

import os
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lit_linreg.callbacks.analytic import analytic_solution
from lit_linreg.callbacks.folder_logger import FolderLogger
from lit_linreg.engine.files import remove_file
from lit_linreg.engine.locations import Location, locate
from lit_linreg.engine.report import tensorboard
from lit_linreg.engine.report.summary import summary
from lit_linreg.engine.results import Results
from lit_linreg.errors import DivergedError
from lit_linreg.serving.run_files import Images, write_results


class Report(Callback):
    """Writes a fit's files, such as results.json, report.html and figures/, and its final logs.

    List it after `AnalyticSolution`, whose results it writes. It also makes the Trainer log the
    hyperparameters at the end of the fit, and not at the start.

    Args:
        folder: Where to write: a path or a URL. By default, the Trainer's `log_dir`.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder: str | os.PathLike[str] | Location | None = folder
        # The hyperparameters wait here from the start of a fit until they are logged.
        self._hparams: dict[str, Any] | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = analytic_solution(trainer, self).run
        if not trainer.enable_autolog_hparams:
            return
        # Lightning would log the hyperparameters now. We log them at the end instead, so that they
        # can include the outcome and the learning rate that was chosen.
        trainer.enable_autolog_hparams = False
        optimizers = [type(each).__name__ for each in trainer.optimizers]
        self._hparams = {
            **pl_module.hparams,
            "data": run.data.provenance.name,
            "rows": run.data.sizes["train"],
            "terms": run.data.train.terms,
            "batch_size": run.data.batch_size,
            "optimizer": ", ".join(optimizers),
            "chosen_ridge": float(run.problem.ridge[0]),
            "chosen_lasso": float(run.problem.lasso[0]),
            "accelerator": trainer.strategy.root_device.type,
            "devices": trainer.world_size,
        }
        for logger in tensorboard_loggers(trainer):
            logger.hparams.update(self._plain_hparams())  # It saves them as hparams.yaml.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for logger in tensorboard_loggers(trainer):
            logger.experiment.add_custom_scalars(tensorboard.CUSTOM_SCALARS)
            logger.experiment.add_text("what_the_gap_is", tensorboard.GAP_EXPLANATION, 0)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        analytic = analytic_solution(trainer, self)
        results = analytic.results
        # Reading `log_dir` is a broadcast, so every rank must do it.
        folder = locate(self.folder or trainer.log_dir or ".").expanduser()
        step = 0 if results.sgd is None else max(0, results.sgd.epochs - 1)
        if trainer.is_global_zero:
            data = analytic.run.data
            effects = None
            if data.absorption is not None:
                effects = data.effects(analytic.run.current_fit().weight)
            images = write_results(folder, results, data.schema, effects)
            for logger in tensorboard_loggers(trainer):
                _log_summary_and_figures(logger, results, images, step)
        metrics = tensorboard.final_metrics(results)
        for any_logger in trainer.loggers:
            any_logger.log_metrics(metrics, step)
        self._log_hparams(
            trainer,
            outcome=tensorboard.outcome(results),
            lr=0.0 if results.sgd is None else results.sgd.lr,
            score=tensorboard.headline_score(results),
        )

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._hparams is None:
            return
        if isinstance(exception, DivergedError):
            lr = float(trainer.optimizers[0].param_groups[0]["lr"])
            self._log_hparams(trainer, outcome="diverged", lr=lr, score={})
        trainer.enable_autolog_hparams = True
        self._hparams = None

    def _plain_hparams(self) -> dict[str, Any]:
        return {name: tensorboard.as_hparam(value) for name, value in (self._hparams or {}).items()}

    def _log_hparams(
        self, trainer: Trainer, outcome: str, lr: float, score: dict[str, float]
    ) -> None:
        if self._hparams is None:
            return
        hparams = {"outcome": outcome, "chosen_lr": lr, **self._plain_hparams()}
        for logger in trainer.loggers:
            if not isinstance(logger, TensorBoardLogger):
                logger.log_hyperparams(hparams)
            elif trainer.is_global_zero:
                # A resumed run that diverges keeps its earlier results, and so their outcome.
                if outcome != "diverged":
                    tensorboard.remove_earlier_hparams(_log_folder(logger))
                # The logger's own method would fix the page's columns, whatever the runs differ in.
                for entry in tensorboard.hparams_summaries(score | hparams):
                    logger.experiment.file_writer.add_summary(entry)
                logger.hparams.update(hparams)
                remove_file(locate(logger.log_dir) / logger.NAME_HPARAMS_FILE)
            logger.save()
        trainer.enable_autolog_hparams = True
        self._hparams = None


def tensorboard_loggers(trainer: Trainer) -> list[TensorBoardLogger]:
    """Return those of the Trainer's loggers that write to TensorBoard."""
    return [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]


def _log_folder(logger: TensorBoardLogger) -> Location:
    """Return the folder in which TensorBoard finds a logger's event files."""
    return logger.folder if isinstance(logger, FolderLogger) else locate(logger.log_dir)


def _log_summary_and_figures(
    logger: TensorBoardLogger, results: Results, images: Images, step: int
) -> None:
    text = tensorboard.as_code_block(summary(results, saved=True))
    logger.experiment.add_text("summary", text, step)
    for fold, metrics in enumerate(tensorboard.fold_metrics(results), start=1):
        logger.log_metrics(metrics, fold)
    for name, image in images.items():
        image_summary = tensorboard.image_summary(f"figures/{name}", image)
        logger.experiment.file_writer.add_summary(image_summary, step)
