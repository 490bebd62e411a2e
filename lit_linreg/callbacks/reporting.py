"""The files and the TensorBoard pages that a fit leaves."""

import os
from pathlib import Path

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from lit_linreg.callbacks.analytic import regressor
from lit_linreg.errors import InputError
from lit_linreg.report.documents import write_documents
from lit_linreg.report.results import Results

OVERLAY = {"Loss": {"SGD and its analytic floor": ["Multiline", ["train/loss", "analytic/loss"]]}}


class Report(Callback):
    """Writes results.json, model.json, coefficients.csv and figures/, and the final logs.

    List it after `AnalyticSolution`, whose results it writes.

    Args:
        folder: Where to write. By default, the Trainer's `log_dir`.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = folder

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.add_custom_scalars(OVERLAY)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = regressor(pl_module)
        if model.results is None:
            raise InputError("Report needs AnalyticSolution() before it among the callbacks.")
        folder = Path(self.folder or trainer.log_dir or ".")  # log_dir needs every rank to ask
        if not trainer.is_global_zero:
            return
        from matplotlib.image import imsave  # slow to import, and needed only here

        from lit_linreg.report.figures import draw_figures

        write_documents(folder, model.results, model.job.data.schema)
        images = draw_figures(model.results)
        (folder / "figures").mkdir(exist_ok=True)
        for name, image in images.items():
            imsave(folder / "figures" / f"{name}.png", image, pil_kwargs={"compress_level": 3})
        for logger in trainer.loggers:
            _log_final(logger, dict(model.hparams), model.results, step := max(0, model.epochs - 1))
            if isinstance(logger, TensorBoardLogger):
                for name, image in images.items():
                    logger.experiment.add_image(f"figures/{name}", image, step, dataformats="HWC")
            logger.save()


def _log_final(logger: Logger, options: dict[str, object], results: Results, step: int) -> None:
    served = results.sgd or results.analytic
    metrics = {"final/train_mse": float(served.train.mse.mean())}
    if served.test is not None:
        metrics |= {
            f"test/{name}": float(value.mean()) for name, value in vars(served.test).items()
        }
    if results.sgd is not None and results.gap is not None:
        metrics |= {"final/gap": results.gap, "final/epochs": results.sgd.epochs}
        options |= {"batch_size": results.sgd.batch_size}
    if isinstance(logger, TensorBoardLogger):
        logger.log_hyperparams(options, metrics, step)
    else:
        logger.log_hyperparams(options)
        logger.log_metrics(metrics, step)
