"""Timing each rank, and collecting its weights, for `lit-linreg check`."""

import socket
import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from lit_linreg.callbacks.analytic import our_model
from lit_linreg.data.ranks import ranks_of
from lit_linreg.linalg.rows import zeros
from lit_linreg.training.hardware import device_name

ALL_REDUCE_NUMBERS = 2**17  # a megabyte
ALL_REDUCES = 15


@dataclass(frozen=True)
class RankReport:
    rank: int
    host: str
    device: str
    step_seconds: float  # its own work in a step, without the wait for the others
    all_reduce_seconds: float | None  # None for a single process
    parameters: list[float]  # the bias, then the weights, as this rank has them


class TimeRanks(Callback):
    """Leaves `reports`, one for each rank, on every rank. The times are medians."""

    def __init__(self) -> None:
        self.reports: list[RankReport] = []
        self._steps: list[float] = []
        self._step_start = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # This hook runs when the rank's own gradient is ready, before DDP averages it.
        our_model(pl_module).linear.weight.register_hook(self._end_step)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._step_start = _now(pl_module.device)

    def _end_step(self, gradient: Tensor) -> None:
        self._steps.append(_now(gradient.device) - self._step_start)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ranks, fit = ranks_of(trainer), our_model(pl_module).current_fit()
        own = RankReport(
            rank=ranks.rank,
            host=socket.gethostname(),
            device=device_name(ranks.device),
            step_seconds=statistics.median(self._steps),
            all_reduce_seconds=_time_all_reduce(trainer) if ranks.size > 1 else None,
            parameters=[*fit.bias.tolist(), *fit.weight.flatten().tolist()],
        )
        self.reports = ranks.collect(own)


def _time_all_reduce(trainer: Trainer) -> float:
    device = trainer.strategy.root_device
    numbers = zeros(ALL_REDUCE_NUMBERS, device=device)
    times = []
    for _ in range(ALL_REDUCES):
        trainer.strategy.barrier()
        start = _now(device)
        torch.distributed.all_reduce(numbers)
        times.append(_now(device) - start)
    return statistics.median(times)


def _now(device: torch.device) -> float:
    """The time, once the device has done what it was asked."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
