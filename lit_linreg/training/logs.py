"""Logging by epoch, in float64."""

import torch
from lightning import LightningModule
from lightning.pytorch.loggers import TensorBoardLogger

from lit_linreg.report.board import HEADLINES


def log_epoch(
    module: LightningModule, monitored: dict[str, float], others: dict[str, float] | None = None
) -> None:
    """Callbacks such as EarlyStopping can watch the `monitored` values."""
    log_exactly(module, monitored, logger=False)
    values = {**monitored, **(others or {})}
    headlines = {HEADLINES[name]: value for name, value in values.items() if name in HEADLINES}
    for logger in module.loggers:
        shown = values | headlines if isinstance(logger, TensorBoardLogger) else values
        logger.log_metrics(shown, step=module.current_epoch)


def log_exactly(
    module: LightningModule, values: dict[str, float], logger: bool | None = None
) -> None:
    """A Python float would round to float32. The ranks agree, so "max" changes nothing."""
    for name, value in values.items():
        exact = torch.tensor(value, dtype=torch.float64, device=module.device)
        module.log(name, exact, logger=logger, sync_dist=True, reduce_fx="max", batch_size=1)
