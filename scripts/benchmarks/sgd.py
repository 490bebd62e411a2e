"""The speed of SGD through a Trainer, beside scikit-learn's SGD and a textbook Lightning module."""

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

from benchmarks.measuring import Setting, check_agreement, planted, print_head, print_row
from lit_linreg import Arrays, LinearRegression, solve

BATCH_SIZE = 4096


class Textbook(LightningModule):
    """Linear regression as a Lightning tutorial would write it, for an ordinary `DataLoader`."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(features, 1, dtype=torch.float64)

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.linear(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.parameters(), lr=0.02)


class EpochClock(Callback):
    """Records when each epoch starts and when training ends, so that no work goes uncounted."""

    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.device.type == "cuda":
            torch.cuda.synchronize()
        self.starts.append(time.perf_counter())

    on_train_end = on_train_epoch_start


def fit(setting: Setting, model: LightningModule, data: Any, **options: Any) -> Any:
    """Fit `model` silently, with Lightning's default logger and checkpoints, and return it."""
    logging.disable(logging.WARNING)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        place = {"accelerator": setting.device.type, "devices": 1, "default_root_dir": folder}
        Trainer(**place, **quiet, **options).fit(model, data)
    return model


def convergence(setting: Setting) -> None:
    """Time SGD until it stops, and compare its gap to the exact loss with `SGDRegressor`'s."""
    x, y = planted(setting.rows(1_000_000), 100)
    best = solve(x, y)

    def gap(weight: Any, bias: Any) -> float:
        """Return the MSE in excess of the exact solution's, as a share of the target's variance."""
        change = x @ (np.ravel(weight) - best.weight.numpy()[0]) + float(bias[0] - best.bias[0])
        return float(np.mean(change**2) / y.var())

    ours, model = setting.timed(
        lambda: fit(setting, LinearRegression(), Arrays(x, y, test_fraction=0), max_epochs=100),
        budget=15,
    )
    theirs, peer = setting.timed(lambda: SGDRegressor(random_state=0).fit(x, y), budget=15)
    layer = model.to_linear().requires_grad_(False)
    check_agreement("SGD", layer.weight.numpy(), best.weight.numpy(), 1e-4)
    print_head(f"{len(x):,} x 100", "seconds", "epochs", "gap")
    print_row(["lit-linreg, set-up included", ours, model.epochs, gap(layer.weight, layer.bias)])
    print_row(["`SGDRegressor`", theirs, peer.n_iter_, gap(peer.coef_, peer.intercept_)])


def one_epoch(setting: Setting) -> None:
    """Time one epoch of lit-linreg's batches, and one of a `DataLoader` of single rows."""
    x, y = planted(setting.rows(1_000_000), 100)
    slices = Arrays(x, y, test_fraction=0, batch_size=BATCH_SIZE)
    rows = TensorDataset(torch.from_numpy(x), torch.from_numpy(y)[:, None])
    runs = {
        "lit-linreg, with its full gradient": (LinearRegression(tolerance=0), slices),
        "Lightning, a `DataLoader` of rows": (
            Textbook(100),
            DataLoader(rows, BATCH_SIZE, shuffle=True),
        ),
    }
    print_head(f"{len(x):,} x 100, batches of {BATCH_SIZE:,}", "seconds an epoch")
    for name, (model, data) in runs.items():
        clock = EpochClock()
        fit(setting, model, data, max_epochs=3, callbacks=[clock])
        print_row([name, float(np.diff(clock.starts).min())])
