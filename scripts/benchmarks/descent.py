"""SGD through a Trainer."""

import logging
import tempfile
import time
import warnings
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from sklearn.linear_model import SGDRegressor
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.measuring import Setting, agree, planted, print_head, print_row, timed
from lit_linreg import Arrays, LinearRegression, solve

BATCH_SIZE = 4096


class Textbook(LightningModule):
    """The usual Lightning module, for the usual DataLoader."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(features, 1, dtype=torch.float64)

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.linear(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.parameters(), 0.02)


class EpochClock(Callback):
    """From the start of one epoch to the start of the next, so that all its work counts."""

    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.device.type == "cuda":
            torch.cuda.synchronize()
        self.starts.append(time.perf_counter())

    on_train_end = on_train_epoch_start


def fit(setting: Setting, model: LightningModule, data: Any, **options: Any) -> Any:
    """With Lightning's default logger and checkpoints. Only what it prints is turned off."""
    logging.disable(logging.WARNING)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        place = {"accelerator": setting.device.type, "devices": 1, "default_root_dir": folder}
        Trainer(**place, **quiet, **options).fit(model, data)
    return model


def convergence(setting: Setting) -> None:
    x, y = planted(setting.rows(1_000_000), 100)
    best = solve(x, y)

    def gap(weight: Any, bias: Any) -> float:
        change = x @ (np.ravel(weight) - best.weight.numpy()[0]) + float(bias[0] - best.bias[0])
        return float(np.mean(change**2) / y.var())

    ours, model = timed(
        lambda: fit(setting, LinearRegression(), Arrays(x, y, test_fraction=0), max_epochs=100), 15
    )
    theirs, peer = timed(lambda: SGDRegressor(random_state=0).fit(x, y), 15)
    layer = model.to_linear().requires_grad_(False)
    agree("SGD", layer.weight.numpy(), best.weight.numpy(), 1e-4)
    print_head(f"{len(x):,} x 100", "seconds", "epochs", "gap")
    print_row(["lit-linreg, set-up included", ours, model.epochs, gap(layer.weight, layer.bias)])
    print_row(["`SGDRegressor`", theirs, peer.n_iter_, gap(peer.coef_, peer.intercept_)])


def one_epoch(setting: Setting) -> None:
    x, y = planted(setting.rows(1_000_000), 100)
    slices = Arrays(x, y, test_fraction=0, batch_size=BATCH_SIZE)
    rows = TensorDataset(torch.from_numpy(x), torch.from_numpy(y)[:, None])
    runs = {
        "lit-linreg, with its full gradient": (LinearRegression(tolerance=0), slices),
        "Lightning, a `DataLoader` of rows": (Textbook(100), DataLoader(rows, BATCH_SIZE, True)),
    }
    print_head(f"{len(x):,} x 100, batches of {BATCH_SIZE:,}", "seconds an epoch")
    for name, (model, data) in runs.items():
        fit(setting, model, data, max_epochs=3, callbacks=[clock := EpochClock()])
        print_row([name, float(np.diff(clock.starts).min())])
