"""A plain LightningModule, which knows nothing of lit-linreg. AnalyticSolution can judge it.

To learn how such a module is built, read docs/lessons/first_lesson.ipynb.
"""

import torch
from lightning import LightningModule
from torch import nn


class Line(LightningModule):
    """A linear layer that is trained on the mean squared error by SGD with momentum."""

    def __init__(self, inputs: int = 1) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear(x)

    def training_step(self, batch: tuple[torch.Tensor, ...], batch_idx: int) -> torch.Tensor:
        x, y = batch
        return nn.functional.mse_loss(self(x), y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)
