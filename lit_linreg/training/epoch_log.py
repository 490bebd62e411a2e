"""Logging values once an epoch, without rounding them to float32."""

import torch
from lightning import LightningModule
from lightning.pytorch.loggers import TensorBoardLogger

from lit_linreg.engine.report.tensorboard import HEADLINES


def log_epoch(
    module: LightningModule, monitored: dict[str, float], others: dict[str, float] | None = None
) -> None:
    """Send values to the module's loggers, with the epoch as their step.

    The `monitored` values can also be watched by callbacks such as `EarlyStopping`.
    """
    log_float64(module, monitored, logger=False)
    values = {**monitored, **(others or {})}
    headlines = {HEADLINES[name]: value for name, value in values.items() if name in HEADLINES}
    for logger in module.loggers:
        shown = values | headlines if isinstance(logger, TensorBoardLogger) else values
        logger.log_metrics(shown, step=module.current_epoch)


def log_float64(
    module: LightningModule, values: dict[str, float], logger: bool | None = None
) -> None:
    """Call `module.log` with float64 tensors, because it would round a Python float to float32."""
    for name, value in values.items():
        tensor = torch.tensor(value, dtype=torch.float64, device=module.device)
        # Every rank has the same value. Taking the maximum keeps it exact, where a mean might not.
        module.log(name, tensor, logger=logger, sync_dist=True, reduce_fx="max", batch_size=1)
