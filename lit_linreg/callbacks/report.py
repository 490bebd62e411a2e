"""The files that a fit leaves, and what its loggers get at the end."""

import os
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from lit_linreg.callbacks.analytic import analytic_solution
from lit_linreg.engine.report import tensorboard
from lit_linreg.engine.results import Results
from lit_linreg.errors import DivergedError
from lit_linreg.serving.run_files import Images, write_results


class Report(Callback):
    """Writes results.json, model.json, coefficients.csv and figures/, and the final logs.

    List it after `AnalyticSolution`, whose results it writes.

    Args:
        folder: Where to write. By default, the Trainer's `log_dir`.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = folder
        self._hparams: dict[str, Any] | None = None  # while they are waiting to be logged

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = analytic_solution(trainer, self).run.state
        if not trainer.enable_autolog_hparams:
            return
        # Lightning would log them now. We do at the end, beside what was chosen and scored.
        trainer.enable_autolog_hparams = False
        optimizers = [type(each).__name__ for each in trainer.optimizers]
        self._hparams = {
            **pl_module.hparams,
            "data": state.data.provenance.name,
            "rows": state.data.sizes["train"],
            "terms": state.data.train.terms,
            "batch_size": state.data.batch_size,
            "optimizer": ", ".join(optimizers),
            "chosen_ridge": float(state.problem.ridge[0]),
            "chosen_lasso": float(state.problem.lasso[0]),
            "accelerator": trainer.strategy.root_device.type,
            "devices": trainer.world_size,
        }
        for logger in _boards(trainer):
            logger.hparams.update(self._plain_hparams())  # for its hparams.yaml

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for logger in _boards(trainer):
            logger.experiment.add_custom_scalars(tensorboard.OVERLAY)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        solution = analytic_solution(trainer, self)
        results = solution.results
        folder = Path(self.folder or trainer.log_dir or ".")  # log_dir needs every rank to ask
        step = 0 if results.sgd is None else max(0, results.sgd.epochs - 1)
        if trainer.is_global_zero:
            data = solution.run.state.data
            effects = data.effects(solution.run.current_fit().weight) if data.absorbed else None
            images = write_results(folder, results, data.schema, effects)
            for logger in _boards(trainer):
                _show(logger, results, images, step)
        metrics = tensorboard.final_metrics(results)
        for each in trainer.loggers:
            each.log_metrics(metrics, step)
        rate = 0.0 if results.sgd is None else results.sgd.lr
        self._log_hparams(trainer, outcome=tensorboard.outcome(results), rate=rate)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._hparams is None:
            return
        if isinstance(exception, DivergedError):
            rate = float(trainer.optimizers[0].param_groups[0]["lr"])
            self._log_hparams(trainer, outcome="diverged", rate=rate)
        trainer.enable_autolog_hparams = True
        self._hparams = None

    def _plain_hparams(self) -> dict[str, Any]:
        return {name: tensorboard.as_hparam(value) for name, value in (self._hparams or {}).items()}

    def _log_hparams(self, trainer: Trainer, outcome: str, rate: float) -> None:
        if self._hparams is None:
            return
        hparams = {"outcome": outcome, "chosen_lr": rate, **self._plain_hparams()}
        for logger in trainer.loggers:
            if not isinstance(logger, TensorBoardLogger):
                logger.log_hyperparams(hparams)
            elif trainer.is_global_zero:
                # The logger's own method would also log a value for each metric that is absent.
                for summary in tensorboard.hparams_summaries(hparams):
                    logger.experiment.file_writer.add_summary(summary)
                logger.hparams.update(hparams)
                Path(logger.log_dir, logger.NAME_HPARAMS_FILE).unlink(missing_ok=True)
            logger.save()
        trainer.enable_autolog_hparams = True
        self._hparams = None


def _boards(trainer: Trainer) -> list[TensorBoardLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]


def _show(logger: TensorBoardLogger, results: Results, images: Images, step: int) -> None:
    logger.experiment.add_text("summary", tensorboard.as_code_block(str(results)), step)
    for fold, metrics in enumerate(tensorboard.fold_metrics(results), start=1):
        logger.log_metrics(metrics, fold)
    for name, image in images.items():
        summary = tensorboard.image_summary(f"figures/{name}", image)
        logger.experiment.file_writer.add_summary(summary, step)
