"""What a run shows while it goes: a bar over the epochs, and the lessons' prints."""

from typing import Any

from lightning import Callback, LightningModule, Trainer

from lit_linreg.callbacks.analytic import regressor
from lit_linreg.report.progress import Bar


class PrintLoss(Callback):
    """Prints the training loss that each epoch starts from, as the classic loop does."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = regressor(pl_module)
        if trainer.is_global_zero:
            print(f"epoch {model.epochs + 1}, loss {model.descent.loss:.6g}")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            print()


class PrintLayer(Callback):
    """Prints the trained `nn.Linear`, its weight and its bias, in the data's units."""

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            print(layer := regressor(pl_module).to_linear())
            for name, value in layer.named_parameters():
                print(f"{name}, shape {tuple(value.shape)}:\n{value.detach().numpy().round(4)}")
            print()


class EpochBar(Callback):
    """One passing bar for the whole of SGD, where Lightning's leaves a line behind."""

    _bar: Bar | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar = Bar("SGD", regressor(pl_module).job.data.steps)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = regressor(pl_module)
        if self._bar is not None:
            self._bar.update(0, f"SGD epoch {model.epochs + 1}, loss {model.descent.loss:.6g}")

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._bar is not None:
            self._bar.update(batch_idx)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.close()
